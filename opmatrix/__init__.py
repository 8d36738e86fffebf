"""Which PyTorch operators work under which function transform.

The names in `__all__` are the public API. Everything in the subpackages may change between releases.

PYTEST_DONT_REWRITE: `opmatrix trace -m pytest` imports this package before pytest could rewrite its asserts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opmatrix.system.package import LOADING, __version__

if TYPE_CHECKING:
    from opmatrix.checker.check import check
    from opmatrix.checker.diagnose import diagnose
    from opmatrix.model.checks import Blocker, Fix, ModelError, Submodule, TransformResult
    from opmatrix.model.verdict import Support, Verdict
    from opmatrix.operators import Operator, OperatorSet, explain
    from opmatrix.polyfills.switch import polyfill
    from opmatrix.system.errors import OpmatrixError
    from opmatrix.tracer.tracing import trace
    from opmatrix.views.checks import CheckReport, DiagnoseReport

__all__ = [
    "Blocker",
    "CheckReport",
    "DiagnoseReport",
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
    "diagnose",
    "explain",
    "polyfill",
    "trace",
]

# Loaded on first use, since some import torch.
_HOMES = {
    **dict.fromkeys(("Blocker", "Fix", "ModelError", "Submodule", "TransformResult"), "opmatrix.model.checks"),
    "CheckReport": "opmatrix.views.checks",
    "DiagnoseReport": "opmatrix.views.checks",
    "Operator": "opmatrix.operators",
    "OperatorSet": "opmatrix.operators",
    "OpmatrixError": "opmatrix.system.errors",
    "Support": "opmatrix.model.verdict",
    "Verdict": "opmatrix.model.verdict",
    "check": "opmatrix.checker.check",
    "diagnose": "opmatrix.checker.diagnose",
    "explain": "opmatrix.operators",
    "polyfill": "opmatrix.polyfills.switch",
    "trace": "opmatrix.tracer.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opmatrix' has no attribute {name!r}")
    with LOADING:
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
