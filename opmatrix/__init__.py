"""Which PyTorch operators work under which function transform.

The names in `__all__` are the public API. Everything in the subpackages may change between releases.

PYTEST_DONT_REWRITE: `opmatrix trace -m pytest` imports this package before pytest could rewrite its asserts.
"""

import os
from importlib import import_module
from threading import RLock
from typing import TYPE_CHECKING, Any

from opmatrix.system.package import __version__

if TYPE_CHECKING:
    from opmatrix.checker.diagnose import diagnose
    from opmatrix.checker.diagnose_report import DiagnoseReport
    from opmatrix.checker.findings import Blocker, Fix, ModelError, Submodule, TransformResult
    from opmatrix.checker.report import CheckReport
    from opmatrix.checker.run import check
    from opmatrix.model.verdict import Support, Verdict
    from opmatrix.operators import Operator, OperatorSet, explain
    from opmatrix.polyfills.switch import polyfill
    from opmatrix.system.errors import OpmatrixError
    from opmatrix.tracer.tracing import trace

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
    **dict.fromkeys(("Blocker", "Fix", "ModelError", "Submodule", "TransformResult"), "opmatrix.checker.findings"),
    "CheckReport": "opmatrix.checker.report",
    "DiagnoseReport": "opmatrix.checker.diagnose_report",
    "Operator": "opmatrix.operators",
    "OperatorSet": "opmatrix.operators",
    "OpmatrixError": "opmatrix.system.errors",
    "Support": "opmatrix.model.verdict",
    "Verdict": "opmatrix.model.verdict",
    "check": "opmatrix.checker.run",
    "diagnose": "opmatrix.checker.diagnose",
    "explain": "opmatrix.operators",
    "polyfill": "opmatrix.polyfills.switch",
    "trace": "opmatrix.tracer.tracing",
}


_importing = RLock()
if hasattr(os, "register_at_fork"):
    # A child that is forked while another thread imports a module would wait for that import for ever.
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opmatrix' has no attribute {name!r}")
    with _importing:
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
