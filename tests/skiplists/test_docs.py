"""Which APIs are public: the docs' reader, and the funnel."""

import pytest

from opmatrix.model.names import build_funnel
from opmatrix.model.records import Api, Build, Catalog
from opmatrix.skiplists.locate import docs_pages, documented_apis
from opmatrix.system.errors import OpmatrixError
from tests.skiplists.support import write_checkout

RST = """\
.. currentmodule:: torch

.. note::
    prose

.. autosummary::
    :toctree: generated

    abs

\tcat
    torch.linalg.det
not_indented

.. autofunction:: vmap(func, in_dims=0)
.. currentmodule:: torch.autograd
.. autosummary::

   grad
"""
FENCED = "# torch\n\n```{eval-rst}\n" + RST.replace("not_indented\n", "```\n\n    code\n\n```{eval-rst}\n") + "```\n"
MYST = """\
```{autosummary}
:toctree: generated
abs
cat
~torch.linalg.det
```
prose
```{autofunction} vmap
```
```{currentmodule} torch.autograd
```
:::{autosummary}
grad
:::
"""
OTHER_PAGES = {f"torch.{module}.add" for module in ("Tensor", "nn.functional", "linalg", "fft", "special")}


@pytest.mark.parametrize(("name", "text"), [("torch.rst", RST), ("torch.md", FENCED), ("torch.md", MYST)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_page_in_either_markup(tmp_path, name, text, encoding):
    (write_checkout(tmp_path) / "docs/source" / name).write_text(text, encoding=encoding, newline="\r\n")
    listed = {"torch.abs", "torch.cat", "torch.linalg.det", "torch.vmap", "torch.autograd.grad"}
    assert documented_apis(docs_pages(tmp_path)) == listed | OTHER_PAGES


def test_a_page_that_lists_nothing_is_an_error(tmp_path):
    page = write_checkout(tmp_path) / "docs/source/fft.rst"
    page.write_text("Moved elsewhere.\n", encoding="utf-8")
    with pytest.raises(OpmatrixError, match=r"fft\.rst: lists no API"):
        documented_apis(docs_pages(tmp_path))


def test_the_funnel():
    apis = (
        *(Api(f"torch.{name}", "abs", opinfos=("abs",)) for name in ("abs", "Tensor.abs", "Tensor.abs_")),
        *(Api(f"torch.{name}", name, has_docstring=True) for name in ("Tensor.view", "Tensor.dim", "is_x", "_own")),
        Api("torch.zeros", "zeros", overridable=False, has_docstring=True),
        Api("torch.internal", "internal"),
    )
    catalog = Catalog(Build("2.99.0", "", ""), apis, (), {}, (), ())
    funnel = build_funnel(catalog, None, {"*.is_*", "torch.Tensor.dim"})
    stages = (funnel.apis, funnel.operators, funnel.out_of_place, funnel.cared_about, funnel.tested)
    assert (funnel.public_by, list(map(len, stages))) == ("introspection", [6, 5, 4, 2, 1])
    assert [api.name for api in funnel.method_only] == ["torch.Tensor.view"]
    by_docs = build_funnel(catalog, {"torch.Tensor.abs", "torch.internal", "torch.zeros"}, ())
    assert by_docs.public_by == "docs"
    assert [api.name for api in by_docs.cared_about] == ["torch.Tensor.abs", "torch.internal"]
