"""Write docs/wrong-results.md from the shipped measurements: `python -m tools.wrong_results`."""

from collections.abc import Sequence
from pathlib import Path

from opmatrix.analysis.history import History
from opmatrix.analysis.roots import Occurrence, RootCause, group_by_root, occurrences_of
from opmatrix.model.causes import Cause
from opmatrix.model.snapshot import load_shipped, shipped_releases
from opmatrix.model.triggers import describe_trigger
from opmatrix.system.text import plural
from opmatrix.views.layout import page_markdown
from opmatrix.views.page import Bullets, Code, Listing, Page, Paragraph, Section, Text
from opmatrix.views.wording import code_list

PAGE = Path(__file__).parents[1] / "docs" / "wrong-results.md"
_OPERATORS_OF_A_CAUSE = 8


def wrong_results_of(release: str) -> list[RootCause]:
    rows = sorted(load_shipped(release).measurements.items())
    found = (occurrence for row, cells in rows for occurrence in occurrences_of(row, cells))
    return group_by_root(occurrence for occurrence in found if occurrence.failure.cause is Cause.WRONG_RESULT)


def document() -> str:
    releases = shipped_releases()
    causes: list[tuple[str, RootCause]] = []
    seen: set[object] = set()
    for release in releases:
        for root in wrong_results_of(release):
            # A later release may name the same fault otherwise.
            marks = {root.name, *map(_place, root.occurrences)}
            if seen.isdisjoint(marks):
                causes.append((release, root))
            seen |= marks
    histories = {release: History(release) for release in releases}
    groups: dict[str, list[Text]] = {title: [] for title in _titles(releases)}
    listed = {root.name for _, root in causes}
    still_there = [root for root in wrong_results_of(releases[-1]) if root.name in listed]
    for release, root in causes:
        # Two causes can meet in one call. It goes on failing for the other one after this one is fixed.
        of_others = {_place(found) for other in still_there if other.name != root.name for found in other.occurrences}
        later = histories[release].later(found for found in root.occurrences if _place(found) not in of_others)
        title = f"Not fixed in {releases[-1]}"
        if len(later) == len(root.operators):
            title = f"Fixed in {max((entry.release for entry in later), key=releases.index)}"
        groups[title].append(_line(root, "" if release == releases[0] else release))
    sections = [Section(title, [Bullets(lines)]) for title, lines in groups.items()]
    return page_markdown(Page("Wrong results", [*_introduction(causes), *sections]))


def _place(found: Occurrence) -> tuple[str, str, str]:
    return found.operator, found.transform, found.failure.trigger


def _titles(releases: Sequence[str]) -> list[str]:
    return [f"Not fixed in {releases[-1]}", *(f"Fixed in {release}" for release in reversed(releases))]


def _introduction(causes: Sequence[tuple[str, RootCause]]) -> list[Paragraph | Listing]:
    operators = {name for _, root in causes for name in root.operators}
    release, root = min(causes, key=lambda cause: (bool(cause[1].triggers), len(cause[1].example.transform)))
    example = root.example
    command = f"$ opmatrix explain {example.operator} --snapshot {release} --transforms {example.transform} --repro"
    return [
        Paragraph(
            f"These calls give a wrong answer and no error: {plural(len(causes), 'cause')} in "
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


def _line(root: RootCause, since: str) -> Text:
    example = root.example
    operators = list(dict.fromkeys([example.operator, *root.operators]))
    trigger = f", {describe_trigger(example.failure.trigger)}" if example.failure.trigger else ""
    return (
        *code_list(operators, _OPERATORS_OF_A_CAUSE),
        f": {example.transform}{trigger}" + " (dtype only)" * root.only_dtype,
        f" (since {since})" * bool(since),
    )


if __name__ == "__main__":
    PAGE.write_text(document(), encoding="utf-8")
