"""The form of a call, as plain data: its dtypes, ranks, layouts and options, and one call that has them.

Calls with the same `signature` have the same form. A form's `key` is the JSON of its example call, and goes to the
probe in place of a row's name. Keys come from users' files, so `parse_form` checks every word that a script may repeat.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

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
    """Or `channels_last`, `noncontiguous`, or the name of a sparse layout."""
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
        """Such as `torch.sum(float32[2d] grad, int, keepdim=True)`."""
        keywords = (
            f"{name}={value if type(value) is int and value in NOTABLE_INTEGERS else _signature(value)}"
            for name, value in sorted(self.kwargs.items())
        )
        return f"{self.api}({', '.join([*map(_signature, self.args), *keywords])})"

    def describe(self) -> str:
        """Such as `torch.sum(float32[2, 8], -1, keepdim=True)`."""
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
    """None for text that is not a form."""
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
    """By architecture."""


@cache
def shipped_forms() -> list[ShippedForm]:
    """The forms that the shipped models use. `python -m tools.architectures` writes them."""
    return msgspec.json.decode(MODELS_FORMS.read_bytes(), type=list[ShippedForm])
