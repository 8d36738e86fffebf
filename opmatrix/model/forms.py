"""The form of a call, as plain data: its dtypes, ranks, layouts and options, and one call that has them.

Calls with the same `signature` have the same form. A form's `key` is the JSON of its example call, and goes to the
probe in place of a row's name. Keys come from users' files, so `parse_form` checks every word that a script may repeat.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from opmatrix.system.package import DATA

MODELS_FORMS = DATA / "models-forms.json"
SHORT_LIST = 8
"""The length and order of a longer list are no part of a form."""
LONGEST_LIST = 256
LONGEST_TEXT = 100
NOTABLE_INTEGERS = (0, 1, 2)
"""When passed by keyword, as in `p=2`, these integers are part of a form. Any other counts only as `int`."""
_PREFIX = "form:"

_Word = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
_Size = Annotated[int, Meta(ge=0)]


class TensorForm(Struct, frozen=True, array_like=True, tag="tensor"):
    dtype: _Word
    shape: tuple[_Size, ...]
    layout: _Word = "contiguous"
    """`contiguous`, `channels_last`, `noncontiguous`, or the name of a sparse layout."""
    requires_grad: bool = False
    low: int | float = 0
    high: int | float = 0
    """The range of its values, rounded so that it does not give them away."""
    ascending: bool = False
    """Whether it is sorted along its last dimension, as offsets and boundaries have to be."""
    dim_order: tuple[_Size, ...] = ()
    """Its dimensions by falling stride, where that is not their own order."""


class Container(Struct, frozen=True, array_like=True, tag="items"):
    kind: Literal["list", "tuple", "slice"]
    items: "tuple[Value, ...]"


class Constant(Struct, frozen=True, array_like=True, tag="constant"):
    name: _Word
    """A dtype, layout or memory format of torch, or `Ellipsis`, `device`, `inf`, `minus_inf` or `nan`."""


Value = None | bool | int | float | str | TensorForm | Container | Constant


class Form(Struct, frozen=True, array_like=True):
    api: Annotated[str, Meta(pattern=r"^torch(\.[A-Za-z_][A-Za-z0-9_]*)+\Z")]
    args: tuple[Value, ...]
    kwargs: dict[_Word, Value]

    @property
    def key(self) -> str:
        return _PREFIX + msgspec.json.encode(self).decode()

    @property
    def signature(self) -> str:
        """What all calls of this form share, such as `torch.sum(float32[2d] grad, int, keepdim=True)`."""
        keywords = (
            f"{name}={value if type(value) is int and value in NOTABLE_INTEGERS else _signature(value)}"
            for name, value in sorted(self.kwargs.items())
        )
        return f"{self.api}({', '.join([*map(_signature, self.args), *keywords])})"

    def describe(self) -> str:
        """The example call in one line, such as `torch.sum(float32[2, 8], -1, keepdim=True)`."""
        keywords = (f"{name}={_describe(value)}" for name, value in self.kwargs.items())
        return f"{self.api}({', '.join([*map(_describe, self.args), *keywords])})"

    def leaves(self) -> list[Value]:
        return list(_leaves((*self.args, *self.kwargs.values())))

    def tensors(self) -> list[TensorForm]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, TensorForm)]

    @property
    def elements(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors())


def is_form(name: str) -> bool:
    return name.startswith(_PREFIX)


def parse_form(key: str) -> Form | None:
    """The form that a key stands for, or None if the text is no such key."""
    try:
        return msgspec.json.decode(key.removeprefix(_PREFIX), type=Form)
    except (msgspec.MsgspecError, RecursionError):
        return None


def _leaves(values: Iterable[Value]) -> Iterator[Value]:
    for value in values:
        if isinstance(value, Container):
            yield from _leaves(value.items)
        else:
            yield value


def _signature(value: Value) -> str:
    if isinstance(value, TensorForm):
        return f"{value.dtype}[{len(value.shape)}d]{_qualities(value)}"
    if isinstance(value, Container):
        items = list(map(_signature, value.items))
        return _bracket(value, items if len(items) <= SHORT_LIST else [*sorted(set(items)), "..."])
    if type(value) is int:
        return "int"
    if type(value) is float:
        return "float" if value else "0.0"  # Zero is a form of its own, since a dropout rate of 0 picks other kernels.
    return _describe(value)


def _describe(value: Value) -> str:
    if isinstance(value, TensorForm):
        return f"{value.dtype}{list(value.shape)}{_qualities(value)}"
    if isinstance(value, Container):
        more = ["..."] if len(value.items) > SHORT_LIST else []
        return _bracket(value, [*map(_describe, value.items[:SHORT_LIST]), *more])
    return value.name.replace("minus_", "-") if isinstance(value, Constant) else repr(value)


def _qualities(tensor: TensorForm) -> str:
    return ("" if tensor.layout == "contiguous" else f" {tensor.layout}") + (" grad" if tensor.requires_grad else "")


def _bracket(value: Container, items: list[str]) -> str:
    if value.kind == "slice":
        return ":".join("" if item == "None" else item for item in items).removesuffix(":")
    listed = ", ".join(items)
    return f"[{listed}]" if value.kind == "list" else f"({listed},)" if len(items) == 1 else f"({listed})"


class ShippedForm(Struct, frozen=True, gc=False):
    row: str
    api: str
    key: str
    calls: dict[str, int]
    """How often each architecture makes the call."""


@cache
def shipped_forms() -> list[ShippedForm]:
    """The forms that the shipped models use. `python -m tools.architectures` writes them."""
    return msgspec.json.decode(MODELS_FORMS.read_bytes(), type=list[ShippedForm])


_SMALL_ENOUGH = 64
_LARGEST_KEPT = 4
"""Integers up to this one stay as they are. They may be dimension numbers."""
_DIVISORS = [2**power for power in range(1, 11)]
_RESHAPES = ("view", "reshape")


def small_versions(form: Form, most_elements: int) -> list[Form]:
    """The versions of a form within the limit, smallest first. A form that is already small comes first.

    They let the layers of a full-size model be replayed. Sizes and integers change together, since `view(8, 128, -1)`
    has to follow its tensor. Nothing here knows which versions are valid: the probe runs them in turn.
    """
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
