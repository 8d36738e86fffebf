"""An overview of a trace, for the terminal or a spreadsheet."""

from collections.abc import Sequence

from opmatrix.analysis.usage import Overview, Used
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import csv_text, first_few, percent, plural

_LABELS_TO_NAME = 5


def overview_text(overview: Overview, terminal: Terminal) -> str:
    if not overview.labels:
        return "Nothing was recorded: no traced program called torch."
    operators = [api for api in overview.apis if not api.metadata]
    metadata = [api for api in overview.apis if api.metadata]
    coverage = overview.coverage
    sections = [terminal.wrap(f"torch {', '.join(overview.torch)}; {_labels(overview.labels)}.")]

    def section(title: str, body: str) -> None:
        sections.append(f"{terminal.paint(terminal.wrap(title), 'bold')}\n{body}")

    def words(names: Sequence[str]) -> str:
        return terminal.wrap(", ".join(names), indent=2)

    if operators:
        rows = [(api.name, *_figures(api), api.operator or "-") for api in operators]
        header = ("API", "forward", "backward", "labels", "operator")
        section(_title("API", operators), terminal.table(header, rows, "lrrrl"))
    if metadata:
        section(_title("metadata API", metadata) + ", without weight", words([api.name for api in metadata]))
    if overview.aten:
        table = terminal.table(
            ("operator", "forward", "backward", "labels"), [(op.name, *_figures(op)) for op in overview.aten], "lrrr"
        )
        section(_title("ATen operator", overview.aten), table)
    if overview.shapes:
        shapes = [(shape.name, shape.phase, shape.argument, shape.text) for shape in overview.shapes]
        section("Shapes (? varied; ... varied in rank)", terminal.table(("name", "pass", "argument", "seen"), shapes))
    if overview.without_opinfo:
        section(f"{plural(len(overview.without_opinfo), 'used API')} without an OpInfo", words(overview.without_opinfo))
    if coverage.missed:
        section(plural(len(coverage.missed), "missed API"), "\n".join(f"  {name}" for name in coverage.missed))
    if overview.apis:
        rate = f"Coverage: {coverage.used:,} of {coverage.overridable:,} overridable APIs ({percent(coverage.rate)})."
        sections.append(terminal.wrap(rate + (" --missed lists the rest." if coverage.missed is None else "")))
    if overview.unseen:
        notes = (terminal.wrap(f"{each.note} In {_labels(each.labels)}.", 2, "- ") for each in overview.unseen)
        section("Not seen", "\n".join(notes))
    return "\n\n".join(sections)


def overview_csv(overview: Overview) -> str:
    """The APIs, or the ATen operators of a trace without any, in a form that `--usage` reads."""
    listed: Sequence[Used] = overview.apis or overview.aten
    rows = [(used.name, used.calls, used.forward, used.backward, used.labels) for used in listed]
    return csv_text([("name", "count", "forward", "backward", "labels"), *rows])


def _figures(used: Used) -> tuple[str, ...]:
    return tuple(f"{number:,}" for number in (used.forward, used.backward, used.labels))


def _title(noun: str, used: Sequence[Used]) -> str:
    return f"{plural(len(used), noun)} ({plural(sum(each.calls for each in used), 'call')})"


def _labels(labels: Sequence[str]) -> str:
    return f"{plural(len(labels), 'label')}: {first_few(labels, _LABELS_TO_NAME)}"
