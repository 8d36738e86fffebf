"""The worker process: reads tasks from its parent, one a line, and replies to each."""

import gc
import os
import sys
import threading
import warnings
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import msgspec

from opmatrix.model.messages import brief
from opmatrix.model.records import ProbeSettings, device_type
from opmatrix.probe.protocol import POLYFILL_RULES, Reply, Start, Task, Watch
from opmatrix.system.children import claim_stdout
from opmatrix.system.errors import OpmatrixError


def main() -> None:
    replies = claim_stdout()

    def send(reply: Reply) -> None:
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()

    start = msgspec.json.decode(sys.stdin.buffer.readline(), type=Start)
    warnings.simplefilter("ignore")
    try:
        from opmatrix.probe.measure import measure_row
        from opmatrix.probe.subjects import Subjects

        subjects = Subjects(start.settings)
        _prepare(start.settings)
    except Exception as error:
        send(Reply(error=str(error) if isinstance(error, OpmatrixError) else f"torch failed to load: {brief(error)}"))
        return
    watch = Watch(Path(os.fsdecode(start.position_file)), partial(_exit_if_device_failed, start.settings.device))
    lines = _lines_from_parent()  # not before the imports: on Windows, loading a DLL waits for a pending read
    send(Reply())
    while True:
        task = msgspec.json.decode(lines.get(), type=Task)
        watch.crashed_steps = task.crashed_steps
        send(Reply(measure_row(subjects, task, start.settings, watch)))


def _lines_from_parent() -> "SimpleQueue[bytes]":
    """Read stdin in a thread, which ends the process when the parent is gone, even while the main thread hangs."""
    lines: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin.buffer:
            lines.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    return lines


def _prepare(settings: ProbeSettings) -> None:
    import torch

    from opmatrix.internals.functorch import enable_fallback_warnings

    try:
        torch.ones(1, device=settings.device).add(1).cpu()
    except Exception as error:
        raise OpmatrixError(
            f"--device {settings.device} does not work with this torch: {brief(error, 160)} "
            "An out-of-tree backend needs --import MODULE; --evidence declared needs no device."
        ) from None
    enable_fallback_warnings()  # raises now, and not for every sample, if this torch has no such switch
    if settings.polyfill:
        from opmatrix.polyfills.switch import polyfill

        polyfill(*POLYFILL_RULES).enable()
    torch.set_num_threads(1)
    gc.set_threshold(20_000)
    gc.freeze()  # the collector would walk all of torch's objects again and again


def _exit_if_device_failed(device: str) -> None:
    """A device-side assert fails every later call in the process, so it counts as a crash of the step before."""
    if device_type(device) != "cpu":
        import torch

        try:
            torch.ones(1, device=device).cpu()
        except Exception:
            os._exit(70)
