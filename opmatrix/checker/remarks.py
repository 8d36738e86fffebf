"""What a reader should know about a result although the transform works."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.checker.calls import CallRecording, Origin
from opmatrix.checker.checked import CheckedModel
from opmatrix.checker.invocation import Invocation, batch_sizes, flat_outputs
from opmatrix.checker.places import live_frames, operator_name
from opmatrix.engine.compare import all_finite, compare
from opmatrix.engine.derivative_steps import default_loss
from opmatrix.engine.observe import observe
from opmatrix.internals.instruments import is_batch_norm
from opmatrix.internals.tensors import attributes, is_inexact, tensors_in
from opmatrix.system.text import first_few


def place_of_cut(name: str, recording: CallRecording) -> str:
    """Such as `detach at net.py:6`."""
    for call, site in recording.steps:
        is_named = not call.grad_enabled if name == "no_grad" else f".{call.operator}".endswith(f".{name}")
        if is_named and site.where and any(origin & Origin.TANGENT for origin in call.origins):
            return f"{name} at {site.where}"
    return name


def _finite(tensors: Sequence[Tensor | None]) -> bool:
    """A sum is far cheaper than a test of every element, and nearly always settles it."""
    floats = [tensor for tensor in tensors if tensor is not None and is_inexact(tensor)]
    return all(
        (tensor.layout == torch.strided and tensor.sum().isfinite()) or all_finite([tensor]) for tensor in floats
    )


class _FirstNotFinite(TorchFunctionMode):
    """Finds the first call, forwards and then backwards, that makes NaN or infinity of finite numbers."""

    def __init__(self, checked: CheckedModel) -> None:
        super().__init__()
        self.forward: list[str] = []
        self.backward: list[str] = []
        self._places = checked.places
        self._nodes: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_finite = _finite(tensors_in((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        where = self._places.site(live_frames()).where if outputs else None
        place = " at ".join(filter(None, [operator_name(func), where]))
        if where and was_finite and any(output.requires_grad for output in outputs) and not _finite(outputs):
            self.forward.append(place)

        def note(produced: Any, received: Any) -> None:
            if where and _finite(received) and not _finite(produced):
                self.backward.append(f"the derivative of {place}")

        nodes = [output.grad_fn for output in outputs]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                node.register_hook(note)
                nodes += [following for following, _ in node.next_functions]
        return result


def not_finite(checked: CheckedModel, invocation: Invocation, outputs: Sequence[Tensor]) -> str:
    """That derivatives are NaN or infinite, and where that begins."""
    if not invocation.wrt or _finite(outputs):
        return ""
    sizes = invocation.batch_sizes
    by_sample = len(sizes) == 1 and all(output.shape[:1] == (sizes[0],) for output in outputs)
    bad = [index for index in range(sizes[0]) if not _finite([rows[index] for rows in outputs])] if by_sample else []
    finder = _FirstNotFinite(checked)

    def search() -> list[str]:
        tensors = [tensor.detach() for tensor in invocation.sample(bad[0] if bad else 0)]
        leaves = [tensors[index].requires_grad_() for index in invocation.wrt]
        invocation.reset()
        with finder:
            loss = checked.loss_of(invocation.function([tensor.clone() for tensor in tensors]))
        if not _finite(loss):
            return finder.forward
        torch.autograd.grad(default_loss(loss), leaves, allow_unused=True)
        return finder.backward

    places = observe(search).value
    samples = f" for sample{'s' * (len(bad) > 1)} {first_few(list(map(str, bad)), 4)}" if bad else ""
    return f"The derivatives are not finite{samples}." + (f" That begins in {places[0]}." if places else "")


def mixes_samples(checked: CheckedModel, whole: Invocation, output: Any, sample_output: Any) -> str:
    """Whether the first sample's output changes with the rest of the batch. The shapes stay, and so does dropout."""
    first = len(whole.tensors) - len(checked.inputs)
    dims = dict(enumerate(checked.levels[0], first))
    size = batch_sizes(checked.inputs, checked.levels[:1])[0]
    copies = [
        tensor if (dim := dims.get(index)) is None else tensor.narrow(dim, 0, 1).expand_as(tensor).contiguous()
        for index, tensor in enumerate(whole.tensors)
    ]
    outputs, alone = flat_outputs(output), flat_outputs(sample_output)
    others = observe(lambda: flat_outputs(whole.run(copies))).value or ()
    for index, (one, other) in enumerate(zip(outputs, others, strict=False)):
        kept = alone[index].shape if len(alone) == len(outputs) else (1,)
        found = [
            dim for dim, (full, single) in enumerate(zip(one.shape, kept, strict=False)) if (full, single) == (size, 1)
        ]
        if (
            found
            and one.shape == other.shape
            and compare([other.select(found[0], 0)], [one.select(found[0], 0)]).different
        ):
            break
    else:
        return ""
    again = observe(lambda: flat_outputs(whole.run())).value
    if again is None or not compare(again, outputs).same:
        return ""
    layers = checked.places.modules.items()
    norms = [name for name, layer in layers if is_batch_norm(layer) and (layer.training or layer.running_mean is None)]
    cause = f", through batch norm in {first_few([name or checked.name for name in norms], 3)}" if norms else ""
    return (
        f"The model mixes the samples of a batch{cause}. Under vmap each sample runs alone, so these are not the "
        "outputs or gradients that it has in the batch."
    )


def _lazy_parts(value: Any, depth: int = 4) -> Iterator[Any]:
    if isinstance(value, torch.distributions.Distribution | Iterator) or callable(value):
        yield value
    elif depth and isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _lazy_parts(part, depth - 1)
    elif not isinstance(value, Tensor) and not tensors_in(value) and attributes(value):
        yield value


def lazy_output(output: Any) -> str:
    kinds = list(dict.fromkeys(type(part).__name__ for part in _lazy_parts(output)))
    if not kinds:
        return ""
    return (
        f"The output holds a {first_few(kinds, 3)}. The work that it does later was not checked: "
        "check a function that also uses it."
    )
