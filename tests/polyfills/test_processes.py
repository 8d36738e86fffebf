"""What only a new process can show: the first block, forks, and other libraries' kernels."""

import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_another_thread_enters_a_block():
    program = """
import os, signal, threading, torch, opmatrix
done = threading.Event()
def enter_and_leave():
    while not done.is_set():
        with opmatrix.polyfill():
            pass
threading.Thread(target=enter_and_leave).start()
statuses = []
for _ in range(10):  # the first of them meets the first block, which imports and installs the rules
    if (child := os.fork()) == 0:
        signal.alarm(60)
        with opmatrix.polyfill():
            os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])
done.set()
print(statuses)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == f"{[0] * 10}\n", done.stderr


def test_another_library_at_the_same_key(warm_python):
    program = """
import torch, opmatrix
def register(value):
    library = torch.library.Library("aten", "IMPL")
    library.impl("take", lambda x, index: torch.tensor(value), "FuncTorchDynamicLayerFrontMode")
    return library
def take():
    return torch.func.jvp(lambda x: x.take(torch.tensor(0)), (torch.ones(1),), (torch.ones(1),))[0].item()
def in_and_after_a_block():
    with opmatrix.polyfill():
        inside = take()
    print(inside, take())
for value in (2.0, 3.0):  # the first library is there before the rules, and the second comes after them
    library = register(value)
    in_and_after_a_block()
    library._destroy()
    in_and_after_a_block()
"""
    done = subprocess.run([warm_python, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["2.0 2.0", "1.0 1.0", "3.0 3.0", "1.0 1.0"], done.stderr


def test_after_a_block_results_and_errors_are_those_of_a_process_without_one(warm_python):
    program = """
import sys, torch
from torch.func import grad, vmap
if sys.argv[1:]:
    import opmatrix
    with opmatrix.polyfill(), torch.autocast("cpu"):
        pass
x = torch.linspace(-3, 3, 6).view(2, 3)
for dtype in (torch.float16, torch.float32, torch.float64, torch.int8, torch.bool):
    for batch in (x.to(dtype), x[0].to(dtype)):
        for function in (
            lambda x: x // 0.1, lambda x: x // 300, lambda x: 2.5 // x, lambda x: 2**x, lambda x: x.clone().fmod_(0.7),
            lambda x: x.take(torch.tensor(9)), lambda x: x.to(memory_format=torch.channels_last), lambda x: x.data,
            lambda x: x.item(), grad(lambda x: (x // 2).sum()), lambda x: torch.nn.functional.linear(x, x),
        ):
            try:
                result = vmap(function)(batch)
                print(result.dtype, result.tolist())
            except Exception as error:
                print(type(error), str(error)[:200])
"""
    plain, after = (subprocess.check_output([warm_python, "-c", program, *more], text=True) for more in ([], ["block"]))
    assert plain.splitlines() == after.splitlines() and len(plain.splitlines()) >= 110


def test_it_loads_neither_the_probe_nor_the_opinfos():
    program = (
        "import sys, torch, opmatrix\n"
        "with opmatrix.polyfill(): torch.vmap(torch.nn.functional.pdist)(torch.ones(2, 3, 2))\n"
        "print([name for name in sys.modules if name.startswith(('opmatrix.probe', 'torch.testing._internal.common_methods'))])"
    )
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
