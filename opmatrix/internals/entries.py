"""Seeing each `torch.func` call as it starts, also through names that were imported or composed earlier.

The public functions cannot be replaced, since programs hold them already. But each looks up a private helper when it is
called, and the helper's caller is then a frame that holds the function, its options and its arguments.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from opmatrix.internals.lookup import find, require

_FEATURE = "diagnose"
_EAGER = "torch._functorch.eager_transforms"
_HELPERS = (
    ("torch._functorch.apis", "vmap_impl"),
    (_EAGER, "grad_and_value_impl"),
    (_EAGER, "_vjp_with_argnums"),
    (_EAGER, "_jvp_with_argnums"),
    (_EAGER, "error_if_complex"),  # the first thing that jacrev and jacfwd call
    (_EAGER, "lazy_dynamo_disallow"),  # called by linearize
)
_OPTIONS = {
    "vmap": ("in_dims", "out_dims", "randomness", "chunk_size"),
    "grad": ("argnums", "has_aux"),
    "grad_and_value": ("argnums", "has_aux"),
    "jacrev": ("argnums", "has_aux", "chunk_size"),
    "jacfwd": ("argnums", "has_aux", "randomness"),
    "vjp": ("has_aux",),
    "jvp": ("has_aux", "strict"),
    "linearize": (),
}
_RUN_AT_ONCE = ("vjp", "jvp", "linearize")
_TORCH_ITSELF = ("torch.nn.attention.", "torch._higher_order_ops.", "torch._export.", "torch.fx.")
_hessians: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


class AppliedTransform(NamedTuple):
    """One function of `torch.func`, as a program applied it."""

    name: str
    function: Callable[..., Any]
    options: dict[str, Any]

    @property
    def is_hessian(self) -> bool:
        """Whether `hessian` made this `jacfwd`, and the `jacrev` inside it. Unknown for one made before the hooks."""
        return self.name == "jacfwd" and isinstance(self.function, FunctionType) and self.function in _hessians


class TransformCall(NamedTuple):
    transform: AppliedTransform
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tangents: Any
    caller: FrameType

    def repeat(self, function: Callable[..., Any]) -> Any:
        """The same call, of `function`."""
        name, _, options = self.transform
        public = getattr(torch.func, name)
        if name == "jvp":
            return public(function, self.args, self.tangents, **options)
        if name in _RUN_AT_ONCE:
            return public(function, *self.args, **options)
        return public(function, **options)(*self.args, **self.kwargs)


@functools.cache
def _names() -> dict[CodeType, str]:
    functions = {name: getattr(torch.func, name) for name in _OPTIONS}
    return {
        (function if name in _RUN_AT_ONCE else function(_names)).__code__: name for name, function in functions.items()
    }


def _applied(name: str, variables: Mapping[str, Any]) -> AppliedTransform:
    return AppliedTransform(name, variables["func"], {option: variables[option] for option in _OPTIONS[name]})


def applied_transform(function: Any) -> AppliedTransform | None:
    """What `function` is made of, if `vmap`, `grad` or the like returned it."""
    code = getattr(function, "__code__", None)
    if code not in _names() or _names()[code] in _RUN_AT_ONCE:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return _applied(_names()[code], {name: cell.cell_contents for name, cell in cells})


def _outermost_call(frame: FrameType | None) -> TransformCall | None:
    """A Jacobian calls `vmap` in turn, so the public function is the last one before the stack leaves torch.func."""
    entry = None
    while frame and frame.f_globals.get("__name__", "").startswith(("torch._functorch.", __name__)):
        entry = frame if frame.f_code in _names() else entry
        frame = frame.f_back
    if entry is None or frame is None or frame.f_globals.get("__name__", "").startswith(_TORCH_ITSELF):
        return None
    name, variables = _names()[entry.f_code], entry.f_locals
    args = variables["primals" if name in _RUN_AT_ONCE else "args"]
    return TransformCall(_applied(name, variables), args, variables.get("kwargs", {}), variables.get("tangents"), frame)


@contextlib.contextmanager
def intercepting(
    on_call: Callable[[TransformCall], Callable[[Exception], None] | None], on_compile: Callable[[], None]
) -> Iterator[None]:
    """Tell `on_call` before each call that is inside no other transform. What it returns is told of an error.

    One call may be announced several times. `on_compile` is told when torch.compile traces one.
    """
    current_transform = require("torch._C._functorch.peek_interpreter_stack", _FEATURE)
    _names()

    def compiling() -> None:
        on_compile()

    compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]  # so Dynamo runs it while tracing

    def hook(original: Callable[..., Any]) -> Callable[..., Any]:
        def helper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                compiling()
                return original(*args, **kwargs)
            call = _outermost_call(sys._getframe(1)) if current_transform() is None else None
            on_error = on_call(call) if call else None
            del call
            try:
                return original(*args, **kwargs)
            except Exception as error:
                assert error.__traceback__
                error.__traceback__ = error.__traceback__.tb_next  # the program's traceback stays its own
                if on_error:
                    on_error(error)
                raise

        return helper

    def note_hessians(original: Callable[..., Any]) -> Callable[..., Any]:
        def jacfwd(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and sys._getframe(1).f_code is torch.func.hessian.__code__:
                _hessians.add(func)
            return original(func, *args, **kwargs)

        return jacfwd

    with contextlib.ExitStack() as stack:
        for home, name, wrap in [*((*place, hook) for place in _HELPERS), (_EAGER, "jacfwd", note_hessians)]:
            original = require(f"{home}.{name}", _FEATURE)
            stack.callback(setattr, find(home), name, original)
            setattr(find(home), name, wrap(original))
        yield


def is_being_recorded() -> bool:
    """Whether a tracer or a dispatch mode, such as a FLOP counter, would see any extra work."""
    return bool(
        require("torch.jit.is_tracing", _FEATURE)() or require("torch._C._len_torch_dispatch_stack", _FEATURE)()
    )


def leaves(value: Any) -> list[Any]:
    return list(require("torch.utils._pytree.tree_leaves", _FEATURE)(value))


def first_sample(args: tuple[Any, ...], in_dims: Any) -> tuple[Any, ...]:
    """The arguments that `vmap` shows its function for the first member of the batch."""
    _, dims, flat, structure = require("torch._functorch.vmap._process_batched_inputs", _FEATURE)(in_dims, args, len)
    sample = [leaf if dim is None else leaf.select(dim, 0) for leaf, dim in zip(flat, dims, strict=True)]
    return tuple(structure.unflatten(sample))
