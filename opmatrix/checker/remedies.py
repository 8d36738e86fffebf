"""The changes that `check` knows to try: when each is worth it, how it is applied, and the code that does the same."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from opmatrix.checker.findings import Blocker
from opmatrix.checker.subject import Setup, Subject
from opmatrix.internals.instruments import BATCH_NORM_CLASS, is_batch_norm

_PASS_BUFFERS = """\
buffers = {{name: buffer for name, buffer in {model}.named_buffers() if name.rpartition(".")[2] in {names}}}

def call(parameters, buffers, *args, **kwargs):  # transform this, in place of {model}
    buffers = {{name: buffer.clone() for name, buffer in buffers.items()}}
    return torch.func.functional_call({model}, (parameters, buffers), args, kwargs)

def for_each_sample(batch_size):  # under vmap, pass these as the buffers, with in_dims 0
    return {{name: buffer.expand(batch_size, *buffer.shape) for name, buffer in buffers.items()}}"""
_RANDOMNESS = """\
vmap = functools.partial(torch.func.vmap, randomness="{mode}")  # use this in place of torch.func.vmap"""
_JACOBIAN_RANDOMNESS = """
jacfwd = functools.partial(torch.func.jacfwd, randomness="same")  # the Hessian is jacfwd(torch.func.jacrev(f))"""


class Code(NamedTuple):
    statements: str = ""
    imports: str = ""
    context: str = ""


@dataclass(frozen=True)
class Remedy:
    name: str
    group: str
    """Remedies of one group are alternatives."""
    title: str
    changes: str
    code: Code
    apply: Callable[[Setup], Setup]


def _preparing(prepare: Callable[[nn.Module], object]) -> Callable[[Setup], Setup]:
    return lambda setup: replace(setup, prepare=(*setup.prepare, prepare))


def _randomness(mode: str, jacobians: bool) -> Remedy:
    changes = "Each sample draws its own random numbers." if mode == "different" else "All samples share one draw."
    code = Code(_RANDOMNESS.format(mode=mode) + _JACOBIAN_RANDOMNESS * jacobians, "import functools")
    title = f'pass randomness="{mode}"'
    return Remedy(f"randomness_{mode}", "randomness", title, changes, code, lambda old: replace(old, randomness=mode))


def _math_attention() -> Remedy:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return Remedy(
        "math_attention",
        "attention",
        "use the math attention backend",
        "Attention builds its whole score matrix, which takes more time and memory on long sequences.",
        Code(imports="from torch.nn.attention import SDPBackend, sdpa_kernel", context="sdpa_kernel(SDPBackend.MATH)"),
        lambda setup: replace(setup, contexts=(*setup.contexts, lambda: sdpa_kernel(SDPBackend.MATH))),
    )


_NO_FAST_PATH = Remedy(
    "no_fast_path",
    "fast path",
    "turn off the transformer fast path",
    "Transformer layers in eval mode run unfused, and slower, throughout the process.",
    Code("torch.backends.mha.set_fastpath_enabled(False)"),
    _preparing(lambda _: torch.backends.mha.set_fastpath_enabled(False)),
)
_NO_MKLDNN = Remedy(
    "no_mkldnn",
    "mkldnn",
    "turn off mkldnn",
    "Convolutions and recurrent layers on the CPU use slower kernels throughout the process.",
    Code("torch.backends.mkldnn.enabled = False"),
    _preparing(lambda _: setattr(torch.backends.mkldnn, "enabled", False)),
)


def _variables(subject: Subject, holds: Callable[[nn.Module], bool]) -> list[str]:
    """What the user's code calls the outermost modules with such a layer inside."""
    names = [name for name, root in subject.places.roots.items() if any(map(holds, root.modules()))]
    return [name if re.fullmatch(r"[A-Za-z_]\w*(\[\d+\])*", name) and name != "self" else "model" for name in names]


def _pass_buffers(subject: Subject, names: frozenset[str]) -> Remedy:
    models = _variables(subject, lambda layer: any(name in names for name, _ in layer.named_buffers(recurse=False)))
    listed = "{" + ", ".join(f'"{name}"' for name in sorted(names)) + "}"
    others = f"\n# and likewise for {', '.join(models[1:])}" if models[1:] else ""
    return Remedy(
        "pass_buffers",
        "state",
        "pass the buffers as arguments",
        "Updates go to copies of the buffers, so the model's own, such as running statistics, stay as they are.",
        Code(_PASS_BUFFERS.format(model=models[0], names=listed) + others),
        lambda setup: replace(setup, passed_buffers=setup.passed_buffers | names),
    )


def _freeze(model: nn.Module) -> None:
    for layer in filter(is_batch_norm, model.modules()):
        layer.eval()


def _batch_norm(subject: Subject) -> Iterator[Remedy]:
    models = _variables(subject, is_batch_norm)
    yield Remedy(
        "replace_batch_norm",
        "state",
        "drop batch norm's running statistics",
        "Batch norm loses its running statistics for good, and uses those of the batch in eval mode too.",
        Code("\n".join(f"torch.func.replace_all_batch_norm_modules_({model})" for model in models)),
        _preparing(torch.func.replace_all_batch_norm_modules_),
    )
    loop = "for layer in {}.modules():\n    if isinstance(layer, " + BATCH_NORM_CLASS + "):\n        layer.eval()"
    yield Remedy(
        "freeze_batch_norm",
        "state",
        "put batch norm in eval mode",
        "Batch norm uses its running statistics and stops updating them, so the outputs change.",
        Code("\n".join(map(loop.format, models))),
        _preparing(_freeze),
    )


def remedies_for(blocker: Blocker, subject: Subject, setup: Setup, jacobians: bool) -> Iterator[Remedy]:
    """What may help against a blocker that appeared with `setup`."""
    clues = f"{blocker.operator} {blocker.kernel} {blocker.message}"
    if blocker.cause == "randomness" and setup.randomness != "same":
        yield _randomness("different" if setup.randomness == "error" else "same", jacobians)
    if blocker.cause == "fast_path":
        yield _NO_FAST_PATH
    if "scaled_dot_product" in clues:
        yield _math_attention()
    if "mkldnn" in clues:
        yield _NO_MKLDNN
    blamed = [subject.places.modules[name] for name in blocker.modules]
    buffers = frozenset(name for module in blamed for name, _ in module.named_buffers(recurse=False))
    if blocker.cause == "mutation" and buffers:
        yield _pass_buffers(subject, buffers | setup.passed_buffers)
    if any(map(is_batch_norm, blamed)):
        yield from _batch_norm(subject)


def as_code(remedies: list[Remedy]) -> str:
    codes = [remedy.code for remedy in remedies]
    imports = sorted(
        {"import torch", *(code.imports for code in codes if code.imports)}, key=lambda line: (line[0] == "f", line)
    )
    blocks = ["\n".join(imports), *(code.statements for code in codes if code.statements)]
    if contexts := [code.context for code in codes if code.context]:
        blocks.append(f"with {', '.join(contexts)}:\n    ...  # run the transform here")
    return "\n\n".join(blocks)
