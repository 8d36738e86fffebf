"""The reports that `check` and `diagnose` return, and their pages."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from msgspec import Struct

from opmatrix.model.advice import UNTRIED
from opmatrix.model.checks import Blocker, DiagnosedCall, FallbackCost, Fix, Outcome, Submodule, TransformResult
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import first_few, json_text, plural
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
    with_code,
)
from opmatrix.views.wording import CAUSE_WORDS

_COLOURS: dict[str, Style] = {"works": "green", "fallback": "yellow", "raises": "red", "wrong": "red"}
_NAMED_MODULES = 3
_IN_A_LOOP = "works, in a loop"


class _Report:
    """What both reports can do: pass or fail, and show themselves."""

    __slots__ = ()

    def _outcomes(self) -> Iterable[Outcome]:
        raise NotImplementedError

    def _page(self) -> Page:
        raise NotImplementedError

    def passed(self, strict: bool = False) -> bool:
        """Whether nothing raises or is wrong; with `strict`, also whether nothing falls back."""
        allowed = ("works",) if strict else ("works", "fallback")
        return all(outcome in allowed for outcome in self._outcomes())

    def __bool__(self) -> bool:
        """`passed()`. A failing report also prints itself to stderr, since `assert` would not show it."""
        if not self.passed():
            print(self, file=sys.stderr)
        return self.passed()

    def to_json(self) -> str:
        return json_text(self)

    def to_markdown(self) -> str:
        return page_markdown(self._page())

    def __str__(self) -> str:
        return page_text(self._page(), Terminal()).rstrip("\n")

    def _repr_html_(self) -> str:
        return page_html(self._page())

    __repr__ = __str__
    _repr_markdown_ = to_markdown


class CheckReport(_Report, Struct, frozen=True, kw_only=True):
    """The result of each transform, by its name, and the fixes that were found."""

    schema: int = 1
    torch: str
    subject: str
    results: dict[str, TransformResult]
    skipped: dict[str, str]
    """Transforms that do not apply to this model, with the reason."""
    fixes: tuple[Fix, ...]
    tree: Submodule
    notes: tuple[str, ...]

    def __getitem__(self, transform: str) -> TransformResult:
        return self.results[transform]

    def submodule(self, name: str) -> Submodule:
        nodes = {node.name: node for node in self.tree.walk()}
        if name not in nodes:
            raise OpmatrixError(f"{self.subject} has no submodule {name!r}.{did_you_mean(name, nodes)}")
        return nodes[name]

    def _outcomes(self) -> list[Outcome]:
        return [result.outcome for result in self.results.values()]

    def _page(self) -> Page:
        return report_page(self)


class DiagnoseReport(_Report, Struct, kw_only=True, dict=True):
    """The calls that the program has made so far. Each is judged when `calls` is first read after it."""

    schema: int = 1
    torch: str
    calls: list[DiagnosedCall] = []
    notes: list[str] = []
    status: int | None = None
    """The program's own exit status. None for a `with` block."""

    def __getattribute__(self, name: str) -> Any:
        # Judging borrows settings of the whole process, so it waits until someone asks and does not disturb the block.
        if name == "calls" and (judge := vars(self).get("judge")):
            self.calls = judge()
        return super().__getattribute__(name)

    def _outcomes(self) -> list[Outcome]:
        return [call.outcome for call in self.calls]

    def _page(self) -> Page:
        return diagnosis_page(self)

    def to_json(self) -> str:
        self._outcomes()  # the encoder reads the fields directly
        return json_text(self)


def diagnosis_page(report: DiagnoseReport) -> Page:
    rows = [(call.transform, call.where, _outcome(call), _result_summary(call)) for call in report.calls]
    blocks: list[Block] = [
        Paragraph(f"{plural(len(rows), 'distinct torch.func call')} on torch {report.torch}"),
        Table([Column("transform", "code"), Column("line", "code"), "outcome", "detail"], rows, whole=True),
    ]
    shown: set[object] = set()
    for call in report.calls:
        title = (Code(call.transform), " at ", Code(call.where), f": {_outcome(call)}")
        fixes, notes = _fix_blocks(call.fixes, {call.transform: call}), Section("Notes", [Bullets(_result_notes(call))])
        blocks.append(Section(title, [*_blocker_blocks(call, shown), *fixes, notes]))
    return Page("Diagnosis", [*blocks, Section("Notes", [Bullets(report.notes)])])


def report_page(report: CheckReport) -> Page:
    rows = [(name, _outcome(result), _result_summary(result)) for name, result in report.results.items()]
    rows += [(name, "skipped", why) for name, why in report.skipped.items()]
    tree = [_tree_item(report.tree, report.subject)] if report.tree.children and report.tree.blocks else []
    shown: set[object] = set()
    sections = [
        Section((Code(names), ": ", Styled(_outcome(result), _COLOURS[result.outcome])), _blocker_blocks(result, shown))
        for names, result in _alike(report)
    ]
    subject = (Code(report.subject), f" on torch {report.torch}")
    table = Table([Column("transform", "code"), "outcome", "detail"], rows)
    return Page(
        "opmatrix check",
        [
            Paragraph(subject),
            table,
            *sections,
            Section("Submodules", [Bullets(tree)]),
            *_fix_blocks(report.fixes, report.results),
            _all_notes(report),
        ],
    )


def _alike(report: CheckReport) -> Iterator[tuple[str, TransformResult]]:
    """Transforms with the same blockers share a section. Only the wording of torch's errors may differ."""
    sections: dict[object, list[str]] = {}
    for name, result in report.results.items():
        key = tuple(
            (_blocker_title(blocker), blocker.lines, blocker.kernel, blocker.modules, blocker.outcome)
            + (() if blocker.outcome == "raises" else (blocker.message, blocker.advice))
            for blocker in result.blockers
        )
        if key:
            sections.setdefault(key, []).append(name)
    for names in sections.values():
        yield ", ".join(names), report[names[0]]


def _all_notes(report: CheckReport) -> Section:
    owners: dict[str, list[str]] = {}
    for name, result in report.results.items():
        for note in _result_notes(result):
            owners.setdefault(note, []).append(name)
    return Section(
        "Notes", [Bullets([*report.notes, *(f"{', '.join(names)}: {note}" for note, names in owners.items())])]
    )


def _outcome(result: TransformResult) -> str:
    return _IN_A_LOOP if result.in_a_loop else result.outcome


def _result_summary(result: TransformResult) -> str:
    parts = [plural(len(result.blockers), "blocker")] if result.blockers else []
    if result.compared_with:
        parts.append(f"agrees with {' and '.join(result.compared_with)}")
    elif result.outcome in ("works", "fallback"):
        parts.append("values not compared")
    if result.notes and result.outcome in ("works", "fallback"):
        parts.append("see the notes")
    return "; ".join(parts)


def _blocker_title(blocker: Blocker) -> tuple[str | Code, ...]:
    cause = CAUSE_WORDS[blocker.cause].label + (" in the backward pass" if blocker.backward else "")
    return (Code(blocker.operator), f": {cause}") if blocker.operator else (cause,)


def _line(where: str | None, source: str) -> Text:
    return (Code(where), ": ", Code(source)) if where and source else Code(where or "")


def _blocker_blocks(result: TransformResult, shown: set[object]) -> list[Block]:
    """`shown` holds the messages and advice that the page has given already."""
    blocks: list[Block] = []
    for number, blocker in enumerate(result.blockers, 1):
        repeated = (blocker.advice, blocker.advice_code) in shown
        shown.add((blocker.advice, blocker.advice_code))
        message = "as above" if blocker.message in shown else blocker.message
        shown.add(blocker.message)
        modules = [name or "the model itself" for name in blocker.modules]
        facts = [
            ("line", _line(blocker.where, blocker.source)),
            ("from", _line(blocker.called_from, blocker.called_from_source)),
            *(("also", _line(line.where, line.source)) for line in blocker.lines[1:]),
            ("module", Code(first_few(modules, _NAMED_MODULES))),
            ("kernel", Code(blocker.kernel or "")),
            ("message", "" if blocker.outcome == "fallback" else message),
        ]
        advice = "as above." if repeated else " ".join(blocker.advice)
        inner: list[Block | None] = [
            Facts(facts),
            Paragraph(with_code(f"{UNTRIED}: {advice}")) if blocker.advice else None,
            None if repeated else Listing(blocker.advice_code),
        ]
        blocks.append(Section((f"{number}. ", *_blocker_title(blocker), f" ({blocker.evidence})"), inner))
    return blocks


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _cost(cost: FallbackCost) -> str:
    others = {"a loop": cost.loop_seconds, "the fix": cost.fixed_seconds}
    ratios = [
        f"{cost.seconds / seconds:.2g}x the time of {name} ({_duration(seconds)})"
        for name, seconds in others.items()
        if seconds
    ]
    compared = f": {', and '.join(ratios)}" if ratios else ""
    return f"With the fallback a run takes {_duration(cost.seconds)}{compared}."


def _effects(fix: Fix, results: Mapping[str, TransformResult]) -> Iterator[tuple[str, str]]:
    def moves(names: tuple[str, ...]) -> list[str]:
        outcomes = {**fix.outcomes, **dict.fromkeys(fix.in_a_loop, _IN_A_LOOP)}
        return [f"{name} ({_outcome(results[name])} -> {outcomes[name]})" for name in names]

    partly = [f"{name} ({count} of {len(results[name].blockers)} blockers)" for name, count in fix.removes.items()]
    yield "fixes", ", ".join(moves(fix.mends) + partly)
    yield "breaks", ", ".join(moves(fix.breaks)) or "nothing that was checked"
    left: dict[str, list[str]] = {}
    for name, blockers in fix.remaining.items():
        places = [" at ".join(filter(None, (blocker.operator, blocker.where))) for blocker in blockers]
        left.setdefault(f"{fix.outcomes[name]}: {first_few(list(dict.fromkeys(places)), 3)}", []).append(name)
    yield "leaves", "; ".join(f"{', '.join(names)} ({rest.rstrip(': ')})" for rest, names in left.items())
    yield "rules", ", ".join(fix.rules)
    yield "changes", ("This changes what the model computes. " if fix.changes_meaning else "") + " ".join(fix.changes)


def _fix_blocks(fixes: Sequence[Fix], results: Mapping[str, TransformResult]) -> list[Block]:
    return [
        Section(f"Fix {number}: {fix.title}", [Facts(list(_effects(fix, results))), Listing(fix.code)])
        for number, fix in enumerate(fixes, 1)
    ]


def _result_notes(result: TransformResult) -> list[str]:
    return [*result.notes, *([_cost(result.cost)] if result.cost else [])]


def _findings(node: Submodule) -> object:
    return node.type, node.blocks, [(_last(child), _findings(child)) for child in node.children]


def _last(node: Submodule) -> str:
    return node.name.rpartition(".")[2]


def _listed(nodes: list[Submodule]) -> str:
    names = list(map(_last, nodes))
    return ", ".join(names) if len(names) <= 4 else f"{names[0]}, {names[1]} ... {names[-1]} [{len(names)}]"


def _tree_item(node: Submodule, label: str) -> NestedBullet:
    """The submodules with blockers. Neighbours with the same findings share their lines."""
    by_outcome: dict[str, list[str]] = {}
    for transform, outcome in node.blocks.items():
        by_outcome.setdefault(outcome, []).append(transform)
    groups = [list(alike) for _, alike in groupby((child for child in node.children if child.blocks), key=_findings)]
    children: list[Text | NestedBullet] = [
        _tree_item(group[0], f"{_listed(group)} ({group[0].type})") for group in groups
    ]
    if clear := [child for child in node.children if not child.blocks]:
        children.append((Code(_listed(clear)), ": no blocker found"))
    found = "; ".join(f"{', '.join(names)} ({outcome})" for outcome, names in by_outcome.items())
    return NestedBullet((Code(label), f": {found}"), children)
