"""What PyTorch's nine tests demand beyond a right result for an ordinary call. `audit` needs to know."""

from typing import NamedTuple

_VMAP = ("vmap", "fast_vmap")
_VMAPJVP = ("vmapjvp", "fast_vmapjvp")
_BATCHING = (*_VMAP, "vmapvjp", "fast_vmapvjp", *_VMAPJVP)


class Demand(NamedTuple):
    columns: tuple[str, ...]
    """The columns whose tests make it."""
    unmet: str


DEMANDS = {
    "no_randomness": Demand((*_BATCHING, "vjp", "jvp"), "it is random, which the test does not allow for"),
    "no_writes": Demand((*_BATCHING, "jvp"), "it writes to an input, which the test does not allow for"),
    "any_strides": Demand(
        (*_BATCHING, "vjp", "jvp"), "it fails or changes on non-contiguous inputs, which the test tries"
    ),
    "error_inputs": Demand(_VMAP, "the test wants every error input to raise under vmap, and one does not"),
    "reference_inputs": Demand(_VMAP, "the test runs the reference inputs, and one raises under vmap"),
    "batched_reference_inputs": Demand(("fast_vmap",), "the test runs the reference inputs, and one falls back"),
    "inplace": Demand(_VMAP, "the test runs the in-place variant, which raises or fails to raise"),
    "all_tangents": Demand(_VMAPJVP, "the test gives every floating input a tangent, and that raises"),
}
"""`Measurement.suite` holds a key, a space and the variant for each OpInfo that does not meet one."""
INPLACE_COLUMNS = (*_VMAP, "vjp", "jvp")
ALIAS_COLUMNS = (*_VMAP, "vjp", "fast_vmapvjp")
"""The columns whose tests also run an OpInfo's in-place variant, and its aliases."""
