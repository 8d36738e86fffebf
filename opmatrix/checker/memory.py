"""Whether a check will fit in memory, and what to say when it does not."""

import contextlib
import ctypes
import gc
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from opmatrix.engine.observe import OutOfMemory, raise_if_out_of_memory
from opmatrix.model.messages import brief
from opmatrix.system.errors import OpmatrixError, warn

_ADVICE = "Check fewer samples or a smaller configuration, or differentiate fewer parameters with --wrt."


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@contextlib.contextmanager
def explaining_out_of_memory(stage: str) -> Iterator[None]:
    try:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise
    except OutOfMemory as error:
        detail = brief(error.__cause__ or error, 200)
        raise OpmatrixError(f"out of memory {stage}, so there is no verdict ({detail}). {_ADVICE}") from error


def release_memory() -> None:
    """Between transforms, since each frees blocks of other sizes than the next one needs, and glibc keeps them."""
    gc.collect(1)
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _number(file: str, pattern: str) -> int:
    return int(re.findall(pattern, Path(file).read_text(encoding="ascii", errors="replace"), re.MULTILINE)[0])


def free_bytes(device: torch.device) -> int | None:
    """None where the system does not say. For the CPU, only Linux does."""
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))
    limits: tuple[Callable[[], int], ...] = (
        lambda: 1024 * _number("/proc/meminfo", r"^MemAvailable:\s*(\d+)"),
        lambda: _number("/sys/fs/cgroup/memory.max", r"^\d+") - _number("/sys/fs/cgroup/memory.stat", r"^anon (\d+)"),
        lambda: (
            _number("/proc/self/limits", r"^Max address space\s+(\d+)")
            - 1024 * _number("/proc/self/status", r"^VmSize:\s*(\d+)")
        ),
    )
    found = []
    for limit in limits if device.type == "cpu" else ():
        with contextlib.suppress(OSError, IndexError):
            found.append(limit())
    return min(found, default=None)


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count, 0) / 1e6:,.0f} MB"


def require_room(what: str, least: int, likely: int, device: torch.device) -> None:
    """Refuse when `least` bytes are not free, and warn when `likely` bytes are not."""
    free = free_bytes(device)
    if free is None or likely <= free:
        return
    if least > free:
        raise OpmatrixError(
            f"{what} will not fit: it needs at least {_size(least)}, and {_size(free)} is free. {_ADVICE}"
        )
    warn(f"{what} may not fit: it needs about {_size(likely)}, and {_size(free)} is free. {_ADVICE}")
