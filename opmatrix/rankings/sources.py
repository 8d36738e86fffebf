"""From the sources that `--usage` names to one ranking. Nothing here imports torch."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from opmatrix.model.names import Names
from opmatrix.model.ranking import Ranking
from opmatrix.system.errors import OpmatrixError, did_you_mean, warn
from opmatrix.system.files import MEGABYTE, read_text, readable, real_path
from opmatrix.system.text import first_few, one_line, percent, plural
from opmatrix.tracer.metadata import is_metadata

if TYPE_CHECKING:
    from opmatrix.rankings.columns import Entry

GITHUB = "github"
MODELS = "models"
SIZE_LIMIT = 16 * MEGABYTE
_UNMATCHED_TO_LIST = 20
_SWAMPED_BELOW = 0.01


class _Use(NamedTuple):
    name: str
    calls: float
    label: str
    labels: float = 1
    """How many models `label` stands for."""


def load_ranking(sources: Sequence[str], weight: str, names: Names, github: Ranking) -> Ranking:
    """Add up the sources: their calls, or for `labels` the models and tests that use each operator."""
    sources = list({_identity(source): source for source in sources}.values())
    if sources in ([], [GITHUB]):
        if weight == "labels":
            raise OpmatrixError("the GitHub count does not say which models use an operator. Add `--usage models`.")
        return github
    resolve = cache(names.resolve)
    by_source: dict[str, list[_Use]] = {}
    for source in sources:
        uses = [use for use in _read(source, names, github) if use.calls and not is_metadata(use.name)]
        unmatched = _add_up((use for use in uses if not resolve(use.name)), weight)
        by_source[source] = [use._replace(name=row) for use in uses if (row := resolve(use.name))]
        matched = sum(_add_up(by_source[source], weight).values())
        if not matched:
            found = f"none of its names, such as {next(iter(unmatched))[:60]!r}, is an operator" if unmatched else ""
            raise OpmatrixError(f"{source}: nothing to weigh by: {found or 'it counts no use of any operator'}.")
        if unmatched:
            _report_unmatched(source, unmatched, matched, weight)
    counts = _add_up((use for uses in by_source.values() for use in uses), weight)
    if weight == "calls":
        _report_swamped(by_source, sum(counts.values()))
    titles = {GITHUB: github.title, MODELS: "current model architectures"}
    title = " and ".join(titles.get(source) or readable(source) for source in sources)
    return Ranking.by_count(title + (" (by labels)" if weight == "labels" else ""), counts)


def _identity(source: str) -> object:
    return source if source in (GITHUB, MODELS) else real_path(Path(source))


def _add_up(uses: Iterable[_Use], weight: str) -> dict[str, float]:
    totals: dict[str, float] = {}
    if weight == "calls":
        for use in uses:
            totals[use.name] = totals.get(use.name, 0) + use.calls
        return totals
    # A model that spells an operator in two ways is still one model.
    models: dict[tuple[str, str], float] = {}
    for use in uses:
        models[use.name, use.label] = max(models.get((use.name, use.label), 0), use.labels)
    for (name, _), count in models.items():
        totals[name] = totals.get(name, 0) + count
    return totals


def _read(source: str, names: Names, github: Ranking) -> Iterator[_Use]:
    if source == GITHUB:
        yield from (_Use(row, github.weight(row), source) for row in github.counts)
    elif source == MODELS:
        from opmatrix.rankings.shipped import load_models_ranking

        for label, architecture in load_models_ranking().architectures.items():
            yield from (_Use(name, calls, label) for name, calls in architecture.calls.items())
    else:
        yield from _read_file(source, names)


def _read_file(source: str, names: Names) -> Iterator[_Use]:
    from opmatrix.tracer.database import is_database

    path = Path(source)
    if not path.exists():
        hint = did_you_mean(source, (GITHUB, MODELS))
        raise OpmatrixError(f"{source}: no such file. --usage takes a file, `{MODELS}` or `{GITHUB}`.{hint}")
    if is_database(path):
        yield from _read_database(path, names)
        return
    entries = _entries(path, source, names)
    for entry in entries:
        if entry.calls is not None:
            yield _Use(entry.name, entry.calls, source, 1 if entry.labels is None else entry.labels)
    # Without counts all weigh the same, even one that is listed as a function and as a method.
    listed = (entry.name for entry in entries if entry.calls is None and not is_metadata(entry.name))
    for name in dict.fromkeys(names.resolve(name) or name for name in listed):
        yield _Use(name, 1, source)


def _entries(path: Path, source: str, names: Names) -> list["Entry"]:
    from opmatrix.rankings import profiler
    from opmatrix.rankings.json_counts import read_json_counts
    from opmatrix.rankings.tables import read_table

    if profiler.is_chrome_trace(path):
        return profiler.read_chrome_trace(path)
    text = read_text(path, "usage file", SIZE_LIMIT)
    if profiler.is_profiler_table(text):
        return profiler.read_profiler_table(text, source)
    if text.lstrip().startswith(("{", "[")) or path.suffix.lower() == ".json":
        return read_json_counts(text, source)
    return read_table(text, source, cache(lambda word: names.resolve(word) is not None))


def _read_database(path: Path, names: Names) -> Iterator[_Use]:
    from opmatrix.tracer.database import read_usage

    usage = read_usage([path])
    with_apis = {each.label for each in usage.calls if each.level == "api" and not is_metadata(each.func)}
    # A helper that is no operator, such as `nn.init.normal_`, is already there as the calls that it made.
    helpers = {name for name in {each.within for each in usage.calls} if name and not names.resolve(name)}
    for each in usage.calls:
        if each.func in helpers:
            continue
        # Where no API was seen, as in TorchScript, the forward ATen operators are the next best thing.
        if each.level == "api" or (each.label not in with_apis and each.phase == "forward" and not each.within):
            yield _Use(each.func, each.count, each.label)
    if usage.notes:
        warn(f"{path}: the trace did not see everything. `opmatrix usage {path}` says what it missed.")


def _report_unmatched(source: str, unmatched: dict[str, float], matched: float, weight: str) -> None:
    total = matched + sum(unmatched.values())
    ordered = sorted(unmatched, key=lambda name: (-unmatched[name], name))
    listed = first_few(
        ordered, _UNMATCHED_TO_LIST, lambda name: f"{one_line(name)[:80]} ({percent(unmatched[name] / total)})"
    )
    warn(
        f"{source}: no operator matches {plural(len(ordered), 'name')}, with {percent(1 - matched / total)} of its "
        f"{weight}. Left out: {listed}."
    )


def _report_swamped(by_source: dict[str, list[_Use]], total: float) -> None:
    shares = {source: sum(use.calls for use in uses) / total for source, uses in by_source.items()}
    for source, share in shares.items():
        if share < _SWAMPED_BELOW:
            warn(
                f"{source} has only {percent(share)} of the calls in the sources, so it hardly counts. "
                "`--weight labels` gives each model an equal say."
            )
