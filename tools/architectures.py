"""Write the ranking behind `--usage models`: `python -m tools.architectures`.

It traces one forward and backward pass of each architecture, in a tiny configuration with random weights, so nothing
is downloaded. The calls' forms go into a second file beside the ranking. It needs the `models` extra.
"""

import sys
import tempfile
from collections import Counter
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec
import numpy
import torch

from opmatrix.internals.tensors import tensors_in
from opmatrix.model.forms import ShippedForm
from opmatrix.model.names import is_metadata
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.rankings.sources import MODELS_PATH, Architecture, ModelsRanking
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import write_atomically
from opmatrix.system.terminal import progress
from opmatrix.system.text import json_text
from opmatrix.tracer.database import read_usage
from opmatrix.tracer.tracing import trace

SCHEMA = 1
LIBRARIES = ("torch", "transformers", "diffusers")


class Recipe(NamedTuple):
    field: str
    model: str
    """A class of transformers, diffusers or torch.nn, by its full name."""
    config: dict[str, Any]
    inputs: dict[str, Any]


def recipes() -> dict[str, Recipe]:
    def hf(field: str, model: str, inputs: dict[str, Any], **config: Any) -> Recipe:
        return Recipe(field, f"transformers.{model}", config, inputs)

    def diffusion(model: str, inputs: dict[str, Any], **config: Any) -> Recipe:
        return Recipe("diffusion", f"diffusers.{model}", config, inputs)

    def recurrent(model: str) -> Recipe:
        config = {"input_size": 8, "hidden_size": 8, "num_layers": 2, "batch_first": True}
        return Recipe("recurrent", f"torch.nn.{model}", config, {"input": torch.randn(2, 6, 8)})

    tokens = torch.randint(3, 60, (2, 8))
    text = {"input_ids": tokens, "attention_mask": torch.tensor([[1] * 8, [1] * 6 + [0] * 2]), "labels": tokens}
    plain_text = {"input_ids": tokens, "labels": tokens}
    pixels = {"pixel_values": torch.randn(2, 3, 32, 32)}
    image = {**pixels, "labels": torch.tensor([0, 1])}
    audio = {"input_values": torch.randn(2, 400), "labels": tokens[:, :4]}
    steps, latents, prompt = torch.tensor([1, 5]), torch.randn(2, 4, 8, 8), torch.randn(2, 6, 16)

    ids = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    small = {"hidden_size": 32, "num_hidden_layers": 2}
    layers = {**small, "num_attention_heads": 4, "intermediate_size": 64}
    encoder = {**layers, **ids}
    decoder = {**encoder, "num_key_value_heads": 2, "head_dim": 8}
    patches = {**layers, "image_size": 32, "patch_size": 8}
    halves = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    both_halves = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()}
    seq2seq = {**ids, **both_halves, "d_model": 32, "decoder_start_token_id": 1}
    waves = {
        **encoder,
        "conv_dim": (16, 16),
        "conv_stride": (4, 4),
        "conv_kernel": (8, 8),
        "layerdrop": 0.0,
        "mask_time_prob": 0.0,
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    blocks = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
    joint = {"encoder_hidden_states": prompt, "pooled_projections": torch.randn(2, 16)}
    joint_sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
    # fmt: off
    return {
        "bert": hf("text", "BertForMaskedLM", text, **encoder),
        "modernbert": hf("text", "ModernBertForMaskedLM", text, **encoder, cls_token_id=1, sep_token_id=2),
        "deberta-v2": hf("text", "DebertaV2ForMaskedLM", text, **encoder, relative_attention=True),
        "gpt2": hf("text", "GPT2LMHeadModel", text, **ids, n_embd=32, n_layer=2, n_head=4),
        "llama": hf("text", "LlamaForCausalLM", text, **decoder),
        "qwen3": hf("text", "Qwen3ForCausalLM", text, **decoder),
        "gemma3": hf("text", "Gemma3ForCausalLM", text, **decoder, sliding_window=4),
        "phi3": hf("text", "Phi3ForCausalLM", text, **encoder),
        "mixtral": hf("text", "MixtralForCausalLM", text, **decoder, num_local_experts=4),
        "t5": hf("text", "T5ForConditionalGeneration", text, **ids, d_model=32, d_kv=8, d_ff=64, num_layers=2,
                 num_heads=4, decoder_start_token_id=0),
        "bart": hf("text", "BartForConditionalGeneration", text, **seq2seq),
        "vit": hf("vision", "ViTForImageClassification", image, **patches),
        "dinov2": hf("vision", "Dinov2ForImageClassification", image, **small, num_attention_heads=4, image_size=64,
                     patch_size=8),
        "swin": hf("vision", "SwinForImageClassification", image, image_size=32, patch_size=2, embed_dim=8,
                   depths=[2, 2], num_heads=[2, 2], window_size=4),
        "resnet": hf("vision", "ResNetForImageClassification", image, embedding_size=8, hidden_sizes=[16, 32],
                     depths=[1, 1]),
        "convnext-v2": hf("vision", "ConvNextV2ForImageClassification", image, num_stages=2, hidden_sizes=[8, 16],
                          depths=[1, 1]),
        "mobilevit-v2": hf("vision", "MobileViTV2ForImageClassification",
                           {**image, "pixel_values": torch.randn(2, 3, 64, 64)}, image_size=64, width_multiplier=0.25,
                           n_attn_blocks=[1, 1, 1]),
        "segformer": hf("vision", "SegformerForSemanticSegmentation",
                        {**pixels, "labels": torch.randint(2, (2, 32, 32))}, num_encoder_blocks=2, depths=[1, 1],
                        sr_ratios=[2, 1], hidden_sizes=[8, 16], patch_sizes=[7, 3], strides=[4, 2],
                        num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=16),
        "clip": hf("vision", "CLIPModel", {**pixels, "input_ids": tokens, "return_loss": True}, text_config=encoder,
                   vision_config=patches, projection_dim=16),
        "siglip": hf("vision", "SiglipModel", {**pixels, "input_ids": tokens, "return_loss": True},
                     text_config=encoder, vision_config=patches),
        "whisper": hf("speech", "WhisperForConditionalGeneration",
                      {"input_features": torch.randn(2, 8, 32), "labels": tokens}, **seq2seq, num_mel_bins=8,
                      max_source_positions=16, begin_suppress_tokens=None),
        "wav2vec2": hf("speech", "Wav2Vec2ForCTC", audio, **waves),
        "wavlm": hf("speech", "WavLMForCTC", audio, **waves),
        "conformer": hf("speech", "Wav2Vec2ConformerForCTC", audio, **waves, conv_depthwise_kernel_size=3),
        "encodec": hf("speech", "EncodecModel", {"input_values": torch.randn(2, 1, 64)}, hidden_size=8, num_filters=4,
                      upsampling_ratios=[2, 2], codebook_size=16, sampling_rate=400, target_bandwidths=[0.8]),
        "lstm": recurrent("LSTM"),
        "gru": recurrent("GRU"),
        "mamba": hf("recurrent", "MambaForCausalLM", plain_text, **small, **ids, state_size=4),
        "rwkv": hf("recurrent", "RwkvForCausalLM", plain_text, **small, **ids),
        "recurrent-gemma": hf("recurrent", "RecurrentGemmaForCausalLM", {**plain_text, "use_cache": False}, **encoder,
                              lru_width=32, block_types=["recurrent", "attention"]),
        "stable-diffusion-unet": diffusion(
            "UNet2DConditionModel", {"sample": latents, "timestep": steps, "encoder_hidden_states": prompt}, **blocks,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), cross_attention_dim=16, attention_head_dim=2),
        "stable-diffusion-vae": diffusion(
            "AutoencoderKL", {"sample": torch.randn(2, 3, 16, 16), "sample_posterior": True}, **blocks,
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2),
        "dit": diffusion(
            "DiTTransformer2DModel", {"hidden_states": latents, "timestep": steps, "class_labels": steps}, **heads,
            sample_size=8),
        "stable-diffusion-3": diffusion(
            "SD3Transformer2DModel", {"hidden_states": latents, "timestep": steps, **joint}, **heads, **joint_sizes,
            sample_size=8, in_channels=4, out_channels=4, caption_projection_dim=16, pos_embed_max_size=8),
        "flux": diffusion(
            "FluxTransformer2DModel",
            {"hidden_states": torch.randn(2, 16, 4), "timestep": steps / 10, "img_ids": torch.zeros(16, 3),
             "txt_ids": torch.zeros(6, 3), **joint},
            **{**heads, "num_layers": 1}, **joint_sizes, num_single_layers=1, in_channels=4, axes_dims_rope=(2, 2, 4)),
    }
    # fmt: on


def measure(recipe: Recipe, database: Path) -> Architecture:
    torch.manual_seed(0)
    library, _, name = recipe.model.rpartition(".")
    kind = getattr(import_module(library), name)
    model = kind(kind.config_class(**recipe.config)) if library == "transformers" else kind(**recipe.config)
    with trace(database, recipe.model, level="api"):
        output = model.train()(**recipe.inputs)
        # The loss, where the model has one, comes first. Seeding the pass by hand adds no call of ours to the count.
        first = next(tensor for tensor in tensors_in(output) if tensor.requires_grad)
        first.backward(torch.from_numpy(numpy.ones(first.shape, "float32")))
    usage = read_usage([database], labels=[recipe.model])
    calls: Counter[str] = Counter()
    for counted in usage.calls:
        if not is_metadata(counted.func):
            calls[counted.func] += counted.count
    return Architecture(recipe.field, dict(sorted(calls.items())))


def forms_of(database: Path, labels: dict[str, str]) -> list[ShippedForm]:
    """`labels` gives each architecture's name by its label in the database."""
    names = Workspace(Settings()).names
    forms: dict[str, ShippedForm] = {}
    for counted in sorted(read_usage([database], forms=True).forms, key=lambda form: (form.signature, form.label)):
        if row := names.resolve(counted.func):
            form = forms.setdefault(counted.signature, ShippedForm(row, counted.func, counted.example, {}))
            form.calls[labels[counted.label]] = counted.count
    return list(forms.values())


@click.command(help=__doc__)
@click.option("-o", "--output", type=click.Path(path_type=Path), default=MODELS_PATH, help="Default: the shipped file.")
def main(output: Path) -> None:
    try:
        versions = {library: version(library) for library in LIBRARIES}
    except PackageNotFoundError as error:
        raise click.UsageError(f"{error.name} is not installed. Run: pip install 'opmatrix[models]'") from None
    torch.manual_seed(0)
    architectures, listed = {}, recipes()
    with tempfile.TemporaryDirectory() as folder, progress("Tracing", len(listed)) as advance:
        for name, recipe in listed.items():
            architectures[name] = measure(recipe, Path(folder, "usage.db"))
            advance()
        forms = forms_of(Path(folder, "usage.db"), {recipe.model: name for name, recipe in listed.items()})
    lines = b",\n".join(map(msgspec.json.encode, forms))
    write_atomically(output.with_stem(f"{output.stem}-forms"), b"[\n" + lines + b"\n]\n")
    write_atomically(output, json_text(ModelsRanking(SCHEMA, versions, architectures)).encode())


if __name__ == "__main__":
    try:
        main()
    except OpmatrixError as error:
        sys.exit(f"error: {error}")
