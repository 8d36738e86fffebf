"""Writing values as Python source, and failures as scripts that need only torch.

A script defines a function for each level of a problem, then the inputs, and ends with lines that show the failure.
Each is run before it is kept, and counts only if it fails in its last line, in the expected way.
"""

import ast
import itertools
import keyword
import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, IntEnum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from opmatrix.engine.compare import DOUBLE, Comparison, Tolerance, tolerance_for
from opmatrix.engine.naming import api_name, dtype_name
from opmatrix.engine.problem import Problem
from opmatrix.internals.functorch import FALLBACK_SWITCH, clean_compiler_state, enable_fallback
from opmatrix.internals.tensors import is_inexact
from opmatrix.model.causes import Cause
from opmatrix.model.messages import classify

TensorWriter = Callable[[torch.Tensor], str]
CONSTRUCTOR = "_opmatrix_constructor"
"""The attribute in which a module keeps its constructor's arguments."""
LONG_SCRIPT = 8000
"""Above this many characters, a shorter script is looked for."""
_SHORT_LITERAL = 16


class Fidelity(IntEnum):
    """How closely a script's tensors follow the sample's. The shortest that still shows the failure is kept."""

    RANDOM = 0
    RANDOM_FLOATS = 1
    EXACT = 2


def arguments_source(args: Any, kwargs: dict[str, Any], tensor: TensorWriter) -> str:
    return ", ".join(
        [*(to_source(item, tensor) for item in args), *(f"{k}={to_source(v, tensor)}" for k, v in kwargs.items())]
    )


def options_source(**options: Any) -> str:
    """Keyword arguments of a transform, each after a comma. Those that have torch's default are left out."""
    return "".join(f", {name}={value!r}" for name, value in options.items() if value not in (None, False, "error"))


def tuple_source(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def to_source(value: Any, tensor: TensorWriter) -> str:
    """An expression for an argument. `tensor` writes the tensors in it."""
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if isinstance(value, list):
        return f"[{', '.join(to_source(item, tensor) for item in value)}]"
    if isinstance(value, tuple):
        return tuple_source([to_source(item, tensor) for item in value])
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {to_source(item, tensor)}" for key, item in value.items()) + "}"
    if isinstance(value, torch.nn.Module):
        args, kwargs = getattr(value, CONSTRUCTOR, ((), {}))
        return f"torch.nn.{type(value).__name__}({arguments_source(args, kwargs, tensor)})"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, torch.Generator):
        return "torch.Generator()"
    if isinstance(value, Enum):
        return f"{type(value).__module__}.{type(value).__name__}.{value.name}"
    if type(value).__module__ == "numpy":
        return to_source(value.tolist(), tensor)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if callable(value):
        return api_name(value) or getattr(value, "__name__", type(value).__name__)
    if hasattr(value, "__dataclass_fields__"):
        fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
        return f"{type(value).__module__}.{type(value).__name__}({arguments_source((), fields, tensor)})"
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


def tensor_type(tensor: torch.Tensor) -> str:
    """Such as `float32[3, 4]`."""
    layout = "" if tensor.layout == torch.strided else f"{str(tensor.layout).removeprefix('torch.')} "
    return f"{layout}{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def tensor_source(tensor: torch.Tensor, fidelity: Fidelity = Fidelity.EXACT) -> str:
    if tensor.layout != torch.strided:
        return f"{tensor_source(tensor.to_dense(), fidelity)}.{_conversion_to(tensor)}"
    if tensor.is_conj():
        return f"{tensor_source(tensor.conj(), fidelity)}.conj()"
    shape = tuple(tensor.shape)
    options = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    options += "" if tensor.device.type == "cpu" else f", device='{tensor.device}'"
    if not tensor.numel():
        return f"torch.zeros({shape}{options})"
    if is_inexact(tensor) and fidelity <= Fidelity.RANDOM_FLOATS and tensor.element_size() == 1:
        values = f"torch.rand({shape}).to({options.removeprefix(', ')})"  # `rand` has no kernel for float8
    elif is_inexact(tensor) and fidelity <= Fidelity.RANDOM_FLOATS:
        values = f"torch.rand({shape}{options})"
    elif fidelity is Fidelity.RANDOM and tensor.numel() > _SHORT_LITERAL:
        values = f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape}{options})"
    else:
        digits = 17 if tolerance_for(tensor) is DOUBLE else 9  # enough to give back every bit
        values = f"torch.tensor({_numbers(tensor.cpu().tolist(), digits)}{options})"
    strides, offset = tensor.stride(), tensor.storage_offset()
    if fidelity is Fidelity.RANDOM or 0 in strides or (tensor.is_contiguous() and not offset):
        return values
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return f"torch.zeros({length}{options}).as_strided({shape}, {strides}, {offset}).copy_({values})"


def _conversion_to(tensor: torch.Tensor) -> str:
    if tensor.is_mkldnn:
        return "to_mkldnn()"
    if tensor.layout not in (torch.sparse_bsr, torch.sparse_bsc):
        return f"to_sparse(layout={tensor.layout})"
    start = tensor.dim() - tensor.dense_dim() - 1  # past the batch dimensions and the one that counts blocks
    return f"to_sparse(layout={tensor.layout}, blocksize={tuple(tensor.values().shape[start : start + 2])})"


def _numbers(values: Any, digits: int) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_numbers(item, digits) for item in values)}]"
    if isinstance(values, complex):
        return f"complex({_numbers(values.real, digits)}, {_numbers(values.imag, digits)})"
    return to_source(float(f"{values:.{digits}g}") if isinstance(values, float) else values, tensor_type)


_FILE = "<reproduction>"
_MODULE_NUMBERS = itertools.count()
_TRANSFORMS = ("grad", "grad_and_value", "jacfwd", "jacrev", "jvp", "vjp", "vmap")
_HELPERS = {
    "real(t)": "return torch.view_as_real(t.resolve_conj()) if t.is_complex() else t",
    "double(t)": "return t.cdouble() if t.is_complex() else t.double() if t.is_floating_point() else t",
    "dot(ps, qs)": "return sum((p.to_dense().conj() * q.to_dense()).sum().real for p, q in zip(ps, qs)).item()",
}


def write_script(
    problem: Problem,
    ending: Sequence[str],
    fidelity: Fidelity = Fidelity.EXACT,
    extra: Mapping[str, Tensor] | None = None,
) -> str:
    """The functions of every level, the inputs with any `extra` tensors, and then `ending`."""
    assert problem.plain.source
    lines = list(problem.plain.source())
    for inner, level in itertools.pairwise(problem.chain):
        assert level.step
        lines += [
            "",
            f"def {level.call_source}:",
            *(f"    {line}".rstrip() for line in level.step.source(inner, level.names)),
        ]
    tensors = {**dict(zip(problem.names, problem.inputs, strict=True)), **(extra or {})}
    code = "\n".join([*lines, *ending])

    def uses(name: str) -> bool:
        return bool(re.search(rf"(?<![.\w]){name}[(,]", code))

    header = ["import warnings", ""] if "warnings." in code else []
    header.append("import torch")
    if used := list(filter(uses, _TRANSFORMS)):
        header.append(f"from torch.func import {', '.join(used)}")
    helpers = [f"def {head}:\n    {body}\n" for head, body in _HELPERS.items() if uses(head.partition("(")[0])]
    inputs = [f"{name} = {tensor_source(tensor, fidelity)}" for name, tensor in tensors.items()]
    body = "\n".join([*helpers, *lines, "", *inputs, *ending])
    seed = ["torch.manual_seed(0)", ""] if "rand" in body or "module" in body else []
    return "\n".join([*header, "", *seed, body, ""])


def with_names(script: str, names: Sequence[str]) -> str:
    """The script with these names for `x0`, `x1`, ..., and with `tangent2` and `cotangent3` for `t2` and `u3`."""
    nodes = list(ast.walk(ast.parse(script)))
    used = {getattr(node, field, None) for node in nodes for field in ("id", "name")}
    used |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    used -= {f"x{index}" for index in range(len(names))}
    renamed: dict[str, str] = {}
    for index, name in enumerate(names):
        name = re.sub(r"\W+", "_", name).strip("_")
        while name in used or keyword.iskeyword(name) or not name.isidentifier():
            name = f"{name}_" if name[:1].isalpha() else f"x{name}"
        used.add(renamed.setdefault(f"x{index}", name))

    def rename(match: re.Match[str]) -> str:
        words = {"t": "tangent", "u": "cotangent"}
        return words[match[1]] + match[2] if match[1] in words else renamed.get(match[0], match[0])

    # A keyword argument, an attribute and a string keep their spelling.
    return re.sub(r"(?<![\w.'\"])([xtu])(\d+)\b(?!=)", rename, script)


def assertion(comparison: Comparison, tolerance: Tolerance) -> list[str]:
    """Lines that compare `actual` with `expected`, and that would pass if the result were right."""
    if comparison.of_types:
        actual, expected = (f"[(tuple(t.shape), t.dtype) for t in {name}]" for name in ("actual", "expected"))
        return [f"types = {actual}, {expected}", "assert types[0] == types[1], types"]
    relative = math.sqrt(tolerance.rounding * tolerance.wrong)
    options = f"rtol={relative:.1g}, atol={relative * comparison.floor:.1g}"
    return [f"torch.testing.assert_close(actual, expected, {options}, equal_nan=True, check_dtype=False)"]


def showing_mismatch(problem: Problem, ending: Sequence[str], extra: Mapping[str, Tensor] | None = None) -> str:
    """A script whose last line fails its assertion. Empty if the mismatch does not reproduce."""
    text = write_script(problem, ending, Fidelity.EXACT, extra)
    # Random inputs may leave the function's domain. That matters to finite differences, which bring `extra` tensors.
    shorter = (
        [write_script(problem, ending, Fidelity.RANDOM_FLOATS)] if len(text) > LONG_SCRIPT and extra is None else []
    )
    if not isinstance(_error_in_last_line(text), AssertionError):
        return ""
    return next((one for one in shorter if isinstance(_error_in_last_line(one), AssertionError)), text)


def showing_error(problem: Problem, error: Exception, before: Sequence[str] = ()) -> Callable[[], str]:
    """A function that finds a script with the same error. The lines `before` show that the call is valid."""
    kind, classified = type(error), classify(error)

    def is_expected(seen: Exception) -> bool:
        return type(seen) is kind and classify(seen) == classified

    def script() -> str:
        checks = (
            [before] if before or not problem.inner else [[f"{_without_derivatives(problem).call_source}  # works"], []]
        )
        texts = (_shortest(problem, [*lines, problem.call_source], is_expected) for lines in checks)
        return next(filter(None, texts), "")

    return script


def _without_derivatives(problem: Problem) -> Problem:
    """The innermost level that takes the same inputs. If it runs, a script's random inputs are valid ones."""
    inner = problem.inner
    if inner is None or any(own is not other for own, other in zip(problem.inputs, inner.inputs, strict=False)):
        return problem
    return _without_derivatives(inner)


def showing_fallback(problem: Problem) -> str:
    """A script that turns the fallback into an error."""

    def is_expected(error: Exception) -> bool:
        return classify(error).cause is Cause.FALLBACK

    # The second is for calls through `torch.ops`, whose warnings never reach Python's filters.
    switches = ("warnings.filterwarnings('error', '.*performance drop')", f"{FALLBACK_SWITCH}(False)")
    scripts = (_shortest(problem, [line, problem.call_source], is_expected, unless=line) for line in switches)
    return next(filter(None, scripts), "")


def _shortest(
    problem: Problem, ending: Sequence[str], is_expected: Callable[[Exception], bool], unless: str = ""
) -> str:
    """The script at the lowest fidelity that raises the expected error. Empty if none does.

    Without the line `unless` it must pass, which shows that its random inputs are valid.
    """
    for fidelity in Fidelity:
        text = write_script(problem, ending, fidelity)
        error = _error_in_last_line(text)
        if not error or not is_expected(error):
            continue
        if not unless or fidelity is Fidelity.EXACT or not _error_in_last_line(text.replace(unless, "")):
            return text
    return ""


def _error_in_last_line(text: str) -> Exception | None:
    """Run a script. None if it passes, or fails before its last line."""
    # Seeding every backend is slow, and the CPU's generator is what a script on the CPU draws from.
    runnable = text if "device=" in text else text.replace("torch.manual_seed(", "torch.default_generator.manual_seed(")
    module = new_module()
    try:
        with warnings.catch_warnings(), clean_compiler_state(enabled="torch.compile(" in text):
            warnings.simplefilter("ignore")
            exec(compile(runnable, _FILE, "exec"), vars(module))
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == _FILE]
        return error if lines and lines[0] == text.count("\n") else None
    finally:
        del sys.modules[module.__name__]
        if FALLBACK_SWITCH in text:
            enable_fallback()
    return None


def new_module() -> ModuleType:
    """An empty module with a new name, to run a script in. Dynamo imports a function's module, and caches it."""
    module = ModuleType(f"reproduction_{next(_MODULE_NUMBERS)}")
    sys.modules[module.__name__] = module
    return module
