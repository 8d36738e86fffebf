"""The user's model and arguments, turned into the problems that transforms are run on."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opmatrix.checker.places import Places, enter
from opmatrix.checker.problem import Problem, default_loss
from opmatrix.checker.state import State, reachable
from opmatrix.engine.nested import distinct_tensors, named_tensors, substituted
from opmatrix.system.errors import OpmatrixError, did_you_mean


@dataclass(frozen=True)
class Setup:
    """How the model is run. Each fix changes some of this."""

    randomness: str = "error"
    prepare: tuple[Callable[[nn.Module], object], ...] = ()
    """Applied to the model before each run; `State.restore` undoes them."""
    contexts: tuple[Callable[[], contextlib.AbstractContextManager[Any]], ...] = ()
    passed_buffers: frozenset[str] = frozenset()
    """The last parts of the names of buffers that are arguments, not captured state."""

    def entered(self) -> contextlib.ExitStack:
        """All of `contexts`, for a `with`."""
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return stack.pop_all()


class Holder(nn.Module):
    """A function as a module, whose children are the modules that it uses."""

    def __init__(self, function: Callable[..., Any], modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.call = functools.partial(enter, function)
        self.held = nn.ModuleList(modules.values())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)


class Subject:
    def __init__(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], state: State) -> None:
        self.state = state
        self.places = Places()
        self.notes: list[str] = []
        self.is_module = isinstance(target, nn.Module)
        state.watch(target)
        state.watch([args, kwargs], containers=True)
        given = (tuple(args), dict(kwargs))
        originals = distinct_tensors(given)
        self.inputs = [each.detach().clone() for each in originals]
        self.arguments = substituted(given, originals, self.inputs)
        state.watch(self.inputs)
        if self.is_module and any(map(nn.parameter.is_lazy, target.parameters())):
            target = self._materialised(target)
        self.target = target
        for name, value in reachable(target):
            if isinstance(value, nn.Module):
                self.places.adopt(value, "" if value is target else name or type(value).__name__)
        self.name: str = getattr(target, "__name__", None) or type(target).__name__
        self.loss: Callable[[Any], Tensor] = default_loss
        self.wrt = "inputs"
        self.dims: list[int | None] = [None] * len(self.inputs)
        self.batch_of_one = self.is_module
        self.takes_one_sample = False

    def _materialised(self, lazy: nn.Module) -> nn.Module:
        twin = copy.deepcopy(lazy)
        with contextlib.suppress(Exception):  # the plain run will report it
            twin(*self.arguments[0], **self.arguments[1])
        self.state.watch(twin)
        self.notes.append("The model has lazy parameters, so an initialised copy was checked.")
        return twin

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.target if self.is_module else Holder(self.target, self.places.roots)
        return module

    def fresh_arguments(self) -> tuple[Any, Any]:
        """Copies of the arguments that the unbatched transforms get."""
        inputs = []
        for tensor, dim in zip(self.inputs, self.dims, strict=True):
            if self.takes_one_sample and dim is not None:
                tensor = tensor.narrow(dim, 0, 1) if self.batch_of_one else tensor.select(dim, 0)
            inputs.append(tensor.clone())
        args, kwargs = substituted(self.arguments, self.inputs, inputs)
        return args, kwargs

    def parameters(self) -> dict[str, Tensor]:
        """Those that training would change, or all of them when the model is frozen."""
        floating = {name: each for name, each in self.module.named_parameters() if each.is_floating_point()}
        return {name: each for name, each in floating.items() if each.requires_grad} or dict(floating)

    def choose_wrt(self, wrt: str | None) -> None:
        has_inputs = any(each.is_floating_point() for each in self.inputs)
        usual = "parameters" if self.is_module else "inputs"
        self.wrt = wrt or usual
        if wrt is None and bool(self.parameters()) != has_inputs:
            self.wrt = "inputs" if has_inputs else "parameters"
            if self.wrt != usual:
                self.notes.append(f"There are no floating-point {usual}, so derivatives are by the {self.wrt}.")

    def choose_dims(self, in_dims: Any) -> list[str]:
        """Give each input its batch dimension, and return the names of those that cannot have the usual one."""
        args, kwargs = self.arguments
        paths: dict[int, str] = {}
        chosen: dict[int, int | None] = {}
        wanted = {} if isinstance(in_dims, int) else dict(_dims_by_path(in_dims))
        unused = set(wanted)
        for path, tensor in named_tensors({**dict(enumerate(args)), **kwargs}):
            prefixes = [".".join(map(str, path[:length])) for length in range(1, len(path) + 1)]
            paths.setdefault(id(tensor), prefixes[-1])
            unused -= set(prefixes)
            chosen.update({id(tensor): wanted[prefix] for prefix in prefixes if prefix in wanted})
        for path_name in sorted(unused):
            if wanted[path_name] is not None or not re.fullmatch(r"\d+", path_name.partition(".")[0]):
                hint = did_you_mean(path_name, paths.values()) or f" The tensors are {', '.join(paths.values())}."
                raise OpmatrixError(f"in_dims names {path_name!r}, which holds no tensor.{hint}")
        usual = in_dims if isinstance(in_dims, int) else 0
        size, shared = None, []
        for index, tensor in sorted(enumerate(self.inputs), key=lambda pair: id(pair[1]) not in chosen):
            dim = chosen.get(id(tensor), usual)
            if dim is None:
                continue
            if -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] and size in (None, tensor.shape[dim]):
                size, self.dims[index] = tensor.shape[dim], dim % tensor.dim()
            elif id(tensor) in chosen:
                needed = f"a batch of {size}" if size else "a batch"
                shape = f"{paths[id(tensor)]!r}, of shape {tuple(tensor.shape)},"
                raise OpmatrixError(f"argument {shape} does not have {needed} along dimension {dim}. Mend in_dims.")
            else:
                shared.append(paths.get(id(tensor), "?"))
        return shared

    def problem(self, setup: Setup, batched: bool) -> Problem:
        module = self.module

        def reset() -> None:
            self.state.restore()
            for prepare in setup.prepare:
                prepare(module)

        reset()
        parameters = {} if self.wrt == "inputs" else self.parameters()
        buffers = {n: each for n, each in module.named_buffers() if n.rpartition(".")[2] in setup.passed_buffers}
        names, own = [*parameters, *buffers], [*parameters.values(), *buffers.values()]
        by_sample = batched or self.takes_one_sample
        input_dims = self.dims if by_sample else [None] * len(self.inputs)
        size = next((each.shape[dim] for each, dim in zip(self.inputs, input_dims, strict=True) if dim is not None), 0)
        passed = [each.expand(size, *each.shape) if size else each.detach() for each in buffers.values()]
        dims = [*[None] * len(parameters), *[0 if size else None] * len(buffers), *input_dims]
        floating = [len(own) + index for index, each in enumerate(self.inputs) if each.is_floating_point()]
        wrt = [*range(len(parameters)), *([] if self.wrt == "parameters" else floating)]
        # Copies made inside a transform may be written to, as its own arguments may.
        copied = sorted(set(range(len(dims))) - set(wrt))

        def function(tensors: list[Tensor]) -> Any:
            tensors = list(tensors)
            for index in copied:
                tensors[index] = tensors[index].clone()
            inputs = [
                each.unsqueeze(dim) if dim is not None and self.batch_of_one else each
                for each, dim in zip(tensors[len(own) :], input_dims, strict=True)
            ]
            args, kwargs = substituted(self.arguments, self.inputs, inputs)
            swapped = {name: new for name, old, new in zip(names, own, tensors, strict=False) if new is not old}
            with setup.entered():
                if swapped:
                    return enter(torch.func.functional_call, (module, swapped, args, kwargs), {})
                return enter(self.target, args, kwargs)

        tensors = [*parameters.values(), *passed, *self.inputs]
        problem = Problem(function, tensors, wrt, dims, self.loss, reset, setup.randomness)
        return problem if batched else problem.sample(0)


def _dims_by_path(in_dims: Any, prefix: str = "") -> list[tuple[str, int | None]]:
    if isinstance(in_dims, Mapping | tuple | list):
        items = in_dims.items() if isinstance(in_dims, Mapping) else enumerate(in_dims)
        return [pair for key, value in items for pair in _dims_by_path(value, f"{prefix}{key}.")]
    if not prefix or isinstance(in_dims, bool) or not isinstance(in_dims, int | None):
        raise OpmatrixError(f"in_dims holds {in_dims!r}. Give a dimension, or a tuple or dict of dimensions and None.")
    return [(prefix[:-1], in_dims)]
