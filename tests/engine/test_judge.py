"""The judge by itself, on plain problems."""

import gc

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from opmatrix.engine.call import Call, OutOfMemory
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import Status
from opmatrix.engine.problem import Problem
from opmatrix.engine.steps import Vmap, compose, jacobian_entries, sample_of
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


PASSED, INCONCLUSIVE = Status.PASSED, Status.INCONCLUSIVE
INNOCENT = {
    "a tie": ("vjp", torch.median, double(1, 1, 1), PASSED, Reason.UNSTEADY),
    "a kink, at second order": ("jvpvjp", torch.abs, double(0, 0), INCONCLUSIVE, Reason.UNSTEADY),
    "a norm at zero": ("jacfwd(jacfwd)", torch.linalg.norm, double(0, 0), INCONCLUSIVE, Reason.UNSTEADY),
    "a staircase": (
        "jvp",
        lambda x: torch.div(5, x, rounding_mode="trunc"),
        double(1.2345e-4, 1),
        PASSED,
        Reason.UNSTEADY,
    ),
    "huge values": ("jvp", lambda x: x - 1e38, double(1, 2), PASSED, Reason.UNSTEADY),
    "lost digits": ("jvp", lambda x: (x.sin() + 1e7) - 1e7, double(0.3, 1.2), PASSED, None),
    "an infinite slope": ("jvp", torch.sqrt, double(0, 1), INCONCLUSIVE, Reason.NOT_FINITE),
    "a NaN by the chain rule": (
        "vjp",
        lambda x: torch.where(x > 0, x.sqrt(), 0.0),
        double(-1, 1),
        INCONCLUSIVE,
        Reason.NOT_FINITE,
    ),
    "a symmetric matrix": ("vjp", torch.linalg.cholesky, double([2, 0.5], [0.5, 1]), PASSED, None),
    "equal eigenvalues": ("jvp", torch.linalg.eigvalsh, double([1, 0], [0, 1]), PASSED, Reason.UNSTEADY),
    "memory layout": ("vmap", lambda x: x + x.storage_offset(), double([1, 2], [3, 4]), INCONCLUSIVE, Reason.LAYOUT),
    "memory layout in a derivative": (
        "jvp",
        custom(lambda x: x * x.stride(0), jvp=lambda t, x: 3 * t),
        double(1, 2),
        INCONCLUSIVE,
        Reason.LAYOUT,
    ),
    "a jump": (
        "vmap",
        custom(lambda x: (x > 1).to(x.dtype), vmap=lambda x: (x >= 1).to(x.dtype)),
        double([1, 2], [1, 0]).float(),
        INCONCLUSIVE,
        Reason.SENSITIVE,
    ),
    "a loop that fails too": (
        "vmap",
        lambda x: x * (1 // int(x[0])),
        double([1], [0]),
        INCONCLUSIVE,
        Reason.LOOP_FAILS,
    ),
}


@pytest.mark.parametrize("case", INNOCENT)
def test_an_innocent_mismatch_gets_its_reason(case):
    name, function, x, *expected = INNOCENT[case]
    judgement = Judge()(problem_of(name, function, x))
    assert [judgement.status, judgement.reason] == expected


def test_a_repeated_index_excuses_the_gradient_of_an_overwritten_value():
    call = Call(torch.index_put, (double(0, 0), (torch.tensor([0, 0, 1]),), double(1, 2, 3)))
    judgement = Judge()(compose(transform_named("vjp"), Problem.of(call, call.tensors, wrt=(2,))))
    assert (judgement.status, judgement.reason) == (INCONCLUSIVE, Reason.REPEATED_INDICES)


def test_equal_members_prove_nothing():
    plain = Problem.of(Call(torch.sin, (double(1, 2),)), [double(1, 2)])
    problem = Vmap({0: (double([1, 2], [1, 2]), 0)}, members=[plain, plain]).apply(plain)
    assert Judge()(problem).reason is Reason.ALIKE


def test_a_mismatch_that_its_script_does_not_show_is_not_called_wrong():
    problem = problem_of("jvp", custom(torch.square, jvp=slope(5)), points(3), "def f(x0):\n    return (x0 * x0,)")
    judgement = Judge()(problem)
    assert (judgement.status, judgement.reason) == (INCONCLUSIVE, Reason.NOT_REPRODUCED)


def test_a_search_follows_up_a_slight_difference_at_another_point():
    function = custom(torch.square, RIGHT, lambda t, x: t * (2 * x + 2e-4 + (x - 1) ** 2))
    problem = problem_of("jvp", function, double(1, 1, 1))
    assert Judge()(problem).reason is Reason.SLIGHT
    assert Judge(search=True)(problem).status is Status.WRONG


def test_a_gradient_that_is_wrong_for_a_later_member_only_is_found():
    function = custom(torch.square, lambda g, x: 2 * g * x.abs())
    assert Judge()(problem_of("vmap(vjp)", function, double([1, 2], [-1, -2]))).status is Status.WRONG


def test_a_gradient_must_equal_that_of_ordinary_autograd_even_if_it_is_custom():
    def backward(gradient, x):
        return gradient * (-2 if torch._C._are_functorch_transforms_active() else -1)

    judgement = Judge()(problem_of("grad", custom(torch.clone, backward), points(3)))
    assert judgement.mismatch.reference is Reference.AUTOGRAD


def test_a_large_input_is_judged_and_left_as_it_was():
    problem = problem_of("jvp", torch.sin, points(1_100_000))
    assert Judge()(problem).references == (Reference.AUTOGRAD, Reference.DIFFERENCES)
    assert torch.equal(problem.in_double().inputs[0], points(1_100_000).double())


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


def test_a_derivative_beyond_the_range_of_its_dtype_is_not_called_wrong():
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
