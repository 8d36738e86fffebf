"""Read and split: `if`, `while`, `.item()`, `tolist` and asserts under vmap, and shapes that depend on values.

When code reads a batched value on which all samples agree, it gets that value and runs on. Otherwise the run stops. The
vmap whose samples disagree groups them by value, runs each group from the start, and restores the order. No sample ever
enters a branch that it would not take alone. A mask, `nonzero` or `unique` is a read of how many elements it gives.

With `randomness="different"`, a group must see the numbers that its samples drew before the split, or a random branch
would change its odds. So a run that drew any is repeated under `Draws`, which records them for the groups.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import product
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from opmatrix.internals import dispatch, levels
from opmatrix.internals.levels import pytree
from opmatrix.internals.tensors import unwrapped
from opmatrix.polyfills.calls import batch_levels, batched
from opmatrix.polyfills.patterns.runs import Refused, RunFrame, Stop, stop, tensors_of, thread
from opmatrix.polyfills.rule import Rule, try_vmap

read_and_split = Rule(
    "read_and_split",
    "`if tensor:`, `.item()`, Boolean masks and other uses of a tensor's values raise under vmap.",
    lambda values: try_vmap(lambda x: x if x.sum() > 1 else -x, values(4, 2)),
)


def _is_batched(*args: Any, **options: Any) -> bool:
    return bool(thread.frames) and batched(*args)


def shared_value(tensor: Tensor) -> Tensor:
    """The plain value that all samples have. If they differ, the outermost vmap in which they do is split."""
    batches = sorted(batch_levels(tensor))
    with levels.plainly():
        plain = levels.by_sample(tensor, batches).resolve_conj().resolve_neg()
        if 0 in plain.shape[: len(batches)]:
            raise RuntimeError("an empty batch has no value to read")
        for dim, level in enumerate(batches if plain.numel() else ()):
            # Bytes, so that NaN agrees with NaN, and 0.0 does not with -0.0.
            rows = (
                plain.movedim(dim, 0)
                .flatten()
                .clone(memory_format=torch.contiguous_format)
                .view(torch.uint8)
                .view(plain.size(dim), -1)
            )
            if (rows != rows[0]).any().item():
                _split(level, [row.tobytes() for row in rows.cpu().numpy()])
        return plain[(0,) * len(batches)]


def _split(level: int, keys: list[bytes]) -> NoReturn:
    groups: dict[bytes, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    for frame in reversed(thread.frames):
        if frame.level == level and frame.size == len(keys):
            stop(frame, list(groups.values()))
    raise RuntimeError("the samples of a vmap disagree on a value that is read")


@read_and_split.redirects(*levels.READS, when=_is_batched)
def item(tensor: Tensor) -> Any:
    value = shared_value(tensor)
    with levels.plainly():
        return value.item()


@read_and_split.redirects("is_nonzero", when=_is_batched)
def is_nonzero(tensor: Tensor) -> bool:
    value = shared_value(tensor.bool())
    with levels.plainly():
        return bool(value)


@read_and_split.redirects("equal", when=_is_batched)
def equal(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and is_nonzero((left == right).all())


@read_and_split.redirects("allclose", when=_is_batched)
def allclose(left: Tensor, right: Tensor, *tolerances: Any) -> bool:
    return is_nonzero(torch.isclose(left.detach(), right.detach(), *tolerances).all())


@read_and_split.patches("torch.Tensor.__int__")
def to_int(original: Callable[[Tensor], int], tensor: Tensor) -> Any:
    """Samples need to agree only on the whole part."""
    return (
        original(tensor.detach().trunc() + 0) if _is_batched(tensor) and tensor.is_floating_point() else NotImplemented
    )


@read_and_split.patches("torch.Tensor.tolist")
def tolist(original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    if not _is_batched(tensor):
        return NotImplemented
    value = shared_value(tensor)
    with levels.plainly():
        return original(value)


@read_and_split.patches("torch.Tensor.numpy")
def numpy(original: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
    """Hand a constant to NumPy. A backward pass may not, because its own derivative would be lost without a word."""
    if not thread.frames or not (levels.derivative_levels() or _is_batched(tensor)):
        return NotImplemented
    if levels.is_differentiated(tensor) or _is_batched(tensor) or levels.in_backward() or thread.frames[-1].sealed:
        stop(thread.frames[-1].root, reason="a tensor goes to NumPy")
    with levels.plainly():
        return original(unwrapped(tensor), **options)


@read_and_split.redirects("nonzero", "argwhere", when=_is_batched)
def nonzero(tensor: Tensor) -> Tensor:
    found = tensor.bool().flatten()
    positions = torch.argsort(~found, stable=True)[: item(found.sum())]
    columns = []
    for size in reversed(tensor.shape):
        columns.append(positions % max(size, 1))
        positions = positions // max(size, 1)
    return torch.stack(columns[::-1], 1) if columns else positions[:, None][:, :0]


@read_and_split.redirects("where", "nonzero_numpy", when=_is_batched)
def nonzero_columns(tensor: Tensor) -> list[Tensor]:
    return list(nonzero(torch.atleast_1d(tensor)).unbind(1))


@read_and_split.redirects("masked_select", when=lambda tensor, mask: mask.dtype is torch.bool and _is_batched(mask))
def masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    return tensor.flatten()[nonzero(mask.flatten())[:, 0]]


def _is_batched_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype is torch.bool and _is_batched(part)


def has_batched_mask(index: Any) -> bool:
    return any(map(_is_batched_mask, index if isinstance(index, tuple) else (index,)))


def with_flags_read(index: Any) -> Any:
    """An index with each batched 0-d mask replaced by its value."""
    if isinstance(index, tuple):
        return tuple(map(with_flags_read, index))
    return is_nonzero(index) if _is_batched_mask(index) and index.dim() == 0 else index


@read_and_split.redirects("index.Tensor", when=lambda x, indices: has_batched_mask(tuple(indices)))
def select_by_mask(tensor: Tensor, indices: list[Tensor | None]) -> Any:
    """Each mask is replaced by the positions that it selects. None stands for a whole dimension."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype is not torch.bool:
            positions.append(index)
        elif index.dim() == 0:  # The dimension that it adds is lost by now, but the watcher sees the whole index.
            stop(thread.frames[-1].root, reason="a 0-d mask is used as an index")
        elif tensor.shape[len(positions) : len(positions) + index.dim()] != index.shape:
            raise IndexError(f"a mask of shape {list(index.shape)} does not fit a tensor of shape {list(tensor.shape)}")
        else:
            positions += nonzero_columns(index)
    return torch.ops.aten.index(tensor, positions)


@read_and_split.redirects("one_hot", when=_is_batched)
def one_hot(classes: Tensor, count: int) -> Any:
    """torch checks the classes by reading the least and the greatest, which would split the batch for nothing."""
    if classes.dtype is not torch.int64 or classes.numel() == 0:
        return NotImplemented
    count = item(classes.max()) + 1 if count == -1 else count
    if is_nonzero(((classes < 0) | (classes >= count)).any()):
        raise RuntimeError(f"one_hot: class values must be at least 0 and smaller than num_classes, which is {count}.")
    return (classes.unsqueeze(-1) == torch.arange(count, device=classes.device)).long()


def for_each_sample(function: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Any]:
    """The function's result for the plain tensors of each sample, at every level of vmap that batches one of them."""
    batches = _batches_of(tensors)
    with levels.plainly():
        sizes = list(batches.values())
        plain = [levels.by_sample(tensor, list(batches)) for tensor in tensors]
        plain = [whole.expand(*sizes, *whole.shape[len(sizes) :]) for whole in plain]
    if 0 in sizes:
        raise RuntimeError("an empty batch has no sample to run")
    with levels.below(1), torch.no_grad():
        return [function(*(whole[index] for whole in plain)) for index in product(*map(range, sizes))]


def as_batch(samples: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """One batched tensor from a result of `for_each_sample(function, tensors)`."""
    if any(levels.is_wrapped(sample) for sample in samples):
        raise RuntimeError("code that runs on plain tensors uses a transformed tensor that is not among its arguments")
    batches = _batches_of(tensors)
    with levels.plainly():
        whole = torch.stack(list(samples)).reshape((*batches.values(), *samples[0].shape)) if batches else samples[0]
    return levels.with_batches(whole, list(batches))


def _batches_of(tensors: Sequence[Tensor]) -> dict[int, int]:
    batches = batch_levels(tensors)
    return {level: size for level, size in dispatch.vmap_sizes().items() if level in batches}


def _unique(operator: Any) -> Callable[..., Any]:
    def unique(tensor: Tensor, *options: Any) -> Any:
        if levels.is_differentiated(tensor):
            return NotImplemented
        results = for_each_sample(lambda sample: operator(sample, *options), [tensor])
        with levels.plainly():
            sizes = list(torch.tensor([values.numel() for values, *_ in results]))
        shared_value(as_batch(sizes, [tensor]))
        return tuple(as_batch(column, [tensor]) for column in zip(*results, strict=True))

    return unique


for _name in levels.UNIQUE:
    read_and_split.redirects(_name, when=_is_batched)(_unique(getattr(torch.ops.aten, _name)))


class Draws(levels.TorchDispatchMode):
    """Records what random operators give. The first of them give some rows of an earlier record instead."""

    def __init__(self, earlier: Sequence[tuple[Any, list[Tensor]]] = (), rows: Sequence[int] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.earlier, self.rows = earlier, rows
        self.record: list[tuple[Any, list[Tensor]]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            outputs = tensors_of([result])
            if len(self.record) < len(self.earlier):
                self._replay(operator, outputs, *self.earlier[len(self.record)])
            self.record.append((operator, [output.clone() for output in outputs]))
        return result

    def _replay(self, operator: Any, outputs: list[Tensor], earlier_operator: Any, wholes: list[Tensor]) -> None:
        """A group is smaller than its batch, so the batch is the one dimension in which the shapes differ."""
        for output, whole in zip(outputs, wholes, strict=True):
            dims = [dim for dim in range(whole.dim()) if output.shape[dim : dim + 1] != whole.shape[dim : dim + 1]]
            if (
                operator is not earlier_operator
                or len(dims) > 1
                or any(output.size(dim) != len(self.rows) for dim in dims)
            ):
                raise Refused(f"polyfill() must split the batch, and cannot repeat what {operator} drew before that.")
            output.copy_(whole.index_select(dims[0], torch.tensor(self.rows, device=whole.device)) if dims else whole)


def is_replaying_draws() -> bool:
    return any(isinstance(mode, Draws) for mode in levels.dispatch_modes())


def under(draws: Draws | None, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with draws or nullcontext():
            return function(*args)

    return function if draws is None else run


class Split(NamedTuple):
    """Why a run has stopped."""

    groups: list[list[int]]
    """Positions among the samples of that run."""
    place: tuple[str, int]
    draws: Draws | None
    """What the run drew, if that was recorded."""


def run_groups(
    frame: RunFrame, run: Callable[[list[Any], int], Any], in_dims: list[Any], randomness: str, split: Split
) -> tuple[list[list[int]], list[Any]]:
    """Split a vmap's batch until each group runs through. Returns the groups' rows, and their results.

    `run` takes flat arguments and a batch size. A group runs on copies, so its writes to them are copied back.
    """
    arguments, size, randoms = frame.arguments, frame.size or 0, frame.randoms
    waiting: list[tuple[list[int], Draws | None]] = []
    done: list[tuple[list[int], Any]] = []
    written: list[tuple[int, Tensor, Tensor]] = []

    def queue(rows: list[int], split: Split) -> None:
        frame.undo(arguments)
        if split.draws is None and randomness == "different" and frame.randoms[-1].has_changed():
            frame.randoms[-1].restore()
            waiting.append((rows, Draws()))
            return
        # A group costs as much as several samples do in a loop. But a loop could not replay the draws.
        too_many = len(done) + len(waiting) + len(split.groups) > max(8, size // 6) or len(split.groups) == size > 3
        if too_many and split.draws is None and frame.root.may_loop:
            stop(frame, reason="it reads a value on which few samples agree", place=split.place)
        for group in reversed(split.groups):
            waiting.append(([rows[row] for row in group], split.draws and Draws(split.draws.record, group)))

    try:
        queue(list(range(size)), split)
        while waiting:
            rows, draws = waiting.pop()
            index = torch.tensor(rows, device="cpu")
            group = [x if dim is None else _select(x, dim, index) for x, dim in zip(arguments, in_dims, strict=True)]
            frame.begin(group)
            frame.size = len(rows)
            if randomness == "same":
                randoms[0].rewind()
            elif randomness == "different":
                frame.randoms = (randoms[0], randoms[0].now())
            try:
                done.append((rows, frame.attempt(under(draws, run), group, len(rows))))
            except Stop as again:
                if again.groups is None or not frame.takes(again):
                    raise
                queue(rows, Split(again.groups, again.place, draws))
                continue
            changed = {id(tensor) for tensor in frame.written_inputs()}
            positions = [position for position, tensor in enumerate(group) if id(tensor) in changed]
            if frame.has_state() or any(_is_shared(arguments, in_dims, position) for position in positions):
                stop(frame, reason="samples that take different branches write to the same tensor", place=split.place)
            written += [(position, index, group[position]) for position in positions]
            frame.begin(arguments)
    except (Stop, Exception):
        frame.undo(arguments)
        raise
    finally:
        frame.size, frame.randoms = size, randoms
    for position, index, values in written:
        arguments[position].movedim(in_dims[position], 0)[index] = values.movedim(in_dims[position], 0)
    if randomness == "same":
        randoms[0].move_on()
    return [rows for rows, _ in done], [result for _, result in done]


def _select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    return tensor.index_select(dim, index.to(tensor.device))


def _is_shared(arguments: list[Any], in_dims: list[int | None], position: int) -> bool:
    """Whether all samples see that argument, or it shares its memory with another."""
    storage = levels.storage_of(arguments[position])
    return in_dims[position] is None or [levels.storage_of(x) for x in tensors_of(arguments)].count(storage) > 1


def combined(results: list[Any], out_dims: Any, join: Callable[[list[Tensor], int], Tensor]) -> Any:
    """One result of vmap from those of its groups or samples. `join` puts the parts of one output together."""
    columns, specs = zip(*map(pytree.tree_flatten, results), strict=True)
    if any(spec != specs[0] for spec in specs):
        raise Refused("vmap: the samples give results of different structure, which cannot be stacked.")
    outputs = []
    for parts, dim in zip(zip(*columns, strict=True), levels.flat_out_dims(out_dims, specs[0]), strict=True):
        if dim is None:
            if not all(_is_same(part, parts[0]) for part in parts[1:]):
                raise Refused("vmap: an output whose out_dim is None differs between samples.")
            outputs.append(parts[0])
        elif not all(isinstance(part, Tensor) for part in parts):
            raise ValueError(f"vmap: the function must only return Tensors, got type {type(parts[0])}.")
        else:
            outputs.append(join(list(parts), dim))
    return pytree.tree_unflatten(outputs, specs[0])


def _is_same(left: Any, right: Any) -> bool:
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        return bool(left == right)
    return left.shape == right.shape and bool(((left == right) | (left.isnan() & right.isnan())).all())


def check_shapes(shapes: set[tuple[int, ...]]) -> None:
    if len(shapes) > 1:
        first, second, *_ = sorted(shapes)
        raise Refused(
            f"vmap: the samples give results of different shapes, {first} and {second}, which cannot be stacked."
        )
