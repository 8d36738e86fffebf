"""The parts of a page that show blockers, fixes and submodules, for `check` and `diagnose`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from opmatrix.checker.findings import Blocker, FallbackCost, Fix, Submodule, TransformResult
from opmatrix.model.advice import UNTRIED
from opmatrix.model.causes import Cause
from opmatrix.system.text import first_few, plural
from opmatrix.views.page import (
    Block,
    Bullets,
    Code,
    Facts,
    Item,
    Listing,
    Paragraph,
    Section,
    Style,
    Text,
    with_code,
)

_CAUSES = {
    Cause.FALLBACK: "slow fallback",
    Cause.NO_FORWARD_AD: "no forward AD",
    Cause.MUTATION: "mutation of captured or unbatched state",
    Cause.DATA_DEPENDENT: "data-dependent control flow or shape",
    Cause.AUTOGRAD_FUNCTION: "autograd.Function without transform support",
    Cause.OTHER: "error",
}
COLOURS: dict[str, Style] = {"works": "green", "fallback": "yellow", "raises": "red", "wrong": "red"}
_NAMED_MODULES = 3


def result_blocks(name: str, result: TransformResult, shown: set[object]) -> list[Block]:
    """One transform's blockers, fixes and notes. `shown` holds the advice that the page has given already."""
    return [
        *blocker_blocks(result, shown),
        *fix_blocks(result.fixes, {name: result}),
        Section("Notes", [Bullets(result_notes(result))]),
    ]


def result_summary(result: TransformResult) -> str:
    parts = [plural(len(result.blockers), "blocker")] if result.blockers else []
    if result.compared_with:
        parts.append(f"agrees with {' and '.join(result.compared_with)}")
    if result.notes and result.outcome in ("works", "fallback"):
        parts.append("see the notes")
    return "; ".join(parts)


def blocker_title(blocker: Blocker) -> tuple[str | Code, ...]:
    cause = _CAUSES.get(blocker.cause, blocker.cause.replace("_", " ")) + " in the backward pass" * blocker.backward
    return (Code(blocker.operator), f": {cause}") if blocker.operator else (cause,)


def _line(where: str | None, source: str) -> Text:
    return (Code(where), ": ", Code(source)) if where and source else Code(where or "")


def blocker_blocks(result: TransformResult, shown: set[object]) -> list[Block]:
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
        blocks.append(Section((f"{number}. ", *blocker_title(blocker), f" ({blocker.evidence})"), inner))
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
    return f"With the fallback a run takes {_duration(cost.seconds)}{': ' * bool(ratios)}{', and '.join(ratios)}."


def _effects(fix: Fix, results: Mapping[str, TransformResult]) -> Iterator[tuple[str, str]]:
    def moves(names: tuple[str, ...]) -> list[str]:
        return [f"{name} ({results[name].outcome} -> {fix.outcomes[name]})" for name in names]

    partly = [f"{name} ({count} of {len(results[name].blockers)} blockers)" for name, count in fix.removes.items()]
    yield "fixes", ", ".join(moves(fix.mends) + partly)
    yield "breaks", ", ".join(moves(fix.breaks)) or "nothing that was checked"
    left: dict[str, list[str]] = {}
    for name, blockers in fix.remaining.items():
        places = [" at ".join(filter(None, (blocker.operator, blocker.where))) for blocker in blockers]
        left.setdefault(f"{fix.outcomes[name]}: {first_few(list(dict.fromkeys(places)), 3)}", []).append(name)
    yield "leaves", "; ".join(f"{', '.join(names)} ({rest.rstrip(': ')})" for rest, names in left.items())
    yield "rules", ", ".join(fix.rules)
    yield "changes", "This changes what the model computes. " * fix.changes_meaning + " ".join(fix.changes)


def fix_blocks(fixes: Sequence[Fix], results: Mapping[str, TransformResult]) -> list[Block]:
    return [
        Section(f"Fix {number}: {fix.title}", [Facts(list(_effects(fix, results))), Listing(fix.code)])
        for number, fix in enumerate(fixes, 1)
    ]


def result_notes(result: TransformResult) -> list[str]:
    return [*result.notes, *([_cost(result.cost)] if result.cost else [])]


def _findings(node: Submodule) -> object:
    return node.type, node.blocks, [(_last(child), _findings(child)) for child in node.children]


def _last(node: Submodule) -> str:
    return node.name.rpartition(".")[2]


def _listed(nodes: list[Submodule]) -> str:
    names = list(map(_last, nodes))
    return ", ".join(names) if len(names) <= 4 else f"{names[0]}, {names[1]} ... {names[-1]} [{len(names)}]"


def tree_item(node: Submodule, label: str) -> Item:
    """The submodules with blockers. Neighbours with the same findings share their lines."""
    by_outcome: dict[str, list[str]] = {}
    for transform, outcome in node.blocks.items():
        by_outcome.setdefault(outcome, []).append(transform)
    groups = [list(alike) for _, alike in groupby((child for child in node.children if child.blocks), key=_findings)]
    children: list[Text | Item] = [tree_item(group[0], f"{_listed(group)} ({group[0].type})") for group in groups]
    if clear := [child for child in node.children if not child.blocks]:
        children.append((Code(_listed(clear)), ": no blocker found"))
    found = "; ".join(f"{', '.join(names)} ({outcome})" for outcome, names in by_outcome.items())
    return Item((Code(label), f": {found}"), children)
