"""Test files in the shape of PyTorch's, as small as each case allows."""

from textwrap import dedent, indent

from opmatrix.model.records import with_variant

FLAGS = {
    **dict.fromkeys(("TEST_WITH_ROCM", "TEST_WITH_ASAN", "TEST_WITH_TORCHDYNAMO", "TEST_XPU", "IS_MACOS"), False),
    "IS_X86": True,
}
HEADER = """\
import unittest, torch
from common_utils import decorate, expectedFailureIf, skip, skipIf, xfail, xfailIf
from torch.testing._internal.common_device_type import OpDTypes, ops, skipOps
from torch.testing._internal.common_methods_invocations import op_db
"""
OPS = "@ops(op_db + additional_op_db, allowed_dtypes=(torch.float,))"


def source(specs="set()", before="", decorators="", body="pass", test="test_vjp", ops=OPS, cls="TestOperators"):
    """A file with one test. `before` starts on line 5."""
    method = [ops, dedent(decorators).strip(), f"@skipOps({specs})", f"def {test}(self, device, dtype, op):"]
    method = "\n".join(filter(None, [*method, indent(dedent(body).strip(), "    ")]))
    return f"{HEADER}{dedent(before).strip()}\nclass {cls}(TestCase):\n{indent(method, '    ')}\n"


def brief(entry):
    """Such as `xfail add (grad) on cuda`."""
    words = [
        entry.kind,
        with_variant(entry.operator, entry.variant) if entry.operator else "*",
        f"on {'/'.join(entry.devices)}" if entry.devices is not None else "",
        f"for {'/'.join(entry.dtypes)}" if entry.dtypes is not None else "",
        "per sample" if entry.per_sample else "",
        "" if entry.active else "inactive",
    ]
    return " ".join(filter(None, words))


def write_checkout(root, specs="{xfail('add')}", version="2.99.0a0", docs=True):
    tests = root / "test" / "functorch"
    tests.mkdir(parents=True)
    (tests / "test_ops.py").write_text(source(specs), encoding="utf-8")
    vmap = source(
        test="test_vmap_exhaustive", cls="TestVmapOperatorsOpInfo", ops="@ops(op_db, dtypes=OpDTypes.any_one)"
    )
    (tests / "test_vmap.py").write_text(vmap, encoding="utf-8")
    (root / "version.txt").write_text(version + "\n", encoding="utf-8")
    if docs:
        (root / "docs" / "source").mkdir(parents=True)
        for page in ("torch", "tensors", "nn.functional", "linalg", "fft", "special"):
            text = f".. autosummary::\n\n    {'Tensor.add' if page == 'tensors' else 'add'}\n"
            (root / "docs" / "source" / f"{page}.rst").write_text(text, encoding="utf-8")
    return root
