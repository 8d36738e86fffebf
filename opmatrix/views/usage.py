"""An overview of a trace, as a page or for a spreadsheet."""

from collections.abc import Sequence

from opmatrix.analysis.usage import Overview, Used
from opmatrix.system.text import csv_text, first_few, percent, plural
from opmatrix.views.page import Bullets, Code, Column, Page, Paragraph, Section, Table
from opmatrix.views.wording import code_list

_LABELS_TO_NAME = 5
_FIGURES = [Column(name, "number") for name in ("forward", "backward", "labels")]


def overview_page(overview: Overview) -> Page:
    if not overview.labels:
        return Page("Usage", [Paragraph("Nothing was recorded: no traced program called torch.")])
    operators = [api for api in overview.apis if not api.metadata]
    metadata = [api for api in overview.apis if api.metadata]
    coverage, missed = overview.coverage, overview.coverage.missed or []
    rate = f"Coverage: {coverage.used:,} of {coverage.overridable:,} overridable APIs ({percent(coverage.rate)})."
    apis = [(api.name, *_figures(api), api.operator or "-") for api in operators]
    aten = [(used.name, *_figures(used)) for used in overview.aten]
    forms = [(f"{form.calls:,}", form.example) for form in overview.forms]
    shapes = [(shape.name, shape.phase, shape.argument, shape.text) for shape in overview.shapes]
    blocks = [
        Paragraph(f"torch {', '.join(overview.torch)}; {_labels(overview.labels)}."),
        Section(
            _title("API", operators), [Table([Column("API", "code"), *_FIGURES, Column("operator", "code")], apis)]
        ),
        Section(_title("metadata API", metadata) + ", without weight", [_names([api.name for api in metadata])]),
        Section(_title("ATen operator", overview.aten), [Table([Column("operator", "code"), *_FIGURES], aten)]),
        Section(
            plural(len(forms), "form"), [Table([Column("calls", "number"), Column("smallest call", "code")], forms)]
        ),
        Section(
            "Shapes (? varied; ... varied in rank)",
            [Table([Column("name", "code"), "pass", "argument", "seen"], shapes)],
        ),
        Section(
            f"{plural(len(overview.without_opinfo), 'used API')} without an OpInfo", [_names(overview.without_opinfo)]
        ),
        Section(plural(len(missed), "missed API"), [Paragraph(Code(name)) for name in missed]),
        Paragraph(rate + (" --missed lists the rest." if coverage.missed is None else "")) if overview.apis else None,
        Section("Not seen", [Bullets([f"{unseen.note} In {_labels(unseen.labels)}." for unseen in overview.unseen])]),
    ]
    return Page("Usage", blocks)


def overview_csv(overview: Overview) -> str:
    """The APIs, or the ATen operators of a trace without any, in a form that `--usage` reads."""
    listed: Sequence[Used] = overview.apis or overview.aten
    rows = [(used.name, used.calls, used.forward, used.backward, used.labels) for used in listed]
    return csv_text([("name", "count", "forward", "backward", "labels"), *rows])


def _names(names: Sequence[str]) -> Paragraph:
    return Paragraph(code_list(names))


def _figures(used: Used) -> tuple[str, ...]:
    return tuple(f"{number:,}" for number in (used.forward, used.backward, used.labels))


def _title(noun: str, listed: Sequence[Used]) -> str:
    return f"{plural(len(listed), noun)} ({plural(sum(used.calls for used in listed), 'call')})"


def _labels(labels: Sequence[str]) -> str:
    return f"{plural(len(labels), 'label')}: {first_few(labels, _LABELS_TO_NAME)}"
