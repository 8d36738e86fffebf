"""`opmatrix.check`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from msgspec.structs import replace

from opmatrix.checker import preflight
from opmatrix.checker.findings import OUTCOMES_BEST_FIRST, CheckReport, Outcome, Submodule, TransformResult
from opmatrix.checker.fixes import find_fixes
from opmatrix.checker.limits import MAX_JACOBIAN, OLDEST_TORCH
from opmatrix.checker.session import Session
from opmatrix.checker.state import State
from opmatrix.checker.subject import Setup, Subject
from opmatrix.checker.transforms import DEFAULT_NAMES, TRANSFORMS, parse_names
from opmatrix.model.records import minor_version
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.progress import progress


def check(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    transforms: str | Iterable[str] | None = None,
    *,
    wrt: Literal["parameters", "inputs", "all"] | None = None,
    in_dims: int | Sequence[Any] | Mapping[Any, Any] = 0,
    batch_of_one: bool | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    randomness: Literal["error", "different", "same"] = "error",
    fixes: bool = True,
    max_jacobian: int = MAX_JACOBIAN,
) -> CheckReport:
    """Run transforms on `model(*args, **kwargs)`, and report what blocks each, where, and what fixes it.

    The model, its inputs, the random generators and torch's backend flags are left as they were.

    Args:
        model: A module or a function.
        transforms: Any of grad, vmap, per_sample_grad, jvp, hvp, jacrev, jacfwd, hessian and export, or "all".
            The default is all but the three full Jacobians. One that does not apply is listed as skipped.
        wrt: What derivatives are by. The default is a module's parameters, and a function's floating-point inputs.
        in_dims: The batch dimension of every tensor, or a tuple or dict that gives one, or None, for each argument.
        batch_of_one: Whether a sample keeps its batch dimension. By default it does for a module only.
        loss: From the output to a scalar. The default is the output's `loss`, or else a nonlinear reduction.
        randomness: As for `torch.func.vmap`.
        fixes: Whether to search for fixes.
        max_jacobian: The most entries that jacrev, jacfwd and hessian may build.

    Raises:
        OpmatrixError: The arguments are unusable, or the model fails without any transform.
    """
    if minor_version(torch.__version__) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise OpmatrixError(f"check needs torch {oldest} or later, and this is {torch.__version__}.")
    args = (args,) if isinstance(args, torch.Tensor) else args
    _validate(model, args, kwargs, wrt, randomness)
    names = list(DEFAULT_NAMES) if transforms is None else parse_names(transforms)
    setup = Setup(randomness)
    state = State()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            subject = Subject(model, args, kwargs or {}, state)
            subject.loss = loss or subject.loss
            subject.batch_of_one = subject.batch_of_one if batch_of_one is None else batch_of_one
            subject.choose_wrt(wrt)
            shared = subject.choose_dims(in_dims)
            batching = any(TRANSFORMS[name].batched for name in names if name in TRANSFORMS)
            if shared and batching and any(dim is not None for dim in subject.dims):
                subject.notes.append(f"All samples share these arguments, which lack the batch: {', '.join(shared)}.")
            output, recording = preflight.run_plainly(subject, setup, names, may_guess=batch_of_one is None)
            skipped = {name: why for name in names if (why := preflight.why_not(name, subject, setup, output))}
            names = [name for name in names if name not in skipped]
            if not names:
                raise OpmatrixError(" ".join(f"{name} does not apply: {why}." for name, why in skipped.items()))
            if any(TRANSFORMS[name].of_loss for name in names if name in TRANSFORMS):
                preflight.check_loss(subject, output)
            for name in names:
                preflight.check_size(name, subject, setup, output, max_jacobian)
            return _report(subject, setup, Session(subject, setup, recording), names, skipped, fixes)
    finally:
        state.restore()


def _validate(model: Any, args: Any, kwargs: Any, wrt: Any, randomness: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise OpmatrixError(f"check needs a module or a function, and got {type(model).__name__!r}. Pass an instance.")
    if not isinstance(args, tuple | list):
        raise OpmatrixError(f"args must be a tuple of positional arguments, not a {type(args).__name__}.")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise OpmatrixError(f"kwargs must be a dict of keyword arguments, not a {type(kwargs).__name__}.")
    if wrt not in (None, "parameters", "inputs", "all"):
        raise OpmatrixError(f"wrt is {wrt!r}. The choices are parameters, inputs and all.")
    if randomness not in ("error", "different", "same"):
        raise OpmatrixError(f"randomness is {randomness!r}. The choices are error, different and same.")


def _report(
    subject: Subject, setup: Setup, session: Session, names: list[str], skipped: dict[str, str], search: bool
) -> CheckReport:
    results = {}
    with progress(f"Checking {subject.name}", len(names)) as advance:
        for name in names:
            results[name] = session.result(name)
            advance()
    fixes = find_fixes(subject, setup, results) if search else []
    return CheckReport(
        torch=str(torch.__version__),
        subject=subject.name,
        results={
            name: replace(result, fixes=tuple(fix for fix in fixes if name in fix.mends))
            for name, result in results.items()
        },
        skipped=skipped,
        fixes=tuple(fixes),
        tree=_tree(subject, results, session.exports),
        notes=tuple(subject.notes),
    )


def _tree(subject: Subject, results: Mapping[str, TransformResult], exports: Mapping[str, bool]) -> Submodule:
    types = {"": subject.name} | {name: type(module).__name__ for name, module in subject.places.modules.items()}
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
