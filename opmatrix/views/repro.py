"""An operator's measured failures as scripts, and as a bug report."""

from opmatrix.analysis.explanation import CellEvidence, Explanation, FailureEvidence, OperatorEvidence
from opmatrix.model.causes import Cause
from opmatrix.system.text import one_line
from opmatrix.views.page import Block, Code, Facts, Listing, Page, Paragraph, Section, Text
from opmatrix.views.wording import CAUSE_WORDS

_NO_SCRIPT = "# The probe could not write a script that shows this failure with torch alone."


def repro_scripts(explanation: Explanation, operator: OperatorEvidence) -> str:
    """A script for each failure, under a comment. Transforms that share a script share its comment."""
    where = f"torch {explanation.torch} on {explanation.device}"
    scripts = []
    for failure, transforms in _selected(operator):
        comments = [f"--- {operator.name} {_headline(failure, transforms)} ({where})"]
        comments += [f"Expected: {failure.expected}", f"Actual: {failure.actual}"] if failure.expected else []
        lines = [f"# {one_line(comment)}" for comment in comments]
        scripts.append("\n".join([*lines, failure.repro.strip("\n") or _NO_SCRIPT]))
    return "\n\n\n".join(scripts or [f"# {one_line(_nothing(explanation, operator))}"]) + "\n"


def bug_report(explanation: Explanation, operator: OperatorEvidence) -> Page:
    """A section for each failure, whole enough to be filed by itself."""
    sections = []
    for failure, transforms in _selected(operator):
        expected, actual = _expected_and_actual(failure)
        versions: list[tuple[str, Text]] = [
            ("torch", Code(explanation.torch)),
            ("commit", Code(explanation.commit)),
            ("platform", explanation.platform),
            ("device", explanation.device),
            ("releases", _releases(failure, operator.cells[transforms[0]])),
        ]
        blocks: list[Block] = [
            Listing(failure.repro or _NO_SCRIPT),
            Facts([("call", Code(failure.call)), ("expected", expected), ("actual", actual)]),
            Section("Versions", [Facts(versions)]),
        ]
        sections.append(Section((Code(operator.name), f" {_headline(failure, transforms)}"), blocks))
    return Page("", sections or [Paragraph(_nothing(explanation, operator))])


def _selected(operator: OperatorEvidence) -> list[tuple[FailureEvidence, list[str]]]:
    pairs = [
        (failure, [name for name in failure.transforms if name in operator.cells]) for failure in operator.failures
    ]
    return [(failure, transforms) for failure, transforms in pairs if transforms]


def _headline(failure: FailureEvidence, transforms: list[str]) -> str:
    trigger = f", with {failure.trigger}" if failure.trigger else ""
    return f"under {', '.join(transforms)}{trigger}: {CAUSE_WORDS[failure.cause].meaning}"


def _releases(failure: FailureEvidence, cell: CellEvidence) -> str:
    outcomes = []
    for version, verdict in cell.releases.items():
        issues = [(issue.cause, issue.trigger) for issue in verdict.issues] if verdict else []
        if verdict and (failure.cause, failure.trigger) in [(verdict.cause, ""), *issues]:
            outcomes.append(f"{version} fails")
        elif verdict and verdict.support and not failure.trigger:
            outcomes.append(f"{version} passes")
    return f"{', '.join(outcomes)} (on the CPU)" if outcomes else ""


def _expected_and_actual(failure: FailureEvidence) -> tuple[Text, Text]:
    if failure.expected:
        return Code(failure.expected), (Code(failure.actual), f" ({failure.message})")
    expected = {
        Cause.WRONG_RESULT: "The result agrees with the reference that the script computes.",
        Cause.FALLBACK: "One batched call, with no warning of a performance drop.",
    }
    return expected.get(failure.cause, "It runs, as it does without the transform."), failure.message


def _nothing(explanation: Explanation, operator: OperatorEvidence) -> str:
    others = dict.fromkeys(name for failure in operator.failures for name in failure.transforms)
    hint = f" It fails in other columns: give --transforms {','.join(others)}." if others else ""
    where = f"torch {explanation.torch} on {explanation.device}"
    return f"{operator.name} has no measured No under {', '.join(operator.cells)} ({where}).{hint}"
