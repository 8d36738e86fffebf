"""What there is to probe for a row: its OpInfos, its module in both modes, models' calls, and variations of those."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch

from opmatrix.catalog.describe import describe_decorators
from opmatrix.catalog.own_samples import FLOATING_DTYPES, Make, model_calls, opinfo_for
from opmatrix.catalog.sources import (
    functions_by_row,
    importing_lines,
    inplace_functions,
    live_opinfos,
    naming_users_line,
)
from opmatrix.engine.call import attempt
from opmatrix.engine.naming import dtype_name, torch_attribute
from opmatrix.engine.scripts import CONSTRUCTOR
from opmatrix.internals import opinfos
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.model.declared import DTYPES_BY_PREFERENCE
from opmatrix.model.forms import is_form
from opmatrix.model.records import KNOWN_DEVICES, OP_DB, OWN_SAMPLES, ProbeSettings, device_type
from opmatrix.probe.calls import ModuleCall, SampleCall
from opmatrix.probe.edges import is_well_formed, loses_outputs
from opmatrix.probe.forms import form_subject, model_subject
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.protocol import WorkerDied
from opmatrix.probe.sample_run import SampleRun
from opmatrix.probe.samples import Draw, ProbeSubject, Sample, novel, paired_with_itself, with_call

_SAMPLES_OF_AN_OPINFO = 12
_SAMPLES_OF_A_MODULE = 5
_FORMS = 3
_USUAL_FORMS = 6
_HUGE = 1e6
_COMMON_CALLS = "common calls"
_MOST_FLIPS_TRIED = 40
_WITH_TENSORS = 4
_NEVER_FLIPPED = re.compile(
    r"hermitian|unitriangular|assume_unique|is_coalesced|unsafe|(\w+_)?is_causal"
    r"|requires_grad|pin_memory|non_blocking|_\w+"
)
"""Options that promise something about the input, which a flip makes untrue. Then those that compute nothing."""
_FACTORY_OF_A_TENSOR = re.compile(r"new_\w+|\w+_like")


class Subjects:
    def __init__(self, settings: ProbeSettings) -> None:
        self._settings = settings
        self.device = settings.device
        self._device_type = device_type(settings.device)
        # PyTorch's tests keep some OpInfos to its own devices. Another backend gets all that the CPU gets.
        self._tested_as = self._device_type if self._device_type in KNOWN_DEVICES else "cpu"
        self._opinfos: dict[str, list[tuple[str, Any]]] = {}
        for origin, opinfo in live_opinfos(settings.imports, settings.opinfos):
            for row in functions_by_row(opinfo):
                self._opinfos.setdefault(row, []).append((origin, opinfo))
        self._modules = {info.name: info for info in opinfos.module_db()}
        opinfos.without_reseeding()
        torch.nn.Module.__new__ = staticmethod(_remember_constructor)  # type: ignore[method-assign,assignment]

    def of(self, row: str) -> Iterator[ProbeSubject]:
        if is_form(row):
            if subject := form_subject(row, self.device):
                tested = next(self._of_opinfos(subject.row), None)
                yield replace(subject, in_domain=tested.in_domain if tested else None)
            return
        subjects = [*self._of_opinfos(row), *self._of_module(row)]
        if subjects and torch_attribute(self._settings.dtype) in FLOATING_DTYPES:
            subjects += [replace(one, has_usual_options=True) for one in self._of_model_calls(row, subjects[0])]
        yield from subjects
        if subjects and (traced := model_subject(row, subjects[0].dtype, self.device)):
            yield _only_novel(traced, subjects, traced.limit if self._settings.thorough else _FORMS)

    def of_models(self, row: str) -> Iterator[ProbeSubject]:
        """The calls that the shipped models make, whether or not other samples are like them."""
        first = next(self._of_opinfos(row), None)
        if first and (traced := model_subject(row, first.dtype, self.device)):
            draw = traced.draw
            yield replace(
                traced,
                draw=lambda requires_grad: filter(_is_ordinary, draw(requires_grad)),
                limit=_USUAL_FORMS,
                in_domain=first.in_domain,
            )

    def variants(self, row: str) -> list[tuple[str, Any, torch.dtype]]:
        """The row's OpInfos that run on the device, each with its origin and the dtype to run it at."""
        runnable = [
            (origin, opinfo, dtype)
            for origin, opinfo in self._opinfos.get(row, ())
            if (dtype := self._dtype(opinfo.supported_dtypes(self._device_type)))
            and not any(decorator.keeps_off(self._tested_as) for decorator in describe_decorators(opinfo))
        ]
        # Use another dtype only if no variant has the one that was asked for.
        as_asked = [variant for variant in runnable if dtype_name(variant[2]) == self._settings.dtype]
        return as_asked or runnable

    def _of_opinfos(self, row: str) -> Iterator[ProbeSubject]:
        for origin, opinfo, dtype in self.variants(row):
            draw = partial(self._draw_opinfo, row, origin, opinfo, dtype)
            yield ProbeSubject(row, opinfo.variant_test_name, dtype, draw, _SAMPLES_OF_AN_OPINFO, _in_domain(opinfo))

    def _of_module(self, row: str) -> Iterator[ProbeSubject]:
        if (info := self._modules.get(row)) and (dtype := self._dtype(info.dtypes)):
            for mode in ("train", "eval"):
                yield ProbeSubject(
                    row, mode, dtype, partial(self._draw_module, info, mode, dtype), _SAMPLES_OF_A_MODULE
                )

    def _of_model_calls(self, row: str, first: ProbeSubject) -> Iterator[ProbeSubject]:
        dtype = first.dtype
        if calls := model_calls.FUNCTIONS.get(row):
            opinfo = opinfo_for(row, torch_attribute(row), calls)
            draw = partial(self._draw_opinfo, row, OWN_SAMPLES, opinfo, dtype)
            yield ProbeSubject(row, _COMMON_CALLS, dtype, draw, _SAMPLES_OF_AN_OPINFO, first.in_domain)
        if row in model_calls.MODULES:
            yield ProbeSubject(
                row, _COMMON_CALLS, dtype, partial(self._draw_model_calls, row, dtype), _SAMPLES_OF_A_MODULE
            )

    def _dtype(self, supported: Iterable[torch.dtype]) -> torch.dtype | None:
        by_name = {dtype_name(dtype): dtype for dtype in supported}
        return next((by_name[name] for name in (self._settings.dtype, *DTYPES_BY_PREFERENCE) if name in by_name), None)

    def _draw_opinfo(
        self, row: str, origin: str, opinfo: Any, dtype: torch.dtype, requires_grad: bool
    ) -> Iterator[Draw]:
        # `sample_inputs` reseeds, so both draws would be equal. Older releases lack its `set_seed=False`.
        generator = (self._settings.thorough and opinfo.reference_inputs_func) or opinfo.sample_inputs_func
        function = functions_by_row(opinfo)[row]
        in_place = row in inplace_functions(opinfo)
        api, setup = _name_in_scripts(row, origin, function)
        title = api if api and not setup else row
        imports = tuple(f"import {module}" for module in self._settings.imports)
        with contextlib.nullcontext() if origin in (OP_DB, OWN_SAMPLES) else naming_users_line():
            samples = list(generator(opinfo, self.device, dtype, requires_grad))
        calls = [
            SampleCall(
                function,
                (sample.input, *sample.args),
                dict(sample.kwargs),
                title=title,
                api=api,
                setup=imports + setup,
            )
            for sample in samples
            if not (in_place and (sample.broadcasts_input or not isinstance(sample.input, torch.Tensor)))
        ]
        yield from map(Draw.of, (*calls, *_with_plain_ints(calls)))

    def _draw_module(self, info: Any, mode: str, dtype: torch.dtype, requires_grad: bool) -> Iterator[Draw]:
        device = self.device
        for sample in info.module_inputs_func(
            info, device=device, dtype=dtype, requires_grad=requires_grad, training=mode == "train"
        ):
            if sample.forward_input is not None:
                yield self._module_draw(info.module_cls, sample.constructor_input, sample.forward_input, mode, dtype)

    def _draw_model_calls(self, row: str, dtype: torch.dtype, requires_grad: bool) -> Iterator[Draw]:
        for made, called in model_calls.MODULES[row](Make(self.device, dtype, requires_grad)):
            yield self._module_draw(torch_attribute(row), made, called, "train", dtype)

    def _module_draw(self, kind: type[torch.nn.Module], made: Any, called: Any, mode: str, dtype: torch.dtype) -> Draw:
        """`made` holds the `args` and `kwargs` of the constructor, and `called` those of `forward`."""
        inputs = (tuple(called.args), dict(called.kwargs))
        build = partial(ModuleCall.of, kind, made, called, mode, self.device, dtype)
        return Draw((*inputs, tuple(made.args), dict(made.kwargs)), tensors_in(inputs), build)


def _name_in_scripts(row: str, origin: str, function: Any) -> tuple[str | None, tuple[str, ...]]:
    """How a script names the function, and the lines that it needs first."""
    for path in (row.removeprefix("torch."), f"Tensor.{row}"):
        if torch_attribute(path) is function:
            return f"torch.{path}", ()
    return (None, ()) if origin in (OP_DB, OWN_SAMPLES) else ("op", importing_lines(origin, function))


def _only_novel(traced: ProbeSubject, others: Sequence[ProbeSubject], limit: int) -> ProbeSubject:
    """The subject `traced`, cut down to the few forms that the row's other samples do not cover."""

    def ordinary(requires_grad: bool) -> list[Draw]:
        return list(filter(_is_ordinary, traced.draw(requires_grad)))

    @cache
    def chosen() -> list[int]:
        with torch.random.fork_rng(devices=[]):  # the samples' values must not depend on whether this ran
            known = [(draw.arguments, draw.tensors) for subject in others for draw in subject.draw(False)]
            return novel([(draw.arguments, draw.tensors) for draw in ordinary(False)], known, limit)

    def draw(requires_grad: bool) -> Iterator[Draw]:
        draws = ordinary(requires_grad) if chosen() else []
        return (draws[index] for index in chosen())

    return replace(traced, draw=draw, in_domain=others[0].in_domain)


def _is_ordinary(draw: Draw) -> bool:
    """Whether a traced call suits the probe. A 0-d integer is a size, and a huge number defeats finite differences."""
    floating = list(filter(is_inexact, draw.tensors))
    numbers = [arg for arg in draw.arguments[0] if isinstance(arg, float)]
    numbers += [tensor.detach().cpu().abs().max().item() for tensor in floating if tensor.numel()]
    has_size = any(not tensor.dim() and not is_inexact(tensor) for tensor in draw.tensors)
    return bool(floating) and not has_size and all(abs(number) < _HUGE for number in numbers)


def _with_plain_ints(calls: Sequence[SampleCall]) -> Iterator[SampleCall]:
    """If every sample passes a list of ints, one more call that passes a plain int, which picks another overload."""

    def lists(call: SampleCall) -> set[int]:
        sequences = {place: arg for place, arg in enumerate(call.args) if isinstance(arg, list | tuple) and arg}
        return {place for place, arg in sequences.items() if all(type(item) is int for item in arg)}

    if calls and (places := set.intersection(*map(lists, calls))):
        args = tuple(arg[0] if place in places else arg for place, arg in enumerate(calls[0].args))
        call = replace(calls[0], args=args)
        with contextlib.suppress(Exception):  # most operators have no such overload
            call([tensor.detach().clone() for tensor in call.tensors])
            yield call


def variations(runs: Sequence[SampleRun]) -> list[SampleRun]:
    """Further runs for a row, for arguments that its samples never vary."""
    valid = [run for run in runs if isinstance(run.prepared, PreparedSample)]
    with_tensors = (_variation(run, "tensors for numbers", _with_tensors_for_numbers) for run in valid)
    return [*_flips(valid), *islice(filter(None, with_tensors), _WITH_TENSORS)]


def _variation(run: SampleRun, name: str, change: Callable[[SampleRun], Sample | None]) -> SampleRun | None:
    """The run with a changed sample, or None if that is no valid call."""
    try:
        run.begin(name)
        sample = attempt(change, run)
    except WorkerDied:
        return None
    if sample is None:
        return None
    other = replace(run, sample=replace(sample, is_variation=True), place=f"{run.place}, {name}", deep=False)
    before, after = run.prepared, other.prepared
    if isinstance(before, PreparedSample) and isinstance(after, PreparedSample):
        return None if loses_outputs(before.problem, after.problem) else other
    return None


def _flips(runs: Sequence[SampleRun]) -> Iterator[SampleRun]:
    """Samples with a Boolean option flipped, for each option that has the same value in all samples.

    The first valid flip is kept, and then any that reaches a new kernel. That may depend on the other arguments, as a
    fused kernel needs no dropout.
    """
    usable = [run for run in runs if all(tensor.numel() for tensor in run.sample.first)]
    options = [
        (run, name, argument.value)
        for run in sorted(usable, key=lambda run: not run.deep)
        for name, argument in run.sample.call.arguments.items()
        if isinstance(argument.value, bool) and not _NEVER_FLIPPED.fullmatch(name)
    ]
    values = {(name, value) for _, name, value in options}
    options = [(run, name, value) for run, name, value in options if (name, not value) not in values]
    kernels = {kernel for run in usable for kernel in _kernel_names(run)} if options else set()
    for run, name, value in options[:_MOST_FLIPS_TRIED]:
        if flipped := _variation(run, f"{name} flipped", partial(_with_option, name, not value)):
            new_kernels = _kernel_names(flipped) - kernels
            if new_kernels or (name, not value) not in values:
                values.add((name, not value))
                kernels |= new_kernels
                yield flipped


def _with_option(name: str, value: bool, run: SampleRun) -> Sample | None:
    """The sample with that option, if its shapes still fit. A kernel may not check them, and read past a tensor."""
    sample = with_call(run.sample, run.sample.call.with_arguments({name: value}))
    return sample if is_well_formed(run.sample, sample) else None


def _kernel_names(run: SampleRun) -> frozenset[str]:
    try:
        return frozenset(call.name for call in run.kernels("kernels of an option") if not call.is_bookkeeping)
    except WorkerDied:
        return frozenset()


def _with_tensors_for_numbers(run: SampleRun) -> Sample | None:
    """A factory's sample with 0-d tensors for the floats that it fills in, as in `full(size, x)` or `tensor([x, y])`.

    PyTorch has such samples for some factories only, and without them the others would pass for having nothing to
    transform.
    """
    call, dtype, device = run.sample.call, run.subject.dtype, run.settings.device

    def tensors_for(value: Any) -> Any:
        if isinstance(value, list):
            return [tensors_for(item) for item in value]
        return torch.tensor(value, dtype=dtype, device=device) if type(value) is float else value

    if isinstance(call, ModuleCall) or (call.tensors and not _FACTORY_OF_A_TENSOR.fullmatch(run.subject.row)):
        return None
    changed = replace(call, args=tuple(map(tensors_for, call.args)))
    return paired_with_itself(changed) if len(changed.tensors) > len(call.tensors) else None


def _remember_constructor(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces `Module.__new__`. Some samples pass modules as arguments, and a script has to build those too."""
    module: object = object.__new__(kind)
    vars(module)[CONSTRUCTOR] = (args, kwargs)
    return module


def _in_domain(opinfo: Any) -> Callable[[SampleCall], SampleCall] | None:
    """A function that puts a call behind the OpInfo's `gradcheck_wrapper`. None if it has only the default."""
    wrapper = opinfo.gradcheck_wrapper
    if wrapper is type(opinfo).gradcheck_wrapper:
        return None

    def wrap(call: SampleCall) -> SampleCall:
        return replace(call, function=partial(wrapper, call.function), api=None)

    return wrap
