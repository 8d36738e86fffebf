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
_LARGEST_KEPT = 4
"""Integers up to this one stay as they are. They may be dimension numbers."""
_DIVISORS = [2**power for power in range(1, 11)]
_RESHAPES = ("view", "reshape")


def small_versions(form: Form, most_elements: int) -> list[Form]:
    """The versions of a form within the limit, smallest first. A form that is already small comes first."""
    versions = [form, _mapped(form, _by_rank(form)), *(_mapped(form, _dividing(divisor)) for divisor in _DIVISORS)]
    versions += _reshapes(form)
    distinct = {version.key: version for version in versions if _size(version) <= most_elements}
    return sorted(distinct.values(), key=lambda version: max(_size(version), _SMALL_ENOUGH))


def _size(form: Form) -> int:
    """The number of elements, or the product of the integers if that is larger, as it is for `zeros` or `repeat`."""
    integers = (abs(leaf) for leaf in form.leaves() if type(leaf) is int and abs(leaf) > _LARGEST_KEPT)
    return max(form.elements, math.prod(integers))


def _by_rank(form: Form) -> Callable[[int], int]:
    """A mapping that keeps only the order of the sizes: 32, 512 and 768 become 5, 6 and 7."""
    sizes = sorted({size for tensor in form.tensors() for size in tensor.shape if size > _LARGEST_KEPT})
    return lambda number: min(number, _LARGEST_KEPT + bisect_right(sizes, number))


def _dividing(divisor: int) -> Callable[[int], int]:
    """A mapping that keeps ratios, such as that between a hidden size and its heads or gates."""
    return lambda number: number // divisor if number >= max(2 * divisor, _LARGEST_KEPT + 1) else number


def _reshapes(form: Form) -> Iterator[Form]:
    """For `view` and `reshape`, a version with new sizes, since their product has to match the tensor's."""
    if form.api.rpartition(".")[2] in _RESHAPES and len(tensors := form.tensors()) == 1 and tensors[0].shape:
        small = _mapped(form, lambda number: min(number, 2))
        twos = sum(leaf in (2, -1) for leaf in small.leaves() if type(leaf) is int)
        rank = len(tensors[0].shape)
        shape = [2 ** (twos // rank + (dim < twos % rank)) for dim in range(rank)]
        yield replace(small, args=(replace(tensors[0], shape=tuple(shape)), *small.args[1:]))


def _mapped(form: Form, smaller: Callable[[int], int]) -> Form:
    """The form with `smaller` applied to every size and integer."""
    sizes = {size for tensor in form.tensors() for size in tensor.shape}

    def signed(number: int) -> int:
        return smaller(number) if number >= 0 else -smaller(-number)

    def mapped(value: Value) -> Value:
        if isinstance(value, Container):
            return replace(value, items=tuple(map(mapped, value.items)))
        if isinstance(value, TensorForm):
            value = replace(value, shape=tuple(map(smaller, value.shape)))
            if "int" in value.dtype:
                # Not every kernel checks its indices. An index that was below some size must stay below it.
                high = min([signed(int(value.high)), *(smaller(size) - 1 for size in sizes if size > value.high >= 0)])
                value = replace(value, low=min(signed(int(value.low)), high), high=high)
            return value
        return signed(value) if type(value) is int else value

    return Form(form.api, tuple(map(mapped, form.args)), {name: mapped(value) for name, value in form.kwargs.items()})
