"""Which GitHub server is meant, and which token goes to it."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from msgspec import Struct

from opmatrix.system.errors import OpmatrixError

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


class Server(Struct, frozen=True):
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


def token_from_gh(host: str, environment: Mapping[str, str]) -> str:
    import shutil
    import subprocess

    program = shutil.which("gh", path=environment.get("PATH", ""))
    if program is None:
        return ""
    command = [program, "auth", "token", "--hostname", host]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    token = done.stdout.decode("ascii", "replace").strip()
    return token if done.returncode == 0 and _TOKEN.fullmatch(token) else ""
