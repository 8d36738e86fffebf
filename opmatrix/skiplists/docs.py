"""The APIs that a checkout's docs list, which is what "public" means."""

import re
from collections.abc import Iterator
from pathlib import Path

from opmatrix.skiplists.locate import DOCS_FOLDER, DOCS_PAGES, SIZE_LIMIT, docs_pages
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_text

# reStructuredText, also inside an `{eval-rst}` fence, and MyST's own fenced form.
_DIRECTIVE = re.compile(r"\s*(?:\.\.\s+(?:py:)?(?P<rst>\w+)::|(?:`{3,}|:{3,})\{(?:py:)?(?P<myst>\w+)\})\s*(?P<name>.*)")
_NAME = re.compile(r"~?([A-Za-z_][\w.]*)(?:\(.*)?")
_SINGLE = ("autofunction", "automethod", "autoattribute", "function", "method")


def documented_apis(root: Path) -> frozenset[str]:
    """Full names, such as `torch.Tensor.abs`."""
    pages = docs_pages(root)
    if missing := [page for page in DOCS_PAGES if page not in pages]:
        raise OpmatrixError(
            f"{root / DOCS_FOLDER}: has no .md or .rst page for {', '.join(missing)}. Give a whole PyTorch checkout."
        )
    found: set[str] = set()
    for page, path in pages.items():
        module = "torch" if page in ("torch", "tensors") else f"torch.{page}"
        names = set(_listed(read_text(path, "docs page", SIZE_LIMIT), module))
        if not names:
            raise OpmatrixError(
                f"{path}: lists no API in an autosummary or autofunction. Give a whole PyTorch checkout."
            )
        found |= names
    return frozenset(found)


def _listed(text: str, module: str) -> Iterator[str]:
    summary_indent: int | None = None
    for line in filter(str.strip, text.expandtabs().split("\n")):
        indent = len(line) - len(line.lstrip())
        if directive := _DIRECTIVE.fullmatch(line):
            kind, name = directive["rst"] or directive["myst"], directive["name"].strip()
            # A fenced list is not indented, and runs to its closing fence.
            summary_indent = None if kind != "autosummary" else indent if directive["rst"] else -1
            if kind in ("currentmodule", "module", "automodule") and name != "None":
                module = name
            elif kind in _SINGLE:
                yield from _full_name(name, module)
        elif summary_indent is not None:
            if indent <= summary_indent or line.lstrip().startswith(("```", ":::")):
                summary_indent = None
            else:
                yield from _full_name(line.strip(), module)


def _full_name(entry: str, module: str) -> Iterator[str]:
    if match := _NAME.fullmatch(entry):
        yield match[1] if match[1].startswith("torch.") else f"{module}.{match[1]}"
