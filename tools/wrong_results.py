"""Write docs/wrong-results.md from the shipped measurements: `python -m tools.wrong_results`."""

from collections.abc import Sequence
from pathlib import Path

from opmatrix.analysis.history import History
from opmatrix.model.causes import Cause, Severity, describe_trigger
from opmatrix.model.faults import Fault, Occurrence, group_faults
from opmatrix.model.snapshot import load_shipped, shipped_releases
from opmatrix.system.text import plural
from opmatrix.views.layout import page_markdown
from opmatrix.views.page import Bullets, Code, Listing, Page, Paragraph, Section, Text
from opmatrix.views.wording import code_list

PAGE = Path(__file__).parents[1] / "docs" / "wrong-results.md"
_OPERATORS_OF_A_CAUSE = 8


def wrong_results_of(release: str) -> list[Fault]:
    found = (
        Occurrence(row, column, failure)
        for row, cells in sorted(load_shipped(release).measurements.items())
        for column, measurement in cells.items()
        for failure in measurement.failures
    )
    return group_faults(occurrence for occurrence in found if occurrence.failure.cause is Cause.WRONG_RESULT)


def document() -> str:
    releases = shipped_releases()
    faults: list[tuple[str, Fault]] = []
    seen: set[object] = set()
    for release in releases:
        for fault in wrong_results_of(release):
            # A later release may give the same fault another root, so a fault that shows in a known place is not new.
            marks = {fault.root, *map(_place, fault.occurrences)}
            if seen.isdisjoint(marks):
                faults.append((release, fault))
            seen |= marks
    histories = {release: History(release) for release in releases}
    groups: dict[str, list[Text]] = {title: [] for title in _titles(releases)}
    for release, fault in faults:
        later = histories[release].later(fault.occurrences)
        title = f"Not fixed in {releases[-1]}"
        if len(later) == len(fault.operators):
            title = f"Fixed in {max((entry.release for entry in later), key=releases.index)}"
        groups[title].append(_line(fault, "" if release == releases[0] else release))
    sections = [Section(title, [Bullets(lines)]) for title, lines in groups.items()]
    return page_markdown(Page("Wrong results", [*_introduction(faults), *sections]))


def _place(found: Occurrence) -> tuple[str, str, str]:
    return found.operator, found.transform, found.failure.trigger


def _titles(releases: Sequence[str]) -> list[str]:
    return [f"Not fixed in {releases[-1]}", *(f"Fixed in {release}" for release in reversed(releases))]


def _introduction(faults: Sequence[tuple[str, Fault]]) -> list[Paragraph | Listing]:
    operators = {name for _, fault in faults for name in fault.operators}
    release, fault = min(faults, key=lambda cause: (bool(cause[1].triggers), len(cause[1].example.transform)))
    example = fault.example
    command = f"$ opmatrix explain {example.operator} --snapshot {release} --transforms {example.transform} --repro"
    return [
        Paragraph(
            f"These calls give a wrong answer and no error: {plural(len(faults), 'cause')} in "
            f"{plural(len(operators), 'operator')}, in the shipped CPU measurements. For example:"
        ),
        Paragraph((Code(example.failure.call), f" under {example.transform}: {example.failure.message}")),
        Paragraph("Each has a script that needs only torch, and that the probe ran before it kept the result:"),
        Listing(command, "console"),
        Paragraph(
            (
                "A line is one cause, with the simplest transform and input that show it. ",
                *(Code("opmatrix gaps --ops '*'"), " gives the numbers. An operator's removal counts as a fix. "),
                *(Code("python -m tools.wrong_results"), " writes this page."),
            )
        ),
    ]


def _line(fault: Fault, since: str) -> Text:
    example = fault.example
    operators = list(dict.fromkeys([example.operator, *fault.operators]))
    trigger = f", {describe_trigger(example.failure.trigger)}" if example.failure.trigger else ""
    return (
        *code_list(operators, _OPERATORS_OF_A_CAUSE),
        f": {example.transform}{trigger}",
        " (dtype only)" if fault.severity is Severity.DTYPE else "",
        f" (since {since})" if since else "",
    )


if __name__ == "__main__":
    PAGE.write_text(document(), encoding="utf-8")
