"""Errors and warnings that are meant for the user."""

from collections.abc import Collection, Iterable

INTERRUPTED = 130
"""The exit status after Ctrl-C."""
_CLOSE = 0.65


class OpmatrixError(Exception):
    """Bad usage or input. The message names the place and the remedy; the command line exits with status 2."""


class OpmatrixWarning(UserWarning):
    """Something may be wrong, but the work goes on. The command line prints it as one line."""


def warn(message: str) -> None:
    import warnings

    warnings.warn(message, OpmatrixWarning, stacklevel=3)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests close choices, with a leading space, or nothing."""
    import difflib

    # A long namespace hides a near miss in the last part: `gleu` for `nn.functional.gelu`.
    tail = word.rpartition(".")[2]
    matcher = difflib.SequenceMatcher()

    def likeness(choice: str) -> tuple[float, float]:
        ratios = []
        for one, other in ((word, choice), (tail, choice.rpartition(".")[2])):
            matcher.set_seqs(other, one)
            ratios.append(matcher.ratio() if matcher.real_quick_ratio() >= _CLOSE else 0)
        return max(ratios), ratios[0]

    scored = [(score, choice) for choice in choices if (score := likeness(choice))[0] >= _CLOSE]
    found = [choice for _, choice in sorted(scored, key=lambda pair: pair[0], reverse=True)[:3]]
    return f" Did you mean {', '.join(found)}?" if found else ""


def suggest_choices(word: str, choices: Collection[str], lead: str = "Choose from") -> str:
    """As `did_you_mean`, for choices that are few enough to list when none is close."""
    return did_you_mean(word.lower(), choices) or f" {lead} {', '.join(choices)}."
