"""The judge by itself, on plain problems."""

import gc

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from opmatrix.engine.call import Call
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import Status
from opmatrix.engine.observe import OutOfMemory
from opmatrix.engine.problem import Problem
from opmatrix.engine.steps import compose, jacobian_entries, sample_of
from opmatrix.internals.tensors import tensors_in
from opmatrix.model.causes import Reason, Reference
from opmatrix.model.transforms import transform_named
from tests.engine.faults import CASES, RIGHT, custom, power_with_slope, slope


def problem_of(name, function, x, source=None, backend=""):
    """`x` has one leading dimension for each batching step."""
    transform = transform_named(name).with_options(backend=backend, in_dims=(0,))
    lines = source and (lambda: source.splitlines())
    plain = Problem.of(Call(function, (x,)), sample_of([x], transform.levels), wrt=(0,), source=lines)
    return compose(transform, plain, [x])


def points(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_table(name, search):
    case, judge = CASES[name], Judge(search)
    source = f"from tests.engine.faults import CASES\ndef f(x0):\n    return (CASES[{name!r}].function(x0),)"
    found = {
        transform: judge(problem_of(transform, case.function, points(3, 4, dtype=case.dtype), source))
        for transform in case.wrong + case.works
    }
    expected = dict.fromkeys(case.wrong, Status.WRONG) | dict.fromkeys(case.works, Status.PASSED)
    assert {transform: judgement.status for transform, judgement in found.items()} == expected, found


@pytest.mark.parametrize(
    "name", ["jacrev(jacrev(jacrev))", "vmap(vmap(jvp(vjp)))", "grad(grad)", "vmap(hessian)", "jacfwd(vmap(jacrev))"]
)
def test_a_script_shows_the_miss_at_any_depth(name):
    source = (
        "from tests.engine.faults import CASES\ndef f(x0):\n    return (CASES['frozen_second_order'].function(x0),)"
    )
    judgement = Judge()(problem_of(name, CASES["frozen_second_order"].function, points(2, 2, 2), source))
    assert judgement.status is Status.WRONG
    with pytest.raises(AssertionError):
        exec(judgement.failure.script(), {})
    exec(judgement.failure.script().replace("CASES['frozen_second_order'].function", "torch.square"), {})


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize(
    ("name", "function", "x"),
    [
        ("jacfwd(jacfwd)", lambda x: x.cumprod(0).sum(), double(0.7, 0, 1.6)),
        ("jacfwd(jacfwd)", lambda a: torch.linalg.slogdet(a).logabsdet, double([2, 0.5], [-0.3, 1.4])),
        ("jvpjvp", lambda x: F.layer_norm(x, (3,)), double(0.2, 1.5, -0.9)),
        ("jacrev(jacrev(jacrev))", lambda x: F.layer_norm(x, (3,))[0], double(0.2, 1.5, -0.9)),
        ("hessian", torch.linalg.det, double([3, 0], [0, 3])),
        ("hessian", lambda x: torch.sinc(x).sum(), double(0, 0.4)),
        ("hessian", lambda x: (-torch.linalg.norm(x).square()).exp(), double(0, 0)),
        ("jacfwd", lambda x: x * 0.25, torch.tensor(1.5)),
    ],
)
def test_faults_of_torch(name, function, x):
    assert Judge()(problem_of(name, function, x)).status is Status.WRONG


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.median, double(1, 1, 1)),
        (torch.abs, double(0, 0)),
        (lambda x: torch.div(5, x, rounding_mode="trunc"), double(1.2345e-4, 1)),
        (lambda x: x - 1e38, double(1, 2)),
        (torch.linalg.norm, double(0, 0)),
        (torch.sqrt, double(0, 1)),
        (torch.linalg.cholesky, double([2, 0.5], [0.5, 1])),
        (torch.linalg.eigvalsh, double([1, 0], [0, 1])),
        (lambda x: torch.where(x > 0, x.sqrt(), 0.0), double(-1, 1)),
    ],
)
def test_kinks_and_domains_accuse_nobody(function, x):
    statuses = {Judge()(problem_of(name, function, x)).status for name in ("vjp", "jvp", "jvpvjp", "jacfwd(jacfwd)")}
    assert statuses <= {Status.PASSED, Status.INCONCLUSIVE}


def test_modes_that_differ_on_purpose_are_said_to():
    for name in ("vjp", "jvp"):
        judgement = Judge()(problem_of(name, CASES["no_grad"].function, points(4)))
        assert (judgement.reason, judgement.detail) == (Reason.MODES_DIFFER, "no_grad")


class WithoutFloat64(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors_in(result)):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


def test_a_device_without_float64_still_has_references():
    with WithoutFloat64():
        wrong, right = (
            [
                Judge(search)(problem_of(name, function, points(6)))
                for name in ("jvp", "vjp")
                for search in (False, True)
            ]
            for function in (custom(torch.square, slope(5), slope(5)), custom(torch.square, RIGHT, RIGHT))
        )
    assert {judgement.status for judgement in wrong} == {Status.WRONG}
    assert all(Reference.DIFFERENCES in judgement.references for judgement in right)


def test_running_out_of_memory_is_no_verdict():
    def greedy(x):
        return x + torch.empty(2**60, dtype=torch.uint8).sum()

    with pytest.raises(OutOfMemory):
        Judge()(problem_of("vmap", custom(torch.sin, vmap=greedy), points(2, 2)))


def test_only_what_is_built_counts_towards_the_size():
    assert jacobian_entries(problem_of("vmap(hessian)", torch.sin, points(2048, 2))) == 2048 * 4
    assert jacobian_entries(problem_of("per_sample_grad", torch.sin, points(2048, 2))) == 0


def collects_garbage(x):
    gc.collect()
    return x.sum()


@pytest.mark.torch_release("2.13.0")
def test_a_script_whose_compile_fails_does_not_fail_the_next_transform():
    plain = Problem(
        lambda x: ((x**3).sum() + x.sin().prod(),),
        (torch.ones(2, dtype=torch.float64),),
        (0,),
        source=lambda: ["def f(x0):", "    return ((x0**3).sum() + x0.sin().prod(),)"],
    )
    transform = transform_named("compile(vmap(hessian))").with_options(in_dims=(0,), backend="aot_eager")
    problem = compose(transform, plain, [torch.ones(3, 2, dtype=torch.float64)])
    gc.disable()
    try:
        assert "torch.compile(" in Judge()(problem).failure.script()
        assert torch.func.grad(collects_garbage)(torch.ones(2)).tolist() == [1, 1]
        assert torch.func.vmap(torch.func.grad(torch.sin))(torch.zeros(2)).tolist() == [1, 1]
    finally:
        gc.enable()


@pytest.mark.torch_release("2.13.0")
def test_a_failed_compile_does_not_fail_the_next():
    def judged(name, function):
        return Judge()(problem_of(name, function, points(3, 2, dtype=torch.float64), backend="aot_eager"))

    assert judged("compile(vmap(hessian))", lambda x: (x**3).sum() + x.sin().prod()).status is Status.RAISED
    assert torch.func.grad(collects_garbage)(torch.ones(2)).tolist() == [1, 1]
    after = judged("compile(vmap(grad))", torch.tanh)
    assert (after.status, after.references) == (Status.PASSED, (Reference.PLAIN_RUN,))


def test_a_derivative_beyond_the_range_of_its_dtype_accuses_nobody():
    # The powers fit float32. Their slopes, 46 / x times as large, do not.
    source = "def f(x0):\n    return (x0**46,)"
    problem = problem_of("jvp", lambda x: x**46, torch.tensor([6.8, 6.75, 6.85, 6.7]), source)
    assert problem.plain.outputs[0].isfinite().all() and problem.run().outputs[0].isinf().any()
    judgement = Judge(search=True)(problem)
    assert (judgement.status, judgement.reason) == (Status.PASSED, Reason.ROUNDING)


def test_an_element_that_overflows_excuses_no_other():
    source = "def f(x0):\n    return (function(x0),)"
    x = torch.tensor([6.88, 1.01, 0.99, 1.02])
    problem = problem_of("jvp", power_with_slope(3), x)
    assert problem.run().outputs[0].isinf().tolist() == [True, False, False, False]
    assert Judge(search=True)(problem).mismatch.reference is Reference.DOUBLE

    header = "from tests.engine.faults import power_with_slope\nfunction = power_with_slope(3)\n"
    script = Judge(search=True)(problem_of("jvp", power_with_slope(3), x, header + source)).failure.script()
    exec(script.replace("power_with_slope(3)", "power_with_slope(1)"), {})  # it passes once the formula is mended
