"""How a rule is written: a sentence and a small case that show the failure, and functions that mend it.

The case is a call that raises, falls back or gives a wrong result on a torch that needs the rule.

Every rule keeps to four principles, so that it cannot make a result worse:

1. The value is torch's. A rule for a derivative supplies only the derivative (`differentiates`).
2. A batching rule folds the batch into torch's own kernel (`batches`). Where no kernel takes a batch, it puts the call
   in terms of kernels that do (`rewrites`). Either way the operator's own checks run on every call.
3. A rule runs only for the calls that fail. Its `when` decides by the open transforms, the device and the arguments.
4. Rules are installed once, and a block flips a switch. See `install.py`.

A function for an operator gets every argument of the operator's schema, defaults included. It may return
`NotImplemented`, which leaves the call to torch.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.func import grad, jacfwd, jacrev, jvp

from opmatrix.internals import dispatch
from opmatrix.internals.dispatch import Overload
from opmatrix.polyfills import batching, derivatives
from opmatrix.polyfills.calls import batched, batched_innermost, forward_or_second_order

Values = Callable[..., Tensor]
"""Takes sizes, and gives distinct numbers between 0 and 1. It draws no random numbers."""
Case = Callable[[Values], object]


def _values(*shape: int) -> Tensor:
    return (torch.arange(1, prod(shape) + 1, dtype=torch.float32).square() * 0.618 % 1).view(shape)


def case_fails(case: Case, prepare_thread: Callable[[], None] = lambda: None) -> bool:
    """Run a case in a thread of its own, where none of the caller's transforms, modes or autocast is active.

    It runs on the CPU, whatever the caller's device: batching rules and derivative formulas are the same on all. On
    another device it would open a context there, and wait for the autograd thread that the caller may be running on.
    """

    def run() -> bool:
        try:
            return dispatch.falls_back(lambda: case(_values))
        except Exception:
            return True

    with ThreadPoolExecutor(1, initializer=prepare_thread) as pool:
        return pool.submit(run).result()


def expect_equal(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)


def try_forward(function: Callable[[Tensor], Any], x: Tensor) -> None:
    expect_equal(jacfwd(function)(x), jacrev(function)(x))


def try_forward_twice(function: Callable[[Tensor], Any], x: Tensor) -> None:
    expect_equal(jacfwd(jacfwd(function))(x), jacrev(jacrev(function))(x))


def try_jvp(function: Callable[[Tensor], Any], x: Tensor) -> None:
    jvp(function, (x,), (x,))


def try_hvp(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    try_jvp(grad(lambda y: function(y).sum()), x)


def try_vmap(function: Callable[[Tensor], Any], x: Tensor) -> None:
    expect_equal(torch.vmap(function)(x), torch.stack([function(sample) for sample in x]))


def try_vmap_grad(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    try_vmap(grad(lambda y: function(y).sum()), x)


Function = TypeVar("Function", bound=Callable[..., Any])
Condition = Callable[..., object]
"""Takes the operator's arguments, and says whether the call needs the rule."""

REFERENCE_RELEASE = "2.13.0"
"""Every rule's case fails on this release of torch, so there it need not be run."""

RULES: dict[str, "Rule"] = {}
"""All rules by name, in the order of their definition."""


class _Switch:
    """What the open blocks have turned on. It holds for every thread."""

    rules: frozenset[str] = frozenset()
    blocks: tuple[Any, ...] = ()


class _Thread(threading.local):
    runs_a_case = False


switch = _Switch()
_thread = _Thread()


class Replacement(NamedTuple):
    """What a rule does about one operator."""

    rule: "Rule"
    operator: str
    when: Condition
    run: Callable[[Overload, tuple[Any, ...], dict[str, Any]], Any]


class Patch(NamedTuple):
    """What a rule does about one of torch's Python functions, or one method of Tensor."""

    rule: "Rule"
    name: str
    function: Callable[..., Any]
    always: bool
    """Whether it also runs when no transform is open."""
    compiled: bool
    """Whether torch.compile traces it. Otherwise compiled code keeps torch's function."""


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


class Rule:
    """One failure of torch, and what mends it.

    Args:
        name: What users select it by, and what `used` shows.
        failure: A sentence that says what goes wrong without the rule.
        case: A small call that raises, falls back or is wrong on a torch that needs the rule.
        opt_in: Whether it is on only when it is asked for by name.
        family: By default, the name of the module or subpackage that defines it.
        needed_once: For a rule on operators that most programs call. Its kernels slow those calls down, so they are
            installed only once this says that the rule can be needed.
    """

    def __init__(
        self,
        name: str,
        failure: str,
        case: Case,
        *,
        opt_in: bool = False,
        family: str | None = None,
        needed_once: Callable[[], bool] | None = None,
    ) -> None:
        self.name, self.failure, self.case, self.opt_in, self.needed_once = name, failure, case, opt_in, needed_once
        self.module: str = sys._getframe(1).f_globals["__name__"]
        self.family = family or self.module.split(".")[2]
        self.replacements: list[Replacement] = []
        self.python_patches: list[Patch] = []
        self._needed = True if torch.__version__.partition("+")[0] == REFERENCE_RELEASE else None
        RULES[name] = self

    @property
    def is_on(self) -> bool:
        """Whether an open block has selected the rule, and this torch has its failure."""
        if self.name not in switch.rules or _thread.runs_a_case:
            return False
        if self._needed is None:
            self._needed = case_fails(self.case, lambda: setattr(_thread, "runs_a_case", True))
        return self._needed

    def note_use(self) -> None:
        for block in switch.blocks:
            block.ran.add(self.name)

    def _replace(
        self, operators: tuple[str, ...], when: Condition, run: Callable[..., Any]
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.replacements += [Replacement(self, operator, when, partial(run, function)) for operator in operators]
            return function

        return register

    def differentiates(self, *operators: str, when: Condition) -> Callable[[Function], Function]:
        """The function is a formula for the operator. Only its derivatives are used, and the value is the kernel's.

        It returns None for a result that has no derivative. Half precision reaches it as float32.
        """
        return self._replace(operators, when, derivatives.run_with_formula)

    def differentiates_backward(
        self, operator: str, arguments: str, when: Condition = forward_or_second_order
    ) -> Callable[[Function], Function]:
        """Make a backward kernel differentiable, so that the first derivative can stay torch's own.

        The function is a formula for the forward pass. It gets those arguments of the backward kernel that are named in
        `arguments`, and None for any that it lacks. The kernel's results are the gradients of the first of them.
        """

        def register(formula: Function) -> Function:
            run = partial(derivatives.run_backward_with_formula, arguments.split(), formula)
            # It goes before any batching rule, since the kernel that one calls may be outside all transforms.
            self.replacements.insert(0, Replacement(self, operator, when, run))
            return formula

        return register

    def batches(
        self, *operators: str, when: Condition = _always, checked: bool = True, table: bool = False
    ) -> Callable[[Function], Function]:
        """A batching rule: the function gets the operator, then its arguments with the batch first in every tensor.

        With `checked`, the operator also runs on the first sample. That raises its errors about shapes, dtypes and
        options, and gives the results' shapes, dtypes and strides. A kernel that only torch calls does not need it.
        With `table`, the first argument gets no batch if the samples share it, so that a large table is not copied.
        """

        def applies(*args: Any, **kwargs: Any) -> object:
            return batched_innermost(*args, **kwargs) and when(*args, **kwargs)

        run = batching.run_checked_fold if checked else batching.run_fold
        return self._replace(operators, applies, partial(run, table=table))

    def rewrites(
        self, *operators: str, when: Condition = batched, checked_with: Mapping[str, Any] = {}, exact: bool = False
    ) -> Callable[[Function], Function]:
        """The function computes the operator from others that vmap can batch.

        Half precision reaches it as float32, unless it is `exact`, and so only moves or compares numbers.
        The operator is checked as under `batches`. `checked_with` holds arguments that keep that run from drawing
        random numbers.
        """
        return self._replace(operators, when, partial(batching.run_rewritten, checked_with=checked_with, exact=exact))

    def redirects(self, *operators: str, when: Condition = _always) -> Callable[[Function], Function]:
        """The function calls the operator with equivalent arguments, or a near relative that has the same checks."""
        return self._replace(operators, when, lambda function, overload, args, kwargs: function(*args, **kwargs))

    def intercepts(self, *operators: str, when: Condition = _always) -> Callable[[Function], Function]:
        """As `redirects`, for a function that serves several operators. It gets the `Overload` first."""
        return self._replace(operators, when, lambda run, overload, args, kwargs: run(overload, *args, **kwargs))

    def decomposes(self, *operators: str, when: Condition = batched) -> None:
        """For composite operators that work once the transforms see the calls inside them."""
        self.intercepts(*operators, when=when)(batching.run_decomposed)

    def _patch(self, names: tuple[str, ...], always: bool, compiled: bool) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.python_patches += [Patch(self, name, function, always, compiled) for name in names]
            return function

        return register

    def patches(self, *names: str, compiled: bool = False) -> Callable[[Function], Function]:
        """Under a transform, the function stands in for one of torch's, which it gets as its first argument.

        A patch that mends a silently wrong result must be `compiled`, and so be simple enough for Dynamo to trace.
        """
        return self._patch(names, always=False, compiled=compiled)

    def wraps(self, *names: str) -> Callable[[Function], Function]:
        """As `patches`, but also when no transform is open. The function calls `note_use` if it changes anything."""
        return self._patch(names, always=True, compiled=False)
