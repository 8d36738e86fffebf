"""What is asked of a plain call on another device than the CPU: that it has a kernel, and gives the CPU's result."""

import torch

from opmatrix.engine import reference_checks, scripts
from opmatrix.engine.compare import compare, compare_values, flat, tolerance_for
from opmatrix.engine.direct import wrong_result
from opmatrix.engine.judgement import FailedRun, Mismatch
from opmatrix.engine.observe import attempt
from opmatrix.engine.problem import Tensors
from opmatrix.engine.scripts import tuple_source
from opmatrix.model.causes import Cause, Reason, Reference
from opmatrix.model.messages import brief
from opmatrix.probe.outcome import SampleOutcome, failed, faults_of, in_context, inconclusive
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.samples import Sample


def plain_call_failed(sample: Sample, error: Exception, device: str) -> SampleOutcome:
    script = scripts.showing_error(PreparedSample(sample).problem, error)
    fault = in_context(FailedRun.raised(error, script=script), (), device)
    return failed(fault) if fault.cause is Cause.MISSING_KERNEL else inconclusive(Reason.PLAIN_FAILS, brief(error, 100))


def against_cpu(prepared: PreparedSample, device: str) -> SampleOutcome | None:
    """A transform that is faithful to a wrong kernel is still wrong."""
    problem = prepared.problem
    if (
        torch.device(device).type == "cpu"
        or not problem.has_values
        or reference_checks.has_repeated_indices(problem.inputs)
    ):
        return None
    on_cpu = problem.at([tensor.cpu() for tensor in problem.inputs])
    expected = attempt(lambda: on_cpu.outputs)
    tolerance = tolerance_for(*problem.inputs, *problem.outputs)
    miss = attempt(compare, problem.outputs, expected, tolerance) if expected else None
    if not (expected and miss and miss.different) or miss.of_types:
        return None
    # Factors and selections are unique only up to their signs and their order.
    if (
        len(expected) > 1
        and not compare_values(_magnitudes(problem.outputs), _magnitudes(expected), tolerance).different
    ):
        return None
    if (
        reference_checks.arbitrary_result(on_cpu)
        or reference_checks.is_sensitive(on_cpu, miss)
        or reference_checks.loses_precision(on_cpu, miss)
    ):
        return None
    ending = [
        f"actual = [t.cpu() for t in {problem.call_source}]",
        f"expected = [t.cpu() for t in f(*(x.cpu() for x in {tuple_source(list(problem.names))}))]",
    ]
    judgement = wrong_result(Mismatch(problem, Reference.CPU, miss, "plain result"), ending, tolerance)
    faults = faults_of(judgement, (), device)
    return failed(faults[0]) if faults else inconclusive(Reason.NOT_REPRODUCED, judgement.detail)


def _magnitudes(outputs: Tensors) -> Tensors:
    return tuple(flat(output).mul(1.0).abs().sort().values for output in outputs)
