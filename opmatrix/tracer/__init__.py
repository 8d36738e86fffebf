"""Recording which operators a program calls, in a usage database.

How a trace works:

1. `tracing.py` opens a trace. It creates a `CallCounter`, and enters the modes in the current thread.
2. `modes.py` sees the calls. A torch function mode sees the public API, and a dispatch mode sees ATen operators. Only
   torch's profiler sees the operators that other operators call, so the level `kernels` runs that too.
3. `arguments.py` describes the arguments of a call: its form, and the profile of each tensor.
4. `saving.py` holds the counts in memory, and a background thread adds them to the database every second.
5. `patches.py` wraps the functions that start and end threads and processes, because a mode belongs to one thread.

A trace must never change what the program computes. What it cannot see without doing so, it notes (`unseen.py`).
This file imports neither torch nor msgspec, since pytest loads it for the plugin's options.
"""

from typing import Literal, get_args

TraceLevel = Literal["both", "api", "aten", "kernels"]
LEVELS: tuple[str, ...] = get_args(TraceLevel)
LEVEL_HELP = (
    "What to record: public API calls, ATen operators, or both (the default). `kernels` adds the operators that "
    "other operators call, as a selective build needs."
)
FORMS_HELP = "Record the form of each API call, so that calls can weigh by their own verdicts (the default)."
SHAPES_HELP = "Also record each argument's dtype, device, sizes and requires_grad."
