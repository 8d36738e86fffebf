"""Which PyTorch operators work under which function transform.

The names in `__all__` are the public API. Everything in the subpackages may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opmatrix.core.version import __version__

if TYPE_CHECKING:
    from opmatrix.api import Operator, OperatorSet
    from opmatrix.checker.findings import Blocker, CheckReport, Fix, ModelError, Submodule, TransformResult
    from opmatrix.checker.run import check
    from opmatrix.core.errors import OpmatrixError
    from opmatrix.core.verdict import Support, Verdict
    from opmatrix.usage.tracing import trace

__all__ = [
    "Blocker",
    "CheckReport",
    "Fix",
    "ModelError",
    "Operator",
    "OperatorSet",
    "OpmatrixError",
    "Submodule",
    "Support",
    "TransformResult",
    "Verdict",
    "__version__",
    "check",
    "trace",
]

# Loaded on first use, since `check` and `trace` import torch.
_HOMES = {
    **dict.fromkeys(
        ("Blocker", "CheckReport", "Fix", "ModelError", "Submodule", "TransformResult"), "opmatrix.checker.findings"
    ),
    "Operator": "opmatrix.api",
    "OperatorSet": "opmatrix.api",
    "OpmatrixError": "opmatrix.core.errors",
    "Support": "opmatrix.core.verdict",
    "Verdict": "opmatrix.core.verdict",
    "check": "opmatrix.checker.run",
    "trace": "opmatrix.usage.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opmatrix' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
