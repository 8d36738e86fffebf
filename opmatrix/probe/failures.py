"""From the failed runs of a cell to the one `Failure` that is stored: a call, its condition, its script and its root.

A cell shows the worst failure of a usual call, since that is what a reader should expect. Only if every usual call
passes does it show a corner. A corner that is worse than the usual failure is kept as a known issue. `conditions.py`
finds the usual calls, and the plainest call that shows a failure.

A large wrong result is then shrunk. Each size above 2 is cut to 2, in all tensors at once so that their shapes still
fit, and last the numbers are rounded to five bits. A change is kept only if the call is still valid, its condition
still holds, and the judge still finds the same kind of mismatch.

Finally the kernels that the call runs are transformed one at a time, to find the one that is wrong by itself. That
kernel goes into the `root`, so that operators which share a faulty kernel are listed as one fault.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor

from opmatrix.engine.call import attempt
from opmatrix.engine.judgement import FailedRun
from opmatrix.engine.scripts import LONG_SCRIPT, with_names
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.internals.tracing import KernelCall
from opmatrix.model.causes import FAILURES_WORST_FIRST, TRIGGERS, Cause, Family, Scope, Severity
from opmatrix.model.messages import brief
from opmatrix.model.records import Failure, kernel_root
from opmatrix.model.transforms import BATCHING_STEPS, Step, Transform
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.changes import HAS_ZERO, facts
from opmatrix.probe.conditions import (
    Conditions,
    Edge,
    PlainestFailure,
    UsualCalls,
    badness,
    oddness,
    same_failure,
    severity_of,
)
from opmatrix.probe.edges import is_well_formed, keeps_structure
from opmatrix.probe.protocol import WorkerDied, polyfill_rules
from opmatrix.probe.sample_run import SampleRun, column_of
from opmatrix.probe.samples import Sample, paired_with_itself
from opmatrix.probe.trials import Manner, Trial
from opmatrix.probe.ways import Steps, differentiates

_CALL_WIDTH = 300
_MOST_KERNELS_TRIED = 12
_MOST_CALLS_TRIED = 4
_FEW_ELEMENTS = 24
Found = tuple[SampleRun, FailedRun]


def size_of(sample: Sample) -> tuple[bool, int, int]:
    """A sort key that puts small samples first and empty ones last: is empty, elements, tensors."""
    counts = [tensor.numel() for tensor in sample.first]
    return 0 in counts, sum(counts), len(counts)


class Failures:
    """Makes the stored failures of one row. A failed run that several columns share is explained and written once.

    `conditions_of` gives the `Conditions` that a sample belongs to. A code pattern has none, since it is one call.
    """

    def __init__(self, conditions_of: Callable[[SampleRun], Conditions | None]) -> None:
        self._conditions_of = conditions_of
        self._explained: dict[FailedRun, PlainestFailure] = {}
        self._written: dict[FailedRun, Failure] = {}

    def of_cell(self, found: Sequence[Found], column: Transform) -> tuple[Failure, tuple[Failure, ...]]:
        """The failure that the cell shows, and the corner that it displaces, if that is worse."""
        ranked = _ranked(found)
        run, failed = ranked[0]
        worst, conditions = self._explain(run, failed), self._conditions_of(run)
        if conditions is None or worst.is_plain or failed.cause is Cause.CRASH:
            return self._shown(ranked, column.steps), ()
        usual = UsualCalls()
        # Under the simpler transforms that failed, and then under the cell's own.
        levels = {(one.steps, self._conditions_of(run)) for run, one in found if one.steps != column.steps}
        own = (column.steps, self._conditions_of(found[0][0]))
        for steps, searched in (*sorted(levels, key=lambda level: (len(level[0]), column_of(level[0]))), own):
            assert searched
            usual = searched.usual_calls(steps, column.forbids_fallback and steps == column.steps, usual)
        is_corner = badness(failed) < badness(usual.failed) if usual.failed else usual.passing is not None
        corner = replace_fields(self._shown(ranked, column.steps), scope=Scope.CORNER) if is_corner else None
        if corner and usual.passing and not corner.when:
            corner = replace_fields(corner, when=conditions.set_apart(worst, [usual.passing]).when)
        if not (usual.conditions and usual.trial and usual.failed):
            return corner or self._shown(ranked, column.steps), ()
        if usual.failed not in self._explained:
            self._explained[usual.failed] = usual.conditions.explain(usual.trial, usual.failed)
        displaced = (replace_fields(corner, trigger="unusual_call"),) if corner and corner.when else ()
        return self._shown([(usual.trial.run, usual.failed)], column.steps), displaced

    def issues(
        self, at_edges: Sequence[tuple[Edge, Found]], steps: Steps, ordinary: Failure | None
    ) -> tuple[Failure, ...]:
        """The known issues: one for each trigger, wrong results first. One whose script does not show it is dropped."""
        edges = {failed: edge for edge, (_, failed) in at_edges}
        issues, misblamed = [], []
        for trigger in dict.fromkeys(edge.trigger for edge in edges.values()):
            ranked = _ranked([found for edge, found in at_edges if edge.trigger == trigger])
            needless = self._explain(*ranked[0], edges[ranked[0][1]]).needless
            checksums = "".join(sorted({run.edge for run, _ in ranked}))
            issues.append(replace_fields(self._shown(ranked, steps, edges), edge=checksums))
            if trigger in ("zero", "all_zero") and any(clause.state == HAS_ZERO for clause in needless):
                misblamed.append(issues[-1])
        # A zero that turned out not to matter has only found another issue again.
        roots = {issue.root for issue in issues if issue not in misblamed}
        issues = [issue for issue in issues if issue.repro and not (issue in misblamed and issue.root in roots)]
        if ordinary and ordinary.cause is Cause.WRONG_RESULT:  # an edge may only show the same fault again
            issues = [
                replace_fields(one, root=ordinary.root) if one.root.startswith(ordinary.root) else one for one in issues
            ]
        return tuple(sorted(issues, key=lambda issue: FAILURES_WORST_FIRST.index(issue.cause)))

    def _explain(self, run: SampleRun, failed: FailedRun, edge: Edge | None = None) -> PlainestFailure:
        if failed not in self._explained:
            conditions, trial = self._conditions_of(edge.original if edge else run), Trial.that_gave(run, failed)
            self._explained[failed] = (
                conditions.explain(trial, failed, edge) if conditions else PlainestFailure(trial, failed)
            )
        return self._explained[failed]

    def _shown(self, ranked: Sequence[Found], steps: Steps, edges: dict[FailedRun, Edge] | None = None) -> Failure:
        """The first of the worst failures whose script shows it and is short, or else the one with the shortest."""
        written = []
        for run, failed in ranked[:_MOST_CALLS_TRIED]:
            if failed.cause is not ranked[0][1].cause:
                break
            edge = edges[failed] if edges else None
            if failed not in self._written:
                self._written[failed] = _write(self._explain(run, failed, edge), edge.trigger if edge else "")
            is_inherited = failed.steps and column_of(failed.steps) != column_of(steps)
            written.append(
                replace_fields(self._written[failed], origin=column_of(failed.steps) if is_inherited else "")
            )
            if 0 < len(written[-1].repro) <= LONG_SCRIPT:
                break
        return min(written, key=lambda failure: (not failure.repro, len(failure.repro)))


def _ranked(found: Sequence[Found]) -> list[Found]:
    """The worst first, and among those the most ordinary call."""

    def rank(pair: Found) -> tuple[object, ...]:
        is_odd_manner = Trial.that_gave(*pair).manner != Manner()
        return badness(pair[1]), not pair[1].kernels, oddness(pair[0]), is_odd_manner

    return sorted(found, key=rank)


def _write(found: PlainestFailure, trigger: str) -> Failure:
    trial, failed = _shrunk(found) if found.failed.mismatch and found.failed.steps else (found.trial, found.failed)
    run, kernel = trial.run, failed.kernel or ""
    call, script, autograd = "", "", False
    try:
        if failed.cause is Cause.WRONG_RESULT:
            kernel = _kernel_at_fault(run, failed)
        run.begin(f"{column_of(failed.steps)}, reproducing {failed.message[:40]}")
        script, description = attempt(failed.script) or "", attempt(run.sample.call.describe, run.sample.first)
        script, call = with_names(script, run.sample.call.tensor_names), brief(description or "", _CALL_WIDTH)
        autograd = _autograd_fails_too(trial, failed)
    except WorkerDied:
        pass  # keep the failure with what is known of it
    if script and run.settings.polyfill:
        script = script.replace("import torch\n", "import opmatrix\nimport torch\n", 1)
        rules = ", ".join(map(repr, polyfill_rules(run.subject.row)))
        script = script.replace("\ndef f(", f"\nopmatrix.polyfill({rules}).enable()\n\ndef f(", 1)
    comparison = failed.mismatch and failed.mismatch.comparison
    operator = run.subject.row.removeprefix("nn.functional.")
    is_dropped = failed.reason is Cause.NOT_DIFFERENTIABLE
    return Failure(
        failed.cause,
        failed.message,
        call,
        run.subject.variant,
        script,
        reason=failed.reason,
        kernel=kernel,
        trigger=trigger,
        root=f"dropped derivative of {run.subject.row}" if is_dropped else _root(failed, kernel or operator, trigger),
        expected=comparison.expected if comparison else "",
        actual=comparison.actual if comparison else "",
        scope=Scope.CORNER if trigger else Scope.COMMON if found.clauses else Scope.ALWAYS,
        when=found.when,
        severity=Severity.CONSTANT_INPUT if comparison and trigger == "constant_input" else severity_of(failed),
        autograd=autograd,
    )


def _autograd_fails_too(trial: Trial, failed: FailedRun) -> bool:
    """Whether the derivative of the same order by `torch.autograd.grad` is wrong too, or raises for the same reason."""
    if failed.reason is Cause.NOT_DIFFERENTIABLE:
        return True
    theirs = trial.with_ordinary_autograd() if failed.cause in (Cause.WRONG_RESULT, Cause.RAISES) else None
    if theirs is None or theirs.cause is not failed.cause:
        return False
    if failed.mismatch:
        return (severity_of(theirs) is Severity.DTYPE) == (severity_of(failed) is Severity.DTYPE)
    # Where a kernel has no derivative at all, forward mode says so in other words.
    return theirs.kernel == failed.kernel if failed.kernel else str(theirs.error) == str(failed.error)


def _fails_in_batching(failed: FailedRun) -> bool:
    """A Jacobian runs only once a single product has passed, so what fails then is the vmap inside it.

    A wrong Hessian is the exception: there that vmap swaps a kernel for a formula whose derivative is wrong.
    """
    if failed.steps and failed.steps[0] in (Step.JACREV, Step.JACFWD):
        return not failed.mismatch or sum(map(differentiates, failed.steps)) == 1
    return bool(failed.steps) and failed.steps[0] in BATCHING_STEPS


def _root(failed: FailedRun, kernel: str, trigger: str) -> str:
    """A key that failures with one cause share. Tracking issues identify their items by it, so keep it stable."""
    rule = "batching" if _fails_in_batching(failed) else "derivative"
    # A conjugated input is a complex one too, and mostly fails for that.
    family = TRIGGERS["complex" if trigger == "conjugated" else trigger].family if trigger else None
    if trigger == "sparse":
        return f"sparse inputs, {failed.cause}"
    if failed.mismatch and failed.mismatch.comparison.of_dtypes and trigger:
        # Type promotion and autocast are shared by all operators, so the root names no kernel.
        has_scalar = any(tensor.dim() == 0 for tensor in failed.mismatch.problem.plain.inputs)
        return f"{rule} dtype, {'zero_dim' if has_scalar and trigger != 'autocast' else trigger}"
    if failed.cause in (Cause.WRONG_RESULT, Cause.CRASH):
        return f"{rule} of {kernel}" + (f", {family}" if family else "")
    if failed.kernels:
        return kernel_root(failed.reason, kernel)
    words = re.sub(r"'[^']*'|\[[^\]]*\]|\([^)]*\)|\d+", "", str(failed.error))
    return f"{rule}, {' '.join(words.split()[:8])}" + ("" if family is Family.DTYPES else f", {kernel}")


def _shrunk(found: PlainestFailure) -> tuple[Trial, FailedRun]:
    """The trial with smaller tensors and shorter numbers, as far as the result stays wrong."""
    trial, failed = found.trial, found.failed
    needed = set(found.clauses) & set(facts(trial.sample)) if found.clauses else set()

    def changed(change: Callable[[Tensor], Tensor], name: str) -> tuple[Trial, FailedRun] | None:
        run, sample = trial.run, trial.sample.mapped(change)
        if needed and not needed <= set(facts(sample)):
            return None
        if not keeps_structure(run.sample, sample) or not is_well_formed(run.sample, sample):
            return None
        other = replace(trial, run=replace(run, sample=sample, place=f"{run.place}, {name}"))
        again = same_failure(other, failed)
        return (other, again) if again else None

    for size in sorted({size for tensor in trial.sample.first for size in tensor.shape if size > 2}, reverse=True):
        if size_of(trial.sample)[1] > _FEW_ELEMENTS:
            # What triggers the fault may lie in the middle, as an edge's zero does.
            cuts = (changed(partial(_cut, size=size, start=at), f"cut {size} at {at}") for at in (0, size // 2))
            trial, failed = next(filter(None, cuts), (trial, failed))
    return changed(_rounded, "short numbers") or (trial, failed)


def _cut(tensor: Tensor, size: int, start: int) -> Tensor:
    """Two elements from `start`, along each dimension that has this size."""
    if size not in tensor.shape or tensor.layout != torch.strided:
        return tensor
    cut = tensor[tuple(slice(start, start + 2) if length == size else slice(None) for length in tensor.shape)].clone()
    return cut.contiguous() if tensor.is_contiguous() else cut


def _rounded(tensor: Tensor) -> Tensor:
    """Each number rounded to five bits, which is short to write and exact in every precision."""
    if not is_inexact(tensor) or tensor.layout != torch.strided or tensor.element_size() < 4:
        return tensor
    if tensor.is_complex():
        return torch.complex(_rounded(tensor.real), _rounded(tensor.imag))
    mantissa, exponent = torch.frexp(tensor)
    return torch.ldexp((mantissa * 32).round() / 32, exponent).to(tensor.dtype)


def _kernel_at_fault(run: SampleRun, failed: FailedRun) -> str:
    """The call's only kernel, or else the first that is wrong when it is transformed by itself."""
    recorded = run.kernels(f"{column_of(failed.steps)}, kernels")
    working = [call for call in recorded if not call.is_bookkeeping and any(map(is_inexact, tensors_in(call.args)))]
    calls = list({call.name: call for call in reversed(working)}.values())[::-1]
    if len(calls) > 1 and failed.steps:
        calls = next(([call] for call in _wrong_kernels(run, calls, failed)), [])
    return calls[0].name.partition(".")[0].rstrip("_") if len(calls) == 1 else ""


def _wrong_kernels(run: SampleRun, calls: Sequence[KernelCall], failed: FailedRun) -> Iterator[KernelCall]:
    subject = replace(run.subject, in_domain=None)
    for call in sorted(calls, key=lambda call: call.is_pointwise)[:_MOST_KERNELS_TRIED]:
        function = SampleCall(call.kernel, call.args, call.kwargs, title=call.name, api=f"torch.ops.{call.kernel}")
        sample = paired_with_itself(function)
        alone = replace(run, subject=subject, sample=sample, place=f"{run.place}, {call.name}")
        if alone.outcome(failed.steps).cause is Cause.WRONG_RESULT:
            yield call
