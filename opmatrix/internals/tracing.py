"""The mode stacks, the profiler and the other private parts of torch with which we watch the operators that run."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from msgspec import Struct

from opmatrix.internals.lookup import find, require
from opmatrix.model.names import parse_kernel
from opmatrix.system.errors import OpmatrixError

_APIS = "tracing API calls"
_ATEN = "tracing ATen operators"

graph_task: Callable[[], int] = require("torch._C._current_graph_task_id", "telling backward from forward")
"""Which backward pass this thread is in, or -1."""
is_jit_tracing: Callable[[], bool] = find("torch.jit.is_tracing") or bool
_enable_record_function = require("torch._C._autograd._enable_record_function", _APIS)


class ModeStack(Struct, frozen=True):
    """This thread's modes. We push directly: `with mode` also sets global flags, which other threads would reset."""

    push: Callable[[Any], None]
    pop: Callable[[], Any]
    size: Callable[[], int]
    at: Callable[[int], Any]

    def top(self) -> Any:
        size = self.size()
        return self.at(size - 1) if size else None

    def remove(self, mode: Any) -> None:
        """Take a mode out, even from under modes that the program entered and never left."""
        above = []
        while any(self.at(index) is mode for index in range(self.size())):
            above.append(self.pop())
        for other in reversed(above[:-1]):
            self.push(other)

    @contextmanager
    def without(self, unwanted: Callable[[Any], bool]) -> Iterator[None]:
        """Take some modes out for a while, then put them back where they were."""
        popped = []
        while any(unwanted(self.at(index)) for index in range(self.size())):
            popped.append(self.pop())
        others = [mode for mode in reversed(popped) if not unwanted(mode)]
        for mode in others:
            self.push(mode)
        try:
            yield
        finally:
            for _ in others:
                self.pop()
            for mode in reversed(popped):
                self.push(mode)


FUNCTION_MODES = ModeStack(
    require("torch._C._push_on_torch_function_stack", _APIS),
    require("torch._C._pop_torch_function_stack", _APIS),
    require("torch._C._len_torch_function_stack", _APIS),
    require("torch._C._get_function_stack_at", _APIS),
)


@cache
def dispatch_modes() -> ModeStack:
    return ModeStack(
        require("torch.utils._python_dispatch._push_mode", _ATEN),
        require("torch.utils._python_dispatch._pop_mode", _ATEN),
        require("torch._C._len_torch_dispatch_stack", _ATEN),
        require("torch._C._get_dispatch_stack_at", _ATEN),
    )


@cache
def dispatch_mode_class(handler: type) -> Any:
    """A dispatch mode with the methods of `handler`. It is made on first use, since tracing APIs does not need it."""

    class Mode(handler, require("torch.utils._python_dispatch.TorchDispatchMode", _ATEN)):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or each call goes through a slow wrapper, and the first imports torch._dynamo

    return Mode


def direct_call(operator: Any) -> Callable[..., Any]:
    """The C++ function behind an operator, which saves one Python frame on each call."""
    is_plain = type(operator) is find("torch._ops.OpOverload")
    return getattr(operator, "_op", operator) if is_plain else operator  # type: ignore[no-any-return]


class Schema(Struct, frozen=True):
    name: str
    """As selective builds spell it: `aten::add.Tensor`, or `aten::relu` for a default overload."""
    arguments: tuple[str, ...] = ()
    tensor_arguments: frozenset[str] = frozenset()
    higher_order: bool = False


def schema_of(operator: Any) -> Schema:
    schema = getattr(operator, "_schema", None)
    if schema is None:
        return Schema(f"higher_order::{operator.name()}", higher_order=True)
    return Schema(
        f"{schema.name}.{schema.overload_name}" if schema.overload_name else schema.name,
        tuple(argument.name for argument in schema.arguments),
        frozenset(argument.name for argument in schema.arguments if "Tensor" in str(argument.type)),
    )


def compiler_stance(stance: str) -> AbstractContextManager[Any]:
    set_stance = find("torch.compiler.set_stance")
    return set_stance(stance) if set_stance else nullcontext()


def script_callables() -> list[type]:
    """The classes whose `__call__` enters TorchScript."""
    return [kind for name in ("ScriptFunction", "ScriptMethod") if (kind := find(f"torch._C.{name}"))]


def graph_capturers() -> list[tuple[Any, str]]:
    """The functions that need the compiler even in eager code: export, and what lies behind `torch.cond`."""
    places = (("torch.export", "export"), ("torch._higher_order_ops.utils", "_hop_compile_and_call"))
    return [(module, name) for path, name in places if hasattr(module := find(path), name)]


def data_loader_signal_setup() -> list[tuple[Any, str]]:
    """The function with which a DataLoader's worker installs its own handler of SIGTERM."""
    module, name = find("torch.utils.data._utils.signal_handling"), "_set_worker_signal_handlers"
    return [(module, name)] if hasattr(module, name) else []


def prepare_to_replace_has_torch_function(function: Callable[..., Any]) -> None:
    """TorchScript and Dynamo know the original by identity. Register the new one, and let Dynamo cache the old."""
    if handlers := find("torch._dynamo.variables.torch.TorchInGraphFunctionVariable._get_handlers"):
        handlers()
    if register := find("torch.jit._builtins._register_builtin"):
        register(function, "aten::has_torch_function")


def is_tensor_method(function: Any) -> bool:
    return any(member is function for member in vars(torch.Tensor).values())


@cache
def _guards() -> list[Callable[[], AbstractContextManager[Any]]]:
    """The guards that hide calls from dispatch modes and transforms, of those that this torch has."""
    found = find("torch.utils._mode_utils.no_dispatch"), find("torch._C._DisableFuncTorch")
    return [guard for guard in found if inspect.isfunction(guard) or hasattr(guard, "__enter__")]


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own calls inside it reach no dispatch mode, transform or profiler."""
    with ExitStack() as guards:
        for guard in _guards():
            guards.enter_context(guard())
        _enable_record_function(False)
        guards.callback(_enable_record_function, True)  # torch's default; it has no way to ask
        yield


@contextmanager
def kernel_calls(found: Callable[[str, bool, str], None]) -> Iterator[None]:
    """Profile this thread, then report every operator that ran, those called by other operators included.

    `found` gets the operator's name, whether it ran in a backward pass, and the name of the operator that called it.
    """
    feature = "tracing at the level `kernels`"
    if require("torch._C._autograd._profiler_enabled", feature)():
        raise OpmatrixError(f"{feature} uses torch's profiler, which is running already. Stop it, or use `both`.")
    settings = require("torch._C._profiler._ExperimentalConfig", feature)(capture_overload_names=True)
    profiler: Any = torch.autograd.profiler.profile(use_kineto=True, experimental_config=settings)
    # Without users' `record_function` ranges, which may be open when the profiler stops.
    scopes = require("torch._C._profiler.RecordScope", feature)
    with _quiet_kineto():
        profiler._prepare_trace()
        start = require("torch._C._autograd._enable_profiler", feature)
        start(profiler.config(), profiler.kineto_activities, {scopes.FUNCTION, scopes.BACKWARD_FUNCTION})
    try:
        yield
    finally:
        results = require("torch._C._autograd._disable_profiler", feature)()
        events = results.experimental_event_tree()
        waiting = [(event, False, "") for event in events]
        while waiting:
            event, backward, within = waiting.pop()
            if _is_operator(event.name):
                name = f"{event.name}.{event.overload_name}" if event.overload_name else event.name
                found(name, backward, within)
                within = name
            backward = backward or event.name.startswith("autograd::engine::evaluate_function")
            waiting += [(child, backward, within) for child in event.children]


@contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Silence the profiler's library, which would add two lines to stderr for each label. It reads the level once."""
    chosen = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if not chosen:
            del os.environ["KINETO_LOG_LEVEL"]


@cache
def _is_operator(name: str) -> bool:
    kernel = parse_kernel(name) if "::" in name else None
    return kernel is not None and hasattr(getattr(torch.ops, kernel.namespace), kernel.base)


_BOOKKEEPING = ("aten::empty", "aten::detach", "aten::lift_fresh", "aten::alias", "aten::clone", "aten::_unsafe_view")


class KernelCall(Struct, frozen=True):
    kernel: Any
    args: tuple[Any, ...]
    """With copies of the tensors, as they were before the call."""
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """Such as `aten::add.Tensor`."""
        return str(self.kernel.name())

    @property
    def tags(self) -> set[str]:
        """The kernel's tags, and `mutates` if it writes to an argument."""
        return {tag.name for tag in self.kernel.tags} | ({"mutates"} if self.kernel._schema.is_mutable else set())

    @property
    def is_pointwise(self) -> bool:
        return "pointwise" in self.tags

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it only allocates, copies or views."""
        return self.name.startswith(_BOOKKEEPING) or bool(getattr(self.kernel, "is_view", False))


class _KernelRecorder:
    def __init__(self, calls: list[KernelCall]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mutates = kernel._schema.is_mutable
        kept = tuple(arg.clone() if mutates and isinstance(arg, torch.Tensor) else arg for arg in args)
        self.calls.append(KernelCall(kernel, kept, kwargs or {}))
        return kernel(*args, **(kwargs or {}))


def record_kernels(call: Callable[[], Any]) -> list[KernelCall]:
    """The ATen kernels that a call runs, in order."""
    calls: list[KernelCall] = []
    with dispatch_mode_class(_KernelRecorder)(calls):
        call()
    return calls
