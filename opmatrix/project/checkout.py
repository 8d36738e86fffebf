"""PyTorch's test files and docs: where they are, and what they hold."""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from opmatrix.catalog.fingerprint import torch_directory
from opmatrix.model.records import Catalog, Declaration, SkipLists, device_type, minor_version, with_variant
from opmatrix.project.settings import Settings
from opmatrix.skiplists import locate
from opmatrix.system.cache import Cache, digest, source_stamps
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import read_bytes, readable
from opmatrix.system.text import first_few, one_line

if TYPE_CHECKING:
    from opmatrix.skiplists.patch import SkipListPatch

T = TypeVar("T")
_WARNINGS_LIMIT = 5  # Fewer than the command line shows, so that the count of the rest is not cut off.
_FLAG_OF_DEVICE = {"cuda": "TEST_CUDA", "xpu": "TEST_XPU", "mps": "TEST_MPS", "hpu": "TEST_HPU"}


class Checkout:
    def __init__(self, settings: Settings, catalog: Catalog, cache: Cache, device: str) -> None:
        if settings.download and settings.pytorch_root:
            raise OpmatrixError("--download and --pytorch-root both give a checkout. Give one of them.")
        self._settings = settings
        self._build = catalog.build
        self._cache = cache
        # A flag such as TEST_CUDA is true wherever the tests run on that device, even if this machine lacks it.
        switches = {
            flag: name == device_type(device) or catalog.flags.get(flag, False)
            for name, flag in _FLAG_OF_DEVICE.items()
        }
        self._flags = catalog.flags | switches

    @cached_property
    def root(self) -> Path | None:
        return self._download() if self._settings.download else _local_root(self._settings)

    @cached_property
    def test_files(self) -> list[Path]:
        given = [*(locate.test_files(self.root) if self.root else ()), *self._settings.skip_list]
        return list({os.path.realpath(path): path for path in given}.values())

    def patch(self, device: str, stale: Sequence[Declaration], missing: Sequence[Declaration]) -> "SkipListPatch":
        from opmatrix.skiplists.patch import write_patch

        files = {self._label(path): path for path in self.test_files}
        return write_patch(files, self.root, self._flags, device, stale, missing)

    @cached_property
    def skip_lists(self) -> SkipLists | None:
        files = self.test_files
        if not files:
            return None

        def read() -> SkipLists:
            from opmatrix.skiplists.reader import read_skip_lists

            return read_skip_lists(files, self._flags, self._label)

        found = self._cached("skip-lists", [*files, *locate.companions(files)], self._flags, SkipLists, read)
        self._warn_of_versions(files)
        _warn_of_unresolved(found.entries)
        return found

    @cached_property
    def documented(self) -> frozenset[str] | None:
        """The APIs that the checkout's docs list, or None without them."""
        root = self.root
        if root is None:
            return None
        locate.test_files(root)  # a wrong root is an error, and not just a checkout without docs
        pages = locate.docs_pages(root)
        if missing := [page for page in locate.DOCS_PAGES if page not in pages]:
            folder = self._label(root / locate.DOCS_FOLDER)
            warn(f"{folder} has no page for {', '.join(missing)}, so introspection decides what is public.")
            return None

        return self._cached("docs", list(pages.values()), None, frozenset[str], lambda: locate.documented_apis(pages))

    def _cached(self, topic: str, files: Sequence[Path], more: object, kind: type[T], read: Callable[[], T]) -> T:
        if not all(path.is_file() for path in files):
            return read()  # a pipe can be read only once, and the reader reports a missing file
        contents = [digest(read_bytes(path, "file", locate.SIZE_LIMIT)) for path in files]
        key = [list(map(self._label, files)), more]
        return self._cache.get(topic, key, kind, read, [contents, source_stamps("skiplists", "model")])

    def _label(self, path: Path) -> str:
        """A file's name in output. A downloaded one is named by its commit, so the cache's path does not show."""
        if self._settings.download and self.root and path.is_relative_to(self.root):
            return f"pytorch-{self._build.commit[:10]}/{path.relative_to(self.root).as_posix()}"
        return readable(path)

    def _download(self) -> Path:
        from opmatrix.skiplists.download import UnwritableError, download_checkout

        if self._cache.directory:
            try:
                return download_checkout(self._build.commit, self._cache.directory / "pytorch")
            except UnwritableError:
                pass  # a read-only cache costs time only
        import shutil
        import tempfile
        import weakref

        scratch = tempfile.mkdtemp(prefix="opmatrix-")
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        return download_checkout(self._build.commit, Path(scratch))

    def _warn_of_versions(self, files: Sequence[Path]) -> None:
        for path in {path.parent: path for path in files}.values():
            version = locate.checkout_version(path)
            if version and minor_version(version) != minor_version(self._build.version):
                warn(
                    f"the test files in {self._label(path.parent)} are of version {version}, but torch is "
                    f"{self._build.version}, so their entries may not hold for it. --download fetches the right ones."
                )


def checkout_files(settings: Settings) -> list[Path]:
    """The local files that a `Checkout` reads, so that an edit to one can be noticed."""
    files = list(settings.skip_list)
    pages: list[Path] = []
    with contextlib.suppress(OpmatrixError):  # reading a wrong root reports it
        if root := _local_root(settings):
            files += locate.test_files(root)
            pages += locate.docs_pages(root).values()
    return [*files, *locate.companions(files), *pages]


def _local_root(settings: Settings) -> Path | None:
    if settings.gives_test_files or settings.snapshot:
        return settings.pytorch_root
    return locate.editable_root(torch_directory())


def _warn_of_unresolved(entries: Sequence[Declaration]) -> None:
    places: dict[tuple[str, str], list[Declaration]] = {}
    for entry in entries:
        if entry.kind == "unresolved" and entry.active:
            places.setdefault((entry.place, entry.reason), []).append(entry)
    for (place, code), found in list(places.items())[:_WARNINGS_LIMIT]:
        operators = list(dict.fromkeys(with_variant(one.operator or "", one.variant or "") for one in found))
        whom = "any operator" if "" in operators else first_few(operators, 3)
        tests = ", ".join(dict.fromkeys(entry.test or "" for entry in found))
        warn(one_line(f"{place}: cannot evaluate `{code}`, so it leaves {whom} Unknown in {tests}."))
    if len(places) > _WARNINGS_LIMIT:
        warn(f"{len(places) - _WARNINGS_LIMIT} more places cannot be evaluated. `opmatrix audit` lists them all.")
