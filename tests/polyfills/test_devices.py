"""What can be shown about accelerators without one: on a device that has an autograd thread, and on `meta`."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

from opmatrix import polyfill
from tests.polyfills import test_no_harm as no_harm

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.torch_release("2.13.0")]
SECOND_DEVICE = Path(__file__).parent.parent / "cases" / "second_device.py"


@pytest.mark.parametrize("release", ["2.13.0", "9.0.0"], ids=["measured", "cases decide"])
def test_a_device_with_its_own_autograd_thread(warm_python, release):
    program = f"import runpy, torch; torch.__version__ = type(torch.__version__)({release!r}); runpy.run_path({str(SECOND_DEVICE)!r}, run_name='__main__')"
    done = subprocess.run([warm_python, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["plain torch.Size([2, 4, 3])", "polyfill torch.Size([2, 4, 3])"] * 2, (
        done.stderr
    )


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("requires_grad", [False, True])
def test_attention_keeps_its_fused_kernel_where_torch_has_no_fault(requires_grad):
    def fused(q):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, q, q)[0].sum()

    q = torch.empty(2, 1, 2, 16, 8, device="meta", dtype=torch.float16, requires_grad=requires_grad)
    with polyfill() as block:
        vmap(grad(lambda q: F.scaled_dot_product_attention(q, q, q).sum()))(q)
    assert block.used == ()
    with polyfill(), Operators() as seen:
        grad(fused)(q[0])
    assert "_scaled_dot_product_flash_attention_backward" in seen.names and "bmm" not in seen.names


def test_a_0_d_tensor_on_the_cpu_mixes_with_another_device():
    x = torch.empty(2, 3, device="meta")
    with polyfill() as block:
        shared = vmap(lambda x: torch.special.chebyshev_polynomial_t(x, torch.tensor(3.0)))(x)
        mapped = vmap(torch.special.chebyshev_polynomial_t)(x, torch.tensor([3.0, 2.0]))
    assert block.used == ("special_functions",) and shared.is_meta and mapped.shape == shared.shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("take", "take_and_put"), ("put", "take_and_put"), ("index_fill", "index_fill"), ("masked_scatter", "masked_scatter"),
        ("embedding_bag, mean", "embedding_bag"), ("isin", "isin"), ("det, 5", "det"), ("cholesky_inverse", "cholesky_solve"),
    ],
)  # fmt: skip
def test_a_rule_reads_no_value_off_the_cpu(name, rule):
    """Reading a tensor on `meta` raises, as it does while a CUDA graph is captured."""
    x, *others = (torch.stack([tensor] * 2).to("meta") for tensor in no_harm.draw(name, "ordinary"))

    def with_tangent(x, *others):
        return jvp(lambda x: no_harm.outputs_of(name)(x, *others)[0] * x.sum(), (x,), (x,))[1]

    with polyfill(rule) as block:
        assert vmap(with_tangent)(x, *others).is_meta
    assert block.used == (rule,)
