"""What a reader should know about a result although the transform works."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.checker.calls import CollectedCalls, Origin
from opmatrix.checker.places import live_frames, operator_name
from opmatrix.checker.subject import BatchedCall, CheckedModel, batch_sizes
from opmatrix.engine.compare import all_finite, compare
from opmatrix.engine.derivative_steps import default_loss
from opmatrix.engine.judgement import observe
from opmatrix.internals.instruments import is_batch_norm
from opmatrix.internals.tensors import attributes, is_inexact, tensors_in
from opmatrix.model.transforms import FORWARD_STEPS, REVERSE_STEPS
from opmatrix.system.text import first_few


def place_of_cut(name: str, calls: CollectedCalls) -> str:
    """The name of a call that cuts the gradient, with its line, such as `detach at net.py:6`."""
    for call, site in calls.steps:
        is_named = not call.grad_enabled if name == "no_grad" else f".{call.operator}".endswith(f".{name}")
        if is_named and site.line and any(origin & Origin.TANGENT for origin in call.origins):
            return f"{name} at {site.line}"
    return name


def _finite(tensors: Sequence[Tensor | None]) -> bool:
    """A sum is far cheaper than a test of every element, and nearly always settles it."""
    floats = [tensor for tensor in tensors if tensor is not None and is_inexact(tensor)]
    return all(
        (tensor.layout == torch.strided and tensor.sum().isfinite()) or all_finite([tensor]) for tensor in floats
    )


class _FirstNotFinite(TorchFunctionMode):
    """Finds the first call, forwards and then backwards, that makes NaN or infinity of finite numbers."""

    def __init__(self, subject: CheckedModel) -> None:
        super().__init__()
        self.forward: list[str] = []
        self.backward: list[str] = []
        self._places = subject.places
        self._nodes: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_finite = _finite(tensors_in((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        where = self._places.site(live_frames()).line if outputs else None
        place = " at ".join(map(str, filter(None, [operator_name(func), where])))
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


def not_finite(subject: CheckedModel, call: BatchedCall, outputs: Sequence[Tensor]) -> str:
    """That derivatives are NaN or infinite, and where that begins."""
    if not call.wrt or _finite(outputs):
        return ""
    sizes = call.batch_sizes
    by_sample = len(sizes) == 1 and all(output.shape[:1] == (sizes[0],) for output in outputs)
    bad = [index for index in range(sizes[0]) if not _finite([rows[index] for rows in outputs])] if by_sample else []
    finder = _FirstNotFinite(subject)

    def search() -> list[str]:
        tensors = [tensor.detach() for tensor in call.sample(bad[0] if bad else 0)]
        leaves = [tensors[index].requires_grad_() for index in call.wrt]
        call.reset()
        with finder:
            loss = subject.loss_of(call([tensor.clone() for tensor in tensors]))
        if not _finite(loss):
            return finder.forward
        torch.autograd.grad(default_loss(loss), leaves, allow_unused=True)
        return finder.backward

    places = observe(search).value
    samples = f" for {'samples' if bad[1:] else 'sample'} {first_few(list(map(str, bad)), 4)}" if bad else ""
    return f"The derivatives are not finite{samples}." + (f" That begins in {places[0]}." if places else "")


def all_zero(call: BatchedCall, outputs: Sequence[Tensor]) -> str:
    """That a derivative is zero throughout. It then agrees with every reference, and is rarely what was meant."""
    filled = [output for output in outputs if output.numel()]
    if not call.wrt or not filled or any(output.to_dense().any() for output in filled):
        return ""
    if sum(step in REVERSE_STEPS | FORWARD_STEPS for step in call.transform.steps) > 1:
        return "The derivative is exactly zero everywhere."
    return (
        "The derivative is exactly zero for every tensor that is differentiated. Check that the function uses those "
        "tensors and not a module's own, and that nothing detaches or rounds them."
    )


def shared_module(subject: CheckedModel) -> str:
    """That `functional_call` cannot put a module's tensors back. It swaps them once for each name of the module."""
    names: dict[int, str] = {}
    for name, module in subject.module.named_modules(remove_duplicate=False) if subject.is_module else ():
        held = dict(module.named_parameters(name, recurse=False))
        if names.setdefault(id(module), name) != name and held and _is_left_changed(subject, held):
            return (
                f"One module is registered as {names[id(module)]} and as {name}. torch.func.functional_call then "
                "leaves the tensors that it was given in the model, so call it on a copy of the model."
            )
    return ""


def _is_left_changed(subject: CheckedModel, parameters: Mapping[str, Tensor]) -> bool:
    subject.state.reset()
    trial = {name: parameter.detach() for name, parameter in parameters.items()}
    observe(lambda: torch.func.functional_call(subject.module, trial, *subject.fresh_arguments()))
    return any(held is tensor for held in subject.module.parameters() for tensor in trial.values())


def mixes_samples(subject: CheckedModel, whole: BatchedCall, output: Any, sample_output: Any) -> str:
    """Whether the first sample's output changes with the rest of the batch. The shapes stay, and so does dropout."""
    first = len(whole.tensors) - len(subject.inputs)
    dims = dict(enumerate(subject.in_dims[0], first))
    size = batch_sizes(subject.inputs, subject.in_dims[:1])[0]
    copies = [
        tensor if (dim := dims.get(index)) is None else tensor.narrow(dim, 0, 1).expand_as(tensor).contiguous()
        for index, tensor in enumerate(whole.tensors)
    ]
    outputs, alone = tensors_in(output), tensors_in(sample_output)
    others = observe(lambda: tensors_in(whole.run(copies))).value or ()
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
    again = observe(lambda: tensors_in(whole.run())).value
    if again is None or not compare(again, outputs).same:
        return ""
    layers = subject.places.modules.items()
    norms = [name for name, layer in layers if is_batch_norm(layer) and (layer.training or layer.running_mean is None)]
    cause = f", through batch norm in {first_few([name or subject.name for name in norms], 3)}" if norms else ""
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
