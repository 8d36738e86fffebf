"""The names and limits of `check`, apart from the code that needs torch, so that the command can use them at once."""

from collections.abc import Iterable

from opmatrix.model.transforms import transform_named
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.text import comma_separated

MAX_JACOBIAN = 10_000_000
OLDEST_TORCH = (2, 5)
EXPORT = "export"
KINDS = ("parameters", "inputs", "all")
"""The words that `wrt` takes besides globs."""
_CHEAP = ("grad", "vmap", "per_sample_grad", "jvp", "hvp")
_GROUPS = {"default": (*_CHEAP, EXPORT), "all": (*_CHEAP, "jacrev", "jacfwd", "hessian", EXPORT)}


def parse_names(given: str | Iterable[str]) -> list[str]:
    words = comma_separated(map(str, [given] if isinstance(given, str) else given))
    names = [name for word in words for name in _GROUPS.get(word.lower()) or [transform_named(word).name]]
    if not names:
        raise OpmatrixError("no transform to check. Give names such as grad and vmap(grad), default or all.")
    return list(dict.fromkeys(names))
