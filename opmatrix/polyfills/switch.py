"""Turning rules on and off."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import cache, update_wrapper
from importlib import import_module
from types import FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch

from opmatrix.internals import dispatch
from opmatrix.internals.lookup import find, require
from opmatrix.model.polyfills import RULES, select_rules
from opmatrix.polyfills.calls import tensors_in
from opmatrix.polyfills.cases import case_fails
from opmatrix.polyfills.plain import replacing
from opmatrix.polyfills.rule import Replacement, Rule

_GRACE_SECONDS = 30

_lock = threading.RLock()
_thread = threading.local()
_open: tuple["polyfill", ...] = ()
_names: frozenset[str] = frozenset()
_undo: dict[str, Callable[[], None]] = {}
"""By the name of the operator or Python function that is replaced."""
_retired: deque[tuple[float, Any]] = deque()


class polyfill(ContextDecorator):
    """Make operators work under function transforms. Outside a transform nothing changes.

    Use it in a `with` statement, as a decorator, or for the whole process with `polyfill().enable()`. `rules` are
    names of rules or families; none means the default ones, which "default" also names. Rules are on in every thread
    while any block is open.
    """

    def __init__(self, *rules: str) -> None:
        self.rules = select_rules(rules)
        self._used: set[str] = set()

    @property
    def used(self) -> tuple[str, ...]:
        """The rules that have run while this was on."""
        return tuple(name for name in self.rules if name in self._used)

    def enable(self) -> "polyfill":
        require("torch.library.get_kernel", feature="polyfill()")
        with _lock:
            before = _open
            try:
                _switch((*before, self))
            except BaseException:
                _switch(before)
                raise
        return self

    def disable(self) -> None:
        """Undo one `enable()`."""
        with _lock:
            if self in _open:
                position = _open.index(self)
                _switch(_open[:position] + _open[position + 1 :])

    def __enter__(self) -> "polyfill":
        return self.enable()

    def __exit__(self, *error: object) -> None:
        self.disable()

    def __repr__(self) -> str:
        return f"<polyfill: {len(self.rules)} rules, {'on' if self in _open else 'off'}>"


@cache
def rule_named(name: str) -> Rule:
    family = import_module(f"opmatrix.polyfills.{RULES[name].family}")
    return next(rule for rule in vars(family).values() if isinstance(rule, Rule) and rule.name == name)


def _is_off(rule: Rule) -> bool:
    return rule.name not in _names or getattr(_thread, "runs_a_case", False)


@cache
def torch_needs(rule: Rule, device: str) -> bool:
    known = rule.description.needed_on(torch.__version__, device)
    return case_fails(rule.case, device, lambda: setattr(_thread, "runs_a_case", True)) if known is None else known


def _note_use(rule: Rule) -> None:
    for block in _open:
        block._used.add(rule.name)


class _Targets(NamedTuple):
    operators: dict[str, list[Replacement]]
    functions: dict[str, Rule]


@cache
def _targets(names: frozenset[str]) -> _Targets:
    targets = _Targets({}, {})
    for rule in (rule_named(name) for name in RULES if name in names):
        targets.functions.update(dict.fromkeys(rule.python_patches, rule))
        for replacement in rule.replacements:
            targets.operators.setdefault(replacement.operator, []).append(replacement)
    return targets


def _switch(blocks: tuple[polyfill, ...]) -> None:
    global _open, _names
    _open, _names = blocks, frozenset(name for block in blocks for name in block.rules)
    operators, functions = _targets(_names)
    for name in _undo.keys() - operators.keys() - functions.keys():
        _undo.pop(name)()
    for name in operators.keys() - _undo.keys():
        _undo[name] = _override(name)
    for name in functions.keys() - _undo.keys():
        _undo[name] = _patch(name, functions[name])
    while _retired and _retired[0][0] < time.monotonic() - _GRACE_SECONDS:
        _retired.popleft()


def _override(name: str) -> Callable[[], None]:
    overload = dispatch.overload_named(name)
    if overload is None:  # another release's operator
        return lambda: None

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        args = overload.with_tensors(args)
        all_args, all_kwargs = overload.with_defaults(args, kwargs)
        for rule, _, when, run in _targets(_names).operators.get(name, ()):
            if not when(*all_args, **all_kwargs) or _is_off(rule) or overload in replacing.operators:
                continue
            tensors = list(tensors_in(args))
            dense = all(tensor.layout is torch.strided and not tensor.is_nested for tensor in tensors)
            if tensors and dense and torch_needs(rule, tensors[0].device.type):
                result = run(overload, all_args, all_kwargs)
                if result is not NotImplemented:
                    _note_use(rule)
                    return result
        return overload.original(keyset, *args, **kwargs)

    remove = dispatch.override(overload.operator, kernel)

    def undo() -> None:
        if threading.active_count() > 1:
            # Another thread may have entered the kernel and be waiting for the GIL. Freeing it now would crash.
            _retired.append((time.monotonic(), dispatch.current_kernel(overload.operator)))
        remove()

    return undo


class _Method(NamedTuple):
    """A method of Tensor. Outside transforms it stays the same object, by which `__torch_function__` knows it."""

    original: Any
    patched: Any

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        method = self.patched if tensor is not None and dispatch.in_transform() else self.original
        return method.__get__(tensor, owner)


def _patch(name: str, rule: Rule) -> Callable[[], None]:
    path, _, attribute = name.rpartition(".")
    owner, original = find(path), find(name)
    if original is None:
        return lambda: None
    inherited = attribute not in vars(owner)

    def serve(*args: Any, **kwargs: Any) -> Any:
        # Dynamo cannot trace a rule, so compiled code keeps torch's function.
        eager = not torch.compiler.is_dynamo_compiling()
        if eager and dispatch.in_transform() and not _is_off(rule) and torch_needs(rule, "cpu"):
            result = rule.python_patches[name](original, *args, **kwargs)
            if result is not NotImplemented:
                _note_use(rule)
                return result
        return original(*args, **kwargs)

    # TorchScript compiles the original's source, and looks up its names among the function's globals.
    entry: Any = lambda *args, **kwargs: serve(*args, **kwargs)  # noqa: E731
    patched: Any = FunctionType(entry.__code__, getattr(original, "__globals__", globals()), closure=entry.__closure__)
    update_wrapper(patched, original, updated=())
    if isinstance(original, MethodDescriptorType):
        patched = _Method(original, patched)

    def undo() -> None:
        if vars(owner).get(attribute) is not patched:
            return  # someone has patched over it; with its rule off, it only calls the original
        if inherited:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, original)

    setattr(owner, attribute, patched)
    return undo
