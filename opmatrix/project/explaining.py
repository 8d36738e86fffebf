"""From a name, a kernel or a pasted message to its explanation, for the command and the API."""

from collections.abc import Sequence

from opmatrix.analysis.explanation import Explanation, build_explanation
from opmatrix.analysis.history import load_releases
from opmatrix.analysis.question import Reader
from opmatrix.project.workspace import Workspace


def explain(workspace: Workspace, text: str, transforms: Sequence[str] | None = None) -> Explanation:
    releases = list(load_releases())
    at_hand = workspace.snapshot.measurements if workspace.snapshot else {}
    reader = Reader(workspace.names, workspace.ranking, at_hand, releases, workspace.catalog.build.release)
    question = reader.read(text)
    matrix = workspace.matrix([question.subject] if question.subject else [], transforms)
    return build_explanation(question, matrix, workspace.catalog, workspace.names, workspace.declarations, releases)
