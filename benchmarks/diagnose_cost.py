"""What `diagnose` adds to a training loop of per-sample gradients, in CPU time: once, and at each later step."""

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


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seconds_per_step(STEPS)
    plain = min(seconds_per_step(STEPS) for _ in range(3))
    with opmatrix.diagnose():
        first = seconds_per_step(1)
        later = min(seconds_per_step(STEPS) for _ in range(3))
    print(
        f"a plain step {plain * 1000:.2f} ms; the first under diagnose {first:.2f} s; later ones {later / plain:.2f}x"
    )
