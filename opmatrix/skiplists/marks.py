"""The decorators of PyTorch's test suite, and what each does to a test."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from opmatrix.model.records import ACCELERATOR, KNOWN_DEVICES, OTHER_DEVICES, Declaration
from opmatrix.skiplists.source import ParsedFile
from opmatrix.skiplists.values import Accelerator, CollectionValue, ImportedCall, Mark, Symbol, is_plain

UNRESOLVED = Declaration("unresolved")
CORE_UTILS = "torch.testing._internal.common_utils"

_TOLERANCES = frozenset({"toleranceOverride", "precisionOverride", "opsToleranceOverride", "tf32_on_and_off"})
_HARMLESS = frozenset(
    {
        *("with_tf32_off", "markDynamoStrictTest", "unMarkDynamoStrictTest", "suppress_warnings", "slowTest"),
        *("serialTest", "skipCUDAMemoryLeakCheckIf", "skipCUDANonDefaultStreamIf", "disablecuDNN", "disableMkldnn"),
    }
)
_XFAIL, _SKIP = Declaration("xfail"), Declaration("skip")
_BY_FLAG = {
    "skipIfRocm": (_SKIP, "TEST_WITH_ROCM"),
    "runOnRocm": (_SKIP, "not TEST_WITH_ROCM"),
    "skipCUDAIfRocm": (replace(_SKIP, devices=("cuda",)), "TEST_WITH_ROCM"),
    "skipCUDAIfNotRocm": (replace(_SKIP, devices=("cuda",)), "not TEST_WITH_ROCM"),
    "expectedFailureIfRocm": (replace(_XFAIL, devices=("cuda",)), "TEST_WITH_ROCM"),
    "xfailIfROCm": (_XFAIL, "TEST_WITH_ROCM"),
    "skipIfXpu": (_SKIP, "TEST_XPU"),
    "skipIfTorchDynamo": (_SKIP, "TEST_WITH_TORCHDYNAMO"),
    "xfailIfTorchDynamo": (_XFAIL, "TEST_WITH_TORCHDYNAMO"),
    "skipIfTorchInductor": (_SKIP, "TEST_WITH_TORCHINDUCTOR"),
    "skipIfCrossRef": (_SKIP, "TEST_WITH_CROSSREF"),
    "skipIfWindows": (_SKIP, "IS_WINDOWS"),
    "xfailIfWindows": (_XFAIL, "IS_WINDOWS"),
    "xfailIfLinux": (_XFAIL, "IS_LINUX"),
    "xfailIfS390X": (_XFAIL, "IS_S390X"),
}
_FOR_A_DEVICE = re.compile(r"(skip|expectedFailure|only)(CPU|CUDA|XPU|MPS|Meta|XLA|HPU|Lazy)(\w*)")


def truth(value: object, flags: Mapping[str, bool]) -> bool | None:
    """Whether a value is true, or None when that cannot be told."""
    if isinstance(value, Symbol):
        return flags.get(value.name)
    if isinstance(value, CollectionValue):
        return any(not item.doubt for item in value.items) or (None if value.items else False)
    return bool(value) if is_plain(value) else None


def devices_of(value: object) -> tuple[str, ...] | None:
    """The device types that an argument names, or None when they cannot be told."""
    if isinstance(value, Accelerator):
        return (ACCELERATOR,)
    if isinstance(value, CollectionValue) and not any(item.doubt for item in value.items):
        named = [None if isinstance(item.value, CollectionValue) else devices_of(item.value) for item in value.items]
        return None if None in named else tuple(device for devices in named for device in devices or ())
    return (value,) if isinstance(value, str) else None


def provided(declaration: Declaration, holds: bool | None, condition: str) -> Declaration:
    """A declaration that depends on a condition."""
    if holds is None:
        return replace(declaration, kind="unresolved", condition=condition)
    return replace(declaration, active=holds, condition=condition)


def mark_of(value: object, flags: Mapping[str, bool]) -> Declaration:
    """What a value does when it is used as a decorator."""
    if isinstance(value, Mark):
        return value.declaration
    return (_by_name(value.name, flags) if isinstance(value, Symbol) else None) or UNRESOLVED


def called_mark(call: ImportedCall, flags: Mapping[str, bool], source: ParsedFile) -> Mark | None:
    """The decorator that a call makes, or None when it is not one that we know."""
    name = call.function.name
    message = next((arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, str)), "")
    device = _FOR_A_DEVICE.fullmatch(name)
    found: Declaration | None
    if name in ("skipIf", "skipUnless", "expectedFailureIf", "xfailIf") or (device and device[3] == "If"):
        found = _conditional(call, device[2].lower() if device else "", flags, source)
    elif name == "skip":
        found = _SKIP
    elif name == "onlyOn":
        allowed = devices_of(call.args[0]) if call.args else None
        found, message = UNRESOLVED if allowed is None else _only(*allowed), ""
    elif name == "expectedFailure":  # called, it is PyTorch's class for one device
        devices = devices_of(call.args[0]) if len(call.args) == 1 and not call.kwargs else None
        found, message = replace(_XFAIL, devices=devices) if devices else UNRESOLVED, ""
    else:
        found = _by_name(name, flags)
    return Mark(replace(found, reason=message)) if found else None


def _conditional(call: ImportedCall, device: str, flags: Mapping[str, bool], source: ParsedFile) -> Declaration:
    name = call.function.name
    key = next((key for key in ("condition", "dep") if key in call.kwargs), None)
    if not (key or call.args):
        return UNRESOLVED
    node = (
        next((keyword.value for keyword in call.node.keywords if keyword.arg == key), None)
        if key
        else call.node.args[0]
    )
    holds = truth(call.kwargs[key] if key else call.args[0], flags)
    condition = source.quote(node or call.node)
    if name == "skipUnless":
        holds, condition = None if holds is None else not holds, f"not ({condition})"
    limit = device or call.kwargs.get("device_type", call.args[2] if len(call.args) > 2 else None)
    devices = None if limit is None else devices_of(limit)
    if holds and limit is not None and devices is None:
        holds = None
    return provided(replace(_SKIP if name.startswith("skip") else _XFAIL, devices=devices), holds, condition)


def _by_name(name: str, flags: Mapping[str, bool]) -> Declaration | None:
    if name in _TOLERANCES:
        return Declaration("tolerance")
    if name in _HARMLESS:
        return Declaration("other")
    if name in ("expectedFailure", "skip"):
        return _SKIP if name == "skip" else _XFAIL
    if name in _BY_FLAG:
        declaration, condition = _BY_FLAG[name]
        flag = flags.get(condition.removeprefix("not "))
        return provided(declaration, None if flag is None else flag != condition.startswith("not "), condition)
    if name == "onlyNativeDeviceTypes":
        return _only(*KNOWN_DEVICES)
    if name == "onlyAccelerator":
        return _only(ACCELERATOR)
    if match := _FOR_A_DEVICE.fullmatch(name):
        verb, device, more = match[1], match[2].lower(), match[3]
        if verb == "only":
            return UNRESOLVED if more else _only(device)
        return replace(UNRESOLVED if more else _SKIP if verb == "skip" else _XFAIL, devices=(device,))
    return None


def _only(*allowed: str) -> Declaration:
    if ACCELERATOR in allowed:
        return Declaration("only", devices=() if "cpu" in allowed else ("cpu",))
    others = () if set(allowed) - set(KNOWN_DEVICES) else (OTHER_DEVICES,)
    return Declaration("only", devices=(*(device for device in KNOWN_DEVICES if device not in allowed), *others))
