"""`torch.export`, and the descent that finds every submodule to blame when it fails.

A call that export traced inside its parent is settled by that. Only calls that the failed export never reached are
exported alone, each with its own recorded arguments.
"""

import contextlib
import copy
import io
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from opmatrix.checker.blame import blocker_of, operator_at
from opmatrix.checker.calls import CollectedCalls, Collector, OperatorCall, Origin, signature
from opmatrix.checker.places import Places, enter
from opmatrix.checker.replay import error_of, kernel_behind, watch
from opmatrix.checker.subject import CheckedModel, Holder, Setup
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import FailedRun, Judgement, Observation, inconclusive, observe
from opmatrix.engine.problem import Result
from opmatrix.engine.steps import Export
from opmatrix.internals.instruments import without_compiling
from opmatrix.internals.tensors import attributes, distinct_tensors, substituted, tensors_in
from opmatrix.model.causes import Reason
from opmatrix.model.checks import EXPORT, Blocker
from opmatrix.model.messages import brief
from opmatrix.model.transforms import transform_named
from opmatrix.system.terminal import progress


@contextlib.contextmanager
def quiet_compiler() -> Iterator[None]:
    """A failing export or compile prints its partial graph, and logs the error that it is about to raise."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _export(module: nn.Module, args: Any, kwargs: Any, places: Places) -> Observation:
    with quiet_compiler():
        return watch(lambda: enter(torch.export.export, (module, tuple(args), kwargs), {"strict": False}), places)


def run_export(subject: CheckedModel, setup: Setup) -> Observation:
    subject.call(setup).reset()
    return _export(subject.module, *subject.fresh_arguments(), subject.places)


def judge_export(subject: CheckedModel, setup: Setup, program: Any) -> Judgement:
    call = subject.call(setup, transform_named(EXPORT))
    args, kwargs = subject.fresh_arguments()
    seen = observe(lambda: tuple(tensor.detach().clone() for tensor in tensors_in(program.module()(*args, **kwargs))))
    if seen.error:
        return inconclusive(Reason.NO_REFERENCE, f"the exported program did not run: {brief(seen.error)}")
    with quiet_compiler(), without_compiling():
        return Judge()(Export().apply(call.plain(is_random=subject.is_random)), Result(seen.value))


@dataclass(eq=False)
class _ModuleCall:
    module: Any
    arguments: Any = None
    constants: set[int] = field(default_factory=set)
    """The tensors among the arguments whose values export knows while it traces the parent."""
    first_step: int = 0
    last_step: int = 0
    children: list["_ModuleCall"] = field(default_factory=list)

    def descendants(self) -> Iterator["_ModuleCall"]:
        for child in self.children:
            yield child
            yield from child.descendants()


@contextlib.contextmanager
def _hooks(modules: list[nn.Module], before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in dict.fromkeys(modules):
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                stack.enter_context(module.register_forward_hook(after))
        yield


def _frozen(value: Any, copies: dict[int, Any]) -> Any:
    """Arguments as they are now. Objects such as attention caches change during the call."""
    tensors = distinct_tensors(value)
    for tensor in tensors:
        copies[id(tensor)] = tensor.detach().clone()
    if any(attributes(arg) for arg in (*value[0], *value[1].values()) if not isinstance(arg, Tensor)):
        with contextlib.suppress(Exception):
            return copy.deepcopy(value, dict(copies))
    return substituted(value, tensors, [copies[id(tensor)] for tensor in tensors])


def _export_error(call: OperatorCall) -> FailedRun | None:
    holder = Holder(lambda *tensors: tensors_in(call([tensor.clone() for tensor in tensors])), {})
    return (
        None if observe(lambda: holder(*call.tensors)).error else error_of(_export(holder, call.tensors, {}, Places()))
    )


class Descent:
    def __init__(self, subject: CheckedModel, setup: Setup) -> None:
        self._subject = subject
        self._call = subject.call(setup)
        self._cleared: set[int] = set()
        """The recorded steps that some export got past."""
        self._failures: list[tuple[FailedRun, _ModuleCall]] = []
        self.exports: dict[str, bool] = {}

    def blockers(self, error: FailedRun) -> list[Blocker]:
        root, calls = self._collect()
        subject = self._subject
        waiting = self._follow(root, calls, lambda: _export(subject.module, *subject.fresh_arguments(), subject.places))
        tried = set()
        with progress("Exporting submodules", sum(1 for _ in root.descendants())) as advance:
            while waiting:
                call = waiting.pop(0)
                key = (id(call.module), signature(call.arguments), len(call.constants))
                if key not in tried:
                    tried.add(key)
                    waiting = self._alone(call, calls) + waiting
                advance()
        self.exports[""] = False
        found = [self._blocker(error, root, calls, observed=True)]
        found += [self._blocker(failure, call, calls, observed=False) for failure, call in self._failures]
        return found + self._replayed(calls, {(one.module, one.where) for one in found})

    def _collect(self) -> tuple[_ModuleCall, CollectedCalls]:
        collector = Collector(self._subject)
        steps = collector.calls.steps
        stack = [_ModuleCall(self._subject.target)]

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            copies: dict[int, Any] = {}
            with collector.paused():
                call = _ModuleCall(module, _frozen((args, kwargs), copies), first_step=len(steps))
                for tensor in distinct_tensors((args, kwargs)):
                    if tensor.numel() == 1 and not collector.origin(tensor) & Origin.VARIABLE:
                        call.constants.add(id(copies[id(tensor)]))
            stack[-1].children.append(call)
            stack.append(call)

        def after(module: nn.Module, args: Any, output: Any) -> None:
            while len(stack) > 1:  # more than once, when the model caught an error of a child's
                call = stack.pop()
                call.last_step = len(steps)
                if call.module is module:
                    break

        # `collect` resets the model first, which would remove hooks that were added before it.
        def function(*tensors: Tensor) -> Any:
            with _hooks(list(self._subject.places.modules.values()), before, after):
                return self._call(tensors)

        calls = collector.collect(replace(self._call, function=function))
        stack[0].last_step = len(steps)
        return stack[0], calls

    def _alone(self, call: _ModuleCall, calls: CollectedCalls) -> list[_ModuleCall]:
        """Export one call. Only its tensors become inputs and outputs, so no type that holds them can be at fault."""
        held = distinct_tensors(call.arguments)
        inputs = [tensor.clone() for tensor in held if id(tensor) not in call.constants]
        known = {
            id(tensor): (tensor.tolist(), tensor.dtype, tensor.device)
            for tensor in held
            if id(tensor) in call.constants
        }

        def function(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            constants = {
                key: torch.tensor(value, dtype=dtype, device=device) for key, (value, dtype, device) in known.items()
            }
            values = [constants[id(tensor)] if id(tensor) in constants else next(given) for tensor in held]
            args, kwargs = substituted(call.arguments, held, values)
            return tensors_in(call.module(*args, **kwargs))

        holder = Holder(function, {"": call.module})
        outer = _ModuleCall(holder, first_step=call.first_step, last_step=call.last_step, children=[call])
        waiting = self._follow(outer, calls, lambda: _export(holder, inputs, {}, self._subject.places), alone=True)
        return call.children if call in waiting else waiting

    def _follow(
        self, outer: _ModuleCall, calls: CollectedCalls, export: Callable[[], Observation], alone: bool = False
    ) -> list[_ModuleCall]:
        """Export with hooks that tell how far it got, and return the outermost calls that it did not reach."""
        module_calls = list(outer.descendants())
        entered: Counter[int] = Counter()
        running: list[tuple[int, int]] = []

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            entered[id(module)] += 1
            running.append((id(module), entered[id(module)]))

        def after(module: nn.Module, args: Any, output: Any) -> None:
            while running and running.pop()[0] != id(module):
                pass

        self._call.reset()
        with _hooks([call.module for call in module_calls], before, after):
            error = error_of(export())
        numbers: Counter[int] = Counter()
        failing, unreached = [], []
        for call in module_calls:
            numbers[id(call.module)] += 1
            if numbers[id(call.module)] > entered[id(call.module)]:
                unreached.append(call)
                continue
            fails = error is not None and (id(call.module), numbers[id(call.module)]) in running
            name = self._subject.places.name_of(call.module)
            if name is not None:
                self.exports[name] = self.exports.get(name, True) and not fails
            if fails:
                failing.append(call)
            else:
                self._cleared.update(range(call.first_step, call.last_step))
        if error is not None and (failing or not alone):
            span = range(outer.first_step, outer.last_step)
            stop = next((step for step in span if calls.steps[step][1] == error.place.site), None)
            self._cleared.update(range(outer.first_step, stop or 0))
            if alone:
                self._failures.append((error, failing[-1]))
        lost = {id(child) for call in unreached for child in call.children}
        return [call for call in unreached if id(call) not in lost and call.first_step not in self._cleared]

    def _blocker(self, failure: FailedRun, call: _ModuleCall, calls: CollectedCalls, observed: bool) -> Blocker:
        site = failure.place.site if failure.place.site.line else self._subject.places.definition(call.module)
        operator = operator_at(failure, calls)
        same = (made for made, place in calls.steps if place == site and made.operator == operator)
        behind = next(same, None)
        kernel = kernel_behind(behind, failure.reason) if behind else None
        return blocker_of(failure, EXPORT, site, operator, observed, kernel)

    def _replayed(self, calls: CollectedCalls, blamed: set[Any]) -> list[Blocker]:
        """Later blockers in a forward that failed: values handed to Python, and operators from outside torch."""
        errors: dict[OperatorCall, FailedRun | None] = {}
        found = []
        for step, (call, site) in enumerate(calls.steps):
            may_fail = call in calls.without_tensors or call.custom or (call.operator or "").startswith("ops.")
            varies = any(origin & Origin.VARIABLE for origin in call.origins)
            if not may_fail or not varies or step in self._cleared or (site.module, str(site.line)) in blamed:
                continue
            if call not in errors:
                errors[call] = _export_error(call)
            if error := errors[call]:
                found.append(blocker_of(error, EXPORT, site, call.operator, False, kernel_behind(call, error.reason)))
        return found
