"""What the commands that use the network share."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.version import __version__

if TYPE_CHECKING:
    import urllib3

USER_AGENT = f"opmatrix/{__version__}"
GITHUB_API = "https://api.github.com"
TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")
REDIRECTS = (301, 302, 303, 307, 308)
REDIRECT_LIMIT = 5


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def is_secure(url: str) -> bool:
    """Whether it is https, or plain http that stays on this machine, and holds no password."""
    try:
        parts = urlsplit(url)
        private = parts.scheme == "https" or (parts.scheme == "http" and is_loopback(url))
        return private and bool(parts.hostname) and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        return False


def origin(url: str) -> tuple[str, str]:
    """A token follows a redirect only within one origin."""
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")


def chosen_api(environment: Mapping[str, str]) -> str:
    """The server that GITHUB_API_URL selects, or nothing."""
    api = environment.get("GITHUB_API_URL", "").strip().rstrip("/")
    if api and (not is_secure(api) or set(api) & set("@?# ")):
        raise OpmatrixError(
            f"GITHUB_API_URL must look like {GITHUB_API} or https://HOST/api/v3, without a password. "
            "Plain http:// would expose the token, so it is for localhost only."
        )
    return api


def is_token(text: str) -> bool:
    return bool(re.fullmatch(r"[!-~]+", text))


def connection_pool(url: str) -> "urllib3.PoolManager":
    """A pool for `url` that honours the proxy variables, and neither retries nor follows redirects by itself."""
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    parts = urlsplit(url)
    timeout = urllib3.Timeout(connect=15, read=60)
    direct = is_loopback(url) or proxy_bypass(parts.hostname or "")
    if proxy := None if direct else getproxies().get(parts.scheme):
        return urllib3.ProxyManager(proxy, retries=False, timeout=timeout)
    return urllib3.PoolManager(retries=False, timeout=timeout)


def read_body(response: "urllib3.BaseHTTPResponse", limit: int) -> bytes | None:
    """A reply's body, or None when it has more than `limit` bytes."""
    with response:
        data = response.read(limit + 1)
        if len(data) > limit:
            return None
        response.read(1)  # a reply that was cut short shows only now
        return data
