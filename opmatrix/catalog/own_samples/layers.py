"""Neural-network operators, by the path below `torch`. Many are the builtins behind `torch.nn.functional`."""

import torch

from opmatrix.catalog.own_samples import Make, MakeCalls, SampleArguments, call, unary

# ATen's numbers for a loss's reduction.
_NONE, _MEAN = 0, 1


def _image(make: Make, dimensions: int) -> torch.Tensor:
    return make(2, 2, *(4, 3, 3)[:dimensions])


def _max_pool(dimensions: int) -> MakeCalls:
    return lambda make: [
        call(_image(make, dimensions), 2),
        call(_image(make, dimensions)[0], 2, stride=1, padding=1, ceil_mode=True),
    ]


def _adaptive_pool(dimensions: int) -> MakeCalls:
    return lambda make: [call(_image(make, dimensions), 2), call(_image(make, dimensions)[0], (3, 1, 2)[:dimensions])]


def _fractional_pool(dimensions: int) -> MakeCalls:
    return lambda make: [
        call(make(1, 2, *[4] * dimensions), 2, output_size=2, _random_samples=make.constant(1, 2, dimensions)),
        call(make(2, *[4] * dimensions), 2, output_ratio=(0.5,) * dimensions),
    ]


def _lp_pool(dimensions: int) -> MakeCalls:
    return lambda make: [
        call(make.uniform(2, 2, *[4] * dimensions, high=2), 2.0, 2),
        call(make.uniform(2, *[4] * dimensions, high=2), 3.0, 2, 1),
    ]


def _weights(make: Make, gates: int) -> list[torch.Tensor]:
    """The weights and biases of a recurrent layer with 4 inputs and 3 hidden units."""
    return [make(gates * 3, 4), make(gates * 3, 3), make(gates * 3), make(gates * 3)]


def _recurrent(gates: int, states: int = 1) -> MakeCalls:
    def layer(make: Make, train: bool) -> SampleArguments:
        hidden = [make(1, 2, 3) for _ in range(states)] if states > 1 else make(1, 2, 3)
        # has_biases, num_layers, dropout, train, bidirectional, batch_first
        return call(make(3, 2, 4), hidden, _weights(make, gates), True, 1, 0.0, train, False, False)

    return lambda make: [layer(make, train=True), layer(make, train=False)]


def _cell(gates: int, states: int = 1) -> MakeCalls:
    def step(make: Make, weights: int) -> SampleArguments:
        hidden = [make(2, 3) for _ in range(states)] if states > 1 else make(2, 3)
        return call(make(2, 4), hidden, *_weights(make, gates)[:weights])

    return lambda make: [step(make, weights=4), step(make, weights=2)]


def _dropout(make: Make) -> list[SampleArguments]:
    return [call(make(2, 3, 4), 0.5, True), call(make(3, 4), 0.5, False)]


def _normalisation(make: Make) -> list[SampleArguments]:
    # weight, bias, running_mean, running_var, whether to use the input's statistics, momentum, eps, cudnn_enabled
    return [
        call(make(2, 3, 4), make(3), make(3), make.constant(3), make.constant(3), training, 0.1, 1e-5, False)
        for training in (True, False)
    ] + [call(make(2, 3, 4), None, None, None, None, True, 0.1, 1e-5, False)]


def _convolution(make: Make) -> list[SampleArguments]:
    # stride, padding, dilation, transposed, output_padding, groups
    return [
        call(make(2, 2, 4, 3), make(3, 2, 2, 2), make(3), [1, 1], [1, 0], [1, 1], False, [0, 0], 1),
        call(make(1, 4, 3), make(4, 1, 2), None, [2], [0], [1], True, [1], 2),
    ]


def _near_integers(make: Make) -> torch.Tensor:
    """Values near whole numbers, and so far from the points where rounding jumps."""
    return make.uniform(2, 3, low=-0.1, high=0.1) + make.indices(7, 2, 3) - 3


def _channel_shuffle(make: Make) -> list[SampleArguments]:
    return [call(make(2, 4, 3), 2)]


_POOLING: dict[str, MakeCalls] = {
    **{f"max_pool{rank}d": _max_pool(rank) for rank in (1, 2, 3)},
    "max_pool1d_with_indices": _max_pool(1),
    "adaptive_max_pool1d": _adaptive_pool(1),
    **{f"nn.functional.max_pool{rank}d_with_indices": _max_pool(rank) for rank in (1, 2, 3)},
    **{f"nn.functional.adaptive_max_pool{rank}d_with_indices": _adaptive_pool(rank) for rank in (1, 2, 3)},
    **{f"nn.functional.fractional_max_pool{rank}d_with_indices": _fractional_pool(rank) for rank in (2, 3)},
    **{f"nn.functional.lp_pool{rank}d": _lp_pool(rank) for rank in (1, 2, 3)},
}
_RECURRENT: dict[str, MakeCalls] = {
    "lstm": _recurrent(gates=4, states=2),
    "gru": _recurrent(gates=3),
    "rnn_tanh": _recurrent(gates=1),
    "rnn_relu": _recurrent(gates=1),
    "lstm_cell": _cell(gates=4, states=2),
    "gru_cell": _cell(gates=3),
    "rnn_tanh_cell": _cell(gates=1),
    "rnn_relu_cell": _cell(gates=1),
}
_ACTIVATIONS: dict[str, MakeCalls] = {
    "relu": unary,
    "relu_": unary,
    "selu": lambda make: [call(make(2, 3))],
    "celu": lambda make: [call(make(2, 3)), call(make(3), 0.5)],
    "hardshrink": lambda make: [call(make(2, 3)), call(make(3), 0.2)],
    "threshold": lambda make: [call(make(2, 3), 0.1, 2.0)],
    "prelu": lambda make: [call(make(2, 3, 2), make(3)), call(make(3), make(1))],
    "rrelu": lambda make: [call(make(2, 3)), call(make(2, 3), training=True)],
    "nn.functional.hardtanh_": lambda make: [call(make(2, 3)), call(make(3), -0.5, 0.5)],
    "nn.functional.gumbel_softmax": lambda make: [call(make(2, 4)), call(make(3), hard=True)],
    **{
        f"{kind}dropout{suffix}": _dropout
        for kind in ("", "alpha_", "feature_", "feature_alpha_")
        for suffix in ("", "_")
    },
    "native_dropout": _dropout,
    "nn.functional.dropout1d": _dropout,
}
_LOSSES: dict[str, MakeCalls] = {
    "binary_cross_entropy_with_logits": lambda make: [
        call(make(2, 3), make.uniform(2, 3)),
        call(make(2, 3), make.uniform(2, 3), make.constant(3), make.constant(3), _NONE),
    ],
    "cosine_embedding_loss": lambda make: [call(make(3, 4), make(3, 4), make.signs(3), 0.1, _MEAN)],
    "hinge_embedding_loss": lambda make: [call(make(2, 3), make.signs(2, 3), 1.0, _MEAN)],
    "margin_ranking_loss": lambda make: [call(make(4), make(4), make.signs(4), 0.1, _NONE)],
    "triplet_margin_loss": lambda make: [call(make(3, 4), make(3, 4), make(3, 4), swap=swap) for swap in (False, True)],
    "kl_div": lambda make: [call(make(2, 3), make.uniform(2, 3)), call(make(3), make(3), _NONE, log_target=True)],
    "poisson_nll_loss": lambda make: [call(make(2, 3), make.uniform(2, 3), True, False, 1e-8, _MEAN)],
    "ctc_loss": lambda make: [call(make(4, 2, 3).log_softmax(-1), 1 + make.indices(2, 2, 2), [4, 4], [2, 1])],
}
_OTHERS: dict[str, MakeCalls] = {
    "batch_norm": _normalisation,
    "instance_norm": _normalisation,
    "batch_norm_update_stats": lambda make: [call(make(2, 3, 4), make.constant(3), make.constant(3), 0.1)],
    "_weight_norm": lambda make: [call(make(3, 4), make(3, 1), 0), call(make(2, 3, 4), make(1, 1, 4), 2)],
    "convolution": _convolution,
    "conv_tbc": lambda make: [
        call(make(4, 2, 3), make(2, 3, 2), make(2)),
        call(make(3, 1, 2), make(2, 2, 3), make(3), 1),
    ],
    "embedding": lambda make: [call(make(5, 3), make.indices(5, 2, 3)), call(make(5, 3), make.indices(5))],
    "embedding_bag": lambda make: [
        call(make(5, 3), make.indices(5, 4), make.exactly([0, 2]), mode=mode) for mode in (1, 2)
    ],
    "embedding_renorm_": lambda make: [call(make(5, 3), make.indices(5, 3), 1.0, 2.0)],
    # interpolation_mode, padding_mode, align_corners
    "grid_sampler": lambda make: [
        call(make(1, 2, 3, 4), make.uniform(1, 2, 2, 2, low=-0.9), 0, 0, False),
        call(make(1, 1, 2, 3, 2), make.uniform(1, 1, 2, 2, 3, low=-0.9), 0, 1, True),
    ],
    "affine_grid_generator": lambda make: [call(make(2, 2, 3), [2, 1, 3, 4], False)],
    "nn.functional.affine_grid": lambda make: [
        call(make(2, 2, 3), [2, 1, 3, 4], align_corners=False),
        call(make(1, 3, 4), [1, 1, 2, 2, 3], align_corners=True),
    ],
    "nn.functional.fold": lambda make: [call(make(2, 8, 6), (3, 4), 2), call(make(4, 4), (4, 4), 2, stride=2)],
    "nn.functional.upsample": lambda make: [
        call(make(1, 2, 3, 3), scale_factor=2),
        call(make(2, 1, 3, 4), size=(4, 5)),
    ],
    "native_channel_shuffle": _channel_shuffle,
    "nn.functional.native_channel_shuffle": _channel_shuffle,
    "fake_quantize_per_tensor_affine": lambda make: [call(_near_integers(make), 1.0, 0, -2, 2)],
    "fake_quantize_per_channel_affine": lambda make: [
        call(_near_integers(make), make.exactly([1.0, 0.5, 1.0]), make.exactly([0, 1, 0], torch.int32), 1, -2, 2)
    ],
}

SAMPLES = _POOLING | _RECURRENT | _ACTIVATIONS | _LOSSES | _OTHERS
