"""Noticing that torch, or a user's library, was rebuilt or edited, without importing it."""

import contextlib
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from opmatrix.system.cache import digest
from opmatrix.system.errors import OpmatrixError

# Large parts of torch that neither define nor test eager operators.
_UNRELATED = frozenset(
    {"__pycache__", "_dynamo", "_export", "_inductor", "ao", "bin", "distributed", "export", "fx", "include"}
    | {"onnx", "share", "test", "utils"}
)
_CODE = (".py", ".so", ".pyd", ".dll", ".dylib")
# The first line of each names the model: NVIDIA's, then those of AMD and Intel, then other accelerators.
_ACCELERATOR_FILES = (
    "proc/driver/nvidia/gpus/*/information",
    "sys/class/drm/renderD*/device/device",
    "sys/class/accel/*/device/device",
)
_SWITCHES = ("PYTORCH_", "TORCH_", "ATEN_", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def torch_directory() -> Path:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise OpmatrixError(
            f"torch is not installed for {sys.executable}. Install it with `pip install torch`, "
            "or read a shipped release with `--snapshot VERSION`."
        )
    return Path(spec.origin).parent


def torch_fingerprint() -> str:
    switches = sorted(pair for pair in os.environ.items() if pair[0].startswith(_SWITCHES))
    directory = str(torch_directory())
    stamps = sorted(_stamps(directory, _UNRELATED))
    return digest(os.fsencode(directory), sys.version, repr(switches), stamps, accelerator_models())


def accelerator_models(root: str = "/") -> list[str]:
    """Results depend on the GPU, and machines can share a cache. Only Linux names its GPUs without torch's help."""
    if sys.platform != "linux":
        import platform

        return [platform.node()]
    models = []
    for pattern in _ACCELERATOR_FILES:
        for path in sorted(glob.glob(os.path.join(root, pattern))):
            with contextlib.suppress(OSError):
                models.append(Path(path).read_text(errors="replace").partition("\n")[0])
    return models


def module_fingerprint(module: str) -> str:
    """Covers the whole top-level package, whose other files may hold the kernels."""
    package = module.partition(".")[0]
    spec = (find_spec(package) if package.isidentifier() else None) or PathFinder.find_spec(package, [os.getcwd()])
    if spec is None:
        return ""  # importing it will report that it is missing
    folders = list(spec.submodule_search_locations or ())
    if not folders and spec.has_location and spec.origin:
        # A single-file module may import its neighbours, so cover its folder.
        return digest(os.fsencode(spec.origin), sorted(_stamps(os.path.dirname(spec.origin), None)))
    return digest([(os.fsencode(folder), sorted(_stamps(folder, frozenset({"__pycache__"})))) for folder in folders])


def files_fingerprint(paths: Iterable[bytes]) -> str:
    found = [(path, os.stat(path)) for path in paths if os.path.exists(path)]
    return digest([(path, status.st_size, status.st_mtime_ns) for path, status in found])


def _stamps(directory: str, skipped: frozenset[str] | None) -> Iterator[tuple[bytes, int, int]]:
    """The name, size and time of each code file; below `directory` too, unless `skipped` is None."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if skipped is not None and entry.name not in skipped:
                    yield from _stamps(entry.path, skipped & {"__pycache__"})
            elif entry.name.endswith(_CODE) and entry.is_file():
                status = entry.stat()
                yield os.fsencode(entry.name), status.st_size, status.st_mtime_ns
