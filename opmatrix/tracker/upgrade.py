"""Upgrades a block of format 1 or 2, so that the rest knows one format.

Both had a checklist for each transform, with an item for each failing cell. Format 1 stored only a letter a cell.
Format 2 added the runs, the selection and the known issues. Both ranked by the GitHub count, and showed nine columns.
"""

from msgspec.structs import replace

from opmatrix.analysis.regressions import CellRun, Method, method_of, run_of
from opmatrix.model.causes import Cause
from opmatrix.model.faults import builds_on
from opmatrix.model.matrix import Matrix
from opmatrix.model.ranking import GITHUB
from opmatrix.model.transforms import TESTED_TRANSFORMS, TRANSFORMS
from opmatrix.model.verdict import Source, Support
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.tracker.notes import Notes, is_item
from opmatrix.tracker.state import (
    FAULT,
    FIXED,
    OPEN,
    REGRESSED,
    UNRECOGNISED,
    BlockSelection,
    Item,
    Key,
    Place,
    State,
    item_key,
)

_TICKED = ("y", FIXED)
_FAILING = (OPEN, REGRESSED)
"""The letters of cells. While a cell was Unknown, the letter that it last had was kept as a capital."""
_MOST = 0.9
"""A block with this much of the default selection was made without options, on this torch or a near one."""


def upgraded_selection(state: State, settings: Settings) -> BlockSelection:
    """The options that the block was made with, including those that were the default then."""
    if state.letters is None:
        return state.selection or BlockSelection()
    cells = [key for key in state.letters if key.transform != FAULT]
    columns = tuple(dict.fromkeys([*TRANSFORMS, *(key.transform for key in cells)]))
    columns = tuple(name for name in columns if any(key.transform == name for key in cells))
    selection = state.selection or _selection_of(sorted({key.operator for key in cells}), columns, settings)
    names_all = any(name.strip().lower() == "all" for name in selection.transforms)
    transforms = columns if names_all else selection.transforms or TESTED_TRANSFORMS
    return replace(selection, transforms=transforms, usage=selection.usage or (GITHUB,))


def _selection_of(rows: list[str], transforms: tuple[str, ...], settings: Settings) -> BlockSelection:
    """Format 1 did not store its options, so they are told from its rows."""
    default = OperatorSet.from_settings(
        replace(settings, top=None, all=False, ops=(), usage=settings.usage or (GITHUB,))
    )
    known = set(filter(default.lookup.resolve, rows))
    if known and len(known.intersection(default.names)) >= _MOST * len(default):
        return BlockSelection(transforms=transforms)
    if known and known == set(default.ranking.top(len(known))):
        return BlockSelection(top=str(len(known)), transforms=transforms)
    return BlockSelection(ops=tuple(rows), transforms=transforms)


def upgraded(state: State, notes: Notes, matrix: Matrix) -> tuple[State, Notes]:
    """The state with an item for each line that the block has or has folded, and the notes under those items' keys.

    The item of a cell gets an id of its own. If the cell still fails, its fault then takes the item over.
    """
    letters, items = state.letters or {}, dict(state.items)
    rows = {row.name: row for row in matrix.rows}
    listed: dict[str, list[str]] = {}
    for key, letter in letters.items():
        if key.transform != FAULT and letter.lower() in (FIXED, *_FAILING):
            listed.setdefault(key.operator, []).append(key.transform)

    def is_needed(transform: str, operator: str) -> bool:
        """False for a cell that has no fault to pass its state on to, and was listed under a simpler one."""
        cell = rows[operator].cells.get(transform) if operator in rows else None
        simpler = (other for other in listed[operator] if not builds_on(other, transform))
        return bool(cell and cell.verdict.support is Support.NO) or not any(
            builds_on(transform, one) for one in simpler
        )

    cells = [Key(name, operator) for operator, names in listed.items() for name in names if is_needed(name, operator)]
    moved: Notes = {}
    for key in dict.fromkeys([*notes, *cells, *(key for key in letters if key.transform == FAULT)]):
        new_key = item_key(key.transform, key.operator) if is_item(key) and key.transform != FAULT else key
        if key in notes:
            moved[new_key] = notes[key]
        if is_item(key) and new_key not in items:
            letter = letters.get(key, OPEN)
            item_state = FIXED if letter in _TICKED else REGRESSED if letter.lower() == REGRESSED else OPEN
            # Of a known issue only the operator is known, from its line. Without a note, it is not kept for that.
            subject = notes[key].subject if notes.get(key) else ""
            issue = Place(subject, "", UNRECOGNISED if _is_same_torch(state, matrix) else "")
            place = issue if key.transform == FAULT else Place(key.operator, key.transform)
            items[new_key] = Item(item_state, place)
    return replace(_with_runs(state, matrix), items=items), moved


def _is_same_torch(state: State, matrix: Matrix) -> bool:
    return (state.torch, state.device) == (matrix.basis.build.version, matrix.basis.device)


def _with_runs(state: State, matrix: Matrix) -> State:
    """Give a run to each of the matrix's cells of which the block has only the letter.

    A cell that still has the support of its letter is taken to be unchanged. A Yes may have come from an exemption,
    so under one it counts as a declared Yes, which a failing run does not regress from.
    """
    runs = dict(state.runs)
    for row in matrix.rows:
        for transform, cell in row.cells.items():
            key = Key(transform, row.name)
            if key in runs or not (letter := (state.letters or {}).get(key)):
                continue
            support = Support.YES if letter in _TICKED else Support.NO if letter in _FAILING else Support.UNKNOWN
            runs[key] = replace(run_of(cell), passed=0)
            if support is not cell.verdict.support:
                source = Source.DECLARED if cell.exemption else runs[key].source
                runs[key] = CellRun(support, Cause.PASSED if support else Cause.OTHER, source)
    if state.selection is not None:
        return replace(state, runs=runs)
    method = Method(method_of(matrix.basis).build if _is_same_torch(state, matrix) else "", "0.1.0")
    return replace(state, runs=runs, method=method, variants={row.name: row.variants for row in matrix.rows})
