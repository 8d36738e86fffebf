"""Which issue is meant, which server holds it, and which token goes to that server."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.github_hosts import (
    Server,
    is_loopback,
    selected_server,
    server_at,
    token_from_environment,
    token_from_gh,
)

_REPOSITORY = r"(?P<repository>[A-Za-z0-9_-]+/(?!\.\.?(?:[/#]|$))[A-Za-z0-9._-]+)"
_NUMBER = r"(?P<number>[1-9][0-9]{0,9})"
_SHORT = re.compile(rf"{_REPOSITORY}(?:#{_NUMBER})?")
_URL = re.compile(
    rf"(?:https?://)?(?P<host>[a-z0-9][a-z0-9.-]*(?::[0-9]{{1,5}})?)/{_REPOSITORY}"
    rf"(?:/(?P<kind>issues|pull)(?:/{_NUMBER})?)?/?(?(number)(?:[/?#].*)?)",
    re.IGNORECASE,
)


class Address(NamedTuple):
    host: str
    """Empty unless a URL named one."""
    repository: str
    number: int | None

    def __str__(self) -> str:
        return f"{self.repository}#{self.number}" if self.number else self.repository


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
    server = selected_server(environment)
    if server is None:
        return server_at(address.host or environment.get("GH_HOST", "").strip().lower() or "github.com")
    if address.host not in ("", server.host) and not is_loopback(server.api):
        raise OpmatrixError(
            f"the URL is on {address.host}, but GITHUB_API_URL selects {server.host}. "
            f"Unset it, or write {address} instead."
        )
    return server


def find_token(server: Server, environment: Mapping[str, str]) -> str:
    """The token from the environment, or else from a `gh` that is logged in, or nothing."""
    return token_from_environment(server, environment) or token_from_gh(server.host, environment)
