"""What `explain` was asked about: an operator's name, an ATen kernel, or a pasted error or warning."""

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.kernels import as_kernel, operators_named_after, same_kernel
from opmatrix.analysis.releases import Release
from opmatrix.model.causes import Cause
from opmatrix.model.messages import ANY_KERNEL, classify
from opmatrix.model.names import Names, aten_base_name
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Measurement, Measurements
from opmatrix.model.transforms import TRANSFORMS
from opmatrix.system.errors import OpmatrixError, did_you_mean

_LONGEST_NAME = 200
_SHORTEST_TELLING_MESSAGE = 30
_TELLING_START = 70
_MEANINGS = {
    Cause.FALLBACK: "The kernel has no batching rule, so vmap runs it once a sample: slow, but not an error.",
    Cause.NO_BATCHING_RULE: "The kernel has no batching rule, and the per-sample fallback cannot stand in for one.",
    Cause.NO_FORWARD_AD: "The kernel has no forward-mode formula. Reverse mode (jacrev, vjp) does not need one.",
    Cause.NO_DERIVATIVE: "A derivative is missing. For a backward kernel, that is the operator's second derivative.",
    Cause.RANDOMNESS: 'vmap met a random operator. Pass it randomness="different" or randomness="same".',
    Cause.MUTATION: "An in-place operation writes to a tensor that the transform does not own. Work out of place.",
    Cause.DATA_DEPENDENT: "A shape or a branch depends on a tensor's values, which differ within a batch.",
    Cause.AUTOGRAD_FUNCTION: "A custom autograd.Function lacks setup_context, or the transform's own static method.",
}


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
    ambiguous: bool = False
    """Set for a message that several operators share, and that names none of them."""

    @property
    def subject(self) -> str | None:
        """The operator to explain."""
        return self.operators[0] if self.operators and not self.ambiguous else None

    @property
    def meaning(self) -> str:
        return _MEANINGS.get(self.obstacle, "") if self.obstacle else ""


class Reader:
    """Looks only at measurements that exist already, so that a question never starts a probe of every operator."""

    def __init__(
        self, names: Names, ranking: Ranking, at_hand: Measurements, releases: Sequence[Release], torch: str
    ) -> None:
        self._names = names
        self._ranking = ranking
        self._at_hand = at_hand
        # The release in use comes first, and then the newest.
        self._releases = sorted(releases, key=lambda release: release.version == torch)[::-1]

    def read(self, text: str) -> Question:
        text = " ".join(text.split())
        if not text:
            raise OpmatrixError("there is nothing to explain. Give an operator, an ATen kernel or an error message.")
        if " " in text or len(text) > _LONGEST_NAME:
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
        obstacle, kernel = classify(text.rpartition("Error: ")[2])
        if obstacle is Cause.OTHER and kernel is None:
            obstacle, kernel = classify(text)
        mentioned = dict.fromkeys(re.findall(ANY_KERNEL, text))
        others = tuple(each for each in mentioned if each != kernel)
        question = self._about_kernel(kernel, obstacle) if kernel else self._about_wording(text, obstacle)
        return replace(question, other_kernels=others)

    def _about_wording(self, text: str, obstacle: Cause) -> Question:
        pasted = _gist(text)
        seen_in = self._search('"failure"', lambda each: bool(each.failure and _quotes(pasted, each.failure.message)))
        if not seen_in and obstacle is Cause.OTHER:
            raise OpmatrixError(
                "this is neither one operator's name nor a message that opmatrix knows. Give one name, or paste the "
                "whole error; `opmatrix check` runs the transforms on your own code."
            )
        # A traceback shows the call, which tells apart the operators that share a message.
        calls = set(re.findall(r"(?<![\w.])[\w.]+(?=\()", text))
        called = {self._names.resolve(call) or self._names.resolve(call.rpartition(".")[2]) for call in calls}
        operators = sorted(self._ranking.most_used_first(seen_in), key=lambda row: row not in called)
        ambiguous = len(called.intersection(seen_in) or seen_in) > 1
        return Question(tuple(operators), None, obstacle, seen_in, ambiguous=ambiguous)

    def _about_kernel(self, kernel: str, obstacle: Cause | None = None) -> Question:
        seen_in = self._search(kernel, lambda each: any(same_kernel(kernel, met) for met in each.kernels))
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
            row: tuple(transform for transform, each in cells.items() if matches(each))
            for row, cells in measurements.items()
            if row in self._names.rows
        }
        return {row: _in_column_order(transforms) for row, transforms in found.items() if transforms}


def _in_column_order(transforms: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in TRANSFORMS if name in set(transforms))


def _looks_like_a_kernel(spelling: str) -> bool:
    """A bare word that is merely close to a name is a slip of the pen, and gets suggestions."""
    return bool(re.search(r"^_|^native_|_backward|_forward|[123]d$|_with_indices", spelling))


def _gist(message: str) -> str:
    """A message without the sizes that differ from call to call."""
    return re.sub(r"\d+", "", " ".join(message.split()))


def _quotes(pasted: str, message: str) -> bool:
    gist = _gist(re.sub(r"^\w+: ", "", message).removesuffix("..."))[:_TELLING_START]
    return len(gist) >= _SHORTEST_TELLING_MESSAGE and gist in pasted
