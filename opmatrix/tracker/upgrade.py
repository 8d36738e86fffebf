"""Upgrades a block of format 1, which kept only a letter for each cell, so that the rest knows one format."""

from msgspec.structs import replace

from opmatrix.analysis.regressions import CellRun, Method, method_of, run_of
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix
from opmatrix.model.verdict import Source, Support
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.tracker.state import ABSENT, FAILING, TICKED, BlockSelection, Key, State

_MOST = 0.9
"""A block with this much of the default selection was made without options, on this torch or a near one."""


def upgraded_selection(state: State, settings: Settings) -> BlockSelection:
    """The options that the block was made with. Format 1 did not store them, so they are told from its rows."""
    if state.selection is not None:
        return state.selection
    default = OperatorSet.from_settings(replace(settings, top=None, all=False, ops=()))
    transforms = tuple(dict.fromkeys(key.transform for key in state.item_states))
    rows = sorted({key.operator for key in state.item_states})
    known = set(filter(default.lookup.resolve, rows))
    if known and len(known.intersection(default.names)) >= _MOST * len(default):
        return BlockSelection(transforms=transforms)
    if known and known == set(default.ranking.top(len(known))):
        return BlockSelection(top=str(len(known)), transforms=transforms)
    return BlockSelection(ops=tuple(rows), transforms=transforms)


def upgraded_runs(state: State, matrix: Matrix) -> State:
    """Give a run to each of the matrix's cells of which the block has only the letter.

    A cell that still has the support of its letter is taken to be unchanged. A Yes may have come from an exemption,
    so under one it counts as a declared Yes, which a failing run does not regress from.
    """
    runs = dict(state.runs)
    for row in matrix.rows:
        for transform, cell in row.cells.items():
            key = Key(transform, row.name)
            if key in runs or (letter := state.item_state(key)) == ABSENT:
                continue
            support = Support.YES if letter in TICKED else Support.NO if letter in FAILING else Support.UNKNOWN
            runs[key] = replace(run_of(cell), passed=0)
            if support is not cell.verdict.support:
                source = Source.DECLARED if cell.exemption else runs[key].source
                runs[key] = CellRun(support, Cause.PASSED if support else Cause.OTHER, source)
    if state.selection is not None:
        return replace(state, runs=runs)
    same_torch = (state.torch, state.device) == (matrix.basis.build.version, matrix.basis.device)
    method = Method(method_of(matrix.basis).build if same_torch else "", "0.1.0")
    return replace(state, runs=runs, method=method, variants={row.name: row.variants for row in matrix.rows})
