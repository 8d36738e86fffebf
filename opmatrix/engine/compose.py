"""From a transform's name to the problem that it makes of a plain function."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from opmatrix.engine.derivative_steps import Derivative, Grad, Jacfwd, Jacobian, Jacrev, Jvp, Vjp
from opmatrix.engine.problem import BoundStep, Problem
from opmatrix.engine.steps import Compile, Export, Loss, Vmap
from opmatrix.model.transforms import BATCHING_STEPS, Step

Batch = Mapping[int, tuple[Tensor, int]]
_DERIVATIVES: dict[Step, type[Derivative]] = {Step.VJP: Vjp, Step.GRAD: Grad, Step.JVP: Jvp, Step.JACREV: Jacrev}


def bind(step: Step, randomness: str = "error", backend: str = "", wrt: tuple[int, ...] | None = None) -> BoundStep:
    """Any step that needs no batch."""
    if step is Step.JACFWD:
        # The columns of a Jacobian belong to one function only when they share their random numbers.
        return Jacfwd(wrt, "error" if randomness == "error" else "same")
    if step is Step.COMPILE:
        return Compile(backend)
    if step in (Step.LOSS, Step.EXPORT):
        return Loss() if step is Step.LOSS else Export()
    return _DERIVATIVES[step](wrt)


def compose(
    steps: Sequence[Step], plain: Problem, batches: Sequence[Batch] = (), randomness: str = "error", backend: str = ""
) -> Problem:
    """`plain` holds one sample, and `batches` one entry for each batching step, outermost first like the steps.

    An inner batch is the first member of the batch around it.
    """
    problem, remaining = plain, list(batches)
    for step in reversed(steps):
        if step in BATCHING_STEPS:
            problem = Vmap.with_vectors(problem, remaining.pop(), randomness=randomness).apply(problem)
        else:
            problem = bind(step, randomness, backend).apply(problem)
    return problem


def jacobian_entries(problem: Problem) -> int:
    """The size of the largest Jacobian or basis that a run builds, over all its batches; 0 if it builds none."""
    largest = 0
    for level in problem.chain:
        if isinstance(level.step, Vmap):
            largest *= level.step.size
        elif isinstance(level.step, Jacobian) and level.inner:
            largest = max(largest, level.step.entries(level.inner))
    return largest
