"""What `--usage` gives: the ranking, the forms of the calls in a trace, and what is measured of each form."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.faults import failures_behind
from opmatrix.model.forms import Form, parse_form, shipped_forms
from opmatrix.model.matrix import CallGroup, Row
from opmatrix.model.names import Names
from opmatrix.model.ranking import GITHUB, MODELS, Ranking
from opmatrix.model.records import Measurement, Measurements
from opmatrix.model.rule import CellRule
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support
from opmatrix.project.settings import Settings

MOST_REPLAYS = 2000
"""The least used forms beyond this many take their operators' cells."""

UsedForms = dict[str, dict[str, float]]
"""Weights, by row and then by a form's key."""
Replay = Callable[[Mapping[str, Sequence[str]]], Measurements]


class MeasuredForm(Struct, frozen=True):
    """One way of calling a row's operator, as a trace saw it."""

    call: str
    weight: float
    measurements: dict[str, Measurement]
    polyfilled: dict[str, Measurement] = {}


def chosen_ranking(settings: Settings, names: Names, built_in: Ranking) -> Ranking:
    """The ranking that `--usage` and `--weight` ask for. `built_in` is what `github`, or no source, stands for."""
    if not settings.has_own_usage and settings.weight == "calls":
        return built_in
    from opmatrix.rankings.sources import load_ranking

    return load_ranking(settings.usage, settings.weight, names, built_in)


class _Count(Struct, frozen=True):
    label: str
    api: str
    key: str
    """The key of a form. If it is empty, this counts all calls of the API."""
    calls: int


def used_forms(settings: Settings, names: Names) -> UsedForms | None:
    """The weight of each form that the traces hold, or None if no source is a trace.

    Under `--weight labels`, each model adds 1 to an operator, and its forms share that in proportion to their calls.
    """
    if not settings.has_own_usage:
        return None
    from opmatrix.tracer.database import is_database

    files = (Path(source) for source in settings.usage if source not in (GITHUB, MODELS))
    databases = [path for path in files if is_database(path)]
    if not databases and MODELS not in settings.usage:
        return None
    resolve = cache(names.resolve)
    counts = [*(_traced(databases) if databases else ()), *(_shipped() if MODELS in settings.usage else ())]
    totals: Counter[tuple[str, str | None]] = Counter()
    for count in counts:
        if not count.key:
            totals[count.label, resolve(count.api)] += count.calls
    used: UsedForms = {}
    for count in counts:
        if count.key and (row := resolve(count.api)) and (total := totals[count.label, row]):
            weights = used.setdefault(row, {})
            weights[count.key] = weights.get(count.key, 0) + count.calls / (total if settings.weight == "labels" else 1)
    return used


def _traced(databases: Sequence[Path]) -> Iterator[_Count]:
    from opmatrix.tracer.database import read_usage

    usage = read_usage(databases, forms=True)
    yield from (_Count(calls.label, calls.func, "", calls.count) for calls in usage.calls if calls.level == "api")
    yield from (_Count(calls.label, calls.func, calls.example, calls.count) for calls in usage.forms)


def _shipped() -> Iterator[_Count]:
    from opmatrix.rankings.sources import load_models_ranking

    for label, architecture in load_models_ranking().architectures.items():
        yield from (_Count(label, api, "", calls) for api, calls in architecture.calls.items())
    for form in shipped_forms():
        yield from (_Count(label, form.api, form.key, calls) for label, calls in form.calls.items())


def measured_forms(
    used: UsedForms,
    names: Names,
    columns: Sequence[str],
    known: Measurements,
    polyfilled: Measurements,
    replay: Replay | None,
) -> dict[str, list[MeasuredForm]]:
    """Each row's forms with their measurements.

    A stored measurement in `known` or `polyfilled` serves every call with the same signature. For any other form,
    `replay` runs the smallest call that was seen.
    """
    examples: dict[str, tuple[str, Form]] = {}
    weights: dict[str, float] = {}
    for row, forms in used.items():
        for key, weight in forms.items():
            if (form := parse_form(key)) and names.resolve(form.api) == row:
                signature = form.signature
                weights[signature] = weights.get(signature, 0) + weight
                if signature not in examples or form.elements < examples[signature][1].elements:
                    examples[signature] = row, form
    known_keys = {form.signature: key for key in known if (form := parse_form(key))} if examples else {}
    lacking = {
        examples[signature][1].key: missing
        for signature in sorted(weights, key=lambda signature: -weights[signature])[:MOST_REPLAYS]
        if (missing := [column for column in columns if column not in known.get(known_keys.get(signature, ""), ())])
    }
    fresh = replay(lacking) if replay and lacking else {}
    found: dict[str, list[MeasuredForm]] = {}
    for signature, (row, form) in examples.items():
        key, replayed = known_keys.get(signature, ""), fresh.get(form.key, {})
        with_rules = {**polyfilled.get(key, {}), **{name: cell for name, cell in replayed.items() if cell.rules}}
        measurements = {**known.get(key, {}), **replayed}
        found.setdefault(row, []).append(MeasuredForm(form.describe(), weights[signature], measurements, with_rules))
    return found


def call_groups(row: Row, rule: CellRule, forms: Sequence[MeasuredForm]) -> dict[str, tuple[CallGroup, ...]]:
    """Decide each traced form by its own measurements and the row's exemptions, and group the forms by their faults."""
    found: dict[str, dict[Hashable, CallGroup]] = {}
    total = max(row.weight, sum(form.weight for form in forms))
    for form in sorted(forms, key=lambda form: -form.weight):
        measurements, polyfilled = {row.name: form.measurements}, {row.name: form.polyfilled}
        form_rule = replace(rule, evidence="measured", measurements=measurements, polyfilled=polyfilled)
        for transform in row.cells:
            cell = form_rule.cell(row.name, transform_named(transform))
            if cell.measurement and cell.verdict.support is not Support.UNKNOWN:
                groups = found.setdefault(transform, {})
                key = frozenset(failures_behind(row, transform, cell)), cell.verdict.by_design, cell.polyfills
                group = groups.get(key) or CallGroup(0, cell, form.call)
                groups[key] = replace(group, fraction=group.fraction + form.weight / total)
    return {transform: tuple(groups.values()) for transform, groups in found.items()}
