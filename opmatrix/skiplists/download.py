"""Fetching the few files of one PyTorch commit that opmatrix reads, through GitHub's contents API."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from opmatrix.skiplists.locate import (
    ADDITIONAL_OPINFOS,
    DOCS_FOLDER,
    DOCS_PAGES,
    DOCS_SUFFIXES,
    SIZE_LIMIT,
    TEST_FILES,
    TEST_FOLDER,
    VERSION_FILE,
)
from opmatrix.system.cache import decode_if_intact, encode_with_checksum
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import write_atomically
from opmatrix.system.github import Client, Server, is_loopback, selected_server, server_at, token_from_environment

REPOSITORY = "pytorch/pytorch"
_MANIFEST = "manifest"
_MAX_WAIT = 5
_OFFLINE = "Or give a checkout with --pytorch-root DIR."


def download_checkout(commit: str, directory: Path) -> Path:
    """Return a folder below `directory` that is laid out as a checkout. An intact earlier download is used again."""
    if not re.fullmatch(r"[0-9a-f]{7,40}", commit):
        raise OpmatrixError(f"this torch does not record its commit ({commit!r}). Give --pytorch-root DIR instead.")
    root = directory / commit
    if _is_intact(root):
        return root
    files = _fetch_from_any(commit)
    try:
        for name, data in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(root / name, data)
        # Written last, so that an interrupted download does not count.
        write_atomically(root / _MANIFEST, encode_with_checksum({name: _hash(data) for name, data in files.items()}))
    except (OSError, OpmatrixError) as error:
        raise UnwritableError(f"{root}: cannot keep the download ({error}). Choose another --cache-dir.") from None
    return root


class UnwritableError(OpmatrixError):
    """The files were fetched, but could not be written to the cache."""


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_intact(root: Path) -> bool:
    with contextlib.suppress(OSError):
        if hashes := decode_if_intact((root / _MANIFEST).read_bytes(), dict[str, str]):
            return all(_hash((root / name).read_bytes()) == expected for name, expected in hashes.items())
    return False


def _servers() -> list[Server]:
    """The servers to try. In Actions, GITHUB_API_URL may name an Enterprise Server that does not mirror PyTorch."""
    public, selected = server_at("github.com"), selected_server(os.environ)
    if selected is None or selected.host == public.host:
        return [selected or public]
    # There, GITHUB_TOKEN is the Enterprise Server's, and must not go to github.com.
    return [selected] if is_loopback(selected.api) else [selected, Server(public.api, public.host, token_variables=())]


def _fetch_from_any(commit: str) -> dict[str, bytes]:
    *mirrors, last = _servers()
    for mirror in mirrors:
        with contextlib.suppress(OpmatrixError):
            return _fetch_all(mirror, commit)
    return _fetch_all(last, commit)


def _fetch_all(server: Server, commit: str) -> dict[str, bytes]:
    client = Client(server, token_from_environment(server, os.environ), _MAX_WAIT, raw=True, size_limit=SIZE_LIMIT)
    files = {}
    for name in (f"{TEST_FOLDER}/{name}" for name in TEST_FILES):
        if (data := _fetch(client, commit, name)) is None:
            remedy = (
                "If this torch was built from a fork, give its checkout with --pytorch-root DIR."
                if server.host == "github.com"
                else f"GITHUB_API_URL selects that server: unset it to fetch from github.com. {_OFFLINE}"
            )
            raise OpmatrixError(f"{server.host} has no {name} at commit {commit} of {REPOSITORY}. {remedy}")
        files[name] = data
    pages = [[f"{DOCS_FOLDER}/{page}{suffix}" for suffix in DOCS_SUFFIXES] for page in DOCS_PAGES]
    for spellings in ([f"{TEST_FOLDER}/{ADDITIONAL_OPINFOS}"], [VERSION_FILE], *pages):
        for name in spellings:
            if (data := _fetch(client, commit, name)) is not None:
                files[name] = data
                break
    return files


def _fetch(client: Client, commit: str, name: str) -> bytes | None:
    """A file's bytes, or None when the commit lacks it."""
    reply = client.request("GET", f"{client.server.api}/repos/{REPOSITORY}/contents/{name}?ref={commit}")
    if reply.status == 404:
        return None
    if not reply.ok:
        raise client.error(reply, f"cannot fetch {name}", also=_OFFLINE)
    if reply.headers.get("content-type", "").startswith(("text/html", "application/json")):
        raise OpmatrixError(
            f"{client.server.host} sent a page in place of {name}. Check for a proxy's sign-in. {_OFFLINE}"
        )
    return reply.data
