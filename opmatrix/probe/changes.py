"""What is true of a trial, in words, and the changes to it that each take one of those facts away.

No function here knows an operator. A change may give an invalid call, which the caller finds out by running it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from opmatrix.engine.call import attempt
from opmatrix.engine.compare import compare, compare_types
from opmatrix.engine.directions import directions, structures_of
from opmatrix.engine.naming import Argument, dtype_name
from opmatrix.engine.scripts import tensor_type, to_source
from opmatrix.internals.tensors import is_inexact, substituted, tensors_in
from opmatrix.model.causes import TRIGGERS, Family
from opmatrix.model.transforms import Step
from opmatrix.probe.calls import ModuleCall
from opmatrix.probe.edges import is_well_formed, keeps_structure
from opmatrix.probe.samples import Sample, paired_with_itself, with_call
from opmatrix.probe.trials import PARAMETERS, BatchLevel, Input, Trial, batch_of_values, marked_names, names_of
from opmatrix.probe.ways import differentiates

_LARGE = 16
_MOST_TENSORS = 4
_MOST_VALUES = 4
HAS_ZERO = "has an exact zero"
_OF_EQUAL_SIZES = ("equal_sizes", "vector_or_matrix")
_EDGE_VALUES = {
    "zero": HAS_ZERO,
    "all_zero": "is all zeros",
    "ties": "has equal values",
    "whole_numbers": "holds whole numbers",
    "identity": "is an identity matrix",
    "singular": "is singular",
    "wide_range": "spans a wide range of values",
}
_INSIDE = {
    "conj": "is lazily conjugated",
    "movedim": "is channels-last",
    "mT": "is transposed",
    "relu": "has exact zeros",
}
"""The words for each of a call's `changes`, by the method that it uses. Any other stands for a number."""


@dataclass(frozen=True)
class Clause:
    """Such as "`max_norm` is set". Without a name, `state` is the whole clause."""

    name: str
    state: str
    aspect: Literal["", "option", "shape", "type"] = field(default="", compare=False)
    """Of several clauses about one aspect of an argument, the first is enough."""
    alternatives: tuple[str, ...] = field(default=(), compare=False)
    """If the same state of another argument suffices too, all those names."""

    @property
    def subject(self) -> str:
        return self.name and listed([quoted(name) for name in self.alternatives or [self.name]], "or")

    def is_covered_by(self, others: Sequence["Clause"]) -> bool:
        return self in others or any(self.aspect and (self.name, self.aspect) == (x.name, x.aspect) for x in others)


_CHOICES = (str, bool, float)
"""The types of the arguments that can safely take a value from another sample."""
_IS_A_TENSOR = "is a tensor"
IS_SET = "is set"
RAGGED = Clause("", "the results for the members of the batch differ in shape")
SampleChange = tuple[Clause, Callable[[], Sample | None]]
"""A fact about a sample, and a function that makes the sample without that fact."""
MannerChange = tuple[Clause, Trial]


def quoted(name: str) -> str:
    return name if name == PARAMETERS else f"`{name}`"


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def with_arguments(sample: Sample, values: Mapping[str, Any]) -> Sample:
    return with_call(sample, sample.call.with_arguments(values))


def _named_tensors(sample: Sample) -> list[tuple[int, str, Tensor]]:
    return [(index, name, sample.first[index]) for index, name in enumerate(sample.call.tensor_names)]


def _own_tensors(sample: Sample) -> list[tuple[int, str, Tensor]]:
    """All but a module's parameters."""
    return _named_tensors(sample)[: len(sample.first) - sample.parameter_count]


def _value_clause(argument: Argument) -> Clause:
    text = "" if tensors_in(argument.value) else to_source(argument.value, tensor_type)
    return Clause(argument.name, f"is `{text}`" if 0 < len(text) <= 40 else IS_SET, "option")


def _option_clause(argument: Argument) -> Clause:
    """A choice such as `reduction` is named by its value. Of an amount such as `max_norm`, only its presence counts."""
    is_amount = isinstance(argument.value, float) and argument.value != 0
    return Clause(argument.name, IS_SET, "option") if is_amount else _value_clause(argument)


def options_of(sample: Sample) -> list[Argument]:
    """The arguments that differ from their defaults."""
    return [argument for argument in sample.call.arguments.values() if argument.is_set]


def is_operand(argument: Argument, sample: Sample) -> bool:
    """Whether a call that sets this optional argument is still a usual one: one `dim`, or a layer's weight or bias."""
    if argument.name in ("weight", "bias") and isinstance(argument.value, Tensor):
        return "target" not in sample.call.arguments
    return argument.name == "dim" and type(argument.value) is int


def without_options(sample: Sample, options: Sequence[Argument]) -> Sample:
    return with_arguments(sample, {argument.name: argument.default for argument in options})


def option_changes(sample: Sample, options: Sequence[Argument]) -> Iterator[SampleChange]:
    for argument in reversed(options):
        yield _option_clause(argument), partial(without_options, sample, [argument])


def _as_numbers(sample: Sample, index: int) -> Sample:
    tensor = sample.call.tensors[index]
    holder = next(one for one in sample.call.arguments.values() if any(x is tensor for x in tensors_in(one.value)))
    numbers: Any = sample.first[index].tolist()
    return with_arguments(sample, {holder.name: substituted(holder.value, [tensor], [numbers])})


def numbers_as_tensors(sample: Sample, clause: Clause) -> Iterator[tuple[str, Callable[[], Sample]]]:
    """If the clause blames a tensor in place of a number, the changes that make each other number such a tensor."""

    def changed(name: str) -> Sample:
        number = sample.first[0].new_tensor(sample.call.arguments[name].value)
        return paired_with_itself(sample.call.with_arguments({name: number}))

    for name, argument in sample.call.arguments.items() if clause.state == _IS_A_TENSOR else ():
        if type(argument.value) in (int, float) and argument.position is not None:
            yield name, partial(changed, name)


def _with_dimensions(sample: Sample, index: int, shape: Sequence[int]) -> Sample | None:
    draws = (sample.first[index], sample.second[index])
    first, second = (torch.stack(pair).repeat(max(shape))[: shape[-1]].expand(shape) for pair in (draws, draws[::-1]))
    changed = sample.with_input(index, first.clone(), second.clone())
    return changed if is_well_formed(sample, changed) else None


def _first_expanded(sample: Sample, shape: Sequence[int]) -> Sample | None:
    """The sample with its first tensor expanded. None if that changes the result, so that it was not broadcast."""
    changed = sample.mapped(lambda tensor: tensor.expand(shape).clone(), [0])
    if not is_well_formed(sample, changed):
        return None
    before, again, after = (tensors_in(x.call([t.clone() for t in x.first])) for x in (sample, sample, changed))
    is_random = not compare(before, again).same
    return changed if (compare_types if is_random else compare)(before, after).same else None


def _without_zeros(tensor: Tensor, kept: int = 0) -> Tensor:
    """The tensor with numbers between 0.25 and 0.75 for its zeros, apart from the first `kept` elements."""
    filler = directions([tensor])[0].abs() / 4 + 0.25
    filler.view(-1)[:kept] = 0
    return torch.where(tensor == 0, filler, tensor)


def _scaled_down(sample: Sample, index: int) -> Sample | None:
    scale = 2 / sample.first[index].abs().max().log2().ceil().exp2()
    changed = sample.mapped(lambda tensor: tensor * scale, [index])
    return changed if keeps_structure(sample, changed) else None


def _layout_state(tensor: Tensor) -> str:
    if tensor.layout != torch.strided:
        return "is an MKL-DNN tensor" if tensor.is_mkldnn else "is sparse"
    if tensor.is_conj():
        return "is a conjugate view"
    if tensor.is_contiguous():
        return ""
    is_channels_last = tensor.dim() in (4, 5) and tensor.movedim(1, -1).is_contiguous()
    return "is channels-last" if is_channels_last else "is not contiguous"


def tensor_changes(sample: Sample, *, is_factory: bool, of_values: bool) -> Iterator[SampleChange]:
    """The changes towards ordinary tensors: dense and contiguous, with dimensions, and with moderate nonzero values."""
    tensors = _own_tensors(sample)
    shapes = [tuple(tensor.shape) for _, _, tensor in tensors]
    for index, name, tensor in tensors:
        if state := _layout_state(tensor):
            yield (
                Clause(name, state, "type"),
                partial(sample.mapped, lambda x: x.to_dense().resolve_conj().contiguous(), [index]),
            )
        if not tensor.dim() and not is_factory and index not in sample.call.changes:
            for shape in dict.fromkeys(filter(all, (max(shapes, key=len) or (2,), (2,)))):
                yield Clause(name, "is 0-d", "shape"), partial(_with_dimensions, sample, index, shape)
        if is_factory or (not tensor.dim() and index):
            yield Clause(name, _IS_A_TENSOR, "shape"), partial(_as_numbers, sample, index)
    common = attempt(torch.broadcast_shapes, *shapes) if len(set(shapes)) > 1 and shapes[0] else None
    if common and common != shapes[0]:
        yield Clause(tensors[0][1], "is broadcast", "shape"), partial(_first_expanded, sample, common)
    for index, name, tensor in tensors[:_MOST_TENSORS] if of_values else ():
        if not is_inexact(tensor) or tensor.layout != torch.strided or tensor.element_size() < 2 or not tensor.numel():
            continue
        if _LARGE < tensor.abs().max() < torch.inf:
            yield Clause(name, _EDGE_VALUES["wide_range"]), partial(_scaled_down, sample, index)
        if tensor.numel() > 1 and not tensor.any():
            yield (
                Clause(name, _EDGE_VALUES["all_zero"]),
                partial(sample.mapped, partial(_without_zeros, kept=1), [index]),
            )
        elif not tensor.all() and not structures_of(tensor):
            yield Clause(name, HAS_ZERO), partial(sample.mapped, _without_zeros, [index])


def _in_dtype(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return (tensor.real.contiguous() if tensor.is_complex() and not dtype.is_complex else tensor).to(dtype)


def _cast_back(sample: Sample, original: Sample, indices: Sequence[int]) -> Sample:
    dtypes = {name: tensor.dtype for name, tensor in zip(original.call.tensor_names, original.first, strict=True)}
    for index in indices:
        sample = sample.mapped(partial(_in_dtype, dtypes[sample.call.tensor_names[index]]), [index])
    return sample


def _restored(sample: Sample, original: Sample, indices: Sequence[int], keeps_rank: bool = False) -> Sample | None:
    """The sample with the original's tensors at these indices. With `keeps_rank`, they keep their new ranks."""
    changed = sample
    for index in indices:
        before = original.call.tensor_names.index(sample.call.tensor_names[index])
        first, second = original.first[before], original.second[before]
        if keeps_rank and sample.first[index].dim() > first.dim():
            first, second = torch.stack([first, second]), torch.stack([second, first])
        elif keeps_rank and sample.first[index].dim() < first.dim():
            first, second = first[..., 0], second[..., 0]
        changed = changed.with_input(index, first, second)
    return changed if is_well_formed(sample, changed) else None


def _with_call_fields(sample: Sample, **fields: Any) -> Sample:
    return replace(sample, call=replace(sample.call, **fields))


def edge_changes(sample: Sample, original: Sample, trigger: str) -> Iterator[SampleChange]:
    """The changes that each undo a part of what made an edge input from the original sample."""
    call, names = sample.call, names_of(sample)
    if call.autocast:
        yield Clause("", "autocast is on"), partial(_with_call_fields, sample, autocast=())
    for index, text in call.changes.items():
        state = next((words for method, words in _INSIDE.items() if method in text), "is a Python number")
        others = {other: text for other, text in call.changes.items() if other != index}
        undone = sample.mapped(torch.abs, [index]) if "relu" in text else sample  # its zeros were negative numbers
        yield Clause(names[index], state, "type"), partial(_with_call_fields, undone, changes=others)
    before = dict(zip(original.call.tensor_names, original.first, strict=True))
    pairs = [(index, new, before[name]) for index, name, new in _named_tensors(sample) if name in before]
    recast = [index for index, new, old in pairs if new.dtype != old.dtype]
    if len(recast) > 1 and all(sample.first[index].is_complex() for index in recast):
        yield Clause("", "the inputs are complex"), partial(_cast_back, sample, original, recast)
        recast = []
    for index in recast:
        state = "is complex" if sample.first[index].is_complex() else f"is {dtype_name(sample.first[index].dtype)}"
        if any(is_inexact(x) and x.dtype != sample.first[index].dtype for x in sample.first):
            state += " unlike the other tensors" if len(sample.first) > 2 else " unlike the other tensor"
        yield Clause(names[index], state, "type"), partial(_cast_back, sample, original, [index])
    for index, new, _ in pairs[1:] if trigger == "ties" else ():
        if twin := next((name for _, name, other in _named_tensors(sample)[:index] if other is new), None):
            yield Clause(names[index], f"equals `{twin}`"), partial(_restored, sample, original, [index])
            return
    for index, new, old in pairs if trigger in _EDGE_VALUES else ():
        if new.shape == old.shape and new.layout == torch.strided and not torch.equal(new, old):
            yield Clause(names[index], _EDGE_VALUES[trigger]), partial(_restored, sample, original, [index])
    if TRIGGERS[trigger].family is Family.SHAPES:
        yield from _shape_changes(sample, original, trigger, pairs)


def _shape_changes(
    sample: Sample, original: Sample, trigger: str, pairs: Sequence[tuple[int, Tensor, Tensor]]
) -> Iterator[SampleChange]:
    """`pairs` holds each tensor's index, with its value in the sample and in the original."""
    # If the only tensor was 0-d, its passing was the corner, and the edge is the ordinary call.
    reshaped = [index for index, new, old in pairs if new.shape != old.shape and (old.dim() or len(pairs) > 1)]
    if trigger in _OF_EQUAL_SIZES and len({size for x in sample.first for size in x.shape if size > 1}) == 1:
        yield Clause("", "all sizes are equal"), partial(_restored, sample, original, reshaped, keeps_rank=True)
        reshaped = [index for index, new, old in pairs if new.dim() != old.dim()]
    for index, new, old in (pair for pair in pairs if pair[0] in reshaped):
        exact = Clause(names_of(sample)[index], f"has shape {tuple(new.shape)}", "shape")
        clause = next((fact for fact in _shape_facts(sample, index) if fact not in facts(original)), exact)
        if trigger in _OF_EQUAL_SIZES and new.dim() > old.dim():
            yield clause, partial(sample.mapped, lambda tensor: tensor[0], [index])
        else:
            yield clause, partial(_restored, sample, original, [index])


def _shape_facts(sample: Sample, index: int) -> Iterator[Clause]:
    """From the most telling to the most particular."""
    names, tensor = names_of(sample), sample.first[index]
    states = ["is 0-d"] if not tensor.dim() else []
    if not tensor.numel():
        states.append("is empty")
    for _, name, other in [one for one in _own_tensors(sample) if one[0] != index and is_inexact(one[2])][:1]:
        gap = tensor.dim() - other.dim()
        difference = f"{abs(gap)} {'more' if gap > 0 else 'fewer'} dimension{'' if abs(gap) == 1 else 's'} than"
        states.append(f"has {difference if gap else 'as many dimensions as'} `{name}`")
    states.append(f"is {tensor.dim()}-d")
    if 1 in tensor.shape:
        states.append("has a dimension of size 1")
    return (Clause(names[index], state, "shape") for state in states)


def facts(sample: Sample) -> list[Clause]:
    """What can be said of a sample without running it, the most telling first."""
    arguments, tensors = sample.call.arguments.values(), _own_tensors(sample)
    found = [Clause("", f"the module is in {sample.call.mode} mode")] if isinstance(sample.call, ModuleCall) else []
    found += map(_option_clause, options_of(sample))
    for _, name, tensor in tensors:
        found += [Clause(name, _IS_A_TENSOR), Clause(name, f"has dtype {dtype_name(tensor.dtype)}")]
    found += [clause for clause, _ in tensor_changes(sample, is_factory=False, of_values=True)]
    for argument in arguments:
        if type(argument.value) in (int, tuple, list) and not tensors_in(argument.value):
            found.append(Clause(argument.name, "is an int" if type(argument.value) is int else "is a sequence"))
    found += map(_value_clause, arguments)
    for index, name, tensor in tensors:
        found += [Clause(name, "is not empty")] if tensor.numel() else []
        found += [Clause(name, "is not 0-d")] if tensor.dim() else []
        found += [Clause(name, "has more than one element")] if tensor.numel() > 1 else []
        found += _shape_facts(sample, index)
    return found


def other_values(sample: Sample, name: str, others: Sequence[Sample]) -> list[Any]:
    """A few other values that these samples give to a choice. An integer may be a size that a kernel trusts."""
    argument = sample.call.arguments[name]
    values = (other.call.arguments.get(name, argument).value for other in (sample, *others))
    choices = dict.fromkeys(value for value in values if isinstance(value, _CHOICES))
    return list(choices)[1 : 1 + _MOST_VALUES] if isinstance(argument.value, _CHOICES) else []


def choice_clause(argument: Argument, failing: Sequence[Any], passing: Sequence[Any]) -> Clause:
    """What is known of an argument, given its other values with which the call failed, and with which it passed."""
    if not failing:
        return _value_clause(argument)
    is_negated = len(passing) <= len(failing) + 1
    values = [f"`{to_source(value, tensor_type)}`" for value in (passing if is_negated else (argument.value, *failing))]
    return Clause(argument.name, f"is {'not ' if is_negated else ''}{listed(values, 'or')}", "option")


def _inputs_words(members: frozenset[Input], trial: Trial) -> list[str]:
    names, inner = names_of(trial.sample), trial.steps[trial.steps.index(Step.VMAP) :]
    words = [quoted(name) for name in dict.fromkeys(names) if Input("value", name) in members]
    for one in sorted(members):
        if one.role == "tangent" and Input("value", one.name) not in members:
            words.append(f"the tangent of {quoted(one.name)}" if one.name in names else "a tangent")
        elif one.role == "cotangent" and Step.VJP in inner:
            words.append("one cotangent" if one.name else "the cotangent")
    return list(dict.fromkeys(words))


def _only(words: Sequence[str], state: str) -> Clause:
    return Clause("", f"only {listed(words)} {'are' if len(words) > 1 or PARAMETERS in words else 'is'} {state}")


def manner_changes(trial: Trial) -> Iterator[MannerChange]:
    """The changes towards batching everything along its first dimension, and differentiating by everything."""
    batches, names, marked = trial.batches, names_of(trial.sample), marked_names(trial.sample)
    if places := {batch.place for batch in batches} - {"first"}:
        plain = trial.with_batches([replace(batch, place="first") for batch in batches])
        yield Clause("", f"the batch dimension is {'the last' if 'last' in places else 'in the middle'}"), plain
    if sizes := {batch.size for batch in batches} - {2}:
        words = "the batch has size 1" if 1 in sizes else "the batch is as long as another dimension"
        words = words if len(batches) == 1 else "the two batches differ in size"
        yield Clause("", words), trial.with_batches([replace(batch, size=2) for batch in batches])
    if any(batch.members is not None for batch in batches):
        levels = [_inputs_words(batch.members or frozenset(), trial) or ["everything"] for batch in batches]
        clause = _only(levels[0], "batched")
        if levels[1:] and levels[0] != levels[1]:
            clause = Clause("", f"the outer vmap batches {listed(levels[0])}, but the inner one {listed(levels[1])}")
        yield clause, trial.with_batches([replace(batch, members=None) for batch in batches])
    if own := [name for name in dict.fromkeys(names) if name in trial.wrt and trial.wrt != marked]:
        held = marked - trial.wrt
        is_one_held = len(held) == 1 and trial.wrt < marked
        clause = Clause(min(held), "is a constant") if is_one_held else _only(list(map(quoted, own)), "differentiated")
        yield clause, trial.with_manner(wrt=None)
    if not trial.manner.moves_vectors:
        vector = "tangent" if trial.steps[-1] is Step.JVP else "cotangent"
        yield Clause("", f"the inner {vector} is a constant"), trial.with_manner(moves_vectors=True)


def manner_contrasts(trial: Trial) -> Iterator[MannerChange]:
    """The changes that share one of the batched arguments, hold one constant, or differentiate by a constant."""
    names = list(dict.fromkeys(names_of(trial.sample)))
    if not 1 < len(names) <= _MOST_TENSORS + 1:
        return
    if trial.batches and all(batch.members is None for batch in trial.batches):
        for name in names:
            others = batch_of_values([other for other in names if other != name])
            batches: list[BatchLevel] = [replace(batch, members=others.members) for batch in trial.batches]
            yield Clause(name, "is batched"), trial.with_batches(batches)
    if any(map(differentiates, trial.steps)) and (prepared := trial.run.differentiable):
        for name in names if len(trial.wrt) > 1 else ():
            if name in trial.wrt:
                yield Clause(name, "is differentiated"), trial.with_manner(wrt=trial.wrt - {name})
        for index in prepared.constants:
            name = names_of(trial.sample)[index]
            if name not in trial.wrt and prepared.differentiates_by(index):
                yield Clause(name, "is a constant"), trial.with_manner(wrt=trial.wrt | {name})
