"""Measuring one row: its samples' outcomes, added up for each column."""

from collections import Counter
from collections.abc import Sequence

from opmatrix.engine.naming import dtype_name
from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause
from opmatrix.model.messages import brief
from opmatrix.model.records import Failure, Measurement, ProbeSettings
from opmatrix.model.transforms import TRANSFORMS, Transform
from opmatrix.probe.outcome import Finding, Outcome, Status
from opmatrix.probe.posing import Posed
from opmatrix.probe.runners import SampleRun
from opmatrix.probe.samples import draw_samples
from opmatrix.probe.subjects import Subjects
from opmatrix.probe.watch import HANG, Casualty, Watch

_CALL_WIDTH = 300


def measure_row(
    subjects: Subjects, row: str, transforms: Sequence[str], settings: ProbeSettings, watch: Watch
) -> dict[str, Measurement]:
    found = {}
    for differentiates in (False, True):
        columns = [TRANSFORMS[name] for name in transforms if TRANSFORMS[name].differentiates == differentiates]
        if columns:
            runs, trouble = _sample_runs(subjects, row, differentiates, settings, watch)
            for column in columns:
                found[column.name] = _measure_cell(runs, column, trouble, watch)
    return found


def _sample_runs(
    subjects: Subjects, row: str, differentiates: bool, settings: ProbeSettings, watch: Watch
) -> tuple[list[SampleRun], str]:
    runs: list[SampleRun] = []
    trouble = f"it has no samples for {settings.device}"
    for number, subject in enumerate(subjects.of(row)):
        place = f"{row}, variant {number}, {'derivatives' if differentiates else 'batching'}"
        try:
            watch.begin(f"{place}, drawing")
            samples = draw_samples(subject, for_derivatives=differentiates, thorough=settings.thorough)
        except Exception as error:
            trouble = f"its samples cannot be drawn ({brief(error, 100)})"
        except Casualty as casualty:
            trouble = f"drawing its samples {'hung' if casualty.fate == HANG else 'ended the process'}"
        else:
            runs += [
                SampleRun(subject, sample, f"{place}, sample {index}", settings.device, watch)
                for index, sample in enumerate(samples)
            ]
    return runs, trouble


def _outcomes(runs: Sequence[SampleRun], column: Transform) -> list[tuple[SampleRun, Outcome]]:
    found = []
    for run in runs:
        outcome = run.outcome(column.runner)
        found.append((run, outcome))
        if outcome.status is Status.TIMED_OUT or any(each.cause is Cause.CRASH for each in outcome.findings):
            break  # each further one would cost a worker
    return found


def _measure_cell(runs: Sequence[SampleRun], column: Transform, trouble: str, watch: Watch) -> Measurement:
    outcomes = _outcomes(runs, column)
    counts: Counter[Status] = Counter()
    findings: list[tuple[SampleRun, Finding]] = []
    for run, outcome in outcomes:
        own = [each for each in outcome.findings if column.forbids_fallback or each.cause is not Cause.FALLBACK]
        counts[Status.FAILED if own else outcome.status] += 1
        findings += [(run, finding) for finding in own]
    doubts = [(run, outcome) for run, outcome in outcomes if outcome.status is Status.INCONCLUSIVE]
    disputes = [outcome for _, outcome in doubts if outcome.is_disputed]
    notes = Counter(outcome.note for outcome in disputes or [outcome for _, outcome in doubts])
    # A constant sample does not speak for differentiable ones that could not be judged.
    unjudged = (
        counts[Status.NOT_DIFFERENTIABLE]
        and not counts[Status.PASSED]
        and any(run.was_differentiated for run, _ in doubts)
    )
    note = notes.most_common(1)[0][0] + "." if counts[Status.INCONCLUSIVE] else "" if outcomes else trouble + "."
    partial = any(each.works_somehow_fast if column.forbids_fallback else each.works_somehow for _, each in outcomes)
    return Measurement(
        passed=counts[Status.PASSED],
        failed=counts[Status.FAILED],
        inconclusive=counts[Status.INCONCLUSIVE] + counts[Status.TIMED_OUT],
        not_differentiable=counts[Status.NOT_DIFFERENTIABLE],
        timed_out=bool(counts[Status.TIMED_OUT]),
        in_doubt=bool(disputes or unjudged),
        dtype="/".join(dict.fromkeys(dtype_name(run.subject.dtype) for run in runs)),
        kernels=tuple(sorted({kernel for _, finding in findings for kernel in finding.kernels})),
        conditions=tuple(sorted({condition for _, outcome in outcomes for condition in outcome.conditions})),
        note="A sample ran past the time limit; --timeout raises it." if counts[Status.TIMED_OUT] else note,
        failure=_simplest_failure(findings, partial, f"{column.name}, reproducing", watch) if findings else None,
    )


def _simplest_failure(
    findings: Sequence[tuple[SampleRun, Finding]], partial: bool, stage: str, watch: Watch
) -> Failure:
    def rank(pair: tuple[SampleRun, Finding]) -> tuple[object, ...]:
        run, finding = pair
        assert isinstance(run.posed, Posed)
        return FAILURES_WORST_FIRST.index(finding.cause), not finding.kernels, run.posed.size

    ranked = sorted(findings, key=rank)
    run, finding = ranked[0]
    call, script = "", ""
    try:
        watch.begin(f"{run.subject.row}, {stage}")
        for other_run, other in ranked:
            if other.cause is finding.cause and (script := other.repro()):
                run, finding = other_run, other
                break
        call = brief(run.describe(), _CALL_WIDTH)
    except (Exception, Casualty):
        pass  # the failure stands without its script
    return Failure(finding.cause, finding.message, call, run.subject.variant, script, partial)
