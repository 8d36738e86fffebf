"""What `opmatrix usage` says about a trace, as plain data."""

from collections.abc import Iterable

from msgspec import Struct, structs

from opmatrix.model.forms import parse_form
from opmatrix.model.names import Names, is_metadata
from opmatrix.tracer.database import Callee, Calls, FormCalls, Profile, Usage

SCHEMA = 1


class Used(Struct, frozen=True):
    name: str
    calls: int
    forward: int
    backward: int
    labels: int
    within: list[str]
    """The functions whose bodies made some of the calls."""


class UsedApi(Used, frozen=True):
    operator: str | None
    """Its row in the matrix."""
    has_opinfo: bool
    metadata: bool


class Shape(Struct, frozen=True):
    level: str
    name: str
    phase: str
    argument: str
    seen_tensor: bool
    seen_none: bool
    dtype: str | None
    device: str | None
    rank: int | None
    sizes: tuple[int | None, ...] | None
    requires_grad: bool | None
    text: str


class UsedForm(Struct, frozen=True):
    name: str
    signature: str
    """What its calls have in common."""
    example: str
    """The smallest of them."""
    calls: int


class Coverage(Struct, frozen=True, omit_defaults=True):
    used: int
    overridable: int
    rate: float
    missed: list[str] | None = None


class Unseen(Struct, frozen=True):
    note: str
    labels: list[str]


class Overview(Struct, frozen=True):
    schema: int
    torch: list[str]
    labels: list[str]
    apis: list[UsedApi]
    aten: list[Used]
    shapes: list[Shape]
    without_opinfo: list[str]
    coverage: Coverage
    unseen: list[Unseen]
    forms: list[UsedForm] = []


def build_overview(usage: Usage, names: Names, *, missed: bool) -> Overview:
    apis = [_as_api(used, names) for used in _add_up(calls for calls in usage.calls if calls.level == "api")]
    covered = usage.overridable & {api.name for api in apis}
    return Overview(
        SCHEMA,
        sorted({run.torch for run in usage.runs}),
        usage.labels,
        apis,
        _add_up(calls for calls in usage.calls if calls.level == "aten"),
        [_shape(*key, usage.profiles[key]) for key in sorted(usage.profiles, key=lambda key: _shape_order(*key))],
        [api.name for api in apis if not api.has_opinfo and not api.metadata],
        Coverage(
            len(covered),
            len(usage.overridable),
            len(covered) / max(len(usage.overridable), 1),
            sorted(usage.overridable - covered) if missed else None,
        ),
        [Unseen(note, sorted(labels)) for note, labels in sorted(usage.notes.items())],
        _forms(usage.forms),
    )


def _add_up(counted: Iterable[Calls]) -> list[Used]:
    by_name: dict[str, list[Calls]] = {}
    for calls in counted:
        by_name.setdefault(calls.func, []).append(calls)
    found = []
    for name, group in by_name.items():
        total = sum(calls.count for calls in group)
        backward = sum(calls.count for calls in group if calls.phase == "backward")
        within = sorted({calls.within for calls in group} - {""})
        found.append(Used(name, total, total - backward, backward, len({calls.label for calls in group}), within))
    return sorted(found, key=lambda used: (-used.calls, used.name))


def _forms(counted: Iterable[FormCalls]) -> list[UsedForm]:
    forms: dict[str, UsedForm] = {}
    for calls in sorted(counted, key=lambda calls: calls.size):
        if known := forms.get(calls.signature):
            forms[calls.signature] = structs.replace(known, calls=known.calls + calls.count)
        elif form := parse_form(calls.example):
            forms[calls.signature] = UsedForm(form.api, form.signature, form.describe(), calls.count)
    return sorted(forms.values(), key=lambda form: (-form.calls, form.signature))


def _as_api(used: Used, names: Names) -> UsedApi:
    metadata = is_metadata(used.name)
    row = None if metadata else names.resolve(used.name)
    return UsedApi(
        **structs.asdict(used), operator=row, has_opinfo=bool(row and names.has_opinfo(row)), metadata=metadata
    )


def _shape(callee: Callee, argument: str, profile: Profile) -> Shape:
    return Shape(
        callee.level,
        callee.func,
        callee.phase,
        argument,
        **structs.asdict(profile),
        rank=profile.rank,
        text=profile.describe(),
    )


def _shape_order(callee: Callee, argument: str) -> tuple[str, str, bool, str]:
    position = argument.removesuffix("[]")
    return callee.level, callee.func, callee.phase == "backward", position.zfill(9) if position.isdigit() else position
