"""What stands in for vmap, grad, vjp and jvp: the order in which the ways of running a function are tried.

The first run is torch's own, and for code that torch supports it is the only one. If samples disagree on a value, their
vmap splits. If the run fails for a reason that the transforms may be to blame for, the outermost call runs again under
the watcher, as often as that learns something. If it still fails, the call goes to the last resort, and warns.

What a function needed is remembered by its code, so that its next call skips the failures. The last resort is never
remembered, since the next batch may not need it.
"""

import inspect
import textwrap
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix.internals import dispatch, levels
from opmatrix.internals.levels import pytree
from opmatrix.polyfills.patterns import last_resort as plain
from opmatrix.polyfills.patterns import runs
from opmatrix.polyfills.patterns.autograd_calls import inner_autograd, register_buffer, swap_parameters
from opmatrix.polyfills.patterns.fresh import IN_PLACE_METHODS, WatchMode, fresh_tensors, statistics_written_by
from opmatrix.polyfills.patterns.functions import adapted_functions
from opmatrix.polyfills.patterns.last_resort import last_resort
from opmatrix.polyfills.patterns.reads import (
    Draws,
    Split,
    check_shapes,
    combined,
    is_replaying_draws,
    read_and_split,
    run_groups,
    under,
)
from opmatrix.polyfills.patterns.runs import Needs, Stop, thread

_MOST_REMEMBERED = 256
_remembered: dict[Any, Needs] = {}


class RerunnableCall(runs.RunFrame):
    """A call of a transform. `transformed` runs it as torch does, and `plainly` as the last resort does."""

    random = True
    cost = "a run under ordinary autograd"
    options: Any = None
    """What besides the function decides what the call needs."""
    has_inner_calls = False
    inner_calls_fail = False
    """Whether a transform inside this loop has needed the last resort, so that the others need not try."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        super().__init__(arguments)
        self.function = function

    @property
    def may_loop(self) -> bool:  # type: ignore[override]
        return last_resort.is_on

    def transformed(self, function: Callable[..., Any]) -> Any:
        raise NotImplementedError

    def plainly(self) -> Any:
        raise NotImplementedError

    def result(self) -> Any:
        frames = thread.frames
        self.loop_outside: Any = frames[-1] if self.level == 1 and frames and frames[-1].in_loop else None
        self.reruns = self.outer_root is None or self.size is not None
        if self.reruns:
            self.begin(self.arguments)
            self.randoms = (runs.RandomState(self.inputs),) if self.random else ()
        frames.append(self)
        try:
            return self._inner_result() if self.outer_root else self._root_result()
        finally:
            frames.pop()

    def _once(self) -> Any:
        function, needs = self.function, self.root.needs
        if self.level in needs.autograd_levels:
            function = partial(levels.call_with_autograd, function)
        return self.attempt(self.transformed, function)

    def _inner_result(self) -> Any:
        """Errors are left to the root. A vmap whose samples cannot be grouped loops by itself, once it is watched."""
        try:
            return self._once()
        except Stop as stop:
            if not self.takes(stop):
                raise
            if self.root.watcher is None:
                self.root.needs.watched = True
                runs.stop(self.root)
            place, reason = stop.place, stop.reason
        return self.resort(place, reason)

    def _root_result(self) -> Any:
        """Run until one run succeeds on undisturbed state. A `failure` is the place and reason for giving up."""
        if self.loop_outside:
            self.loop_outside.has_inner_calls = True
        if self.loop_outside and self.loop_outside.inner_calls_fail:
            self.needs = Needs()
            return self.resort(("", 0), "")
        # A checkpoint round the call expects each call to save the same tensors, which a failed run adds to.
        may_recall = _remembered and not levels.has_saved_tensors_hooks()
        remembered = _remembered.pop(self._key(), None) if may_recall else None
        self.needs = remembered or Needs()
        while True:
            watched = self.needs.watched or self.notes_reads
            try:
                result = self._watched_once() if watched else self._once()
                if not self.repeated:
                    if self.needs.used:
                        self._remember()
                    return result
                failure = None
            except Stop as stop:
                if not self.takes(stop):
                    raise
                failure = (stop.place, stop.reason) if stop.reason else None
            except Exception as error:
                if self.repeated or (remembered and (self.needs.used or runs.is_mendable(error))):
                    failure = None
                elif not runs.is_mendable(error) or (watched and not last_resort.is_on):
                    raise
                else:
                    failure = runs.place_of(error), _because_of(error)
                if remembered:  # what the last call needed may be wrong for this one
                    self.needs, remembered = Needs(), None
            if failure and watched:
                return self.resort(*failure)
            self.unwatched_run_failed |= not watched
            self.needs.watched |= failure is not None
            self._start_over()

    def _watched_once(self) -> Any:
        try:
            with WatchMode(self) as self.watcher:
                return self._once()
        finally:
            self.watcher = None

    def _start_over(self) -> None:
        self.undo()
        self.has_leaves = False
        for state in self.randoms:
            state.restore()

    def resort(self, place: tuple[str, int], reason: str) -> Any:
        """Run the last resort, and warn."""
        if not last_resort.is_on:
            raise RuntimeError(f'this call needs the rule "last_resort" of polyfill(), because {reason}.')
        last_resort.note_use()
        size, self.size, self.in_loop = self.size, None, True
        if self.loop_outside:
            self.inner_calls_fail = self.loop_outside.inner_calls_fail = True
        started = time.perf_counter()
        while True:
            self._start_over()
            # Only the watcher sees the writes of plain code, and the generators that it draws from.
            with ExitStack() as modes:
                if self.root.watcher is None and (self.state or self.draws_must_agree()):
                    modes.enter_context(WatchMode(self.root))
                try:
                    result = self.attempt(self.plainly)
                except Exception as error:
                    # A transform inside may have left a graph that fails only now.
                    may_help = self.has_inner_calls and not self.inner_calls_fail and runs.is_mendable(error)
                    if not (self.repeated or may_help):
                        raise
                    self.inner_calls_fail |= not self.repeated
                    continue
            if not self.repeated:
                break
        self.size = size
        if not any(frame.in_loop for frame in thread.frames[:-1]) and not self.follows_last_resort():
            plain.warn(place, reason, f"{self.cost}, in {time.perf_counter() - started:.2g} s")
        return result

    def draws_must_agree(self) -> bool:
        return False

    def follows_last_resort(self) -> bool:
        """Whether the function is the pullback of a call that has warned already, as in jacrev."""
        return isinstance(getattr(inspect.unwrap(self.function), "__self__", None), plain.AutogradRun)

    def _key(self) -> Any:
        """Programs make a new closure for each call, so a function is known by its code and that of its wrappers."""
        codes: list[Any] = []
        function = getattr(self.function, "stands_for", self.function)  # as diagnose's recorder does
        while function is not None and len(codes) < 16:
            codes.append(getattr(function, "__code__", None) or type(function))
            function = function.func if isinstance(function, partial) else levels.function_inside(function)
        return type(self), self.options, *codes

    def _remember(self) -> None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        self.needs.used = False
        _remembered[self._key()] = self.needs


def _because_of(error: Exception) -> str:
    return f'of the error "{textwrap.shorten(str(error), 160, placeholder="...") or type(error).__name__}"'


class VmapCall(RerunnableCall):
    def __init__(self, original: Any, function: Any, size: int, in_dims: Any, flat_args: Any, rest: Any, kwargs: Any):
        super().__init__(function, flat_args)
        self.original, self.size, self.in_dims, self.kwargs = original, size, in_dims, kwargs
        self.spec, self.out_dims, self.randomness = rest
        self.whole_size, self.options, self.random = size, tuple(in_dims), self.randomness != "error"
        self.recording: Any = None
        """For the loop of jacfwd: the one run of its function, or False while that is under way."""

    @property
    def cost(self) -> str:  # type: ignore[override]
        return f"a loop over {self.whole_size} samples in place of one batched run"

    def transformed(self, function: Callable[..., Any]) -> Any:
        def run(flat_args: list[Any], size: int) -> Any:
            return self.original(
                function, size, self.in_dims, flat_args, self.spec, self.out_dims, self.randomness, **self.kwargs
            )

        # Draws that an outer group replays cannot be made again, so they are recorded at once.
        draws = Draws() if self.randomness == "different" and is_replaying_draws() else None
        try:
            return self.attempt(under(draws, run), self.arguments, self.whole_size)
        except Stop as stop:
            if stop.groups is None or not self.takes(stop):
                raise
            split = Split(stop.groups, stop.place, draws)
        read_and_split.note_use()
        with ExitStack() as modes:
            if self.root.watcher is None:
                self.unwatched_run_failed = True
                if not levels.is_derivative(self.function):
                    modes.enter_context(WatchMode(self.root))
            rows, results = run_groups(self, run, self.in_dims, self.randomness, split)
        order = torch.tensor([row for group in rows for row in group], device="cpu").argsort()

        def join(parts: list[Tensor], dim: int) -> Tensor:
            check_shapes({tuple(part.select(dim, 0).shape) for part in parts})
            return torch.cat(parts, dim).index_select(dim, order.to(parts[0].device))

        return combined(results, self.out_dims, join)

    def plainly(self) -> Any:
        def call(flat_args: list[Any]) -> Any:
            return self.function(*pytree.tree_unflatten(flat_args, self.spec), **self.kwargs)

        self.recording = None
        return plain.loop(self, call, self.whole_size, self.in_dims, self.out_dims, self.randomness)

    def draws_must_agree(self) -> bool:
        return bool(self.randomness == "same")


class DerivativeCall(RerunnableCall):
    def __init__(self, original: Any, plainly: Any, function: Any, arguments: Any, args: Any, kwargs: Any) -> None:
        super().__init__(function, arguments)
        self.original, self.last_resort, self.args, self.kwargs = original, plainly, args, kwargs

    def transformed(self, function: Callable[..., Any]) -> Any:
        return self.original(function, *self.args, **self.kwargs)

    def plainly(self) -> Any:
        if self.level > 1:  # as under functionalize, or in a backward pass on a device's own thread
            raise RuntimeError("ordinary autograd cannot stand in for a transform while another is open")
        return self.last_resort(self.function, *self.args, **self.kwargs)


def vmap(original: Any, function: Any, size: int, in_dims: Any, flat_args: Any, /, *rest: Any, **kwargs: Any) -> Any:
    return VmapCall(original, function, size, in_dims, flat_args, rest, kwargs).result()


def grad(original: Any, function: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    rest = (argnums, has_aux, args, kwargs)
    if plain.is_running():  # for one sample, ordinary autograd is the quicker
        return plain.grad_and_value(function, *rest)
    return DerivativeCall(original, plain.grad_and_value, function, (args, kwargs), rest, {}).result()


def vjp(original: Any, function: Any, /, *primals: Any, **options: Any) -> Any:
    call = DerivativeCall(original, plain.vjp, function, primals, primals, options)
    call.returns_pullback = True
    output, pullback, *aux = call.result()
    can_run_again = call.level == 1 and not (call.in_loop or call.state or call.written_inputs())
    return output, _Pullback(call, output, pullback) if can_run_again else pullback, *aux


class _Pullback:
    """vjp has returned before its backward pass runs. If that fails, the last resort must run the function again."""

    def __init__(self, call: DerivativeCall, output: Any, pullback: Callable[..., Any]) -> None:
        self.call, self.output, self.pullback = call, output, pullback

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.call
        try:
            return self.pullback(*args, **kwargs)
        except Exception as error:
            may_help = last_resort.is_on and not call.in_loop and runs.is_mendable(error)
            if not may_help or dispatch.depth() or call.written_inputs():
                raise
            random = call.randoms[0].now()
            thread.frames.append(call)
            try:
                output, pullback, *_ = call.resort(runs.place_of(error), "its backward pass failed")
            finally:
                thread.frames.pop()
                random.restore()
            pairs = zip(pytree.tree_leaves(output), pytree.tree_leaves(self.output), strict=True)
            if not all(torch.allclose(new, old, equal_nan=True) for new, old in pairs):
                raise  # what the function uses has changed since
        self.pullback = pullback
        return pullback(*args, **kwargs)


def jvp(original: Any, function: Any, /, primals: Any, tangents: Any, argnums: Any, **options: Any) -> Any:
    strict, has_aux = options.get("strict", False), options["has_aux"]
    outer: Any = thread.frames[-1] if plain.is_running() else None
    if isinstance(outer, VmapCall) and outer.recording is not False and levels.is_column_of_jacfwd(outer.function):
        # One run of the function serves every column of a Jacobian, unless each is to draw its own numbers.
        recording, outer.recording = outer.recording, False
        recording = recording or plain.AutogradRun(function, primals, argnums, has_aux)
        outer.recording = None if outer.randomness == "different" else recording
        return plain.jvp(recording, tangents, strict, has_aux)

    def plainly(function: Any, *_: Any, **__: Any) -> Any:
        return plain.jvp(plain.AutogradRun(function, primals, argnums, has_aux), tangents, strict, has_aux)

    return DerivativeCall(
        original, plainly, function, (primals, tangents), (primals, tangents, argnums), options
    ).result()


def in_place_method(original: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if thread.frames:
        runs.note_write(tensor)
        if kwargs:
            runs.note_generator(kwargs.get("generator"))
        try:
            return original(tensor, *args, **kwargs)
        except RuntimeError as error:
            # The user's code might catch this, and go on as it would not in a loop.
            root = thread.frames[-1].root
            helps = root.watcher is None or (last_resort.is_on and root.watcher is levels.top_function_mode())
            if helps and "vmap" in str(error) and runs.is_mendable(error):
                runs.stop(root, reason=_because_of(error))
            raise
    return original(tensor, *args, **kwargs)


def norm_with_statistics(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for statistic in statistics_written_by(original.__name__, args, kwargs) if thread.frames else ():
        runs.note_write(statistic)
    return original(*args, **kwargs)


def operator_with_writes(original: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    for target in runs.tensors_of(levels.declared_writes(operator, args, kwargs)) if thread.frames else ():
        runs.note_write(target)
    return original(operator, *args, **kwargs)


def script_call(original: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript runs no Python, so its writes show only afterwards, in the versions of its tensors."""
    if not thread.frames:
        return original(script, *args, **kwargs)
    tensors = runs.tensors_of([args, kwargs, levels.buffers_of_script(script)])
    versions = [levels.version_of(tensor) for tensor in tensors]
    try:
        return original(script, *args, **kwargs)
    finally:
        for tensor, version in zip(tensors, versions, strict=True):
            if levels.version_of(tensor) != version:
                runs.note_write(tensor, has_happened=True)


def draw(*args: Any, generator: torch.Generator | None = None, **options: Any) -> Any:
    runs.note_generator(generator or next((arg for arg in args if isinstance(arg, torch.Generator)), None))
    return NotImplemented


_FACTORIES = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
_DRAWS = (
    *(f"{name}.generator" for name in _FACTORIES),
    *("randint.low_generator", "randint_like.low_generator_dtype"),
    *(f"normal.{mean}_{spread}" for mean in ("Tensor", "float") for spread in ("Tensor", "float")),
    *("bernoulli", "bernoulli.p", "multinomial", "poisson", "binomial", *levels.GAMMA_DRAWS),
)

# Each rule that can run a function again needs the frames, and must hear of writes and draws.
for _rule in (read_and_split, fresh_tensors, adapted_functions, inner_autograd, last_resort):
    _rule.wraps(dispatch.FLAT_VMAP)(vmap)
    _rule.wraps(levels.SWAP_PARAMETERS)(swap_parameters)
    _rule.wraps("torch.nn.Module.register_buffer")(register_buffer)
    _rule.wraps(levels.GRAD)(grad)
    _rule.wraps(dispatch.VJP)(vjp)
    _rule.wraps(levels.JVP)(jvp)
    _rule.wraps(*(f"torch.Tensor.{name}" for name in sorted(IN_PLACE_METHODS)))(in_place_method)
    _rule.wraps("torch.nn.functional.batch_norm", "torch.nn.functional.instance_norm")(norm_with_statistics)
    _rule.wraps(levels.CUSTOM_OPERATOR_CALL)(operator_with_writes)
    _rule.wraps(*levels.SCRIPT_CALLS)(script_call)
for _rule in (read_and_split, last_resort):
    _rule.redirects(*_DRAWS)(draw)
