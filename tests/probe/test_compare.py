import pytest
import torch

from opmatrix.engine.compare import central_difference, compare

NAN = float("nan")


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("actual", "expected", "agreement"),
    [
        (double(1 + 1e-9, 1e-14), double(1, 0), "SAME"),
        (double(1.0002), double(1), "UNCLEAR"),
        (double(1.05), double(1), "DIFFERENT"),
        (double(1.05).float(), double(1).float(), "UNCLEAR"),
        (double(9).half(), double(1).half(), "UNCLEAR"),
        (double(NAN), double(1), "DIFFERENT"),
        (double(1), double(NAN), "UNCLEAR"),
        (double(NAN), double(NAN), "UNCLEAR"),
        (double(NAN, 2), double(NAN, 2), "SAME"),
        (double(1).float(), double(1), "DIFFERENT"),
        (double(1, 1), double(1), "DIFFERENT"),
        (torch.tensor([10**9 + 1]), torch.tensor([10**9]), "DIFFERENT"),
        (torch.tensor([1j]), torch.tensor([-1j]), "DIFFERENT"),
    ],
)
def test_agreement(actual, expected, agreement):
    assert compare([actual], [expected]).agreement.name == agreement


def test_central_difference():
    (slope,) = central_difference(lambda x: [x**3], [double(2)], [double(0.5)], 1e-6)
    assert slope.item() == pytest.approx(6)
