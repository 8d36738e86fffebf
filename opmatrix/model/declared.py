"""Declared evidence: what PyTorch's skip lists, decorators and autograd flags say about a cell.

Each column stands for one of PyTorch's tests. A cell is No if that test is skipped or expected to fail for one of the
operator's OpInfos, on the device and in a dtype that the test uses. It is Yes only if the test really runs. The end of
this file lists what those tests demand beyond a right result, which `audit` needs to know.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import Cause
from opmatrix.model.names import Names
from opmatrix.model.records import (
    ACCELERATOR,
    Declaration,
    FoundTest,
    OpInfo,
    SkipLists,
    device_type,
    with_variant,
)
from opmatrix.model.transforms import TRANSFORMS, Transform
from opmatrix.model.verdict import Source, Support, Verdict, unknown

ANY_DEVICE = "any"
DTYPES_BY_PREFERENCE = (
    *("float32", "float64", "complex64", "complex128", "float16", "bfloat16"),
    *("int64", "int32", "int16", "int8", "uint8", "bool", "float8_e4m3fn", "float8_e5m2"),
)
"""The order in which `OpDTypes.any_one` picks."""
_TESTS = frozenset(transform.test for transform in TRANSFORMS.values())
_TESTED_DEVICES = ("cpu", "cuda")


class DeclarationMatch(Struct, frozen=True):
    """A declaration that concerns a cell, and whether it holds on the device."""

    declaration: Declaration
    subject: str
    active: bool

    @property
    def is_skip(self) -> bool:
        """Whether it skips or xfails this very test."""
        return self.active and self.declaration.kind in ("xfail", "skip") and self.declaration.test is not None

    def describe(self, *, place: bool = True) -> str:
        entry = self.declaration
        limits = [
            f"on {'/'.join(entry.devices)}" if entry.devices else "",
            f"for {'/'.join(entry.dtypes)}" if entry.dtypes else "",
            f"if {entry.condition}" if entry.condition else "",
            "for some samples" if entry.per_sample else "",
            "in every test" if entry.test is None and entry.operator else "",
        ]
        what = "cannot evaluate an entry" if entry.kind == "unresolved" else entry.kind
        head = " ".join(filter(None, [f"{what} for {self.subject}", *limits]))
        return head + (f" ({entry.place})" if place else "") + (f": {entry.reason}" if entry.reason else "")


class Decision(Struct, frozen=True):
    """A declared verdict, with the declarations that its detail quotes."""

    verdict: Verdict
    quoted: Sequence[DeclarationMatch] = ()


def _declared(
    support: Support, cause: Cause, detail: str, *quoted: DeclarationMatch, partial: bool = False
) -> Decision:
    return Decision(Verdict(support, Source.DECLARED, cause, detail, partial), quoted)


def _unknown(cause: Cause, detail: str, *quoted: DeclarationMatch) -> Decision:
    return Decision(unknown(cause, detail), quoted)


def _dtypes_tested(opinfo: OpInfo, transform: Transform, test: FoundTest | None, device: str) -> list[str]:
    """The dtypes in which PyTorch's test runs this OpInfo."""
    allowed = test.dtypes if test else ("float32",) if transform.differentiates else None
    dtypes = [dtype for dtype in opinfo.dtypes_on(device) if allowed is None or dtype in allowed]
    if not (test.one_dtype if test else not transform.differentiates):
        return dtypes
    preferred = set(dtypes).intersection(opinfo.backward_dtypes_on(device)) or set(dtypes)
    return [dtype for dtype in DTYPES_BY_PREFERENCE if dtype in preferred][:1]


def _holds(declaration: Declaration, device: str, dtypes: Sequence[str]) -> bool:
    return (
        declaration.active
        and declaration.applies_on(device)
        and (declaration.dtypes is None or any(dtype in declaration.dtypes for dtype in dtypes))
    )


def _concerns(declaration: Declaration, transform: Transform) -> bool:
    return declaration.test in (None, transform.test) and (
        declaration.test_class is None or declaration.test_class in transform.test_classes
    )


class _Decorated(Struct, frozen=True):
    """Whether an OpInfo runs on a device, and its decorators. There are many, so they are filtered only once."""

    runs: bool
    decorators: list[Declaration]
    """The decorators that apply to one of the nine tests, or to every test."""


class DeclaredRule:
    """Decides cells from the OpInfos and the skip lists alone."""

    def __init__(self, names: Names, skip_lists: SkipLists | None, device: str) -> None:
        self._names = names
        self._skip_lists = skip_lists
        self._device = device_type(device)
        self._decorated: dict[tuple[str, str, str], _Decorated] = {}
        self._tests: dict[str, list[FoundTest]] = {}
        for test in skip_lists.tests if skip_lists else ():
            self._tests.setdefault(test.name, []).append(test)
        self._entries: dict[tuple[str | None, str | None], list[Declaration]] = {}
        for entry in skip_lists.entries if skip_lists else ():
            self._entries.setdefault((entry.test, entry.operator), []).append(entry)

    def matches(self, row: str, transform: Transform) -> list[DeclarationMatch]:
        """Every declaration that concerns the cell, inactive ones included."""
        opinfos = self._names.op_db_opinfos(row)
        merged: dict[tuple[Declaration, str], bool] = {}
        for device in self._devices(opinfos, transform) if transform.test else ():
            for match in self._matches_on(opinfos, transform, device):
                key = match.declaration, match.subject
                merged[key] = match.active or merged.get(key, False)
        return [DeclarationMatch(*key, active) for key, active in merged.items()]

    def comments(self, row: str, transform: Transform) -> tuple[str, ...]:
        """The reasons that are written beside the cell's active skips and xfails."""
        return tuple(match.declaration.reason for match in self.matches(row, transform) if match.is_skip)

    def verdict(self, row: str, transform: Transform) -> Verdict:
        return self.decide(row, transform).verdict

    def decide(self, row: str, transform: Transform) -> Decision:
        opinfos = self._names.op_db_opinfos(row)
        if not opinfos:
            return _unknown(Cause.NO_OPINFO, "PyTorch has no OpInfo for it.")
        if transform.implied_by and (stricter := self.decide(row, TRANSFORMS[transform.implied_by])).verdict.support:
            return stricter
        if not transform.test:
            return _unknown(Cause.UNTESTED, f"{transform.name} is measured only.")
        if self._device != ANY_DEVICE:
            return self._decide_on(row, opinfos, transform, self._device)
        on = {device: self._decide_on(row, opinfos, transform, device) for device in self._devices(opinfos, transform)}
        # A No on any device comes first, then an entry that cannot be evaluated, then another Unknown. A Yes counts
        # only on the devices on which PyTorch runs these tests.
        worst = min(
            (found for device, found in on.items() if device in _TESTED_DEVICES or not found.verdict.support),
            key=lambda found: (
                found.verdict.support is not Support.NO,
                found.verdict.cause is not Cause.UNRESOLVED,
                not found.verdict.support,
            ),
        )
        if worst.verdict.support is Support.NO and any(found.verdict.support for found in on.values()):
            return Decision(replace(worst.verdict, partial=True), worst.quoted)
        return worst

    def test_of(self, opinfo: OpInfo, transform: Transform) -> tuple[FoundTest | None, list[str]]:
        """The test that runs an OpInfo on the device, and its dtypes."""
        test = self._test_on(transform, self._device)
        return test, _dtypes_tested(opinfo, transform, test, self._device)

    def runs_without_entry(self, opinfo: OpInfo, transform: Transform) -> bool:
        """Whether PyTorch's test runs this variant on the device, and expects it to pass."""
        if not self._test_on(transform, self._device):
            return False
        siblings = self._names.op_db_opinfos(opinfo.name)
        matches = [
            match
            for match in self._matches_on(siblings, transform, self._device)
            if match.active and match.subject in (opinfo.label, transform.test)
        ]
        if _skipped(matches, [opinfo]) or _unresolved(matches) or not opinfo.runs_on(self._device):
            return False
        return self._tested(matches, [opinfo], transform, self._device).verdict.cause is Cause.TESTED

    def names_an_opinfo(self, entry: Declaration) -> bool:
        """Whether an entry matches an OpInfo of this torch, or one that the checkout is known to define."""
        extras = self._skip_lists.extra_variants if self._skip_lists else None
        return (entry.operator, entry.variant) in (extras or ()) or self.names_an_opinfo_of_torch(entry)

    def names_an_opinfo_of_torch(self, entry: Declaration) -> bool:
        return any(
            opinfo.name == entry.operator and entry.variant in (None, opinfo.variant)
            for opinfo in self._names.op_db_opinfos(entry.operator or "")
        )

    def _decorators(self, opinfo: OpInfo, device: str) -> _Decorated:
        key = (opinfo.name, opinfo.variant, device)
        if key not in self._decorated:
            decorators = [entry for entry in opinfo.decorators if entry.test is None or entry.test in _TESTS]
            self._decorated[key] = _Decorated(opinfo.runs_on(device), decorators)
        return self._decorated[key]

    def _devices(self, opinfos: Sequence[OpInfo], transform: Transform) -> list[str]:
        """The devices to look at. For `any`, those are the CPU, CUDA, and each that one of the declarations names."""
        if self._device != ANY_DEVICE:
            return [self._device]
        declarations = [match.declaration for match in self._matches_on(opinfos, transform, "cpu")]
        named = {
            device for entry in declarations if entry.test and entry.kind != "only" for device in entry.devices or ()
        }
        return [*_TESTED_DEVICES, *sorted(named - {*_TESTED_DEVICES, ACCELERATOR})]

    def _test_on(self, transform: Transform, device: str) -> FoundTest | None:
        """The transform's test. If the files define it several times, this is the last one that runs on the device."""
        defined = self._tests.get(transform.test)
        if not defined or len(defined) == 1:
            return defined[0] if defined else None
        running = [
            test for test in defined if not any(entry.active and entry.applies_on(device) for entry in test.decorators)
        ]
        return (running or defined)[-1]

    def _matches_on(self, opinfos: Sequence[OpInfo], transform: Transform, device: str) -> Iterator[DeclarationMatch]:
        test = self._test_on(transform, device)
        for opinfo in opinfos:
            decorated = self._decorators(opinfo, device)
            listed = self._entries.get((transform.test, opinfo.name), ())
            declarations = [
                entry
                for entry in (
                    *decorated.decorators,
                    *(test.decorators if test else ()),
                    *self._entries.get((transform.test, None), ()),
                    *(entry for entry in listed if self._counts_for(entry, opinfo, opinfos)),
                )
                if _concerns(entry, transform)
            ]
            if not declarations:
                continue
            dtypes = _dtypes_tested(opinfo, transform, test, device)
            for entry in declarations:
                variant = opinfo.variant if entry.variant is None else entry.variant
                subject = with_variant(opinfo.name, variant) if entry.operator else transform.test
                yield DeclarationMatch(entry, subject, decorated.runs and _holds(entry, device, dtypes))

    def _counts_for(self, entry: Declaration, opinfo: OpInfo, siblings: Sequence[OpInfo]) -> bool:
        """Whether a skip list's entry for the operator applies to this variant of it."""
        if entry.variant in (None, opinfo.variant):
            return True
        if any((sibling.name, sibling.variant) == (entry.operator, entry.variant) for sibling in siblings):
            return False
        # A variant that this torch lacks is taken to be the checkout's own, unless the checkout says otherwise.
        assert self._skip_lists
        extras = self._skip_lists.extra_variants
        return bool(entry.variant) if extras is None else (entry.operator, entry.variant) in extras

    def _decide_on(self, row: str, opinfos: Sequence[OpInfo], transform: Transform, device: str) -> Decision:
        matches = [match for match in dict.fromkeys(self._matches_on(opinfos, transform, device)) if match.active]
        kept_off = {
            match.subject for match in matches if match.declaration.kind == "only" and match.declaration.operator
        }
        runnable = [
            opinfo for opinfo in opinfos if self._decorators(opinfo, device).runs and opinfo.label not in kept_off
        ]
        if not runnable:
            return _unknown(Cause.UNTESTED, f"None of its OpInfos runs on {device}.")
        matches = [match for match in matches if match.subject not in kept_off]
        test = self._test_on(transform, device)
        decision = (
            _skipped(matches, runnable)
            or _without_forward_ad(runnable, transform, test)
            or _unresolved(matches)
            or _not_differentiable(runnable, transform)
            or self._tested(matches, runnable, transform, device)
        )
        if any(row in opinfo.inplace for opinfo in runnable):
            return _for_inplace_variant(decision, runnable[0], transform, test)
        return decision

    def _tested(
        self, matches: Sequence[DeclarationMatch], opinfos: Sequence[OpInfo], transform: Transform, device: str
    ) -> Decision:
        """Yes if the test runs for one of the OpInfos, and otherwise an Unknown that says why it does not."""
        test = self._test_on(transform, device)
        if test is None:
            missing = f"The test files lack {transform.test}." if self._skip_lists else "No test files were read."
            return _unknown(Cause.UNTESTED, missing)
        in_test = [
            opinfo
            for opinfo in opinfos
            if _dtypes_tested(opinfo, transform, test, device)
            and (opinfo.supports_autograd or not transform.differentiates)
        ]
        if not in_test:
            return _unknown(Cause.UNTESTED, f"{test.name} has no dtype that it supports.")
        if test.operators is not None and all((op.name, op.variant) not in test.operators for op in in_test):
            return _unknown(Cause.UNTESTED, f"{test.name} runs for a list of OpInfos that lacks it.")
        subjects = {test.name, *(opinfo.label for opinfo in in_test)}
        for match in matches:
            if match.declaration.kind in ("xfail", "skip", "only") and match.subject in subjects:
                return _unknown(Cause.UNTESTED, f"{test.name} does not run: {match.describe()}", match)
        if test.skips_inplace_operators and any(opinfo.is_inplace for opinfo in in_test):
            return _unknown(Cause.UNTESTED, f"{test.name} skips operators that work in place.")
        if not any(opinfo.takes_tensors for opinfo in in_test):
            return _unknown(Cause.UNTESTED, f"{test.name} has nothing to act on: its samples hold no tensor.")
        return _declared(Support.YES, Cause.TESTED, f"{test.name} runs it, with no skip ({test.file}:{test.line}).")


def _skipped(matches: Sequence[DeclarationMatch], opinfos: Sequence[OpInfo]) -> Decision | None:
    skips = [match for match in matches if match.is_skip]
    if not skips:
        return None
    wholly = {match.subject for match in skips if not match.declaration.per_sample}
    cause = Cause.XFAIL if any(match.declaration.kind == "xfail" for match in skips) else Cause.SKIP
    detail = "; ".join(dict.fromkeys(match.describe() for match in skips))
    return _declared(Support.NO, cause, detail, *skips, partial=any(opinfo.label not in wholly for opinfo in opinfos))


def _without_forward_ad(opinfos: Sequence[OpInfo], transform: Transform, test: FoundTest | None) -> Decision | None:
    if not transform.needs_forward_ad:
        return None
    run_anyway = test.runs_without_forward_ad if test else ()
    lacking = [
        opinfo.label
        for opinfo in opinfos
        if opinfo.supports_autograd and not opinfo.supports_forward_ad and opinfo.name not in run_anyway
    ]
    if not lacking:
        return None
    detail = f"The OpInfo of {', '.join(lacking)} has supports_autograd without supports_forward_ad."
    return _declared(Support.NO, Cause.NO_FORWARD_AD, detail, partial=len(lacking) < len(opinfos))


def _unresolved(matches: Sequence[DeclarationMatch]) -> Decision | None:
    entries = [match for match in matches if match.declaration.kind == "unresolved"]
    return _unknown(Cause.UNRESOLVED, "; ".join(entry.describe() for entry in entries), *entries) if entries else None


def _not_differentiable(opinfos: Sequence[OpInfo], transform: Transform) -> Decision | None:
    if not transform.differentiates or any(opinfo.supports_autograd for opinfo in opinfos):
        return None
    return _declared(Support.YES, Cause.NOT_DIFFERENTIABLE, "None of its OpInfos has supports_autograd.")


def _for_inplace_variant(
    out_of_place: Decision, opinfo: OpInfo, transform: Transform, test: FoundTest | None
) -> Decision:
    """The verdict of an in-place variant. Only a vmap test that passes for its operator tells anything about it."""
    if test and opinfo.name in test.skipped_inplace_variants:
        detail = f"{test.name} leaves out the in-place variant of {opinfo.name} ({test.file}:{test.line})."
        return _declared(Support.NO, Cause.SKIP, detail)
    verdict = out_of_place.verdict
    if verdict.support and (not transform.differentiates or verdict.cause is Cause.NOT_DIFFERENTIABLE):
        return out_of_place
    return _unknown(Cause.UNTESTED, f"The declarations for {opinfo.name} do not speak for its in-place variant.")


_VMAP = ("vmap", "fast_vmap")
_VMAPJVP = ("vmapjvp", "fast_vmapjvp")
_BATCHING = (*_VMAP, "vmapvjp", "fast_vmapvjp", *_VMAPJVP)


class Demand(Struct, frozen=True):
    """Something that a test asks for beyond a right result. `unmet` says how an operator falls short of it."""

    columns: tuple[str, ...]
    """The columns whose tests demand it."""
    unmet: str


OWN_SAMPLES_PASS = "own_samples"
"""The demand that is tried only where the probe found a failure. If it is unmet, the test needs an entry."""
DEMANDS = {
    OWN_SAMPLES_PASS: Demand((*_BATCHING, "vjp", "jvp", "jvpvjp"), "the test fails on the OpInfo's own samples"),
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
    "finite_samples": Demand(_VMAPJVP, "the test differentiates at inf or NaN, where the probe judges nothing"),
}
"""`Measurement.suite` holds a key, a space and the variant for each OpInfo that does not meet one."""
INPLACE_COLUMNS = (*_VMAP, "vjp", "jvp")
"""The columns whose tests also run an OpInfo's in-place variant."""
ALIAS_COLUMNS = (*_VMAP, "vjp", "fast_vmapvjp")
"""The columns whose tests also run an OpInfo's aliases."""
