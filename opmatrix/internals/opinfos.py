"""torch's test database: OpInfos, ModuleInfos, the suite's switches and the GitHub usage count."""

import warnings
from typing import Any

from opmatrix.internals.lookup import find, require

_TESTING = "torch.testing._internal"
_FEATURE = "reading OpInfos"


def op_db() -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(require(f"{_TESTING}.common_methods_invocations.op_db", _FEATURE))


def module_db() -> list[Any]:
    return list(find(f"{_TESTING}.common_modules.module_db") or ())


def opinfo_class() -> Any:
    return require(f"{_TESTING}.opinfo.core.OpInfo", _FEATURE)


def sample_class() -> Any:
    return require(f"{_TESTING}.opinfo.core.SampleInput", _FEATURE)


def dtype_set(*dtypes: Any) -> Any:
    """The kind of collection that OpInfo insists on for its dtypes."""
    return require(f"{_TESTING}.common_dtype._dispatch_dtypes", _FEATURE)(dtypes)


def operator_schema(value: Any) -> Any:
    """The schema of a `custom_op`, or of an operator in `torch.ops` with one overload. None for anything else."""
    if is_custom_op(value):
        value = value._opoverload
    if isinstance(value, require("torch._ops.OpOverloadPacket", _FEATURE)) and len(value.overloads()) == 1:
        value = getattr(value, value.overloads()[0])
    return value._schema if isinstance(value, require("torch._ops.OpOverload", _FEATURE)) else None


def overload_schemas(function: Any) -> list[Any]:
    """The schemas of a function's overloads. A builtin such as `torch.add` has those of its ATen operator."""
    if schema := operator_schema(function):
        return [schema]
    if not isinstance(function, require("torch._ops.OpOverloadPacket", _FEATURE)):
        function = getattr(require("torch._ops.ops", _FEATURE).aten, getattr(function, "__name__", "?"), None)
    overloads = {name: getattr(function, name) for name in getattr(function, "overloads", tuple)()}
    # TorchScript adds overloads of its own, such as `aten::tensor.float(float t)`, whose names no user knows.
    is_dispatched = require("torch._C._dispatch_has_kernel", _FEATURE)
    return [one._schema for name, one in overloads.items() if name == "default" or is_dispatched(one.name())]


HOLD_CUSTOM_OPS = "torch.library.CustomOpDef.__deepcopy__ = lambda op, memo: op  # lets an OpInfo hold a custom_op"


def let_opinfos_hold_custom_ops() -> None:
    """An OpInfo deep-copies its fields, and a `custom_op` cannot be copied. Scripts do this with `HOLD_CUSTOM_OPS`."""
    if custom_op := find("torch._library.custom_ops.CustomOpDef"):
        custom_op.__deepcopy__ = lambda op, memo: op


def is_custom_op(value: Any) -> bool:
    return isinstance(value, find("torch._library.custom_ops.CustomOpDef") or ())


def has_magma() -> bool:
    return bool(find("torch._C._has_magma") or find("torch._C.has_magma"))


def suite_flags() -> dict[str, bool]:
    """The switches of PyTorch's test suite on this build, such as TEST_WITH_ROCM."""
    flags = {"TEST_XPU": False}  # older releases lack it
    for name in ("common_cuda", "common_utils"):
        module = find(f"{_TESTING}.{name}")
        members = vars(module) if module else {}
        flags.update({key: value for key, value in members.items() if key.isupper() and isinstance(value, bool)})
    return dict(sorted(flags.items()))


def github_counts() -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
    """Uses of `torch` and of `nn.functional` operators; empty where torch does not carry the count."""
    module = find("torch._functorch.top_operators_github_usage")
    return (module.top_torch, module.get_nn_functional_top_list()) if module else ([], [])


def composite_kernels() -> tuple[str, ...]:
    """The operators that are written in terms of others, spelt as `aten::take_along_dim`."""
    registered = find("torch._C._dispatch_get_registrations_for_dispatch_key")
    names = registered("CompositeImplicitAutograd") if registered else ()
    return tuple(sorted(name for name in names if name.startswith("aten::")))


def without_reseeding() -> None:
    """Make the wrapper of random OpInfos a plain call: it reseeds, which would hide that they are random."""
    for name in ("common_methods_invocations", "opinfo.utils", "opinfo.definitions._masked"):
        module = find(f"{_TESTING}.{name}")
        if hasattr(module, "wrapper_set_seed"):
            module.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
