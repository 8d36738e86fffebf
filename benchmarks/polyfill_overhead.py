"""What polyfill() costs when no rule is needed: an empty block, and transformed code that plain torch runs.

Kernels stay installed after the first block, so plain torch is timed in a process of its own, which takes turns with
one that has entered a block. Times are CPU times, the best of all rounds.
"""

import gc
import multiprocessing
import time
import tracemalloc
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacrev, vmap

import opmatrix

ROUNDS = 40


def per_sample_gradients(
    model: nn.Module, loss: Callable[..., torch.Tensor], *batch: torch.Tensor
) -> Callable[[], object]:
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    function = vmap(grad(lambda weights, x, y: loss(functional_call(model, weights, (x,)), y)), (None, 0, 0))
    return lambda: function(weights, *batch)


def workloads() -> dict[str, Callable[[], object]]:
    mlp = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
    cnn = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4))
    normed = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
    x, y, labels = torch.randn(32, 16), torch.randn(32, 4), torch.randint(4, (32, 1))
    return {
        "vmap(grad), MLP, mse_loss": per_sample_gradients(mlp, F.mse_loss, x, y),
        "vmap(grad), MLP, cross_entropy": per_sample_gradients(mlp, F.cross_entropy, x[:, None], labels),
        "vmap(grad), MLP, ** 2": per_sample_gradients(mlp, lambda a, b: ((a - b) ** 2).sum(), x, y),
        "vmap(grad), MLP with LayerNorm": per_sample_gradients(normed, F.mse_loss, x, y),
        "vmap(grad), CNN": per_sample_gradients(cnn, F.cross_entropy, torch.randn(32, 1, 1, 8, 8), labels),
        "vmap, MLP": lambda: vmap(mlp)(x),
        "jacrev, MLP": lambda: jacrev(mlp)(x[0]),
        "hessian, MLP": lambda: hessian(lambda x: mlp(x).sum())(x[0]),
        "no transform, MLP": lambda: mlp(x).sum().backward(),
    }


def seconds(run: Callable[[], object], repeats: int) -> float:
    start = time.process_time()
    for _ in range(repeats):
        run()
    return (time.process_time() - start) / repeats


def serve(connection: Connection) -> None:
    """Time the workloads that are asked for, in a block or not."""
    torch.set_num_threads(1)
    runs = workloads()
    while request := connection.recv():
        name, in_block = request
        with opmatrix.polyfill() if in_block else nullcontext():
            runs[name]()
            connection.send(seconds(runs[name], 10))


def overhead() -> None:
    (plain, plain_end), (polyfilled, polyfilled_end) = multiprocessing.Pipe(), multiprocessing.Pipe()
    for end in (plain_end, polyfilled_end):
        multiprocessing.Process(target=serve, args=(end,), daemon=True).start()

    def ask(connection: Connection, name: str, in_block: bool) -> float:
        connection.send((name, in_block))
        return connection.recv()

    print(f"{'':32}{'plain, ms':>10}{'in a block':>12}{'after one':>12}")
    for name in workloads():
        rounds = [
            (ask(plain, name, False), ask(polyfilled, name, True), ask(polyfilled, name, False)) for _ in range(ROUNDS)
        ]
        own, inside, after = map(min, zip(*rounds, strict=True))
        print(f"{name:32}{own * 1000:10.2f}{inside / own:12.2f}{after / own:12.2f}", flush=True)


def empty_block() -> None:
    def block() -> None:
        with opmatrix.polyfill():
            pass

    print(f"the first block: {seconds(block, 1):.1f} s")
    print(f"a later block: {min(seconds(block, 100) for _ in range(ROUNDS)) * 1000:.3f} ms")
    tracemalloc.start()
    seconds(block, 10_000)
    gc.collect()
    print(f"kept by 10,000 blocks: {tracemalloc.get_traced_memory()[0]} bytes")


if __name__ == "__main__":
    overhead()
    empty_block()
