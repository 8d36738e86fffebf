import unittest
from types import SimpleNamespace

import pytest
import torch

from opmatrix.engine.naming import api_name
from opmatrix.internals.lookup import find, require
from opmatrix.system.errors import OpmatrixError


@pytest.mark.parametrize(
    ("spelling", "row"),
    [
        ("torch.cat", "cat"),
        ("torch.concat", "concat"),
        ("Tensor.add", "add"),
        ("Tensor.add_", "add_"),
        ("Tensor.__add__", "add"),
        ("Tensor.__iadd__", "add_"),
        ("Tensor.__truediv__", "div"),
        ("Tensor.__rmul__", "__rmul__"),
        ("Tensor.__bool__", "__bool__"),
        ("torch.pixel_shuffle", "nn.functional.pixel_shuffle"),
        ("torch.nn.LSTM", "nn.LSTM"),
    ],
)
def test_apis_reach_their_rows(workspace, spelling, row):
    assert workspace.names.resolve(spelling) == row


def test_variants_dtypes_and_flags_are_recorded(workspace):
    variants = {each.variant: each for each in workspace.names.opinfos("div")}
    assert {"no_rounding_mode", "floor_rounding"} <= set(variants)
    assert "float32" in variants["floor_rounding"].dtypes_on("cpu")
    assert not workspace.names.opinfos("argmax")[0].supports_autograd


def test_a_bare_only_cuda_keeps_a_variant_off_the_cpu(workspace):
    (opinfo,) = workspace.names.opinfos("jiterator_unary")
    assert (opinfo.runs_on("cpu"), opinfo.runs_on("some_backend"), opinfo.runs_on("cuda")) == (False, False, True)


def test_decorators_are_told_apart_by_what_they_do():
    from opmatrix.catalog.describe import describe_decorators

    def scoped(decorator, **fields):
        defaults = {"cls_name": None, "test_name": "test_vjp", "device_type": None, "dtypes": None, "active_if": True}
        return SimpleNamespace(is_active=None, decorators=[decorator], **{**defaults, **fields})

    decorators = [
        scoped(unittest.expectedFailure, device_type=["cuda", "xpu"], dtypes=[torch.half]),
        scoped(unittest.skip("too slow"), active_if=False),
        scoped(unittest.skipIf(False, "never")),
        scoped(unittest.expectedFailure, active_if=lambda kwargs: True),
        unittest.skip("bare"),
    ]
    described = list(describe_decorators(SimpleNamespace(name="op", variant_test_name="", decorators=decorators)))
    assert [(each.kind, each.active, each.test) for each in described] == [
        ("xfail", True, "test_vjp"),
        ("skip", False, "test_vjp"),
        ("other", True, "test_vjp"),
        ("unresolved", True, "test_vjp"),
        ("skip", True, None),
    ]
    assert (described[0].devices, described[0].dtypes, described[1].reason) == (
        ("cuda", "xpu"),
        ("float16",),
        "too slow",
    )


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.mm, "torch.mm"),
        (torch.spmm, "torch.spmm"),
        (torch._C._nn.silu, "torch.nn.functional.silu"),
        (torch.conv2d, "torch.nn.functional.conv2d"),
        (torch.linalg.det, "torch.linalg.det"),
        (torch.sparse.mm, "torch.sparse.mm"),
        (torch.Tensor.add_, "torch.Tensor.add_"),
        (torch.Tensor.shape.__get__, "torch.Tensor.shape"),
        (torch.ops.aten.add.Tensor, "torch.ops.aten.add.Tensor"),
        (print, None),
    ],
)
def test_api_name(function, name):
    assert api_name(function) == name


def test_a_missing_private_name_names_the_feature():
    assert find("torch._no_such.thing") is None
    with pytest.raises(OpmatrixError, match=r"flying needs torch\._C\._wings, which torch .* lacks"):
        require("torch._C._wings", feature="flying")


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="a CUDA build knows whether it has MAGMA")
def test_a_build_without_cuda_does_not_speak_for_magma(workspace):
    decorators = [decorator for opinfo in workspace.names.opinfos("logdet") for decorator in opinfo.decorators]
    assert [decorator for decorator in decorators if "MAGMA" in decorator.reason] == []
    assert any("NoMagma" in decorator.reason for decorator in decorators)


def test_composite_kernels_are_recorded(workspace):
    composite = workspace.catalog.composite_kernels
    assert ("aten::take_along_dim" in composite, "aten::add.Tensor" in composite) == (True, False)
