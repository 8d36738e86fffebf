"""What holds although the function runs more than once: options, errors, state, random draws, and what a call costs."""

import copy
import threading
import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, grad_and_value, jacfwd, jacrev, jvp, stack_module_state, vjp, vmap
from torch.testing import assert_close

from opmatrix import polyfill
from opmatrix.system.errors import OpmatrixWarning

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("block")]
X = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def loop(function, *batches):
    return torch.stack([function(*sample) for sample in zip(*batches, strict=True)])


def branch(x):
    return x.sin() if x.sum() > 0 else x.cos() * x


def fill(x):
    out = torch.zeros(4, dtype=x.dtype)
    out[1:] = x[:3].sin()
    return out * x


def through_numpy(x):
    return x.sin() * float(np.abs(x.detach().numpy()).max())


each_mechanism = pytest.mark.parametrize("pattern", [branch, fill, through_numpy])


def counted(function):
    def run(*args):
        run.calls += 1
        return function(*args)

    run.calls = 0
    return run


def guard(x):
    assert x.isfinite().all() and not torch.equal(x, x + 1) and (x > 9).tolist() == [False] * 4
    return x.tanh()


@pytest.mark.parametrize(("function", "calls"), [(torch.sin, 1), (guard, 1), (branch, 3)])
@pytest.mark.parametrize("randomness", ["error", "same", "different"])
def test_how_often_a_function_is_called(function, calls, randomness):
    total = counted(lambda x: function(x).sum())
    vmap(grad(total), randomness=randomness)(X)
    assert total.calls == calls


def test_what_a_function_needed_is_remembered_and_forgotten():
    function = counted(lambda x: fill(x) if function.fills else x)
    for function.fills, calls in [(True, 3), (True, 1), (False, 1), (True, 3)]:
        function.calls = 0
        vmap(function)(X)
        assert function.calls == calls


@each_mechanism
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_pytrees_and_dimensions(pattern, chunk_size):
    Pair = namedtuple("Pair", "left right")

    def function(inputs, scale, *, shift):
        y = pattern(inputs["x"]) * scale + shift
        return {"pair": Pair(y, y[:, None] * inputs["w"]), "fixed": inputs["w"]}

    out_dims = {"pair": Pair(1, -1), "fixed": 0 if chunk_size else None}
    result = vmap(function, ({"x": -1, "w": None}, None), out_dims, chunk_size=chunk_size)(
        {"x": X.T, "w": X[0]}, 2, shift=1
    )
    expected = loop(pattern, X) * 2 + 1
    assert_close(result["pair"], Pair(expected.T, expected.T[:, None] * X[0, :, None]))
    assert_close(result["fixed"], X[0].expand(6, 4) if chunk_size else X[0])


def sparse(x):
    return torch.sparse.mm(torch.eye(4, dtype=x.dtype).to_sparse(), x.sin()[:, None])[:, 0]


@pytest.mark.parametrize("pattern", [branch, fill, through_numpy, sparse])
@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd])
def test_argnums_and_aux(pattern, transform):
    def function(x, count, weights):
        y = pattern(x * weights["w"]) * count
        return y.sum(), {"y": y}

    def by_autograd(x):
        return torch.stack(torch.autograd.functional.jacobian(lambda x, w: function(x, 2, {"w": w})[0], (x, X[1])))

    (by_x, by_weights), aux = vmap(transform(function, (0, 2), has_aux=True), (0, None, None))(X, 2, {"w": X[1]})
    assert_close(torch.stack([by_x, by_weights["w"]], 1), loop(by_autograd, X))
    assert_close(aux["y"], loop(pattern, X * X[1]) * 2)
    assert not (by_x.requires_grad or aux["y"].requires_grad)


@each_mechanism
def test_backward_through_per_sample_gradients_reaches_captured_weights(pattern):
    layer = nn.Linear(4, 4).double()
    total = lambda x: pattern(layer(x)).sum()  # noqa: E731
    gradients, values = vmap(grad_and_value(total))(X)
    expected = loop(lambda x: torch.autograd.functional.jacobian(total, x, create_graph=True), X)
    losses = gradients.square().sum() + values.sum(), expected.square().sum() + loop(total, X).sum()
    assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in losses))


@each_mechanism
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_outside(pattern, mode):
    expected = loop(pattern, X), loop(lambda x: torch.autograd.functional.jacobian(pattern, x), X)
    with mode():
        assert_close((vmap(pattern)(X.clone()), vmap(jacrev(pattern))(X.clone())), expected)


@each_mechanism
def test_an_empty_batch(pattern):
    assert vmap(pattern)(X[:0]).shape == (0, 4)


def test_a_branch_that_is_not_taken_adds_no_nan():
    weight = torch.ones((), dtype=X.dtype, requires_grad=True)
    vmap(lambda x: (x * weight).sqrt() if x > 0 else (-x * weight).sqrt())(X.flatten()).sum().backward()
    assert_close(weight.grad, X.abs().sqrt().sum() / 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0], "different shapes"),
        (lambda x: through_numpy(x)[x > 0], "different shapes"),
        (lambda x: (x,) if x.sum() > 0 else (x, x), "different structure"),
        (grad(lambda x: torch.from_numpy(np.sin(x.numpy())).sum()), "numpy"),
        (lambda x: jvp(lambda x: torch.from_numpy(np.sin(x.numpy())), (x,), (x,)), "numpy"),
        (lambda x: branch(x) + torch.rand(()), "randomness error mode"),
        (lambda x: through_numpy(x) + torch.rand(()), "randomness error mode"),
        (lambda x: through_numpy(x) + torch.rand((), generator=torch.Generator()), "randomness error mode"),
        (lambda x: x[x[:3] > 0].sum(), "mask"),
        (lambda x: F.one_hot(x.argmax(), 3), "num_classes"),
        (lambda x: through_numpy(x).tolist()[0], "only return Tensors"),
        (lambda x: branch(x) @ X, "size|shapes"),
    ],
)
def test_where_no_right_value_exists(function, message):
    with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
        vmap(function)(X)


def test_an_output_without_a_batch_must_be_the_same_in_every_branch():
    with pytest.raises(RuntimeError, match="differs between samples"):
        vmap(lambda x: (x, X[0] if x.sum() > 0 else X[1]), out_dims=(0, None))(X)


def test_the_users_own_exception_is_raised_at_once():
    @counted
    def function(x):
        raise RuntimeError("my own")

    with pytest.raises(RuntimeError, match="my own"):
        vmap(function)(X)
    assert function.calls == 1


@each_mechanism
def test_an_exception_for_one_sample_is_raised(pattern):
    def function(x):
        y = pattern(x)
        if torch.equal(x, X[4]):
            raise KeyError("the fifth")
        return y

    with pytest.raises(KeyError, match="the fifth"):
        vmap(function)(X)


@each_mechanism
@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_an_except_clause_does_not_change_the_result(pattern, caught):
    def function(x):
        try:
            return pattern(x)
        except caught:
            return x

    assert_close(vmap(function)(X), loop(pattern, X))


@pytest.mark.parametrize(
    "factorize", [torch.linalg.cholesky, torch.linalg.inv, lambda matrix: torch.linalg.solve(matrix, X[0])]
)
@pytest.mark.parametrize("transform", [lambda f: f, jacrev], ids=["alone", "jacrev"])
def test_only_the_samples_whose_factorization_fails_catch_its_error(factorize, transform):
    def with_jitter(x):
        try:
            return factorize(x.diag())
        except torch.linalg.LinAlgError:
            return factorize((x + 1).diag())

    diagonals = X.abs() * torch.tensor([1, 0, 1, 1, 0, 1])[:, None]
    assert_close(vmap(transform(with_jitter))(diagonals), loop(transform(with_jitter), diagonals))
    with pytest.raises(torch.linalg.LinAlgError):
        vmap(transform(lambda x: factorize(x.diag())))(diagonals)


def test_a_shared_matrix_that_fails_costs_no_second_call():
    @counted
    def function(x):
        with pytest.raises(torch.linalg.LinAlgError):
            torch.linalg.cholesky(torch.zeros(2, 2))
        return x

    vmap(function)(X)
    assert function.calls == 1


WRITES = {
    "method": lambda x: x.mul_(2),
    "operator": lambda x: x.__iadd__(1),
    "view": lambda x: x[:2].neg_(),
    "item": lambda x: x.__setitem__(0, x[1] + x[0]),
    "data": lambda x: x.data.add_(1),
}


@each_mechanism
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("nested", [False, True])
def test_an_input_is_written_once(pattern, write, nested):
    def function(x):
        WRITES[write](x)
        y = pattern(x)
        WRITES[write](x)
        return y

    ours, theirs = X.clone(), X.clone()
    result = vmap(vmap(function))(ours.view(2, 3, 4)).flatten(0, 1) if nested else vmap(function, 1)(ours.T)
    assert_close((result, ours), (loop(function, theirs), theirs))


@each_mechanism
def test_a_write_changes_the_history_of_an_input_once(pattern):
    def gradient(mapped):
        x = X.clone().requires_grad_()
        y = x * 1
        return torch.autograd.grad(mapped(lambda y: pattern(y.mul_(2).clone()), y).sum() + y.sum(), x)

    assert_close(gradient(lambda f, y: vmap(f)(y)), gradient(lambda f, y: torch.stack([f(y[i]) for i in range(6)])))


@pytest.mark.parametrize("pattern", [branch, through_numpy])
@pytest.mark.parametrize("passed", [False, True])
def test_shared_state_is_written_as_a_loop_would(pattern, passed):
    def run(mapped):
        counter, later = torch.zeros(()), torch.zeros(())

        def function(x, count=counter):
            count += 1
            y = pattern(x) * count
            later.add_(1)
            return y

        return mapped(function, counter), counter, later

    ours = run(lambda f, counter: vmap(f, (0, None))(X, counter) if passed else vmap(f)(X))
    assert_close(ours, run(lambda f, _: loop(f, X)))


def test_an_accumulator_gets_the_sum():
    total = torch.zeros(4, dtype=X.dtype)
    assert_close(vmap(lambda x: total.add_(x) * 1)(X), X.cumsum(0))
    assert_close(total, X.sum(0))


@each_mechanism
def test_a_constant_that_the_function_caches_is_not_undone(pattern):
    cache = {}

    def function(x):
        if not cache:
            cache["scale"] = torch.zeros(4).fill_(3)
        return pattern(x) * cache["scale"]

    assert_close(vmap(function)(X), loop(pattern, X) * 3)


@pytest.mark.parametrize("pattern", [branch, through_numpy])
def test_a_write_that_cannot_be_undone_is_refused(pattern):
    counter = torch.zeros(())
    for write in (lambda x: torch.add(counter, 1, out=counter), lambda x: F.elu(x, inplace=True)):
        with pytest.raises(RuntimeError, match="cannot undo"):
            vmap(lambda x, write=write: (write(x), pattern(x))[1])(X.clone())


@torch.library.custom_op("test_reruns::count", mutates_args=("counter",))
def count_in_an_operator(counter: torch.Tensor) -> None:
    counter.add_(1)


def count_in_place(counter):
    return counter.add_(1)


@pytest.mark.parametrize("pattern", [branch, through_numpy])
def test_a_custom_operator_writes_as_a_loop_would(pattern):
    counter = torch.zeros(())
    vmap(lambda x: (count_in_an_operator(counter), pattern(x))[1])(X)
    assert counter == len(X)


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize("pattern", [branch, through_numpy])
@pytest.mark.parametrize("writer", ["operator by name", "scripted function", "scripted module"])
def test_a_write_outside_python_is_not_repeated_silently(pattern, writer):
    counter, norm = torch.zeros(()), torch.jit.script(nn.Sequential(nn.BatchNorm1d(4).double()))
    write = {
        "operator by name": lambda: torch.ops.test_reruns.count(counter),
        "scripted function": lambda: torch.jit.script(count_in_place)(counter),
        "scripted module": lambda: norm(X),
    }[writer]
    with pytest.raises(RuntimeError, match="cannot undo"):
        vmap(lambda x: (write(), pattern(x))[1])(X)


@pytest.mark.torch_release("2.13.0")
@each_mechanism
def test_a_script_may_write_to_a_temporary(pattern):
    count = torch.jit.script(count_in_place)
    assert_close(vmap(lambda x: count(torch.ones(())) * pattern(x))(X), loop(pattern, X) * 2)


class Normed(nn.Module):
    def __init__(self, pattern):
        super().__init__()
        self.before, self.after, self.pattern = nn.BatchNorm1d(2).double(), nn.BatchNorm1d(2).double(), pattern

    def forward(self, x):
        y = self.before(x.view(2, 2)).flatten() + x
        return self.after(self.pattern(y).view(2, 2)).sin().sum()


@pytest.mark.parametrize("pattern", [branch, fill, through_numpy, sparse])
@pytest.mark.parametrize("transform", [lambda f: f, grad, jacfwd], ids=["alone", "grad", "jacfwd"])
def test_running_statistics_are_written_as_a_loop_would(pattern, transform):
    ours = Normed(pattern)
    theirs, single, once = copy.deepcopy(ours), copy.deepcopy(ours), copy.deepcopy(ours)
    vmap(transform(ours))(X), loop(theirs, X), transform(single)(X[0]), once(X[0])
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(single.state_dict(), once.state_dict())


@each_mechanism
def test_each_member_of_an_ensemble_keeps_its_own_state(pattern, block):
    members = [Normed(pattern) for _ in X]
    weights, buffers = stack_module_state(members)
    gradients = vmap(grad(lambda w, b, x: functional_call(members[0], (w, b), (x,))))(weights, buffers, X)
    expected = [torch.autograd.grad(m(x), m.before.weight)[0] for m, x in zip(members, X, strict=True)]
    assert_close(gradients["before.weight"], torch.stack(expected))
    assert_close(buffers, stack_module_state(members)[1])
    assert ("last_resort" in block.used) == (pattern is through_numpy)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_random_branch_keeps_the_draws_that_chose_it(explicit):
    generator = torch.Generator() if explicit else torch.default_generator
    options = {"generator": generator} if explicit else {}

    def draws(x):
        return torch.stack([torch.rand((), **options), torch.bernoulli(x * 0 + 0.5, **options)])

    def function(x):
        first = draws(x)
        choice = 1 if first[0] < 0.3 else 2 if first[0] < 0.6 else 3
        return first, torch.tensor(choice), torch.rand((), **options)

    generator.manual_seed(1)
    expected = vmap(draws, randomness="different")(torch.zeros(200))
    generator.manual_seed(1)
    first, choices, later = vmap(function, randomness="different")(torch.zeros(200))
    assert_close(first, expected)
    assert_close(choices, 1 + (first[:, 0] >= 0.3).long() + (first[:, 0] >= 0.6).long())
    assert len({*later.tolist(), *first[:, 0].tolist()}) == 400


@each_mechanism
@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_each_kind_of_randomness(pattern, generator):
    def function(x):
        before = torch.rand((), generator=generator)
        pattern(x)
        return torch.stack([before, torch.randn((), generator=generator)])

    same, again, different = (vmap(function, randomness=kind)(X) for kind in ("same", "same", "different"))
    assert_close(same, same[:1].expand(6, 2))
    assert not torch.equal(same, again)
    assert len(different.unique()) == 12


def test_noise_in_a_fresh_tensor(block):
    noise = vmap(lambda x: torch.distributions.Normal(x * 0, 1).rsample(), randomness="different")(X)
    assert len(noise.unique()) == 24 and "last_resort" not in block.used


@pytest.mark.parametrize(
    "transformed", [vmap(through_numpy, chunk_size=2), vmap(vmap(jacrev(lambda x: through_numpy(x))))]
)
def test_the_last_resort_warns_once_with_the_line_and_the_cost(transformed, block):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        transformed(X.view(2, 3, 4).repeat(2, 1, 1))
    (warning,) = [warning for warning in caught if warning.category is OpmatrixWarning]
    assert f"{__file__}:{through_numpy.__code__.co_firstlineno + 1}, because a tensor goes to NumPy" in str(
        warning.message
    )
    assert "That cost a loop over" in str(warning.message) and "last_resort" in block.used


def test_without_the_last_resort_the_error_is_raised(block):
    block.disable()
    with polyfill("-last_resort"), pytest.raises(NotImplementedError, match="forward AD"):
        assert_close(vmap(lambda x: x * x.max().item())(X), X * X.amax(1, keepdim=True))
        jvp(sparse, (X[0],), (X[0],))


def test_a_pullback_that_fails_later():
    class Foreign(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(
            lambda ctx, cotangent: cotangent * torch.from_numpy(np.cos(ctx.saved_tensors[0].numpy()))
        )

    assert_close(vjp(Foreign.apply, X[0])[1](X[1])[0], X[0].cos() * X[1])
    assert_close(jacrev(Foreign.apply)(X[0]), X[0].cos().diag())


def test_threads_do_not_share_their_runs():
    results, meeting = {}, threading.Barrier(2)

    def work(pattern):
        met = []
        results[pattern] = vmap(lambda x: (met or met.append(meeting.wait(30)), pattern(x))[1])(X)

    threads = [threading.Thread(target=work, args=(pattern,)) for pattern in (branch, fill)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_close([results[branch], results[fill]], [loop(branch, X), loop(fill, X)])


@pytest.mark.parametrize("pattern", [branch, through_numpy])
@pytest.mark.parametrize("transform", [lambda f: f, jacrev], ids=["alone", "jacrev"])
def test_a_buffer_that_is_replaced_counts_as_state(pattern, transform):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count = self.count + 1
            return pattern(x) * self.count

    ours, theirs = Counting(), Counting()
    result = vmap(transform(ours))(X)
    expected = loop(lambda x: torch.autograd.functional.jacobian(theirs, x) if transform is jacrev else theirs(x), X)
    assert_close((result, ours.count), (expected, theirs.count))


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("transform", [lambda f: f, grad], ids=["alone", "grad"])
def test_a_moving_average_that_is_assigned_ends_as_in_a_loop(through_data, transform):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4, dtype=X.dtype))

        def forward(self, x):
            y, mean = (x - self.mean).sin().sum(), 0.9 * self.mean + 0.1 * x.detach()
            setattr(*((self.mean, "data") if through_data else (self, "mean")), mean)
            return y

    ours, theirs = Centred(), Centred()
    expected = loop(lambda x: torch.autograd.functional.jacobian(theirs, x) if transform is grad else theirs(x), X)
    assert_close((vmap(transform(ours))(X), ours.mean), (expected, theirs.mean))


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("transform", [lambda f: f, grad], ids=["alone", "grad"])
def test_statistics_that_are_read_before_their_layer_need_the_loop(reads, momentum, transform, block):
    def total(layer, x):
        shift = layer.running_mean.clone() if reads else layer.running_mean.numel()
        return (layer(x) + shift + x).sin().sum()

    ours, theirs, batch = *(nn.BatchNorm1d(2, momentum=momentum).double() for _ in range(2)), X.view(3, 4, 2)
    for _ in range(2):
        result = vmap(transform(lambda x: total(ours, x)))(batch)
        assert ("last_resort" in block.used) == reads
        assert_close(result, loop(transform(lambda x: total(theirs, x)), batch))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_buffers_that_are_passed_in_and_only_updated_cost_one_call_after_the_first(block):
    layer = nn.BatchNorm1d(2).double()
    total = counted(lambda x, buffers: functional_call(layer, buffers, x).sin().sum())
    for _ in range(2):
        total.calls = 0
        vmap(grad(total), (0, None))(X.view(3, 4, 2), dict(layer.named_buffers()))
    assert (total.calls, "last_resort" in block.used, layer.num_batches_tracked) == (1, False, 6)


def test_a_write_to_the_input_before_a_batch_norm_is_neither_refused_nor_repeated():
    ours, theirs = (nn.Sequential(nn.ELU(inplace=True), nn.BatchNorm1d(2)).double() for _ in range(2))
    assert_close(vmap(ours)(X.view(3, 4, 2).clone()), loop(theirs, X.view(3, 4, 2).clone()))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_random_branch_under_two_levels_of_vmap():
    def function(x):
        draw = torch.rand(())
        return draw if draw < 0.5 else -draw

    def mapped(function):
        torch.manual_seed(0)
        return vmap(vmap(function, randomness="different"), randomness="different")(X)

    draws = mapped(lambda x: torch.rand(()))
    assert_close(mapped(function), torch.where(draws < 0.5, draws, -draws))


DRAWS = {
    **{name: lambda x, name=name, **g: getattr(torch, name)(4, **g) for name in ("rand", "randn", "randperm")},
    **{name: lambda x, name=name, **g: getattr(torch, name)(x, **g) for name in ("bernoulli", "poisson", "rand_like", "randn_like", "_standard_gamma", "_sample_dirichlet")},
    "randint": lambda x, **g: torch.randint(9, (4,), **g) + torch.randint(1, 9, (4,), **g),
    "randint_like": lambda x, **g: torch.randint_like(x, 9, **g) + torch.randint_like(x, 1, 9, **g),
    "bernoulli with p": lambda x, **g: torch.bernoulli(x, 0.5, **g),
    "multinomial": lambda x, **g: torch.multinomial(x, 4, **g),
    "binomial": lambda x, **g: torch.binomial(x * 0 + 9, x, **g),
    "normal": lambda x, **g: sum(torch.normal(*args, **g) for args in [(x, x), (x, 1.0), (0.0, x), (0.0, 1.0, (4,))]),
    "in place": lambda x, **g: x.clone().exponential_(**g),
}  # fmt: skip


@pytest.mark.parametrize("draw", DRAWS)
def test_a_discarded_run_takes_nothing_from_a_generator(draw):
    def drawn(pattern):
        generator = torch.Generator().manual_seed(0)
        function = lambda x: (DRAWS[draw](X[0].sigmoid(), generator=generator), pattern(x))[0]  # noqa: E731
        return vmap(function, randomness="same")(X) if pattern is branch else function(X[0]).expand(6, 4)

    assert_close(drawn(branch), drawn(torch.sin))


def test_the_users_except_does_not_see_torchs_error_for_a_mask():
    def total(x):
        try:
            return x[x > 0].sum()
        except Exception:
            return x.sum() * 0

    assert_close(vmap(total)(X), loop(total, X))


def test_a_fresh_tensor_has_no_gaps_where_the_batch_was():
    def resized(x):
        return x.clone().resize_(2, 2)

    assert_close(vmap(resized, 1)(X.T.contiguous()), loop(resized, X))
