"""Which arguments are batched, and which tensors are differentiated: the meaning of `in_dims` and `wrt`."""

import contextlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from opmatrix.checker.limits import KINDS
from opmatrix.internals.tensors import is_inexact, named_tensors, tensors_in
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.text import first_few


def arguments_by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A positional argument goes by its position, and by its name in the signature."""
    declared: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # builtins have no signature
        parameters = inspect.signature(target.forward if isinstance(target, nn.Module) else target).parameters
        declared = [name for name, spec in parameters.items() if spec.kind <= spec.POSITIONAL_OR_KEYWORD]
    return {
        **{str(position): arg for position, arg in enumerate(args)},
        **kwargs,
        **dict(zip(declared, args, strict=False)),
    }


def tensor_paths(arguments: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    """Such as `0.mask`."""
    return [(".".join(map(str, path)), tensor) for path, tensor in named_tensors(arguments)]


def _needs_no_tensor(path: str, dim: int | None, arguments: Any) -> bool:
    """As in torch, anything may be left unbatched, and an empty container may have any dimension."""
    for key in path.split("."):
        if not isinstance(arguments, Mapping | tuple | list):
            return False
        items = arguments.items() if isinstance(arguments, Mapping) else enumerate(arguments)
        if key not in (children := {str(name): child for name, child in items}):
            return dim is None and path.partition(".")[0].isdecimal()
        arguments = children[key]
    return dim is None or (isinstance(arguments, Mapping | tuple | list) and not tensors_in(arguments))


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _hint(word: str, names: Iterable[str]) -> str:
    choices = list(dict.fromkeys(names))
    return did_you_mean(word, choices) or f" The tensors are {first_few(choices, 12) or 'none'}."


def matching(pattern: str, named: list[tuple[str, Tensor]]) -> list[Tensor]:
    """The differentiable tensors that a glob names, or that lie inside the submodule or argument that it names."""
    found = [
        tensor
        for name, tensor in named
        if any(prefix == pattern or fnmatchcase(prefix, pattern) for prefix in _prefixes(name))
    ]
    if not found:
        hint = did_you_mean(pattern, KINDS) or _hint(pattern, (name for name, _ in named))
        raise OpmatrixError(
            f"wrt has {pattern!r}, which matches no argument or parameter. "
            f"It takes names, globs, and the words parameters, inputs and all.{hint}"
        )
    if not any(map(is_inexact, found)):
        raise OpmatrixError(
            f"wrt has {pattern!r}, which matches only tensors of {found[0].dtype}: they have no derivative."
        )
    return list(filter(is_inexact, found))


def batch_dims(in_dims: Any, arguments: Mapping[str, Any], inputs: list[Tensor]) -> tuple[list[int | None], list[str]]:
    """The batch dimension of each input, and the names of those that cannot have the usual one."""
    named = tensor_paths(arguments)
    paths: dict[int, str] = {}
    chosen: dict[int, int | None] = {}
    wanted = {} if isinstance(in_dims, int) else dict(_dims_by_path(in_dims))
    unused = set(wanted)
    for path, tensor in named:
        paths.setdefault(id(tensor), path)
        unused -= set(_prefixes(path))
        chosen.update({id(tensor): wanted[prefix] for prefix in _prefixes(path) if prefix in wanted})
    for path in sorted(unused):
        if not _needs_no_tensor(path, wanted[path], arguments):
            raise OpmatrixError(f"in_dims names {path!r}, which holds no tensor.{_hint(path, dict(named))}")
    usual = in_dims if isinstance(in_dims, int) else 0
    dims: list[int | None] = [None] * len(inputs)
    size, shared = None, []
    for index, tensor in sorted(enumerate(inputs), key=lambda pair: id(pair[1]) not in chosen):
        dim = chosen.get(id(tensor), usual)
        if dim is None:
            continue
        if -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] and size in (None, tensor.shape[dim]):
            size, dims[index] = tensor.shape[dim], dim % tensor.dim()
        elif id(tensor) in chosen:
            needed = f"a batch of {size}" if size else "a batch"
            shape = f"{paths[id(tensor)]!r}, of shape {tuple(tensor.shape)},"
            raise OpmatrixError(f"argument {shape} does not have {needed} along dimension {dim}. Fix in_dims.")
        else:
            shared.append(paths.get(id(tensor), "?"))
    return dims, shared


def _dims_by_path(in_dims: Any, prefix: str = "") -> list[tuple[str, int | None]]:
    if isinstance(in_dims, Mapping | tuple | list):
        items = in_dims.items() if isinstance(in_dims, Mapping) else enumerate(in_dims)
        return [pair for key, value in items for pair in _dims_by_path(value, f"{prefix}{key}.")]
    if not prefix or isinstance(in_dims, bool) or not isinstance(in_dims, int | None):
        raise OpmatrixError(f"in_dims holds {in_dims!r}. Give a dimension, or a tuple or dict of dimensions and None.")
    return [(prefix[:-1], in_dims)]
