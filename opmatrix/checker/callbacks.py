"""The steps of a recording that call back into the program's own Python code.

A recording holds torch's operators, which have no side effects. But a few operators call back into the program: an
`autograd.Function`, a custom operator with a Python kernel, and the backward pass of a graph that was built earlier.
Such code is run again only if it is self-contained, which means that all that it can reach is its arguments, immutable
constants, numerical libraries, and other self-contained functions. Anything else, be it a counter or a logger, is
reason enough to leave it alone. An `autograd.Function` of that kind has its methods recorded instead, as they run.
"""

import dis
import functools
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from opmatrix.checker.places import is_outside_torch
from opmatrix.checker.state import nested_code, variables_of
from opmatrix.internals import entries
from opmatrix.internals.tensors import tensors_in, with_tensors
from opmatrix.internals.tracing import unobserved

_LIBRARIES = frozenset({"torch", "numpy", "scipy", "sympy", "math", "cmath", "operator", "_operator", "itertools"})
_LIBRARIES |= {"functools", "typing", "typing_extensions"}
_OUTWARD_NAMES = frozenset({"print", "open", "input", "exec", "eval", "setattr", "delattr", "globals", "__import__"})
_OUTWARD_NAMES |= {"save", "savez", "savez_compressed", "savetxt", "savemat", "tofile", "dump", "memmap", "random"}
"""The builtins, and the functions of those libraries, that reach outside."""
_CONTEXT_METHODS = (
    "save_for_backward",
    "save_for_forward",
    "mark_non_differentiable",
    "mark_dirty",
    "set_materialize_grads",
)
_CONSTANTS = (
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    type(...),
    slice,
    range,
    Enum,
    torch.dtype,
    torch.device,
    numpy.generic,
    numpy.ufunc,
)


class NotReplayable(BaseException):
    """Ends the judging of a recording. It is no `Exception`, since the judge takes those for a result."""


def _package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def is_self_contained(value: Any, names: frozenset[str] = frozenset(), seen: tuple[int, ...] = ()) -> bool:
    """Whether using this value changes nothing outside. `names` are the attributes that its user may look up."""
    if isinstance(value, _CONSTANTS) or id(value) in seen:
        return True
    seen = (*seen, id(value))
    if isinstance(value, tuple | frozenset):
        return all(is_self_contained(part, names, seen) for part in value)
    if isinstance(value, staticmethod | classmethod):
        return is_self_contained(value.__func__, names, seen)
    if isinstance(value, FunctionType):
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
        # A decorator takes the module of the function that it wraps, so its own home is that of its globals.
        if value.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
            return value.__name__ not in _OUTWARD_NAMES and is_self_contained(
                vars(value).get("__wrapped__"), names, seen
            )
        return _keeps_to_itself(value.__code__, variables_of(value), seen) and is_self_contained(
            tuple(parts), names, seen
        )
    if isinstance(value, type) and _package_of(value) not in _LIBRARIES:
        own = [vars(cls) for cls in value.__mro__ if _package_of(cls) not in (*_LIBRARIES, "builtins")]
        used = {*names, "__init__", "forward", "setup_context", "backward", "vjp", "jvp", "vmap"}
        return all(is_self_contained(members[name], names, seen) for members in own for name in used & members.keys())
    is_code = isinstance(value, ModuleType) or (callable(value) and not isinstance(value, torch.nn.Module))
    return is_code and _package_of(value) in _LIBRARIES


def _keeps_to_itself(code: CodeType, variables: Mapping[str, Any], seen: tuple[int, ...] = ()) -> bool:
    """Whether code assigns only to its own variables and their attributes, and names only self-contained values."""
    names = frozenset(name for part in nested_code(code) for name in part.co_names)
    for part in nested_code(code):
        loaded_a_local = False
        for instruction in dis.get_instructions(part):
            action, target = instruction.opname, instruction.argval
            if (
                action in ("STORE_GLOBAL", "DELETE_GLOBAL")
                or (action == "STORE_DEREF" and target in code.co_freevars)
                or (action in ("STORE_ATTR", "DELETE_ATTR") and not loaded_a_local)
                or (action == "IMPORT_NAME" and target.partition(".")[0] not in _LIBRARIES)
            ):
                return False
            loaded_a_local = "LOAD_FAST" in action or (action == "LOAD_DEREF" and target not in code.co_freevars)
    return names.isdisjoint(_OUTWARD_NAMES) and is_self_contained(tuple(variables.values()), names, seen)


def _guarded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator of torch's, and stop it before it enters code that is not self-contained."""

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        code, home = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        is_called_by_torch = frame.f_back is not None and not is_outside_torch(frame.f_back)
        if (
            home in _LIBRARIES
            or home.startswith("namedtuple_")
            or code.co_name == "<module>"
            or not (is_outside_torch(frame) and is_called_by_torch)
        ):
            return
        named = {
            name: frame.f_globals[name]
            for part in nested_code(code)
            for name in part.co_names
            if name in frame.f_globals
        }
        held = {name: value for name, value in frame.f_locals.items() if name in (*code.co_freevars, "self")}
        if not _keeps_to_itself(code, named | held):
            raise NotReplayable(f"it runs {code.co_name}, which may have side effects")

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        return function(*args, **kwargs)
    finally:
        sys.settrace(before)


def function_if_self_contained(cls: Any, args: Any) -> Callable[..., Any] | None:
    """What replays a call of an `autograd.Function` by running it again, if that is safe."""
    is_safe = is_self_contained((cls, *with_tensors(tuple(args), lambda tensor: None)))
    return functools.partial(apply_function, cls) if is_safe else None


def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return cls.apply(*args, **kwargs)  # looked up anew, since a fix may have the polyfill on


def custom_operator(operator: Any, args: Any) -> Callable[..., Any]:
    if not is_self_contained(tuple(entries.custom_operator_functions(operator))):
        raise NotReplayable(f"the code behind {operator} may have side effects")
    return functools.partial(_guarded, operator)


def pull_back(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    return _guarded(torch.autograd.grad, outputs, inputs, *args, **{**kwargs, "retain_graph": True})


def register_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
    if tensor.requires_grad:  # which it does not in a plain run
        tensor.register_hook(hook)


def script_copy(script: Any, args: Any) -> Callable[..., Any]:
    """A TorchScript function, or a method with a copy of its module."""
    if any(kind in str(script.inlined_graph) for kind in ("prim::Print", "= ^")):
        raise NotReplayable(f"the TorchScript function {script.name} prints or calls Python")
    with unobserved():
        twin = entries.copy_of_script(script)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Or TorchScript would count these runs, and recompile the program's function.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return twin(*args, **kwargs)

    return call


class _ContextProxy:
    """The `ctx` of an `autograd.Function`, with some of its attributes replaced."""

    def __init__(self, ctx: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _ctx=ctx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)


def recorded_function(cls: Any, record: Callable[[Any], tuple[Any, Any]], give_up: Callable[[str], None]) -> Any:
    """A subclass for the program to run, whose methods are recorded, and a twin whose methods are those recordings.

    `record(function)` returns a wrapper that records the function, and the recording.
    """
    base = torch.autograd.Function
    if _package_of(cls) == "opmatrix":
        raise NotReplayable("the polyfill runs a checkpoint or a Function in it, in a way that cannot be recorded")
    if cls.vmap is not base.vmap:  # its forward then runs on whole batches, or not at all
        raise NotReplayable(f"it runs {cls.__name__}.apply, which has a vmap rule and may have side effects")
    noted: dict[str, Callable[[list[torch.Tensor]], Any]] = {}

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        known = tensors_in((inputs, output))

        def note(name: str, *args: Any) -> None:
            getattr(ctx, name)(*args)
            if not {*map(id, tensors_in(args))} <= {*map(id, known)}:
                give_up(f"{cls.__name__}.setup_context computes tensors of its own, and may have side effects")
            positions = {id(tensor): index for index, tensor in enumerate(known)}
            plan = [(positions.get(id(arg)), None if isinstance(arg, torch.Tensor) else arg) for arg in args]
            noted[name] = lambda tensors: [other if index is None else tensors[index] for index, other in plan]

        methods = {name: functools.partial(note, name) for name in _CONTEXT_METHODS}
        cls.setup_context(_ContextProxy(ctx, **methods), inputs, output)

    def repeat_setup(ctx: Any, inputs: Any, output: Any) -> None:
        for name, arguments in noted.items():
            getattr(ctx, name)(*arguments(tensors_in((inputs, output))))

    def derivative(method: Any) -> tuple[Any, Any]:
        """The saved tensors become arguments. `ctx` goes behind a function, where no search for tensors finds it."""
        wrapper, recording = record(lambda get, saved, *rest: method(_ContextProxy(get(), saved_tensors=saved), *rest))
        return (
            lambda ctx, *vectors: wrapper(lambda: ctx, ctx.saved_tensors, *vectors),
            lambda ctx, *vectors: recording(ctx.saved_tensors, *vectors),
        )

    wrapper, recording = record(cls.forward)
    pairs = {"forward": (wrapper, lambda *args: recording(*args)), "setup_context": (setup_context, repeat_setup)}
    own = (name for name in ("backward", "vjp", "jvp") if getattr(cls, name) is not getattr(base, name))
    pairs |= {name: derivative(getattr(cls, name)) for name in own}
    fields = {"__module__": cls.__module__, "generate_vmap_rule": cls.generate_vmap_rule}
    return tuple(
        type(cls)(cls.__name__, (parent,), fields | {name: staticmethod(pair[side]) for name, pair in pairs.items()})
        for side, parent in enumerate((cls, base))
    )
