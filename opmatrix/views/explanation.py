"""An explanation for the terminal, and its reproductions as scripts."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from opmatrix.analysis.explanation import CellEvidence, DeclarationNote, Explanation, OperatorEvidence, OpInfoNote
from opmatrix.model.causes import Cause
from opmatrix.model.records import OP_DB, with_variant
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support, Verdict
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import first_few, one_line
from opmatrix.views.wording import CAUSE_MEANINGS, describe_count, describe_share, describe_verdict

_STYLES = {Support.YES: "green", Support.NO: "red", Support.UNKNOWN: "yellow"}
_CANDIDATES_SHOWN = 12
_LABEL_WIDTH = 11


def explanation_text(explanation: Explanation, terminal: Terminal) -> str:
    blocks = list(_question_blocks(explanation, terminal))
    if operator := explanation.operator:
        common = _common(operator)
        blocks.append(_heading(explanation, operator, common, terminal))
        blocks += [_cell_block(name, cell, common, terminal) for name, cell in operator.cells.items()]
        blocks += _release_blocks(operator, terminal)
        if any(cell.repro for cell in operator.cells.values()):
            blocks.append(terminal.wrap("Add --repro for a script that shows each measured No."))
    return "\n\n".join(blocks) + "\n"


def _question_blocks(explanation: Explanation, terminal: Terminal) -> Iterator[str]:
    if explanation.kernel or explanation.meaning:
        about = f"The kernel is {explanation.kernel}. " if explanation.kernel else ""
        yield terminal.wrap(about + explanation.meaning)
    if others := explanation.other_kernels:
        yield terminal.wrap(f"The text also names {first_few(others, _CANDIDATES_SHOWN)}. Ask about each by its name.")
    if candidates := list(explanation.candidates.items()):
        rows = [
            [row, f"its runs met it under {', '.join(transforms)}" if transforms else "by its name"]
            for row, transforms in candidates[:_CANDIDATES_SHOWN]
        ]
        table = terminal.table(["may come from", "why"], rows)
        hidden = len(candidates) - len(rows)
        yield f"{table}\n{terminal.wrap(f'and {hidden} more, which --format json lists')}" if hidden else table
    if explanation.operator is None:
        yield terminal.wrap("opmatrix check runs the transforms on your own code, and finds the line that is to blame.")


class _Common(NamedTuple):
    """What would repeat under every transform, and so goes in the heading."""

    silence: Verdict | None
    """A declared Unknown, such as for want of test files, where the runs decide."""
    declarations: list[DeclarationNote]


def _common(operator: OperatorEvidence) -> _Common:
    cells = list(operator.cells.values())
    declared = [cell.declared for cell in cells if cell.measured]
    unknowns = [each for each in declared if each and each.support is Support.UNKNOWN]
    everywhere = [each for each in cells[0].declarations if all(each in cell.declarations for cell in cells)]
    return _Common(
        unknowns[0] if len(unknowns) > 1 and len(set(unknowns)) == 1 else None, everywhere if cells[1:] else []
    )


def _declaration_fact(note: DeclarationNote) -> tuple[str, str]:
    harmless = note.kind in ("other", "tolerance")
    return "no skip" if harmless else "active" if note.active else "inactive", note.description


def _heading(explanation: Explanation, operator: OperatorEvidence, common: _Common, terminal: Terminal) -> str:
    usage = f"{describe_count(operator.usage)} by {operator.ranking}, {describe_share(operator.usage_share)} of all"
    silence = common.silence
    facts = [
        ("APIs", ", ".join(operator.apis)),
        ("usage", usage if operator.usage else f"not in {operator.ranking}"),
        *(("OpInfo", _describe_opinfo(each, operator.name, explanation.device)) for each in operator.opinfos),
        ("OpInfo", "" if operator.opinfos else "none"),
        ("see also", ", ".join(operator.namesakes)),
        ("rests on", explanation.rests_on),
        ("declared", f"Unknown, unless a transform below says otherwise: {silence.detail}" if silence else ""),
        *map(_declaration_fact, common.declarations),
    ]
    return "\n".join([terminal.paint(one_line(operator.name), "bold"), *_facts(facts, terminal)])


def _describe_opinfo(opinfo: OpInfoNote, row: str, device: str) -> str:
    kinship = "" if opinfo.name == row else ", of which this is an alias or the in-place form"
    label = f"{with_variant(opinfo.name, opinfo.variant)} from {opinfo.origin}{kinship}"
    if opinfo.left_out:
        return f"{label}; left out on {device}: {opinfo.left_out}"
    flags = ("supports_autograd", "supports_forward_ad", "supports_fwgrad_bwgrad")
    claims = ", ".join(flag for flag in flags if getattr(opinfo, flag)) or "no autograd"
    return f"{label}; claims {claims}" if opinfo.origin == OP_DB else label


def _facts(facts: list[tuple[str, str]], terminal: Terminal) -> list[str]:
    return [terminal.wrap(text, indent=2, label=label.ljust(_LABEL_WIDTH)) for label, text in facts if text]


def _cell_block(transform: str, cell: CellEvidence, common: _Common, terminal: Terminal) -> str:
    verdict = cell.verdict
    facts = []
    if entry := cell.exemption:
        overruled = "" if entry.applied else " Not applied: an exemption never hides a wrong result or a crash."
        facts.append(("exemption", f"{entry.support.label}: {entry.reason} ({entry.place}){overruled} {entry.link}"))
    if measured := cell.measured:
        facts += [
            ("measured", _with_detail(measured)),
            ("samples", "" if cell.samples in measured.detail else cell.samples),
            ("kernels", ", ".join(measured.kernels)),
            ("needs", ", ".join(measured.conditions)),
        ]
    if declared := cell.declared:
        facts.append(("declared", "" if declared == common.silence else _with_detail(declared)))
        facts += [
            _declaration_fact(each)
            for each in cell.declarations
            if each.description not in declared.detail and each not in common.declarations
        ]
    if verdict.support is Support.UNKNOWN and not entry and verdict not in (measured, declared):
        facts.append(("why", verdict.detail))
    facts.append(("note", "The declarations and the run disagree; the run decides." if cell.disagrees else ""))
    facts.append(("to decide", cell.remedy))
    label = describe_verdict(verdict)
    head = terminal.wrap(f"{transform} ({transform_named(transform).meaning}): {label}")
    return "\n".join([head.replace(label, terminal.paint(label, _STYLES[verdict.support])), *_facts(facts, terminal)])


def _with_detail(verdict: Verdict) -> str:
    return f"{describe_verdict(verdict)}: {verdict.detail}"


def _release_blocks(operator: OperatorEvidence, terminal: Terminal) -> Iterator[str]:
    history = {name: cell.releases for name, cell in operator.cells.items()}
    if not any(verdict for releases in history.values() for verdict in releases.values()):
        return
    rows = [[name, *map(_in_a_word, releases.values())] for name, releases in history.items()]
    versions = list(next(iter(history.values())))
    title = terminal.wrap("In each shipped torch release, measured on the CPU, exemptions aside:")
    yield f"{title}\n{terminal.table(['transform', *versions], rows)}"
    changes: dict[str, list[str]] = {}
    for name, releases in history.items():
        for change in _changes(releases):
            changes.setdefault(change, []).append(name)
    if changes:
        yield "\n".join(terminal.wrap(f"{change}: {', '.join(names)}.") for change, names in changes.items())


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


def repro_scripts(explanation: Explanation, operator: OperatorEvidence) -> str:
    """A script for each measured No, under a comment. Transforms that share a script share its comment."""
    groups: dict[tuple[Cause, str], list[str]] = {}
    for transform, cell in operator.cells.items():
        if cell.measured and cell.measured.support is Support.NO:
            groups.setdefault((cell.measured.cause, cell.repro), []).append(transform)
    where = one_line(f"torch {explanation.torch} on {explanation.device}")
    name = one_line(operator.name)
    parts = [
        f"# --- {name} under {', '.join(transforms)}: {CAUSE_MEANINGS[cause]} ({where})\n"
        + (script.strip("\n") or "# The probe could not write a script that shows this failure with torch alone.")
        for (cause, script), transforms in groups.items()
    ]
    return "\n\n\n".join(parts or [f"# {name} has no measured No under {', '.join(operator.cells)} ({where})."]) + "\n"
