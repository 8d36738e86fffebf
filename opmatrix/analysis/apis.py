"""The funnel from overridable APIs to OpInfo-tested operators, and the figures that are taken over its last stage."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec import UNSET, Struct, UnsetType

from opmatrix.analysis.document import SCHEMA, ForwardAd
from opmatrix.model.matrix import Matrix, describe_basis
from opmatrix.model.names import Funnel, Names
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import OWN_SAMPLES, Api, Build, OpInfo
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support

STAGES = {
    "apis": "public overridable APIs",
    "operators": "less the methods that have a function of the same name",
    "out-of-place": "less the in-place ones",
    "cared-about": "less those that exemptions.toml ignores",
    "tested": "those that an OpInfo tests",
}
LISTS = (*STAGES, "untested", "method-only", "need-opinfo", "ranking")


class Listed(Struct, frozen=True):
    name: str
    usage: float


class PerTest(Struct, frozen=True):
    test: str
    yes: int
    no: int
    unknown: int


class ApisDocument(Struct, frozen=True):
    schema: int
    torch: str
    public_by: str
    selection: str
    funnel: dict[str, int]
    rests_on: str | UnsetType = UNSET
    per_test: dict[str, PerTest] | UnsetType = UNSET
    list: str | UnsetType = UNSET
    names: tuple[Listed, ...] | UnsetType = UNSET


def narrow(funnel: Funnel, rows: Collection[str]) -> Funnel:
    """The part of a funnel that these rows answer for."""
    wanted = set(rows)
    stages = {name: stage for name, stage in msgspec.structs.asdict(funnel).items() if isinstance(stage, tuple)}
    kept = {name: tuple(api for api in stage if api.operator in wanted) for name, stage in stages.items()}
    return msgspec.structs.replace(funnel, **kept)


def stage(funnel: Funnel, name: str) -> tuple[Api, ...]:
    if name == "untested":
        return tuple(api for api in funnel.cared_about if not api.opinfos)
    apis: tuple[Api, ...] = getattr(funnel, name.replace("-", "_"))
    return apis


def funnel_document(funnel: Funnel, build: Build, selection: str) -> ApisDocument:
    counts = {name: len(stage(funnel, name)) for name in STAGES}
    return ApisDocument(SCHEMA, build.version, funnel.public_by, selection, counts)


def list_stage(funnel: Funnel, name: str, ranking: Ranking) -> tuple[Listed, ...]:
    apis = sorted(stage(funnel, name), key=lambda api: api.name)
    return tuple(Listed(api.name, ranking.count(api.operator)) for api in apis)


def list_by_count(rows: Iterable[str], ranking: Ranking) -> tuple[Listed, ...]:
    """The rows in order of their raw counts. A matrix goes by weight, and so puts `t` last."""
    position = {row: index for index, row in enumerate(ranking.counts)}
    ordered = sorted(rows, key=lambda row: (-ranking.count(row), position.get(row, len(position)), row))
    return tuple(Listed(row, ranking.count(row)) for row in ordered)


def needing_opinfo(rows: Iterable[str], names: Names, need_none: Collection[str]) -> list[str]:
    """The rows for which PyTorch lacks an OpInfo, even if opmatrix has samples of its own."""
    left_out = {names.resolve(name) for name in need_none}
    return [
        row
        for row in rows
        if row not in left_out and all(opinfo.origin == OWN_SAMPLES for opinfo in names.opinfos(row))
    ]


def with_counts(document: ApisDocument, funnel: Funnel, matrix: Matrix) -> ApisDocument:
    """Add, for each of PyTorch's tests, the verdicts of the OpInfo-tested operators, which `matrix` holds."""
    cells = {row.name: row.cells for row in matrix.rows}
    found = {}
    for name in matrix.transforms:
        counts = Counter(cells[api.operator][name].verdict.support for api in funnel.tested)
        found[name] = PerTest(
            transform_named(name).test, counts[Support.YES], counts[Support.NO], counts[Support.UNKNOWN]
        )
    return msgspec.structs.replace(document, rests_on=describe_basis(matrix.basis), per_test=found)


def forward_ad_figures(tested: Sequence[Api], names: Names, under_jvp: Matrix) -> ForwardAd:
    """Count the operators by their autograd flags, which come from the first OpInfo, as in discover_coverage."""
    verdicts = {row.name: row.cells["jvp"].unexempted for row in under_jvp.rows}
    firsts = [(api, first) for api in tested if (first := _first_opinfo(api, names))]
    differentiable = [(api, first) for api, first in firsts if first.supports_autograd]
    forward = [api for api, first in differentiable if first.supports_forward_ad]
    counts = Counter(verdicts[api.operator].support for api in forward)
    return ForwardAd(
        operators=len(tested),
        differentiable=len(differentiable),
        with_forward_ad=len(forward),
        without_forward_ad=len(differentiable) - len(forward),
        coverage=len(forward) - counts[Support.NO],
        jvp_yes=counts[Support.YES],
        jvp_no=counts[Support.NO],
        jvp_unknown=counts[Support.UNKNOWN],
    )


def _first_opinfo(api: Api, names: Names) -> OpInfo | None:
    return next((opinfo for name in api.opinfos for opinfo in names.op_db_opinfos(name)), None)
