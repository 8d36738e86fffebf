"""Errors and warnings that are meant for the user."""

from collections.abc import Iterable


class OpmatrixError(Exception):
    """Bad usage or input. The message names the place and the remedy; the command line exits with status 2."""


class OpmatrixWarning(UserWarning):
    """Something is doubtful, and the work goes on. The command line prints it as one line."""


def warn(message: str) -> None:
    import warnings

    warnings.warn(message, OpmatrixWarning, stacklevel=3)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests close choices, with a leading space, or nothing."""
    import difflib

    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=3, cutoff=0.65)
    # A long namespace hides a near miss in the last part: `gleu` for `nn.functional.gelu`.
    tails = {choice.rpartition(".")[2]: choice for choice in choices if "." in choice}
    close_tails = [tails[tail] for tail in difflib.get_close_matches(word.rpartition(".")[2], tails, n=3, cutoff=0.7)]
    found = list(dict.fromkeys(close + close_tails))[:5]
    return f" Did you mean {', '.join(found)}?" if found else ""
