"""An explanation as a page, and as the string that the Python API returns."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from opmatrix.analysis.explanation import (
    Answer,
    CellEvidence,
    DeclarationNote,
    ExemptionNote,
    Explanation,
    OperatorEvidence,
    OpInfoNote,
)
from opmatrix.model.advice import UNTRIED, advise_on_fault
from opmatrix.model.causes import Cause, Scope
from opmatrix.model.faults import Fault, Kind, Occurrence, group_faults, is_corner, occurrences_in_row, worst_in
from opmatrix.model.matrix import Row, fold_columns
from opmatrix.model.records import LAST_RESORT, OP_DB, with_variant
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source, Support, Verdict, describe_verdict
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import first_few, json_text
from opmatrix.views.layout import page_html, page_markdown, page_text
from opmatrix.views.page import (
    Block,
    Bullets,
    Code,
    Column,
    Facts,
    Listing,
    NestedBullet,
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
from opmatrix.views.wording import (
    NO_LOOP,
    describe_effect,
    describe_help,
    describe_share,
    fault_words,
    func_names,
    listed,
)

_STYLES: dict[Support, Style] = {Support.YES: "green", Support.NO: "red", Support.UNKNOWN: "yellow"}
_CANDIDATES_SHOWN = 12
_BUT = ", but some other call does not"
_SCOPES = {
    Scope.ALWAYS: "every call",
    Scope.COMMON: "a usual call, though not every call",
    Scope.CORNER: "no usual call",
}


def explanation_page(answer: Answer) -> Page:
    """What happens to a usual call, then the faults, and last the evidence."""
    explanation, operator = answer.explanation, answer.operator
    blocks = list(_question_blocks(explanation))
    if operator is None:
        return Page("Explanation", blocks)
    [row] = answer.matrix.rows
    common = _common(operator)
    return Page(
        ("Explanation of ", Code(operator.name)),
        [
            *blocks,
            Section(Code(operator.name), [_pattern_facts(operator), lines(*_usual_call(row, operator))]),
            _faults(answer, row),
            _background(explanation, operator, common),
            *_cell_blocks(operator, common),
            *_release_blocks(operator),
        ],
    )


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


def _pattern_facts(operator: OperatorEvidence) -> Block | None:
    pattern = operator.pattern
    return Facts([("pattern", with_code(pattern.meaning)), ("example", Code(pattern.example))]) if pattern else None


def _usual_call(row: Row, operator: OperatorEvidence) -> list[Text]:
    """A sentence for each thing that happens to a usual call, worst first, with the transforms under which it does."""
    subject = "This code" if operator.pattern else "A usual call"
    groups: dict[tuple[tuple[int, ...], Styled, str], list[str]] = {}
    for name, fast in fold_columns(row.cells).items():
        verdict, worst = row.cells[name].verdict, worst_in(row, name, fast)
        if worst and not is_corner(worst.failure):
            start, end = _what_fails(worst, subject)
            key = (0, *worst.rank), Styled(start, "yellow" if worst.kind is Kind.SLOW else "red"), end
        elif verdict.support is Support.UNKNOWN:
            key = (3, 0, 0), Styled("Nothing is known", "yellow"), ""
        else:
            end = f", given {' and '.join(verdict.conditions)}" if verdict.conditions else ""
            end += ", in a loop" if verdict.in_a_loop else ""
            end += ", with nothing to differentiate" if verdict.cause is Cause.NOT_DIFFERENTIABLE else ""
            end += ", by an exemption" if verdict.exempt else ""
            end += ", by PyTorch's tests" if verdict.source is Source.DECLARED else ""
            key = (2 if worst else 1, 0, 0), Styled(f"{subject} works", "green"), end + (_BUT if worst else "")
        groups.setdefault(key, []).append(name)
    ordered = sorted(groups.items(), key=lambda pair: pair[0][0])
    return [(start, " under ", *listed(func_names(names)), *with_code(f"{end}.")) for (_, start, end), names in ordered]


def _what_fails(worst: Occurrence, subject: str) -> tuple[str, str]:
    """The words before and after the transforms."""
    failure = worst.failure
    end = ", by design" if worst.by_design else ""
    if not worst.measured:
        only_fast = transform_named(worst.transform).forbids_fallback
        return f"It {describe_effect(worst)}", (NO_LOOP if only_fast else "") + end
    if failure.scope is None and failure.partial:
        return f"At least one call {describe_effect(worst)}", f"{end}; this evidence does not say whether usual ones do"
    return f"{subject} {describe_effect(worst)}", (f" when {failure.when}" if failure.when else "") + end


def _faults(answer: Answer, row: Row) -> Block:
    """Each fault once. Advice that a pasted message has already got is left out."""
    given = answer.explanation.advice if answer.explanation.obstacle else ()
    declared = [fault for fault in group_faults(occurrences_in_row(row)) if not fault.example.measured]
    items, skeletons = [], []
    for fault in [*answer.faults, *([] if answer.is_one_fault else declared)]:
        words, advice = fault_words(fault), advise_on_fault(fault, row)
        helps = [*describe_help(fault), *(line for line in (advice.sentences if advice else ()) if line not in given)]
        facts: list[Text] = [
            _describe_scope(fault),
            ("Call: ", Code(words.call)) if words.call else "",
            f"Result: {words.message}" if fault.example.measured else words.message,
            f"Shows under: {', '.join(words.transforms)}" if words.transforms[1:] else "",
            *map(with_code, helps),
            ("For its script, add ", Code(f"--fault {fault.id} --repro")) if fault.example.failure.repro else "",
        ]
        items.append(NestedBullet(words.sentence, list(filter(None, facts))))
        skeletons += [advice.code] if advice and not given else []
    return Section("Faults, worst first", [Bullets(items), *map(Listing, dict.fromkeys(skeletons))])


def _describe_scope(fault: Fault) -> str:
    """How far a fault reaches, and how bad it is, by the names that the JSON has."""
    sentences = [
        f"Scope: {fault.scope} ({_SCOPES[fault.scope]})." if fault.scope else "",
        f"Severity: {fault.severity}, with no error." if fault.severity else "",
        "By design." if fault.kind is Kind.BY_DESIGN else "",
        "Ordinary autograd fails in the same way, so it is no gap of torch.func." if fault.autograd else "",
    ]
    return " ".join(filter(None, sentences))


class _Common(Struct, frozen=True):
    """What would repeat under every transform, and so goes in the heading."""

    declared_unknown: Verdict | None
    """The Unknown that the declarations give for most transforms, as they do when no test files were read."""
    declarations: list[DeclarationNote]


def _common(operator: OperatorEvidence) -> _Common:
    cells = list(operator.cells.values())
    declared = [cell.declared for name, cell in operator.cells.items() if cell.measured and transform_named(name).test]
    unknowns = [verdict for verdict in declared if verdict and verdict.support is Support.UNKNOWN]
    everywhere = [note for note in cells[0].declarations if all(note in cell.declarations for cell in cells)]
    return _Common(
        unknowns[0] if len(unknowns) > 1 and len(set(unknowns)) == 1 else None, everywhere if cells[1:] else []
    )


def _declaration_fact(note: DeclarationNote) -> tuple[str, str]:
    harmless = note.kind in ("other", "tolerance")
    return "no skip" if harmless else "active" if note.active else "inactive", note.description


def _background(explanation: Explanation, operator: OperatorEvidence, common: _Common) -> Block:
    usage = f"{describe_share(operator.usage_share)} of all, ranked by {operator.ranking}"
    declared_unknown = common.declared_unknown
    if operator.pattern:
        return Section("Evidence", [Facts([("rests on", explanation.rests_on)])])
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
    return Section("Evidence", [Facts(facts)])


def _describe_opinfo(opinfo: OpInfoNote, row: str, device: str) -> str:
    kinship = "" if opinfo.name == row else ", of which this is an alias or the in-place form"
    label = f"{with_variant(opinfo.name, opinfo.variant)} from {opinfo.origin}{kinship}"
    if opinfo.left_out:
        return f"{label}; left out on {device}: {opinfo.left_out}"
    flags = ("supports_autograd", "supports_forward_ad", "supports_fwgrad_bwgrad")
    claims = ", ".join(flag for flag in flags if getattr(opinfo, flag)) or "no autograd"
    return f"{label}; claims {claims}" if opinfo.origin == OP_DB else label


def _cell_blocks(operator: OperatorEvidence, common: _Common) -> Iterator[Block]:
    """A block for each verdict. Columns with the very same evidence share one."""
    groups: dict[tuple[Styled, tuple[tuple[str, str], ...]], list[str]] = {}
    for name, cell in operator.cells.items():
        label = Styled(describe_verdict(cell.verdict), _STYLES[cell.verdict.support])
        groups.setdefault((label, _cell_facts(name, operator, common)), []).append(name)
    for (label, facts), names in groups.items():
        title = ", ".join(names) if names[1:] else f"{names[0]} ({transform_named(names[0]).meaning})"
        yield Section((f"{title}: ", label), [Facts(facts)])


def _cell_facts(transform: str, operator: OperatorEvidence, common: _Common) -> tuple[tuple[str, str], ...]:
    cell = operator.cells[transform]
    verdict, measured, declared = cell.verdict, cell.measured, cell.declared
    facts = [("exemption", _describe_exemption(cell.exemption, cell) if cell.exemption else "")]
    if measured:
        in_a_loop = ", in a loop" if LAST_RESORT in cell.polyfills else ""
        is_stated_above = not measured.support and any(
            measured.detail.endswith(one.message) for one in operator.failures
        )
        facts += [
            ("measured", "" if is_stated_above else _with_detail(measured)),
            ("samples", "" if measured.cause is Cause.PASSED else cell.samples),  # The detail of a pass has them.
            ("kernels", ", ".join(measured.kernels)),
            ("needs", ", ".join(measured.conditions)),
            ("polyfill", f"works with opmatrix.polyfill(){in_a_loop}" if cell.polyfills else ""),
        ]
    has_no_test = declared and declared.support is Support.UNKNOWN and not transform_named(transform).test
    if declared and not (measured and (has_no_test or operator.pattern)):
        facts.append(("declared", "" if declared == common.declared_unknown else _with_detail(declared)))
        facts += [
            _declaration_fact(note) for note in cell.declarations if note not in (*cell.quoted, *common.declarations)
        ]
    if verdict.support is Support.UNKNOWN and not cell.exemption and verdict not in (measured, declared):
        facts.append(("why", verdict.detail))
    facts.append(("note", "The declarations and the run disagree; the run decides." if cell.disagrees else ""))
    facts.append(("to decide", cell.remedy))
    return tuple(fact for fact in facts if fact[1])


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
    """The columns in which some shipped release says No."""
    history = {
        name: cell.releases
        for name, cell in operator.cells.items()
        if any(verdict and verdict.support is Support.NO for verdict in cell.releases.values())
    }
    if not history:
        return
    rows = [[name, *map(_in_a_word, releases.values())] for name, releases in history.items()]
    note = "The columns that are No in a shipped torch release, measured on the CPU, exemptions aside:"
    yield Table(["transform", *next(iter(history.values()))], rows, note)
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
            yield f"Turns {'Yes' if after else 'No'} in {version}"


class Explained(str):
    """The text that `opmatrix explain` prints, with its other formats.

    >>> explained = explain("cdist", "jvp", snapshot="2.13.0")
    >>> explained.advice[0]
    'It works with `opmatrix.polyfill()`, as measured (rule: cdist).'
    """

    _answer: Answer

    @classmethod
    def of(cls, answer: Answer) -> "Explained":
        text = cls(page_text(explanation_page(answer), Terminal()))
        text._answer = answer
        return text

    @property
    def advice(self) -> list[str]:
        """What to do about it, in sentences."""
        return list(self._answer.explanation.advice)

    def to_json(self) -> str:
        return json_text(self._answer.explanation)

    def to_markdown(self) -> str:
        return page_markdown(explanation_page(self._answer))

    def repro(self, fault: str | None = None) -> str:
        """A script for each measured fault, or for the one with this id. It needs only torch."""
        return repro_scripts(self._answer if fault is None else self._answer.only(fault))

    def bug_report(self, fault: str | None = None) -> str:
        """Markdown with the versions, the script, and the expected and actual result of each fault, or of one."""
        return page_markdown(bug_report(self._answer if fault is None else self._answer.only(fault)))

    def _repr_html_(self) -> str:
        return page_html(explanation_page(self._answer))

    def __repr__(self) -> str:
        return str(self)
