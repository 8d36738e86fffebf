"""What an OpInfo's decorators do, found by applying each to a test that does nothing."""

import unittest
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, Literal

import torch

from opmatrix.engine.naming import dtype_name
from opmatrix.internals.opinfos import has_magma
from opmatrix.model.records import KNOWN_DEVICES, OTHER_DEVICES, Declaration

_Kind = Literal["xfail", "skip", "only", "tolerance", "other", "unresolved"]
_DEVICES = (*KNOWN_DEVICES, OTHER_DEVICES)


class _FailedByDecorator(Exception):
    pass


def dtype_names(dtypes: Iterable[torch.dtype]) -> tuple[str, ...]:
    return tuple(sorted(map(dtype_name, dtypes)))


def describe_decorators(opinfo: Any) -> Iterator[Declaration]:
    for entry in opinfo.decorators:
        scoped = hasattr(entry, "is_active")  # a DecorateInfo, rather than a bare decorator
        named = entry.device_type if scoped else None
        scope = (named,) if isinstance(named, str) else tuple(named) if named else None
        condition = entry.active_if if scoped else True
        for decorator in entry.decorators if scoped else [entry]:
            kind, devices, reason = _effect(decorator, scope)
            if callable(condition) and kind in ("skip", "xfail"):
                kind, reason = "unresolved", "its active_if depends on the test's parameters"
            yield Declaration(
                kind,
                opinfo.name,
                opinfo.variant_test_name,
                test_class=entry.cls_name if scoped else None,
                test=entry.test_name if scoped else None,
                devices=devices,
                dtypes=dtype_names(entry.dtypes) if scoped and entry.dtypes is not None else None,
                active=bool(condition),
                condition="" if condition else "its active_if",
                reason=reason,
            )


def _effect(decorator: Any, scope: tuple[str, ...] | None) -> tuple[_Kind, tuple[str, ...] | None, str]:
    name = getattr(decorator, "__qualname__", type(decorator).__name__).partition(".")[0]
    if name.endswith("Override"):
        return "tolerance", scope, name
    effects = {device: effect for device in scope or _DEVICES if (effect := _effect_on(decorator, device))}
    if not effects:
        return "other", scope, name
    kind, reason = next(iter(effects.values()))
    devices = None if scope is None and len(effects) == len(_DEVICES) else tuple(effects)
    return "only" if name.startswith("only") else kind, devices, reason


def _effect_on(decorator: Any, device: str) -> tuple[_Kind, str] | None:
    """Run an empty test under the decorator as if on this device, and see whether it is skipped or must fail."""

    def test(*args: Any, **kwargs: Any) -> None:
        pass

    def fail(message: str) -> None:
        raise _FailedByDecorator(message)

    def skip(message: str) -> None:
        raise unittest.SkipTest(message)

    # A CPU-only build lacks MAGMA and cuDNN, but a build that runs CUDA tests has them, so assume that they are there.
    is_cuda_build = torch.backends.cuda.is_built()
    case = SimpleNamespace(
        device_type=device,
        device=device,
        fail=fail,
        skipTest=skip,
        precision=0,
        rel_tol=0,
        no_cudnn=is_cuda_build and not torch.backends.cudnn.is_available(),
        no_magma=is_cuda_build and not has_magma(),
    )
    try:
        decorated = decorator(test)
        if getattr(decorated, "__unittest_expecting_failure__", False):
            return "xfail", ""
        decorated(case)
    except unittest.SkipTest as skipped:
        return "skip", str(skipped).removeprefix("Skipped!").strip()
    except _FailedByDecorator:
        return "xfail", ""
    except Exception:
        return None  # it sets up a device that this machine lacks, as the decorators for TF32 and cuDNN do
    return None
