"""Other devices, imitated on the CPU."""

import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from opmatrix import check
from opmatrix.checker.state import SavedState
from tests.checker.parts import Layer, custom, outcomes, rows


class NoFloat64(TorchFunctionMode):
    """As on MPS."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        return result


@pytest.mark.parametrize(("factor", "outcome"), [(2, "works"), (3, "wrong")])
def test_without_float64(factor, outcome):
    model = Layer(custom(torch.square, lambda g, x: factor * g * x, lambda t, x: factor * t * x))
    with NoFloat64():
        report = check(model, rows(), transforms="grad,jvp,per_sample_grad", fixes=False)
    assert set(outcomes(report).values()) == {outcome}


def test_another_default_device():
    model, args = nn.Sequential(Layer(), Layer(lambda x: x * x.sum().item())), rows()
    with torch.device("meta"):
        report = check(model, args, transforms="grad,jvp,jacrev,per_sample_grad,ensemble")
    assert all(report[name].compared_with for name in ("grad", "jvp", "jacrev"))
    assert [[blocker.operator for blocker in report[name].blockers] for name in ("per_sample_grad", "ensemble")] == [
        ["item"]
    ] * 2


@pytest.mark.torch_release("2.13.0")
def test_frozen_backend_flags(monkeypatch):
    monkeypatch.setitem(vars(torch.backends.m), "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    report = check(nn.LSTM(2, 2), rows(3, 1, 2), transforms="jvp")
    assert (("no_mkldnn",) in [fix.remedies for fix in report.fixes], torch.backends.mkldnn.enabled) == (True, True)


def test_cudnn(monkeypatch):
    def flatten_parameters(self):
        if torch.backends.cudnn.enabled:
            [weight.data_ptr() for weight in self._flat_weights]

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_parameters)
    report = check(nn.GRU(2, 2), rows(3, 1, 2), transforms="grad")
    (blocker,) = report["grad"].blockers
    assert (blocker.cause != "data_dependent", "cudnn" in " ".join(blocker.advice)) == (True, True)
    assert (("no_cudnn",) in [fix.remedies for fix in report.fixes], torch.backends.cudnn.enabled) == (True, True)


def test_a_constant_keeps_its_device_when_a_submodule_is_exported_alone():
    devices = set()

    class Counts(nn.Module):
        def forward(self, x, count):
            devices.add(count.device.type)
            return x * count

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = Counts()

        def forward(self, x):
            return self.child(x if x.sum() > 0 else -x, torch.tensor(2, device="cpu"))

    args = rows()
    with torch.device("meta"):
        report = check(Parent(), args, transforms="export")
    assert (report.submodule("child").exports, devices) == (True, {"cpu"})


def test_the_generator_of_another_device_is_restored(monkeypatch):
    device, states = torch.device("mps:0"), {torch.device("mps:0"): 1}
    backend = SimpleNamespace(
        get_rng_state=states.get, set_rng_state=lambda state, device: states.update({device: state})
    )
    saved = SavedState()
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    saved.watch_device(device)
    states[device] = 2
    assert saved.drew_random_numbers()
    saved.reset()
    assert states == {device: 1}


@pytest.mark.torch_release("2.13.0")
def test_a_backend_of_its_own(warm_python):
    program = """
        import torch, opmatrix
        from tests.cases.gates import toy_backend
        x = torch.rand(3, 2).to("toy")
        for function in (torch.tanh, torch.sin, lambda x: x * x.sum().item()):
            report = opmatrix.check(function, x, transforms="grad,vmap", fixes=False)
            print(*(result.outcome for result in report.results.values()), len(report["grad"].compared_with))
    """
    result = subprocess.run(
        [warm_python, "-c", textwrap.dedent(program)], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    # The backend's cos is wrong, and so is the gradient of sin.
    assert result.stdout.splitlines() == ["works works 2", "wrong works 0", "works raises 1"], result.stderr
