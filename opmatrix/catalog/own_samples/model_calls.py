"""Further samples for rows that have some: calls that are common in models, but that PyTorch's samples leave out.

A trace of the shipped models cannot supply these. It sees no module's arguments, and those models run in one memory
format and on one kind of batch.
"""

from collections.abc import Callable
from typing import Any

import torch

from opmatrix.catalog.own_samples import Make, MakeCalls, SampleArguments, call

MakeModuleCalls = Callable[[Make], list[tuple[SampleArguments, SampleArguments]]]
"""Each sample is the constructor's arguments, and then those of `forward`."""
_IGNORED = -100


def _image(make: Make) -> torch.Tensor:
    return make.channels_last(2, 4, 4, 3)


def _attention(make: Make) -> list[SampleArguments]:
    def heads(key_heads: int = 2) -> tuple[torch.Tensor, ...]:
        return make(2, 2, 3, 4), make(2, key_heads, 3, 4), make(2, key_heads, 3, 4)

    return [
        call(*heads(), attn_mask=~make.padding(2, 3)[:, None, None]),
        call(*heads(), is_causal=True),
        call(*heads(key_heads=1), enable_gqa=True),
    ]


def _attention_without_weights(make: Make) -> list[SampleArguments]:
    """As the transformer layers call it."""
    inputs, projection = [make(3, 2, 4) for _ in range(3)], (make(12, 4), make(12))
    return [call(*inputs, 4, 2, *projection, None, None, False, 0.0, make(4, 4), make(4), need_weights=False)]


def _padded_labels(make: Make) -> torch.Tensor:
    return torch.cat([make.indices(4, 3), make.exactly([_IGNORED])])


def _ctc(make: Make) -> list[SampleArguments]:
    return [call(make(4, 2, 3).log_softmax(-1), 1 + make.indices(2, 2, 2), (4, 4), (2, 1))]


_FUNCTIONAL: dict[str, MakeCalls] = {
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _attention_without_weights,
    # Channels-last activations
    "conv2d": lambda make: [call(_image(make), make.channels_last(2, 4, 2, 2), make(2), padding=1)],
    "conv3d": lambda make: [call(make.channels_last(1, 2, 3, 2, 3), make(2, 2, 2, 2, 2))],
    "conv_transpose2d": lambda make: [call(_image(make), make(4, 2, 2, 2), stride=2)],
    "batch_norm": lambda make: [
        call(_image(make), make.constant(4), make.constant(4), make(4), make(4)),
        call(_image(make), None, None, make(4), make(4), training=True),
    ],
    "group_norm": lambda make: [call(_image(make), 2, make(4), make(4))],
    "instance_norm": lambda make: [call(_image(make), weight=make(4), bias=make(4))],
    "max_pool2d": lambda make: [call(_image(make), 3, 2, 1)],
    "avg_pool2d": lambda make: [call(_image(make), 2)],
    "adaptive_avg_pool2d": lambda make: [call(_image(make), 1), call(_image(make), 2)],
    "adaptive_max_pool2d": lambda make: [call(_image(make), 2)],
    "interpolate": lambda make: [call(_image(make), scale_factor=2.0, mode=mode) for mode in ("nearest", "bilinear")],
    "pixel_shuffle": lambda make: [call(_image(make), 2)],
    "pad": lambda make: [call(_image(make), (1, 1, 1, 1), mode) for mode in ("constant", "reflect")],
    "grid_sample": lambda make: [call(_image(make), make.uniform(2, 2, 2, 2, low=-0.9), align_corners=False)],
    # Padded batches, and lengths as Python ints
    "cross_entropy": lambda make: [
        call(make(4, 4), _padded_labels(make)),
        call(make(4, 4), _padded_labels(make), label_smoothing=0.1),
    ],
    "ctc_loss": _ctc,
    "embedding_bag": lambda make: [call(make.indices(5, 2, 3), make(5, 3), padding_idx=0)],
}
FUNCTIONS: dict[str, MakeCalls] = {
    **{f"nn.functional.{name}": calls for name, calls in _FUNCTIONAL.items()},
    "cdist": lambda make: [call(make(3, 2), make(26, 2))],  # above 25 rows, it multiplies matrices
    "bincount": lambda make: [call(make.indices(50, 3))],  # so few values that the samples' maxima differ
    # The source has another shape than the input, as when image features are put among a text's embeddings.
    "masked_scatter": lambda make: [call(make(2, 3), make.padding(2, 3), make(7))],
    "linalg.lstsq": lambda make: [call(make(4, 2), make(4)), call(make(4, 2), make(4, 3))],
}


def _multihead_attention(make: Make) -> list[tuple[SampleArguments, SampleArguments]]:
    def attend(**keywords: Any) -> tuple[SampleArguments, SampleArguments]:
        return call(4, 2, batch_first=True), call(make(2, 3, 4), make(2, 3, 4), make(2, 3, 4), **keywords)

    return [
        attend(need_weights=False),
        attend(need_weights=False, key_padding_mask=make.padding(2, 3)),
        attend(key_padding_mask=make.padding(2, 3), attn_mask=make.causal(3)),
    ]


def _transformer_layer(**keywords: Any) -> SampleArguments:
    return call(4, 2, dim_feedforward=4, dropout=0.0, batch_first=True, **keywords)


def _encoder(make: Make) -> list[tuple[SampleArguments, SampleArguments]]:
    layer = torch.nn.TransformerEncoderLayer(*_transformer_layer().args, **_transformer_layer().kwargs)
    return [(call(layer, 1), call(make(2, 3, 4), src_key_padding_mask=make.padding(2, 3)))]


def _recurrent(make: Make) -> list[tuple[SampleArguments, SampleArguments]]:
    return [(call(2, 2, num_layers=2, batch_first=True), call(make(2, 3, 2)))]


MODULES: dict[str, MakeModuleCalls] = {
    "nn.MultiheadAttention": _multihead_attention,
    "nn.TransformerEncoderLayer": lambda make: [
        (
            _transformer_layer(norm_first=True, activation="gelu"),
            call(make(2, 3, 4), src_key_padding_mask=make.padding(2, 3)),
        )
    ],
    "nn.TransformerDecoderLayer": lambda make: [
        (
            _transformer_layer(),
            call(make(2, 3, 4), make(2, 2, 4), tgt_mask=make.causal(3), memory_key_padding_mask=make.padding(2, 2)),
        )
    ],
    "nn.TransformerEncoder": _encoder,
    **dict.fromkeys(("nn.LSTM", "nn.GRU", "nn.RNN"), _recurrent),
    "nn.Conv2d": lambda make: [(call(4, 2, 3, padding=1), call(_image(make)))],
    "nn.BatchNorm2d": lambda make: [(call(4), call(_image(make)))],
    "nn.GroupNorm": lambda make: [(call(2, 4), call(_image(make)))],
    "nn.MaxPool2d": lambda make: [(call(3, 2, 1), call(_image(make)))],
    "nn.Embedding": lambda make: [(call(5, 3, padding_idx=0), call(make.indices(5, 2, 3)))],
    "nn.CrossEntropyLoss": lambda make: [(call(), call(make(4, 4), _padded_labels(make)))],
    "nn.CTCLoss": lambda make: [(call(), arguments) for arguments in _ctc(make)],
}
