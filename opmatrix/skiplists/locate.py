"""A PyTorch checkout: where it keeps the files that opmatrix reads, and which APIs its docs list."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, read_text, real_path

SIZE_LIMIT = 4 * MEGABYTE
TEST_FOLDER = "test/functorch"
TEST_FILES = ("test_ops.py", "test_vmap.py")
ADDITIONAL_OPINFOS = "functorch_additional_op_db.py"
LAGGING_OPINFOS = "functorch_lagging_op_db.py"
VERSION_FILE = "version.txt"
DOCS_FOLDER = "docs/source"
DOCS_PAGES = ("torch", "tensors", "nn.functional", "linalg", "fft", "special")
DOCS_SUFFIXES = (".md", ".rst")

_OLDER_FOLDERS = ("functorch/test", "test")  # PyTorch 1.13, and functorch's own repository
# reStructuredText, also inside an `{eval-rst}` fence, and MyST's own fenced form.
_DIRECTIVE = re.compile(r"\s*(?:\.\.\s+(?:py:)?(?P<rst>\w+)::|(?:`{3,}|:{3,})\{(?:py:)?(?P<myst>\w+)\})\s*(?P<name>.*)")
_NAME = re.compile(r"~?([A-Za-z_][\w.]*)(?:\(.*)?")
_DIRECTIVES_FOR_ONE_API = ("autofunction", "automethod", "autoattribute", "function", "method")


def test_files(root: Path) -> list[Path]:
    """The test files of a checkout."""
    if not root.is_dir():
        raise OpmatrixError(
            f"{root}: not a folder. --pytorch-root takes the top of a PyTorch checkout; --skip-list takes single files."
        )
    if found := [root / TEST_FOLDER / name for name in TEST_FILES if (root / TEST_FOLDER / name).is_file()]:
        return found
    for folder in _OLDER_FOLDERS:
        # PyTorch's own test/ has an unrelated test_ops.py, and once had a test_vmap.py for an older vmap.
        if all((root / folder / name).is_file() for name in (*TEST_FILES, ADDITIONAL_OPINFOS)):
            return [root / folder / name for name in TEST_FILES]
    top = next((parent for parent in real_path(root).parents if (parent / TEST_FOLDER / TEST_FILES[0]).is_file()), None)
    remedy = f"Did you mean {top}?" if top else "Give the top of a PyTorch checkout, or single files with --skip-list."
    raise OpmatrixError(f"{root}: holds no {TEST_FOLDER}/{TEST_FILES[0]} or {TEST_FILES[1]}. {remedy}")


def companions(files: list[Path]) -> list[Path]:
    """The other files that the reader opens for these test files."""
    folders = dict.fromkeys(path.parent for path in files)
    paths = [folder / name for folder in folders for name in (ADDITIONAL_OPINFOS, LAGGING_OPINFOS)]
    return [path for path in paths if path.is_file()]


def docs_pages(root: Path) -> dict[str, Path]:
    """The pages of the docs that a checkout has, by name."""
    paths = [root / DOCS_FOLDER / f"{page}{suffix}" for page in DOCS_PAGES for suffix in reversed(DOCS_SUFFIXES)]
    return {path.stem: path for path in paths if path.is_file()}


def checkout_version(test_file: Path) -> str | None:
    """The version of the checkout that holds a test file, if it is in one."""
    folder = real_path(test_file).parent
    for layout in (TEST_FOLDER, *_OLDER_FOLDERS):
        if folder.as_posix().endswith(f"/{layout}"):
            path = folder.parents[layout.count("/")] / VERSION_FILE
            if path.is_file():
                return read_text(path, "version file", SIZE_LIMIT).strip().partition("\n")[0] or None
    return None


def editable_root(package: Path) -> Path | None:
    """The checkout that holds the `torch` package, after an editable install."""
    root = real_path(package).parent
    return root if (root / VERSION_FILE).is_file() and (root / TEST_FOLDER / TEST_FILES[0]).is_file() else None


def documented_apis(pages: Mapping[str, Path]) -> frozenset[str]:
    """The APIs that these docs pages list, which is what "public" means. Each is a full name: `torch.Tensor.abs`."""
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
            elif kind in _DIRECTIVES_FOR_ONE_API:
                yield from _full_name(name, module)
        elif summary_indent is not None:
            if indent <= summary_indent or line.lstrip().startswith(("```", ":::")):
                summary_indent = None
            else:
                yield from _full_name(line.strip(), module)


def _full_name(entry: str, module: str) -> Iterator[str]:
    if match := _NAME.fullmatch(entry):
        yield match[1] if match[1].startswith("torch.") else f"{module}.{match[1]}"
