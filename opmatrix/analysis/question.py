"""What `explain` was asked about: an operator, kernel or code pattern, perhaps under a transform, or a pasted error.

The web page's search takes the same questions. It gets the public tables here, so their patterns must be valid in
JavaScript too, and templates/page/question.js follows `split_question`.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.history import Release
from opmatrix.analysis.kernels import as_kernel, operators_named_after, same_kernel
from opmatrix.analysis.tracebacks import LONGEST_MESSAGE, FailingCode, failing_code
from opmatrix.model.advice import GENERAL, Advice, advise, polyfill_advice
from opmatrix.model.causes import Cause
from opmatrix.model.checks import OLDEST_TORCH_WITH_POLYFILL
from opmatrix.model.messages import ANY_KERNEL, classify
from opmatrix.model.names import Names, aten_base_name
from opmatrix.model.patterns import find_pattern
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Measurement, Measurements, minor_version
from opmatrix.model.transforms import NAMES, TRANSFORMS, composition, transform_named
from opmatrix.system.errors import OpmatrixError, did_you_mean

PHRASES = {
    r"(?i)per[- ]sample[- ]grad(?:ient)?s?": "per_sample_grad",
    r"(?i)hessian[- ]vector products?": "hvp",
    r"(?i)forward[- ](?:mode|ad)\b(?: ad\b)?": "jvp",
    r"(?i)reverse[- ]mode(?: ad\b)?": "grad",
    rf"\b(?:torch\.func|functorch|func|torch)\.(?=(?:{'|'.join(NAMES)})\b)": "",
    r"\blambda\b[\w\s,*]*:": "",
    r"[?.]$": "",
}
"""What to put in place of the other ways to name a transform, and of what says nothing."""
FILLERS = frozenset(
    {"can", "i", "use", "does", "do", "is", "work", "works", "with", "under", "in", "of", "on", "the", "a", "an"}
    | {"and", "or", "for", "through", "over"}
)
"""The words around the subject in "Can I use nn.LSTM with vmap?"."""
_LONGEST_NAME = 200
SHORTEST_QUOTE = 20
TELLING_START = 60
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
    transforms: tuple[str, ...] = ()
    """Those that it names, as `jvp(sdpa)` does."""

    @property
    def subject(self) -> str | None:
        """The operator or the code pattern to explain."""
        return self.operators[0] if self.operators else None


def split_question(text: str) -> tuple[list[str], str]:
    """The transforms that a question names, and its subject.

    >>> split_question("torch.func.vmap(grad(F.cross_entropy), in_dims=(0, None))(x, y)")
    (['vmap(grad)'], 'F.cross_entropy')
    >>> split_question("Does layer norm work with forward mode?")
    (['jvp'], 'layer norm')
    """
    for phrase, name in PHRASES.items():
        text = re.sub(phrase, name, text)
    compositions: list[list[str]] = []
    words: list[str] = []
    # What each open bracket holds: a transform's function, the subject's own arguments, or options that say nothing.
    brackets: list[str] = []
    previous = ""
    for token in re.findall(r"[(),]|[^\s(),]+", text):
        inside = brackets[-1] if brackets else "function"
        if token == "(":
            if inside == "function":
                inside = "function" if previous in NAMES else "options" if previous == ")" else "arguments"
            brackets.append(inside)
        elif token == ")":
            del brackets[-1:]
        elif inside == "function" and token == ",":
            brackets[-1:] = ["options"] if brackets else []
        elif inside == "function" and token.lower() in NAMES:
            if not (compositions and previous in ("(", "of", "over")):
                compositions.append([])
            compositions[-1].append(token.lower())
        if inside == "arguments" or (inside == "function" and token not in "()," and token.lower() not in NAMES):
            words.append(token)
        previous = token.lower()
    telling = [index for index, word in enumerate(words) if word.lower() not in FILLERS]
    return list(map(composition, compositions)), " ".join(words[telling[0] : telling[-1] + 1] if telling else ())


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
        if len(text) > _LONGEST_NAME:
            return self._read_message(text)
        # A name may hold a transform's, as `Tensor.grad` and "Function without vmap" do.
        is_a_name = self._names.resolve(text) or find_pattern(text)
        transforms, subject = ([], text) if is_a_name else split_question(text)
        if transforms and not subject:
            raise OpmatrixError(
                f"{transforms[0]} is a transform. Name an operator too, as in 'jvp(gelu)', "
                f"or see them all with `opmatrix summary --transforms '{transforms[0]}'`."
            )
        question = self._look_up(subject)
        name = _without_arguments(subject)
        if question is None and transforms and len(name.split()) == 1:
            # Beside a transform, one word of a name is enough, as in `attention jvp`.
            rows = [row for row in self._names.rows if name.lower() in re.split(r"[._]", row.lower())]
            question = Question(tuple(self._ranking.most_used_first(rows))) if rows else self._read_name(name)
        if question:
            return replace(question, transforms=_with_fast_columns(transforms))
        return self._read_message(text) if len(text.split()) > 1 else self._read_name(_without_arguments(text) or text)

    def _look_up(self, subject: str) -> Question | None:
        """The code pattern or the operator that these words name, as `if x > 0:` and `layer norm` do."""
        name = _without_arguments(subject).replace(" ", "_")
        statement = re.match(r"(?:if|while|assert)\b", subject)
        is_operator = bool(self._names.resolve(subject.replace(" ", "")))
        if pattern := find_pattern(statement[0] if statement else subject, is_operator):
            return Question((pattern.name,))
        method = re.sub(r"^(?:[a-z]|self)\.", "Tensor.", name)  # as in `x.view(-1)`
        return self._read_name(method) if self._names.resolve(method) else None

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
        pasted = gist(message)
        return self._search('"failure"', lambda run: bool(run.failure and _quotes(pasted, gist(run.failure.message))))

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


def _without_arguments(subject: str) -> str:
    return re.sub(r"\s*\(.*\)", "", subject).strip("`'\",:;. ")


def _with_fast_columns(transforms: Iterable[str]) -> tuple[str, ...]:
    """Whoever asks about `vmap` should also learn that it is slow, which only `fast_vmap` says."""
    names = []
    for name in transforms:
        fast = f"fast_{transform_named(name).column}"
        names += [name, fast] if fast in TRANSFORMS else [name]
    return tuple(names)


def _in_column_order(transforms: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in TRANSFORMS if name in set(transforms))


def _looks_like_a_kernel(spelling: str) -> bool:
    """A bare word that is merely close to a name is a typo, and gets suggestions."""
    return bool(re.search(r"^_|^native_|_backward|_forward|[123]d$|_with_indices", spelling))


def gist(message: str) -> str:
    """A message without its type, and without the sizes and line breaks that differ from call to call."""
    return re.sub(r"[\d\s]+", "", re.sub(r"^(?:with [^:]*, )?[A-Z]\w*: ", "", message).removesuffix("..."))


def _quotes(pasted: str, message: str) -> bool:
    """Whether the pasted text holds the start of a message, or is a part of it. Both are gists."""
    start = message[:TELLING_START]
    return any(len(part) >= SHORTEST_QUOTE and part in whole for part, whole in ((start, pasted), (pasted, message)))
