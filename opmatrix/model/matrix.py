"""The decided matrix, from which every view is drawn."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from opmatrix.model.causes import Cause, Scope
from opmatrix.model.declared import ANY_DEVICE
from opmatrix.model.records import LAST_RESORT, Build, ProbeSettings
from opmatrix.model.rule import Cell, Evidence
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support

_ROUNDING = 1e-12
CHOSEN = "chosen operators"
"""The `Basis.selection` of operators that were named one by one."""


class Basis(Struct, frozen=True):
    """What a matrix was made from: the torch build, the evidence, the selection and the ranking."""

    build: Build
    device: str
    dtype: str
    evidence: Evidence
    selection: str
    """A few words for the operators that were selected, such as `top 125`."""
    ranking: str
    measured: str
    """Where the measurements come from, or empty."""
    test_files: tuple[str, ...]
    settings: ProbeSettings
    opmatrix: str
    """The version of opmatrix that made the measurements."""
    shipped: bool = False
    """Whether measurements that ship with opmatrix are among them."""
    snapshots: tuple[str, ...] = ()
    """The files or releases that `--snapshot` named."""


def describe_basis(basis: Basis) -> str:
    """What a matrix rests on, such as `torch 2.13.0, measured on the CPU in float32`, with a full stop."""
    device = {ANY_DEVICE: "any device", "cpu": "the CPU"}.get(basis.device, basis.device)
    torch = f"torch {basis.build.version}" + (" with opmatrix.polyfill()" if basis.settings.polyfill else "")
    files = ", ".join(basis.test_files)
    if basis.evidence == "declared":
        return f"{torch} on {device}, as declared in PyTorch's OpInfos{f' and {files}' if files else ''}, with no run."
    is_shipped = basis.shipped or basis.snapshots == (basis.build.release,)
    origin = "results shipped with opmatrix" if is_shipped else basis.measured
    measured = f"{torch}, measured on {device} in {basis.dtype}" + (f" ({origin})." if origin else ".")
    return f"{measured} Cells without a run follow {files}." if files and basis.evidence == "both" else measured


def fold_columns(transforms: Iterable[str]) -> dict[str, str]:
    """The columns that a reader sees, each with the `fast_` column that is folded into it, or with an empty name."""
    parsed = list(map(transform_named, transforms))
    plain = {transform.column for transform in parsed if not transform.forbids_fallback}
    fast = {transform.runner: transform.name for transform in parsed if transform.forbids_fallback}
    shown = (transform for transform in parsed if not (transform.forbids_fallback and transform.runner in plain))
    return {transform.name: fast.get(transform.column, "") for transform in shown}


def remedy_for(cause: Cause, basis: Basis) -> str:
    """How to get an answer for a cell that is Unknown for this cause."""
    measure = "measure with --evidence both" + (" on one --device" if basis.device == ANY_DEVICE else "")
    if cause is Cause.NO_OPINFO:
        own = "give samples with --opinfos MODULE:NAME, or try your own call with opmatrix check"
        return f"{measure}, which has more samples; or {own}." if basis.evidence == "declared" else f"{own}."
    if cause is Cause.UNRESOLVED:
        return f"simplify the skip-list entry that opmatrix explain names, or {measure}."
    if cause is Cause.TIMEOUT:
        return "measure again with --no-cache, on a less busy machine."
    if basis.evidence != "declared":
        return "opmatrix explain NAME says why, and opmatrix probe --thorough tries every sample."
    if basis.test_files:
        return f"the test files do not tell, so {measure}."
    return f"{measure}, or read PyTorch's test files with --pytorch-root DIR, --skip-list FILE or --download."


class CallGroup(Struct, frozen=True):
    """The traced calls of an operator that pass, or that fail by the same faults, under one transform."""

    fraction: float
    """Their share of the row's weight, from 0 to 1."""
    cell: Cell
    call: str = ""
    """The most used form among them. Empty for the calls that were not replayed, which take the operator's cell."""

    @property
    def usually_works(self) -> bool:
        """Whether a usual call gives the right result. A call that was replayed is known to fail, corner or not."""
        verdict = self.cell.verdict
        return not verdict.drops_derivative and bool(
            verdict.support or (verdict.scope is Scope.CORNER and not self.call)
        )


class Row(Struct, frozen=True):
    """One operator, with its cell under each transform."""

    name: str
    usage: int | float
    """The raw count."""
    weight: int | float
    has_opinfo: bool
    cells: dict[str, Cell]
    groups: dict[str, tuple[CallGroup, ...]] = {}
    """By transform, the traced calls that were replayed, and so have cells of their own."""
    other_cells: dict[str, Cell] = {}
    """The measured columns that were not selected and hold a wrong result, a crash or a known issue."""
    right_columns: tuple[str, ...] = ()
    """The measured columns, selected or not, that gave right values, at edge inputs too. Advice points to them."""
    variants: tuple[str, ...] = ()
    """The variant of each of its OpInfos."""
    alias_of: str = ""
    """The operator whose OpInfos list this row as an alias, if there is one."""

    def calls(self, transform: str) -> list[CallGroup]:
        """All of the row's usage under a transform: the fractions add up to 1."""
        groups = list(self.groups.get(transform, ()))
        rest = 1 - sum(group.fraction for group in groups)
        return [*groups, CallGroup(rest, self.cells[transform])] if rest > _ROUNDING else groups


class Shares(Struct, frozen=True):
    yes: float
    no: float
    unknown: float


class Tally(Struct, frozen=True):
    """One column, counted. `exempt` is part of `yes`."""

    yes: int
    no: int
    unknown: int
    exempt: int
    disagreements: int
    usage: Shares
    by_design: int = 0
    partial: int = 0
    """No for some arguments, and not by design."""
    always: int = 0
    """The other No cells. These three add up to `no`."""
    usage_by_design: float = 0.0
    """The part of `usage.no` that is by design."""
    usage_by_operator: float = 1.0
    """The share of usage that took its operator's cell, because no replay of its form decided it."""
    corner: int = 0
    """The No cells under which every usual call works, less those by design."""
    unscoped: int = 0
    """The No cells of which it was not measured whether a usual call fails, less those by design."""
    slow: int | None = None
    """The Yes cells whose `fast_` column says No. None if that column was not selected."""
    usage_usual: float | None = None
    """The share of usage whose usual calls work: Yes and corners, less derivatives that are silently zero."""


class PatternTally(Struct, frozen=True):
    """The code patterns, counted. One works if it does so under every selected transform, however slowly."""

    total: int
    work: int
    """By the matrix's own cells, which under `--polyfill` have the polyfill on."""
    with_polyfill: int | None
    """None if that was not measured."""
    in_a_loop: int
    """How many of `with_polyfill` need its last resort under some transform."""


class Matrix(Struct, frozen=True):
    """The selected operators under the selected transforms. Only `OperatorSet` makes one."""

    basis: Basis
    transforms: tuple[str, ...]
    rows: tuple[Row, ...]
    """Most used first."""
    usage_share: float
    """The selection's share of the whole ranking."""
    by_call: bool = False
    """Whether the ranking comes from traces, so that calls weigh by their own forms where those were replayed."""
    patterns: tuple[Row, ...] = ()
    """The code patterns that were measured, in the order of `code_patterns()`. No count of operators includes them."""

    @property
    def weighted(self) -> bool:
        """False when the ranking knows none of the rows; then they weigh the same."""
        return any(row.weight for row in self.rows)

    def shares(self) -> dict[str, float]:
        """Each row's share of the selection's usage."""
        total = sum(row.weight for row in self.rows)
        return {row.name: row.weight / total if total else 1 / len(self.rows) for row in self.rows}

    def rows_with(self, transform: str, support: Support) -> list[Row]:
        return [row for row in self.rows if row.cells[transform].verdict.support is support]

    def summary(self) -> dict[str, Tally]:
        folded = fold_columns(self.transforms)
        return {transform: self._tally(transform, folded.get(transform, "")) for transform in self.transforms}

    def pattern_tally(self) -> PatternTally | None:
        """None unless the patterns were measured under one of the selected transforms that allows a loop."""
        columns = [name for name in self.transforms if not transform_named(name).forbids_fallback]
        measured = ([row.cells[name] for name in columns if row.cells[name].measurement] for row in self.patterns)
        if not (patterns := list(filter(None, measured))):
            return None
        served = [cells for cells in patterns if all(cell.verdict.support or cell.polyfills for cell in cells)]
        has_polyfill = any(cell.polyfilled for cells in patterns for cell in cells)
        return PatternTally(
            len(patterns),
            work=sum(all(cell.verdict.support for cell in cells) for cells in patterns),
            with_polyfill=len(served) if has_polyfill else None,
            in_a_loop=sum(
                any(cell.verdict.in_a_loop or LAST_RESORT in cell.polyfills for cell in cells) for cells in served
            ),
        )

    def _tally(self, transform: str, fast: str) -> Tally:
        cells = [row.cells[transform] for row in self.rows]
        counts = Counter(cell.verdict.support for cell in cells)
        refused = [cell.verdict for cell in cells if cell.verdict.support is Support.NO]
        by_design = sum(verdict.by_design for verdict in refused)
        partial = sum(verdict.partial and not verdict.by_design for verdict in refused)
        scopes = Counter(verdict.scope for verdict in refused if not verdict.by_design)
        slow = [row for row in self.rows_with(fast, Support.NO) if row.cells[transform].verdict.support] if fast else []
        weighted = self.weighted
        usage = dict.fromkeys(Support, 0.0)
        total = usage_by_design = usage_by_operator = usage_usual = 0.0
        for row in self.rows:
            for group in row.calls(transform):
                weight, verdict = group.fraction * (row.weight if weighted else 1), group.cell.verdict
                total += weight
                usage[verdict.support] += weight
                usage_by_design += weight if verdict.by_design else 0
                usage_by_operator += 0 if group.call else weight
                usage_usual += weight if group.usually_works else 0
        total = total or 1
        return Tally(
            counts[Support.YES],
            counts[Support.NO],
            counts[Support.UNKNOWN],
            exempt=sum(cell.verdict.exempt for cell in cells),
            disagreements=sum(cell.disagrees for cell in cells),
            usage=Shares(*(weight / total for weight in usage.values())),
            by_design=by_design,
            partial=partial,
            always=len(refused) - by_design - partial,
            usage_by_design=usage_by_design / total,
            usage_by_operator=usage_by_operator / total,
            corner=scopes[Scope.CORNER],
            unscoped=scopes[None],
            slow=len(slow) if fast else None,
            usage_usual=usage_usual / total,
        )
