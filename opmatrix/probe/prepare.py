"""From a sample to the engine's problem. Plain calls show what it writes to, and whether its values can be judged."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.engine.call import attempt
from opmatrix.engine.compare import identical
from opmatrix.engine.directions import directions
from opmatrix.engine.naming import api_name
from opmatrix.engine.problem import Problem, Tensors, merged, widen
from opmatrix.engine.references import by_autograd
from opmatrix.engine.scripts import new_module, tuple_source
from opmatrix.internals.tensors import inexact, is_inexact, tensors_in, write_count
from opmatrix.probe.calls import SampleCall, tensor_paths
from opmatrix.probe.samples import Sample

_ALLOCATOR = re.compile(
    r"torch\.(?:Tensor\.|ops\.aten\.)?(?:(?:new_)?empty(?:_like|_strided|_permuted)?|(?P<resizes>resize(?:_as)?_))(?:\.\w+)?"
)


class _Allocations(TorchFunctionMode):
    """Fills the memory that calls such as `empty_like` and `resize_` leave uninitialised, with a given value."""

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


def _random_states(device: str) -> list[Tensor]:
    backend: Any = getattr(torch, torch.device(device).type, None)
    own = attempt(backend.get_rng_state, torch.device(device)) if hasattr(backend, "get_rng_state") else None
    return [torch.get_rng_state(), *([] if own is None else [own])]


@dataclass(frozen=True, eq=False)
class PreparedSample:
    sample: Sample
    paths: tuple[str, ...] = ("out",)
    """How a script reaches each output."""
    written: frozenset[int] = frozenset()
    is_random: bool = False
    has_values: bool = True
    blanked: frozenset[int] = frozenset()
    """Outputs that are uninitialised, beside others that are not. They are replaced by zeros."""
    kept: tuple[int, ...] | None = None
    """The outputs to judge, or None for all. If it is empty, a copy of an input is returned, to give one output."""
    by_magnitude: bool = False
    """Whether complex outputs are judged by their absolute values."""
    in_domain: Callable[[SampleCall], SampleCall] | None = None

    @cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The inputs that are batched or differentiated alone in turn. A module's parameters are one group."""
        count = len(self.problem.inputs)
        inputs = count - self.sample.parameter_count
        return tuple(filter(None, (*((index,) for index in range(inputs)), tuple(range(inputs, count)))))

    @property
    def second(self) -> Tensors:
        return self.sample.second or (torch.ones(()),)

    def _outputs(self, call: SampleCall, *tensors: Tensor) -> Tensors:
        """The problem's function. `_source` writes the same steps as a script."""
        inputs: Sequence[Tensor] = tensors[: len(self.sample.first)]
        if self.written:
            inputs = [tensor.clone() if index in self.written else tensor for index, tensor in enumerate(inputs)]
        result = call(inputs)
        if self.kept == ():
            return (tensors[self.sample.differentiable[0]].clone(),)
        outputs = tuple(tensors_in(result)) or ((inputs[0],) if result is None else (torch.as_tensor(result),))
        if self.blanked:
            outputs = tuple(torch.zeros_like(y) if index in self.blanked else y for index, y in enumerate(outputs))
        if self.by_magnitude:
            outputs = tuple(output.abs() if output.is_complex() else output for output in outputs)
        return outputs if self.kept is None else tuple(outputs[index] for index in self.kept)

    def _source(self, in_double: bool = False) -> list[str]:
        call, tensors = self.sample.call, self.sample.first
        setup, body = call.setup_source(tensors), call.source(tuple(map(widen, tensors)) if in_double else tensors)
        copies = [f"x{index} = x{index}.clone()" for index in sorted(self.written)]
        paths = [f"torch.zeros_like({y})" if index in self.blanked else y for index, y in enumerate(self.paths)]
        paths = paths if self.kept is None else [paths[index] for index in self.kept]
        if self.by_magnitude:
            paths = [f"{path}.abs() if {path}.is_complex() else {path}" for path in paths]
        lines = [*copies, *body, f"return {tuple_source(paths or [f'x{self.sample.differentiable[0]}.clone()'])}"]
        names = ", ".join(f"x{index}" for index in range(max(len(self.sample.first), 1)))
        return [*setup, *([""] if setup else []), f"def f({names}):", *(f"    {line}" for line in lines)]

    @cached_property
    def _call_in_double(self) -> SampleCall:
        return self.sample.call.in_double()

    @cached_property
    def problem(self) -> Problem:
        sample, in_domain = self.sample, self.in_domain

        def wrapped() -> Problem:
            assert in_domain
            return replace(self, sample=replace(sample, call=in_domain(sample.call)), in_domain=None).problem

        return Problem(
            partial(self._outputs, sample.call),
            sample.first or (torch.zeros(()),),  # a factory has no tensor, so the transform gets a dummy
            sample.differentiable,
            has_values=self.has_values,
            is_random=self.is_random,
            source=self._source,
            double_function=lambda *tensors: self._outputs(self._call_in_double, *tensors),
            double_source=partial(self._source, in_double=True),
            in_domain=wrapped if in_domain else None,
        )

    @cached_property
    def traceable(self) -> Problem:
        """The problem with the function from its script. A compiler cannot trace `_outputs`, and would run eagerly."""
        module = new_module()
        exec("\n".join(["import torch", *self._source()]), vars(module))
        return replace(self.problem, function=module.f)

    def linked_outputs(self, wrt: Sequence[int]) -> list[int] | None:
        """The outputs that ordinary autograd links to these inputs; None if it refuses them."""
        inputs = self.problem.inputs
        tracked = merged(inputs, wrt, [inputs[index].detach().requires_grad_() for index in wrt])
        outputs = attempt(self.problem.function, *tracked)
        return None if outputs is None else [index for index, output in enumerate(outputs) if output.requires_grad]

    def floating_outputs(self) -> tuple[int, ...]:
        return tuple(index for index, output in enumerate(self.problem.outputs) if is_inexact(output))

    def for_derivatives(self) -> "PreparedSample | None":
        """The sample with the outputs that ordinary autograd links to an input, or None if there are none."""
        linked = self.linked_outputs(self.sample.differentiable) if self.sample.differentiable else []
        kept = self.floating_outputs() if linked is None or self.sample.keeps_outputs else tuple(linked)
        if not kept:
            return None
        prepared = self if len(kept) == len(self.problem.outputs) else replace(self, kept=kept)
        if any(output.is_complex() for output in prepared.problem.outputs) and not prepared.has_gradients():
            # Eigenvectors and the like have an arbitrary phase, and autograd rightly refuses a loss that reads it.
            magnitudes = replace(prepared, by_magnitude=True)
            return magnitudes if magnitudes.has_gradients() else prepared
        return prepared

    def has_gradients(self, wrt: Sequence[int] | None = None) -> bool:
        """Whether ordinary autograd can run the backward pass."""
        problem, wrt = self.problem, wrt or self.problem.wrt
        return attempt(lambda: by_autograd(problem, wrt, directions(inexact(problem.outputs)))) is not None

    @property
    def constants(self) -> list[int]:
        """The floating inputs that the sample does not mark as differentiable, such as a loss's target."""
        unmarked = set(range(len(self.sample.first))) - {*self.sample.differentiable, *self.written}
        return [index for index in sorted(unmarked) if is_inexact(self.sample.first[index])]

    def differentiates_by(self, index: int) -> bool:
        return bool(self.linked_outputs([index])) and self.has_gradients([index])


def prepare(sample: Sample, device: str, in_domain: Callable[[SampleCall], SampleCall] | None = None) -> PreparedSample:
    """Run the sample without any transform, to learn how to judge it. Raises whatever that call raises."""
    copies = [tensor.clone() for tensor in sample.first]
    counts = list(map(write_count, copies))
    before = _random_states(device)
    with _Allocations(0) as allocations:
        result = sample.call(copies)
    is_random = not all(map(torch.equal, before, _random_states(device)))
    written = sample.written | frozenset(
        index
        for index, (copy, original) in enumerate(zip(copies, sample.first, strict=True))
        if write_count(copy) != counts[index] or not identical(copy, original)
    )
    outputs = tensors_in(result)
    uninitialised: frozenset[int] = frozenset()
    if allocations.seen and not is_random:  # an output that changes with the fill value is uninitialised
        with _Allocations(1):
            refilled = tensors_in(sample.call([tensor.clone() for tensor in sample.first]))
        uninitialised = frozenset(index for index, out in enumerate(outputs) if not identical(out, refilled[index]))
    has_values = not is_random and not (uninitialised and len(uninitialised) == len(outputs))
    paths = tuple(f"out{path}" for path, _ in tensor_paths(result))
    paths = paths or ("x0" if result is None else "torch.as_tensor(out)",)
    blanked = uninitialised if has_values else frozenset()
    prepared = PreparedSample(
        sample, paths, written, is_random, has_values and sample.has_values, blanked, in_domain=in_domain
    )
    assert prepared.problem.outputs
    return prepared
