"""Where a body lives, in a GitHub issue or in a file, and updating it while others may be editing it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import MEGABYTE, Decoded, decode, read_bytes, real_path, unix_lines, write_atomically
from opmatrix.system.github import Client, Response, Server, is_loopback, selected_server, server_at
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import printable
from opmatrix.tracker.changes import id_of
from opmatrix.tracker.merge import Merged
from opmatrix.tracker.state import unpack_comment, unposted_field

FILE_LIMIT = 4 * MEGABYTE
_ROUNDS = 12
_LOCK_WAIT = 60
_STATE_DATA = re.compile(r"(?<=opmatrix:state )((?:folded )?[A-Za-z0-9+/]{24})[A-Za-z0-9+/=]+(?: unposted=\S+)*")
T = TypeVar("T")
_ISSUES_SEARCHED = 100
_MAY_EXIST = "It may have been created all the same, so it was not sent again. Look on GitHub."
_REPOSITORY = r"(?P<repository>[A-Za-z0-9_-]+/(?!\.\.?(?:[/#]|$))[A-Za-z0-9._-]+)"
_NUMBER = r"(?P<number>[1-9][0-9]{0,9})"
_SHORT = re.compile(rf"{_REPOSITORY}(?:#{_NUMBER})?")
_URL = re.compile(
    rf"(?:https?://)?(?P<host>[a-z0-9][a-z0-9.-]*(?::[0-9]{{1,5}})?)/{_REPOSITORY}"
    rf"(?:/(?P<kind>issues|pull)(?:/{_NUMBER})?)?/?(?(number)(?:[/?#].*)?)",
    re.IGNORECASE,
)


class Address(Struct, frozen=True):
    host: str
    """The host in the URL, or empty if the issue was not given as a URL."""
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


class _Comment(msgspec.Struct):
    body: str | None = None


class _Issue(msgspec.Struct):
    number: int
    html_url: str = ""
    title: str = ""
    state: str = "open"
    body: str | None = None
    labels: list[object] = []
    pull_request: object = None


def _issues_url(client: Client, address: Address) -> str:
    return f"{client.server.api}/repos/{address.repository}/issues"


class IssueBody:
    def __init__(self, client: Client, address: Address) -> None:
        self.place = str(address)
        self._client = client
        self._url = f"{_issues_url(client, address)}/{address.number}"
        self._first_read = True
        self._attempt = 0

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # GitHub has no lock, and no conditional PATCH

    def read(self) -> str:
        self._client.pace()  # now, so that no wait falls between this read and the write
        reply = self._client.request("GET", self._url)
        if not reply.ok:
            raise _error(self._client, reply, self.place)
        issue = self._client.decode(reply, _Issue, self.place)
        if issue.pull_request is not None:
            raise pull_request_error(self.place)
        if reply.url != self._url:
            warn(f"{self.place} has moved to {self._client.redact(issue.html_url)}.")
        if issue.state == "closed" and self._first_read:
            warn(f"{self.place} is closed, and stays closed.")
        self._url, self._first_read = reply.url, False
        return issue.body or ""

    def write(self, text: str) -> bool:
        """Replace the body. If that has to be tried again, wait and return False, so that the caller reads it anew."""
        self._attempt += 1
        reply = self._client.send("PATCH", self._url, {"body": text})
        if reply.ok:
            self._url = reply.url
        elif not self._client.wait_to_retry(reply, self._attempt):
            raise _error(self._client, reply, self.place)
        return reply.ok

    def post(self, comment: str) -> None:
        reply = self._client.request("POST", self._comments_url, {"body": comment})
        if not reply.ok:
            place = f"{self.place} was updated, but posting the comment failed"
            raise _error(self._client, reply, place, "The next run with --write posts it, unless it has arrived.")

    def comments(self) -> Iterator[str]:
        comments = _listed(self._client, f"{self._comments_url}?per_page=100", list[_Comment], self.place)
        return (comment.body or "" for comment in comments)

    @property
    def _comments_url(self) -> str:
        return f"{self._url.partition('?')[0]}/comments"


def _listed(client: Client, first_page: str, kind: type[list[T]], place: str) -> Iterator[T]:
    """The items of a list, with each page fetched only when it is reached."""
    url: str | None = first_page
    while url:
        reply = client.request("GET", url)
        if not reply.ok:
            raise _error(client, reply, place)
        yield from client.decode(reply, kind, place)
        url = client.next_page(reply)


def find_duplicate(client: Client, address: Address, title: str, block: str) -> int | None:
    """The number of an open issue with this title and block, among the newest hundred."""
    listed = _listed(client, f"{_issues_url(client, address)}?state=open&per_page=100", list[_Issue], str(address))
    # GitHub lists pull requests among the issues, and a busy repository has more of them.
    for issue in islice((issue for issue in listed if issue.pull_request is None), _ISSUES_SEARCHED):
        if issue.title == title and f"opmatrix:begin name={block} " in (issue.body or ""):
            return issue.number
    return None


def create_issue(client: Client, address: Address, title: str, body: str, labels: tuple[str, ...]) -> tuple[int, str]:
    """Open an issue, and return its number and its URL."""
    payload = {"title": title, "body": body, **({"labels": labels} if labels else {})}
    reply = client.request("POST", _issues_url(client, address), payload)
    if not reply.ok:
        raise _error(client, reply, str(address), _MAY_EXIST if reply.in_doubt else "")
    issue = client.decode(reply, _Issue, str(address))
    if labels and not issue.labels:
        warn("GitHub dropped the labels: setting them takes push access.")
    return issue.number, client.redact(issue.html_url)


def _error(client: Client, reply: Response, place: str, also: str = "") -> OpmatrixError:
    if reply.rate_limited:
        return client.error(reply, place, also=f"A higher --max-wait waits longer. {also}")
    variable = client.server.token_variables[0]
    access = "that the token can see the repository" if client.token else f"set {variable} for a private repository"
    remedies = {
        403: "The token needs write access to issues: in Actions, `permissions: issues: write`.",
        404: f"Check the name and the number, and {access}.",
        410: "The issue was deleted, or the repository has issues turned off. Open another with --create.",
        422: _remedy_for_invalid(reply),
    }
    return client.error(reply, place, remedies.get(reply.status, ""), also)


def _remedy_for_invalid(reply: Response) -> str:
    fields = set(reply.invalid_fields)
    if fields & {"labels", "name"}:
        return "Check each --label."
    if "title" in fields:
        return "Choose another --title."
    return "Pass a lower --limit." if "too long" in reply.message.lower() else "GitHub refuses it as it is."


class FileBody:
    """A Markdown file, which keeps its encoding and its line ends."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.place = str(path)
        self._path = path
        self._create = create
        self._decoded = Decoded("", "utf-8", b"")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import SoftFileLock, Timeout

        # A soft lock leaves no file behind, and holds on a network drive.
        real = real_path(self._path)
        lock = SoftFileLock(real.with_name(f".{real.name[:60]}.opmatrix-lock"))
        try:
            if not real.parent.is_dir():
                raise OpmatrixError(f"{self.place}: cannot write: there is no such folder. Nothing was changed.")
            lock.acquire(timeout=_LOCK_WAIT)
        except Timeout:
            raise OpmatrixError(
                f"{self.place} is locked by another run. If none is running, delete {lock.lock_file}."
            ) from None
        except OSError as error:
            raise OpmatrixError(f"{self.place}: cannot write: {error.strerror}. Nothing was changed.") from None
        try:
            yield
        finally:
            lock.release()

    def read(self) -> str:
        if self._path.exists():
            self._decoded = decode(read_bytes(self._path, "Markdown file", FILE_LIMIT), self.place)
        elif not self._create:
            raise OpmatrixError(f"{self.place}: there is no such file. Check the path, or add --create.")
        return self._decoded.text

    def write(self, text: str) -> bool:
        write_atomically(self._path, self._decoded.encode(text))
        return True


Body = FileBody | IssueBody
"""Each can be `locked` against other runs, `read`, and written. A `write` that returns False asks for another try."""


class Update(Struct, frozen=True):
    before: str
    merged: Merged

    @property
    def changed(self) -> bool:
        return self.merged.body != self.before


def store(body: Body, planned: Update, plan_again: Callable[[str], Update]) -> Update:
    """Write, but only straight after a read that found the body as it was. Otherwise plan again."""
    sent: Update | None = None
    with body.locked():
        for _ in range(_ROUNDS):
            text = body.read()
            if text != planned.before:
                planned = plan_again(text)
            elif body.write(planned.merged.body):
                return planned
            else:
                sent = planned
            if not planned.changed:
                return sent or planned  # a write can take effect although its reply is lost
    raise OpmatrixError(f"{body.place} keeps changing while it is being merged. Run again in a moment.")


def post_comments(issue: IssueBody, done: Update) -> int:
    """Post the comments that the body holds, unless they have arrived, and then drop them from it."""
    posted = 0
    for packed in done.merged.unposted:
        comment = unpack_comment(packed)
        left_over = packed in done.before
        if not (left_over and any(id_of(comment) in found for found in issue.comments())):
            issue.post(comment)
            posted += 1

    def without_comments(text: str) -> Update:
        cleared = text
        for packed in done.merged.unposted:
            cleared = cleared.replace(unposted_field(packed), "")
        return Update(text, replace(done.merged, body=cleared))

    if done.merged.unposted:
        store(issue, without_comments(done.merged.body), without_comments)
    return posted


def diff_text(update: Update, place: str, terminal: Terminal) -> str:
    """A unified diff to read. The state comment is cut short, and control characters cannot reach the terminal."""
    from difflib import unified_diff

    before, after = (
        unix_lines(text).removesuffix("\n").split("\n") if text else [] for text in (update.before, update.merged.body)
    )
    styles = {"+": "green", "-": "red", "@": "dim"}
    return "".join(
        terminal.paint(printable(_STATE_DATA.sub(r"\1...", line)), styles.get(line[0], "")) + "\n"
        for line in unified_diff(before, after, place, f"{place} (updated)", n=2, lineterm="")
    )
