"""What `check` costs, with blame and without the search for fixes, next to plain runs of the same transforms.

    python benchmarks/check_cost.py [--runs N] [small] [memory] [distilgpt2]

The plain runs are written here, apart from opmatrix's own, and stop at their first error as a user's would.
Times are CPU seconds on one thread, the best of the runs after a warm-up. `distilgpt2` downloads that model.
"""

import argparse
import contextlib
import sys
import time
import warnings

import torch
from timing import cost
from torch import func, nn

import opmatrix

FUNCTION_TRANSFORMS = ("grad", "vmap", "per_sample_grad", "jvp", "hvp")
DEFAULT = (*FUNCTION_TRANSFORMS, "export")
PARTS = ("small", "memory", "distilgpt2")


def transformer(depth, width, training, batch=4):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, depth).train(training), torch.randn(batch, 32, width)


def perceptron(batch):
    return nn.Sequential(*(nn.Sequential(nn.Linear(1000, 1000), nn.Tanh()) for _ in range(10))), torch.randn(
        batch, 1000
    )


TEN_MILLION = {"perceptron": perceptron, "transformer": lambda batch: transformer(13, 256, False, batch)}


def plain_runs(model, inputs, names):
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def tangents():
        return {name: torch.ones_like(parameter) for name, parameter in parameters.items()}

    def output(parameters, inputs=inputs):
        return func.functional_call(model, parameters, (inputs,))

    def loss(parameters, inputs=inputs):
        return output(parameters, inputs).square().sum()

    runs = {
        "grad": lambda: func.grad(loss)(parameters),
        "vmap": lambda: func.vmap(model)(inputs[:, None]),
        "per_sample_grad": lambda: func.vmap(func.grad(loss), (None, 0))(parameters, inputs[:, None]),
        "jvp": lambda: func.jvp(output, (parameters,), (tangents(),)),
        "hvp": lambda: func.jvp(func.grad(loss), (parameters,), (tangents(),)),
        "export": lambda: torch.export.export(model, (inputs,)),
    }
    for name in names:
        with contextlib.suppress(RuntimeError):
            runs[name]()


def seconds(work, runs):
    times = []
    for _ in range(runs + 1):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times[1:])


def compare_times(case, model, inputs, names, runs):
    plain = seconds(lambda: plain_runs(model, inputs, names), runs)
    checked = seconds(lambda: opmatrix.check(model, (inputs,), transforms=names, fixes=False), runs)
    print(f"  {case:34} plain {plain:6.3f} s  check {checked:6.2f} s  {checked / plain:5.1f}x", flush=True)


def small(runs):
    print("A transformer of 12 layers")
    for width in (32, 128):
        for training in (False, True):
            for label, names in (("default", DEFAULT), ("without export", FUNCTION_TRANSFORMS)):
                case = f"width {width}, {'train' if training else 'eval'}, {label}"
                compare_times(case, *transformer(12, width, training), names, runs)
    print("Each transform alone (width 32, eval), where a plain run may stop in the first layer")
    for name in DEFAULT:
        compare_times(name, *transformer(12, 32, False), [name], runs)
    print("Growth with depth (width 32, eval, default transforms)")
    for depth in (6, 12, 24, 48):
        compare_times(f"{depth} layers", *transformer(depth, 32, False), DEFAULT, runs)


def memory(runs):
    print("10M parameters: peak memory of a process with a default check, and of one with plain per-sample gradients")
    for name in TEN_MILLION:
        for batch in (4, 8):
            plain, checked = (
                cost(sys.executable, __file__, "--one", work, name, batch).megabytes for work in ("plain", "check")
            )
            case = f"{name}, batch {batch}"
            print(f"  {case:34} plain {plain:5.0f} MB  check {checked:5.0f} MB  {checked / plain:5.2f}x", flush=True)


def distilgpt2(runs):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    tokens = torch.randint(model.config.vocab_size, (4, 32))

    def loss(parameters, row):
        return func.functional_call(model, parameters, (row[None],), {"labels": row[None]}).loss

    plain = seconds(lambda: func.vmap(func.grad(loss), (None, 0))(parameters, tokens), runs)
    checked = seconds(lambda: opmatrix.check(model, tokens, {"labels": tokens}, "per_sample_grad", fixes=False), runs)
    print(f"distilgpt2, per-sample gradients of 4 x 32 tokens: plain {plain:.2f} s  check {checked:.2f} s", end="")
    print(f"  {checked / plain:.1f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if options.one:
        work, name, batch = options.one
        model, inputs = TEN_MILLION[name](int(batch))
        return (
            plain_runs(model, inputs, ["per_sample_grad"])
            if work == "plain"
            else opmatrix.check(model, inputs, fixes=False)
        )
    print(f"torch {torch.__version__}")
    for part in options.parts:
        globals()[part](options.runs)
    return None


if __name__ == "__main__":
    main()
