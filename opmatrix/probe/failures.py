"""From a sample's fault to the failure that is stored: a small call, its script, and the root cause."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor

from opmatrix.engine.directions import structures_of
from opmatrix.engine.judgement import FailedRun
from opmatrix.engine.observe import attempt
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.internals.tracing import KernelCall, record_kernels
from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause
from opmatrix.model.messages import brief
from opmatrix.model.records import Failure, kernel_root
from opmatrix.model.transforms import BATCHING_STEPS
from opmatrix.model.triggers import TRIGGERS, Family
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.sample_run import SampleRun, column_of
from opmatrix.probe.samples import Sample, paired_with_itself
from opmatrix.probe.validity import is_well_formed
from opmatrix.probe.watch import WorkerDied
from opmatrix.probe.ways import Steps

_CALL_WIDTH = 300
_MOST_KERNELS_TRIED = 12
_POLYFILL_HEADER = "import opmatrix\nimport torch\n"
Found = tuple[SampleRun, FailedRun]


def size_of(sample: Sample) -> tuple[bool, int, int]:
    """Smaller is simpler, though a call on empty tensors is the last to show."""
    counts = [tensor.numel() for tensor in sample.first]
    return 0 in counts, sum(counts), len(counts)


class Failures:
    """Writes down the faults of one row. A fault that several columns share is written once."""

    def __init__(self) -> None:
        self._written: dict[int, tuple[FailedRun, Failure]] = {}

    def simplest(self, found: Sequence[Found], steps: Steps, trigger: str = "") -> Failure:
        """The simplest call that shows the worst cause, and whose script shows it too."""

        def rank(pair: Found) -> tuple[object, ...]:
            return FAILURES_WORST_FIRST.index(pair[1].cause), not pair[1].kernels, size_of(pair[0].sample)

        ranked = sorted(found, key=rank)
        worst = [pair for pair in ranked if pair[1].cause is ranked[0][1].cause]
        with_script = (pair for pair in worst if self._failure(*pair, trigger).repro)
        run, fault = next(with_script, worst[0])
        failure = self._failure(run, fault, trigger)
        is_inherited = fault.steps and column_of(fault.steps) != column_of(steps)
        return replace_fields(failure, origin=column_of(fault.steps)) if is_inherited else failure

    def issues(
        self, faults: Sequence[tuple[str, Found]], steps: Steps, ordinary: Failure | None
    ) -> tuple[Failure, ...]:
        """One for each trigger, wrong results first. Without a script that shows it, a fault is not kept."""
        by_trigger: dict[str, list[Found]] = {}
        for trigger, found in faults:
            by_trigger.setdefault(trigger, []).append(found)
        issues = [self.simplest(found, steps, trigger) for trigger, found in by_trigger.items()]
        if ordinary and ordinary.cause is Cause.WRONG_RESULT:  # an edge may only show the same fault again
            issues = [
                replace_fields(one, root=ordinary.root) if one.root.startswith(ordinary.root) else one for one in issues
            ]
        return tuple(
            sorted((one for one in issues if one.repro), key=lambda one: FAILURES_WORST_FIRST.index(one.cause))
        )

    def _failure(self, run: SampleRun, fault: FailedRun, trigger: str) -> Failure:
        if id(fault) not in self._written:
            self._written[id(fault)] = (fault, _write(run, fault, trigger))
        return self._written[id(fault)][1]


def _write(run: SampleRun, fault: FailedRun, trigger: str) -> Failure:
    kernel = fault.kernels[0] if fault.kernels else ""
    if fault.cause is Cause.WRONG_RESULT and fault.steps:
        run, fault = _shrunk(run, fault)
    call = script = ""
    try:
        if fault.cause is Cause.WRONG_RESULT:
            kernel = _kernel_at_fault(run, fault)
        run.begin(f"{column_of(fault.steps)}, reproducing {fault.message[:40]}")
        script, call = attempt(fault.script) or "", brief(attempt(run.describe) or "", _CALL_WIDTH)
    except WorkerDied:
        pass  # the failure stands without its script
    if script and run.settings.polyfill:
        script = script.replace("import torch\n", _POLYFILL_HEADER, 1).replace(
            "\ndef ", "\nopmatrix.polyfill().enable()\n\ndef ", 1
        )
    comparison = fault.mismatch and fault.mismatch.comparison
    return Failure(
        fault.cause,
        fault.message,
        call,
        run.subject.variant,
        script,
        reason=fault.reason,
        kernel=kernel,
        trigger=trigger,
        root=_root(fault, kernel or run.subject.row.removeprefix("nn.functional."), trigger),
        expected=comparison.expected if comparison else "",
        actual=comparison.actual if comparison else "",
        wrong_dtype=bool(comparison and comparison.of_dtypes),
    )


def _root(fault: FailedRun, kernel: str, trigger: str) -> str:
    rule = "batching" if fault.steps and fault.steps[0] in BATCHING_STEPS else "derivative"
    # A conjugated input is a complex one too, and mostly fails for that.
    family = TRIGGERS["complex" if trigger == "conjugated" else trigger].family if trigger else None
    if trigger == "sparse":
        return f"sparse inputs, {fault.cause}"
    if fault.mismatch and fault.mismatch.comparison.of_dtypes and trigger:
        # Type promotion and autocast lie above the operators, so one fault in them shows in many.
        has_scalar = any(tensor.dim() == 0 for tensor in fault.mismatch.problem.plain.inputs)
        return f"{rule} dtype, {'zero_dim' if has_scalar and trigger != 'autocast' else trigger}"
    if fault.cause in (Cause.WRONG_RESULT, Cause.CRASH):
        return f"{rule} of {kernel}" + (f", {family}" if family else "")
    if fault.kernels:
        return kernel_root(fault.reason, kernel)
    words = re.sub(r"'[^']*'|\[[^\]]*\]|\([^)]*\)|\d+", "", str(fault.error))
    return f"{rule}, {' '.join(words.split()[:8])}" + ("" if family is Family.DTYPES else f", {kernel}")


def _same_fault(run: SampleRun, sample: Sample, name: str, fault: FailedRun) -> Found | None:
    other = replace(run, sample=sample, place=f"{run.place}, {name}")
    is_about_types = fault.mismatch and fault.mismatch.comparison.of_types
    for found in other.outcome(fault.steps).failures:
        if found.steps == fault.steps and found.mismatch and found.mismatch.comparison.of_types == is_about_types:
            return other, found
    return None


def _shrunk(run: SampleRun, fault: FailedRun) -> Found:
    """Smaller tensors and shorter numbers, as long as the result stays wrong."""
    sizes = {size for tensor in run.sample.first for size in tensor.shape if size > 2}
    for size in sorted(sizes, reverse=True):
        # What triggers the fault may lie in the middle, as an edge's zero does.
        cuts = (
            _changed(run, fault, partial(_cut, size=size, start=at), f"cut {size} at {at}") for at in (0, size // 2)
        )
        run, fault = next(filter(None, cuts), (run, fault))
    return _changed(run, fault, _short, "short numbers") or (run, fault)


def _changed(run: SampleRun, fault: FailedRun, change: Callable[[Tensor], Tensor], name: str) -> Found | None:
    sample = run.sample.mapped(change)
    keeps_structure = all(map(set.issubset, map(structures_of, run.sample.first), map(structures_of, sample.first)))
    return _same_fault(run, sample, name, fault) if keeps_structure and is_well_formed(run.sample, sample) else None


def _cut(tensor: Tensor, size: int, start: int) -> Tensor:
    if size not in tensor.shape or tensor.layout != torch.strided:
        return tensor
    cut = tensor[tuple(slice(start, start + 2) if length == size else slice(None) for length in tensor.shape)].clone()
    return cut.contiguous() if tensor.is_contiguous() else cut


def _short(tensor: Tensor) -> Tensor:
    """Five bits of each number, which read the same in every precision."""
    if not is_inexact(tensor) or tensor.layout != torch.strided or tensor.element_size() < 4:
        return tensor
    if tensor.is_complex():
        return torch.complex(_short(tensor.real), _short(tensor.imag))
    mantissa, exponent = torch.frexp(tensor)
    return torch.ldexp((mantissa * 32).round() / 32, exponent).to(tensor.dtype)


def _kernel_at_fault(run: SampleRun, fault: FailedRun) -> str:
    """The call's only kernel, or else the first that is wrong when it is transformed by itself."""
    run.begin(f"{column_of(fault.steps)}, kernels")
    recorded = attempt(record_kernels, lambda: run.sample.call([tensor.clone() for tensor in run.sample.first])) or []
    working = [call for call in recorded if not call.is_bookkeeping and any(map(is_inexact, tensors_in(call.args)))]
    calls = list({call.name: call for call in reversed(working)}.values())[::-1]
    if len(calls) > 1 and fault.steps:
        calls = next(([call] for call in _wrong_kernels(run, calls, fault)), [])
    return calls[0].name.partition(".")[0].rstrip("_") if len(calls) == 1 else ""


def _wrong_kernels(run: SampleRun, calls: Sequence[KernelCall], fault: FailedRun) -> Iterator[KernelCall]:
    subject = replace(run.subject, in_domain=None)
    for call in sorted(calls, key=lambda call: call.is_pointwise)[:_MOST_KERNELS_TRIED]:
        function = SampleCall(call.kernel, call.args, call.kwargs, title=call.name, api=f"torch.ops.{call.kernel}")
        sample = paired_with_itself(function)
        alone = replace(run, subject=subject, sample=sample, place=f"{run.place}, {call.name}")
        if alone.outcome(fault.steps).cause is Cause.WRONG_RESULT:
            yield call
