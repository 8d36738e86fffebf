"""Running a call with no hooks or modes, and noting what it raised and which kernels fell back."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opmatrix.core.messages import Obstacle, diagnose
from opmatrix.internals.functorch import enable_fallback_warnings


@dataclass(frozen=True)
class Observation:
    value: Any
    error: Exception | None
    fallbacks: tuple[str, ...]
    """The kernels that ran through vmap's per-sample fallback, in order of first use."""


def observe(call: Callable[[], Any]) -> Observation:
    enable_fallback_warnings()
    value, error = None, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = call()
        except Exception as raised:
            error = raised
    diagnoses = map(diagnose, dict.fromkeys(str(warning.message) for warning in caught))
    kernels = (each.kernel for each in diagnoses if each.obstacle is Obstacle.FALLBACK and each.kernel)
    return Observation(value, error, tuple(dict.fromkeys(kernels)))
