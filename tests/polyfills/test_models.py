"""Per-sample gradients of whole models, against a loop of ordinary autograd."""

import pytest
import torch
from torch.func import functional_call, grad, vmap

from opmatrix import polyfill
from opmatrix.engine.judgement import observe

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_language_models_with_padding(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=1, max_position_embeddings=8, **SIZES)
    model = transformers.AutoModel.from_config(config).double().eval()
    weights = dict(model.named_parameters())
    tokens, masks = torch.arange(1, 13).view(3, 4), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]])

    def loss(weights, tokens, mask):
        return functional_call(model, weights, tokens[None], {"attention_mask": mask[None]})[0].sin().sum()

    def per_sample():
        return vmap(grad(loss), (None, 0, 0))(
            {name: weight.detach() for name, weight in weights.items()}, tokens, masks
        )

    with polyfill("default", "static_branches"):
        run = observe(per_sample)
    assert (run.error, run.fallbacks) == (None, ())
    for index, sample in enumerate(zip(tokens, masks, strict=True)):
        expected = torch.autograd.grad(loss(weights, *sample), list(weights.values()), materialize_grads=True)
        torch.testing.assert_close([each[index] for each in run.value.values()], expected, rtol=1e-4, atol=1e-5)
