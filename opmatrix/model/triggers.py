"""The ways in which the probe changes a sample to look for known issues, and how a reader is told of each."""

TRIGGERS = {
    "zero": "an exact zero in the input",
    "all_zero": "an input of zeros",
    "ties": "equal values in the input",
    "whole_numbers": "whole numbers in the input",
    "identity": "an identity matrix",
    "singular": "a singular matrix",
    "wide_range": "values of very different sizes",
    "more_dims": "an argument with one more dimension",
    "fewer_dims": "an argument with one dimension less",
    "zero_dim": "a 0-d tensor",
    "equal_sizes": "sizes that coincide",
    "broadcast": "an argument that broadcasts",
    "mixed_precision": "arguments of different precision",
    "real_and_complex": "a real argument beside a complex one",
    "complex": "complex inputs",
    "autocast": "autocast",
    "transposed": "a transposed input",
    "channels_last": "a channels-last input",
    "conjugated": "a lazily conjugated input",
    "sparse": "a sparse input",
}


def describe_trigger(code: str) -> str:
    """A later release may have written a code that this one lacks."""
    return TRIGGERS.get(code, code.replace("_", " "))
