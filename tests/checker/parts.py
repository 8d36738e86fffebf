"""Small pieces that the tests of `check` build models from."""

import inspect
import linecache

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self, after=torch.tanh):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.after = after

    def forward(self, x):
        return self.after(self.linear(x))


class OldStyleSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def custom(forward, backward, jvp=None, vmap=None):
    """The `apply` of a new-style autograd.Function, whose formulas take the gradient or tangent, and the input."""

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    members = {
        "forward": lambda x: forward(x),
        "setup_context": setup_context,
        "backward": lambda ctx, gradient: backward(gradient, *ctx.saved_tensors),
        "jvp": jvp and (lambda ctx, tangent: jvp(tangent, *ctx.saved_tensors)),
        "vmap": vmap,
    }
    methods = {name: staticmethod(member) for name, member in members.items() if member}
    return type("Custom", (torch.autograd.Function,), {**methods, "generate_vmap_rule": vmap is None}).apply


def rows(*shape):
    return (torch.randn(*(shape or (3, 4))),)


def outcomes(report):
    return {name: result.outcome for name, result in report.results.items()}


def source(blocker):
    """The blamed line's text."""
    file, _, line = blocker.where.rpartition(":")
    linecache.checkcache()
    return linecache.getline(file, int(line)).strip()


def pasted(fix, model, work):
    """Run a fix's code with `work` in its hole. `work` is given the names of that code which it asks for."""
    hole, statement = "...  # run the transform here", "result = work(*map(globals().get, wanted))"
    code = fix.code.replace(hole, statement) if hole in fix.code else f"{fix.code}\n{statement}"
    namespace = {"__name__": "pasted", "model": model, "work": work, "wanted": inspect.signature(work).parameters}
    exec(code, namespace)
    return namespace["result"]
