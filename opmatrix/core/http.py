"""What the commands that use the network share."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from opmatrix.core.version import __version__

if TYPE_CHECKING:
    import urllib3

USER_AGENT = f"opmatrix/{__version__}"


def connection_pool(url: str) -> "urllib3.PoolManager":
    """A pool for `url` that honours the proxy variables, and neither retries nor follows redirects by itself."""
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    parts = urlsplit(url)
    host = parts.hostname or ""
    timeout = urllib3.Timeout(connect=15, read=60)
    direct = host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(host)
    if proxy := None if direct else getproxies().get(parts.scheme):
        return urllib3.ProxyManager(proxy, retries=False, timeout=timeout)
    return urllib3.PoolManager(retries=False, timeout=timeout)
