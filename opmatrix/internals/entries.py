"""Where each `torch.func` call can be seen to start, also through names that were imported or composed earlier.

The public functions cannot be replaced, since programs hold them already. But each looks up a private helper when it is
called, and the helper's caller is then a frame that holds the function, its options and its arguments.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from opmatrix.internals.lookup import find, patched, require

_FEATURE = "diagnose"
_APIS, _EAGER = "torch._functorch.apis", "torch._functorch.eager_transforms"
BASIC_HELPERS = {
    f"{_APIS}.vmap_impl": "vmap",
    f"{_EAGER}.grad_and_value_impl": "grad",
    f"{_EAGER}._vjp_with_argnums": "vjp",
    f"{_EAGER}._jvp_with_argnums": "jvp",
}
"""Every transform is made of these four. Each takes the function that it transforms as its first argument."""
JACOBIAN_START = f"{_EAGER}.error_if_complex"
_OTHER_HELPERS = (JACOBIAN_START, f"{_APIS}._chunked_vmap")
OLDER_VMAP, FORWARD_AD = "torch._vmap_internals._vmap", "torch.autograd.forward_ad.exit_dual_level"
"""What `torch.autograd` batches and pushes tangents with. They share no code with `torch.func`."""
FUNCTIONAL_CALL = "torch.nn.utils.stateless._functional_call"
_PUBLIC = ("vmap", "grad", "grad_and_value", "jacrev", "jacfwd")
_RUN_AT_ONCE = ("vjp", "jvp", "linearize")
_OPTIONS = ("argnums", "has_aux", "randomness", "chunk_size", "in_dims")
_TORCH_ITSELF = ("torch.nn.attention.", "torch._higher_order_ops.", "torch._export.", "torch.fx.")
_hessians: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


class AppliedTransform(NamedTuple):
    """One function of `torch.func`, as a program applied it."""

    name: str
    function: Callable[..., Any]
    options: dict[str, Any]

    @property
    def shown_name(self) -> str:
        """`hessian` for the `jacfwd` that it made, unless it did so before the hooks were set."""
        is_hessian = self.name == "jacfwd" and isinstance(self.function, FunctionType) and self.function in _hessians
        return "hessian" if is_hessian else self.name


class TransformCall(NamedTuple):
    transform: AppliedTransform
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType


@functools.cache
def _names() -> dict[CodeType, str]:
    """The code that runs when a transformed function is called."""
    names = {getattr(torch.func, name).__code__: name for name in _RUN_AT_ONCE}
    factories = [(name, getattr(torch.func, name)) for name in _PUBLIC] + [("vmap", find(f"{_APIS}.chunk_vmap"))]
    for name, factory in factories:
        parts = inspect.unwrap(factory).__code__.co_consts if factory else ()
        names |= {code: name for code in parts if isinstance(code, CodeType) and code.co_flags & inspect.CO_VARARGS}
    return names


def _applied(name: str, variables: Mapping[str, Any]) -> AppliedTransform:
    return AppliedTransform(name, variables["func"], {key: variables[key] for key in _OPTIONS if key in variables})


def applied_transform(function: Any) -> AppliedTransform | None:
    """What `function` is made of, if `vmap`, `grad` or the like returned it."""
    name = _names().get(function.__code__) if isinstance(function, FunctionType) else None
    if name is None or name in _RUN_AT_ONCE:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return _applied(name, {variable: cell.cell_contents for variable, cell in cells})


def public_call(frame: FrameType | None) -> TransformCall | None:
    """The call that a helper's caller is part of. A Jacobian calls `vmap` in turn, so the outermost one counts."""
    entry = None
    while frame and frame.f_globals.get("__name__", "").startswith(("torch._functorch.", __name__)):
        entry = frame if frame.f_code in _names() else entry
        frame = frame.f_back
    if entry is None or frame is None or frame.f_globals.get("__name__", "").startswith(_TORCH_ITSELF):
        return None
    name, variables = _names()[entry.f_code], entry.f_locals
    args = variables["primals" if name in _RUN_AT_ONCE else "args"]
    return TransformCall(_applied(name, variables), args, variables.get("kwargs", {}), frame)


def helper_call(path: str, original: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> TransformCall:
    """A direct call of one of the basic helpers, such as a replay makes."""
    bound = inspect.signature(original).bind(*args, **kwargs).arguments
    given = bound.get("primals", bound.get("args", ()))
    return TransformCall(_applied(BASIC_HELPERS[path], bound), given, bound.get("kwargs", {}), caller)


def call_helper(path: str, /, *args: Any, **kwargs: Any) -> Any:
    """Through whatever has been patched over it by now."""
    return require(path, _FEATURE)(*args, **kwargs)


def autograd_caller(frame: FrameType) -> tuple[str, FrameType] | None:
    """The outermost function of `torch.autograd` that a frame runs in, with its caller. None if torch called it."""
    name = ""
    while (home := frame.f_globals.get("__name__", "")).startswith("torch.autograd") and frame.f_back:
        name = home if home.endswith("forward_ad") else f"{home}.{frame.f_code.co_name}"
        frame = frame.f_back
    return None if home.startswith("torch.") else (name.removeprefix("torch.") or "autograd.forward_ad", frame)


@contextlib.contextmanager
def hooking(hook: Callable[[str, Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Replace each helper with `hook(path, helper)`."""

    def jacfwd(original: Any) -> Any:
        def noting_hessians(func: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and sys._getframe(1).f_code is torch.func.hessian.__code__:
                _hessians.add(func)
            return original(func, *args, **kwargs)

        return noting_hessians

    def older_vmap(original: Any) -> Any:
        return lambda *args, **kwargs: hook(OLDER_VMAP, original(*args, **kwargs))

    def linearize(original: Any) -> Any:
        """It calls no basic helper, but traces a closure with `make_fx`. That trace is made to look like a helper."""

        def make_fx(traced: Any) -> Any:
            cells = dict(zip(traced.__code__.co_freevars, traced.__closure__, strict=True))

            def trace(function: Any, *tangents: Any) -> Any:
                cells["func"].cell_contents = function
                return original(find("torch.fx.experimental.proxy_tensor.make_fx"))(traced)(*tangents)

            return functools.partial(hook("linearize", trace), cells["func"].cell_contents)

        return lambda function: make_fx if function.__name__ == "make_fx" else original(function)

    wrappers: dict[str, Any] = {
        path: functools.partial(hook, path) for path in (*BASIC_HELPERS, *_OTHER_HELPERS, FORWARD_AD)
    }
    wrappers |= dict.fromkeys((OLDER_VMAP, "torch.autograd.functional._vmap"), older_vmap)
    with contextlib.ExitStack() as stack:
        for path, wrap in {**wrappers, f"{_EAGER}.jacfwd": jacfwd, f"{_EAGER}.lazy_dynamo_disallow": linearize}.items():
            stack.enter_context(wrapping(path, wrap))
        yield


def wrapping(path: str, wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    owner, _, name = path.rpartition(".")
    return patched(find(owner), name, wrap(require(path, _FEATURE)))


def run_while_compiling(function: Callable[[], None]) -> Callable[[], None]:
    """Have torch.compile call this function as it traces, and leave it out of the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_being_traced() -> bool:
    """Whether TorchScript, `make_fx` or export is turning the calls of this thread into a graph."""
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return torch._C._is_tracing() or any(mode is not None for mode in modes)


def is_inside_a_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_operator_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._ops"


def is_custom_function_call(function: Any) -> bool:
    """Whether this is how a mode sees `Function.apply` under a transform. The first argument is the class."""
    return function is torch._functorch.autograd_function.custom_function_call


def custom_operator_class() -> Any:
    """That of what `torch.library.custom_op` returns."""
    return require("torch._library.custom_ops.CustomOpDef", _FEATURE)


def custom_operator_functions(operator: Any) -> list[Any]:
    """The Python functions behind an operator, if `torch.library.custom_op` made it."""
    name = next(filter(None, (getattr(operator, key, "") for key in ("_qualname", "_qualified_op_name", "_name"))), "")
    definition = require("torch._library.custom_ops.OPDEFS", _FEATURE).get(name)
    return [getattr(definition, part, None) for part in ("_init_fn", "_backward_fn", "_setup_context_fn", "_vmap_fn")]


def copy_of_script(script: Any) -> Any:
    """A TorchScript function, or a method on a copy of its module."""
    owner = getattr(script, "owner", None)
    return script if owner is None else owner.__deepcopy__({})._get_method(script.name)
