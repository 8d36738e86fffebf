import pytest
import torch

from opmatrix.engine.compare import compare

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
        (double(1.3).half(), double(1).half(), "UNCLEAR"),
        (double(9).half(), double(1).half(), "DIFFERENT"),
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
