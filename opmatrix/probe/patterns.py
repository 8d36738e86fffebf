"""The samples of a code pattern. They go through the same runs and the same judge as an operator's.

Random samples would not do. The polyfill serves samples that agree on a value in another way than those that do not,
so the members of a batch are chosen to disagree on whatever a pattern reads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opmatrix.engine.judgement import FailedRun, Judgement
from opmatrix.engine.scripts import new_module
from opmatrix.engine.steps import Vmap
from opmatrix.model.causes import Cause
from opmatrix.model.patterns import Pattern
from opmatrix.model.records import LAST_RESORT, ProbeSettings
from opmatrix.model.transforms import BATCHING_STEPS, Step
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.protocol import Watch
from opmatrix.probe.sample_run import SampleOutcome, SampleRun
from opmatrix.probe.samples import ProbeSubject, Sample
from opmatrix.probe.ways import Steps, Way, Ways

# They differ in the sign of their mean, in how many elements are positive, in their order and in their size.
_FIRST = (0.75, -0.5, 1.25, 0.25, -0.125, 1.0)
_SECOND = (0.125, -0.375, -0.25, -0.5, 0.1875, -0.0625)
_MEMBERS = 8
_IN_A_LOOP = "the polyfill's last resort runs it in a loop."


def pattern_runs(pattern: Pattern, settings: ProbeSettings, watch: Watch) -> list[SampleRun]:
    dtype = getattr(torch, settings.dtype)
    dtype = dtype if dtype.is_floating_point else torch.float32
    first, second = (torch.tensor(values, dtype=dtype, device=settings.device) for values in (_FIRST, _SECOND))
    setup = tuple(pattern.source.splitlines())
    call = _PatternCall(_function(pattern), (first,), title=pattern.name, api="pattern", setup=setup)
    subject = ProbeSubject(pattern.name, "", dtype, lambda requires_grad: iter(()), 1)
    return [_PatternRun(subject, Sample(call, (first,), (second,), (0,), 0), pattern.name, settings, watch, deep=True)]


@cache
def _function(pattern: Pattern) -> Any:
    module = new_module()
    exec(f"import torch\n{pattern.source}", vars(module))
    return module.pattern


@dataclass(frozen=True, eq=False)
class _PatternCall(SampleCall):
    def describe(self, tensors: Sequence[Tensor]) -> str:
        return self.title


class _PatternRun(SampleRun):
    def _judged(self, prepared: PreparedSample, steps: Steps) -> Iterator[tuple[Way, Judgement]]:
        """An operator's ways, and then a batch in which no two members are equal, as in a real one.

        An operator's batches have two different members, for which even `.item()` needs no more than two runs. A way
        that batches only a tangent or a cotangent is left out, since the pattern then meets no batch.
        """
        for way, judgement in super()._judged(prepared, steps):
            if not isinstance(way.problem.step, Vmap) or 0 in way.problem.step.batch:
                yield way, judgement
        if steps[0] is Step.VMAP:
            inner = Ways(prepared, deep=False).everything(steps[1:])
            batch = torch.stack([inner.inputs[0] * (1 + member / 64) - member / 8 for member in range(_MEMBERS)])
            problem = Vmap.with_vectors(inner, {0: (batch, 0)}).apply(inner)
            yield Way(problem, ()), self._judge(problem)

    def outcome(self, steps: Steps) -> SampleOutcome:
        """A batch that the last resort loops over counts as a fallback, so that no `fast_` column says Yes to it."""
        outcome = super().outcome(steps)
        if LAST_RESORT not in outcome.rules or BATCHING_STEPS.isdisjoint(steps) or outcome.failed_runs:
            return outcome
        loop = FailedRun(Cause.FALLBACK, _IN_A_LOOP, Cause.FALLBACK, steps=steps)
        return replace(outcome, failed_runs=(loop,), works_somehow_fast=False)
