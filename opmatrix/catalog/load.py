"""The catalog of the installed torch, from the cache or from a child process."""

from collections.abc import Sequence

import msgspec

from opmatrix.catalog.fingerprint import module_fingerprint, torch_fingerprint
from opmatrix.core.cache import Cache, digest, own_files
from opmatrix.core.errors import OpmatrixError
from opmatrix.core.records import Catalog


def installation_key(imports: Sequence[str], opinfos: Sequence[str]) -> str:
    """Changes whenever torch, a named library, or opmatrix's own collectors do."""
    modules = [*imports, *(source.partition(":")[0] for source in opinfos)]
    own = own_files("catalog", "internals", "runtime")
    return digest(torch_fingerprint(), imports, opinfos, [module_fingerprint(module) for module in modules], own)


def load_catalog(cache: Cache, key: str, imports: Sequence[str], opinfos: Sequence[str]) -> Catalog:
    return cache.get("catalog", key, Catalog, lambda: _collect(imports, opinfos))


def _collect(imports: Sequence[str], opinfos: Sequence[str]) -> Catalog:
    """In a child, because importing torch's test database reseeds torch and freezes its backend flags."""
    import tempfile

    from opmatrix.core.children import last_words, start_child

    with tempfile.TemporaryFile() as log, start_child("opmatrix.catalog.collect", log) as child:
        try:
            output, _ = child.communicate(msgspec.json.encode([imports, opinfos]))
        finally:
            child.kill()
        if child.wait() or not output:
            raise OpmatrixError(
                f"reading the installed torch failed with status {child.returncode}: {last_words(log)} "
                'Check that `python -c "import torch"` works, and reinstall torch if not.'
            )
    reply: Catalog | str = msgspec.json.decode(output, type=Catalog | str)
    if isinstance(reply, str):
        raise OpmatrixError(reply)
    return reply
