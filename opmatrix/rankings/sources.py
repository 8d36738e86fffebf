"""From the sources that `--usage` names to one ranking. Nothing here imports torch."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from opmatrix.model.names import Names, is_metadata
from opmatrix.model.ranking import GITHUB, MODELS, Ranking
from opmatrix.rankings.counts import Counts, read_json_counts
from opmatrix.system.errors import OpmatrixError, did_you_mean, warn
from opmatrix.system.files import MEGABYTE, read_text, readable, real_path
from opmatrix.system.package import DATA
from opmatrix.system.text import first_few, one_line, percent, plural

MODELS_PATH = DATA / "models.json"
SIZE_LIMIT = 16 * MEGABYTE
_UNMATCHED_TO_LIST = 20
_NEGLIGIBLE_SHARE = 0.01

Weights = dict[str, float]


class Architecture(Struct, frozen=True):
    field: str
    calls: dict[str, int]
    """How often it calls each API, without the metadata calls."""


class ModelsRanking(Struct, frozen=True):
    """What `--usage models` reads. `python -m tools.architectures` writes it."""

    schema: int
    versions: dict[str, str]
    architectures: dict[str, Architecture]


def load_models_ranking() -> ModelsRanking:
    return msgspec.json.decode(MODELS_PATH.read_bytes(), type=ModelsRanking)


def models_ranking(names: Names) -> Ranking:
    """The shipped models' calls. Those that this torch has no operator for are left out without a warning."""
    calls = _added(dict(model.calls) for model in load_models_ranking().architectures.values())
    return Ranking.by_count(MODELS, _added({row: calls[api]} for api in calls if (row := names.resolve(api))))


def load_ranking(sources: Sequence[str], weight: str, names: Names, github: Ranking) -> Ranking:
    """Add up the sources: their calls, or for `labels` the models and tests that use each operator."""
    sources = list(
        {source if source in (GITHUB, MODELS) else real_path(Path(source)): source for source in sources}.values()
    )
    if sources in ([], [GITHUB]):
        if weight == "labels":
            raise OpmatrixError("the GitHub count does not say which models use an operator. Give `--usage models`.")
        return github
    by_source = {source: _weigh_source(source, weight, names, github) for source in sources}
    if weight == "calls":
        _warn_of_negligible({source: sum(_added(labels.values()).values()) for source, labels in by_source.items()})
        counts = _added(weights for labels in by_source.values() for weights in labels.values())
    else:
        by_label: dict[str, Weights] = defaultdict(dict)  # a model that is in two traces is still one model
        for labels in by_source.values():
            for label, weights in labels.items():
                by_label[label].update(weights)
        counts = _added(by_label.values())
    titles = {GITHUB: github.title, MODELS: "current model architectures"}
    title = " and ".join(titles.get(source) or readable(source) for source in sources)
    return Ranking.by_count(title + (" (by labels)" if weight == "labels" else ""), counts)


def _added(parts: Iterable[Weights]) -> Weights:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def _weigh_source(source: str, weight: str, names: Names, github: Ranking) -> dict[str, Weights]:
    """For each label in a source, the weight of each row. Names that match no row get a warning."""
    by_label: dict[str, Weights] = {}
    unmatched: Weights = {}
    for label, counts in _read(source, names, github).items():
        weights = by_label[label] = {}
        # The calls of two spellings of an operator add up, but a model that uses both is still one model.
        combine = max if weight == "labels" or counts.is_list else operator.add
        for name, calls in counts.calls.items():
            if not calls or is_metadata(name):
                continue
            amount = counts.models.get(name, 1) if weight == "labels" else calls
            if names.may_resolve(name) and (row := names.resolve(name)):
                weights[row] = combine(weights.get(row, 0), amount)
            else:
                unmatched[name] = unmatched.get(name, 0) + amount
    matched = sum(_added(by_label.values()).values())
    if not matched:
        found = f"none of its names, such as {next(iter(unmatched))[:60]!r}, is an operator" if unmatched else ""
        raise OpmatrixError(f"{source}: nothing to weigh by: {found or 'it counts no use of any operator'}.")
    if unmatched:
        _warn_of_unmatched(source, unmatched, matched, weight)
    return by_label


def _read(source: str, names: Names, github: Ranking) -> Mapping[str, Counts]:
    """A source's counts by label. One that has no labels is its own only label."""
    if source == GITHUB:
        return {source: Counts({row: github.weight(row) for row in github.counts})}
    if source == MODELS:
        return {label: Counts(dict(model.calls)) for label, model in load_models_ranking().architectures.items()}
    from opmatrix.tracer.database import is_database

    path = Path(source)
    if not path.exists():
        hint = did_you_mean(source, (GITHUB, MODELS))
        raise OpmatrixError(f"{source}: no such file. --usage takes a file, `{MODELS}` or `{GITHUB}`.{hint}")
    return _read_database(path, names) if is_database(path) else {source: _read_file(path, source, names)}


def _read_file(path: Path, source: str, names: Names) -> Counts:
    from opmatrix.rankings import profiler
    from opmatrix.rankings.tables import read_table

    if path.is_dir() or profiler.is_chrome_trace(path):
        return profiler.read_chrome_traces(path)
    text = read_text(path, "usage file", SIZE_LIMIT).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if profiler.is_profiler_table(text):
        return profiler.read_profiler_table(text, source)
    if text.lstrip().startswith(("{", "[")) or path.suffix.lower() == ".json":
        return read_json_counts(text, source)
    return read_table(text, source, lambda word: names.resolve(word) is not None)


def _read_database(path: Path, names: Names) -> dict[str, Counts]:
    from opmatrix.tracer.database import read_usage

    usage = read_usage([path])
    labels_with_apis = {calls.label for calls in usage.calls if calls.level == "api" and not is_metadata(calls.func)}
    # A helper that is no operator, such as `nn.init.normal_`, is already counted as the calls that it made.
    helpers = {name for name in {calls.within for calls in usage.calls} if name and not names.resolve(name)}
    by_label: dict[str, Counts] = defaultdict(Counts)
    for calls in usage.calls:
        # Where no API was seen, as in TorchScript, the forward ATen operators are the next best thing.
        stands_for_api = calls.label not in labels_with_apis and calls.phase == "forward" and not calls.within
        if (calls.level == "api" or stands_for_api) and calls.func not in helpers:
            by_label[calls.label].add(calls.func, calls.count)
    if usage.notes:
        warn(f"{path}: the trace did not see everything. `opmatrix usage {path}` says what it missed.")
    return by_label


def _warn_of_unmatched(source: str, unmatched: Weights, matched: float, weight: str) -> None:
    total = matched + sum(unmatched.values())
    ordered = sorted(unmatched, key=unmatched.__getitem__, reverse=True)
    listed = first_few(
        ordered, _UNMATCHED_TO_LIST, lambda name: f"{one_line(name)[:80]} ({percent(unmatched[name] / total)})"
    )
    warn(
        f"{source}: no operator matches {plural(len(ordered), 'name')}, with {percent(1 - matched / total)} of its "
        f"{weight}. Left out: {listed}."
    )


def _warn_of_negligible(calls_by_source: Weights) -> None:
    for source, calls in calls_by_source.items():
        if (share := calls / sum(calls_by_source.values())) < _NEGLIGIBLE_SHARE:
            warn(
                f"{source} has only {percent(share)} of the calls in the sources, so it hardly counts. "
                "`--weight labels` gives each model an equal say."
            )
