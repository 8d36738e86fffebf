"""What `explain` was asked about: an operator's name, an ATen kernel, or a pasted error or warning."""

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from opmatrix.analysis.history import Release
from opmatrix.analysis.kernels import as_kernel, operators_named_after, same_kernel
from opmatrix.analysis.tracebacks import LONGEST_MESSAGE, FailingCode, failing_code
from opmatrix.model.advice import GENERAL, Advice, advise, polyfill_advice
from opmatrix.model.causes import Cause
from opmatrix.model.checks import OLDEST_TORCH_WITH_POLYFILL
from opmatrix.model.messages import ANY_KERNEL, classify
from opmatrix.model.names import Names, aten_base_name
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Measurement, Measurements, minor_version
from opmatrix.model.transforms import TRANSFORMS
from opmatrix.system.errors import OpmatrixError, did_you_mean

_LONGEST_NAME = 200
_SHORTEST_TELLING_MESSAGE = 30
_TELLING_START = 70
# Here the kernel is at fault, whoever called it. Other errors are about the caller's code.
_KERNEL_CAUSES = (
    Cause.FALLBACK,
    Cause.NO_BATCHING_RULE,
    Cause.NO_FORWARD_AD,
    Cause.NO_DERIVATIVE,
    Cause.MISSING_KERNEL,
)
_TRANSFORM_AT_WORK = r"_functorch|torch[/\\.](?:func|export)\b|\b(?:vmap|jvp|vjp|jacrev|jacfwd|hessian)\("


class Question(Struct, frozen=True):
    operators: tuple[str, ...]
    """Those that it may be about, the likeliest first."""
    kernel: str | None = None
    obstacle: Cause | None = None
    """Set for a pasted message."""
    seen_in: dict[str, tuple[str, ...]] = {}
    """The operators whose runs met this kernel or message, with the transforms under which they did."""
    other_kernels: tuple[str, ...] = ()
    """Those that a pasted log names besides."""
    advice: Advice | None = None
    """Set for a pasted message."""
    where: str | None = None
    source: str = ""

    @property
    def subject(self) -> str | None:
        """The operator to explain."""
        return self.operators[0] if self.operators else None


class Reader:
    """Looks only at measurements that exist already, so that a question never starts a probe of every operator."""

    def __init__(
        self, names: Names, ranking: Ranking, at_hand: Measurements, releases: Sequence[Release], torch: str
    ) -> None:
        self._names = names
        self._ranking = ranking
        self._has_polyfill = minor_version(torch) >= OLDEST_TORCH_WITH_POLYFILL
        self._at_hand = at_hand
        # The release in use comes first, and then the newest.
        self._releases = sorted(releases, key=lambda release: release.version == torch)[::-1]

    def read(self, text: str) -> Question:
        text = text.strip()
        if not text:
            raise OpmatrixError("there is nothing to explain. Give an operator, an ATen kernel or an error message.")
        if len(text) > _LONGEST_NAME or len(text.split()) > 1:
            return self._read_message(text)
        return self._read_name(text.strip("`'\",:;."))

    def _read_name(self, spelling: str) -> Question:
        kernel = as_kernel(spelling)
        row = self._names.resolve(spelling)
        if row and (kernel is None or row == spelling):
            return Question((row,))
        question = self._about_kernel(kernel or f"aten::{spelling}")
        if question.operators and (kernel or question.seen_in or _looks_like_a_kernel(spelling)):
            return question
        if kernel is None:
            self._names.require(spelling)
        hint = did_you_mean(aten_base_name(spelling) or spelling, sorted(self._names.rows))
        raise OpmatrixError(
            f"no operator is named after {question.kernel}, and no measurement mentions it."
            + (hint or " `opmatrix check` finds the line of your code that calls it.")
        )

    def _read_message(self, text: str) -> Question:
        # In a log, the error that ended the program matters more than the warnings before it.
        code = failing_code(text)
        obstacle, kernel = classify(code.message)
        advice = advise(code.message, source=code.source, in_library=code.in_library)
        called = self._called(code.calls)
        quoting = {} if kernel else self._quoting(code.message)
        if advice.topic == GENERAL and not (kernel or quoting or (code.calls and re.search(_TRANSFORM_AT_WORK, text))):
            # It may be an error that wraps torch's, or one that has nothing to do with the warnings before it.
            obstacle, kernel = classify(text)
            code, called = FailingCode(text[-LONGEST_MESSAGE:]), set()
            advice = advise(code.message, cause=obstacle, kernel=kernel)
            if advice.topic == GENERAL and not kernel:
                raise OpmatrixError(
                    "this is neither one operator's name nor a message that opmatrix knows. Give one name, or paste "
                    "the whole error; `opmatrix diagnose SCRIPT` finds what fails in your own program."
                )
        if kernel and (obstacle in _KERNEL_CAUSES or advice.topic == GENERAL):
            question = self._about_kernel(kernel, obstacle)
            operators = tuple(row for row in question.operators if row in called) or question.operators
            seen_in = question.seen_in
        elif kernel and obstacle is Cause.DATA_DEPENDENT:
            operators, seen_in = tuple(operators_named_after(kernel, self._names)[:1]), {}
        else:
            # Operators that share an error's text have nothing else in common, so the code or the text must name one.
            named = {row for row in quoting if re.search(rf"\.{re.escape(row.rpartition('.')[2])}\b", code.message)}
            alone = quoting if len(quoting) == 1 and not code.calls else ()
            rows = called.intersection(quoting) or (alone or named if not code.calls else ())
            operators, seen_in = tuple(self._ranking.most_used_first(rows)), quoting
        if operators and not kernel:
            advice = advise(code.message, operator=operators[0], source=code.source, in_library=code.in_library)
        # Where an operator's runs met the message, its measurements say whether the polyfill helps.
        if self._has_polyfill and not (operators and operators[0] in seen_in):
            advice = advice._replace(sentences=(*polyfill_advice(advice.topic), *advice.sentences))
        others = tuple(name for name in dict.fromkeys(re.findall(ANY_KERNEL, text)) if name != kernel)
        return Question(operators, kernel, obstacle, seen_in, others, advice, code.where, code.line)

    def _called(self, code: str) -> set[str]:
        calls = set(re.findall(r"(?<!\w)\w[\w.]{0,200}(?=\()", code))
        return {row for call in calls if (row := self._names.resolve(call) or self._names.resolve(call.split(".")[-1]))}

    def _quoting(self, message: str) -> dict[str, tuple[str, ...]]:
        """The operators whose runs failed with these words."""
        pasted = _gist(message)
        return self._search('"failure"', lambda run: bool(run.failure and _quotes(pasted, run.failure.message)))

    def _about_kernel(self, kernel: str, obstacle: Cause | None = None) -> Question:
        seen_in = self._search(kernel, lambda run: any(same_kernel(kernel, met) for met in run.kernels))
        named = operators_named_after(kernel, self._names)
        seen = self._ranking.most_used_first(seen_in)
        # A message says that something failed, so for one the runs that failed likewise count before a name.
        likeliest = [row for row in named if row in seen_in] + (seen if obstacle else [])
        operators = tuple(dict.fromkeys([*likeliest, *filter(self._names.opinfos, named), *seen, *named]))
        return Question(operators, kernel, obstacle, {row: seen_in[row] for row in seen})

    def _search(self, needle: str, matches: Callable[[Measurement], bool]) -> dict[str, tuple[str, ...]]:
        """The message may come from another torch, so the shipped releases answer where this one cannot."""
        found = self._matching(self._at_hand, matches)
        for release in self._releases:
            found = found or self._matching(release.mentioning(needle), matches)
        return found

    def _matching(
        self, measurements: Measurements, matches: Callable[[Measurement], bool]
    ) -> dict[str, tuple[str, ...]]:
        found = {
            row: tuple(transform for transform, run in cells.items() if matches(run))
            for row, cells in measurements.items()
            if row in self._names.rows
        }
        return {row: _in_column_order(transforms) for row, transforms in found.items() if transforms}


def _in_column_order(transforms: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in TRANSFORMS if name in set(transforms))


def _looks_like_a_kernel(spelling: str) -> bool:
    """A bare word that is merely close to a name is a typo, and gets suggestions."""
    return bool(re.search(r"^_|^native_|_backward|_forward|[123]d$|_with_indices", spelling))


def _gist(message: str) -> str:
    """A message without the sizes that differ from call to call."""
    return re.sub(r"\d+", "", " ".join(message.split()))


def _quotes(pasted: str, message: str) -> bool:
    gist = _gist(re.sub(r"^(?:with [^:]*, )?\w+: ", "", message).removesuffix("..."))[:_TELLING_START]
    return len(gist) >= _SHORTEST_TELLING_MESSAGE and gist in pasted
