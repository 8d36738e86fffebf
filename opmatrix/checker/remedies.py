"""The changes that `check` knows to try: when each is worth it, how it is applied, and the code that does the same."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from opmatrix.checker.checked import CheckedModel, Setup
from opmatrix.checker.findings import Blocker
from opmatrix.checker.patching import patched
from opmatrix.internals.instruments import BATCH_NORM_CLASS, NOISE_FUNCTION, is_batch_norm, set_backend_flag
from opmatrix.model.advice import advise
from opmatrix.model.causes import Cause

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
_NORMAL_FAMILIES = ("normal", "multivariate_normal", "lowrank_multivariate_normal", "studentT")
_NOISE = f"""\
def standard_normal(shape, dtype, device):  # torch's own fills a tensor in place, which has no batch
    return torch.randn(shape, dtype=dtype, device=device)

for name in {_NORMAL_FAMILIES}:
    getattr(torch.distributions, name).{NOISE_FUNCTION} = standard_normal"""


class Snippet(NamedTuple):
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
    code: Snippet
    apply: Callable[[Setup], Setup]
    changes_meaning: bool = False


def _preparing(prepare: Callable[[nn.Module], object]) -> Callable[[Setup], Setup]:
    return lambda setup: replace(setup, prepare=(*setup.prepare, prepare))


def _within(context: Callable[[], Any]) -> Callable[[Setup], Setup]:
    return lambda setup: replace(setup, contexts=(*setup.contexts, context))


def _randomness(mode: str, jacobians: bool) -> Remedy:
    same = mode == "same"
    changes = "Every sample gets the same noise." if same else "Each sample draws its own random numbers."
    code = Snippet(_RANDOMNESS.format(mode=mode) + _JACOBIAN_RANDOMNESS * jacobians, "import functools")
    title = f'pass randomness="{mode}"'
    return Remedy(
        f"randomness_{mode}", "randomness", title, changes, code, lambda old: replace(old, randomness=mode), same
    )


def _only_math_attention(model: nn.Module) -> None:
    for backend in ("flash", "mem_efficient", "cudnn", "math"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(backend == "math")


@contextlib.contextmanager
def _noise_out_of_place() -> Iterator[None]:
    def standard_normal(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    with contextlib.ExitStack() as stack:
        for name in _NORMAL_FAMILIES:
            stack.enter_context(patched(getattr(torch.distributions, name), NOISE_FUNCTION, standard_normal))
        yield


_NOISE_OUT_OF_PLACE = Remedy(
    "noise_out_of_place",
    "noise",
    "draw the noise of rsample out of place",
    "Normal distributions draw with torch.randn throughout the process.",
    Snippet(_NOISE),
    _within(_noise_out_of_place),
)
_MATH_ATTENTION = Remedy(
    "math_attention",
    "attention",
    "use the math attention backend",
    "Attention builds its whole score matrix, which takes more time and memory on long sequences.",
    Snippet(imports="from torch.nn.attention import SDPBackend, sdpa_kernel", context="sdpa_kernel(SDPBackend.MATH)"),
    _preparing(_only_math_attention),
)
POLYFILL = Remedy(
    "polyfill",
    "polyfill",
    "use opmatrix.polyfill()",
    "Under a transform, the rules run in place of torch's own code, which can take more memory.",
    Snippet(imports="import opmatrix", context="opmatrix.polyfill()"),
    lambda setup: replace(setup, rules=(*setup.rules, "default")),
)
_STATIC_BRANCHES = Remedy(
    "static_branches",
    "branches",
    "use opmatrix.polyfill() with its opt-in rule static_branches",
    "Under a transform torch.compiler.is_compiling() is true, so libraries skip checks that read tensors' values.",
    Snippet(imports="import opmatrix", context='opmatrix.polyfill("default", "static_branches")'),
    lambda setup: replace(setup, rules=(*setup.rules, "static_branches")),
)
_NO_FAST_PATH = Remedy(
    "no_fast_path",
    "fast path",
    "turn off the transformer fast path",
    "Transformer layers in eval mode run unfused, and slower, throughout the process.",
    Snippet("torch.backends.mha.set_fastpath_enabled(False)"),
    _preparing(lambda _: torch.backends.mha.set_fastpath_enabled(False)),
)
_NO_MKLDNN = Remedy(
    "no_mkldnn",
    "mkldnn",
    "turn off mkldnn",
    "Convolutions and recurrent layers on the CPU use slower kernels throughout the process.",
    Snippet("torch.backends.mkldnn.enabled = False"),
    _preparing(lambda _: set_backend_flag(torch.backends.mkldnn, "enabled", False)),
)
_NO_CUDNN = Remedy(
    "no_cudnn",
    "cudnn",
    "turn off cuDNN",
    "Convolutions and recurrent layers on CUDA use slower kernels throughout the process.",
    Snippet("torch.backends.cudnn.enabled = False"),
    _preparing(lambda _: set_backend_flag(torch.backends.cudnn, "enabled", False)),
)


def _variables(checked: CheckedModel, holds: Callable[[nn.Module], bool], inside: bool = True) -> list[str]:
    """What the user's code calls the outermost modules with such a layer inside."""
    names = [
        name for name, root in checked.places.roots.items() if any(map(holds, root.modules() if inside else [root]))
    ]
    return [name if re.fullmatch(r"[A-Za-z_]\w*(\[\d+\])*", name) and name != "self" else "model" for name in names]


def _pass_buffers(checked: CheckedModel, names: frozenset[str]) -> Remedy:
    models = _variables(checked, lambda layer: any(name in names for name, _ in layer.named_buffers(recurse=False)))
    listed = "{" + ", ".join(f'"{name}"' for name in sorted(names)) + "}"
    others = f"\n# and likewise for {', '.join(models[1:])}" if models[1:] else ""
    return Remedy(
        "pass_buffers",
        "state",
        "pass the buffers as arguments",
        "Updates go to copies of the buffers, so the model's own, such as running statistics, stay as they are.",
        Snippet(_PASS_BUFFERS.format(model=models[0], names=listed) + others),
        lambda setup: replace(setup, passed_buffers=setup.passed_buffers | names),
    )


def _library_switch(checked: CheckedModel, name: str, method: str, title: str, changes: str) -> Iterator[Remedy]:
    """A method of Hugging Face's models, which their wrappers such as PEFT's pass on."""
    if models := _variables(checked, lambda layer: hasattr(layer, method), inside=False):

        def prepare(_: nn.Module) -> None:
            for root in checked.places.roots.values():
                getattr(root, method, int)()

        yield Remedy(
            name,
            name,
            title,
            changes,
            Snippet("\n".join(f"{model}.{method}()" for model in models)),
            _preparing(prepare),
        )


def _freeze(model: nn.Module) -> None:
    for layer in filter(is_batch_norm, model.modules()):
        layer.eval()


def _batch_norm(checked: CheckedModel) -> Iterator[Remedy]:
    models = _variables(checked, is_batch_norm)
    yield Remedy(
        "replace_batch_norm",
        "state",
        "drop batch norm's running statistics",
        "Batch norm loses its running statistics for good, and uses those of the batch in eval mode too.",
        Snippet("\n".join(f"torch.func.replace_all_batch_norm_modules_({model})" for model in models)),
        _preparing(torch.func.replace_all_batch_norm_modules_),
        changes_meaning=True,
    )
    loop = "for layer in {}.modules():\n    if isinstance(layer, " + BATCH_NORM_CLASS + "):\n        layer.eval()"
    yield Remedy(
        "freeze_batch_norm",
        "state",
        "put batch norm in eval mode",
        "Batch norm uses its running statistics and stops updating them, so the outputs change.",
        Snippet("\n".join(map(loop.format, models))),
        _preparing(_freeze),
        changes_meaning=True,
    )


def remedies_for(blocker: Blocker, checked: CheckedModel, setup: Setup, jacobians: bool) -> Iterator[Remedy]:
    """What may help against a blocker that appeared with `setup`."""
    clues = f"{blocker.operator} {blocker.kernel}"
    blamed = [checked.places.modules[name] for name in blocker.modules]
    if blocker.cause is Cause.RANDOMNESS and setup.randomness != "same":
        yield _randomness("different" if setup.randomness == "error" else "same", jacobians)
    if blocker.cause is Cause.RANDOMNESS and setup.randomness == "different" and blocker.operator == "normal_":
        yield _NOISE_OUT_OF_PLACE
    if blocker.cause is Cause.DATA_DEPENDENT and setup.rules:
        yield _STATIC_BRANCHES
    if blocker.cause is Cause.FAST_PATH:
        yield _NO_FAST_PATH
    if advise(blocker.message, cause=blocker.cause, kernel=blocker.kernel).topic == "cudnn":
        yield _NO_CUDNN
    if blocker.operator == "requires_grad_":
        changes = "Outside a transform, reentrant checkpointing of a frozen model then passes no gradients."
        title = "remove the hook that makes embeddings require gradients"
        yield from _library_switch(checked, "no_input_hook", "disable_input_require_grads", title, changes)
    if "scaled_dot_product" in clues:
        yield _MATH_ATTENTION
    if "mkldnn" in clues:
        yield _NO_MKLDNN
    buffers = frozenset(name for module in blamed for name, _ in module.named_buffers(recurse=False))
    if blocker.cause is Cause.MUTATION and buffers:
        yield _pass_buffers(checked, buffers | setup.passed_buffers)
    if any(map(is_batch_norm, blamed)):
        yield from _batch_norm(checked)


def _distinct(remedies: list[Remedy]) -> list[Remedy]:
    return [remedy for remedy in remedies if remedy is not POLYFILL or _STATIC_BRANCHES not in remedies]


def as_title(remedies: list[Remedy]) -> str:
    *others, last = (remedy.title for remedy in _distinct(remedies))
    title = " and ".join(filter(None, [", ".join(others), last]))
    return title[0].upper() + title[1:]


def as_code(remedies: list[Remedy]) -> str:
    codes = [remedy.code for remedy in _distinct(remedies)]
    imports = sorted(
        {"import torch", *(code.imports for code in codes if code.imports)}, key=lambda line: (line[0] == "f", line)
    )
    blocks = ["\n".join(imports), *(code.statements for code in codes if code.statements)]
    if contexts := [code.context for code in codes if code.context]:
        blocks.append(f"with {', '.join(contexts)}:\n    ...  # run the transform here")
    return "\n\n".join(blocks)
