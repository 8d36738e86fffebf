"""Every rule against plain torch and against a loop, on seeded inputs of the kinds that break formulas.

The yardstick for accuracy is torch itself: its float32 result, against its float64 result for the same numbers.
"""

import random
import zlib
from functools import partial

import pytest
import torch
from torch.func import jvp, vjp, vmap
from torch.testing import assert_close

from opmatrix import polyfill
from opmatrix.engine.judgement import observe
from opmatrix.internals.tensors import tensors_in
from tests.polyfills.calls import CALLS, KINDS, Draw

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.torch_release("2.13.0")]
BATCH = 3
SEED = 0


BLOCK = polyfill("-last_resort")  # which would hide a rule that raises


@pytest.fixture(autouse=True)
def operator_rules():
    with BLOCK:
        yield


def plainly(run):
    BLOCK.disable()
    try:
        return observe(run)
    finally:
        BLOCK.enable()


def seed_of(*parts):
    return zlib.crc32(repr((SEED, parts)).encode())


def draw(name, kind, sample=0):
    return CALLS[name].draw(Draw(kind, seed_of(name, kind, sample)))


def in_float32(tensors):
    return [tensor.float() if tensor.dtype == torch.float64 else tensor for tensor in tensors]


def outputs_of(name):
    return lambda *inputs: tuple(tensors_in(CALLS[name].function(*inputs)))


def loop(function, samples):
    return [torch.stack(results) for results in zip(*(function(*sample) for sample in samples), strict=True)]


def map_some(samples, chosen, dim=0):
    """vmap's arguments and `in_dims`, for mapping over the chosen inputs. The others are the first sample's."""
    columns = list(enumerate(zip(*samples, strict=True)))
    batch = [torch.stack(column, dim) if index in chosen else column[0] for index, column in columns]
    return batch, tuple(dim if index in chosen else None for index, _ in columns)


def loop_like_vmap(function, batch, in_dims):
    size = next(x.size(dim) for x, dim in zip(batch, in_dims, strict=True) if dim is not None)
    pairs = list(zip(batch, in_dims, strict=True))
    return loop(function, [[x if dim is None else x.select(dim, index) for x, dim in pairs] for index in range(size)])


def assert_as_accurate(actual, own, exact):
    """Wherever torch's own float32 result is finite, ours is about as near to the float64 one."""
    for ours, torchs, truth in zip(actual, own, exact, strict=True):
        assert (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype)
        if not ours.is_floating_point() or ours.dtype != torch.float32:
            assert_close(ours, torchs, equal_nan=True)
            continue
        known = torchs.isfinite() & truth.isfinite()
        if known.any():
            allowed = 20 * (torchs - truth)[known].abs().max() + 1e-5 * truth[known].abs().max() + 1e-6
            assert (ours - truth)[known].abs().max() <= allowed, (ours, torchs, truth)


def layouts(tensors):
    return [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]


def check_vmap(name, kind):
    function, call = outputs_of(name), CALLS[name]
    chance = random.Random(seed_of(name, kind))
    samples = [draw(name, kind, sample) for sample in range(BATCH)]
    free = [index for index in range(len(samples[0])) if index not in call.shared]
    chosen = free if kind == "ordinary" else chance.sample(free, chance.randint(1, len(free)))
    batch, in_dims = map_some(samples, chosen, 0 if kind == "ordinary" else chance.choice((0, -1)))
    expected = observe(partial(loop_like_vmap, function, in_float32(batch), in_dims))
    run = observe(partial(vmap(function, in_dims), *in_float32(batch)))
    assert type(run.error) is type(expected.error), (kind, chosen, run.error, expected.error)
    if not run.error:
        assert_as_accurate(run.value, expected.value, loop_like_vmap(function, batch, in_dims))
        assert [x.isnan().tolist() for x in run.value] == [x.isnan().tolist() for x in expected.value], kind
    if kind == "ordinary":
        assert (run.error, run.fallbacks) == (None, ())


@pytest.mark.parametrize("name", CALLS)
def test_vmap_gives_what_a_loop_gives(name):
    for kind in KINDS:
        check_vmap(name, kind)


TWO_INPUTS = [name for name, call in CALLS.items() if len(draw(name, "ordinary")) > 1 and not call.shared]


@pytest.mark.parametrize("name", TWO_INPUTS)
def test_two_levels_of_vmap_over_different_inputs(name):
    function, (first, second) = outputs_of(name), (draw(name, "ordinary", sample) for sample in range(2))
    batch = [torch.stack(pair) for pair in zip(first, second, strict=True)]
    rest = len(first) - 1
    actual = vmap(vmap(function, (None, *[0] * rest)), (0, *[None] * rest))(*batch)
    expected = loop(lambda x: loop(function, [(x, *first[1:]), (x, *second[1:])]), [first[:1], second[:1]])
    assert_close(list(actual), expected, equal_nan=True)


class Differentiable:
    """A call as a function of those inputs that have a derivative."""

    def __init__(self, name, inputs):
        constant, self.inputs, self.function = CALLS[name].constant, inputs, outputs_of(name)
        self.positions = [index for index, x in enumerate(inputs) if x.is_floating_point() and index not in constant]
        self.primals = tuple(inputs[index] for index in self.positions)
        noise = Draw("ordinary", seed_of(name, "directions"))
        self.tangents = tuple(noise.plain(*x.shape).to(x.dtype) for x in self.primals)
        self.cotangents = tuple(noise.plain(*y.shape).to(y.dtype) for y in self.function(*inputs))

    def __call__(self, *primals):
        given = dict(zip(self.positions, primals, strict=True))
        return self.function(*(given.get(index, x) for index, x in enumerate(self.inputs)))

    def gradient(self, *primals):
        return vjp(self, *primals)[1](self.cotangents)

    def tangent(self, *primals):
        return jvp(self, primals, self.tangents)[1]

    def torchs_gradient(self, *primals):
        leaves = [x.clone().requires_grad_() for x in primals]
        return torch.autograd.grad(self(*leaves), leaves, self.cotangents, materialize_grads=True)


DIFFERENTIABLE = [name for name, call in CALLS.items() if call.constant is not ...]


def dot(xs, ys):
    return sum((x * y).sum() for x, y in zip(xs, ys, strict=True))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_are_the_kernels_and_derivatives_as_accurate_as_its_backward(name):
    for kind in KINDS:
        exact = Differentiable(name, draw(name, kind))
        single = Differentiable(name, in_float32(exact.inputs))
        primals, values = single.primals, torch.no_grad()(single)(*single.primals)
        own, truth = single.torchs_gradient(*primals), exact.torchs_gradient(*exact.primals)

        (found, gradient), _ = jvp(lambda *xs: (single(*xs), single.gradient(*xs)), primals, single.tangents)  # noqa: B023
        first_order, tangent = jvp(single, primals, single.tangents)
        assert_close(first_order, values, rtol=0, atol=0, equal_nan=True)
        assert_close(found, values, rtol=0, atol=0, equal_nan=True)
        assert layouts(found) == layouts(values)
        assert_as_accurate(gradient, own, truth)
        per_sample = vmap(single.gradient)(*(torch.stack([x, x]) for x in primals))
        assert_as_accurate([x[1] for x in per_sample], own, truth)

        # The tangent is judged by the inner product that ties it to the gradient.
        if all(x.isfinite().all() for x in (*own, *values)):
            size = dot([x.abs() for x in truth], [x.abs() for x in exact.tangents])
            error = dot([(x - y).abs() for x, y in zip(own, truth, strict=True)], [x.abs() for x in exact.tangents])
            difference = dot(tangent, exact.cotangents) - dot(truth, exact.tangents)
            assert difference.abs() <= 20 * error + 1e-4 * size + 1e-6, kind


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivatives_in_every_order(name):
    call = Differentiable(name, draw(name, "ordinary"))
    primals, tangents, step = call.primals, call.tangents, 1e-6
    ahead, behind = (
        call.torchs_gradient(*(x + h * t for x, t in zip(primals, tangents, strict=True))) for h in (step, -step)
    )
    expected = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    close = partial(assert_close, rtol=1e-4, atol=1e-5)
    close(list(jvp(call.gradient, primals, tangents)[1]), expected)
    close(list(vjp(call.gradient, *primals)[1](tangents)), expected)
    close(list(vjp(call.tangent, *primals)[1](call.cotangents)), expected)
    close(dot(jvp(call.tangent, primals, tangents)[1], call.cotangents), dot(expected, tangents))

    # Per-sample gradients that ordinary autograd goes through later, as in meta-learning.
    leaves = [x.clone().requires_grad_() for x in primals]
    total = dot([x[0] for x in vmap(call.gradient)(*(x[None] for x in leaves))], tangents)
    if total.requires_grad:
        close(list(torch.autograd.grad(total, leaves, materialize_grads=True)), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_function_that_vjp_returns_can_be_mapped(name):
    call = Differentiable(name, draw(name, "ordinary"))
    cotangents = tuple(torch.stack([x * 0, x, x * 2]) for x in call.cotangents)
    expected = list(call.torchs_gradient(*call.primals))

    def rows(*primals):
        return vmap(vjp(call, *primals)[1])(cotangents)

    assert_close([x[1] for x in rows(*call.primals)], expected)
    # As in vmap(jacrev), with as many samples and rows as the matrices have, so that sizes coincide.
    assert_close([x[2, 1] for x in vmap(rows)(*(torch.stack([x] * 3) for x in call.primals))], expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_tangent_of_each_input_can_be_mapped(name):
    """As in jacfwd: no primal is batched."""
    call = Differentiable(name, draw(name, "ordinary"))
    gradients = call.torchs_gradient(*call.primals)

    def pushed(index, tangent):
        before, primal, after = call.primals[:index], call.primals[index], call.primals[index + 1 :]
        return jvp(lambda x: call(*before, x, *after), (primal,), (tangent,))[1]

    for index, tangent in enumerate(call.tangents):
        columns = vmap(partial(pushed, index))(torch.stack([tangent * 0, tangent]))
        assert_close(dot([x[1] for x in columns], call.cotangents), (gradients[index] * tangent).sum())


def tangent_at(name, inputs):
    free = [index for index, x in enumerate(inputs) if x.is_floating_point() and index not in CALLS[name].constant]
    primals = tuple(inputs[index] for index in free)

    def function(*primals):
        given = dict(zip(free, primals, strict=True))
        return outputs_of(name)(*(given.get(index, x) for index, x in enumerate(inputs)))

    return jvp(function, primals, primals)


def spoiled(name):
    """Samples that are like a good one, but for a value, a shape or a dtype. Each comes with the inputs to map over."""
    good = draw(name, "ordinary")
    for index, values in CALLS[name].indices.items():
        for value in values:
            bad = list(draw(name, "ordinary", 1))
            bad[index] = torch.full_like(bad[index], value)
            yield [good, bad]
    for index, x in enumerate(() if CALLS[name].may_crash else good):
        changes = [x[None], x.int() if x.dtype != torch.bool else x.float(), x.float()]
        changes += [x[..., 1:], x[1:]] if x.dim() else []
        for changed in changes:
            yield [[*good[:index], changed, *good[index + 1 :]]] * 2


@pytest.mark.parametrize("name", CALLS)
def test_what_the_operator_refuses_is_refused_also_after_a_good_call(name):
    function, call = outputs_of(name), CALLS[name]
    for samples in ([draw(name, "ordinary")] * 2, *spoiled(name)):
        batch, in_dims = map_some(samples, set(range(len(samples[0]))) - set(call.shared))
        expected = observe(partial(loop_like_vmap, function, batch, in_dims))
        run = observe(partial(vmap(function, in_dims), *batch))
        if not expected.error and not run.error:
            # In a loop, addbmm_ resizes a target that is too small. Under vmap it is left to torch, which cannot.
            resized = [x.shape for x in run.value] != [x.shape for x in expected.value]
            reference = plainly(partial(vmap(function, in_dims), *batch)) if resized else expected
            assert_close(list(run.value), list(reference.value), equal_nan=True)
        elif not (expected.error and run.error):
            # A fault that torch's own batching rule has is no harm. The rules must not add one.
            assert bool(plainly(partial(vmap(function, in_dims), *batch)).error) == bool(run.error), (
                samples,
                run.error,
            )
        if call.constant is not ... and expected.error:
            derivative = partial(tangent_at, name, samples[-1])
            assert observe(derivative).error or not plainly(derivative).error, samples


@pytest.mark.parametrize("before", [(), (slice(None),)])
@pytest.mark.parametrize("sizes", [(2, 2), (2, 3)])
def test_an_assignment_by_an_index_that_only_the_outer_vmap_maps_over(before, sizes):
    def assign(x, index):
        x = x.clone()
        x[(*before, index)] = x[(*before, slice(2))] * 2
        return (x,)

    x, indices = Draw("ordinary", 0)(*sizes, 4, 5), torch.tensor([[0, 1], [3, 2]])
    expected = loop(
        lambda rows, index: loop(assign, [(row, index) for row in rows]), list(zip(x, indices, strict=True))
    )
    assert_close(list(vmap(vmap(assign, (0, None)))(x, indices)), expected)


def test_masked_scatter_takes_a_conjugate_view_in_forward_mode():
    x, source, tangent = torch.rand(3, 2, 2, dtype=torch.complex64)
    mask = torch.eye(2, dtype=torch.bool)

    def run():
        return torch.func.jvp(lambda s: x.masked_scatter(mask, s), (source.conj(),), (tangent,))

    expected = run()
    with polyfill():
        torch.testing.assert_close(run(), expected)
