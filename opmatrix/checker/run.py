"""`opmatrix.check`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import torch
from msgspec.structs import replace

from opmatrix.checker import preflight
from opmatrix.checker.checked import CheckedModel, Setup
from opmatrix.checker.checking import CheckOptions, TransformChecker
from opmatrix.checker.findings import OUTCOMES_BEST_FIRST, Fix, Outcome, Submodule, TransformResult
from opmatrix.checker.fixes import find_fixes
from opmatrix.checker.invocation import RANDOMNESS, Plan
from opmatrix.checker.limits import MAX_JACOBIAN, parse_names
from opmatrix.checker.memory import explaining_out_of_memory, release_memory
from opmatrix.checker.patching import patched
from opmatrix.checker.places import ModelExit
from opmatrix.checker.report import CheckReport
from opmatrix.checker.selection import batch_dims
from opmatrix.checker.state import SavedState
from opmatrix.internals.instruments import without_compiling
from opmatrix.model.transforms import Step
from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.terminal import progress
from opmatrix.system.text import comma_separated

on_stage: ContextVar[Callable[[str], object]] = ContextVar("on_stage", default=str)
"""Told what is about to run, such as `under vmap`."""


def check(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    transforms: str | Iterable[str] | None = None,
    *,
    wrt: str | Iterable[str] | None = None,
    in_dims: int | Sequence[Any] | Mapping[Any, Any] = 0,
    batch_of_one: bool | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    randomness: Literal["error", "different", "same"] = "error",
    fixes: bool = True,
    max_jacobian: int = MAX_JACOBIAN,
    polyfill: bool = False,
    compile_backend: str | None = None,
) -> CheckReport:
    """Run transforms on `model(*args, **kwargs)`, and report what blocks each, where, and what fixes it.

    The model, its inputs, the random generators and torch's backend flags are left as they were.

    Args:
        model: A module or a function.
        transforms: Names such as "jacrev" and "ensemble", expressions such as "vmap(hessian)", or "all". The default
            is grad, vmap, per_sample_grad, jvp, hvp and export. One that does not apply is listed as skipped.
        wrt: What derivatives are by: "parameters", "inputs", "all", or globs of arguments' and parameters' names.
            The default is a module's parameters, and a function's floating-point inputs.
        in_dims: The batch dimension of every tensor, or a tuple or dict that gives one, or None, for each argument.
        batch_of_one: Whether a sample keeps its batch dimension. By default it does for a module only.
        loss: From the output to a scalar. The default is the output's `loss`, or else a nonlinear reduction.
        randomness: As for `torch.func.vmap`.
        fixes: Whether to search for fixes.
        max_jacobian: The most entries that a transform with a full Jacobian may build.
        polyfill: Whether to run everything under `opmatrix.polyfill()`.
        compile_backend: The backend of the step `compile`. The default is torch's own.

    Raises:
        OpmatrixError: The arguments are unusable, the model fails without any transform, or memory runs out.
    """
    args = (args,) if isinstance(args, torch.Tensor) else args
    _validate(model, args, kwargs, randomness)
    plans = {name: Plan.named(name) for name in parse_names("default" if transforms is None else transforms)}
    if compile_backend and any(Step.COMPILE in plan.steps for plan in plans.values()):
        _validate_backend(compile_backend)
    with saved_state() as state, torch.inference_mode(False), torch.enable_grad():
        checked = CheckedModel(model, args, kwargs or {}, state)
        checked.loss = loss
        checked.batch_of_one = checked.batch_of_one if batch_of_one is None else batch_of_one
        checked.choose_wrt(comma_separated(map(str, [wrt] if isinstance(wrt, str | int) else wrt or ())))
        checked.levels[0], shared = batch_dims(in_dims, checked.by_name, checked.inputs)
        setup = Setup(randomness, rules=("default",) * polyfill)
        vmaps = max(plan.batching.count(Step.VMAP) for plan in plans.values())
        if shared and vmaps and checked.has_batch:
            checked.notes.append(f"All samples share these arguments, which lack the batch: {', '.join(shared)}.")
        options = CheckOptions(plans, compile_backend or "", max_jacobian)
        return report_on(checked, setup, options, fixes, may_guess=batch_of_one is None)


def _validate(model: Any, args: Any, kwargs: Any, randomness: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise OpmatrixError(f"check needs a module or a function, and got {type(model).__name__!r}. Pass an instance.")
    if not isinstance(args, tuple | list):
        raise OpmatrixError(f"args must be a tuple of positional arguments, not a {type(args).__name__}.")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise OpmatrixError(f"kwargs must be a dict of keyword arguments, not a {type(kwargs).__name__}.")
    if randomness not in RANDOMNESS:
        raise OpmatrixError(f"randomness is {randomness!r}. The choices are error, different and same.")


def _validate_backend(backend: str) -> None:
    if isinstance(backend, str) and backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise OpmatrixError(f"torch.compile has no backend {backend!r}.{suggest_choices(backend, known)}")


@contextlib.contextmanager
def saved_state() -> Iterator[SavedState]:
    """The block in which a user's code runs."""
    preflight.require_recent_torch("check")
    state, process, end_process = SavedState(), os.getpid(), os._exit

    def refuse_exit(status: int) -> None:
        if os.getpid() != process:  # a forked worker
            end_process(status)
        raise ModelExit(f"the model called os._exit({status})")

    try:
        with patched(os, "_exit", refuse_exit), explaining_out_of_memory("before any transform"):
            yield state
    finally:
        state.restore(thorough=True)


@contextlib.contextmanager
def _stage(text: str) -> Iterator[None]:
    on_stage.get()(text)
    with explaining_out_of_memory(text):
        yield
    release_memory()


def report_on(checked: CheckedModel, setup: Setup, options: CheckOptions, fixes: bool, may_guess: bool) -> CheckReport:
    checker = TransformChecker(checked, setup, options)
    with _stage("without any transform"), without_compiling():
        output, mixing = preflight.run_plainly(checked, setup, list(options.plans.values()), may_guess)
        skipped = {
            name: why for name, plan in options.plans.items() if (why := preflight.why_not(plan, checked, output))
        }
        plans = [plan for name, plan in options.plans.items() if name not in skipped]
        if not plans:
            reasons = [f"{name} does not apply: {why}." for name, why in skipped.items()]
            raise OpmatrixError(" ".join([*reasons, *checked.notes]))
        if checked.loss and any(plan.of_loss for plan in plans):
            preflight.check_loss(checked, output)
        del output
        for plan in plans:
            preflight.check_size(checker, plan)
    results = {}
    with progress(f"Checking {checked.name}", len(plans)) as advance:
        for plan in plans:
            with _stage(f"under {plan.name}"):
                result = checker.result(plan.name)
                notes = (mixing,) if mixing and Step.VMAP in plan.steps else ()
                cost = checker.cost(plan.name) if result.outcome == "fallback" else None
                results[plan.name] = replace(result, notes=result.notes + notes, cost=cost)
            advance()
    with _stage("in the search for fixes (--no-fixes skips it)"):
        found = find_fixes(checker, results) if fixes else []
        results = {name: _with_fixes(name, result, found) for name, result in results.items()}
    return CheckReport(
        torch=str(torch.__version__),
        subject=checked.name,
        results=results,
        skipped=skipped,
        fixes=tuple(fix for fix, _ in found),
        tree=_tree(checked, results, checker.exports),
        notes=tuple(checked.notes),
    )


def _with_fixes(name: str, result: TransformResult, found: list[tuple[Fix, TransformChecker]]) -> TransformResult:
    cost = result.cost
    if cost and (fixed := next((checker for fix, checker in found if name in fix.mends), None)):
        cost = replace(cost, fixed_seconds=fixed.cost(name, with_loop=False).seconds)
    return replace(result, cost=cost, fixes=tuple(fix for fix, _ in found if name in (*fix.mends, *fix.removes)))


def _tree(checked: CheckedModel, results: Mapping[str, TransformResult], exports: Mapping[str, bool]) -> Submodule:
    types = {"": checked.name} | {name: type(module).__name__ for name, module in checked.places.modules.items()}
    children: dict[str, list[str]] = {name: [] for name in types}
    for name in list(types)[1:]:
        parent = name.rpartition(".")[0]
        children[parent if parent in types else ""].append(name)
    own: dict[str, list[tuple[str, Outcome]]] = {name: [] for name in types}
    for transform, result in results.items():
        for blocker in result.blockers:
            for name in blocker.modules or ("",):
                own[name].append((transform, blocker.outcome))

    def node(name: str, parent_exports: bool | None) -> Submodule:
        exported = exports.get(name, parent_exports or None)
        below = tuple(node(child, exported) for child in children[name])
        found = [*own[name], *(pair for child in below for pair in child.blocks.items())]
        worst = dict(sorted(found, key=lambda pair: OUTCOMES_BEST_FIRST.index(pair[1])))
        blocks = {transform: worst[transform] for transform in results if transform in worst}
        return Submodule(name, types[name], blocks, False if blocks.get("export") == "raises" else exported, below)

    return node("", None)
