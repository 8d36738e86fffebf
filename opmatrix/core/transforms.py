"""The table of transforms: the matrix's columns."""

from collections.abc import Iterable
from typing import NamedTuple

from opmatrix.core.errors import OpmatrixError, suggest_choices

_VMAP_CLASSES = ("TestVmapOperatorsOpInfo", "TestVmapOperatorsOpInfoDevice")
_OPS_CLASSES = ("TestOperators", "TestOperatorsDevice")


class Transform(NamedTuple):
    name: str
    meaning: str
    test: str = ""
    """PyTorch's test. A transform without one is measured only, and shown on request."""
    test_classes: tuple[str, ...] = _OPS_CLASSES
    differentiates: bool = True
    needs_forward_ad: bool = False

    @property
    def runner(self) -> str:
        """A `fast_` column comes from the same run as its plain one, and also objects to the fallback."""
        return self.name.removeprefix("fast_")

    @property
    def forbids_fallback(self) -> bool:
        return self.name != self.runner


TRANSFORMS = {
    transform.name: transform
    for transform in (
        Transform("vjp", "reverse mode", "test_vjp"),
        Transform("vmap", "batching, by any means", "test_vmap_exhaustive", _VMAP_CLASSES, differentiates=False),
        Transform(
            "fast_vmap",
            "batching without the per-sample fallback",
            "test_op_has_batch_rule",
            _VMAP_CLASSES,
            differentiates=False,
        ),
        Transform("vmapvjp", "per-sample gradients, jacrev", "test_vmapvjp"),
        Transform("fast_vmapvjp", "vmapvjp without the fallback", "test_vmapvjp_has_batch_rule"),
        Transform("jvp", "forward mode", "test_jvp", needs_forward_ad=True),
        Transform("vmapjvp", "jacfwd", "test_vmapjvpall", needs_forward_ad=True),
        Transform(
            "fast_vmapjvp", "vmapjvp without the fallback", "test_vmapjvpall_has_batch_rule", needs_forward_ad=True
        ),
        Transform("jvpvjp", "Hessian-vector products", "test_jvpvjp"),
        Transform("vjpvjp", "reverse mode, twice"),
        Transform("vjpvmap", "reverse mode through a batched call"),
        Transform("jvpjvp", "forward mode, twice"),
    )
}
DEFAULT_TRANSFORMS = tuple(name for name, transform in TRANSFORMS.items() if transform.test)


def transform_named(name: str) -> Transform:
    if transform := TRANSFORMS.get(name.strip().lower()):
        return transform
    raise OpmatrixError(f"unknown transform {name!r}.{suggest_choices(name, TRANSFORMS)}")


def transform_names(names: Iterable[str]) -> tuple[str, ...]:
    """Check a user's list, in which `all` stands for every transform. An empty list means the default nine."""
    found: list[str] = []
    for name in names:
        found += TRANSFORMS if name.strip().lower() == "all" else [transform_named(name).name]
    return tuple(dict.fromkeys(found)) or DEFAULT_TRANSFORMS
