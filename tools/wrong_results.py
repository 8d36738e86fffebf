"""Write docs/wrong-results.md from the shipped measurements: `python -m tools.wrong_results`."""

from collections.abc import Iterable
from pathlib import Path

from opmatrix.model.causes import Cause
from opmatrix.model.faults import Fault, Kind, Occurrence, all_faults
from opmatrix.model.snapshot import shipped_releases
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.text import plural
from opmatrix.views.layout import page_markdown
from opmatrix.views.page import Block, Bullets, Code, Listing, Page, Paragraph, Section, with_code
from opmatrix.views.wording import Phrase, fault_words, repro_command, short_operator

PAGE = Path(__file__).parents[1] / "docs" / "wrong-results.md"
_MILDER = {
    Kind.NAN: "NaN for a finite result",
    Kind.CONSTANT_INPUT: "Derivatives by inputs that autograd treats as constants",
    Kind.DTYPE: "Other dtypes",
}
_SHARED = "†"


def silent_faults(release: str) -> list[Fault]:
    """The faults that give no error, as `opmatrix report --ops '*' --snapshot RELEASE` lists them."""
    matrix = OperatorSet.from_settings(Settings(snapshot=(release,), ops=("*",))).matrix()
    return [fault for fault in all_faults(matrix) if fault.cause is Cause.WRONG_RESULT]


def count(faults: Iterable[Fault]) -> str:
    """Such as `60 faults in 90 operators`. The README gives the same words for the oldest release."""
    wrong = [fault for fault in faults if fault.is_wrong_result]
    operators = {found.operator for fault in wrong for found in fault.occurrences if found.effect is Kind.WRONG_VALUE}
    return f"{plural(len(wrong), 'fault')} in {plural(len(operators), 'operator')}"


def document() -> str:
    first, *later = shipped_releases()
    silent = silent_faults(first)
    wrong = [fault for fault in silent if fault.is_wrong_result]
    zero = [fault for fault in wrong if fault.example.failure.reason is Cause.NOT_DIFFERENTIABLE]
    usual = [fault for fault in wrong if fault.kind is Kind.WRONG_VALUE and fault not in zero]
    corners = [fault for fault in wrong if fault not in usual and fault not in zero]
    milder = [fault for fault in silent if not fault.is_wrong_result]
    opening = (
        f"On the CPU, torch {first} gives a wrong number or shape, or a derivative of zero, with no error: "
        f"{count(wrong)}. Each is listed by its most used operator and its simplest transform. "
        f"{_SHARED} marks what ordinary autograd gets wrong too. `explain` gives the others, and a script:"
    )
    command = f"$ {repro_command(usual[0])} --snapshot {first}"
    others = [
        (f"{title}: ", *_operators(of_kind), ".")
        for kind, title in _MILDER.items()
        if (of_kind := [fault for fault in milder if fault.example.effect is kind])
    ]
    blocks: list[Block] = [
        Paragraph(with_code(opening)),
        Listing(command, "console"),
        Section("In usual calls", [Bullets(_lines(usual))]),
        Section("Derivatives that are silently zero", [Paragraph(_operators(zero))]),
        Section("With unusual options or inputs", [Bullets(_lines(corners))]),
        *(Section(f"New in {release}", [Bullets(_lines(_new_in(release)))]) for release in later),
        Section("Milder, and not counted", [Bullets(others)]),
        Paragraph((Code("python -m tools.wrong_results"), " writes this page.")),
    ]
    return page_markdown(Page("Wrong results", blocks))


def _new_in(release: str) -> list[Fault]:
    """The wrong results whose scripts still passed on the release before."""
    releases = shipped_releases()
    before = releases[releases.index(release) - 1]
    wrong = (fault for fault in silent_faults(release) if fault.is_wrong_result)
    return [fault for fault in wrong if before in fault.example.failure.passes_on]


def _marks(found: Occurrence) -> str:
    failure = found.failure
    return (_SHARED if failure.autograd else "") + (f" (fixed in {failure.fixed_in})" if failure.fixed_in else "")


def _operators(faults: Iterable[Fault]) -> Phrase:
    """The operator that best shows each fault, with its marks."""
    marked = dict.fromkeys((short_operator(fault.example.operator), _marks(fault.example)) for fault in faults)
    return tuple(part for name, marks in marked for part in (", ", Code(name), marks))[1:]


def _lines(faults: Iterable[Fault]) -> list[Phrase]:
    def line(fault: Fault) -> Phrase:
        words = fault_words(fault)
        condition = (" ", *words.condition) if words.condition else ()
        return (Code(words.operators[0]), " ", *words.under, *condition, _marks(fault.example))

    return list(map(line, faults))


if __name__ == "__main__":
    PAGE.write_text(document(), encoding="utf-8")
