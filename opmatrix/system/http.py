"""Connections: which addresses are safe for a token, proxies, and replies of a bounded size."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import urllib3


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
