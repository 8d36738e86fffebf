"""How a rule is written: a case that shows the failure, and functions that stand in for operators.

An operator's function gets every argument of the ATen schema, defaults included. It returns `NotImplemented` for
arguments that it cannot serve, which then go to the operator.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.model.polyfills import RULES
from opmatrix.polyfills.calls import batched, batched_innermost, map_tensors, tensors_in
from opmatrix.polyfills.cases import Case
from opmatrix.polyfills.plain import Layout, plain_layouts, run_like_operator

Function = TypeVar("Function", bound=Callable[..., Any])
Condition = Callable[..., object]
"""Takes the operator's arguments, and says whether the call needs the rule."""
Runner = Callable[[dispatch.Overload, tuple[Any, ...], dict[str, Any]], Any]


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


class Replacement(NamedTuple):
    rule: "Rule"
    operator: str
    when: Condition
    run: Runner


class Rule:
    def __init__(self, name: str, case: Case) -> None:
        self.name = name
        self.description = RULES[name]
        self.case = case
        self.replacements: list[Replacement] = []
        self.python_patches: dict[str, Callable[..., Any]] = {}

    def _decorator(
        self, operators: tuple[str, ...], when: Condition, run: Callable[..., Any]
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.replacements += [Replacement(self, operator, when, partial(run, function)) for operator in operators]
            return function

        return register

    def replaces(
        self, *operators: str, when: Condition = _always, quiet: Mapping[str, Any] = {}
    ) -> Callable[[Function], Function]:
        """The function computes the operator from others. `plain.py` supplies its errors, dtypes and strides."""
        return self._decorator(operators, when, partial(run_like_operator, quiet=quiet))

    def redirects(self, *operators: str, when: Condition = _always) -> Callable[[Function], Function]:
        """The function gets the arguments untouched, and answers for errors itself: for views and near relatives."""
        return self._decorator(operators, when, lambda function, overload, args, kwargs: function(*args, **kwargs))

    def batches(self, *operators: str) -> Callable[[Function], Function]:
        """A batching rule: the function gets the operator, then its arguments with the batch first in every tensor."""
        return self._decorator(operators, batched_innermost, _run_batched)

    def decomposes(self, *operators: str, when: Condition = batched) -> None:
        """For composite operators that work once vmap sees the calls inside them."""
        self._decorator(operators, when, lambda run, overload, args, kwargs: run(overload.operator, *args, **kwargs))(
            dispatch.run_composite
        )

    def patches(self, *names: str) -> Callable[[Function], Function]:
        """Under a transform, the function stands in for one of torch's Python functions, which it gets first."""

        def register(function: Function) -> Function:
            self.python_patches |= dict.fromkeys(names, function)
            return function

        return register


def _run_batched(
    function: Callable[..., Any], overload: dispatch.Overload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    vmap = dispatch.innermost_vmap()
    level, size = vmap.level(), vmap.batch_size()
    if size == 0:
        return NotImplemented
    layouts = iter(plain_layouts(overload.operator, args, kwargs))

    def batch_first(tensor: Tensor) -> Tensor:
        inner, dim = dispatch.remove_batch(tensor, level)
        if dim is None:
            return inner.expand(size, *inner.shape)
        return inner.movedim(dim, 0) if dim else inner

    def as_sample(tensor: Tensor, layout: Layout) -> Tensor:
        # Another number of elements means that the shape depends on the data.
        if tensor.shape[1:] != layout.shape and tensor.numel() == size * layout.shape.numel():
            tensor = tensor.reshape(size, *layout.shape)
        return dispatch.add_batch(tensor if tensor.dtype == layout.dtype else tensor.to(layout.dtype), level)

    with vmap.lower():
        keywords = {name: map_tensors(batch_first, arg) for name, arg in kwargs.items()}
        result = function(overload.operator, *map_tensors(batch_first, args), **keywords)
    return map_tensors(lambda tensor: as_sample(tensor, next(layouts)), result)


def fold(operator: Any, *args: Any) -> Any:
    """The batching rule of an operator whose tensors all have a batch of their own in front."""
    sizes = next(tensors_in(args)).shape[:2]
    return map_tensors(lambda y: y.unflatten(0, sizes), operator(*map_tensors(lambda x: x.flatten(0, 1), args)))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """For a batching rule: dimensions of size 1 after the batch, so that samples broadcast as they would alone."""
    return x if x.dim() == rank else x.reshape(len(x), *[1] * (rank - x.dim()), *x.shape[1:])
