"""What tracing costs on a BERT-sized training step (hidden 256, sequence 128), and whether its memory grows.

Traced and plain steps take turns, and each ratio is the median of its rounds, in CPU time. Each round is a new trace,
so it pays for meeting every form for the first time. Needs transformers.
"""

import argparse
import resource
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import opmatrix

SETTINGS = {
    "api": {"level": "api"},
    "both, without forms": {"level": "both", "forms": False},
    "both": {"level": "both"},
    "both, with shapes": {"level": "both", "shapes": True},
}


def bert_step(batch: int) -> Callable[[], None]:
    config = transformers.BertConfig(
        hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    model = transformers.BertForSequenceClassification(config).train()
    tokens, labels = torch.randint(config.vocab_size, (batch, 128)), torch.randint(2, (batch,))

    def step() -> None:
        model.zero_grad()
        model(input_ids=tokens, labels=labels).loss.backward()

    return step


def seconds(step: Callable[[], None], repeats: int) -> float:
    start = time.process_time()
    for _ in range(repeats):
        step()
    return (time.process_time() - start) / repeats


def kilobytes_held(database: Path, calls: int) -> float:
    tensor = torch.ones(2)
    with opmatrix.trace(database, shapes=True):
        tracemalloc.start()
        for _ in range(calls):
            tensor.add(1).size()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return held / 1024


def peak_growth_at_the_level_kernels(database: Path, calls: int) -> float:
    """In MB, of the process: the profiler's events are not Python's."""
    tensor, before = torch.ones(2), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with opmatrix.trace(database, level="kernels"):
        for _ in range(calls):
            tensor.add(1)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "usage.db")
        for calls in (5_000, 50_000):  # first, while the peak is the present size
            print(f"--level kernels, {calls:,} calls: peak +{peak_growth_at_the_level_kernels(database, calls):.0f} MB")
        for batch in options.batch:
            step, repeats = bert_step(batch), max(4 // batch, 1)
            with opmatrix.trace(database):
                step()
            ratios: dict[str, list[float]] = {name: [] for name in SETTINGS}
            for _ in range(options.rounds):
                for name, settings in SETTINGS.items():
                    plain = seconds(step, repeats)
                    with opmatrix.trace(database, **settings):
                        ratios[name].append(seconds(step, repeats) / plain)
            listed = "; ".join(f"{name} {statistics.median(found):.2f}x" for name, found in ratios.items())
            print(f"batch {batch}, {plain * 1000:.0f} ms a plain step: {listed}")
        for calls in (2_000, 20_000):
            print(f"held after {calls:,} calls: {kilobytes_held(database, calls):.1f} kB")


if __name__ == "__main__":
    main()
