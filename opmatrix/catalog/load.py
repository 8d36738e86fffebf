"""The catalog of the installed torch, from the cache or from a child process."""

from collections.abc import Sequence

import msgspec

from opmatrix.catalog.fingerprint import files_fingerprint, module_fingerprint, torch_fingerprint
from opmatrix.model.records import Catalog
from opmatrix.system.cache import Cache, digest, source_stamps
from opmatrix.system.errors import OpmatrixError


class Collected(msgspec.Struct):
    catalog: Catalog
    library_files: list[bytes]
    """The files that `--import` and `--opinfos` loaded, often from several packages. An edit outdates the entry."""
    library_stamp: str


class Installation(msgspec.Struct, frozen=True):
    catalog: Catalog
    key: str
    """Changes whenever torch, a named library, or opmatrix's own collectors do."""


def load_installation(cache: Cache, imports: Sequence[str], opinfos: Sequence[str]) -> Installation:
    modules = [*imports, *(source.partition(":")[0] for source in opinfos)]
    own = source_stamps("catalog", "internals", "engine", "model")
    key = digest(torch_fingerprint(), imports, opinfos, [module_fingerprint(module) for module in modules], own)
    collected = cache.get(
        "catalog",
        key,
        Collected,
        lambda: _collect(imports, opinfos),
        is_fresh=lambda kept: kept.library_stamp == files_fingerprint(kept.library_files),
    )
    return Installation(collected.catalog, digest(key, collected.library_stamp))


def _collect(imports: Sequence[str], opinfos: Sequence[str]) -> Collected:
    """Read torch in a child process, because importing its OpInfos reseeds torch and freezes its backend flags."""
    import tempfile

    from opmatrix.system.children import last_stderr_line, start_child

    with tempfile.TemporaryFile() as log, start_child("opmatrix.catalog.collect", log) as child:
        try:
            output, _ = child.communicate(msgspec.json.encode([imports, opinfos]))
        finally:
            child.kill()
        if child.wait() or not output:
            raise OpmatrixError(
                f"reading the installed torch failed with status {child.returncode}: {last_stderr_line(log)} "
                'Check that `python -c "import torch"` works, and reinstall torch if not.'
            )
    reply: Collected | str = msgspec.json.decode(output, type=Collected | str)
    if isinstance(reply, str):
        raise OpmatrixError(reply)
    return reply
