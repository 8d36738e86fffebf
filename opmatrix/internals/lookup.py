"""Finding torch's private names, which any release may move or drop, and patching an attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from opmatrix.system.errors import OpmatrixError


def find(dotted: str) -> Any:
    """The object at a dotted path, importing modules on the way, or None where this torch lacks it."""
    first, *rest = dotted.split(".")
    found = import_module(first)
    for depth, part in enumerate(rest, 1):
        if hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join([first, *rest[:depth]])
        try:
            found = import_module(module)
        except ModuleNotFoundError as error:
            if error.name and not module.startswith(error.name):
                raise  # the module is there, and something that it needs is not
            return None
    return found


def require(dotted: str, feature: str) -> Any:
    found = find(dotted)
    if found is None:
        version = import_module("torch").__version__
        raise OpmatrixError(f"{feature} needs {dotted}, which torch {version} lacks. Use another torch release for it.")
    return found


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute of a module, class or instance, and afterwards put back what it had or inherited.

    If someone else has patched over the replacement in the meantime, theirs stays. It may still call ours, so a
    replacement should fall back to the original once it is no longer wanted.
    """
    was_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if was_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)
