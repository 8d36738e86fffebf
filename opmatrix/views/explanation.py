"""An explanation as a page, and as the string that the Python API returns."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from opmatrix.analysis.explanation import (
    CellEvidence,
    DeclarationNote,
    ExemptionNote,
    Explanation,
    OperatorEvidence,
    OpInfoNote,
)
from opmatrix.model.advice import UNTRIED
from opmatrix.model.causes import Cause
from opmatrix.model.records import OP_DB, with_variant
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support, Verdict, describe_verdict
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import first_few, json_text
from opmatrix.views.layout import page_html, page_markdown, page_text
from opmatrix.views.page import (
    Block,
    Bullets,
    Code,
    Column,
    Facts,
    Item,
    Listing,
    Page,
    Paragraph,
    Section,
    Style,
    Styled,
    Table,
    Text,
    lines,
    parts,
    with_code,
)
from opmatrix.views.repro import bug_report, repro_scripts
from opmatrix.views.wording import CAUSE_WORDS, describe_call, describe_count, describe_share

_STYLES: dict[Support, Style] = {Support.YES: "green", Support.NO: "red", Support.UNKNOWN: "yellow"}
_CANDIDATES_SHOWN = 12


def explanation_page(explanation: Explanation) -> Page:
    blocks = list(_question_blocks(explanation))
    operator = explanation.operator
    if operator is None:
        return Page("Explanation", blocks)
    common = _common(operator)
    blocks += [_heading(explanation, operator, common), _known_issues(operator)]
    blocks += [_cell_block(name, cell, common) for name, cell in operator.cells.items()]
    blocks += [_cell_advice(operator, explanation.advice if explanation.obstacle else ()), *_release_blocks(operator)]
    if any(failure.repro for failure in operator.failures):
        blocks.append(
            Paragraph("Add --repro for a script that shows each failure, and --format markdown for a bug report.")
        )
    return Page(("Explanation of ", Code(operator.name)), blocks)


def _question_blocks(explanation: Explanation) -> Iterator[Block]:
    yield Facts([("your line", Code(explanation.where or "")), ("code", Code(explanation.source))])
    about = f"The kernel is {explanation.kernel}. " if explanation.kernel else ""
    unknown = "opmatrix has no particular advice for this message." if explanation.obstacle else ""
    yield Paragraph((about, *parts(with_code(explanation.meaning or unknown))))
    if explanation.obstacle:
        yield Section(UNTRIED, [Bullets(list(map(with_code, explanation.advice))), Listing(explanation.advice_code)])
    if others := explanation.other_kernels:
        yield Paragraph(f"The text also names {first_few(others, _CANDIDATES_SHOWN)}. Ask about each by its name.")
    rows = [
        [row, f"seen under {', '.join(transforms)}" if transforms else "by its name"]
        for row, transforms in explanation.candidates.items()
    ]
    hidden = len(rows) - _CANDIDATES_SHOWN
    rest = Paragraph(f"and {hidden} more, which --format json lists") if hidden > 0 else None
    yield Section("", [Table([Column("may come from", "code"), "why"], rows[:_CANDIDATES_SHOWN]), rest])
    if explanation.operator is None:
        yield Paragraph(
            "opmatrix diagnose SCRIPT runs your program, and opmatrix check your model, "
            "to find every line that is to blame and to try fixes."
        )


def _known_issues(operator: OperatorEvidence) -> Block:
    """What the cells below do not show: failures at edge inputs, and wrong results in other columns."""
    items = []
    for failure in operator.failures:
        if transforms := [name for name in failure.transforms if failure.trigger or name not in operator.cells]:
            style: Style = "red" if failure.cause is Cause.WRONG_RESULT else ""
            what = Styled(CAUSE_WORDS[failure.cause].meaning.capitalize(), style)
            where = f" under {', '.join(transforms)}, with {failure.trigger or 'an ordinary call'}"
            items.append(Item((what, where), [describe_call(failure.call, failure.message)]))
    return Section("Known issues", [Bullets(items)])


def _cell_advice(operator: OperatorEvidence, given: tuple[str, ...]) -> Block:
    """Each sentence of advice once, under the transforms that it is for. It leaves out those `given` above."""
    owners: dict[str, list[str]] = {}
    advised = [((name,), cell.advice) for name, cell in operator.cells.items()]
    for transforms, sentences in advised + [(failure.transforms, failure.advice) for failure in operator.failures]:
        for sentence in sentences:
            owners.setdefault(sentence, []).extend(transforms)
    groups: dict[str, list[Text]] = {}
    for sentence, names in owners.items():
        if sentence not in given:
            groups.setdefault(", ".join(dict.fromkeys(names)), []).append(with_code(sentence))
    skeletons = dict.fromkeys(cell.advice_code for cell in operator.cells.values() if not given)
    return Section("Advice", [Bullets([Item(*group) for group in groups.items()]), *map(Listing, skeletons)])


class _Common(Struct, frozen=True):
    """What would repeat under every transform, and so goes in the heading."""

    declared_unknown: Verdict | None
    """The Unknown that the declarations give for most transforms, as they do when no test files were read."""
    declarations: list[DeclarationNote]


def _common(operator: OperatorEvidence) -> _Common:
    cells = list(operator.cells.values())
    declared = [cell.declared for cell in cells if cell.measured]
    unknowns = [verdict for verdict in declared if verdict and verdict.support is Support.UNKNOWN]
    everywhere = [note for note in cells[0].declarations if all(note in cell.declarations for cell in cells)]
    return _Common(
        unknowns[0] if len(unknowns) > 1 and len(set(unknowns)) == 1 else None, everywhere if cells[1:] else []
    )


def _declaration_fact(note: DeclarationNote) -> tuple[str, str]:
    harmless = note.kind in ("other", "tolerance")
    return "no skip" if harmless else "active" if note.active else "inactive", note.description


def _heading(explanation: Explanation, operator: OperatorEvidence, common: _Common) -> Block:
    usage = f"{describe_count(operator.usage)} by {operator.ranking}, {describe_share(operator.usage_share)} of all"
    declared_unknown = common.declared_unknown
    facts = [
        ("APIs", ", ".join(operator.apis)),
        ("usage", usage if operator.usage else f"not in {operator.ranking}"),
        *(("OpInfo", _describe_opinfo(opinfo, operator.name, explanation.device)) for opinfo in operator.opinfos),
        ("OpInfo", "" if operator.opinfos else "none"),
        ("see also", ", ".join(operator.namesakes)),
        ("rests on", explanation.rests_on),
        (
            "declared",
            f"Unknown, unless a transform below says otherwise: {declared_unknown.detail}" if declared_unknown else "",
        ),
        *map(_declaration_fact, common.declarations),
    ]
    return Section(Code(operator.name), [Facts(facts)])


def _describe_opinfo(opinfo: OpInfoNote, row: str, device: str) -> str:
    kinship = "" if opinfo.name == row else ", of which this is an alias or the in-place form"
    label = f"{with_variant(opinfo.name, opinfo.variant)} from {opinfo.origin}{kinship}"
    if opinfo.left_out:
        return f"{label}; left out on {device}: {opinfo.left_out}"
    flags = ("supports_autograd", "supports_forward_ad", "supports_fwgrad_bwgrad")
    claims = ", ".join(flag for flag in flags if getattr(opinfo, flag)) or "no autograd"
    return f"{label}; claims {claims}" if opinfo.origin == OP_DB else label


def _cell_block(transform: str, cell: CellEvidence, common: _Common) -> Block:
    verdict = cell.verdict
    facts = []
    if entry := cell.exemption:
        facts.append(("exemption", _describe_exemption(entry, cell)))
    if measured := cell.measured:
        facts += [
            ("measured", _with_detail(measured)),
            ("samples", "" if measured.cause is Cause.PASSED else cell.samples),  # The detail of a pass has them.
            ("kernels", ", ".join(measured.kernels)),
            ("needs", ", ".join(measured.conditions)),
            ("polyfill", "works with opmatrix.polyfill()" if cell.polyfills else ""),
        ]
    if declared := cell.declared:
        facts.append(("declared", "" if declared == common.declared_unknown else _with_detail(declared)))
        facts += [
            _declaration_fact(note) for note in cell.declarations if note not in (*cell.quoted, *common.declarations)
        ]
    if verdict.support is Support.UNKNOWN and not entry and verdict not in (measured, declared):
        facts.append(("why", verdict.detail))
    facts.append(("note", "The declarations and the run disagree; the run decides." if cell.disagrees else ""))
    facts.append(("to decide", cell.remedy))
    label = Styled(describe_verdict(verdict), _STYLES[verdict.support])
    return Section((f"{transform} ({transform_named(transform).meaning}): ", label), [Facts(facts)])


def _describe_exemption(entry: ExemptionNote, cell: CellEvidence) -> str:
    label = {"test": "about PyTorch's test", "by_design": "by design"}.get(entry.kind, entry.support.label)
    if entry.applied:
        effect = ""
    elif entry.kind == "override":
        effect = " Not applied: an exemption never hides a wrong result or a crash."
    else:
        effect = " The run decides." if cell.measured else ""
    return f"{label}: {entry.reason} ({entry.place}){effect} {entry.link}"


def _with_detail(verdict: Verdict) -> str:
    return f"{describe_verdict(verdict)}: {verdict.detail}"


def _release_blocks(operator: OperatorEvidence) -> Iterator[Block]:
    history = {name: cell.releases for name, cell in operator.cells.items()}
    if not any(verdict for releases in history.values() for verdict in releases.values()):
        return
    rows = [[name, *map(_in_a_word, releases.values())] for name, releases in history.items()]
    versions = list(next(iter(history.values())))
    yield Table(["transform", *versions], rows, "In each shipped torch release, measured on the CPU, exemptions aside:")
    changes: dict[str, list[str]] = {}
    for name, releases in history.items():
        for change in _changes(releases):
            changes.setdefault(change, []).append(name)
    yield lines(*(f"{change}: {', '.join(names)}." for change, names in changes.items()))


def _in_a_word(verdict: Verdict | None) -> str:
    if verdict is None:
        return "not run"
    return f"No ({verdict.cause})" if verdict.support is Support.NO else verdict.support.label


def _changes(releases: dict[str, Verdict | None]) -> Iterator[str]:
    decided = [
        (version, verdict.support)
        for version, verdict in releases.items()
        if verdict and verdict.support is not Support.UNKNOWN
    ]
    for (_, before), (version, after) in pairwise(decided):
        if before is not after:
            yield f"{'Fixed' if after else 'Regressed'} in {version}"


class Explained(str):
    """The text that `opmatrix explain` prints, with its other formats.

    >>> explained = explain("cdist", "jvp", snapshot="2.13.0")
    >>> explained.advice[0]
    'It works with `opmatrix.polyfill()`, as measured (rule: cdist).'
    """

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
