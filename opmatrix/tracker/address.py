"""Which issue is meant, which server holds it, and which token goes to that server."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.http import TOKEN_VARIABLES, chosen_api, is_loopback, is_token, origin

GITHUB = "github.com"
_REPOSITORY = r"(?P<repository>[A-Za-z0-9_-]+/(?!\.\.?(?:[/#]|$))[A-Za-z0-9._-]+)"
_NUMBER = r"(?P<number>[1-9][0-9]{0,9})"
_SHORT = re.compile(rf"{_REPOSITORY}(?:#{_NUMBER})?")
_URL = re.compile(
    rf"(?:https?://)?(?P<host>[a-z0-9][a-z0-9.-]*(?::[0-9]{{1,5}})?)/{_REPOSITORY}"
    rf"(?:/(?P<kind>issues|pull)(?:/{_NUMBER})?)?/?(?(number)(?:[/?#].*)?)",
    re.IGNORECASE,
)
_ENTERPRISE_VARIABLES = ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")


class Address(NamedTuple):
    host: str
    """Empty unless a URL named one."""
    repository: str
    number: int | None

    def __str__(self) -> str:
        return f"{self.repository}#{self.number}" if self.number else self.repository


class Server(NamedTuple):
    api: str
    host: str
    """As `gh` knows it."""
    token_variables: tuple[str, ...]


def parse_address(text: str) -> Address:
    match = _SHORT.fullmatch(text.strip()) or _URL.fullmatch(text.strip())
    if match is None:
        shown = re.sub(r"//[^/]*@", "//", text)  # a password in a URL stays out of the message
        raise OpmatrixError(f"{shown!r} names no issue. Write OWNER/REPO#NUMBER, or the issue's URL.")
    parts = match.groupdict()
    host = parts.get("host", "").lower().removeprefix("www.")
    address = Address(host, match["repository"], int(match["number"]) if match["number"] else None)
    if (parts.get("kind") or "").lower() == "pull":
        raise pull_request_error(str(address))
    return address


def pull_request_error(place: str) -> OpmatrixError:
    return OpmatrixError(f"{place} is a pull request, not an issue. Check the number. Nothing was written.")


def choose_server(address: Address, environment: Mapping[str, str]) -> Server:
    """GITHUB_API_URL decides; without it the URL's host, then GH_HOST, then github.com."""
    api = chosen_api(environment)
    if not api:
        host = address.host or environment.get("GH_HOST", "").strip().lower() or GITHUB
        if _is_run_by_github(host):
            return Server(f"https://api.{host}", host, TOKEN_VARIABLES)
        return Server(f"https://{host}/api/v3", host, _ENTERPRISE_VARIABLES)
    host = _web_host(api)
    if address.host not in ("", host) and not is_loopback(api):
        raise OpmatrixError(
            f"the URL is on {address.host}, but GITHUB_API_URL selects {host}. Unset it, or write {address} instead."
        )
    # In Actions on an Enterprise Server, the job's own token is in GITHUB_TOKEN.
    return Server(api, host, TOKEN_VARIABLES if _is_run_by_github(host) else _ENTERPRISE_VARIABLES + TOKEN_VARIABLES)


def _is_run_by_github(host: str) -> bool:
    return host == GITHUB or host.endswith(".ghe.com")


def _web_host(api: str) -> str:
    _, host = origin(api)
    return host.removeprefix("api.") if _is_run_by_github(host.removeprefix("api.")) else host


def find_token(server: Server, environment: Mapping[str, str]) -> str:
    """The token from the environment, or else from a `gh` that is logged in, or nothing."""
    for variable in server.token_variables:
        if token := environment.get(variable, "").strip():
            if not is_token(token):
                raise OpmatrixError(f"{variable} holds spaces or characters that no token has. Set it again.")
            return token
    return _token_from_gh(server.host, environment)


def _token_from_gh(host: str, environment: Mapping[str, str]) -> str:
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
    return token if done.returncode == 0 and is_token(token) else ""
