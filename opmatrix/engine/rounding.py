"""Misses that rounding explains, although finite differences look steady."""

from dataclasses import replace

import torch

from opmatrix.engine import doubts
from opmatrix.engine.compare import DOUBLE, all_finite, compare_values, flat
from opmatrix.engine.observe import attempt
from opmatrix.engine.precision import is_inexact
from opmatrix.engine.trial import Trial

_COARSE_STEP = 2e-2


def is_lost_in_rounding(trial: Trial) -> bool:
    miss, differences = trial.miss, trial.differences
    if doubts.resolution(trial.inner.outputs) / differences.step * 6 > miss.error * miss.floor:
        return True  # the step is absorbed by huge values, such as a mask of finfo.min
    coarse = trial.against(attempt(differences.with_step, _COARSE_STEP))
    if coarse.reference_is_finite and not doubts.explains(coarse.error, miss):
        return True  # the function computes in fewer bits than its dtype has
    if _is_staircase(trial):
        return True
    is_flat = not any(flat(slope).any() for slope in differences.central or ())
    if is_flat and all_finite(trial.outputs) and doubts.looks_half_precision(trial.inner.outputs):
        wide_step = trial.against(attempt(differences.with_step, 0.5))
        if wide_step.error < 1:  # 16 bits cannot show a smaller step at all
            return True
    # Scaling keeps zeros, ties and singular matrices, and changes a result that is cancellation alone.
    factor = 1 + trial.tolerance.rounding / 1000
    outputs = attempt(trial.problem.call, [x * factor if is_inexact(x) else x for x in trial.problem.inputs])
    if outputs is None or not all_finite(trial.outputs):
        return False
    still_misses = replace(trial, outputs=outputs).against(differences.central).different
    return still_misses and doubts.explains(compare_values(outputs, trial.outputs, trial.tolerance).error, miss)


def _is_staircase(trial: Trial) -> bool:
    """A rounded quotient has many treads within one step where its divisor is near zero, which looks like a slope."""
    differences = trial.differences
    if trial.tolerance is not DOUBLE or any(flat(slope).any() for slope in trial.outputs) or not differences.central:
        return False
    rises = torch.cat([flat(slope).abs() for slope in differences.central]) * (2 * differences.step)
    if rises.max() > 0.5 and (rises - rises.round()).abs().max() < 1e-6:
        return True
    fine = attempt(differences.with_step, differences.step / 1000)
    return fine is not None and not any(flat(slope).any() for slope in fine)
