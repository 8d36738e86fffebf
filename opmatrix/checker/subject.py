"""The user's model and arguments: which tensors are batched or differentiated, and how each transform calls it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor, nn

from opmatrix.checker.places import Places, enter
from opmatrix.checker.state import SavedState, reachable, set_switches
from opmatrix.engine.call import Call
from opmatrix.engine.directions import directions
from opmatrix.engine.problem import Problem, Tensors
from opmatrix.engine.steps import sample_of
from opmatrix.internals.tensors import distinct_tensors, is_inexact, named_tensors, substituted, tensors_in
from opmatrix.model.checks import KINDS
from opmatrix.model.transforms import RANDOMNESS, Level, Step, Transform
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.text import first_few

_MOST_YIELDED = 1000
PLAIN = Transform("a plain run", ())
Dims = tuple[int | None, ...]


class Setup(NamedTuple):
    """How the model is run. Each fix changes some of this."""

    randomness: str = "error"
    rules: tuple[str, ...] = ()
    """The arguments of `polyfill`; none leaves it off."""
    switches_off: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchedCall(Call):
    """A function of one sample, held with the whole batches and the transform that is to be applied to it."""

    transform: Transform
    wrt: tuple[int, ...] = ()
    written: frozenset[int] = frozenset()
    reset: Callable[[], None] = lambda: None
    tied: bool = False

    def sample(self, index: int = 0) -> list[Tensor]:
        return sample_of(self.tensors, self.transform.levels, index)

    @property
    def batch_sizes(self) -> list[int]:
        return batch_sizes(self.tensors, [level.in_dims for level in self.transform.batching])

    @property
    def batched(self) -> set[int]:
        levels = self.transform.batching
        return {index for level in levels for index, dim in enumerate(level.in_dims) if dim is not None}

    def plain(self, finish: Callable[[Any], Any] = tensors_in, **fields: Any) -> Problem:
        """The engine's problem for the first sample, without the transform."""
        _ = self.arguments_with  # torch.compile cannot trace the first use
        fields = {"wrt": self.wrt, "written": self.written, "reset": self.reset, **fields}
        return Problem.of(self, self.sample(), finish, **fields)

    def run(self, tensors: Sequence[Tensor] | None = None) -> Any:
        """The function's own output, by default for the first sample."""
        return self.plain().evaluate(lambda *given: self(given), self.sample() if tensors is None else tensors)


def first_sample(tensors: Sequence[Tensor], in_dims: Sequence[Dims]) -> list[Tensor]:
    return sample_of(tensors, [Level(Step.VMAP, dims) for dims in in_dims])


def batch_sizes(tensors: Sequence[Tensor], in_dims: Sequence[Dims]) -> list[int]:
    sizes = []
    for depth, dims in enumerate(in_dims):
        pairs = zip(first_sample(tensors, in_dims[:depth]), dims, strict=True)
        sizes += [tensor.shape[dim] for tensor, dim in pairs if dim is not None][:1]
    return sizes


class Holder(nn.Module):
    """A function as a module, whose children are the modules that it uses."""

    def __init__(self, function: Callable[..., Any], modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.call = functools.partial(enter, function)
        self.held = nn.ModuleList(modules.values())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)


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


def places_in(*starts: Any) -> Places:
    """Names for the modules that these can reach. If the first is a module, it gets the empty name."""
    places = Places()
    for start in starts:
        for name, value in reachable(start):
            if isinstance(value, nn.Module):
                places.adopt(value, "" if value is starts[0] else name or type(value).__name__)
    return places


class CheckedModel:
    """What is being checked: a module or a function, with copies of its arguments."""

    def __init__(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], state: SavedState) -> None:
        self.state = state
        self.notes: list[str] = []
        self.is_module = isinstance(target, nn.Module)
        given = (tuple(args), dict(kwargs))
        originals = distinct_tensors(given)
        self.inputs = [tensor.detach().clone() for tensor in originals]
        self.arguments = substituted(given, originals, self.inputs)
        for part in (target, self.arguments, self.inputs):
            state.watch(part)
        state.watch_callable(target)
        if self.is_module and any(map(nn.parameter.is_lazy, target.parameters())):
            target = self._initialised(target)
        self.target = target
        self.places = places_in(target)
        self.home = self.places.definition(target)
        """What is blamed when no single line can be."""
        self.name: str = getattr(target, "__name__", None) or type(target).__name__
        self.by_name = _arguments_by_name(target, *self.arguments)
        self.loss: Callable[[Any], Tensor] | None = None
        self.wrt: Sequence[str] = ()
        self.wrt_inputs: Sequence[int] = ()
        """Positions in `inputs` that are differentiated, besides what `wrt` names."""
        self.in_dims: list[Dims] = [(None,) * len(self.inputs)]
        """The inputs' batch dimensions, for as many nested vmaps as they have them."""
        self.batch_of_one = self.is_module
        self.takes_one_sample = False
        self.is_random = False
        self.is_recording = self.has_aux = False
        self.autocast: tuple[tuple[str, torch.dtype], ...] = ()

    def _initialised(self, lazy: nn.Module) -> nn.Module:
        initialised = copy.deepcopy(lazy)
        with contextlib.suppress(Exception):  # the plain run will report it
            enter(initialised, *self.state.copy_of(self.arguments))
        self.state.watch(initialised)
        self.notes.append("The model has lazy parameters, so an initialised copy was checked.")
        return initialised

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.target if self.is_module else Holder(self.target, self.places.roots)
        return module

    @property
    def has_batch(self) -> bool:
        return any(dim is not None for dim in self.in_dims[0])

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
        chosen = [
            kinds[word.lower()] if word.lower() in kinds else _matching(word, _tensor_paths(self.by_name) + named)
            for word in self.wrt
        ]
        chosen.append([self.inputs[index] for index in self.wrt_inputs])
        return {id(tensor) for tensors in chosen for tensor in tensors}

    def loss_of(self, output: Any) -> Tensors:
        """The loss, or else the outputs, which the engine reduces."""
        if self.loss is not None:
            return (enter(self.loss, (output,), {}),)
        own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
        if isinstance(own, Tensor) and own.is_floating_point():
            return (own.sum() if own.dim() else own,)
        return tuple(tensors_in(output))

    def fresh_arguments(self) -> tuple[Any, Any]:
        """Copies of the arguments that the transforms without a vmap get."""
        inputs = self._inputs_for(0)[0]
        if self.takes_one_sample:
            inputs = self._as_given(inputs, self.in_dims[0])
        return self._fresh_call().arguments_with([tensor.clone() for tensor in inputs])

    def _fresh_call(self) -> Call:
        return Call(self.target, *self.state.copy_of(self.arguments))

    def _as_given(self, sample: list[Tensor], dims: Dims) -> list[Tensor]:
        if not self.batch_of_one:
            return sample
        return [sample[index] if dim is None else sample[index].unsqueeze(dim) for index, dim in enumerate(dims)]

    def _inputs_for(self, vmaps: int) -> tuple[list[Tensor], list[Dims]]:
        """The inputs and their dimensions under so many vmaps. Those that have no dimension left get two batches."""
        inputs, in_dims = self.inputs, self.in_dims[:vmaps]
        if not vmaps and self.takes_one_sample:
            inputs = first_sample(inputs, self.in_dims[:1])
        while len(in_dims) < vmaps:
            pairs = list(zip(inputs, in_dims[0], strict=True))
            inputs = [tensor if dim is None else torch.stack([tensor, tensor.roll(1, dim)]) for tensor, dim in pairs]
            in_dims = [tuple(None if dim is None else 0 for _, dim in pairs), *in_dims]
        return inputs, in_dims

    def _batched(
        self, steps: Sequence[Step], parameters: Iterable[Tensor], buffers: Iterable[Tensor]
    ) -> tuple[list[Tensor], list[Dims]]:
        """The parameters, buffers and inputs under these batching steps, and their dimensions for each."""
        inputs, input_dims = self._inputs_for(steps.count(Step.VMAP))
        weights, state = ([tensor.detach() for tensor in group] for group in (parameters, buffers))
        in_dims: list[Dims] = []
        for step in reversed(steps):
            count = len(weights) + len(state)
            if step is Step.VMAP:
                in_dims.insert(0, (None,) * count + input_dims.pop())
                continue
            weights = [torch.stack([held, _other_model(held, seed)]) for seed, held in enumerate(weights, len(in_dims))]
            state = [buffer.expand(2, *buffer.shape) for buffer in state]
            in_dims.insert(0, (0,) * count + (None,) * len(inputs))
        return [*weights, *state, *inputs], in_dims

    def call(self, setup: Setup, transform: Transform = PLAIN) -> BatchedCall:
        """The model as a function of the parameters, buffers and inputs that the transform needs as arguments."""
        fill = [self._fresh_call().arguments_with]
        only_tensors = all(isinstance(value, Tensor) for value in (*self.arguments[0], *self.arguments[1].values()))

        def reset() -> None:
            self.state.reset()
            set_switches(dict.fromkeys(setup.switches_off, False))
            if not only_tensors:
                fill[0] = self._fresh_call().arguments_with

        reset()
        module, steps = self.module, [level.step for level in transform.batching]
        chosen = self.differentiated() if transform.differentiates else set()
        ensemble = Step.ENSEMBLE in steps
        parameters = {name: held for name, held in module.named_parameters() if ensemble or id(held) in chosen}
        buffers = dict(module.named_buffers()) if ensemble else {}
        originals = [*parameters.values(), *buffers.values(), *self.inputs]
        names, count = [*parameters, *buffers], len(parameters) + len(buffers)
        tensors, in_dims = self._batched(steps, parameters.values(), buffers.values())
        vmaps = [dims[count:] for step, dims in zip(steps, in_dims, strict=True) if step is Step.VMAP]
        given_dims = vmaps[-1] if vmaps else self.in_dims[0] if self.takes_one_sample else None
        wrt = tuple(index for index, tensor in enumerate(originals) if id(tensor) in chosen)
        # Copies made inside a transform may be written to, as its own arguments may.
        copied = [index for index in range(len(parameters), len(originals)) if index not in wrt]
        target, as_given = self.target, self._as_given

        def function(*given: Tensor) -> Any:
            tensors = [tensor.clone() if index in copied else tensor for index, tensor in enumerate(given)]
            args, kwargs = fill[0](as_given(tensors[count:], given_dims) if given_dims else tensors[count:])
            if names:
                swapped = {name: tensors[index] for index, name in enumerate(names)}
                output = enter(torch.func.functional_call, (module, swapped, args, kwargs), {})
            else:
                output = enter(target, args, kwargs)
            return _drained(output[0] if self.has_aux else output)

        # A fix may allow more randomness than the transform was given, and never less.
        levels = [
            structs.replace(level, randomness=max(level.randomness, setup.randomness, key=RANDOMNESS.index))
            for level in transform.with_in_dims(in_dims).levels
        ]
        written = frozenset(index for index in wrt if index >= count)
        transform = structs.replace(transform, levels=tuple(levels))
        return BatchedCall(
            function, tuple(tensors), autocast=self.autocast, transform=transform, wrt=wrt, written=written, reset=reset
        )


def _arguments_by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A positional argument goes by its position, and by its name in the signature."""
    declared: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # builtins have no signature
        parameters = inspect.signature(target.forward if isinstance(target, nn.Module) else target).parameters
        declared = [name for name, spec in parameters.items() if spec.kind <= spec.POSITIONAL_OR_KEYWORD]
    return {
        **{str(position): arg for position, arg in enumerate(args)},
        **kwargs,
        **dict(zip(declared, args, strict=False)),
    }


def _tensor_paths(arguments: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    """Such as `0.mask`."""
    return [(".".join(map(str, path)), tensor) for path, tensor in named_tensors(arguments)]


def _needs_no_tensor(path: str, dim: int | None, arguments: Any) -> bool:
    """As in torch, anything may be left unbatched, and an empty container may have any dimension."""
    for key in path.split("."):
        if not isinstance(arguments, Mapping | tuple | list):
            return False
        items = arguments.items() if isinstance(arguments, Mapping) else enumerate(arguments)
        if key not in (children := {str(name): child for name, child in items}):
            return dim is None and path.partition(".")[0].isdecimal()
        arguments = children[key]
    return dim is None or (isinstance(arguments, Mapping | tuple | list) and not tensors_in(arguments))


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _hint(word: str, names: Iterable[str]) -> str:
    choices = list(dict.fromkeys(names))
    return did_you_mean(word, choices) or f" The tensors are {first_few(choices, 12) or 'none'}."


def _matching(pattern: str, named: list[tuple[str, Tensor]]) -> list[Tensor]:
    """The differentiable tensors that a glob names, or that lie inside the submodule or argument that it names."""
    found = [
        tensor
        for name, tensor in named
        if any(prefix == pattern or fnmatchcase(prefix, pattern) for prefix in _prefixes(name))
    ]
    if not found:
        hint = did_you_mean(pattern, KINDS) or _hint(pattern, (name for name, _ in named))
        raise OpmatrixError(
            f"wrt has {pattern!r}, which matches no argument or parameter. "
            f"It takes names, globs, and the words parameters, inputs and all.{hint}"
        )
    if not any(map(is_inexact, found)):
        raise OpmatrixError(
            f"wrt has {pattern!r}, which matches only tensors of {found[0].dtype}: they have no derivative."
        )
    return list(filter(is_inexact, found))


def batch_dims(in_dims: Any, arguments: Mapping[str, Any], inputs: list[Tensor]) -> tuple[Dims, list[str]]:
    """The batch dimension of each input, and the names of those that cannot have the usual one."""
    named = _tensor_paths(arguments)
    paths: dict[int, str] = {}
    chosen: dict[int, int | None] = {}
    wanted = {} if isinstance(in_dims, int) else dict(_dims_by_path(in_dims))
    unused = set(wanted)
    for path, tensor in named:
        paths.setdefault(id(tensor), path)
        unused -= set(_prefixes(path))
        chosen.update({id(tensor): wanted[prefix] for prefix in _prefixes(path) if prefix in wanted})
    for path in sorted(unused):
        if not _needs_no_tensor(path, wanted[path], arguments):
            raise OpmatrixError(f"in_dims names {path!r}, which holds no tensor.{_hint(path, dict(named))}")
    usual = in_dims if isinstance(in_dims, int) else 0
    dims: list[int | None] = [None] * len(inputs)
    size, shared = None, []
    for index, tensor in sorted(enumerate(inputs), key=lambda pair: id(pair[1]) not in chosen):
        dim = chosen.get(id(tensor), usual)
        if dim is None:
            continue
        if -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] and size in (None, tensor.shape[dim]):
            size, dims[index] = tensor.shape[dim], dim % tensor.dim()
        elif id(tensor) in chosen:
            needed = f"a batch of {size}" if size else "a batch"
            shape = f"{paths[id(tensor)]!r}, of shape {tuple(tensor.shape)},"
            raise OpmatrixError(f"argument {shape} does not have {needed} along dimension {dim}. Fix in_dims.")
        else:
            shared.append(paths.get(id(tensor), "?"))
    return tuple(dims), shared


def _dims_by_path(in_dims: Any, prefix: str = "") -> list[tuple[str, int | None]]:
    if isinstance(in_dims, Mapping | tuple | list):
        items = in_dims.items() if isinstance(in_dims, Mapping) else enumerate(in_dims)
        return [pair for key, value in items for pair in _dims_by_path(value, f"{prefix}{key}.")]
    if not prefix or isinstance(in_dims, bool) or not isinstance(in_dims, int | None):
        raise OpmatrixError(f"in_dims holds {in_dims!r}. Give a dimension, or a tuple or dict of dimensions and None.")
    return [(prefix[:-1], in_dims)]
