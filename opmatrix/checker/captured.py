"""Checking a `torch.func` call that a program made, with the program's own options."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opmatrix.checker.checked import CheckedModel, Setup
from opmatrix.checker.checking import CheckOptions
from opmatrix.checker.invocation import RANDOMNESS, Plan, PlannedStep, sample_of
from opmatrix.checker.limits import MAX_JACOBIAN
from opmatrix.checker.report import CheckReport
from opmatrix.checker.run import report_on, saved_state
from opmatrix.checker.selection import batch_dims
from opmatrix.internals.tensors import substituted, tensors_in, with_tensors
from opmatrix.model.transforms import Step, composition


class CapturedStep(NamedTuple):
    name: str
    """vmap, grad, vjp, jvp, jacrev, jacfwd or hessian."""
    in_dims: Any = 0
    argnums: int | tuple[int, ...] | None = None
    """By default every argument for vjp and jvp, and else the first."""
    has_aux: bool = False
    randomness: str = "error"
    chunk_size: int | None = None


def check_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    steps: Sequence[CapturedStep],
    *,
    fixes: bool = True,
    polyfill: bool = False,
) -> CheckReport:
    """`steps` are outermost first, and their derivatives are all by the same arguments. No transform may be active."""
    name = composition([step.name for step in steps])
    planned = [
        PlannedStep(Step(part), step.randomness, step.chunk_size)
        for step in steps
        for part in (("jacfwd", "jacrev") if step.name == "hessian" else (step.name,))
    ]
    derivatives = [step for step in steps if step.name != "vmap"]
    drawing = [step.randomness for step in steps if step.name in ("vmap", "jacfwd", "hessian")]
    setup = Setup(min(drawing, key=RANDOMNESS.index, default="error"), rules=("default",) * polyfill)
    # One tensor may be given twice, with two batch dimensions.
    args, kwargs = with_tensors((tuple(args), dict(kwargs)), torch.Tensor.detach)
    with saved_state() as state, torch.set_grad_enabled(bool(derivatives) or torch.is_grad_enabled()):
        checked = CheckedModel(function, args, kwargs, state)
        checked.batch_of_one = False
        checked.has_aux = bool(derivatives) and derivatives[-1].has_aux
        if derivatives:
            checked.choose_wrt(_differentiated(derivatives[-1], args))
        checked.levels = _levels(checked, [step for step in steps if step.name == "vmap"]) or checked.levels
        options = CheckOptions({name: Plan(name, tuple(planned))}, "", MAX_JACOBIAN)
        return report_on(checked, setup, options, fixes, may_guess=False)


def _differentiated(step: CapturedStep, args: Sequence[Any]) -> list[str]:
    usual = range(len(args) if step.name in ("vjp", "jvp") else 1)
    numbers = (step.argnums,) if isinstance(step.argnums, int) else step.argnums or usual
    positions = [number % len(args) for number in numbers]
    return [str(position) for position in positions if tensors_in(args[position])]


def _levels(checked: CheckedModel, vmaps: list[CapturedStep]) -> list[Any]:
    args, kwargs = checked.arguments
    levels: list[Any] = []
    for step in vmaps:
        sample = sample_of(checked.inputs, levels)
        given = step.in_dims if isinstance(step.in_dims, tuple | list) else [step.in_dims] * len(args)
        in_dims = {**dict(enumerate(given)), **dict.fromkeys(kwargs)}
        levels.append(batch_dims(in_dims, substituted(checked.by_name, checked.inputs, sample), sample)[0])
    return levels
