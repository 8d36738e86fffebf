"""Measuring one row: its samples' outcomes, added up for each column."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from msgspec.structs import replace

from opmatrix.engine.call import OutOfMemory, raise_if_out_of_memory
from opmatrix.engine.naming import dtype_name
from opmatrix.model.causes import Cause, Family, Reason, describe_reason
from opmatrix.model.forms import is_form
from opmatrix.model.messages import brief
from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import Measurement, ProbeSettings
from opmatrix.model.transforms import TESTED_TRANSFORMS, Transform, transform_named
from opmatrix.probe.conditions import Conditions
from opmatrix.probe.failures import Failures, Found, size_of
from opmatrix.probe.known_issues import EdgeSearch
from opmatrix.probe.patterns import pattern_runs
from opmatrix.probe.protocol import HANG, RULES_REACHED, Task, Watch, WorkerDied, unmeasured
from opmatrix.probe.sample_run import SampleOutcome, SampleRun, batching_inside
from opmatrix.probe.samples import ProbeSubject, Sample, draw_samples
from opmatrix.probe.subjects import Subjects, variations
from opmatrix.probe.suite import unmet_demands
from opmatrix.probe.ways import Steps

_DEEP_SAMPLES = 3
_WORTH_A_NOTE = (Reason.MODES_DIFFER, Reason.DELIBERATE)


def measure_row(subjects: Subjects, task: Task, settings: ProbeSettings, watch: Watch) -> dict[str, Measurement]:
    try:
        return _measure_row(subjects, task, settings, watch)
    except OutOfMemory:
        return task.unmeasured(Reason.OUT_OF_MEMORY)
    except Exception as error:  # If this ended the worker, the pool would take it for a crash in torch.
        watch.begin("after an error")  # A device that has failed does end the worker here.
        return task.unmeasured(Reason.PROBE_FAILED, brief(error, 160))


@dataclass(frozen=True)
class _Samples:
    runs: list[SampleRun]
    trouble: str
    """Why there are no runs, if there are none."""
    edges: EdgeSearch


def _measure_row(subjects: Subjects, task: Task, settings: ProbeSettings, watch: Watch) -> dict[str, Measurement]:
    conditions: dict[SampleRun, Conditions] = {}
    failures = Failures(conditions.get)
    families = set(Family) - ({Family.SHAPES} if task.keeps_shapes else set())
    with_edges = task.edges and not is_form(task.row) and task.row not in code_patterns()

    @cache
    def samples(differentiates: bool) -> _Samples:
        draw = partial(_sample_runs, task.row, differentiates, settings, watch)
        pattern = code_patterns().get(task.row)
        runs, trouble = (pattern_runs(pattern, settings, watch), "") if pattern else draw(subjects.of(task.row))
        runs += [] if pattern or is_form(task.row) else variations(runs)
        own = Conditions(runs, cache(lambda: draw(subjects.of_models(task.row), "usual form")[0]))
        conditions.update(dict.fromkeys(() if pattern else runs, own))
        # Making edges is costly, so leave out those that no column would try.
        tried = families if differentiates else families - {Family.VALUES, Family.ARGUMENTS}
        bases = (run for run in runs if not run.sample.is_variation and (not differentiates or run.differentiable))
        return _Samples(runs, trouble, EdgeSearch(bases, tried))

    if task.transforms == [RULES_REACHED]:
        reached = {rule for kind in (False, True) for run in samples(kind).runs for rule in run.rules_reached(kind)}
        return {RULES_REACHED: Measurement(rules=tuple(sorted(reached)))}
    found = {}
    for column in map(transform_named, task.transforms):
        own, inside = samples(column.differentiates), batching_inside(column.steps)
        pairs = _outcomes(own.runs, column.steps)
        if inside:  # a failure of the vmap inside a derivative counts, even on a sample with no derivative
            batched = _outcomes(samples(False).runs, inside)
            pairs += [(run, outcome.without_fallbacks()) for run, outcome in batched if outcome.failures]
        cell = _measure_cell(pairs, column, failures) if pairs else unmeasured(Reason.NO_SAMPLES, own.trouble)
        if with_edges:
            at_edges = own.edges.failures(column.steps) + (samples(False).edges.failures(inside) if inside else [])
            rules = tuple(sorted({*cell.rules, *own.edges.rules(column.steps)}))
            issues = (*cell.issues, *failures.issues(at_edges, column.steps, cell.failure))
            cell = replace(cell, edges=True, issues=issues, rules=rules)
            passed = own.edges.passed(column.steps) | (samples(False).edges.passed(inside) if inside else set())
            cell = replace(cell, edges_passed="".join(sorted(passed - {run.edge for _, (run, _) in at_edges})))
        found[column.name] = cell
    if with_edges and not settings.polyfill:
        with contextlib.suppress(WorkerDied):
            watch.begin(f"{task.row}, PyTorch's tests")
            tested = found.keys() & set(TESTED_TRANSFORMS)
            failing = [name for name in tested if (worst := found[name].failure) and worst.cause is not Cause.CRASH]
            for name, unmet in unmet_demands(subjects, task.row, tested, failing).items():
                found[name] = replace(found[name], suite=unmet)
    return found


def _sample_runs(
    row: str,
    differentiates: bool,
    settings: ProbeSettings,
    watch: Watch,
    subjects: Iterable[ProbeSubject],
    label: str = "variant",
) -> tuple[list[SampleRun], str]:
    runs: list[SampleRun] = []
    trouble = f"on {settings.device}"
    for number, subject in enumerate(subjects):
        place = f"{row}, {label} {number}, {'derivatives' if differentiates else 'batching'}"
        try:
            watch.begin(f"{place}, drawing")
            samples = draw_samples(subject, settings, for_derivatives=differentiates)
        except Exception as error:
            raise_if_out_of_memory(error)
            trouble = brief(error, 100)
        except WorkerDied as death:
            trouble = f"drawing them {'hung' if death.ending == HANG else 'ended the process'}"
        else:
            deep = range(len(samples)) if settings.thorough else _deep_samples(samples)
            for index, sample in enumerate(samples):
                run = SampleRun(subject, sample, f"{place}, sample {index}", settings, watch, index in deep, index)
                run.compiles = settings.thorough or index in deep[:1]
                runs.append(run)
    return runs, trouble


def _deep_samples(samples: Sequence[Sample]) -> list[int]:
    """The samples to transform in every way: the smallest that is no scalar, and those with the most tensors."""
    sizes = [size_of(sample) for sample in samples]
    count = 1 if any(sample.parameter_count for sample in samples) else _DEEP_SAMPLES
    full = [index for index, (is_empty, elements, tensors) in enumerate(sizes) if not is_empty and elements > tensors]
    by_size = sorted(full or range(len(samples)), key=sizes.__getitem__)
    richest = sorted(by_size, key=lambda index: (-sizes[index][2], -min(_rank(samples[index]), 3)))
    return list(dict.fromkeys([*richest[:1], *by_size[:1], *richest[len(richest) // 2 :], *richest]))[:count]


def _rank(sample: Sample) -> int:
    return max((tensor.dim() for tensor in sample.first), default=0)


def _outcomes(runs: Sequence[SampleRun], steps: Steps) -> list[tuple[SampleRun, SampleOutcome]]:
    found = []
    for run in runs:
        outcome = run.outcome(steps)
        if outcome.failures or run.covers(steps):
            found.append((run, outcome))
        if outcome.cause in (Cause.TIMEOUT, Cause.CRASH):
            break  # further samples would probably each kill another worker
    return found


def _measure_cell(
    pairs: Sequence[tuple[SampleRun, SampleOutcome]], column: Transform, failures: Failures
) -> Measurement:
    outcomes = [outcome for _, outcome in pairs]
    counts: Counter[Cause | None] = Counter()  # None counts the samples that failed
    found: list[Found] = []
    for run, outcome in pairs:
        failed_runs = outcome.failed_runs if column.forbids_fallback else outcome.failures
        counts[None if failed_runs else outcome.cause] += 1
        found += [(run, failed) for failed in failed_runs]
    unjudged = [(run, outcome) for run, outcome in pairs if outcome.cause is Cause.UNTESTED]
    disputed = [outcome for _, outcome in unjudged if outcome.reason is Reason.NOT_REPRODUCED]
    # Samples with no derivative must not make a Yes while the differentiable ones could not be judged.
    only_constants = counts[Cause.NOT_DIFFERENTIABLE] and not counts[Cause.PASSED]
    in_doubt = bool(disputed or (only_constants and any(run.differentiable for run, _ in unjudged)))
    noted = (
        [outcome for outcome in outcomes if outcome.cause is Cause.TIMEOUT]
        or disputed
        or [outcome for outcome in outcomes if outcome.reason in _WORTH_A_NOTE]
        or [outcome for _, outcome in unjudged]
    )
    notes = Counter((outcome.reason, outcome.detail) for outcome in noted)
    reason, detail = notes.most_common(1)[0][0] if notes else (None, "")
    failure, corners = failures.of_cell(found, column) if found else (None, ())
    kernels = {kernel for _, failed in found for kernel in failed.kernels}
    if failure and failure.kernel and failure.cause is not Cause.WRONG_RESULT:
        kernels.add(failure.kernel)  # the usual call may be none of the samples
    works_somehow = any(one.works_somehow_fast if column.forbids_fallback else one.works_somehow for one in outcomes)
    return Measurement(
        passed=counts[Cause.PASSED],
        failed=counts[None],
        inconclusive=counts[Cause.UNTESTED] + counts[Cause.TIMEOUT],
        not_differentiable=counts[Cause.NOT_DIFFERENTIABLE],
        timed_out=bool(counts[Cause.TIMEOUT]),
        in_doubt=in_doubt,
        dtype="/".join(dict.fromkeys(dtype_name(run.subject.dtype) for run, _ in pairs)),
        kernels=tuple(sorted(kernels)),
        conditions=tuple(sorted({condition for outcome in outcomes for condition in outcome.conditions})),
        note=f"{describe_reason(reason, detail)}." if reason else "",
        reason=reason,
        failure=failure and replace(failure, partial=works_somehow),
        issues=corners,
        types_only=any(outcome.reason is Reason.TYPES_ONLY for outcome in outcomes),
        drops_derivative=any(failed.reason is Cause.NOT_DIFFERENTIABLE for _, failed in found),
        rules=tuple(sorted({rule for outcome in outcomes for rule in outcome.rules})),
    )
