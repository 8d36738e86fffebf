"""PyTorch's test files and docs: where they are, and what they hold."""

from functools import cached_property

from opmatrix.core.cache import Cache
from opmatrix.core.records import Catalog, SkipLists
from opmatrix.workspace.settings import Settings


class Checkout:
    def __init__(self, settings: Settings, catalog: Catalog, cache: Cache, device: str) -> None:
        self._settings = settings
        self._catalog = catalog
        self._cache = cache
        self._device = device

    @cached_property
    def skip_lists(self) -> SkipLists | None:
        settings = self._settings
        if not settings.gives_test_files:
            return None
        from opmatrix.skiplists.locate import test_files
        from opmatrix.skiplists.reader import read_skip_lists

        in_root = test_files(settings.pytorch_root) if settings.pytorch_root else []
        return read_skip_lists([*in_root, *settings.skip_list], self._catalog.flags)

    @cached_property
    def documented(self) -> frozenset[str] | None:
        """The APIs that the checkout's docs list, or None without a checkout."""
        if self._settings.pytorch_root is None:
            return None
        from opmatrix.skiplists.docs import documented_apis

        return documented_apis(self._settings.pytorch_root)
