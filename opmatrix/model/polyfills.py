"""What each polyfill rule is for. The rules themselves need torch, and lie in `opmatrix/polyfills/`."""

from collections.abc import Iterable
from typing import NamedTuple

from opmatrix.system.errors import OpmatrixError, suggest_choices

_MEASURED = ("2.13.0", "cpu")
"""Every rule's case fails on this release and device."""


class RuleDescription(NamedTuple):
    name: str
    family: str
    failure: str
    """What goes wrong without the rule."""
    opt_in: bool = False

    @property
    def source(self) -> str:
        return f"opmatrix/polyfills/{self.family}.py"

    def needed_on(self, version: str, device: str) -> bool | None:
        """None where only running the rule's case can tell."""
        return True if (version.partition("+")[0], device) == _MEASURED else None


_FAILURES = {
    "transformers": {
        "attention": "The fused attention kernels have no forward mode and no second derivative, and can fall back.",
        "attention_fast_path": "The inference fast path of the attention layers has no derivatives or batching rule.",
        "causal_hint": "The transformer stacks read their mask's values to see whether it is causal.",
    },
    "recurrent": {
        "recurrent": "LSTM, GRU, RNN and their cells have no batching rule, and the fused LSTM has no forward mode.",
    },
    "sampling": {
        "grid_sample": "grid_sample has no forward mode or no second derivative.",
        "affine_grid": "affine_grid has no batching rule.",
        "interpolate": "interpolate falls back in the modes nearest-exact and lanczos.",
    },
    "norms": {
        "layer_norm": "The forward formula of layer_norm has wrong derivatives, and so has its third order.",
        "batch_norm": "The forward formula of batch and instance norm has wrong derivatives.",
        "running_statistics": "Batch and instance norm write to their buffers in training, which transforms refuse.",
        "group_norm": "group_norm raises for a channels-last input, or gives the wrong dtype under mixed precision.",
        "native_group_norm": "The backward of native_group_norm raises when only a moment's cotangent is batched.",
        "weight_norm": "The fused weight norm has no batching rule and no forward mode.",
    },
    "embeddings": {
        "embedding_bag": "embedding_bag has no batching rule, no forward mode and no second derivative.",
        "embedding_max_norm": "The max_norm of an embedding falls back.",
    },
    "distances": {
        "cdist": "cdist has no forward mode and no second derivative.",
        "cdist_backward": "The backward of cdist is wrong when only the cotangent is batched, as in jacrev.",
        "pdist": "pdist has no batching rule and no forward mode.",
    },
    "losses": {
        "mse_loss": "mse_loss raises at second order with a constant target, and under two levels of vmap.",
        "huber_loss": "The backward of huber_loss has no forward mode.",
        "smooth_l1_loss": "smooth_l1_loss raises under two levels of vmap that map over different arguments.",
        "soft_margin_loss": "soft_margin_loss falls back, and its backward has no forward mode.",
        "binary_cross_entropy": "The tangent of binary_cross_entropy by its target has no backward.",
        "margin_losses": "multi_margin_loss and multilabel_margin_loss fall back, and have no forward mode.",
        "cross_entropy": "cross_entropy with label smoothing raises when only its target is batched.",
        "linear_cross_entropy": "The chunked linear_cross_entropy raises in reverse mode, and its tangent is zero.",
    },
    "ctc": {"ctc_loss": "ctc_loss has no batching rule, no forward mode and no second derivative."},
    "layouts": {
        "channels_last": "A cast to channels-last raises under vmap.",
        "strided_bias": "When the batch of a bias is not its first dimension, attention cannot view what linear gives.",
        "autocast": "Under vmap and autocast, linear, convolutions and matrix products give the wrong dtype.",
    },
    "linalg": {
        "det": "det has wrong second derivatives, or a wrong tangent at a singular matrix.",
        "slogdet": "Second derivatives of slogdet and logdet are wrong in forward mode.",
        "solve": "Second derivatives of solve and tensorsolve are wrong in forward mode.",
        "solve_shapes": "Under vmap, solve mistakes matrices for vectors when sizes coincide.",
        "triangular_solve": "The tangent of triangular_solve is wrong with transpose or unitriangular.",
        "cholesky_solve": "The tangent of cholesky_inverse is wrong, and for some shapes that of cholesky_solve.",
        "cholesky": "torch.cholesky has no forward mode.",
        "householder": "ormqr has no forward mode, and householder_product can have wrong second derivatives.",
        "matrix_rank": "matrix_rank raises when only its tolerance is batched.",
        "batched_linalg": "linalg.lu, ormqr and ldl_solve have no batching rule.",
    },
    "products": {
        "cumprod": "Second derivatives of cumprod are wrong at a zero.",
        "scatter_product": "The product of scatter_reduce has a zero tangent, and its backward raises under vmap.",
        "index_reduce": "index_reduce has no batching rule and no forward mode.",
    },
    "indexing": {
        "take_and_put": "take and put have no batching rule.",
        "index_fill": "index_fill is wrong when only its value is batched.",
        "masked_fill": "masked_fill with a tensor for its value falls back.",
        "masked_scatter": "masked_scatter has no batching rule.",
        "index_select": "index_select with a 0-d index is wrong under vmap.",
        "select_scatter": "The gradient of a batched select_scatter is wrong.",
        "unfold": "The backward of unfold has no batching rule.",
        "split_points": "tensor_split and narrow raise when a tensor says where to cut.",
        "repeat_interleave": "repeat_interleave falls back when its repeats are batched.",
    },
    "in_place": {"in_place": "Many in-place operators, such as clamp_, addcmul_ and tril_, have no batching rule."},
    "pooling": {
        "max_unpool": "Unpooling has no batching rule.",
        "global_average_pool": "Pooling a channels-last input to one pixel falls back.",
        "fractional_max_pool": "Fractional pooling has no batching rule.",
    },
    "pointwise": {
        "special_functions": "The orthogonal polynomials, airy_ai and log_ndtr have no batching rule.",
        "glu": "The forward formula of glu has no batching rule and no forward mode.",
        "hardsigmoid": "hardsigmoid has no second derivative.",
        "sinc": "The second derivative of sinc is NaN at zero.",
        "large_arguments": "Second derivatives of mish and logaddexp are NaN for large arguments.",
        "complex_power": "The tangent of a real number to a complex power is wrong.",
        "tangent_dtype": "A tangent can have another dtype than its primal, as for a 0-d tensor times a number.",
        "step_functions": "floor_divide and heaviside raise, although their derivative is zero between the steps.",
    },
    "composites": {
        "composites": "Composite operators such as kl_div, isclose, stft and column_stack fall back or raise.",
        "view_copies": "t_copy, permute_copy and other copies of views fall back.",
        "argument_checks": "gaussian_nll_loss, cov and istft check their arguments' values, which raises under vmap.",
        "bilinear": "bilinear has no batching rule.",
        "conv_tbc": "conv_tbc has no batching rule and no forward mode.",
        "renorm": "renorm has no batching rule.",
    },
    "counting": {
        "bincount": "bincount has no batching rule.",
        "histc": "histc has no batching rule.",
        "isin": "isin falls back when its test elements are batched.",
        "searchsorted": "searchsorted falls back when it looks for a number.",
    },
    "randomness": {
        "noise_for_shared_input": "gumbel_softmax raises when samples share their logits and draw their own noise.",
        "rrelu": "rrelu raises under vmap.",
    },
    "libraries": {
        "checkpoint": "Activation checkpointing raises under torch.func's transforms.",
        "static_branches": "Libraries branch on tensors' values unless torch.compiler.is_compiling() is true.",
    },
}
_OPT_IN = ("static_branches",)

RULES = {
    name: RuleDescription(name, family, failure, name in _OPT_IN)
    for family, failures in _FAILURES.items()
    for name, failure in failures.items()
}
DEFAULT_RULES = tuple(name for name, rule in RULES.items() if not rule.opt_in)


def select_rules(names: Iterable[str]) -> tuple[str, ...]:
    """Takes names of rules and families, and "default". An opt-in rule is selected only by its own name."""
    chosen: set[str] = set()
    for name in tuple(names) or ("default",):
        if not isinstance(name, str):
            raise OpmatrixError(
                f"polyfill() takes names of rules, not a {type(name).__name__}. "
                'Write polyfill("attention", "recurrent"), or @polyfill() with its parentheses.'
            )
        found = {rule for rule in DEFAULT_RULES if name in ("default", RULES[rule].family)} | (RULES.keys() & {name})
        if not found:
            choices = dict.fromkeys(("default", *_FAILURES, *RULES))
            raise OpmatrixError(f"unknown polyfill rule {name!r}.{suggest_choices(name, choices)}")
        chosen |= found
    return tuple(name for name in RULES if name in chosen)
