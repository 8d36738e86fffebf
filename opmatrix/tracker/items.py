"""The items of a block's lists: which there are, in what order, and what each says."""

from opmatrix.analysis.roots import RootCause
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix
from opmatrix.model.verdict import Support
from opmatrix.system.text import code_span, plural
from opmatrix.tracker.failures import group_transforms
from opmatrix.tracker.notes import Note
from opmatrix.tracker.reasons import cell_reason, issue_reason, names
from opmatrix.tracker.state import BY_DESIGN, FAILING, FIXED, KNOWN_ISSUES, LISTED, REGRESSED, TICKED, Key, State

_WRONG_NAMED = 30


class Items:
    def __init__(self, matrix: Matrix, state: State, roots: dict[Key, RootCause]) -> None:
        self._state = state
        self._roots = roots
        self._rows = {row.name: row for row in matrix.rows}
        self._ranks = {name: rank for rank, name in enumerate(self._rows)}
        self._blocks: dict[Key, list[str]] = {}
        """The cells that get an item, each with the other transforms that its failure blocks."""
        self._listed_under: dict[Key, str] = {}
        for row in matrix.rows:
            listed = [name for name in matrix.transforms if state.standing(Key(name, row.name)) in LISTED]
            for simplest, blocked in group_transforms(row, listed).items():
                self._blocks[Key(simplest, row.name)] = blocked
                self._listed_under.update({Key(name, row.name): simplest for name in blocked})
        self.keys = sorted([*self._blocks, *roots], key=self.order)

    def order(self, key: Key) -> tuple[bool, int, str]:
        """Wrong results first, then the most used."""
        operator = self._roots[key].operators[0] if key in self._roots else key.operator
        return not self.is_wrong(key), self._ranks.get(operator, len(self._ranks)), key.operator

    def is_wrong(self, key: Key) -> bool:
        if key in self._roots:
            return self._roots[key].cause is Cause.WRONG_RESULT
        return key in self._blocks and self._rows[key.operator].cells[key.transform].verdict.cause is Cause.WRONG_RESULT

    def bullet(self, key: Key, note: Note) -> str:
        """What is by design, or listed elsewhere, is no task, and is here only for its notes."""
        standing = self._state.standing(key)
        if note.ticked_by_hand:
            return "- [x]"
        if standing == BY_DESIGN or key in self._listed_under:
            return "-"
        return "- [x]" if standing in TICKED else "- [ ]"

    def name(self, key: Key, note: Note) -> str:
        if key in self._roots:
            return code_span(self._roots[key].example.operator)
        return code_span(note.subject or key.operator)

    def status(self, key: Key, note: Note, terse: bool) -> str:
        standing = self._state.standing(key)
        if key in self._roots:
            flag = "**ticked by hand, but it is still seen**; " if note.ticked_by_hand else ""
            return flag + issue_reason(self._roots[key], terse=terse)
        if key.transform == KNOWN_ISSUES:
            return "no longer seen" if standing == FIXED else "not tried in this run"
        cell = self._rows[key.operator].cells.get(key.transform) if key.operator in self._rows else None
        if cell is None:
            return "no longer tracked"
        support, why = cell.verdict.support, cell_reason(cell, terse=terse)
        others = ", ".join(self._also(Key(name, key.operator), standing) for name in self._blocks.get(key, ()))
        if support is Support.YES:
            why = why or ("fixed" if standing == FIXED else "works")
        if key in self._listed_under:
            why = (f"{why}; " if support else "") + f"listed under {code_span(self._listed_under[key])}"
        parts = [
            f"**ticked by hand, but the evidence says {support.label}**" if note.ticked_by_hand else "",
            "**regressed**" if standing.lower() == REGRESSED else "",
            "Unknown now" if support is Support.UNKNOWN and not note.ticked_by_hand else "",
            "by design" if standing == BY_DESIGN else "",
            why,
            f"also {'blocks' if support is Support.NO else 'under'} {others}" if others and not terse else "",
        ]
        return "; ".join(filter(None, parts))

    def _also(self, key: Key, standing_of_item: str) -> str:
        regressed = self._state.standing(key).lower() == REGRESSED != standing_of_item.lower()
        return code_span(key.transform) + (" (**regressed**)" if regressed else "")

    def warning(self) -> str:
        """The line above the lists, which names what is silently wrong."""
        wrong = list(filter(self.is_wrong, self.keys))
        operators = list(dict.fromkeys(key.operator for key in wrong if key not in self._roots))
        issues = [self._roots[key] for key in wrong if key in self._roots]
        affected = list(dict.fromkeys(operator for root in issues for operator in root.operators))
        parts = [
            f"**Silently wrong:** {names(operators, _WRONG_NAMED)}." if operators else "",
            f"**Wrong results among the known issues below:** {names(affected, _WRONG_NAMED)}." if affected else "",
        ]
        return " ".join(filter(None, parts))

    def tally(self, transform: str) -> str:
        if transform == KNOWN_ISSUES:
            affected = {operator for root in self._roots.values() for operator in root.operators}
            return f"Known issues: {plural(len(self._roots), 'cause')} in {plural(len(affected), 'operator')}."
        standings = {name: self._state.standing(Key(transform, name)) for name in self._rows}
        failing = [name for name, standing in standings.items() if standing in FAILING]
        elsewhere = sum(Key(transform, name) in self._listed_under for name in failing)
        named = {
            "By design": [name for name, standing in standings.items() if standing == BY_DESIGN],
            "Unknown": [name for name, standing in standings.items() if standing.isupper()],
        }
        tally = f"Open under {code_span(transform)}: {len(failing):,} of {plural(len(self._rows), 'operator')}"
        tally += f" ({elsewhere:,} listed under a simpler transform)." if elsewhere else "."
        return " ".join([tally, *(f"{label}: {names(found)}." for label, found in named.items() if found)])
