"""Fresh tensors are batched: writes into `zeros`, `eye` or a clone, `out=`, and other calls that need a second look.

vmap cannot write a batch into a tensor that has none. After a first run has failed, the function runs again under
`WatchMode`, which sees every call and notes the line that made each tensor. When a write fails, it notes that tensors
from that line need a batch, and the function starts over. Only those lines pay the memory, and the next call of the
same function remembers them. A tensor that existed before the call is never batched; a write to it needs the last
resort.

The watcher also mends calls that are too common to patch for every program: writing by a mask, and `torch.tensor`.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.internals import dispatch, levels
from opmatrix.polyfills.calls import batch_levels, batched
from opmatrix.polyfills.patterns import runs
from opmatrix.polyfills.patterns.autograd_calls import inner_autograd
from opmatrix.polyfills.patterns.functions import adapted_functions, call_custom_operator
from opmatrix.polyfills.patterns.reads import has_batched_mask, read_and_split, with_flags_read
from opmatrix.polyfills.rule import Rule, try_vmap

fresh_tensors = Rule(
    "fresh_tensors",
    "A write into a tensor that the function made itself, or through `out=`, raises under vmap.",
    lambda values: try_vmap(lambda x: torch.zeros(2, device=x.device).add_(x), values(3, 2)),
)

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
IN_PLACE_METHODS = frozenset(
    {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
    - {"requires_grad_", "detach_", "share_memory_", "rename_"}
    | {f"__i{operator}__" for operator in _OPERATORS}
    | {"__setitem__"}
)
QUESTIONS = ("__get__", "size", "dim", "numel", "is_floating_point", "untyped_storage")
"""Calls that read no values."""


def statistics_written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The running statistics that `F.batch_norm` or `F.instance_norm` updates. No operator declares that write."""
    flag, default = ("training", False) if name == "batch_norm" else ("use_input_stats", True)
    named = dict(zip(("input", "running_mean", "running_var", "weight", "bias", flag), args, strict=False)) | kwargs
    return runs.tensors_of([named.get("running_mean"), named.get("running_var")]) if named.get(flag, default) else []


def written_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call writes to, as a function mode sees it."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if kwargs.get("out") is not None:
        return runs.tensors_of([kwargs["out"]])
    if function in (F.batch_norm, F.instance_norm):
        return statistics_written_by(name, args, kwargs)
    in_place = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    if in_place or name in IN_PLACE_METHODS or kwargs.get("inplace"):
        return runs.tensors_of(args[:1] or [kwargs.get("tensor")])
    return runs.tensors_of(levels.declared_writes(function, args, kwargs))


class WatchMode(TorchFunctionMode):
    """Reports writes of every spelling, mends calls, and keeps in `sites` the line that made each storage."""

    def __init__(self, root: runs.RunFrame) -> None:
        super().__init__()
        self.root = root
        self.sites: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()
        self.read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.misled = False
        """Whether the function was told `requires_grad` is False for a tensor that an outer level differentiates."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") == "__get__":
            value = function(*args)
            if value is False and function.__self__ is Tensor.requires_grad and levels.is_differentiated(args[0]):
                self.misled = True
            return value
        targets = written_by(function, args, kwargs)
        old = [target for target in targets if self._site_of(target) is None]
        unreported = bool(old) and self._may_repeat_unreported_write(function, old, args)
        for target in old:
            runs.note_write(target)
        runs.note_generator(kwargs.get("generator"))
        try:
            result = self._call(function, args, kwargs)
        except RuntimeError:
            self._batch_next_time(targets, runs.tensors_of([args, kwargs]))
            raise
        if unreported:
            raise runs.cannot_undo("a tensor that it did not make")
        if self.root.notes_reads and getattr(function, "__name__", "") not in QUESTIONS:
            storages = map(levels.storage_of, runs.tensors_of([args, kwargs]))
            self.read.update(storage for storage in storages if storage is not None)
        if isinstance(result, tuple) and result and all(type(part) is Tensor for part in result):
            return levels.pytree.tree_map(lambda part: self._note_fresh(part, args, kwargs), result)
        return self._note_fresh(result, args, kwargs) if type(result) is Tensor else result

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._mended(function, args, kwargs) if dispatch.depth() else NotImplemented
        if result is NotImplemented:
            return function(*args, **kwargs)
        self.root.needs.used = True
        return result

    def _mended(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__") and read_and_split.is_on and has_batched_mask(args[1]):
            read_and_split.note_use()
            return _assign(*args) if name == "__setitem__" else args[0][with_flags_read(args[1])]
        if kwargs.get("out") is not None and fresh_tensors.is_on and batched([args, kwargs]):
            fresh_tensors.note_use()
            return _through_a_copy(function, *args, **kwargs)
        if function is Tensor.new_tensor and _is_list_of_batches(*args[1:]):
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        if function in (torch.tensor, torch.as_tensor) and fresh_tensors.is_on and _is_list_of_batches(*args):
            fresh_tensors.note_use()
            return _tensor_of_tensors(*args, **kwargs)
        if kwargs.get("requires_grad") and name != "requires_grad_" and inner_autograd.is_on:
            return self.__torch_function__(function, (), args, kwargs | {"requires_grad": False}).requires_grad_()
        if adapted_functions.is_on and levels.custom_operator(function) is not None:
            return call_custom_operator(function, args, kwargs)
        return NotImplemented

    def _site_of(self, tensor: Tensor) -> Any:
        storage = levels.storage_of(tensor)
        return None if storage is None else self.sites.get(storage)

    def _note_fresh(self, result: Tensor, args: Any, kwargs: Any) -> Tensor:
        storage = levels.storage_of(result)
        if storage is None or storage in self.sites:
            return result
        if any(levels.storage_of(tensor) is storage for tensor in runs.tensors_of([args, kwargs])):
            return result
        site = runs.users_line(sys._getframe())
        wanted = self.root.needs.batched_sites.get(site)
        if wanted and (batches := sorted(wanted & dispatch.vmap_sizes().keys())):
            fresh_tensors.note_use()
            self.root.needs.used = True
            result = _batched_at(result, batches)
            storage = levels.storage_of(result) or storage
        self.sites[storage] = site
        return result

    def _batch_next_time(self, targets: list[Tensor], tensors: list[Tensor]) -> None:
        """After a failed write, start over if a batch that its target lacks may mend it."""
        sites, before = self.root.needs.batched_sites, False
        for target in targets if fresh_tensors.is_on else ():
            # If no argument has a batch that the target lacks, a tangent or a random draw may have.
            missing = batch_levels(tensors) - batch_levels(target)
            missing = missing or set(dispatch.vmap_sizes())
            site = self._site_of(target)
            if site is not None and missing - sites.get(site, set()):
                sites[site], before = sites.get(site, set()) | missing, True
        if before:
            self.root.needs.watched = True
            runs.stop(self.root)

    def _may_repeat_unreported_write(self, function: Any, targets: list[Tensor], args: Any) -> bool:
        """Whether this updates state by a spelling that an earlier run, which nothing watched, did not report."""
        if function in (F.batch_norm, F.instance_norm) or getattr(function, "__objclass__", None) in Tensor.__mro__:
            return False
        read = [levels.storage_of(tensor) for tensor in runs.tensors_of(args)]
        return any(
            frame.unwatched_run_failed and levels.level_of(target) < frame.level and storage in read
            for frame in runs.thread.frames
            for target in targets
            if (storage := levels.storage_of(target)) is not None
            and not frame.inputs_in(storage)
            and storage not in (frame.state or ())
        )


def _batched_at(tensor: Tensor, batches: list[int]) -> Tensor:
    """A copy that is laid out as a clone of one sample would be. Its tangent gets those batches too."""
    with levels.plainly():
        strides = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()
    like = dispatch.batched_true(batches, tensor.device)
    return like.new_empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    """`tensor[index] = value` for an index with a batched mask, as a scatter to the positions that it selects."""
    is_one_mask = isinstance(index, Tensor) and index.shape == tensor.shape[: index.dim()]
    if is_one_mask and isinstance(value, int | float):  # the samples need not agree on a count
        tensor.masked_fill_(index.reshape(index.shape + (1,) * (tensor.dim() - index.dim())), value)
        return
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=tensor.dtype, device=tensor.device)
    positions = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)[with_flags_read(index)]
    values = (value.to(tensor) if value.numel() == 1 else value).expand(positions.shape)
    tensor.copy_(tensor.flatten().scatter(0, positions.flatten(), values.flatten()).view(tensor.shape))


def _through_a_copy(function: Callable[..., Any], *args: Any, out: Any, **kwargs: Any) -> Any:
    for target, value in zip(runs.tensors_of([out]), runs.tensors_of([function(*args, **kwargs)]), strict=True):
        if target.dtype != value.dtype or (target.numel() and target.shape != value.shape):
            raise ValueError("out= has another dtype or shape than the result")
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return out


def _is_list_of_batches(data: Any = None, *rest: Any) -> bool:
    return isinstance(data, list | tuple) and not rest and batched(data)


def _tensor_of_tensors(data: Any, **options: Any) -> Tensor:
    """As in torch, the result is a constant. torch works out its dtype and shape, from zeros in the tensors' places."""
    with levels.plainly():
        zeros = levels.pytree.tree_map_only(Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), data)
        like = torch.tensor(zeros, **options)
    leaves = [
        x.detach().to(like).reshape(()) if isinstance(x, Tensor) else like.new_tensor(x)
        for x in levels.pytree.tree_leaves(data)
    ]
    return torch.stack(leaves).reshape(like.shape)
