"""What `check` costs, with blame and without the search for fixes, next to plain runs of the same transforms.

    python benchmarks/check_cost.py [--runs N]

The plain runs are written here, apart from opmatrix's own, and stop at their first error as a user's would.
Times are CPU seconds on one thread, the best of the runs after a warm-up.
"""

import argparse
import contextlib
import time
import warnings

import torch
from torch import func, nn

import opmatrix

FUNCTION_TRANSFORMS = ("grad", "vmap", "per_sample_grad", "jvp", "hvp")
DEFAULT = (*FUNCTION_TRANSFORMS, "export")
LIMIT = 10


def transformer(depth, width, training):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, depth).train(training), torch.randn(4, 32, width)


def plain_runs(model, inputs, names):
    parameters = {name: each.detach() for name, each in model.named_parameters()}
    tangents = {name: torch.ones_like(each) for name, each in parameters.items()}

    def output(parameters, inputs=inputs):
        return func.functional_call(model, parameters, (inputs,))

    def loss(parameters, inputs=inputs):
        return output(parameters, inputs).square().sum()

    runs = {
        "grad": lambda: func.grad(loss)(parameters),
        "vmap": lambda: func.vmap(model)(inputs[:, None]),
        "per_sample_grad": lambda: func.vmap(func.grad(loss), (None, 0))(parameters, inputs[:, None]),
        "jvp": lambda: func.jvp(output, (parameters,), (tangents,)),
        "hvp": lambda: func.jvp(func.grad(loss), (parameters,), (tangents,)),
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


def check_seconds(model, inputs, names, runs):
    return seconds(lambda: opmatrix.check(model, (inputs,), transforms=names, fixes=False), runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(f"12 layers, torch {torch.__version__}; the limit is {LIMIT}x")
    for width in (32, 128):
        for training in (False, True):
            model, inputs = transformer(12, width, training)
            for label, names in (("default", DEFAULT), ("without export", FUNCTION_TRANSFORMS)):
                plain = seconds(lambda: plain_runs(model, inputs, names), runs)  # noqa: B023
                checked = check_seconds(model, inputs, names, runs)
                case = f"width {width}, {'train' if training else 'eval'}, {label}"
                print(f"  {case:34} plain {plain:6.2f} s  check {checked:6.2f} s  {checked / plain:5.1f}x", flush=True)
    print("Each transform alone (width 32, eval), where a plain run may stop in the first layer")
    model, inputs = transformer(12, 32, False)
    for name in DEFAULT:
        plain = seconds(lambda: plain_runs(model, inputs, [name]), runs)  # noqa: B023
        checked = check_seconds(model, inputs, [name], runs)
        print(f"  {name:34} plain {plain:6.3f} s check {checked:6.2f} s  {checked / plain:5.1f}x", flush=True)
    print("Growth with depth (width 32, eval, default transforms)")
    for depth in (6, 12, 24, 48):
        checked = check_seconds(*transformer(depth, 32, False), DEFAULT, runs)
        print(f"  {depth:2} layers  {checked:6.2f} s  {1000 * checked / depth:5.0f} ms a layer", flush=True)


if __name__ == "__main__":
    main()
