"""From the failed runs of a cell to the one `Failure` that is stored: a small call, its script, and its root cause.

Of all the runs that show the worst cause, the one with the smallest tensors is kept. A wrong result is then shrunk.
Each size above 2 is cut to 2, in all tensors at once so that their shapes still fit, and last the numbers are rounded
to five bits. A change is kept only if the call is still valid and the judge still finds the same kind of mismatch.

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
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.internals.tracing import KernelCall
from opmatrix.model.causes import FAILURES_WORST_FIRST, TRIGGERS, Cause, Family, Severity
from opmatrix.model.messages import brief
from opmatrix.model.records import Failure, kernel_root
from opmatrix.model.transforms import BATCHING_STEPS
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.edges import is_well_formed, keeps_structure
from opmatrix.probe.protocol import WorkerDied, polyfill_rules
from opmatrix.probe.sample_run import SampleRun, column_of
from opmatrix.probe.samples import Sample, paired_with_itself
from opmatrix.probe.ways import Steps

_CALL_WIDTH = 300
_MOST_KERNELS_TRIED = 12
Found = tuple[SampleRun, FailedRun]


def size_of(sample: Sample) -> tuple[bool, int, int]:
    """A sort key that puts small samples first and empty ones last: is empty, elements, tensors."""
    counts = [tensor.numel() for tensor in sample.first]
    return 0 in counts, sum(counts), len(counts)


class Failures:
    """Makes the stored failures of one row. A failed run that several columns share is written once."""

    def __init__(self) -> None:
        self._written: dict[FailedRun, Failure] = {}

    def simplest(self, found: Sequence[Found], steps: Steps, trigger: str = "") -> Failure:
        """The simplest call that shows the worst cause, and whose script shows it too."""

        def rank(pair: Found) -> tuple[object, ...]:
            return FAILURES_WORST_FIRST.index(pair[1].cause), not pair[1].kernels, size_of(pair[0].sample)

        ranked = sorted(found, key=rank)
        worst = [pair for pair in ranked if pair[1].cause is ranked[0][1].cause]
        with_script = (pair for pair in worst if self._failure(*pair, trigger).repro)
        run, failed = next(with_script, worst[0])
        failure = self._failure(run, failed, trigger)
        is_inherited = failed.steps and column_of(failed.steps) != column_of(steps)
        return replace_fields(failure, origin=column_of(failed.steps)) if is_inherited else failure

    def issues(
        self, at_edges: Sequence[tuple[str, Found]], steps: Steps, ordinary: Failure | None
    ) -> tuple[Failure, ...]:
        """The known issues: one for each trigger, wrong results first. One whose script does not show it is dropped."""
        by_trigger: dict[str, list[Found]] = {}
        for trigger, found in at_edges:
            by_trigger.setdefault(trigger, []).append(found)
        issues = [self.simplest(found, steps, trigger) for trigger, found in by_trigger.items()]
        if ordinary and ordinary.cause is Cause.WRONG_RESULT:  # an edge may only show the same fault again
            issues = [
                replace_fields(one, root=ordinary.root) if one.root.startswith(ordinary.root) else one for one in issues
            ]
        reproduced = [issue for issue in issues if issue.repro]
        return tuple(sorted(reproduced, key=lambda issue: FAILURES_WORST_FIRST.index(issue.cause)))

    def _failure(self, run: SampleRun, failed: FailedRun, trigger: str) -> Failure:
        if failed not in self._written:
            self._written[failed] = _write(run, failed, trigger)
        return self._written[failed]


def _write(run: SampleRun, failed: FailedRun, trigger: str) -> Failure:
    kernel = failed.kernel or ""
    if failed.cause is Cause.WRONG_RESULT and failed.steps:
        run, failed = _shrunk(run, failed)
    call = script = ""
    try:
        if failed.cause is Cause.WRONG_RESULT:
            kernel = _kernel_at_fault(run, failed)
        run.begin(f"{column_of(failed.steps)}, reproducing {failed.message[:40]}")
        script, description = attempt(failed.script) or "", attempt(run.sample.call.describe, run.sample.first)
        call = brief(description or "", _CALL_WIDTH)
    except WorkerDied:
        pass  # keep the failure, without a script
    if script and run.settings.polyfill:
        script = script.replace("import torch\n", "import opmatrix\nimport torch\n", 1)
        rules = ", ".join(map(repr, polyfill_rules(run.subject.row)))
        script = script.replace("\ndef f(", f"\nopmatrix.polyfill({rules}).enable()\n\ndef f(", 1)
    comparison = failed.mismatch and failed.mismatch.comparison
    return Failure(
        failed.cause,
        failed.message,
        call,
        run.subject.variant,
        script,
        reason=failed.reason,
        kernel=kernel,
        trigger=trigger,
        edge=run.edge,
        root=_root(failed, kernel or run.subject.row.removeprefix("nn.functional."), trigger),
        expected=comparison.expected if comparison else "",
        actual=comparison.actual if comparison else "",
        severity=comparison and (Severity.DTYPE if comparison.of_dtypes else Severity.VALUE),
    )


def _root(failed: FailedRun, kernel: str, trigger: str) -> str:
    """A key that failures with one cause share. Tracking issues identify their items by it, so keep it stable."""
    rule = "batching" if failed.steps and failed.steps[0] in BATCHING_STEPS else "derivative"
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


def _shrunk(run: SampleRun, failed: FailedRun) -> Found:
    """The run with smaller tensors and shorter numbers, as far as the result stays wrong."""
    sizes = {size for tensor in run.sample.first for size in tensor.shape if size > 2}
    for size in sorted(sizes, reverse=True):
        # What triggers the fault may lie in the middle, as an edge's zero does.
        starts = (0, size // 2)
        cuts = (_changed(run, failed, partial(_cut, size=size, start=at), f"cut {size} at {at}") for at in starts)
        run, failed = next(filter(None, cuts), (run, failed))
    return _changed(run, failed, _rounded, "short numbers") or (run, failed)


def _changed(run: SampleRun, failed: FailedRun, change: Callable[[Tensor], Tensor], name: str) -> Found | None:
    """The run with every tensor changed, if it is still a valid call with the same kind of wrong result."""
    sample = run.sample.mapped(change)
    if not keeps_structure(run.sample, sample) or not is_well_formed(run.sample, sample):
        return None
    other = replace(run, sample=sample, place=f"{run.place}, {name}")
    is_about_types = failed.mismatch and failed.mismatch.comparison.of_types
    for found in other.outcome(failed.steps).failures:
        if found.steps == failed.steps and found.mismatch and found.mismatch.comparison.of_types == is_about_types:
            return other, found
    return None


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
