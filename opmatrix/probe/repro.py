"""Scripts that need only torch and show a failure. Each is run before it is kept."""

import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import torch

from opmatrix.engine.compare import Tolerance
from opmatrix.internals.functorch import FALLBACK_SWITCH, enable_fallback
from opmatrix.model.causes import Cause
from opmatrix.model.messages import classify
from opmatrix.probe.problem import Problem
from opmatrix.engine.spelling import Fidelity, spell_tensor, spell_tuple

Mode = Literal["forward", "reverse"]
Script = Callable[[Fidelity], str]
Dims = tuple[int | None, ...]
_FILE = "<reproduction>"
_FALLBACK_AS_ERROR = "warnings.filterwarnings('error', '.*performance drop')"
_LONG = 3000
_TRUE_TO_THE_SAMPLE = (Fidelity.ROUNDED, Fidelity.EXACT)


def _script(problem: Problem, tensors: Iterable[tuple[str, torch.Tensor]], ending: Sequence[str]) -> Script:
    named = list(tensors)

    def write(fidelity: Fidelity) -> str:
        inputs = [f"{name} = {spell_tensor(tensor, fidelity)}" for name, tensor in named]
        body = "\n".join([*problem.source(), "", *inputs, *ending])
        header = ["import warnings", ""] if "warnings." in body else []
        header.append("import torch")
        if used := [name for name in ("jvp", "vjp", "vmap") if re.search(rf"(?<![.\w]){name}\(", body)]:
            header.append(f"from torch.func import {', '.join(used)}")
        seed = ["torch.manual_seed(0)", ""] if "rand" in body or "module" in body else []
        return "\n".join([*header, "", *seed, body, ""])

    return write


def batching_script(
    problem: Problem, inputs: Sequence[torch.Tensor], dims: Dims, shows: str, tolerance: Tolerance | None = None
) -> Script:
    """`shows` is `error`, `fallback`, `types` or `values`."""
    name = problem.entry
    option = ", randomness='different'" if problem.is_random else ""
    batched = f"vmap({name}, in_dims{option})(*args)"
    ending = [
        f"args, in_dims = {spell_tuple(list(problem.names))}, {dims}",
        f"loop = [{name}(*(a if d is None else a.select(d, i) for a, d in zip(args, in_dims))) for i in range(2)]",
    ]
    if shows == "fallback":
        ending.append(_FALLBACK_AS_ERROR)
    if shows in ("error", "fallback"):
        ending.append(batched)
    else:
        ending += [f"got = {batched}", "expected = tuple(map(torch.stack, zip(*loop)))"]
        ending.append(_same_types("got", "expected") if tolerance is None else _close("got", "expected", tolerance))
    return _script(problem, zip(problem.names, inputs, strict=True), ending)


def _same_types(got: str, expected: str) -> str:
    got, expected = (f"[(t.shape, t.dtype) for t in {name}]" for name in (got, expected))
    return f"types = {got}, {expected}\nassert types[0] == types[1], types"


def _close(got: str, expected: str, tolerance: Tolerance) -> str:
    relative = tolerance.rounding * 10
    options = f"rtol={relative:g}, atol={relative * tolerance.floor:g}, equal_nan=True"
    return f"torch.testing.assert_close({got}, {expected}, {options})"


def _directions(letter: str, tensors: Sequence[torch.Tensor]) -> tuple[list[tuple[str, torch.Tensor]], str]:
    named = [(f"{letter}{index}", tensor) for index, tensor in enumerate(tensors)]
    return named, spell_tuple([name for name, _ in named])


def derivative_script(problem: Problem, mode: Mode, *, types: bool = False) -> Script:
    """Ends in the call that raises, or with `types` in a comparison of shapes and dtypes."""
    function, primals = problem.spell_of_primals(), spell_tuple(problem.primal_names)
    ending = [f"outputs = {problem.entry}({', '.join(problem.names)})  # works without the transform"]
    if mode == "forward":
        named, vectors = _directions("v", problem.tangents)
        call, like = f"jvp({function}, {primals}, {vectors})[1]", "outputs"
    else:
        named, vectors = _directions("w", problem.cotangents)
        call, like = f"vjp({function}, {', '.join(problem.primal_names)})[1]({vectors})", primals
    ending += [f"got = {call}", _same_types("got", like)] if types else [call]
    return _script(problem, [*zip(problem.names, problem.first, strict=True), *named], ending)


def wrong_derivative_script(
    problem: Problem, witness: Problem, mode: Mode, step: float, tolerance: Tolerance
) -> Script:
    """Each of the three methods should give the same number, w.(Jv)."""
    tangents, spelt_tangents = _directions("v", problem.tangents)
    cotangents, spelt_cotangents = _directions("w", problem.cotangents)
    by_autograd = (
        f"torch.autograd.functional.vjp({'fn' if witness is problem else witness.spell_of_primals()}, xs, ws)[1]"
    )
    gradients = "vjp(fn, *xs)[1](ws)" if mode == "reverse" else by_autograd
    ending = [
        f"fn = {problem.spell_of_primals()}",
        f"xs, vs, ws = {spell_tuple(problem.primal_names)}, {spelt_tangents}, {spelt_cotangents}",
        "dot = lambda ps, qs: sum((p.conj() * q).sum().real for p, q in zip(ps, qs)).item()",
        "at = lambda h: dot(ws, fn(*(x + h * v for x, v in zip(xs, vs))))",
        f"numeric = (at({step:g}) - at(-{step:g})) / {2 * step:g}",
        "forward = dot(ws, jvp(fn, xs, vs)[1])",
        f"reverse = dot({gradients}, vs)",
        "print(f'{numeric=} {forward=} {reverse=}')",
        _close("reverse" if mode == "forward" else "forward", "numeric", tolerance) + "  # holds",
        _close(mode, "numeric", tolerance),
    ]
    return _script(witness, [*zip(problem.names, problem.first, strict=True), *tangents, *cotangents], ending)


def unchecked(script: Script) -> Callable[[], str]:
    """For a crash, which cannot be tried here."""
    return lambda: script(Fidelity.EXACT)


def showing_error(script: Script, error: Exception) -> Callable[[], str]:
    kind, diagnosis = type(error), classify(str(error))
    return lambda: _shortest(script, Fidelity, lambda seen: type(seen) is kind and classify(str(seen)) == diagnosis)


def showing_fallback(script: Script) -> Callable[[], str]:
    def is_fallback(error: Exception) -> bool:
        return classify(str(error)).cause is Cause.FALLBACK

    def forbidding(fidelity: Fidelity) -> str:
        """Under `torch.ops`, the warning never reaches Python's filters."""
        text = script(fidelity).removeprefix("import warnings\n\n")
        return text.replace(_FALLBACK_AS_ERROR, f"{FALLBACK_SWITCH}(False)")

    def write() -> str:
        try:
            return _shortest(script, Fidelity, is_fallback) or _shortest(forbidding, Fidelity, is_fallback)
        finally:
            enable_fallback()

    return write


def showing_miss(script: Script, *, any_floats: bool = False) -> str:
    """Empty when the miss does not reproduce.

    Random inputs could leave the operator's domain. So they only stand in for a long script that has shown the miss,
    and only with `any_floats`, where the reference holds anywhere.
    """

    def is_miss(error: Exception) -> bool:
        return isinstance(error, AssertionError)

    text = _shortest(script, _TRUE_TO_THE_SAMPLE, is_miss)
    if any_floats and len(text) > _LONG:
        return _shortest(script, [Fidelity.RANDOM_FLOATS], is_miss) or text
    return text


def _shortest(script: Script, fidelities: Iterable[Fidelity], is_it: Callable[[Exception], bool]) -> str:
    tried = set()
    for fidelity in fidelities:
        text = script(fidelity)
        if text not in tried and (error := _error_in_last_line(text)) and is_it(error):
            return text
        tried.add(text)
    return ""


def _error_in_last_line(text: str) -> Exception | None:
    # Seeding every backend is slow, and the CPU's generator is what a script on the CPU draws from.
    runnable = text if "device=" in text else text.replace("torch.manual_seed(", "torch.default_generator.manual_seed(")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(compile(runnable, _FILE, "exec"), {"print": lambda *args: None})
        except Exception as error:
            lines = [
                line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE
            ]
            return error if lines and lines[0] == text.count("\n") else None
    return None
