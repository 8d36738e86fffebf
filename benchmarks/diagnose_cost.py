"""What `diagnose` adds, in CPU time.

    python benchmarks/diagnose_cost.py [SCRIPT [ARGUMENT ...]]

Without a script, to a loop of per-sample gradients: once, and at each later step. With one, to its whole process.
"""

import os
import subprocess
import sys
import time
import warnings

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

import opmatrix

STEPS = 100

model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))
weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
per_sample = vmap(grad(lambda weights, x: functional_call(model, weights, (x,)).square().sum()), (None, 0))
batch = torch.randn(16, 64)


def seconds_per_step(steps: int) -> float:
    start = time.process_time()
    for _ in range(steps):
        per_sample(weights, batch)
    return (time.process_time() - start) / steps


def process_seconds(*arguments: str) -> float:
    before = os.times()
    subprocess.run([sys.executable, *arguments], capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def training_loop() -> None:
    warnings.simplefilter("ignore")
    seconds_per_step(STEPS)
    plain = min(seconds_per_step(STEPS) for _ in range(3))
    with opmatrix.diagnose() as report:
        first = seconds_per_step(1)
        later = min(seconds_per_step(STEPS) for _ in range(3))
    start = time.process_time()
    report.passed()
    once = first + time.process_time() - start
    print(f"a plain step {plain * 1000:.2f} ms; recording and judging {once:.2f} s; later steps {later / plain:.2f}x")


if __name__ == "__main__":
    if script := sys.argv[1:]:
        alone, diagnosed = process_seconds(*script), process_seconds("-m", "opmatrix", "diagnose", *script)
        print(f"alone {alone:.1f} s; under diagnose {diagnosed:.1f} s; {diagnosed / alone:.2f}x")
    else:
        training_loop()
