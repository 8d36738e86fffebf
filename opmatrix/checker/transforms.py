"""The transforms that `check` runs, each written as a user would write it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, func

from opmatrix.checker.problem import Problem
from opmatrix.engine.nested import tensors_in
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.text import comma_separated

EXPORT = "export"


def _all(problem: Problem) -> tuple[int, ...]:
    return tuple(range(len(problem.wrt)))


def _copies(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A function that writes to its argument writes to the tangent too, and the references need both as they were."""
    return tuple(each.clone() for each in tensors)


def _grad(problem: Problem) -> Any:
    return func.grad(problem.loss_at, _all(problem))(*_copies(problem.primals))


def _vmap(problem: Problem) -> Any:
    def one(*tensors: Tensor) -> list[Tensor]:
        return tensors_in(problem.function(list(tensors)))

    return func.vmap(one, tuple(problem.dims), randomness=problem.randomness)(*problem.tensors)


def _per_sample_grad(problem: Problem) -> Any:
    def one(*tensors: Tensor) -> Any:
        gradient = func.grad(lambda primals: problem.loss(problem.at(primals, tensors)))
        return gradient([tensors[index] for index in problem.wrt])

    detached = [each.detach() for each in problem.tensors]
    return func.vmap(one, tuple(problem.dims), randomness=problem.randomness)(*detached)


def _jvp(problem: Problem) -> Any:
    return func.jvp(problem.outputs_at, _copies(problem.primals), _copies(problem.tangents))


def _hvp(problem: Problem) -> Any:
    return func.jvp(func.grad(problem.loss_at, _all(problem)), _copies(problem.primals), _copies(problem.tangents))[1]


def _jacrev(problem: Problem) -> Any:
    return func.jacrev(problem.outputs_at, _all(problem))(*_copies(problem.primals))


def _one_draw(problem: Problem) -> str:
    """The columns of a Jacobian belong to one function only when they share their random numbers."""
    return "error" if problem.randomness == "error" else "same"


def _jacfwd(problem: Problem) -> Any:
    return func.jacfwd(problem.outputs_at, _all(problem), randomness=_one_draw(problem))(*_copies(problem.primals))


def _hessian(problem: Problem) -> Any:
    # This is `torch.func.hessian`, which does not pass `randomness` on.
    gradient = func.jacrev(problem.loss_at, _all(problem))
    return func.jacfwd(gradient, _all(problem), randomness=_one_draw(problem))(*_copies(problem.primals))


class Transform(NamedTuple):
    name: str
    apply: Callable[[Problem], Any]
    batched: bool = False
    reverse: bool = False
    forward: bool = False
    of_loss: bool = False
    entries: Callable[[int, int], int] | None = None
    """For a full Jacobian: the size of the largest matrix that it builds, from the numbers of inputs and outputs."""

    @property
    def differentiates(self) -> bool:
        return self.reverse or self.forward


TRANSFORMS = {
    each.name: each
    for each in (
        Transform("grad", _grad, reverse=True, of_loss=True),
        Transform("vmap", _vmap, batched=True),
        Transform("per_sample_grad", _per_sample_grad, batched=True, reverse=True, of_loss=True),
        Transform("jvp", _jvp, forward=True),
        Transform("hvp", _hvp, reverse=True, forward=True, of_loss=True),
        Transform("jacrev", _jacrev, reverse=True, entries=lambda ins, outs: outs * max(ins, outs)),
        Transform("jacfwd", _jacfwd, forward=True, entries=lambda ins, outs: ins * max(ins, outs)),
        Transform("hessian", _hessian, reverse=True, forward=True, of_loss=True, entries=lambda ins, _: ins * ins),
    )
}
NAMES = (*TRANSFORMS, EXPORT)
DEFAULT_NAMES = (*(name for name, each in TRANSFORMS.items() if each.entries is None), EXPORT)


def parse_names(given: str | Iterable[str]) -> list[str]:
    values = [given] if isinstance(given, str) else given
    words = [word.lower().replace("-", "_") for word in comma_separated(map(str, values))]
    names = [name for word in words for name in {"all": NAMES, "default": DEFAULT_NAMES}.get(word, [word])]
    choices = f"The choices are {', '.join(NAMES)}, default and all."
    for name in names:
        if name not in NAMES:
            raise OpmatrixError(f"check has no transform {name!r}.{did_you_mean(name, NAMES)} {choices}")
    if not names:
        raise OpmatrixError(f"no transform to check. {choices}")
    return list(dict.fromkeys(names))
