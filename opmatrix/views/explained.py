"""An explanation as the Python API returns it."""

from opmatrix.analysis.explanation import Explanation, OperatorEvidence
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.explanation import explanation_page
from opmatrix.views.layout import page_html, page_markdown, page_text
from opmatrix.views.repro import bug_report, repro_scripts


class Explained(str):
    """The text that `opmatrix explain` prints, with its other formats."""

    _explanation: Explanation

    @classmethod
    def of(cls, explanation: Explanation) -> "Explained":
        text = cls(page_text(explanation_page(explanation), Terminal()))
        text._explanation = explanation
        return text

    @property
    def advice(self) -> list[str]:
        """What to do about it, in sentences."""
        return list(self._explanation.advice)

    def to_json(self) -> str:
        return json_text(self._explanation)

    def to_markdown(self) -> str:
        return page_markdown(explanation_page(self._explanation))

    def repro(self) -> str:
        """A script for each measured failure, which needs only torch."""
        return repro_scripts(self._explanation, self._measured_operator())

    def bug_report(self) -> str:
        """Markdown with the versions, the script, and the expected and actual result of each failure."""
        return page_markdown(bug_report(self._explanation, self._measured_operator()))

    def _measured_operator(self) -> OperatorEvidence:
        if self._explanation.evidence == "declared":
            raise OpmatrixError('a script needs measurements, and the evidence here is declared. Give evidence="both".')
        if self._explanation.operator is None:
            raise OpmatrixError("a script needs one operator, and this message names none.")
        return self._explanation.operator

    def _repr_html_(self) -> str:
        return page_html(explanation_page(self._explanation))

    def __repr__(self) -> str:
        return str(self)
