"""An operator's measured faults as scripts, and as bug reports."""

from opmatrix.analysis.explanation import Answer, OperatorEvidence
from opmatrix.model.causes import Cause
from opmatrix.model.faults import Fault, Root
from opmatrix.model.records import Failure
from opmatrix.model.verdict import Verdict
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.text import one_line
from opmatrix.views.page import Block, Code, Facts, Listing, Page, Paragraph, Section, Text, plain
from opmatrix.views.wording import fault_words, func_names

_NO_SCRIPT = "# The probe could not write a script that shows this failure with torch alone."


def repro_scripts(answer: Answer) -> str:
    """A script for each fault, under comments that say what it shows."""
    faults, scripts = _asked_for(answer), []
    for fault in faults:
        failure = fault.example.failure
        comments = [plain(fault_words(fault).sentence), f"Seen on {_where(answer)}."]
        comments += [f"--fault {fault.id} prints this script alone."] if faults[1:] else []
        comments += [f"Expected: {failure.expected}", f"Actual: {failure.actual}"] if failure.expected else []
        lines = [f"# {one_line(comment)}" for comment in comments]
        scripts.append("\n".join([*lines, failure.repro.strip("\n") or _NO_SCRIPT]))
    return "\n\n\n".join(scripts or [f"# {one_line(_nothing(answer))}"]) + "\n"


def bug_report(answer: Answer) -> Page:
    """A section for each fault, whole enough to be filed by itself."""
    explanation, sections = answer.explanation, []
    for fault in _asked_for(answer):
        failure, words = fault.example.failure, fault_words(fault)
        expected, actual = _expected_and_actual(failure)
        facts: list[tuple[str, Text]] = [
            ("call", Code(failure.call)),
            ("expected", expected),
            ("actual", actual),
            ("shows under", ", ".join(words.transforms) if words.transforms[1:] else ""),
        ]
        versions: list[tuple[str, Text]] = [
            ("torch", Code(explanation.torch)),
            ("commit", Code(explanation.commit)),
            ("platform", explanation.platform),
            ("device", explanation.device),
            ("releases", _releases(fault, _operator(answer))),
        ]
        blocks: list[Block] = [
            Listing(failure.repro or _NO_SCRIPT),
            Facts(facts),
            Section("Versions", [Facts(versions)]),
        ]
        sections.append(Section(words.sentence, blocks))
    return Page("", sections or [Paragraph(_nothing(answer))])


def _operator(answer: Answer) -> OperatorEvidence:
    if answer.explanation.evidence == "declared":
        raise OpmatrixError(
            'a script needs measurements, and the evidence here is declared. Give --evidence both, or evidence="both".'
        )
    if answer.operator is None:
        raise OpmatrixError("a script needs one operator, and this message names none. Ask without --repro first.")
    return answer.operator


def _asked_for(answer: Answer) -> list[Fault]:
    """The faults of the selected transforms, or the one that was chosen by its id."""
    _operator(answer)
    return [fault for fault in answer.faults if fault.example.selected or answer.is_one_fault]


def _where(answer: Answer) -> str:
    return f"torch {answer.explanation.torch}, device {answer.explanation.device}"


def _releases(fault: Fault, operator: OperatorEvidence) -> str:
    """The shipped releases that have the same fault, and the first on which its script passes."""
    cell = operator.cells.get(fault.example.transform)
    releases = cell.releases.items() if cell else ()
    failing = [version for version, verdict in releases if verdict and fault.root in _roots(verdict)]
    outcomes = [f"seen in {', '.join(failing)}"] if failing else []
    outcomes += [f"fixed in {fault.fixed_in}"] if fault.fixed_in else []
    return f"{'; '.join(outcomes)} (on the CPU)" if outcomes else ""


def _roots(verdict: Verdict) -> list[Root]:
    return [(verdict.cause, verdict.root), *((issue.cause, issue.root) for issue in verdict.issues)]


def _expected_and_actual(failure: Failure) -> tuple[Text, Text]:
    if failure.expected:
        return Code(failure.expected), (Code(failure.actual), f" ({failure.message})")
    expected = {
        Cause.WRONG_RESULT: "The result agrees with the reference that the script computes.",
        Cause.FALLBACK: "One batched call, with no warning of a performance drop.",
    }
    return expected.get(failure.cause, "It runs, as it does without the transform."), failure.message


def _nothing(answer: Answer) -> str:
    operator = _operator(answer)
    others = dict.fromkeys(fault.example.transform for fault in answer.faults)
    hint = f" It fails in other columns: give --transforms {','.join(others)}." if others else ""
    return (
        f"{operator.name} has no measured fault under {', '.join(func_names(operator.cells))} ({_where(answer)}).{hint}"
    )
