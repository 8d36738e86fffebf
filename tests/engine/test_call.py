"""What the probe and the checker both build on: a call, a transform's levels, and the record of a failed run."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from opmatrix.engine.call import Call
from opmatrix.engine.judgement import observe
from opmatrix.engine.problem import Problem
from opmatrix.engine.steps import compose, sample_of
from opmatrix.internals.functorch import clean_compiler_state
from opmatrix.internals.lookup import patched
from opmatrix.model.transforms import transform_named
from opmatrix.system.errors import OpmatrixError

A, B, C = (torch.full((2,), value) for value in (1.0, 2.0, 3.0))


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor
    name: str


def echo(*args, **kwargs):
    return args, kwargs


def test_tensors_are_swapped_wherever_they_lie():
    call = Call(echo, ([A, 5],), {"batch": Batch(B, "kept")})
    (listed,), keywords = call([C, A])
    assert listed[0] is C and listed[1] == 5
    assert keywords["batch"].ids is A and keywords["batch"].name == "kept"
    assert call.args[0][0] is A and call.kwargs["batch"].ids is B


def test_a_tensor_that_occurs_twice_is_one_tensor_only_if_tied():
    assert Call(torch.sub, (A, A))([C]).tolist() == [0, 0]
    assert Call(torch.sub, (A, A), tied=False)([C, A]).tolist() == [2, 2]


def test_arguments_may_contain_themselves():
    cycle = [A]
    cycle.append(cycle)
    assert Call(echo, (cycle,))([C])[0][0][0] is C


def test_autocast():
    matrix = torch.ones(2, 2)
    assert Call(torch.mm, (matrix, matrix), autocast=(("cpu", torch.bfloat16),))([matrix]).dtype == torch.bfloat16


def test_a_problem_of_a_call_compiles_without_a_graph_break():
    call = Call(lambda pair, scale: {"sum": (pair[0] + pair[1]) * scale, "none": None}, ([A, B],), {"scale": 2})
    problem = Problem.of(call, call.tensors)
    assert problem.outputs[0].tolist() == [6, 6]
    assert torch.compile(problem.function, backend="eager", fullgraph=True)(C, C)[0].tolist() == [12, 12]


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize("name", ["vmap(grad)", "jvp", "jacrev"])
def test_the_steps_compile_without_a_graph_break(name):
    transform, batch = transform_named(name).with_options(in_dims=(0,)), torch.ones(3, 2)
    problem = compose(transform, Problem.of(Call(torch.sin, (A,)), [batch[0]], wrt=(0,)), [batch])
    expected = problem.outputs
    with clean_compiler_state():
        compiled = torch.compile(problem.function, backend="eager", fullgraph=True)(*problem.inputs)
    torch.testing.assert_close(compiled, expected)


def test_each_level_batches_by_its_own_dimensions():
    tensors = [torch.arange(3.0), torch.arange(8.0).view(4, 2)]
    transform = transform_named("vmap(vmap)").with_in_dims([(0, None), (None, 1)])
    plain = Problem.of(Call(torch.mul, (A, B)), sample_of(tensors, transform.levels))
    (result,) = compose(transform, plain, tensors).outputs
    assert torch.equal(result, tensors[0][:, None, None] * tensors[1].T)


def test_a_jacobian_past_the_limit_is_refused():
    plain = Problem.of(Call(torch.sin, (A,)), [A], wrt=(0,))
    assert compose(transform_named("jacrev"), plain, max_jacobian=4).outputs[0].shape == (2, 2)
    with pytest.raises(OpmatrixError, match="4 entries, above the limit of 3"):
        compose(transform_named("jacrev"), plain, max_jacobian=3)


def test_a_run_keeps_its_error_and_its_fallbacks_with_their_places():
    def model(x):
        return torch.histc(x).sum().item()

    def locate(error):
        frames = [frame.f_code for frame in iter_frames(sys._getframe())]
        return "error" if error else model.__code__ in frames

    run = observe(lambda: torch.func.vmap(model)(torch.ones(2, 3)), locate)
    assert [(failure.cause, failure.reason, failure.place) for failure in run.failures] == [
        ("raises", "data_dependent", "error"),
        ("fallback", "fallback", True),
    ]
    assert run.fallbacks == ("aten::histc",) and isinstance(run.error, RuntimeError)


def iter_frames(frame):
    while frame:
        yield frame
        frame = frame.f_back


def test_a_patch_is_undone_unless_it_was_patched_over():
    class Child(SimpleNamespace):
        value = "inherited"

    owner = Child()
    with pytest.raises(KeyError), patched(owner, "value", "ours"):
        with patched(owner, "value", "nested"):
            assert owner.value == "nested"
        assert owner.value == "ours"
        raise KeyError
    assert vars(owner) == {}
    with patched(owner, "value", "ours"):
        owner.value = "theirs"
    assert owner.value == "theirs"
