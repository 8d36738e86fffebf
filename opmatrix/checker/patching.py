"""Temporary patches, for what no mode or hook of torch's can see."""

import contextlib
import functools
import io
import logging
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    inherited, original = name not in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def before_method(owner: type, name: str, notify: Callable[[Any], object]) -> contextlib.AbstractContextManager[None]:
    """Call `notify(self)` whenever the method starts."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        notify(self)
        return original(self, *args, **kwargs)

    return patched(owner, name, method)


@contextlib.contextmanager
def quiet_compiler() -> Iterator[None]:
    """A failing export or compile prints its partial graph, and logs the error that it is about to raise."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
