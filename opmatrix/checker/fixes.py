"""The remedies that `check` knows, and the search among them.

The polyfill is tried first, against everything. Each other remedy is tried against what still blocks the model once the
earlier ones are in place. A fix is a set of remedies that does better than any part of itself.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from msgspec.structs import replace

from opmatrix.checker.runs import TransformRunner
from opmatrix.checker.subject import Setup
from opmatrix.model.advice import polyfill_advice
from opmatrix.model.causes import Cause
from opmatrix.model.checks import EXPORT, OLDEST_TORCH_WITH_POLYFILL, OUTCOMES_BEST_FIRST, Blocker, Fix, TransformResult
from opmatrix.model.records import minor_version
from opmatrix.model.transforms import Step
from opmatrix.system.terminal import progress

MAX_TRIALS = 40
_rank = OUTCOMES_BEST_FIRST.index
Results = Mapping[str, TransformResult]


class Remedy(NamedTuple):
    name: str
    title: str
    changes: str
    """What the model does differently with it."""
    imports: str = ""
    statement: str = ""
    context: str = ""
    """With the two before it, the code that a user pastes."""
    switches_off: tuple[str, ...] = ()
    randomness: str = ""


POLYFILL = Remedy(
    "polyfill",
    "use opmatrix.polyfill()",
    "Under a transform its rules run in place of torch's own code, and may call your function more than once.",
    imports="import opmatrix",
    context="opmatrix.polyfill()",
)
_MATH_ATTENTION = Remedy(
    "math_attention",
    "use the math attention backend",
    "Attention builds its whole score matrix, which takes more time and memory on long sequences.",
    imports="from torch.nn.attention import SDPBackend, sdpa_kernel",
    context="sdpa_kernel(SDPBackend.MATH)",
    switches_off=("flash_sdp", "mem_efficient_sdp", "cudnn_sdp"),
)
_NO_FAST_PATH = Remedy(
    "no_fast_path",
    "turn off the transformer fast path",
    "Transformer layers in eval mode run unfused, and slower, throughout the process.",
    statement="torch.backends.mha.set_fastpath_enabled(False)",
    switches_off=("fast_path",),
)
_NO_MKLDNN = Remedy(
    "no_mkldnn",
    "turn off mkldnn",
    "Convolutions and recurrent layers on the CPU use slower kernels throughout the process.",
    statement="torch.backends.mkldnn.enabled = False",
    switches_off=("mkldnn",),
)
_NO_CUDNN = Remedy(
    "no_cudnn",
    "turn off cuDNN",
    "Convolutions and recurrent layers on CUDA use slower kernels throughout the process.",
    statement="torch.backends.cudnn.enabled = False",
    switches_off=("cudnn_enabled",),
)
_VMAP = 'vmap = functools.partial(torch.func.vmap, randomness="{}")  # use this in place of torch.func.vmap'
_JACFWD = (
    '\njacfwd = functools.partial(torch.func.jacfwd, randomness="same")  # a Hessian is jacfwd(torch.func.jacrev(f))'
)


def _randomness(mode: str, jacobians: bool) -> Remedy:
    changes = "Every sample gets the same noise." if mode == "same" else "Each sample draws its own random numbers."
    code = _VMAP.format(mode) + (_JACFWD if jacobians else "")
    return Remedy(f"randomness_{mode}", f'pass randomness="{mode}"', changes, "import functools", code, randomness=mode)


def _remedies_for(blocker: Blocker, runner: TransformRunner) -> Iterator[Remedy]:
    """What may help against a blocker that appeared under this runner's setup."""
    names, randomness = f"{blocker.operator} {blocker.kernel}", runner.setup.randomness
    if blocker.cause is Cause.RANDOMNESS and randomness != "same":
        jacobians = any(Step.JACFWD in transform.steps for transform in runner.transforms.values())
        yield _randomness("different" if randomness == "error" else "same", jacobians)
    if blocker.cause is Cause.FAST_PATH:
        yield _NO_FAST_PATH
    if blocker.topic == "cudnn":
        yield _NO_CUDNN
    if "scaled_dot_product" in names:
        yield _MATH_ATTENTION
    if "mkldnn" in names:
        yield _NO_MKLDNN


def can_add_polyfill(setup: Setup) -> bool:
    return not setup.rules and minor_version(torch.__version__) >= OLDEST_TORCH_WITH_POLYFILL


class _Trial(NamedTuple):
    remedies: tuple[Remedy, ...]
    runner: TransformRunner
    results: Results

    @property
    def key(self) -> frozenset[Remedy]:
        return frozenset(self.remedies)

    @property
    def changes_meaning(self) -> bool:
        return any(remedy.randomness == "same" for remedy in self.remedies)

    @property
    def solves(self) -> bool:
        return not self.changes_meaning and all(result.outcome == "works" for result in self.results.values())


def find_fixes(runner: TransformRunner, results: Results, exhaustive: bool) -> list[tuple[Fix, TransformRunner]]:
    """The fixes that remove some blocker, best first. Unless `exhaustive`, one that removes all is enough."""
    start = _Trial((), runner, results)
    best = _best(_search(start, exhaustive))
    return sorted(((_as_fix(trial, start), trial.runner) for trial in best), key=lambda pair: _order(pair[0]))


def _order(fix: Fix) -> tuple[int, ...]:
    left = sum(map(len, fix.remaining.values()))
    return (
        fix.changes_meaning,
        sum(map(_rank, fix.outcomes.values())),
        left,
        POLYFILL.name not in fix.remedies,
        len(fix.remedies),
    )


def _search(start: _Trial, exhaustive: bool) -> list[_Trial]:
    trials = {start.key: start}
    pending = [(start, remedies) for remedies in _extensions(start)]
    is_blocked = any(result.blockers for name, result in start.results.items() if name != EXPORT)
    if is_blocked and can_add_polyfill(start.runner.setup):
        pending.insert(0, (start, (POLYFILL,)))
    while level := pending[: MAX_TRIALS - len(trials)]:
        pending = []
        with progress("Trying fixes", len(level)) as advance:
            for parent, remedies in level:
                key = frozenset(remedies)
                is_needless = any(other.solves and (other.key < key or not exhaustive) for other in trials.values())
                if key not in trials and not is_needless:
                    trial = trials[key] = _try(remedies, start)
                    # These two may need a second remedy before they show any effect.
                    leads_on = remedies[-1] is POLYFILL or remedies[-1].randomness
                    if leads_on or _obstacles(trial.results) != _obstacles(parent.results):
                        pending += [(trial, wider) for wider in _extensions(trial)]
                advance()
    return list(trials.values())


def _try(remedies: tuple[Remedy, ...], start: _Trial) -> _Trial:
    base = start.runner.setup
    setup = Setup(
        randomness=next((remedy.randomness for remedy in remedies if remedy.randomness), base.randomness),
        rules=("default",) if POLYFILL in remedies else base.rules,
        switches_off=tuple(name for remedy in remedies for name in remedy.switches_off),
    )
    runner, results = start.runner.with_setup(setup), dict(start.results)
    for name, before in start.results.items():
        # Export is slow, and only a switch can change it.
        if name != EXPORT or (setup.switches_off and runner.export_outcome() != before.outcome):
            results[name] = runner.result(name)
    return _Trial(remedies, runner, results)


def _extensions(trial: _Trial) -> Iterator[tuple[Remedy, ...]]:
    """The trial's remedies with one more. One kind of randomness takes the place of another."""
    for blocker in (blocker for result in trial.results.values() for blocker in result.blockers):
        for remedy in _remedies_for(blocker, trial.runner):
            yield (*(kept for kept in trial.remedies if not (kept.randomness and remedy.randomness)), remedy)


def _obstacles(results: Results) -> object:
    return {
        name: {(one.lines, one.modules, one.message) for one in result.blockers} for name, result in results.items()
    }


def _mends(old: TransformResult, new: TransformResult) -> bool:
    return new.outcome in ("works", "fallback") and _rank(new.outcome) < _rank(old.outcome)


def _removes(old: TransformResult, new: TransformResult) -> int:
    is_comparable = old.outcome == new.outcome and not new.in_a_loop
    return max(len(old.blockers) - len(new.blockers), 0) if is_comparable else 0


def _improves(old: _Trial, new: _Trial) -> bool:
    return any(_mends(was, new.results[name]) or _removes(was, new.results[name]) for name, was in old.results.items())


def _best(trials: list[_Trial]) -> list[_Trial]:
    """The trials that improve on each part of themselves, and are no part of another that does as well everywhere."""
    useful = [trial for trial in trials[1:] if all(_improves(part, trial) for part in trials if part.key < trial.key)]

    def supersedes(whole: _Trial, part: _Trial) -> bool:
        return part.key < whole.key and not _improves(whole, part) and whole.changes_meaning <= part.changes_meaning

    return [trial for trial in useful if not any(supersedes(other, trial) for other in useful)]


def _as_fix(trial: _Trial, start: _Trial) -> Fix:
    before, after, remedies = start.results, trial.results, trial.remedies
    drift = "" if trial.changes_meaning else trial.runner.difference_from(start.runner)
    *others, last = (remedy.title for remedy in remedies)
    title = f"{', '.join(others)} and {last}" if others else last
    return Fix(
        remedies=tuple(remedy.name for remedy in remedies),
        title=title[0].upper() + title[1:],
        code=_as_code(remedies),
        outcomes={name: result.outcome for name, result in after.items()},
        mends=tuple(name for name in after if _mends(before[name], after[name])),
        breaks=tuple(name for name in after if _rank(after[name].outcome) > _rank(before[name].outcome)),
        changes=(*(remedy.changes for remedy in remedies), *filter(None, [drift])),
        changes_meaning=trial.changes_meaning or bool(drift),
        rules=tuple(trial.runner.rules_used) if POLYFILL in remedies else (),
        remaining={name: result.blockers for name, result in after.items() if result.blockers},
        removes={name: count for name in after if (count := _removes(before[name], after[name]))},
        in_a_loop=tuple(name for name, result in after.items() if result.in_a_loop),
    )


def _as_code(remedies: tuple[Remedy, ...]) -> str:
    imports = {"import torch", *(remedy.imports for remedy in remedies if remedy.imports)}
    blocks = ["\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))]
    blocks += [remedy.statement for remedy in remedies if remedy.statement]
    if contexts := [remedy.context for remedy in remedies if remedy.context]:
        blocks.append(f"with {', '.join(contexts)}:\n    ...  # run the transform here")
    return "\n\n".join(blocks)


def with_polyfill_advice(name: str, result: TransformResult, searched: bool) -> TransformResult:
    """Name the polyfill first for each blocker that it removed. Without a search, go by what the advice table knows."""
    fixes = [fix for fix in result.fixes if POLYFILL.name in fix.remedies]

    def advised(blocker: Blocker) -> Blocker:
        left = [(other.cause, other.kernel) for fix in fixes[:1] for other in fix.remaining.get(name, ())]
        removed = fixes and (blocker.cause, blocker.kernel) not in left and blocker.cause is not Cause.RANDOMNESS
        first = polyfill_advice(blocker.topic, tried=searched) if removed or not searched else ()
        return replace(blocker, advice=(*first, *blocker.advice))

    return replace(result, blockers=tuple(map(advised, result.blockers)))
