"""Connections: which addresses are safe for a token, proxies, certificates, and replies of a bounded size."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.github_hosts import is_loopback

if TYPE_CHECKING:
    import urllib3

_CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


def connection_pool(url: str) -> "urllib3.PoolManager":
    """A pool for `url` that honours the proxy and certificate variables, and neither retries nor follows redirects."""
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    parts = urlsplit(url)
    timeout = urllib3.Timeout(connect=15, read=60)
    options: dict[str, Any] = {"retries": False, "timeout": timeout, "ca_certs": _certificates()}
    proxies = {} if is_loopback(url) or proxy_bypass(parts.netloc) else getproxies()
    scheme = parts.scheme if parts.scheme in proxies else "all"
    if scheme in proxies:
        return _proxy_pool(proxies[scheme].strip(), f"{scheme.upper()}_PROXY", options)
    return urllib3.PoolManager(**options)


def _certificates() -> str | None:
    """The bundle that the user names, or None for the system's."""
    for variable in _CERTIFICATE_VARIABLES:
        if path := os.environ.get(variable):
            if not os.path.isfile(path):
                raise OpmatrixError(f"{variable} names {path!r}, which is no file. Give a PEM bundle, or unset it.")
            return path
    return None


def _proxy_pool(proxy: str, variable: str, options: dict[str, Any]) -> "urllib3.PoolManager":
    """Messages leave the proxy's address out, since it may hold a password."""
    import urllib3

    try:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        if (address.scheme or "").startswith("socks"):
            if not importlib.util.find_spec("socks"):
                raise OpmatrixError(f"{variable} names a SOCKS proxy. Run `pip install PySocks`, or use an HTTP proxy.")
            from urllib3.contrib.socks import SOCKSProxyManager

            return SOCKSProxyManager(address.url, **options)
        if not address.host:
            raise ValueError("no host")
        headers = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=headers, **options)
    except ValueError:
        raise OpmatrixError(f"{variable} must look like http://HOST:PORT or http://USER:PASSWORD@HOST:PORT.") from None


def advice_for_final(error: BaseException) -> str:
    """What to do about a failed connection that another try would not change. Empty for any other."""
    import ssl

    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError) or getattr(cause, "library", "") in ("X509", "PEM"):
            return "Set SSL_CERT_FILE or REQUESTS_CA_BUNDLE to a PEM file that holds your organisation's certificate."
        if "Tunnel connection failed: 407" in str(cause):  # http.client gives the status in no other way
            return "The proxy wants a name and password. Write HTTPS_PROXY as http://USER:PASSWORD@HOST:PORT."
        cause = cause.__cause__ or cause.__context__
    return ""


def read_body(response: "urllib3.BaseHTTPResponse", limit: int) -> bytes | None:
    """A reply's body, or None when it has more than `limit` bytes."""
    with response:
        data = response.read(limit + 1)
        if len(data) > limit:
            return None
        response.read(1)  # a reply that was cut short shows only now
        return data
