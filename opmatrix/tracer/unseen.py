"""What a trace could not see. It says so when it ends, and its database remembers."""

from collections.abc import Iterable
from pathlib import Path

from opmatrix.system.text import first_few

TORCHSCRIPT = "TorchScript ran. It calls no Python APIs, so its work shows only among the ATen operators."
INSIDE_FUNCTIONS = (
    "API calls inside Python-level functions and backward passes were not seen where a tensor subclass or another "
    "function mode, such as a default device, had a say in the call."
)
INSIDE_FUNCTIONS_ON_OLD_TORCH = (
    "API calls inside Python-level functions and backward passes were not seen: this torch lacks "
    "torch.overrides.redispatch_function."
)
CAPTURED_GRAPHS = "The calls inside torch.export, or inside control flow such as torch.cond, were not seen."
OTHER_PYTHON = "The program started another Python, which was not traced. Run that one under `opmatrix trace` as well."
KERNELS_OF_WORKERS = "The profiler does not follow threads or forked workers, so their kernels were not all seen."
ABOUT_APIS_ONLY = frozenset({TORCHSCRIPT, INSIDE_FUNCTIONS, INSIDE_FUNCTIONS_ON_OLD_TORCH})
"""The notes that leave the ATen operators complete. A database stores a note by its words, so keep these unchanged."""
_THREADS_TO_NAME = 3


def inside_higher_order(operator: str) -> str:
    return f"The calls inside {operator} were not seen."


def not_saved_yet(path: Path) -> str:
    return f"{path} is locked by another connection. The last counts are saved once it is free."


def earlier_threads(names: Iterable[str]) -> str:
    listed = first_few(sorted(names), _THREADS_TO_NAME)
    return f"Threads that began before the trace were not watched ({listed}). Start them inside it if they call torch."
