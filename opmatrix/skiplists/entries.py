"""What the decorators of PyTorch's test suite, and the entries of its skip lists, do to a test."""

import re
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.records import ACCELERATOR, KNOWN_DEVICES, OTHER_DEVICES, Declaration, canonical_dtype
from opmatrix.skiplists.source import Node, ParsedFile
from opmatrix.skiplists.values import (
    Accelerator,
    CollectionValue,
    Element,
    ImportedCall,
    Mark,
    Opaque,
    Spec,
    Symbol,
    is_plain,
    items_of,
)

UNRESOLVED = Declaration("unresolved")
_CORE_UTILS = "torch.testing._internal.common_utils"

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
_LIMITS = ("device_type", "dtypes")
_TUPLE = ("op_name", "variant_name", *_LIMITS, "expected_failure")
_SIGNATURES = {
    "xfail": ("op_name", "variant_name", *_LIMITS),
    "skip": ("op_name", "variant_name", *_LIMITS),
    "decorate": ("op_name", "variant_name", "decorator", *_LIMITS),
    "DecorateMeta": ("op_name", "variant_name", "decorator", *_LIMITS),
    "xfailIf": ("op_name", "fail_fn", "variant_name", *_LIMITS),
    "skipIf": ("op_name", "skip_fn", "variant_name", *_LIMITS),
    "SkipSpec": _TUPLE,
}


def truth(value: object, flags: Mapping[str, bool]) -> bool | None:
    """Whether a value is true, or None when that is unknown."""
    if isinstance(value, Symbol):
        return flags.get(value.name)
    if isinstance(value, CollectionValue):
        return any(not item.doubt for item in value.items) or (None if value.items else False)
    return bool(value) if is_plain(value) else None


def devices_of(value: object) -> tuple[str, ...] | None:
    """The device types that an argument names, or None when they are unknown."""
    if isinstance(value, Accelerator):
        return (ACCELERATOR,)
    if isinstance(value, CollectionValue) and not any(item.doubt for item in value.items):
        named = [None if isinstance(item.value, CollectionValue) else devices_of(item.value) for item in value.items]
        return None if None in named else tuple(device for devices in named for device in devices or ())
    return (value,) if isinstance(value, str) else None


def with_condition(declaration: Declaration, holds: bool | None, condition: str) -> Declaration:
    """Make a declaration depend on a condition. `holds` is None if the condition could not be evaluated."""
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
    return with_condition(replace(_SKIP if name.startswith("skip") else _XFAIL, devices=devices), holds, condition)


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
        return with_condition(declaration, None if flag is None else flag != condition.startswith("not "), condition)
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
    """The effect of `onlyCUDA` and the like. Its `devices` are those on which the test does not run."""
    if ACCELERATOR in allowed:
        return Declaration("only", devices=() if "cpu" in allowed else ("cpu",))
    others = () if set(allowed) - set(KNOWN_DEVICES) else (OTHER_DEVICES,)
    return Declaration("only", devices=(*(device for device in KNOWN_DEVICES if device not in allowed), *others))


def dtypes_of(value: object) -> tuple[str, ...] | None:
    """The dtypes that a collection holds, or None when they are unknown."""
    if not isinstance(value, CollectionValue):
        return None
    names = [
        item.value.name
        for item in value.items
        if isinstance(item.value, Symbol) and item.value.module == "torch" and not item.doubt
    ]
    return tuple(map(canonical_dtype, names)) if len(names) == len(value.items) else None


def makes_spec(call: ImportedCall) -> bool:
    """Whether a call makes an entry. unittest and torch have decorators of the same names, so the import decides."""
    function = call.function
    if function.name not in _SIGNATURES or function.module.startswith(("unittest", "pytest", _CORE_UTILS)):
        return False
    if function.name in ("skipIf", "xfailIf") and not function.module.endswith("common_utils"):
        return "op_name" in call.kwargs or bool(call.args and isinstance(call.args[0], str))
    return True


class SpecReader(Struct, frozen=True):
    """Turns `xfail(...)`, `skip(...)`, `decorate(...)`, their per-sample forms and plain tuples into declarations."""

    source: ParsedFile
    flags: Mapping[str, bool]
    predicate: Callable[[Declaration, object], Declaration]
    """Limits a declaration by a per-sample predicate."""

    def from_call(self, call: ImportedCall) -> Spec:
        name = call.function.name
        bound = call.bind(*_SIGNATURES[name])
        if bound is None:
            operator = call.args[0] if call.args and isinstance(call.args[0], str) else None
            return Spec(replace(UNRESOLVED, operator=operator), call.node)
        if name == "SkipSpec":
            return self._from_fields(bound, call.node)
        if name in ("decorate", "DecorateMeta"):
            effect = mark_of(bound.get("decorator"), self.flags)
        else:
            effect = Declaration("xfail" if name.startswith("xfail") else "skip")
        if name.endswith("If"):
            effect = self.predicate(effect, bound.get("fail_fn", bound.get("skip_fn")))
        return Spec(_for_operator(effect, bound), call.node)

    def declarations(self, specs: object, node: Node) -> Iterator[Declaration]:
        """The entries of the collection that `skipOps` was given, each with its place and reason."""
        for item in items_of(specs, node):
            spec = self.spec_of(item)
            entry = spec.declaration
            if entry.kind == "unresolved" and entry.active:
                yield unresolved(self.source, spec.node, entry)
            elif item.doubt and entry.active and entry.kind not in ("tolerance", "other"):
                yield unresolved(self.source, item.doubt, entry)
            else:
                reason = self.source.reason(spec.node) or entry.reason
                line, column = spec.node.lineno, spec.node.col_offset
                yield replace(entry, reason=reason, file=self.source.name, line=line, column=column)

    def spec_of(self, item: Element) -> Spec:
        value = item.value
        if isinstance(value, Spec):
            return value
        if (
            isinstance(value, CollectionValue)
            and len(value.items) == len(_TUPLE)
            and not any(e.doubt for e in value.items)
        ):
            return self._from_fields(
                dict(zip(_TUPLE, (element.value for element in value.items), strict=True)), item.node
            )
        return Spec(UNRESOLVED, value.node if isinstance(value, Opaque) else item.node)

    def _from_fields(self, fields: Mapping[str, object], node: Node) -> Spec:
        fails = truth(fields.get("expected_failure", Opaque(node)), self.flags)
        return Spec(
            _for_operator(UNRESOLVED if fails is None else Declaration("xfail" if fails else "skip"), fields), node
        )


def unresolved(source: ParsedFile, node: Node, known: Declaration = UNRESOLVED) -> Declaration:
    """A declaration that the code at `node` could not be evaluated. `known` limits the cells that it touches."""
    return replace(
        known, kind="unresolved", condition="", reason=source.quote(node), file=source.name, line=node.lineno
    )


def _for_operator(effect: Declaration, arguments: Mapping[str, object]) -> Declaration:
    """Limit an effect to an entry's operator, device and dtypes. If one is unknown, the result is unresolved."""
    operator, variant = arguments.get("op_name"), arguments.get("variant_name", "")
    device, dtype = arguments.get("device_type"), arguments.get("dtypes")
    devices, dtypes = devices_of(device), dtypes_of(dtype)
    is_known = (
        isinstance(operator, str)
        and isinstance(variant, str)
        and (device is None or devices is not None)
        and (dtype is None or dtypes is not None)
    )
    if devices is None or effect.devices is None:
        devices = effect.devices if devices is None else devices
    else:
        entry = Declaration("other", devices=devices)
        both = [*filter(effect.applies_on, devices), *filter(entry.applies_on, effect.devices)]
        devices = tuple(dict.fromkeys(both))
    return replace(
        effect,
        kind=effect.kind if is_known or effect.kind in ("tolerance", "other") else "unresolved",
        operator=operator if isinstance(operator, str) else None,
        variant=variant if isinstance(variant, str) and isinstance(operator, str) else None,
        devices=devices,
        dtypes=dtypes,
    )
