import torch

from opmatrix.internals.tensors import tensors_in
from opmatrix.probe.samples import choose, novel


def chosen(calls, limit):
    return choose([(call, tensors_in(call)) for call in calls], limit)


def test_a_rare_keyword_or_overload_is_chosen_among_many_alike():
    calls = [((torch.ones(size), 1), {}) for size in range(2, 200)]
    calls += [((torch.ones(9), 1), {"reduce": "add"}), ((torch.ones(9), torch.tensor(1)), {})]
    assert set(chosen(calls, 4)) >= {198, 199}


def test_the_limit_holds():
    assert len(chosen([((torch.ones(2),), {f"keyword{number}": True}) for number in range(50)], 5)) == 10
    assert len(chosen([((torch.ones([2] * rank),), {}) for rank in range(1, 6)], 3)) == 3


def test_small_samples_with_elements_come_first():
    calls = [((torch.ones(size),), {}) for size in (0, 10_000, 3, 500)]
    assert chosen(calls, 3) == [0, 2, 3]


def test_pairs_of_arguments_are_covered():
    calls = [((torch.ones([2] * rank),), {"dropout": p}) for rank in (3, 4) for p in (0.0, 0.5) for _ in range(5)]
    assert chosen(calls, 12) == [0, 5, 10, 15]


def test_only_samples_that_add_something_are_novel():
    def described(*shape, **keywords):
        tensor = torch.zeros(shape)
        return ((tensor,), keywords), [tensor]

    known = [described(2, 3), described(3, dim=0)]
    candidates = [described(4, 5), described(2, 3, keepdim=True), described(3, 3, keepdim=True), described(2, 2, 2)]
    assert novel(candidates, known, limit=3) == [1, 3]
    assert novel(candidates, known, limit=1) == [1]
