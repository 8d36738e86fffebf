"""`opmatrix.diagnose`."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace

from opmatrix.checker.diagnose_call import (
    blocker_of,
    checked_layers,
    form_of,
    judge_call,
    layers_of,
    names_of,
    run_one_sample,
    site_of,
    with_real_outcome,
)
from opmatrix.checker.diagnose_isolation import unnoticed
from opmatrix.checker.diagnose_report import DiagnosedCall, DiagnoseReport
from opmatrix.checker.events import merged
from opmatrix.checker.findings import Blocker, TransformResult
from opmatrix.checker.places import Places, enter, is_own_file
from opmatrix.checker.preflight import require_recent_torch
from opmatrix.internals.entries import TransformCall, intercepting, is_being_recorded
from opmatrix.model.messages import brief
from opmatrix.model.transforms import composition
from opmatrix.polyfills import switch

MAX_FORMS = 32
"""For one line. A loop that passes a new label each time would otherwise pay each time."""
_COMPILED = "Calls inside torch.compile or torch.export were not judged. Set TORCHDYNAMO_DISABLE=1 to see them."


@contextlib.contextmanager
def diagnose(*, fixes: bool = True, polyfill: bool = False) -> Iterator[DiagnoseReport]:
    """Report on each distinct `torch.func` call in the block: its outcome, blockers, advice and fixes.

    The block's output, results and random numbers are unchanged. An error leaves the block as usual, and the report
    then holds every blocker behind it.

    Args:
        fixes: Whether to search for fixes.
        polyfill: Whether to run the block under `opmatrix.polyfill()`.
    """
    require_recent_torch("diagnose")
    observer = _Observer(fixes, polyfill)
    rules = switch.polyfill() if polyfill else contextlib.nullcontext()
    with rules, intercepting(observer.on_call, lambda: observer.note(_COMPILED)):
        yield observer.report


class _Judged(NamedTuple):
    names: list[str]
    result: TransformResult


@dataclass
class _Listed:
    """A call that has its place in the report."""

    index: int
    result: TransformResult
    raised: bool = False


class _Judging(threading.local):
    """Shared by all blocks, so that one inside another does not report the other's runs."""

    active = False
    collecting: "tuple[_Observer, dict[Hashable, _Judged]] | None" = None
    """Set while a function runs without its transforms, for the calls that it makes."""


_judging = _Judging()
_one_at_a_time = threading.Lock()


class _Observer:
    def __init__(self, fixes: bool, polyfill: bool) -> None:
        self.report = DiagnoseReport(torch=str(torch.__version__))
        self._fixes, self._polyfill = fixes, polyfill
        self._process = os.getpid()
        self._listed: dict[Hashable, _Listed] = {}
        self._forms: Counter[Hashable] = Counter()

    def note(self, text: str) -> None:
        if text not in self.report.notes and not _judging.active:
            self.report.notes.append(text)

    def on_call(self, call: TransformCall) -> Callable[[Exception], None] | None:
        if os.getpid() != self._process:
            return None
        line = (call.caller.f_code, call.caller.f_lineno)
        if _judging.active:
            observer, nested = _judging.collecting or (None, {})
            if observer is self and not is_being_recorded() and (key := (line, form_of(call))) not in nested:
                nested[key] = self._judge(call, nested=True)
            return None
        key = (line, form_of(call))
        if key not in self._listed and self._forms[line] < MAX_FORMS:
            self._add(key, call, self._judge_unnoticed(call))
        elif key not in self._listed:
            self.note(f"Only the first {MAX_FORMS} forms of the call at {site_of(call, Places()).where} were judged.")
        return lambda error: self._on_error(key, call, error)

    def _add(self, key: tuple[Hashable, Hashable], call: TransformCall, judged: _Judged) -> None:
        places = Places()
        where = site_of(call, places).where
        self._forms[key[0]] += 1
        self._listed[key] = _Listed(len(self.report.calls), judged.result)
        self.report.calls.append(
            DiagnosedCall(composition(judged.names), where or "", "works", source=places.source(where))
        )
        self._show(self._listed[key], call, None)

    def _on_error(self, key: tuple[Hashable, Hashable], call: TransformCall, error: Exception) -> None:
        if key not in self._listed:
            self._add(key, call, _Judged(names_of(layers_of(call)), TransformResult("works")))
        listed = self._listed[key]
        if not listed.raised:
            listed.raised = True
            self._show(listed, call, blocker_of(error, call))

    def _show(self, listed: _Listed, call: TransformCall, error: Blocker | None) -> None:
        result = with_real_outcome(listed.result, error, call.transform.name)
        fields = {name: getattr(result, name) for name in result.__struct_fields__}
        self.report.calls[listed.index] = replace(self.report.calls[listed.index], **fields)

    def _judge_unnoticed(self, call: TransformCall) -> _Judged:
        if is_being_recorded():
            why = "a tracer or a dispatch mode would have recorded the extra runs"
        elif not _one_at_a_time.acquire(blocking=False):
            why = "another thread's call was being judged"
        else:
            try:
                _judging.active = True
                with unnoticed(layers_of(call)[-1].function, call.args, call.kwargs):
                    return self._judge(call, nested=False)
            except Exception as error:  # whatever it is, the program must go on
                why = brief(error).rstrip(".")
            finally:
                _judging.active = False
                _one_at_a_time.release()
        return _Judged(names_of(layers_of(call)), TransformResult("works", notes=(f"It was not judged: {why}.",)))

    def _judge(self, call: TransformCall, nested: bool) -> _Judged:
        """A wrong inner call spoils the outer one's reference too, so each is judged by itself."""
        before = _judging.collecting
        inner: dict[Hashable, _Judged] = {}
        try:
            _judging.collecting = (self, inner)
            run_one_sample(call)
            _judging.collecting = None
            result = judge_call(call, fixes=self._fixes and not nested, polyfill=self._polyfill)
            if nested and self._fixes and result.outcome == "wrong":
                result = judge_call(call, fixes=True, polyfill=self._polyfill)
        finally:
            _judging.collecting = before
        wrong = [judged.result for judged in inner.values() if judged.result.outcome == "wrong"]
        if wrong and result.outcome != "wrong":
            blockers = [blocker for found in wrong for blocker in found.blockers if blocker.outcome == "wrong"]
            if result.outcome == "raises":
                result = replace(result, blockers=merged([*result.blockers, *blockers]))
            else:
                result = TransformResult(
                    "wrong", merged([*blockers, *result.blockers]), wrong[0].fixes, (), wrong[0].notes
                )
        names = names_of(layers_of(call))
        caller = call.caller.f_code
        if nested and caller is not enter.__code__ and not is_own_file(caller.co_filename):
            return _Judged([], result)  # how a library does its work is no part of the composition
        if len(checked_layers(call)) == len(layers_of(call)):
            inner_names = [judged.names for judged in inner.values()]
            longest: list[str] = max(inner_names, key=len, default=[])
            names += longest
        return _Judged(names, result)
