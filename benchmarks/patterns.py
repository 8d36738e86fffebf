"""What the rules for code patterns cost: beside a loop, beside plain torch, and in memory under `checkpoint`.

Run it as `python -m benchmarks.patterns`. Each time is the best of some rounds in which the runs take turns.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

import opmatrix
from benchmarks.polyfills import peak_bytes
from tests.cases.patterns import PATTERNS


def ratio(polyfilled: Callable[[], object], plain: Callable[[], object], rounds: int = 5) -> float:
    def seconds(run: Callable[[], object], context: Any) -> float:
        with context():
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

    times = [(seconds(polyfilled, opmatrix.polyfill), seconds(plain, nullcontext)) for _ in range(rounds)]
    return min(first for first, _ in times) / min(second for _, second in times)


def pattern_against_a_loop(pattern: Callable[[Tensor], Tensor]) -> float:
    def total(x: Tensor) -> Tensor:
        return pattern(x).sum()

    batch = torch.randn(256, 4, dtype=torch.float64)
    gradient = partial(torch.autograd.functional.jacobian, total)
    return ratio(lambda: vmap(grad(total))(batch.clone()), lambda: torch.stack([gradient(x.clone()) for x in batch]))


def llama_against_a_loop(size: int) -> float:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False)
    ).double()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    tokens, lengths = torch.randint(3, 50, (size, 1, 10)), torch.tensor([10, 7, 5, 9, 10, 4, 8, 6]).repeat(size // 8)
    mask = (torch.arange(10) < lengths[:, None, None]).long()
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    gradients = vmap(grad(lambda weights, sample: functional_call(model, weights, (), sample).loss), (None, 0))

    def loop() -> object:
        samples = ({name: column[row] for name, column in batch.items()} for row in range(size))
        rows = [torch.autograd.grad(model(**sample).loss, list(model.parameters())) for sample in samples]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return ratio(lambda: gradients(weights, batch), loop, rounds=11)


def overheads() -> dict[str, float]:
    def per_sample_gradients(width: int) -> Callable[[], object]:
        model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4))
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradients = vmap(grad(lambda weights, x: functional_call(model, weights, x).square().sum()), (None, 0))
        return partial(gradients, weights, torch.randn(64, width))

    runs = {
        "per-sample gradients of an MLP of width 128": per_sample_gradients(128),
        "per-sample gradients of an MLP of width 16": per_sample_gradients(16),
        "vmap of one small operator": partial(vmap(torch.sin), torch.randn(64, 16)),
    }
    return {name: ratio(run, run, rounds=300) for name, run in runs.items()}


def checkpoint_memory() -> tuple[float, float]:
    """The peak with checkpoints over the peak without, in ordinary autograd and under `vmap(grad)`."""
    blocks = [nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(32, 32), nn.GELU()))) for _ in range(8)]
    model, batch = nn.Sequential(*blocks).requires_grad_(False), torch.randn(16, 256, 32)

    def checkpointed(x: Tensor) -> Tensor:
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def ordinary(run: Callable[[Tensor], Tensor]) -> int:
        return peak_bytes(lambda: run(batch.detach().requires_grad_()).sum().backward())

    @opmatrix.polyfill()
    def transformed(run: Callable[[Tensor], Tensor]) -> int:
        return peak_bytes(lambda: vmap(grad(lambda x: run(x).sum()))(batch))

    return ordinary(checkpointed) / ordinary(model), transformed(checkpointed) / transformed(model)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    ratios = {pattern.__name__: pattern_against_a_loop(pattern) for pattern in PATTERNS}
    ratios["the median pattern"] = statistics.median(ratios.values())
    ratios |= {f"Llama with padding, {size} samples": llama_against_a_loop(size) for size in (8, 16, 32)}
    for name, value in ratios.items():
        print(f"{name:48}{value:7.3f} of a loop")
    for name, value in overheads().items():
        print(f"{name:48}{value:7.3f} of plain torch")
    for name, value in zip(("ordinary autograd", "vmap(grad)"), checkpoint_memory(), strict=True):
        print(f"{'checkpoint under ' + name:48}{value:7.3f} of the memory without it")


if __name__ == "__main__":
    main()
