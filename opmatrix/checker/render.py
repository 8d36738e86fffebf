"""A check's report for a terminal and as Markdown."""

import re
from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from opmatrix.checker.findings import Blocker, CheckReport, Fix, Submodule, TransformResult
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import code_span, first_few, markdown_table, markdown_text, one_line, plural

_CAUSES = {
    "fallback": "slow fallback",
    "no_batching_rule": "no batching rule",
    "no_forward_ad": "no forward AD",
    "no_derivative": "no derivative",
    "randomness": "randomness",
    "mutation": "mutation of captured or unbatched state",
    "data_dependent": "data-dependent control flow or shape",
    "autograd_function": "autograd.Function without transform support",
    "fast_path": "fast path",
    "wrong_result": "wrong result",
    "other": "error",
}
_COLOURS = {"works": "green", "fallback": "yellow", "raises": "red", "wrong": "red"}
_NAMED_MODULES = 3


def _summary(result: TransformResult) -> str:
    parts = [plural(len(result.blockers), "blocker")] if result.blockers else []
    if result.compared_with:
        parts.append(f"agrees with {' and '.join(result.compared_with)}")
    elif result.outcome in ("works", "fallback"):
        parts.append("see the note")
    return "; ".join(parts)


def _rows(report: CheckReport) -> list[tuple[str, str, str]]:
    ran = [(name, str(result.outcome), _summary(result)) for name, result in report.results.items()]
    return ran + [(name, "skipped", why) for name, why in report.skipped.items()]


def _modules(blocker: Blocker) -> str:
    return first_few([name or "the model itself" for name in blocker.modules], _NAMED_MODULES)


def _cause(blocker: Blocker) -> str:
    return _CAUSES[blocker.cause] + (" in the backward pass" if blocker.backward else "")


def _effects(fix: Fix, report: CheckReport) -> Iterator[tuple[str, str]]:
    def moves(names: tuple[str, ...]) -> str:
        return ", ".join(f"{name} ({report[name].outcome} -> {fix.outcomes[name]})" for name in names)

    yield "mends", moves(fix.mends)
    yield "breaks", moves(fix.breaks) or "nothing that was checked"
    left = [name for name, outcome in fix.outcomes.items() if outcome != "works" and name not in fix.mends + fix.breaks]
    if left:
        yield "leaves", ", ".join(f"{name} ({fix.outcomes[name]})" for name in left)
    yield "changes", " ".join(fix.changes)


def _findings(node: Submodule) -> object:
    return node.type, node.blocks, [(child.name.rpartition(".")[2], _findings(child)) for child in node.children]


def _tree_lines(node: Submodule, label: str, depth: int = 0) -> Iterator[tuple[int, str, str]]:
    """The submodules with blockers. Neighbours with the same findings share their lines."""
    by_outcome: dict[str, list[str]] = {}
    for transform, outcome in node.blocks.items():
        by_outcome.setdefault(outcome, []).append(transform)
    yield depth, label, "; ".join(f"{outcome}: {', '.join(names)}" for outcome, names in by_outcome.items())
    clear = [child.name.rpartition(".")[2] for child in node.children if not child.blocks]
    for _, alike in groupby((child for child in node.children if child.blocks), key=_findings):
        group = list(alike)
        names = [child.name.rpartition(".")[2] for child in group]
        yield from _tree_lines(group[0], f"{_listed(names)} ({group[0].type})", depth + 1)
    if clear:
        yield depth + 1, _listed(clear), "no blocker found"


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]}, {names[1]} ... {names[-1]} [{len(names)}]"


def _tree(report: CheckReport) -> list[tuple[int, str, str]]:
    return list(_tree_lines(report.tree, report.subject)) if report.tree.children and report.tree.blocks else []


def _notes(report: CheckReport) -> list[str]:
    owners: dict[str, list[str]] = {}
    for name, result in report.results.items():
        for note in result.notes:
            owners.setdefault(note, []).append(name)
    return [*report.notes, *(f"{', '.join(names)}: {note}" for note, names in owners.items())]


def _sections(report: CheckReport) -> Iterator[tuple[str, TransformResult]]:
    """Transforms with the same blockers share a section. Only the wording of torch's errors may differ."""
    sections: dict[object, list[str]] = {}
    for name, result in report.results.items():
        if key := tuple(replace(each, message="") if each.outcome == "raises" else each for each in result.blockers):
            sections.setdefault(key, []).append(name)
    for names in sections.values():
        yield ", ".join(names), report[names[0]]


def as_text(report: CheckReport, terminal: Terminal | None = None) -> str:
    terminal = terminal or Terminal()
    paint, wrap = terminal.paint, terminal.wrap
    blocks = [
        wrap(f"{report.subject} on torch {report.torch}"),
        terminal.table(("transform", "outcome", "detail"), _rows(report)),
    ]
    for names, result in _sections(report):
        lines = [paint(wrap(f"{names}: {result.outcome}"), _COLOURS[result.outcome])]
        for number, blocker in enumerate(result.blockers, 1):
            title = f"{blocker.operator}: {_cause(blocker)}" if blocker.operator else _cause(blocker)
            lines.append(paint(wrap(f"{title} ({blocker.evidence})", 2, f"{number}. "), "bold"))
            facts = {"line": blocker.where, "module": _modules(blocker), "kernel": blocker.kernel}
            facts["message"] = "" if blocker.outcome == "fallback" else blocker.message
            lines += [wrap(value, 5, label.ljust(9)) for label, value in facts.items() if value]
        blocks.append("\n".join(lines))
    if tree := _tree(report):
        lines = [wrap(f"{label}  -  {findings}", 2 * depth + 2, "") for depth, label, findings in tree]
        blocks.append("\n".join([paint("Submodules", "bold"), *lines]))
    for number, fix in enumerate(report.fixes, 1):
        lines = [paint(wrap(fix.title, 0, f"Fix {number}: "), "bold")]
        lines += [wrap(text, 2, label.ljust(9)) for label, text in _effects(fix, report)]
        blocks += ["\n".join(lines), fix.code]  # not indented, so that it can be pasted
    if notes := _notes(report):
        blocks.append("\n".join([paint("Notes", "bold"), *(wrap(note, 2, "- ") for note in notes)]))
    return "\n\n".join(blocks)


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def as_markdown(report: CheckReport) -> str:
    def code(text: str | None) -> str:
        return code_span(text or "", in_table=True)

    def prose(text: str) -> str:
        return markdown_text(text, in_table=True)

    rows = [(code(name), outcome, prose(detail)) for name, outcome, detail in _rows(report)]
    blocks = [f"# {code_span(report.subject)} on torch {markdown_text(report.torch)}"]
    blocks.append(markdown_table(("Transform", "Outcome", "Detail"), rows))
    for names, result in _sections(report):
        header = ("Operator", "Cause", "Line", "Submodules", "Kernel", "Evidence", "Message")
        cells = [
            (
                code(b.operator),
                _cause(b),
                code(b.where),
                code(_modules(b)),
                code(b.kernel),
                b.evidence,
                prose(b.message),
            )
            for b in result.blockers
        ]
        blocks += [f"## {code_span(names)}: {result.outcome}", markdown_table(header, cells)]
    if tree := _tree(report):
        lines = [f"{'  ' * depth}- {code_span(one_line(label))}: {markdown_text(text)}" for depth, label, text in tree]
        blocks += ["## Submodules", "\n".join(lines)]
    for number, fix in enumerate(report.fixes, 1):
        effects = "\n".join(f"- {label.capitalize()}: {markdown_text(text)}" for label, text in _effects(fix, report))
        blocks += [f"## Fix {number}: {markdown_text(fix.title)}", effects, _fenced(fix.code, "python")]
    if notes := _notes(report):
        blocks += ["## Notes", "\n".join(f"- {markdown_text(note)}" for note in notes)]
    return "\n\n".join(block.rstrip("\n") for block in blocks) + "\n"
