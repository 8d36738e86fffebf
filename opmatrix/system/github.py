"""The client of GitHub's REST API: which server and token to use, redirects, rate limits and retries."""

import contextlib
import re
import time
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import msgspec

from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import MEGABYTE
from opmatrix.system.package import __version__
from opmatrix.system.text import one_line

T = TypeVar("T")

API_VERSIONS = ("2022-11-28", "2026-03-10")
"""Enterprise Servers know the first. The second takes over when GitHub retires it."""
TRIES = 5
_REDIRECT_LIMIT = 5
_BETWEEN_WRITES = 1.0
_NO_REPLY = 0
_TOKEN = re.compile(r"[!-~]+")
_TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")
_ENTERPRISE_VARIABLES = ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")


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
    """The scheme and host of an address. A token follows a redirect only if these stay the same."""
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")


class Server(msgspec.Struct, frozen=True):
    api: str
    host: str
    """The name that `gh auth token --hostname` takes, such as github.com."""
    token_variables: tuple[str, ...]


def server_at(host: str) -> Server:
    if _is_run_by_github(host):
        return Server(f"https://api.{host}", host, _TOKEN_VARIABLES)
    return Server(f"https://{host}/api/v3", host, _ENTERPRISE_VARIABLES)


def selected_server(environment: Mapping[str, str]) -> Server | None:
    """The server that GITHUB_API_URL selects."""
    api = environment.get("GITHUB_API_URL", "").strip().rstrip("/")
    if not api:
        return None
    if not is_secure(api) or set(api) & set("@?# "):
        raise OpmatrixError(
            "GITHUB_API_URL must look like https://api.github.com or https://HOST/api/v3, without a password. "
            "Plain http:// would expose the token, so it is for localhost only."
        )
    _, host = origin(api)
    if _is_run_by_github(host.removeprefix("api.")):
        return Server(api, host.removeprefix("api."), _TOKEN_VARIABLES)
    # In Actions on an Enterprise Server, the job's own token is in GITHUB_TOKEN.
    return Server(api, host, _ENTERPRISE_VARIABLES + _TOKEN_VARIABLES)


def _is_run_by_github(host: str) -> bool:
    return host == "github.com" or host.endswith(".ghe.com")


def token_from_environment(server: Server, environment: Mapping[str, str]) -> str:
    for variable in server.token_variables:
        if token := environment.get(variable, "").strip():
            if not _TOKEN.fullmatch(token):
                raise OpmatrixError(f"{variable} holds spaces or characters that no token has. Set it again.")
            return token
    return ""


def find_token(server: Server, environment: Mapping[str, str]) -> str:
    """The token from the environment, or else from a `gh` that is logged in, or nothing."""
    import shutil
    import subprocess

    if token := token_from_environment(server, environment):
        return token
    program = shutil.which("gh", path=environment.get("PATH", ""))
    if program is None:
        return ""
    command = [program, "auth", "token", "--hostname", server.host]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    token = done.stdout.decode("ascii", "replace").strip()
    return token if done.returncode == 0 and _TOKEN.fullmatch(token) else ""


class Response(msgspec.Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    data: bytes
    url: str
    """The address after all redirects."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def in_doubt(self) -> bool:
        """Whether the outcome is unknown: after a server error or a lost reply, a write may still have been made."""
        return self.status == _NO_REPLY or self.status >= 500

    @property
    def rate_limited(self) -> bool:
        message = self.message.lower()
        if self.status != 403:
            return self.status == 429 or (self.status == 422 and "submitted too quickly" in message)
        spent = self.headers.get("x-ratelimit-remaining") == "0"
        return spent or "retry-after" in self.headers or "rate limit" in message or "abuse detection" in message

    @property
    def message(self) -> str:
        if self.status == _NO_REPLY:
            return self.data.decode()
        body = self._error_body()
        return "; ".join(filter(None, [body.message, *map(str, body.errors or ())]))

    @property
    def invalid_fields(self) -> list[str]:
        """The fields that a 422 objects to."""
        return [detail.field for detail in self._error_body().errors or () if not isinstance(detail, str)]

    def _error_body(self) -> "_ErrorBody":
        try:
            return msgspec.json.decode(self.data, type=_ErrorBody)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return _ErrorBody()


class _ErrorDetail(msgspec.Struct):
    code: str = ""
    message: str = ""
    resource: str = ""
    field: str = ""
    value: object = None

    def __str__(self) -> str:
        subject = " ".join(filter(None, [self.resource, self.field, "" if self.value is None else repr(self.value)]))
        return ": ".join(filter(None, [subject[:100], self.message or self.code]))


class _ErrorBody(msgspec.Struct):
    message: str = ""
    errors: list[_ErrorDetail | str] | None = None


class Client:
    def __init__(
        self, server: Server, token: str, max_wait: float, *, raw: bool = False, size_limit: int = 32 * MEGABYTE
    ) -> None:
        """`raw` asks for the bytes of files. If those are on another host, they are fetched without the token."""
        self.server = server
        self.token = token
        self._max_wait = max_wait
        self._raw = raw
        self._size_limit = size_limit
        self._versions = list(API_VERSIONS)
        self._last_write: float | None = None

    def request(self, method: str, url: str, payload: object = None) -> Response:
        """Send a GET or a POST, with retries. A POST is repeated only after a rate limit, which never creates twice."""
        attempt = 1
        while True:
            reply = self.send(method, url, payload)
            if (method == "POST" and reply.in_doubt) or not self.wait_to_retry(reply, attempt):
                return reply
            attempt += 1

    def send(self, method: str, url: str, payload: object = None) -> Response:
        """Send a request once, following redirects."""
        if method != "GET":
            self.pace()
        for _ in range(_REDIRECT_LIMIT + 1):
            reply = self._exchange(method, url, payload)
            if reply.status in (400, 410) and "version" in reply.message.lower() and len(self._versions) > 1:
                del self._versions[0]
            elif reply.status in ((301, 302, 303, 307, 308) if method == "GET" else (301, 307, 308)):
                url = self._safe_target(reply, reply.headers.get("location", ""))
            else:
                if method != "GET":
                    self._last_write = time.monotonic()
                return reply
        raise OpmatrixError(f"{self.server.host} redirects in a circle. Open the address in a browser to see why.")

    def pace(self) -> None:
        """Keep writes a second apart, as GitHub asks."""
        if self._last_write is not None:
            time.sleep(max(self._last_write + _BETWEEN_WRITES - time.monotonic(), 0))
            self._last_write = None

    def wait_to_retry(self, reply: Response, attempt: int) -> bool:
        """Sleep as long as the reply asks and return True, or return False if another try is of no use."""
        if attempt >= TRIES or not (reply.rate_limited or reply.in_doubt):
            return False
        seconds = _seconds_to_wait(reply, attempt)
        if seconds > self._max_wait:
            return False
        cause = "rate limit reached" if reply.rate_limited else self._describe(reply)
        warn(f"{self.server.host}: {cause}; try {attempt + 1} of {TRIES} follows in {seconds:.0f} s.")
        time.sleep(seconds)
        return True

    def decode(self, reply: Response, kind: type[T], place: str) -> T:
        """Decode the JSON of a successful reply."""
        try:
            return msgspec.json.decode(reply.data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise OpmatrixError(
                f"{place}: the reply of {self.server.api} is not what GitHub's API sends. Check GITHUB_API_URL."
            ) from None

    def next_page(self, reply: Response) -> str | None:
        link = re.search(r'<([^>]+)>; *rel="next"', reply.headers.get("link", ""))
        return self._safe_target(reply, link[1]) if link else None

    def error(self, reply: Response, place: str, remedy: str = "", also: str = "") -> OpmatrixError:
        """`remedy` replaces the usual advice, and `also` follows it."""
        return OpmatrixError(f"{place}: {self._describe(reply)}. {remedy or self._remedy(reply)} {also}".rstrip())

    def redact(self, text: str) -> str:
        """Return a server's message as one short line, without the token."""
        return one_line(text.replace(self.token, "[token]") if self.token else text)[:300]

    def _describe(self, reply: Response) -> str:
        message = self.redact(reply.message).rstrip(".")
        if reply.status == _NO_REPLY:
            return f"no reply from {self.server.api} ({message})"
        return f"GitHub answered {reply.status}" + (f" ({message})" if message else "")

    def _remedy(self, reply: Response) -> str:
        if reply.rate_limited:
            variables = () if self.token else self.server.token_variables
            more = f", or set {variables[0]} for a higher limit" if variables else ""
            wait = _seconds_to_wait(reply, 1)
            return f"This is a rate limit, which asks for a wait of {wait:.0f} s. Run again later{more}."
        if reply.in_doubt:
            return "Check the network, HTTPS_PROXY and GITHUB_API_URL, and run again."
        if reply.status == 401:
            return "The token is wrong or has expired. Renew it, or unset it."
        return "Check the address and GITHUB_API_URL."

    def _exchange(self, method: str, url: str, payload: object) -> Response:
        from opmatrix.system.http import exchange

        headers = {
            "Accept": "application/vnd.github.raw" if self._raw else "application/vnd.github+json",
            "User-Agent": f"opmatrix/{__version__}",
            "X-GitHub-Api-Version": self._versions[0],
        }
        if self.token and origin(url) == origin(self.server.api):
            headers["Authorization"] = f"Bearer {self.token}"
        if payload is not None:
            headers["Content-Type"] = "application/json"
        body = None if payload is None else msgspec.json.encode(payload)
        try:
            return Response(*exchange(method, url, headers, body, self._size_limit, direct=is_loopback(url)), url)
        except ConnectionError as error:
            return Response(_NO_REPLY, {}, str(error).encode(errors="replace"), url)

    def _safe_target(self, reply: Response, target: str) -> str:
        """Resolve a redirect or a link, and refuse one that would take the token to another host."""
        with contextlib.suppress(ValueError):
            url = urljoin(reply.url, target)
            if origin(url) == origin(self.server.api) or (self._raw and is_secure(url)):
                return url
        raise OpmatrixError(
            f"{self.server.api} redirects to another host, or to an address that is not https, so nothing was sent "
            "there. If the server has moved, set GITHUB_API_URL."
        )


def _seconds_to_wait(reply: Response, attempt: int) -> float:
    with contextlib.suppress(KeyError, ValueError):
        return max(int(reply.headers["retry-after"]), 0)
    if reply.headers.get("x-ratelimit-remaining") == "0":
        with contextlib.suppress(KeyError, ValueError):
            return max(int(reply.headers["x-ratelimit-reset"]) - time.time(), 0) + 1
    return (60.0 if reply.rate_limited else 1.0) * 2.0 ** (attempt - 1)
