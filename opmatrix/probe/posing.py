"""From a sample to a problem: plain calls show what it writes to, and whether its values can be judged."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opmatrix.engine.compare import identical, is_inexact, widen
from opmatrix.engine.naming import api_name
from opmatrix.engine.nested import tensors_in
from opmatrix.internals.tensors import write_count
from opmatrix.probe.calls import Call, tensor_paths
from opmatrix.probe.problem import Problem, Tensors
from opmatrix.probe.samples import Sample
from opmatrix.engine.spelling import spell_tuple

_ALLOCATOR = re.compile(
    r"torch\.(?:Tensor\.|ops\.aten\.)?(?:(?:new_)?empty(?:_like|_strided|_permuted)?|(?P<resizes>resize(?:_as)?_))(?:\.\w+)?"
)


class _Allocations(TorchFunctionMode):
    """Fills what `empty_like`, `resize_` and their kin leave uninitialised."""

    def __init__(self, value: int) -> None:
        super().__init__()
        self._value = value
        self.seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        allocator = _ALLOCATOR.fullmatch(api_name(func) or "")
        size_before = args[0].numel() if allocator and allocator["resizes"] else -1
        result = func(*args, **(kwargs or {}))
        if allocator and result.numel() > size_before:
            self.seen = True
            with contextlib.suppress(RuntimeError):  # overlapping strides
                result.fill_(self._value)
        return result


def _random_states(device: str) -> list[torch.Tensor]:
    backend = getattr(torch, torch.device(device).type, None)
    return [torch.get_rng_state(), *([backend.get_rng_state()] if hasattr(backend, "get_rng_state") else [])]  # type: ignore[union-attr]


@dataclass(frozen=True)
class Posed:
    """A sample that works without any transform."""

    sample: Sample
    written: frozenset[int]
    is_random: bool
    has_values: bool
    paths: tuple[str, ...]
    """How a script reaches each output."""
    blanked: frozenset[int]
    """The uninitialised among outputs that are not all so. Zeros stand in for them."""
    kept: tuple[int, ...] | None = None
    """The outputs that count; None is all."""
    by_magnitude: bool = False
    """Whether complex outputs count by their absolute values."""

    @cached_property
    def size(self) -> tuple[bool, int, int]:
        """Smaller is simpler, though a call on empty tensors is the last to show."""
        counts = [tensor.numel() for tensor in self.sample.first]
        return 0 in counts, sum(counts), len(counts)

    def _outputs(self, call: Call, inputs: Sequence[torch.Tensor]) -> Tensors:
        if self.written:
            inputs = [tensor.clone() if index in self.written else tensor for index, tensor in enumerate(inputs)]
        result = call(inputs)
        outputs = tuple(tensors_in(result)) or ((inputs[0],) if result is None else (torch.as_tensor(result),))
        if self.blanked:
            outputs = tuple(
                torch.zeros_like(each) if index in self.blanked else each for index, each in enumerate(outputs)
            )
        if self.by_magnitude:
            outputs = tuple(output.abs() if output.is_complex() else output for output in outputs)
        return outputs if self.kept is None else tuple(outputs[index] for index in self.kept)

    @cached_property
    def problem(self) -> Problem:
        sample, call = self.sample, self.sample.call
        count = len(sample.first)
        # A factory is run inside a transform of something else.
        first, second = (sample.first, sample.second) if count else ((torch.zeros(()),), (torch.ones(()),))
        names = tuple(f"x{index}" for index in range(len(first)))
        inputs = len(first) - sample.parameter_count
        groups = (*((index,) for index in range(inputs)), tuple(range(inputs, len(first))))

        def source() -> list[str]:
            setup, body = call.source(sample.first)
            copies = [f"x{index} = x{index}.clone()" for index in sorted(self.written)]
            paths = [
                f"torch.zeros_like({path})" if index in self.blanked else path for index, path in enumerate(self.paths)
            ]
            paths = [paths[index] for index in self.kept or range(len(paths))]
            if self.by_magnitude:
                paths = [f"{path}.abs() if {path}.is_complex() else {path}" for path in paths]
            lines = [*copies, *body, f"return {spell_tuple(paths)}"]
            return [*setup, *[""] * bool(setup), f"def f({', '.join(names)}):", *(f"    {line}" for line in lines)]

        return Problem(
            lambda *tensors: self._outputs(call, tensors[:count]),
            first,
            second,
            names,
            tuple(filter(None, groups)),
            sample.differentiable,
            self.written,
            self.is_random,
            self.has_values,
            source,
        )

    @cached_property
    def in_double(self) -> "Posed":
        """The same sample in double precision, or itself where the device or the operator has none."""
        sample = self.sample
        try:
            first, second = (tuple(map(widen, tensors)) for tensors in (sample.first, sample.second))
            wide = replace(self, sample=replace(sample, call=sample.call.in_double(), first=first, second=second))
            return wide if len(wide.problem.outputs) == len(self.problem.outputs) else self
        except Exception:
            return self

    def with_call(self, call: Call) -> "Posed":
        return replace(self, sample=replace(self.sample, call=call))

    def keeping(self, outputs: Sequence[int]) -> "Posed":
        return replace(self, kept=tuple(outputs))

    def floating_outputs(self) -> list[int]:
        return [index for index, output in enumerate(self.problem.outputs) if is_inexact(output)]

    def for_derivatives(self) -> "Posed | None":
        """The sample with the outputs that ordinary autograd links to an input, or None if there are none."""
        problem = self.problem
        try:
            outputs = problem.of_primals(problem.first)(*(each.detach().requires_grad_() for each in problem.primals))
            linked = [index for index, output in enumerate(outputs) if output.requires_grad]
        except Exception:
            linked = self.floating_outputs()
        if not linked:
            return None
        posed = self.keeping(linked)
        if any(output.is_complex() for output in posed.problem.outputs) and not posed._has_gradients():
            # Eigenvectors and the like have an arbitrary phase, and autograd rightly refuses a loss that reads it.
            magnitudes = replace(posed, by_magnitude=True)
            return magnitudes if magnitudes._has_gradients() else posed
        return posed

    def _has_gradients(self) -> bool:
        problem = self.problem
        try:
            torch.autograd.functional.vjp(problem.of_primals(problem.first), problem.primals, problem.cotangents)
        except Exception:
            return False
        return True


def pose(sample: Sample, device: str) -> Posed:
    """Raises whatever the plain call raises."""
    copies = [tensor.clone() for tensor in sample.first]
    counts = list(map(write_count, copies))
    before = _random_states(device)
    with _Allocations(0) as allocations:
        result = sample.call(copies)
    is_random = not all(map(torch.equal, before, _random_states(device)))
    written = frozenset(
        index
        for index, (copy, original) in enumerate(zip(copies, sample.first, strict=True))
        if write_count(copy) != counts[index] or not identical(copy, original)
    )
    outputs = tensors_in(result)
    uninitialised: frozenset[int] = frozenset()
    if allocations.seen and not is_random:
        with _Allocations(1):
            refilled = tensors_in(sample.call([tensor.clone() for tensor in sample.first]))
        uninitialised = frozenset(index for index, each in enumerate(outputs) if not identical(each, refilled[index]))
    has_values = not is_random and not (uninitialised and len(uninitialised) == len(outputs))
    paths = tuple(f"out{path}" for path, _ in tensor_paths(result))
    paths = paths or ("x0" if result is None else "torch.as_tensor(out)",)
    posed = Posed(sample, written, is_random, has_values, paths, uninitialised if has_values else frozenset())
    assert posed.problem.outputs
    return posed
