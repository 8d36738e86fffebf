"""`opmatrix.check`."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import torch
from msgspec.structs import replace

from opmatrix.checker import preflight
from opmatrix.checker.fixes import can_add_polyfill, find_fixes, with_polyfill_advice
from opmatrix.checker.places import ModelExit
from opmatrix.checker.runs import TransformRunner
from opmatrix.checker.state import SavedState
from opmatrix.checker.subject import CheckedModel, Setup, batch_dims
from opmatrix.internals.instruments import without_compiling
from opmatrix.internals.lookup import patched
from opmatrix.model.checks import (
    EXPORT,
    MAX_JACOBIAN,
    OUTCOMES_BEST_FIRST,
    Fix,
    Outcome,
    Submodule,
    TransformResult,
    parse_names,
)
from opmatrix.model.transforms import RANDOMNESS, Step, transform_named
from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.terminal import progress
from opmatrix.system.text import comma_separated
from opmatrix.views.checks import CheckReport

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

    The model runs many times, each time on a copy of its Python state. It, its inputs, the random generators and
    torch's backend flags are left as they were.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        >>> report = opmatrix.check(model, (torch.randn(3, 4),), transforms="grad,vmap")
        >>> report["grad"].outcome, report["vmap"].outcome
        ('works', 'raises')
        >>> report.fixes[0].title
        'Pass randomness="different"'

    Args:
        model: A module or a function.
        args: Its positional arguments, with a whole batch in each batched tensor. One tensor needs no tuple.
        kwargs: Its keyword arguments.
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

    Returns:
        A report that holds a result for each transform's name, and prints as the command's output.

    Raises:
        OpmatrixError: The arguments are unusable, the model fails without any transform, or memory runs out.
    """
    args = (args,) if isinstance(args, torch.Tensor) else args
    _validate(model, args, kwargs, randomness)
    names = parse_names("default" if transforms is None else transforms)
    chosen = {name: transform_named(name).with_options(backend=compile_backend or "") for name in names}
    if compile_backend and any(Step.COMPILE in transform.steps for transform in chosen.values()):
        _validate_backend(compile_backend)
    preflight.require_recent_torch("check")
    preflight.check_room_for_copy(model)
    with protecting(SavedState()) as state, torch.enable_grad():
        subject = CheckedModel(model, args, kwargs or {}, state)
        subject.loss = loss
        subject.batch_of_one = subject.batch_of_one if batch_of_one is None else batch_of_one
        subject.choose_wrt(comma_separated(map(str, [wrt] if isinstance(wrt, str | int) else wrt or ())))
        subject.in_dims[0], shared = batch_dims(in_dims, subject.by_name, subject.inputs)
        if shared and subject.has_batch and any(Step.VMAP in transform.steps for transform in chosen.values()):
            subject.notes.append(f"All samples share these arguments, which lack the batch: {', '.join(shared)}.")
        runner = TransformRunner(subject, Setup(randomness, ("default",) if polyfill else ()), chosen, max_jacobian)
        return report_on(runner, fixes, may_guess=batch_of_one is None)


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
def protecting(state: SavedState) -> Iterator[SavedState]:
    """The block in which a user's code runs. It cannot end the process, and `state` is restored after it."""
    process, end_process = os.getpid(), os._exit

    def refuse_exit(status: int) -> None:
        if os.getpid() != process:  # a forked worker
            end_process(status)
        raise ModelExit(f"the model called os._exit({status})")

    try:
        with (
            patched(os, "_exit", refuse_exit),
            preflight.explaining_out_of_memory("before any transform"),
            torch.inference_mode(False),
        ):
            yield state
    finally:
        state.restore()


@contextlib.contextmanager
def _stage(text: str) -> Iterator[None]:
    on_stage.get()(text)
    with preflight.explaining_out_of_memory(text):
        yield
    preflight.release_memory()


def report_on(runner: TransformRunner, fixes: bool, may_guess: bool = False, exhaustive: bool = True) -> CheckReport:
    """With `may_guess`, a sample is passed the other way if it fails. `exhaustive` is as for `find_fixes`."""
    subject, asked = runner.subject, runner.transforms
    with _stage("without any transform"), without_compiling():
        output, mixing = preflight.run_plainly(subject, runner.setup, list(asked.values()), may_guess)
        skipped = {name: why for name in asked if (why := preflight.why_not(asked[name], subject, output))}
        transforms = {name: transform for name, transform in asked.items() if name not in skipped}
        if not transforms:
            reasons = [f"{name} does not apply: {why}." for name, why in skipped.items()]
            raise OpmatrixError(" ".join([*reasons, *subject.notes]))
        if subject.loss and any(transform.of_loss for transform in transforms.values()):
            preflight.check_loss(subject, output)
        del output
        for transform in transforms.values():
            preflight.check_size(runner, transform)
    results = {}
    with progress(f"Checking {subject.name}", len(transforms)) as advance:
        for name, transform in transforms.items():
            with _stage(f"under {name}"):
                result = runner.result(name)
                notes = (mixing,) if mixing and Step.VMAP in transform.steps else ()
                cost = runner.cost(name) if result.outcome == "fallback" and not result.in_a_loop else None
                results[name] = replace(result, notes=result.notes + notes, cost=cost)
            advance()
    with _stage("in the search for fixes (--no-fixes skips it)"):
        found = find_fixes(runner, results, exhaustive) if fixes else []
        results = {name: _with_fixes(name, result, found) for name, result in results.items()}
    if can_add_polyfill(runner.setup):
        results |= {name: with_polyfill_advice(name, results[name], fixes) for name in results if name != EXPORT}
    return CheckReport(
        torch=str(torch.__version__),
        subject=subject.name,
        results=results,
        skipped=skipped,
        fixes=tuple(fix for fix, _ in found),
        tree=_tree(subject, results, runner.exports),
        notes=tuple(subject.notes),
    )


def _with_fixes(name: str, result: TransformResult, found: list[tuple[Fix, TransformRunner]]) -> TransformResult:
    cost = result.cost
    if cost and (fixed := next((runner for fix, runner in found if name in fix.mends), None)):
        cost = replace(cost, fixed_seconds=fixed.cost(name, with_loop=False).seconds)
    return replace(result, cost=cost, fixes=tuple(fix for fix, _ in found if name in (*fix.mends, *fix.removes)))


def _tree(subject: CheckedModel, results: Mapping[str, TransformResult], exports: Mapping[str, bool]) -> Submodule:
    types = {"": subject.name} | {name: type(module).__name__ for name, module in subject.places.modules.items()}
    children: dict[str, list[str]] = {name: [] for name in types}
    for name in list(types)[1:]:
        parent = name.rpartition(".")[0]
        children[parent if parent in types else ""].append(name)
    own: dict[str, list[tuple[str, Outcome]]] = defaultdict(list)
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
