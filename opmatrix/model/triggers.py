"""The ways in which the probe changes a sample to look for known issues, and how a reader is told of each."""

from typing import NamedTuple

from opmatrix.model.causes import Word


class Family(Word):
    VALUES = "values"
    SHAPES = "shapes"
    DTYPES = "dtypes"
    LAYOUTS = "layouts"
    ARGUMENTS = "arguments"


class Trigger(NamedTuple):
    family: Family
    words: str


TRIGGERS = {
    "zero": Trigger(Family.VALUES, "an exact zero in the input"),
    "all_zero": Trigger(Family.VALUES, "an input of zeros"),
    "ties": Trigger(Family.VALUES, "equal values in the input"),
    "whole_numbers": Trigger(Family.VALUES, "whole numbers in the input"),
    "identity": Trigger(Family.VALUES, "an identity matrix"),
    "singular": Trigger(Family.VALUES, "a singular matrix"),
    "wide_range": Trigger(Family.VALUES, "very large or very small values"),
    "more_dims": Trigger(Family.SHAPES, "an argument with one more dimension"),
    "fewer_dims": Trigger(Family.SHAPES, "an argument with one dimension less"),
    "zero_dim": Trigger(Family.SHAPES, "a 0-d tensor"),
    "equal_sizes": Trigger(Family.SHAPES, "sizes that coincide"),
    "broadcast": Trigger(Family.SHAPES, "an argument that broadcasts"),
    "mixed_precision": Trigger(Family.DTYPES, "arguments of different precision"),
    "zero_dim_promotion": Trigger(Family.DTYPES, "a 0-d tensor of another precision"),
    "real_and_complex": Trigger(Family.DTYPES, "a real argument beside a complex one"),
    "real_and_integer": Trigger(Family.DTYPES, "an integer argument beside a floating one"),
    "complex": Trigger(Family.DTYPES, "complex inputs"),
    "autocast": Trigger(Family.DTYPES, "autocast"),
    "transposed": Trigger(Family.LAYOUTS, "a transposed input"),
    "channels_last": Trigger(Family.LAYOUTS, "a channels-last input"),
    "conjugated": Trigger(Family.LAYOUTS, "a lazily conjugated input"),
    "sparse": Trigger(Family.LAYOUTS, "a sparse input"),
    "constant_input": Trigger(Family.ARGUMENTS, "a derivative by an input that autograd takes for a constant"),
}


def describe_trigger(code: str) -> str:
    """The words for a trigger. One that a later release added is shown by its code."""
    return TRIGGERS[code].words if code in TRIGGERS else code.replace("_", " ")
