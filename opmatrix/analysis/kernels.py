"""PyTorch's kernels: the operators that are named after one, and the source files in which a fault is mended."""

import re

from msgspec import Struct

from opmatrix.model.causes import Cause, Severity
from opmatrix.model.faults import Fault, Occurrence, complexity
from opmatrix.model.names import Names, aten_base_name, parse_kernel, without_overload
from opmatrix.model.records import MODULE_DB, OP_DB, OWN_SAMPLES
from opmatrix.model.transforms import Step, transform_named

_PASS = re.compile(r"_(?:double_backward|backward|forward|jvp)(?:_.*)?$")
_BACKEND = re.compile(
    r"^(?:_+|(?:native|cudnn|miopen|mkldnn|mps|thnn|slow|fused|unsafe|safe|sparse|nested|infinitely|differentiable)_)"
)
_IMPLEMENTATION = re.compile(
    r"(?:_(?:with_indices|with_update|no_update|no_training|legit|functional|interface|impl_index|impl|kernel|helper|"
    r"dense|sparse|per_sample_weights|for_cpu|cpu|copy|ex|out|[123]d)|(?<=[a-z])2|_)$"
)
AFFIXES = (_PASS, _BACKEND, _IMPLEMENTATION)
"""The web page searches with these and with FAMILIES, so both must be valid in JavaScript too."""
# Kernels whose public function goes by another name.
FAMILIES = {
    r"convolution_transpose": ("F.conv_transpose2d", "F.conv_transpose1d", "F.conv_transpose3d"),
    r"conv(?:olution|_depthwise|_dilated)": ("F.conv2d", "F.conv1d", "F.conv3d", "F.conv_transpose2d"),
    r"grid_sampler": ("grid_sample",),
    r"affine_grid_generator": ("affine_grid",),
    r"upsample_": ("interpolate",),
    r"(?:reflection|replication|constant)_pad|pad_(?:circular|enum)": ("F.pad",),
    r"scaled_dot_product_|(?:flash|efficient|cudnn)_attention": ("scaled_dot_product_attention",),
    r"nll_loss": ("nll_loss", "cross_entropy"),
    r"cross_entropy_loss": ("cross_entropy",),
    r"threshold$": ("F.threshold", "F.relu"),
    r"log_sigmoid": ("logsigmoid",),
    r"rrelu_with_noise": ("F.rrelu",),
    r"im2col": ("F.unfold",),
    r"col2im": ("F.fold",),
    r"rnn_layer|lstm(?!_cell)": ("nn.LSTM",),
    r"lstm_cell": ("nn.LSTMCell",),
    r"gru(?!_cell)": ("nn.GRU",),
    r"gru_cell": ("nn.GRUCell",),
    r"rnn(?:_tanh|_relu)?$": ("nn.RNN", "nn.LSTM", "nn.GRU"),
    r"fft_[cr]2[cr]": ("fft.fft", "fft.rfft", "fft.irfft"),
    r"local_scalar": ("item",),
    r"index$": ("__getitem__",),
    r"index_put_?$": ("index_put", "__setitem__"),
    r"to_copy": ("to",),
    r"value_selecting_reduction": ("max", "min", "topk", "sort", "median", "mode", "kthvalue"),
    r"cummaxmin": ("cummax", "cummin"),
    r"trilinear": ("bilinear",),
}
_BATCHING_RULES = "aten/src/ATen/functorch/BatchRules*.cpp"
_DECOMPOSITIONS = "aten/src/ATen/functorch/BatchRulesDecompositions.cpp"
_FORMULAS = "tools/autograd/derivatives.yaml"
_FILES = {
    Cause.NO_BATCHING_RULE: _BATCHING_RULES,
    Cause.NO_FORWARD_AD: _FORMULAS,
    Cause.NO_DERIVATIVE: _FORMULAS,
    Cause.NOT_DIFFERENTIABLE: _FORMULAS,
    Cause.MISSING_KERNEL: "aten/src/ATen/native/native_functions.yaml",
}
_OTHER_TESTS = {"vjpvjp": "test_vjpvjp", "vjpvmap": "test_vjpvmap"}
"""The tests that PyTorch has for columns whose declarations are not read."""


def as_kernel(spelling: str) -> str | None:
    """`aten::add.Tensor` for `torch.ops.aten.add.Tensor`, or `aten::cdist_backward` for the node `CdistBackward0`."""
    if kernel := parse_kernel(spelling):
        return str(kernel)
    if node := re.fullmatch(r"([A-Z]\w*Backward)\d*", spelling):
        return "aten::" + re.sub(r"(?<!^)(?<!\d(?=D))(?=[A-Z])", "_", node[1]).lower()
    return None


def same_kernel(wanted: str, kernel: str) -> bool:
    """A name without an overload stands for all of them."""
    return wanted in (kernel, without_overload(kernel))


def operators_named_after(kernel: str, names: Names) -> list[str]:
    """The operators that a kernel may serve, the likeliest first.

    Affixes such as `_backward`, `cudnn_` and `_impl` are taken off one by one, and each name on the way is looked up.
    """
    base = aten_base_name(kernel)
    if base is None:
        return [row] if (row := names.resolve(kernel)) else []
    found: list[str] = []
    while base:
        family = [name for pattern, members in FAMILIES.items() if re.match(pattern, base) for name in members]
        rows = [row for row in map(names.resolve, [f"aten::{base}", *family]) if row]
        found += rows
        # `index_copy` is an operator of its own, and no implementation of `index`.
        tested = any(map(names.op_db_opinfos, rows))
        peeled = (pattern.sub("", base) for pattern in (_PASS, _BACKEND, *([] if tested else [_IMPLEMENTATION])))
        base = next((shorter for shorter in peeled if shorter != base), "")
    # Users call `F.layer_norm` and `F.grid_sample`, rather than the bindings `layer_norm` and `grid_sampler_2d`.
    found += [
        opinfo.name
        for row in found
        for opinfo in names.opinfos(row)
        if _is_functional(opinfo.name) and row in opinfo.aliases
    ]
    return sorted(
        dict.fromkeys(found),
        key=lambda row: (
            not names.opinfos(row),
            _is_internal(row),
            not names.op_db_opinfos(row),
            not _is_functional(row),
        ),
    )


def _is_functional(row: str) -> bool:
    return row.startswith("nn.functional.")


def _is_internal(row: str) -> bool:
    return bool(_PASS.search(row) or (_BACKEND.match(row) and not row.startswith("__")))


def files_to_change(found: Occurrence, need: Cause, names: Names, *, composite: bool = False) -> tuple[str, ...]:
    """Where in PyTorch's source the work on a failure starts. It is empty where the evidence points nowhere."""
    failure = found.failure
    if any(opinfo.origin not in (OP_DB, MODULE_DB, OWN_SAMPLES) for opinfo in names.opinfos(found.operator)):
        return ()  # a library's own operator
    if failure.severity is Severity.DTYPE or failure.trigger == "sparse":
        return ()  # No single rule promotes types or takes sparse tensors.
    if composite:
        return (_DECOMPOSITIONS,)
    if file := _FILES.get(need) or _FILES.get(failure.reason or need):
        return (file,)
    # The simplest transform that fails says which rule is at fault. If that one batches, the derivative alone works.
    transform = transform_named(failure.origin or found.transform)
    if not {Step.COMPILE, Step.EXPORT, Step.FUNCTIONALIZE}.isdisjoint(transform.steps):
        return ()
    batches = transform.batched or not {Step.JACREV, Step.JACFWD}.isdisjoint(transform.steps)
    return (*([_BATCHING_RULES] if batches else []), *([_FORMULAS] if transform.differentiates else []))


class CoveringTest(Struct, frozen=True):
    arguments: str
    """What pytest takes in a checkout of PyTorch."""
    needs_sample: bool
    """Whether the failing call is an edge input or one of opmatrix's own samples, which PyTorch's OpInfo lacks."""


def covering_test(fault: Fault, names: Names) -> CoveringTest | None:
    """PyTorch's simplest test of an operator and a transform in which a fault shows."""
    places = sorted(
        fault.occurrences, key=lambda one: (one.operator != fault.example.operator, complexity(one.transform))
    )
    for found in places:
        transform = transform_named(found.transform)
        test, opinfos = transform.test or _OTHER_TESTS.get(transform.column), names.op_db_opinfos(found.operator)
        if test and opinfos:
            file = "test_vmap.py" if transform.steps == (Step.VMAP,) else "test_ops.py"
            is_ours = found.failure.variant not in [opinfo.variant for opinfo in opinfos] and found.measured
            arguments = f"test/functorch/{file} -k {test}_{opinfos[0].name.replace('.', '_')}"
            return CoveringTest(arguments, is_ours or bool(found.failure.trigger))
    return None
