"""Fetching the few files of one PyTorch commit that opmatrix reads, through GitHub's contents API."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from urllib.parse import urljoin, urlsplit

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
from opmatrix.system.cache import seal, unseal
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, write_atomically
from opmatrix.system.http import (
    GITHUB_API,
    REDIRECT_LIMIT,
    REDIRECTS,
    TOKEN_VARIABLES,
    USER_AGENT,
    chosen_api,
    connection_pool,
    is_loopback,
    is_secure,
    is_token,
    origin,
    read_body,
)

REPOSITORY = "pytorch/pytorch"
_MANIFEST = "manifest"
_OFFLINE = "Or give a checkout with --pytorch-root DIR."


def download_checkout(commit: str, directory: Path) -> Path:
    """Return a folder below `directory` that is laid out as a checkout. An intact earlier download is used again."""
    if not re.fullmatch(r"[0-9a-f]{7,40}", commit):
        raise OpmatrixError(f"this torch does not record its commit ({commit!r}). Give --pytorch-root DIR instead.")
    root = directory / commit
    if _is_intact(root):
        return root
    files = _fetch_all(commit)
    try:
        for name, data in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(root / name, data)
        # Written last, so that an interrupted download does not count.
        write_atomically(root / _MANIFEST, seal({name: _hash(data) for name, data in files.items()}))
    except (OSError, OpmatrixError) as error:
        raise UnwritableError(f"{root}: cannot keep the download ({error}). Choose another --cache-dir.") from None
    return root


class UnwritableError(OpmatrixError):
    """The download worked, and its folder does not."""


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_intact(root: Path) -> bool:
    with contextlib.suppress(OSError):
        if hashes := unseal((root / _MANIFEST).read_bytes(), dict[str, str]):
            return all(_hash((root / name).read_bytes()) == expected for name, expected in hashes.items())
    return False


def _fetch_all(commit: str) -> dict[str, bytes]:
    server = _Server(commit)
    files = {}
    for name in (f"{TEST_FOLDER}/{name}" for name in TEST_FILES):
        if (data := server.fetch(name)) is None:
            raise OpmatrixError(
                f"{server.host} has no {name} at commit {commit} of {REPOSITORY}. "
                "If this torch was built from a fork, give its checkout with --pytorch-root DIR."
            )
        files[name] = data
    pages = [[f"{DOCS_FOLDER}/{page}{suffix}" for suffix in DOCS_SUFFIXES] for page in DOCS_PAGES]
    for spellings in ([f"{TEST_FOLDER}/{ADDITIONAL_OPINFOS}"], [VERSION_FILE], *pages):
        for name in spellings:
            if (data := server.fetch(name)) is not None:
                files[name] = data
                break
    return files


class _Server:
    def __init__(self, commit: str) -> None:
        self._commit = commit
        self._api = chosen_api(os.environ) or GITHUB_API
        self.host = urlsplit(self._api).netloc
        token = next(filter(None, map(os.environ.get, TOKEN_VARIABLES)), "").strip()
        # These variables hold tokens for github.com, and the files are public, so no other remote host gets one.
        wanted = self._api == GITHUB_API or is_loopback(self._api)
        self._token = token if wanted and is_token(token) else ""
        self._pool = connection_pool(self._api)

    def fetch(self, name: str) -> bytes | None:
        """A file's bytes, or None when the commit lacks it."""
        url = f"{self._api}/repos/{REPOSITORY}/contents/{name}?ref={self._commit}"
        for _ in range(REDIRECT_LIMIT):
            status, headers, data = self._get(url, name)
            if status not in REDIRECTS:
                break
            url = urljoin(url, headers.get("location", ""))
            if not is_secure(url):
                raise OpmatrixError(f"{self.host} redirects {name} to an address that is not https. {_OFFLINE}")
        if status == 404:
            return None
        if status != 200:
            raise OpmatrixError(f"{self.host} answered {status} for {name}. {_remedy(status, headers)} {_OFFLINE}")
        if data is None:
            raise OpmatrixError(f"{self.host}: {name} is larger than the limit of {SIZE_LIMIT // MEGABYTE} MB.")
        if headers.get("content-type", "").startswith(("text/html", "application/json")):
            raise OpmatrixError(f"{self.host} sent a page in place of {name}. Check for a proxy's sign-in. {_OFFLINE}")
        return data

    def _get(self, url: str, name: str) -> tuple[int, dict[str, str], bytes | None]:
        from urllib3.exceptions import HTTPError

        headers = {"Accept": "application/vnd.github.raw", "User-Agent": USER_AGENT}
        own_host = origin(url) == origin(self._api)
        if self._token and own_host:
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            pool = self._pool if own_host else connection_pool(url)
            reply = pool.request("GET", url, headers=headers, redirect=False, preload_content=False)
            data = read_body(reply, SIZE_LIMIT)
        except (HTTPError, OSError) as error:
            raise OpmatrixError(
                f"cannot fetch {name} from {self.host} ({type(error).__name__}). Check the network. {_OFFLINE}"
            ) from None
        return reply.status, {key.lower(): value for key, value in reply.headers.items()}, data


def _remedy(status: int, headers: dict[str, str]) -> str:
    if status == 429 or headers.get("x-ratelimit-remaining") == "0" or "retry-after" in headers:
        return "Its rate limit is reached: wait, or set GH_TOKEN for a higher one."
    return "Renew or unset the token in GH_TOKEN or GITHUB_TOKEN." if status == 401 else "Try again later."
