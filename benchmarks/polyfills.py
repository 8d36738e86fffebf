"""Per-sample gradients at batch 64 with polyfill(), beside a loop of ordinary autograd and beside torch's own vmap.

Times are CPU times, the best of some rounds in which the three take turns. Memory is the peak of live tensors.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randint, randn
from torch.func import functional_call, grad, jvp, vmap

import opmatrix
from opmatrix.engine.judgement import observe

BATCH = 64
Workload = tuple[Callable[..., Tensor], dict[str, Tensor], tuple[Tensor, ...]]
"""A function of shared weights and one sample's tensors, the weights, and the batch."""


def layer(module: nn.Module, *batch: Tensor, call: Callable[..., Any] = lambda *args: args) -> Workload:
    def run(weights: dict[str, Tensor], *sample: Tensor) -> Tensor:
        output = functional_call(module, weights, call(*sample))
        return output[0] if isinstance(output, tuple) else output

    return run, {name: weight.detach() for name, weight in module.named_parameters()}, batch


def operator(function: Callable[..., Tensor], shape: tuple[int, ...], *others: Tensor) -> Workload:
    """The operator's first argument is a sample times a shared weight."""
    batch = rand(BATCH, *shape), *others
    return lambda weights, x, *rest: function(x * weights["scale"], *rest), {"scale": rand(shape) + 0.5}, batch


def workloads() -> dict[str, Workload]:
    tokens, labels, images = randn(BATCH, 1, 32, 64), randint(10, (BATCH, 4)), (1, 4, 16, 16)
    positions, masks = randint(256, (BATCH, 64)), rand(BATCH, 256) > 0.5
    words = randint(1, 10, (BATCH, 1, 8))
    return {
        "attention": layer(
            nn.MultiheadAttention(64, 4, batch_first=True), tokens, call=lambda x: (x, x, x, None, False)
        ),
        "attention, 256 tokens": operator(lambda x: F.scaled_dot_product_attention(x, x, x), (1, 4, 256, 32)),
        "encoder layer": layer(nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True), tokens),
        "lstm": layer(nn.LSTM(32, 32, batch_first=True), randn(BATCH, 1, 16, 32)),
        "gru": layer(nn.GRU(32, 32, batch_first=True), randn(BATCH, 1, 16, 32)),
        "batch_norm": layer(nn.BatchNorm2d(4), randn(BATCH, *images)),
        "weight_norm": operator(lambda v: torch._weight_norm(v, v[:, :1].contiguous(), 0), (32, 32)),
        "embedding_bag": layer(nn.EmbeddingBag(500, 32), randint(500, (BATCH, 4, 8))),
        "grid_sample": operator(lambda x, grid: F.grid_sample(x, grid), images, rand(BATCH, 1, 16, 16, 2)),
        "affine_grid": operator(lambda theta: F.affine_grid(theta, list(images)), (1, 2, 3)),
        "interpolate": operator(lambda x: F.interpolate(x, scale_factor=2, mode="nearest-exact"), images),
        "cdist": operator(lambda x: torch.cdist(x, x.flip(0), 1), (32, 16)),
        "pdist": operator(F.pdist, (16, 16)),
        "pdist, p=1": operator(lambda x: F.pdist(x, 1), (16, 16)),
        "pdist, 64 points": operator(F.pdist, (64, 32)),
        "soft_margin_loss": operator(lambda x: F.soft_margin_loss(x, x.detach().sign()), (256,)),
        "multi_margin_loss": operator(F.multi_margin_loss, (4, 10), labels),
        "multilabel_margin_loss": operator(F.multilabel_margin_loss, (100,), (randint(-1, 3, (BATCH, 100)))),
        "ctc_loss": operator(lambda x, y: F.ctc_loss(x.log_softmax(2), y, (32,), (8,), 0, "sum"), (32, 1, 10), words),
        "take": operator(torch.take, (256,), positions),
        "masked_scatter": operator(lambda x, mask: x.masked_scatter(mask, x), (256,), masks),
        "index_reduce": operator(lambda x, i: x.index_reduce(0, i, x[:64], "mean"), (256,), positions),
        "unfold": operator(lambda x: x.unfold(0, 8, 4), (256,)),
        "cummax": operator(lambda x: x.cummax(0)[0], (256,)),
        "max_unpool": operator(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), images),
        "fractional_max_pool": operator(
            lambda x, at: F.fractional_max_pool2d(x, 2, 8, _random_samples=at), images, rand(BATCH, 1, 4, 2)
        ),
        "lu": operator(lambda x: torch.linalg.lu(x)[2], (16, 16)),
        "ormqr": operator(lambda x: torch.ormqr(x, x[0], x), (8, 8)),
        "log_ndtr": operator(torch.special.log_ndtr, (256,)),
        "bilinear": layer(nn.Bilinear(16, 16, 16), randn(BATCH, 4, 16), randn(BATCH, 4, 16)),
        "conv_tbc": operator(lambda x: torch.conv_tbc(x, x[:3, 0, None].expand(3, 16, 16), x[0, 0]), (32, 1, 16)),
        "renorm": operator(lambda x: x.renorm(2, 0, 1), (16, 16)),
        "view_copies": operator(torch.t_copy, (16, 16)),
    }


def seconds(run: Callable[[], object]) -> float:
    run()  # warms the processor's caches
    start = time.process_time()
    run()
    return time.process_time() - start


def peak_bytes(run: Callable[[], object]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def compare(name: str, workload: Workload, rounds: int) -> None:
    function, weights, batch = workload
    leaves = {key: weight.clone().requires_grad_() for key, weight in weights.items()}

    def loss(weights: dict[str, Tensor], *sample: Tensor) -> Tensor:
        return function(weights, *sample).square().sum()

    def loop() -> object:
        each = [
            torch.autograd.grad(loss(leaves, *sample), list(leaves.values())) for sample in zip(*batch, strict=True)
        ]
        return [torch.stack(gradients) for gradients in zip(*each, strict=True)]

    def batched() -> Any:
        return vmap(grad(loss), (None, *[0] * len(batch)))(weights, *batch)

    block = opmatrix.polyfill()
    torch.testing.assert_close(list(block(batched)().values()), loop(), rtol=1e-2, atol=1e-2)
    native = observe(batched)
    rule = looped = own = math.inf
    for _ in range(rounds):
        rule, looped = min(rule, block(seconds)(batched)), min(looped, seconds(loop))
        own = own if native.error else min(own, seconds(batched))
    if native.error:
        against_torch = f"{'raises':>8}"
    else:
        memory = block(peak_bytes)(batched) / peak_bytes(batched)
        against_torch = f"{rule / own:8.2f}{memory:8.1f}  {'fallback' if native.fallbacks else 'own rule'}"
    print(f"{name:24}{rule * 1000:8.1f}{rule / looped:8.2f}{against_torch:28}{', '.join(block.used)}", flush=True)


def forward_mode_memory() -> None:
    """Rules that run only where torch raises have no fallback to compare with, so their peer is plain autograd."""
    calls = {
        "cdist, p=1, 256 points of 64": (lambda x: torch.cdist(x, x, 1), rand(256, 64)),
        "grid_sample, bilinear": (lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1)), rand(1, 16, 64, 64)),
    }
    for name, (function, x) in calls.items():
        plain = peak_bytes(lambda: torch.autograd.grad(function(y := x.clone().requires_grad_()).sum(), y))  # noqa: B023
        with opmatrix.polyfill():
            jvp(function, (x,), (x,))
            ratio = peak_bytes(lambda: jvp(function, (x,), (x,))) / plain  # noqa: B023
        print(f"jvp of {name}: {ratio:.0f} times the memory of a plain gradient")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run (default: all)")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(f"{'':24}{'ms':>8}{'/ loop':>8}{'/ torch':>8}{'memory':>8}{'':12}rules")
    for name, workload in workloads().items():
        if name in options.names or not options.names:
            compare(name, workload, options.rounds)
    if not options.names:
        forward_mode_memory()


if __name__ == "__main__":
    main()
