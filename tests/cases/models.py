"""Tiny real architectures for `opmatrix check` and `opmatrix trace`; nothing is downloaded.

Each function returns (module, args, kwargs) with a leading batch dimension. EXPECTED holds the outcomes of
per_sample_grad, jvp and hvp with respect to the parameters, with vmap's default randomness, on torch 2.13.0 (x86-64 CPU)
and transformers 5.27.1.
"""

import torch
import transformers as hf
from torch import nn

EXPECTED = {
    "gpt2_train": ("raises", "works", "works"),  # dropout is random, and selects the plain attention kernel
    "gpt2_eval": ("fallback", "raises", "raises"),  # the fused attention kernel
    "gpt2_masked": ("raises", "raises", "raises"),  # also branches on the mask's values
    "vit": ("fallback", "raises", "raises"),
    "resnet_train": ("raises", "raises", "raises"),  # batch norm writes to its buffers
    "resnet_eval": ("works", "works", "works"),
    "lstm": ("fallback", "raises", "raises"),  # turning mkldnn off mends jvp and breaks per_sample_grad
    "encoder_layer": ("fallback", "raises", "raises"),  # jvp takes a fast path that a TorchFunctionMode turns off
}


def _gpt2():
    config = hf.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2
    )
    tokens = torch.randint(3, 50, (3, 6))
    return hf.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def _resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    inputs = {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 1, 0])}
    return hf.ResNetForImageClassification(config), inputs


def gpt2_train():
    model, inputs = _gpt2()
    return model.train(), (), inputs


def gpt2_eval():
    model, inputs = _gpt2()
    return model.eval(), (), inputs


def gpt2_masked():
    model, inputs = _gpt2()
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2, [1] * 5 + [0]])
    return model.eval(), (), {**inputs, "attention_mask": mask}


def vit():
    config = hf.ViTConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32, image_size=16, patch_size=8
    )
    inputs = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 0])}
    return hf.ViTForImageClassification(config).eval(), (), inputs


def resnet_train():
    model, inputs = _resnet()
    return model.train(), (), inputs


def resnet_eval():
    model, inputs = _resnet()
    return model.eval(), (), inputs


def lstm():
    return nn.LSTM(8, 8, num_layers=2, batch_first=True), (torch.randn(3, 5, 8),), {}


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), (torch.randn(3, 5, 16),), {}
