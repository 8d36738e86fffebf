"""One HTTP exchange through `requests`, which deals with proxies, SOCKS and certificates.

This uses a transport adapter and not a session. A session would follow redirects and send credentials from `.netrc`,
and the GitHub client decides for itself where a token may go. The client imports this module only when it sends.
"""

import os
import ssl
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE

_CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_CONNECT_AND_READ_SECONDS = (15, 60)


class _Adapter(HTTPAdapter):
    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """By default, trust the system's certificates rather than certifi's: an organisation installs its own there."""
        if verify is not True:
            super().cert_verify(conn, url, verify, cert)


def exchange(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None, size_limit: int, *, direct: bool
) -> tuple[int, Mapping[str, str], bytes]:
    """Return the status, headers and body of the reply. A ConnectionError means that another try may work.

    `direct` ignores the proxy variables. Each call makes a new connection: the server may close an idle one, and a POST
    that met that could not be repeated.
    """
    host = urlsplit(url).hostname
    verify = next(filter(None, map(os.environ.get, _CERTIFICATE_VARIABLES)), True)
    proxies = {} if direct else requests.utils.get_environ_proxies(url)
    outer_error = sys.exc_info()[1]
    try:
        request = requests.Request(method, url, headers, data=body).prepare()
        with closing(_Adapter()) as adapter:
            response = adapter.send(request, timeout=_CONNECT_AND_READ_SECONDS, verify=verify, proxies=proxies)
            data = bytearray()
            for chunk in response.iter_content(MEGABYTE):
                data += chunk
                if len(data) > size_limit:
                    response.close()
                    raise OpmatrixError(f"a reply of {host} is larger than the limit of {size_limit // MEGABYTE} MB.")
    except (OSError, ValueError) as error:
        cause: BaseException = error
        while cause.__context__ and cause.__context__ is not outer_error:
            cause = cause.__context__
        if advice := _advice(error, cause):
            raise OpmatrixError(f"cannot connect to {host}: {advice}") from None
        raise ConnectionError(str(cause)) from None
    return response.status_code, response.headers, bytes(data)


def _advice(error: Exception, cause: BaseException) -> str:
    """What went wrong and what to do, if another try would fail in the same way. Otherwise the empty string."""
    is_missing_bundle = type(error) is OSError  # the other errors of `requests` have classes of their own
    is_bad_bundle = getattr(cause, "library", "") in ("X509", "PEM")
    if is_missing_bundle or is_bad_bundle or isinstance(cause, ssl.SSLCertVerificationError):
        return f"{cause}. Set SSL_CERT_FILE or REQUESTS_CA_BUNDLE to a PEM file with your organisation's certificate."
    if "Tunnel connection failed: 407" in str(cause):  # http.client gives the status in no other way
        return "the proxy wants a name and password. Write HTTPS_PROXY as http://USER:PASSWORD@HOST:PORT."
    if isinstance(error, ValueError):  # its text is left out, since it may quote the proxy's password
        return "its address or the proxy's is not valid. HTTPS_PROXY must look like http://USER:PASSWORD@HOST:PORT."
    return ""
