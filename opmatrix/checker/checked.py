"""The user's model and arguments, and how each transform calls them."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from opmatrix.checker.invocation import Dims, Invocation, Plan, batch_sizes, flat_outputs, sample_of
from opmatrix.checker.limits import KINDS
from opmatrix.checker.memory import require_room, size_of
from opmatrix.checker.places import Places, enter
from opmatrix.checker.selection import arguments_by_name, matching, tensor_paths
from opmatrix.checker.state import SavedState, reachable
from opmatrix.engine.directions import directions
from opmatrix.engine.problem import Tensors
from opmatrix.internals.tensors import distinct_tensors, is_inexact, substituted, tensors_in
from opmatrix.model.transforms import Step

_MOST_YIELDED = 1000


@dataclass(frozen=True)
class Setup:
    """How the model is run. Each fix changes some of this."""

    randomness: str = "error"
    prepare: tuple[Callable[[nn.Module], object], ...] = ()
    """Applied to the model before each run; `SavedState.restore` undoes them."""
    contexts: tuple[Callable[[], contextlib.AbstractContextManager[Any]], ...] = ()
    rules: tuple[str, ...] = ()
    """The arguments of `polyfill`; none leaves it off."""
    passed_buffers: frozenset[str] = frozenset()
    """The last parts of the names of buffers that are arguments, not captured state."""


class Holder(nn.Module):
    """A function as a module, whose children are the modules that it uses."""

    def __init__(self, function: Callable[..., Any], modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.call = functools.partial(enter, function)
        self.held = nn.ModuleList(modules.values())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)


def _filler(value: Any, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
    """`substituted`, prepared so that torch.compile can trace it for tuples, lists and dicts."""
    if isinstance(value, Tensor):
        position = [id(tensor) for tensor in tensors].index(id(value))
        return lambda new: new[position]
    if not tensors_in(value):
        return lambda new: value
    if type(value) is dict:
        fillers = {key: _filler(part, tensors) for key, part in value.items()}
        return lambda new: {key: fill(new) for key, fill in fillers.items()}
    if (kind := type(value)) in (tuple, list):
        parts = [_filler(part, tensors) for part in value]
        return lambda new: kind([fill(new) for fill in parts])
    return lambda new: substituted(value, tensors, new)


def _drained(output: Any, depth: int = 3) -> Any:
    """The output with its generators run, since their work belongs to the call."""
    if isinstance(output, Iterator):
        return enter(list, (islice(output, _MOST_YIELDED),), {})
    if depth and type(output) in (tuple, list):
        return type(output)([_drained(part, depth - 1) for part in output])
    if depth and type(output) is dict:
        return {key: _drained(part, depth - 1) for key, part in output.items()}
    return output


def _other_model(parameter: Tensor, seed: int) -> Tensor:
    """A second member of an ensemble. It differs enough to show a batching rule that mixes members."""
    if not is_inexact(parameter):
        return parameter
    return parameter + directions([parameter], seed)[0] * 0.05 * parameter.abs()


class CheckedModel:
    def __init__(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], state: SavedState) -> None:
        self.state = state
        self.places = Places()
        self.notes: list[str] = []
        self.is_module = isinstance(target, nn.Module)
        if self.is_module and (tensors := [held for held in target.parameters() if not nn.parameter.is_lazy(held)]):
            require_room("a copy of the model", size_of(tensors), size_of(tensors), tensors[0].device)
        state.watch(target)
        state.watch([args, kwargs], containers=True)
        given = (tuple(args), dict(kwargs))
        originals = distinct_tensors(given)
        self.inputs = [tensor.detach().clone() for tensor in originals]
        self.arguments = substituted(given, originals, self.inputs)
        state.watch(self.inputs)
        if self.is_module and any(map(nn.parameter.is_lazy, target.parameters())):
            target = self._materialised(target)
        self.target = target
        for name, value in reachable(target):
            if isinstance(value, nn.Module):
                self.places.adopt(value, "" if value is target else name or type(value).__name__)
        self.name: str = getattr(target, "__name__", None) or type(target).__name__
        self.by_name = arguments_by_name(target, *self.arguments)
        self.loss: Callable[[Any], Tensor] | None = None
        self.wrt: Sequence[str] = ()
        self.levels: list[Dims] = [[None] * len(self.inputs)]
        """The inputs' batch dimensions, for as many nested vmaps as they have them."""
        self.batch_of_one = self.is_module
        self.takes_one_sample = False
        self.is_random = False
        self.has_aux = False

    def _materialised(self, lazy: nn.Module) -> nn.Module:
        initialised = copy.deepcopy(lazy)
        with contextlib.suppress(Exception):  # the plain run will report it
            initialised(*self.arguments[0], **self.arguments[1])
        self.state.watch(initialised)
        self.notes.append("The model has lazy parameters, so an initialised copy was checked.")
        return initialised

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.target if self.is_module else Holder(self.target, self.places.roots)
        return module

    @property
    def has_batch(self) -> bool:
        return any(dim is not None for dim in self.levels[0])

    def choose_wrt(self, patterns: Sequence[str]) -> None:
        usual, other = ("parameters", "inputs") if self.is_module else ("inputs", "parameters")
        self.wrt = patterns or (usual,)
        if not self.differentiated() and not patterns:
            self.wrt = (other,)
            if self.differentiated():
                self.notes.append(f"There are no floating-point {usual}, so derivatives are by the {other}.")
            else:
                self.wrt = (usual,)

    def differentiated(self) -> set[int]:
        """The ids of the tensors that `wrt` names. `parameters` are those that train, or all of a frozen model's."""
        named = [pair for name, root in self.places.roots.items() for pair in root.named_parameters(name, True, False)]
        floating: list[Tensor] = [parameter for _, parameter in named if is_inexact(parameter)]
        parameters = [parameter for parameter in floating if parameter.requires_grad] or floating
        inputs = [tensor for tensor in self.inputs if is_inexact(tensor)]
        kinds: dict[str, list[Tensor]] = dict(zip(KINDS, (parameters, inputs, parameters + inputs), strict=True))
        chosen = (
            kinds[word.lower()] if word.lower() in kinds else matching(word, tensor_paths(self.by_name) + named)
            for word in self.wrt
        )
        return {id(tensor) for tensors in chosen for tensor in tensors}

    def loss_of(self, output: Any) -> Tensors:
        """The loss, or else the outputs, which the engine reduces."""
        if self.loss is not None:
            return (enter(self.loss, (output,), {}),)
        own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
        if isinstance(own, Tensor) and own.is_floating_point():
            return (own.sum() if own.dim() else own,)
        return flat_outputs(output)

    def fresh_arguments(self) -> tuple[Any, Any]:
        """Copies of the arguments that the transforms without a vmap get."""
        inputs = self._inputs_for(0)[0]
        if self.takes_one_sample:
            inputs = self._as_given(inputs, self.levels[0])
        args, kwargs = substituted(self.arguments, self.inputs, [tensor.clone() for tensor in inputs])
        return args, kwargs

    def _as_given(self, sample: list[Tensor], dims: Dims) -> list[Tensor]:
        if not self.batch_of_one:
            return sample
        return [sample[index] if dim is None else sample[index].unsqueeze(dim) for index, dim in enumerate(dims)]

    def _inputs_for(self, vmaps: int) -> tuple[list[Tensor], list[Dims]]:
        """The inputs and their dimensions under so many vmaps. Those that have no dimension left get two batches."""
        inputs, levels = self.inputs, self.levels[:vmaps]
        if not vmaps and self.takes_one_sample:
            inputs = sample_of(inputs, self.levels[:1])
        while len(levels) < vmaps:
            pairs = list(zip(inputs, levels[0], strict=True))
            inputs = [tensor if dim is None else torch.stack([tensor, tensor.roll(1, dim)]) for tensor, dim in pairs]
            levels = [[None if dim is None else 0 for _, dim in pairs], *levels]
        return inputs, levels

    def _batched(
        self, steps: Sequence[Step], parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor], own_buffers: bool
    ) -> tuple[list[Tensor], list[Dims]]:
        """The parameters, buffers and inputs under these batching steps, and their dimensions for each."""
        inputs, input_levels = self._inputs_for(steps.count(Step.VMAP))
        sizes = batch_sizes(inputs, input_levels)
        weights, state = ([tensor.detach() for tensor in group.values()] for group in (parameters, buffers))
        levels: list[Dims] = []
        for step in reversed(steps):
            stacks = step is Step.ENSEMBLE
            size, input_dims = (2, [None] * len(inputs)) if stacks else (sizes.pop(), input_levels.pop())
            if stacks:
                weights = [
                    torch.stack([held, _other_model(held, seed)]) for seed, held in enumerate(weights, len(levels))
                ]
            if stacks or own_buffers:  # each member may write to its own copy
                state = [buffer.expand(size, *buffer.shape) for buffer in state]
            own = [0 if stacks else None] * len(weights) + [0 if stacks or own_buffers else None] * len(state)
            levels.insert(0, [*own, *input_dims])
        return [*weights, *state, *inputs], levels

    def invocation(self, setup: Setup, plan: Plan | None = None) -> Invocation:
        """Without a plan, the plain call."""
        module, batching = self.module, plan.batching if plan else ()

        def reset() -> None:
            self.state.restore()
            for prepare in setup.prepare:
                prepare(module)

        reset()
        chosen = self.differentiated() if plan and plan.differentiates else set()
        ensemble = Step.ENSEMBLE in batching
        parameters = {name: held for name, held in module.named_parameters() if ensemble or id(held) in chosen}
        buffers = {
            name: buffer
            for name, buffer in module.named_buffers()
            if ensemble or name.rpartition(".")[2] in setup.passed_buffers
        }
        originals = [*parameters.values(), *buffers.values(), *self.inputs]
        names, count = [*parameters, *buffers], len(parameters) + len(buffers)
        tensors, levels = self._batched(batching, parameters, buffers, own_buffers=bool(setup.passed_buffers))
        vmaps = [dims[count:] for step, dims in zip(batching, levels, strict=True) if step is Step.VMAP]
        given_dims = vmaps[-1] if vmaps else self.levels[0] if self.takes_one_sample else None
        wrt = tuple(index for index, tensor in enumerate(originals) if id(tensor) in chosen)
        # Copies made inside a transform may be written to, as its own arguments may.
        copied = [index for index in range(len(parameters), len(originals)) if index not in wrt]
        fill, target, as_given = _filler(self.arguments, self.inputs), self.target, self._as_given

        def function(tensors: list[Tensor]) -> Any:
            tensors = [tensor.clone() if index in copied else tensor for index, tensor in enumerate(tensors)]
            args, kwargs = fill(as_given(tensors[count:], given_dims) if given_dims else tensors[count:])
            if names:
                swapped = {name: tensors[index] for index, name in enumerate(names)}
                output = enter(torch.func.functional_call, (module, swapped, args, kwargs), {})
            else:
                output = enter(target, args, kwargs)
            return _drained(output[0] if self.has_aux else output)

        written = frozenset(index for index in wrt if index >= count)
        return Invocation(function, tensors, wrt, levels, written, reset)
