"""Turning rules on and off."""

import inspect
import pkgutil
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from opmatrix.internals import dispatch
from opmatrix.internals.lookup import find
from opmatrix.polyfills.install import StandIn, function_like, install_rules
from opmatrix.polyfills.rule import RULES, Rule, switch
from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.package import LOADING

Function = TypeVar("Function", bound=Callable[..., Any])


class polyfill:
    """Make operators and code patterns work under function transforms. Outside a transform nothing changes.

    Use it in a `with` statement, as a decorator, or for the whole process with `polyfill().enable()`. Rules are on in
    every thread while any block is open.

    Args:
        rules: Names of rules or families. None means the default ones, which "default" also names. A minus sign
            leaves one out, as in `polyfill("default", "-last_resort")`.

    Example:
        >>> lstm, x = torch.nn.LSTM(4, 4), torch.randn(5, 2, 4)
        >>> with opmatrix.polyfill() as block:
        ...     output, tangent = torch.func.jvp(lambda x: lstm(x)[0], (x,), (x,))
        >>> block.used
        ('recurrent',)
    """

    def __init__(self, *rules: str) -> None:
        for name in rules:
            if not isinstance(name, str):
                raise OpmatrixError(
                    f"polyfill() takes names of rules, not a {type(name).__name__}. "
                    'Write polyfill("attention", "recurrent"), or @polyfill() with its parentheses.'
                )
        self.rules, self._names = _select(rules)
        self.ran: set[str] = set()

    @property
    def used(self) -> tuple[str, ...]:
        """The rules that have run while this was on."""
        return tuple(name for name in self.rules if name in self.ran)

    def enable(self) -> "polyfill":
        with LOADING:
            before = switch.blocks
            try:
                _switch((*before, self))
            except BaseException:
                _switch(before)
                raise
        return self

    def disable(self) -> None:
        """Undo one `enable()`."""
        with LOADING:
            if self in switch.blocks:
                position = switch.blocks.index(self)
                _switch(switch.blocks[:position] + switch.blocks[position + 1 :])

    def __enter__(self) -> "polyfill":
        return self.enable()

    def __exit__(self, *error: object) -> None:
        self.disable()

    def __call__(self, function: Function) -> Function:
        """Turn the rules on whenever the function's body runs, also if it is a generator or a coroutine."""
        return cast(Function, wraps(function)(_decorated(self, function)))

    def __repr__(self) -> str:
        return f"<polyfill: {len(self.rules)} rules, {'on' if self in switch.blocks else 'off'}>"


def active_rules() -> tuple[str, ...]:
    """The rules of the blocks that are open now."""
    return tuple(sorted(switch.rules))


@contextmanager
def suspended() -> Iterator[None]:
    """Close the open blocks for a while."""
    with ExitStack() as stack:
        for block in switch.blocks:
            block.disable()
            stack.callback(block.enable)
        yield


@cache
def all_rules() -> dict[str, Rule]:
    """Every rule by its name."""
    with LOADING:
        for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
            package = import_module(f"{__package__}.{module.name}")
            for inner in pkgutil.iter_modules(getattr(package, "__path__", [])):
                import_module(f"{package.__name__}.{inner.name}")
    return RULES


@lru_cache(maxsize=256)
def _select(names: tuple[str, ...]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Takes names of rules and families, and "default". An opt-in rule is selected only by its own name."""
    if find("torch.library.get_kernel") is None:
        raise OpmatrixError(f"polyfill() needs torch 2.9 or later, and this is torch {torch.__version__}.")
    rules = all_rules().values()
    chosen: set[str] = set()
    for word in names if any(word[:1] != "-" for word in names) else ("default", *names):
        name = word.removeprefix("-")
        found = {
            rule.name for rule in rules if name == rule.name or (name in ("default", rule.family) and not rule.opt_in)
        }
        if not found:
            choices = dict.fromkeys(("default", *sorted(rule.family for rule in rules), *sorted(RULES)))
            raise OpmatrixError(f"unknown polyfill rule {name!r}.{suggest_choices(name, choices)}")
        chosen = chosen | found if name == word else chosen - found
    return tuple(sorted(chosen)), frozenset(chosen)


def _switch(blocks: tuple[polyfill, ...]) -> None:
    names = blocks[0]._names if blocks else frozenset()
    for block in blocks[1:]:
        names = names if block._names <= names else names | block._names
    install_rules(names, always=[_vjp_stand_in()])
    switch.blocks, switch.rules = blocks, names


@cache
def _vjp_stand_in() -> StandIn:
    """The function that `vjp` returns runs a backward pass, perhaps long after the block has been left."""

    def wrap(original: Callable[..., Any]) -> Any:
        def vjp(*args: Any, **kwargs: Any) -> Any:
            blocks = switch.blocks
            output, pullback, *aux = original(*args, **kwargs)
            return output, _within(blocks, pullback), *aux

        dispatch.never_compile(vjp.__code__, callees_too=False)
        return function_like(original, vjp, original)

    return StandIn(dispatch.VJP, wrap)


def _within(blocks: Sequence[polyfill], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block)
            return function(*args, **kwargs)

    return run


def _decorated(block: polyfill, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the same kind, whose body runs in the block.

    A generator has the rules on only while it runs, since it may never be finished. A coroutine has them on from start
    to end, since it may be waiting for a thread that does its work.
    """

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        resume, message = inner.send, None
        while True:
            try:
                with block:
                    item = resume(message)
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = inner.send, (yield item)
            except BaseException as error:  # GeneratorExit too, which is how a generator is closed
                resume, message = inner.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, message = inner.asend, None
        while True:
            try:
                with block:
                    item = await resume(message)
            except StopAsyncIteration:
                return
            try:
                resume, message = inner.asend, (yield item)
            except BaseException as error:
                resume, message = inner.athrow, error

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with block:
            return await function(*args, **kwargs)

    # A callable object is of the kind of its `__call__`.
    candidates = function, type(function).__call__
    if any(map(inspect.isgeneratorfunction, candidates)):
        return generator
    if any(map(inspect.isasyncgenfunction, candidates)):
        return async_generator
    return coroutine if any(map(inspect.iscoroutinefunction, candidates)) else _within([block], function)
