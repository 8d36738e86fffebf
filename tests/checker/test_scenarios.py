"""Five things that researchers want to run. Each is checked, and then run with the first fix, pasted as printed."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.testing import assert_close

from opmatrix import check
from tests.checker.parts import pasted

pytestmark = [
    pytest.mark.torch_release("2.13.0"),
    pytest.mark.filterwarnings("ignore::opmatrix.system.errors.OpmatrixWarning"),
]


def first_fix(report):
    fix = report.fixes[0]
    assert (report.passed(strict=True), set(fix.outcomes.values()), fix.changes_meaning) == (False, {"works"}, False)
    return fix


def detached(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_a, self.lora_b = nn.Linear(base.in_features, 2, False), nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


def test_per_sample_gradients_of_lora_with_padding_and_checkpointing():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=11, use_cache=False, **sizes)).requires_grad_(False)
    attention = model.model.layers[0].self_attn
    attention.q_proj = LoRA(attention.q_proj)
    model.gradient_checkpointing_enable()
    model.train()
    tokens, mask = torch.randint(11, (2, 4)), torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]])
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    fix = first_fix(check(model, (), inputs, "per_sample_grad"))
    assert (fix.remedies, "attention" in fix.rules) == (("polyfill",), True)

    def loss(weights, sample):
        return func.functional_call(model, weights, (), {name: row[None] for name, row in sample.items()}).loss

    gradients = pasted(fix, model, lambda: func.vmap(func.grad(loss), (None, 0))(detached(model), inputs))
    weights = {name: weight.requires_grad_() for name, weight in detached(model).items()}
    plain = {name: parameter for name, parameter in model.named_parameters() if name in weights}
    expected = torch.autograd.grad(model(**{name: rows[:1] for name, rows in inputs.items()}).loss, [*plain.values()])
    assert_close([gradient[0] for gradient in gradients.values()], list(expected))


def test_maml_with_attention():
    model = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)

    def error(weights, x, y):
        return F.mse_loss(func.functional_call(model, weights, (x,)), y)

    def after_one_step(weights, x, y):
        slopes = func.grad(error)(weights, x[:1], y[:1])
        return error({name: weight - 0.1 * slopes[name] for name, weight in weights.items()}, x[1:], y[1:])

    weights, (x, y) = detached(model), torch.randn(2, 3, 2, 3, 4)
    report = check(
        after_one_step, (weights, x, y), None, "vmap(grad)", in_dims=(None, 0, 0), wrt="weights", loss=torch.sum
    )
    fix = first_fix(report)
    gradients = pasted(fix, model, lambda: func.vmap(func.grad(after_one_step), (None, 0, 0))(weights, x, y))
    name, step = "linear2.weight", 1e-2 * torch.randn(4, 4)
    ahead, behind = (after_one_step({**weights, name: weights[name] + sign * step}, x[0], y[0]) for sign in (1, -1))
    assert_close((gradients[name][0] * step).sum(), (ahead - behind) / 2, rtol=0.05, atol=1e-5)


def test_a_laplacian_through_grid_sample():
    planes = torch.randn(1, 3, 5, 5, dtype=torch.float64)

    def field(point):
        return F.grid_sample(planes, point.view(1, 1, 1, 2), align_corners=True).tanh().sum()

    points = torch.tensor([[0.1, 0.3], [-0.7, 0.2], [0.6, -0.35]], dtype=torch.float64)
    fix = first_fix(check(field, points, transforms="vmap(hessian)"))
    hessians = pasted(fix, None, lambda: func.vmap(func.hessian(field))(points))
    steps = 1e-4 * torch.eye(2, dtype=torch.float64)
    expected = [sum(field(point + step) + field(point - step) - 2 * field(point) for step in steps) for point in points]
    assert_close(hessians.diagonal(0, 1, 2).sum(1), torch.stack(expected) / 1e-8, rtol=1e-4, atol=1e-4)


def test_an_ensemble_with_batch_norm():
    models = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)) for _ in range(2)]
    x = torch.randn(5, 4)
    assert check(models[0][:2], x, transforms="ensemble").passed(strict=True)
    fix = first_fix(check(models[0], x, transforms="ensemble,ensemble(grad)"))

    def loss(weights, buffers):
        buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        return func.functional_call(models[0], (weights, buffers), (x,)).square().mean()

    gradients = pasted(fix, models[0], lambda vmap: vmap(func.grad(loss))(*func.stack_module_state(models)))
    assert gradients["0.weight"].shape == (2, 4, 4)


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2, 3, dtype=torch.complex64))

    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        mixed = torch.zeros(spectrum.shape, dtype=spectrum.dtype)
        mixed[..., :3] = torch.einsum("bim,iom->bom", spectrum[..., :3], self.weight)
        return torch.fft.irfft(mixed)


class AdvisedFourier(Fourier):
    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        mixed = spectrum.new_zeros(spectrum.shape)
        mixed[..., :3] = torch.einsum("bim,iom->bom", spectrum[..., :3], self.weight)
        return torch.fft.irfft(mixed)


def test_a_fourier_layer_with_complex_weights():
    x = torch.randn(3, 2, 8)
    (blocker,) = check(Fourier(), x, transforms="per_sample_grad")["per_sample_grad"].blockers
    assert (blocker.source.startswith("mixed[..., :3] ="), "new_zeros" in " ".join(blocker.advice)) == (True, True)
    report = check(AdvisedFourier(), x, transforms="grad,per_sample_grad,jvp,hvp")
    assert all(result.outcome == "works" and result.compared_with for result in report.results.values())
    assert not report.notes
