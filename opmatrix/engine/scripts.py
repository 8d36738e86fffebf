"""Scripts that need only torch and show a failure. Each is run before it is kept."""

import itertools
import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType

from torch import Tensor

from opmatrix.engine.compare import Comparison, Tolerance
from opmatrix.engine.problem import Problem
from opmatrix.engine.spelling import Fidelity, spell_tensor
from opmatrix.engine.steps import spell_call
from opmatrix.internals.functorch import FALLBACK_SWITCH, clean_compiler_state, enable_fallback
from opmatrix.model.causes import Cause
from opmatrix.model.messages import classify

_FILE = "<reproduction>"
_MODULE_NUMBERS = itertools.count()
_TRANSFORMS = ("grad", "grad_and_value", "jacfwd", "jacrev", "jvp", "vjp", "vmap")
_HELPERS = {
    "real": "return torch.view_as_real(t.resolve_conj()) if t.is_complex() else t",
    "double": "return t.cdouble() if t.is_complex() else t.double() if t.is_floating_point() else t",
}
_DOT = [
    "def dot(ps, qs):",
    "    return sum((p.to_dense().conj() * q.to_dense()).sum().real for p, q in zip(ps, qs)).item()",
]


def write_script(
    problem: Problem,
    ending: Sequence[str],
    fidelity: Fidelity = Fidelity.EXACT,
    extra: Mapping[str, Tensor] | None = None,
) -> str:
    """The functions of every level, the inputs, and then `ending`."""
    assert problem.plain.source
    lines = problem.plain.source()
    for level in problem.chain[1:]:
        assert level.step
        lines = [
            *lines,
            "",
            f"def {spell_call(level)}:",
            *(f"    {line}".rstrip() for line in level.step.source(level)),
        ]
    tensors = {**dict(zip(problem.names, problem.inputs, strict=True)), **(extra or {})}
    code = "\n".join([*lines, *ending])

    def uses(name: str) -> bool:
        return bool(re.search(rf"(?<![.\w]){name}[(,]", code))

    header = ["import warnings", ""] if "warnings." in code else []
    header.append("import torch")
    if used := list(filter(uses, _TRANSFORMS)):
        header.append(f"from torch.func import {', '.join(used)}")
    helpers = [line for name, body in _HELPERS.items() if uses(name) for line in (f"def {name}(t):", f"    {body}", "")]
    helpers += [*_DOT, ""] if uses("dot") else []
    inputs = [f"{name} = {spell_tensor(tensor, fidelity)}" for name, tensor in tensors.items()]
    body = "\n".join([*helpers, *lines, "", *inputs, *ending])
    seed = ["torch.manual_seed(0)", ""] if "rand" in body or "module" in body else []
    return "\n".join([*header, "", *seed, body, ""])


def assertion(comparison: Comparison, tolerance: Tolerance) -> list[str]:
    """Lines that compare `actual` with `expected`, and that would pass if the result were right."""
    if comparison.of_types:
        actual, expected = (f"[(tuple(t.shape), t.dtype) for t in {name}]" for name in ("actual", "expected"))
        return [f"types = {actual}, {expected}", "assert types[0] == types[1], types"]
    relative = math.sqrt(tolerance.rounding * tolerance.miss)
    options = f"rtol={relative:.1g}, atol={relative * comparison.floor:.1g}"
    return [f"torch.testing.assert_close(actual, expected, {options}, equal_nan=True, check_dtype=False)"]


def showing_miss(problem: Problem, ending: Sequence[str], extra: Mapping[str, Tensor] | None = None) -> str:
    """Empty when the miss does not reproduce."""
    text = write_script(problem, ending, Fidelity.EXACT, extra)
    return text if isinstance(_error_in_last_line(text), AssertionError) else ""


def plain_ending(problem: Problem, before: Sequence[str] = ()) -> list[str]:
    return [*before, spell_call(problem)]


def showing_error(problem: Problem, error: Exception, before: Sequence[str] = ()) -> Callable[[], str]:
    """`before` shows that the call is valid."""
    kind, classified = type(error), classify(error)

    def is_it(seen: Exception) -> bool:
        return type(seen) is kind and classify(seen) == classified

    return lambda: _shortest(problem, plain_ending(problem, before), is_it)


def showing_fallback(problem: Problem) -> str:
    def is_it(error: Exception) -> bool:
        return classify(error).cause is Cause.FALLBACK

    # Under `torch.ops`, the warning never reaches Python's filters.
    switches = ("warnings.filterwarnings('error', '.*performance drop')", f"{FALLBACK_SWITCH}(False)")
    try:
        return next(filter(None, (_shortest(problem, plain_ending(problem, [line]), is_it) for line in switches)), "")
    finally:
        enable_fallback()


def _shortest(problem: Problem, ending: Sequence[str], is_it: Callable[[Exception], bool]) -> str:
    texts: Iterable[str] = (write_script(problem, ending, fidelity) for fidelity in Fidelity)
    return next((text for text in texts if (error := _error_in_last_line(text)) and is_it(error)), "")


def _error_in_last_line(text: str) -> Exception | None:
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
    return None


def new_module() -> ModuleType:
    """A home for a script's code. Dynamo finds a function's globals by importing its module, and remembers the name."""
    module = ModuleType(f"reproduction_{next(_MODULE_NUMBERS)}")
    sys.modules[module.__name__] = module
    return module
