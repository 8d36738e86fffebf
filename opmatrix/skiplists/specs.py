"""The entries of a skip list: `xfail`, `skip`, `decorate`, their per-sample forms, and plain tuples."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from opmatrix.model.records import Declaration, canonical_dtype
from opmatrix.skiplists.marks import CORE_UTILS, UNRESOLVED, devices_of, mark_of, truth
from opmatrix.skiplists.source import ParsedFile, Placed
from opmatrix.skiplists.values import CollectionValue, Element, ImportedCall, Opaque, Spec, Symbol, items_of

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


def dtypes_of(value: object) -> tuple[str, ...] | None:
    """The dtypes that a collection holds, or None when they cannot be told."""
    if not isinstance(value, CollectionValue):
        return None
    names = [
        item.value.name
        for item in value.items
        if isinstance(item.value, Symbol) and item.value.module == "torch" and not item.doubt
    ]
    return tuple(map(canonical_dtype, names)) if len(names) == len(value.items) else None


def makes_spec(call: ImportedCall) -> bool:
    """unittest and PyTorch's core have decorators with the same names, so the import decides."""
    function = call.function
    if function.name not in _SIGNATURES or function.module.startswith(("unittest", "pytest", CORE_UTILS)):
        return False
    if function.name in ("skipIf", "xfailIf") and not function.module.endswith("common_utils"):
        return "op_name" in call.kwargs or bool(call.args and isinstance(call.args[0], str))
    return True


class SpecReader(NamedTuple):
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
        return Spec(_aimed(effect, bound), call.node)

    def declarations(self, specs: object, node: Placed) -> Iterator[Declaration]:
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
                yield replace(entry, reason=reason, file=self.source.name, line=spec.node.lineno)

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

    def _from_fields(self, fields: Mapping[str, object], node: Placed) -> Spec:
        fails = truth(fields.get("expected_failure", Opaque(node)), self.flags)
        return Spec(_aimed(UNRESOLVED if fails is None else Declaration("xfail" if fails else "skip"), fields), node)


def unresolved(source: ParsedFile, node: Placed, known: Declaration = UNRESOLVED) -> Declaration:
    """A doubt at `node`, as narrow as what is `known`. Its reason is the code that could not be evaluated."""
    return replace(
        known, kind="unresolved", condition="", reason=source.quote(node), file=source.name, line=node.lineno
    )


def _aimed(effect: Declaration, arguments: Mapping[str, object]) -> Declaration:
    """Point an effect at an operator. An argument that cannot be told matches anything, and leaves a doubt."""
    operator, variant = arguments.get("op_name"), arguments.get("variant_name", "")
    device, dtype = arguments.get("device_type"), arguments.get("dtypes")
    devices, dtypes = devices_of(device), dtypes_of(dtype)
    told = (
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
        kind=effect.kind if told or effect.kind in ("tolerance", "other") else "unresolved",
        operator=operator if isinstance(operator, str) else None,
        variant=variant if isinstance(variant, str) and isinstance(operator, str) else None,
        devices=devices,
        dtypes=dtypes,
    )
