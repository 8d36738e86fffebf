"""Smaller calls of the same form, so that the layers of a full-size model can be replayed.

Sizes and integers change together, since `view(8, 128, -1)` has to follow its tensor. Nothing here knows which versions
are valid: the probe runs them in turn.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from opmatrix.model.forms import Container, Form, TensorForm, Value

_SMALL_ENOUGH = 64
_KEPT = 4
"""Integers up to this one stay as they are. They may name dimensions."""
_DIVISORS = [2**power for power in range(1, 11)]
_RESHAPES = ("view", "reshape")


def small_versions(form: Form, most_elements: int) -> list[Form]:
    """The versions within the limit, smallest first. A form that is small as it stands comes before all."""
    versions = [form, _mapped(form, _by_rank(form)), *(_mapped(form, _dividing(divisor)) for divisor in _DIVISORS)]
    versions += _reshapes(form)
    distinct = {version.key: version for version in versions if _size(version) <= most_elements}
    return sorted(distinct.values(), key=lambda version: max(_size(version), _SMALL_ENOUGH))


def _size(form: Form) -> int:
    """Integers count too, since they set the size of what `zeros` or `repeat` gives."""
    integers = (abs(leaf) for leaf in form.leaves() if type(leaf) is int and abs(leaf) > _KEPT)
    return max(form.elements, math.prod(integers))


def _by_rank(form: Form) -> Callable[[int], int]:
    """Gives 5, 6, 7 for the sizes 32, 512, 768. Equal sizes stay equal, and an index stays below its size."""
    sizes = sorted({size for tensor in form.tensors() for size in tensor.shape if size > _KEPT})
    return lambda number: min(number, _KEPT + bisect_right(sizes, number))


def _dividing(divisor: int) -> Callable[[int], int]:
    """Keeps ratios, as between a hidden size and its heads or gates."""
    return lambda number: number // divisor if number >= max(2 * divisor, _KEPT + 1) else number


def _reshapes(form: Form) -> Iterator[Form]:
    """Sizes whose product has to match are chosen anew."""
    if form.api.rpartition(".")[2] in _RESHAPES and len(tensors := form.tensors()) == 1 and tensors[0].shape:
        small = _mapped(form, lambda number: min(number, 2))
        twos = sum(leaf in (2, -1) for leaf in small.leaves() if type(leaf) is int)
        rank = len(tensors[0].shape)
        shape = [2 ** (twos // rank + (dim < twos % rank)) for dim in range(rank)]
        yield replace(small, args=(replace(tensors[0], shape=tuple(shape)), *small.args[1:]))


def _mapped(form: Form, smaller: Callable[[int], int]) -> Form:
    sizes = {size for tensor in form.tensors() for size in tensor.shape}

    def signed(number: int) -> int:
        return smaller(number) if number >= 0 else -smaller(-number)

    def mapped(value: Value) -> Value:
        if isinstance(value, Container):
            return replace(value, items=tuple(map(mapped, value.items)))
        if isinstance(value, TensorForm):
            value = replace(value, shape=tuple(map(smaller, value.shape)))
            if "int" in value.dtype:
                # Not every kernel checks its indices, so they stay below each size that they were below.
                high = min([signed(int(value.high)), *(smaller(size) - 1 for size in sizes if size > value.high >= 0)])
                value = replace(value, low=min(signed(int(value.low)), high), high=high)
            return value
        return signed(value) if type(value) is int else value

    return Form(form.api, tuple(map(mapped, form.args)), {name: mapped(value) for name, value in form.kwargs.items()})
