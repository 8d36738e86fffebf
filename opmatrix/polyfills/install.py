"""Putting the rules in torch's way.

NOTE [Installing rules]

A rule for an operator is a Python kernel at the dispatch key that calls pass only under a function transform. Kernels
are registered once and never removed, since removing one is slow, leaks memory, and crashes a thread that is about to
run it. A kernel whose rule is off hands the call to the kernel that it covers. That detour costs about as much as a
small operator, so no rule may register on an operator that most programs call, unless it has `needed_once`.

Methods of Tensor that are written in C are also replaced once, by a descriptor. It gives torch's own method unless a
rule is on and a transform is open. Looked up on the class it always gives torch's, because `__torch_function__`
recognises a method by its identity.

torch's Python functions are different: TorchScript and Dynamo read their source, and other libraries patch them too.
They are replaced while a block is open, and put back afterwards. Their stand-ins are built once and reused. Do not
replace a special method of a class with many subclasses, such as `Module.__setattr__`: Python then updates them all.

NOTE [torch.compile]

A compiled graph holds whatever kernels ran when it was traced, and neither Dynamo's guards nor AOTAutograd's disk cache
know that ours were among them. But every graph that contains a transform has a guard on the open transforms. Inside a
block, new guards also check the selected rules, and guards that were made outside fail. Graphs without a transform
have no such guard, and are reused, but one that calls a replaced function, such as `F.batch_norm`, is compiled once
more for all blocks. The selected rules also become part of the key of the disk cache.

Dynamo knows many of torch's functions by identity, from tables that it builds once. If it built them in a block, they
would hold the stand-ins for good. So the first block loads Dynamo before it replaces anything, as `grad` would load it.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, update_wrapper, wraps
from types import ClassMethodDescriptorType, FunctionType, GetSetDescriptorType, MethodType
from typing import Any

import torch
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.internals.lookup import find, patched
from opmatrix.internals.tensors import tensors_in
from opmatrix.polyfills.rule import RULES, Patch, Replacement, Rule, switch
from opmatrix.system.package import __version__

Wrapper = Callable[[Any], Any]
"""Takes one of torch's functions, and gives what stands in for it."""

_SETTER = ".__set__"
"""Ends the name of a patch for assignments to a property of Tensor."""

_installed: set[Rule] = set()
_kernels: dict[str, list[Replacement]] = {}
_in_place: list["StandIn"] = []


def install_rules(names: frozenset[str], always: Sequence["StandIn"]) -> None:
    """Make these rules ready to run, or with no names, put torch's functions back. The caller holds the lock."""
    if not names:
        while _in_place:
            _in_place.pop().remove()
        return
    wanted, waiting = _prepare(names)
    for rule in waiting:
        install_if_needed(rule)
    if _in_place and _in_place[-1] is _guard_maker(names):  # these rules are in place already
        return
    if _in_place:
        _in_place.pop().remove()  # the last is the guard for the rules that were on until now
    for stand_in in (*always, *wanted, _guard_breaker(), _guard_maker(names)):
        if not stand_in.is_in_place:
            stand_in.put_in_place()
            _in_place.append(stand_in)


@lru_cache(maxsize=64)
def _prepare(names: frozenset[str]) -> tuple[list["StandIn"], list[Rule]]:
    """Install what stays for good. Returns the stand-ins that a block puts in place, and the rules that wait."""
    dispatch.load_compiler(_cache_tag)
    rules = [rule for rule in RULES.values() if rule.name in names]
    for rule in rules:
        if rule.needed_once is None:
            _install_kernels(rule)
    patched_names = dict.fromkeys(patch.name.removesuffix(_SETTER) for rule in rules for patch in rule.python_patches)
    stand_ins = [stand_in for name in patched_names if (stand_in := _prepare_patches(name))]
    return stand_ins, [rule for rule in rules if rule.needed_once]


def install_if_needed(rule: Rule) -> None:
    if rule not in _installed and rule.needed_once and rule.needed_once():
        _install_kernels(rule)


def _install_kernels(rule: Rule) -> None:
    if rule in _installed:
        return
    _installed.add(rule)
    for name in dict.fromkeys(replacement.operator for replacement in rule.replacements):
        overload = dispatch.overload_named(name)
        if overload is not None and name not in _kernels:  # another release may lack the operator
            _kernels[name] = [
                found for other in RULES.values() for found in other.replacements if found.operator == name
            ]
            overload.cover(_kernel(overload, _kernels[name]))


def _kernel(overload: dispatch.Overload, replacements: list[Replacement]) -> Callable[..., Any]:
    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = overload.with_tensors(args)
        if switch.rules:
            all_args, all_kwargs = overload.with_defaults(args, kwargs)
            for rule, _, when, run in replacements:
                if rule.name in switch.rules and when(*all_args, **all_kwargs) and _are_dense(args) and rule.is_on:
                    result = run(overload, all_args, all_kwargs)
                    if result is not NotImplemented:
                        rule.note_use()
                        return result
        return overload.call_covered(keyset, args, kwargs)

    dispatch.never_compile(kernel.__code__, callees_too=True)
    return kernel


def _are_dense(args: tuple[Any, ...]) -> bool:
    return all(tensor.layout is torch.strided and not tensor.is_nested for tensor in tensors_in(args))


@cache
def _prepare_patches(name: str) -> "StandIn | None":
    """A method in C gets its descriptor now. For a Python function, the stand-in is returned."""
    if find(name) is None:  # another release's function
        return None
    # The rules for code patterns may run a call again, so their patches lie outside the others.
    rules = sorted(RULES.values(), key=lambda rule: rule.family == "patterns")
    patches, setters = (
        [patch for rule in rules for patch in rule.python_patches if patch.name == wanted]
        for wanted in (name, name + _SETTER)
    )
    path, _, attribute = name.rpartition(".")
    if find(path) is not Tensor:
        return StandIn(name, partial(_stand_in_function, patches))
    original = inspect.getattr_static(Tensor, attribute)
    if isinstance(original, GetSetDescriptorType):
        setattr(Tensor, attribute, _TensorProperty(original, patches, setters))
    else:
        setattr(Tensor, attribute, _TensorMethod(original, patches))
    return None


def _with_patches(original: Callable[..., Any], patches: list[Patch]) -> Callable[..., Any]:
    """Nest the patches around torch's function, the last one outermost. Rules that share a function run it once."""
    sharing: dict[Callable[..., Any], list[Patch]] = {}
    for patch in patches:
        sharing.setdefault(patch.function, []).append(patch)
    for function, group in sharing.items():
        original = _with_patch(original, function, [patch.rule for patch in group], group[0].always)
    return original


def _with_patch(inner: Callable[..., Any], function: Callable[..., Any], rules: list[Rule], always: bool) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        if always or dispatch.in_transform():
            for rule in rules:
                if rule.is_on:
                    result = function(inner, *args, **kwargs)
                    if result is NotImplemented:
                        break
                    if not always:
                        rule.note_use()
                    return result
        return inner(*args, **kwargs)

    # Dynamo sees the frames of a transform that it has given up on. Compiling these would turn the rules off.
    dispatch.never_compile(run.__code__, callees_too=False)
    dispatch.never_compile(getattr(function, "func", function).__code__, callees_too=False)
    return run


class _TensorMethod:
    def __init__(self, original: Any, patches: list[Patch]) -> None:
        self.original, self.patched = original, _with_patches(original, patches)

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if switch.rules and tensor is not None and dispatch.in_transform():
            return MethodType(self.patched, tensor)
        return self.original.__get__(tensor, owner)


class _TensorProperty:
    def __init__(self, original: Any, patches: list[Patch], setters: list[Patch]) -> None:
        self.original, self.patched = original, _with_patches(original.__get__, patches)
        self.assign = _with_patches(original.__set__, setters)

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if switch.rules and tensor is not None and dispatch.in_transform():
            return self.patched(tensor)
        return self.original.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        self.assign(tensor, value)

    def __delete__(self, tensor: Tensor) -> None:
        self.original.__delete__(tensor)


dispatch.never_compile(_TensorMethod.__get__.__code__, callees_too=True)
dispatch.never_compile(_TensorProperty.__get__.__code__, callees_too=False)


def _stand_in_function(patches: list[Patch], original: Any) -> Any:
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_stand_in_function(patches, original.__func__))
    if isinstance(original, ClassMethodDescriptorType):  # a class method in C, such as `Function.apply` since 2.14
        in_python = wraps(original)(lambda cls, /, *args, **kwargs: original(cls, *args, **kwargs))
        return classmethod(_stand_in_function(patches, in_python))
    eager = _with_patches(original, patches)
    traced = [(patch.rule.name, patch.function) for patch in patches if patch.compiled]

    def while_tracing(*args: Any, **kwargs: Any) -> Any:
        for name, function in traced:
            if name in switch.rules and (result := function(original, *args, **kwargs)) is not NotImplemented:
                return result
        return original(*args, **kwargs)

    return function_like(original, eager, while_tracing if traced else original)


def function_like(original: Any, eager: Callable[..., Any], traced: Callable[..., Any]) -> Any:
    """A function that looks like `original` and runs `eager`, except that Dynamo traces `traced`."""
    is_tracing = torch.compiler.is_dynamo_compiling

    def entry(*args: Any, **kwargs: Any) -> Any:
        return traced(*args, **kwargs) if is_tracing() else eager(*args, **kwargs)

    dispatch.never_compile(entry.__code__, callees_too=False)
    # TorchScript compiles the original's source, and looks up its names among this function's globals.
    function = FunctionType(entry.__code__, getattr(original, "__globals__", globals()), closure=entry.__closure__)
    return update_wrapper(function, original, updated=())


class StandIn:
    """What replaces one of torch's Python functions while a block is open."""

    def __init__(self, name: str, wrap: Wrapper) -> None:
        path, _, self._attribute = name.rpartition(".")
        self._owner, self._wrap = find(path), wrap
        self._wrapped = self._replacement = None
        self.is_in_place = False

    def put_in_place(self) -> None:
        current = vars(self._owner).get(self._attribute) or inspect.getattr_static(self._owner, self._attribute)
        if current is self._replacement:  # another library patched over ours, and has since put ours back
            setattr(self._owner, self._attribute, self._wrapped)
        elif current is not self._wrapped:
            self._wrapped, self._replacement = current, self._wrap(current)
            self._patch = patched(self._owner, self._attribute, self._replacement)
        self._patch.__enter__()
        self.is_in_place = True

    def remove(self) -> None:
        self._patch.__exit__()
        self.is_in_place = False


@lru_cache(maxsize=64)
def _guard_maker(names: frozenset[str]) -> StandIn:
    """A graph that is compiled in a block keeps this function as its guard. See NOTE [torch.compile]."""

    def guard(states: list[Any]) -> bool:
        return switch.rules == names and dispatch.open_transforms_match(states)

    return StandIn(dispatch.GUARD_ON_TRANSFORMS, lambda original: guard)


@cache
def _guard_breaker() -> StandIn:
    """A guard that was made outside a block asks for the open transforms, and gets one more than it expects."""

    def wrap(original: Callable[[], list[Any]]) -> Callable[[], list[Any]]:
        def open_transforms() -> list[Any]:
            is_guard = sys._getframe(1).f_globals is original.__globals__
            return [*original(), None] if is_guard else original()

        return open_transforms

    return StandIn(dispatch.OPEN_TRANSFORMS, wrap)


def _cache_tag() -> str:
    return " ".join([__version__, *sorted(switch.rules)]) if switch.rules else ""
