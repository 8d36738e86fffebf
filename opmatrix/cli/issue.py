"""`opmatrix issue`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from opmatrix.cli.options import EVIDENCE, PATH, SELECTION, examples, with_settings
from opmatrix.cli.output import emit
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import plural
from opmatrix.tracker.limits import BODY_LIMIT, MAX_WAIT
from opmatrix.tracker.markers import DEFAULT_NAME, block_name

if TYPE_CHECKING:
    from opmatrix.system.github import Client
    from opmatrix.tracker.address import Address
    from opmatrix.tracker.merge import Merger
    from opmatrix.tracker.publish import Body

_TITLE = "Function transform support"


@click.command(
    epilog=examples(
        "opmatrix issue OWNER/REPO#12 --top 125                     # print the diff",
        "opmatrix issue OWNER/REPO#12 --top 125 --write --comment   # update it, and post what changed",
        "opmatrix issue OWNER/REPO --create --write --transforms fast_vmap --title 'Batching rules'",
        "opmatrix issue --body-file README.md --top 60 --write",
    )
)
@click.argument("target", required=False, metavar="[OWNER/REPO#N | URL]")
@click.option("--write", is_flag=True, help="Make the change. Without it, only the diff is printed.")
@click.option("--create", is_flag=True, help="Open a new issue in OWNER/REPO, or create the --body-file.")
@click.option("--comment", is_flag=True, help="Also post the cells that changed.")
@click.option("--body-file", type=PATH, metavar="FILE", help="Update a Markdown file, offline.")
@click.option("--block", "--name", default=DEFAULT_NAME, metavar="NAME", help="Which block, where there are several.")
@click.option("--title", metavar="TEXT", help=f"The new issue's title (default: {_TITLE}).")
@click.option("--label", "labels", multiple=True, metavar="NAME", help="A label for the new issue. Repeatable.")
@click.option("--force", is_flag=True, help="Publish even a matrix that is mostly Unknown.")
@click.option(
    "--limit",
    type=click.IntRange(0),
    default=BODY_LIMIT,
    metavar="CHARACTERS",
    help=f"The most that the body may hold (default: {BODY_LIMIT}, as on GitHub); 0 folds nothing.",
)
@click.option(
    "--max-wait",
    type=click.IntRange(0, 86400),
    default=MAX_WAIT,
    metavar="SECONDS",
    help=f"Give up when a rate limit asks for a longer wait (default: {MAX_WAIT}).",
)
@with_settings(SELECTION, EVIDENCE)
def command(
    settings: Settings,
    target: str | None,
    write: bool,
    create: bool,
    comment: bool,
    body_file: Path | None,
    block: str,
    title: str | None,
    labels: tuple[str, ...],
    force: bool,
    limit: int,
    max_wait: int,
) -> None:
    """Rewrite one marked block of a GitHub issue: the summary, then a checklist for each transform.

    Text outside the block is left alone, and notes added to an item follow it. The token comes from GH_TOKEN,
    GITHUB_TOKEN or `gh auth token`, and GITHUB_API_URL selects the server.
    """
    from opmatrix.tracker.publish import FileBody

    block = block_name(block)
    if (target is None) == (body_file is None):
        raise OpmatrixError("name either an issue, as OWNER/REPO#NUMBER or by its URL, or a file, with --body-file.")
    if (title is not None or labels) and not (create and target):
        raise OpmatrixError("--title and --label describe a new issue. Use them with OWNER/REPO and --create.")
    if body_file is not None:
        body = FileBody(body_file, create=create)
        body.read()  # a wrong path should not cost a probe
        merger = _merger(settings, block, limit, write, force)
        if _update(body, merger, write, comment) and write:
            _say("A file takes no comments, so the comment was only printed.")
        return
    from opmatrix.tracker.issues import IssueBody

    address, client = _connect(target or "", create, write, max_wait)
    merger = _merger(settings, block, limit, write, force)
    if create:
        _create(client, address, merger, (title or "").strip() or _TITLE, labels, write)
        return
    issue = IssueBody(client, address)
    if (text := _update(issue, merger, write, comment)) and write:
        issue.comment(text)
        _say("Posted the comment.")


def _say(text: str) -> None:
    click.echo(text, err=True)


def _connect(target: str, create: bool, write: bool, max_wait: int) -> "tuple[Address, Client]":
    from opmatrix.system.github import Client
    from opmatrix.tracker.address import choose_server, find_token, parse_address

    address = parse_address(target)
    if create and address.number:
        raise OpmatrixError(f"--create opens a new issue, so it takes no number. Write {address.repository} alone.")
    if not (create or address.number):
        raise OpmatrixError(f"{address} names no issue. Write {address}#NUMBER, or open one with --create.")
    server = choose_server(address, os.environ)
    token = find_token(server, os.environ)
    if write and not token:
        variables = " or ".join(server.token_variables)
        raise OpmatrixError(f"--write needs a token for {server.host}. Set {variables}, or run `gh auth login`.")
    return address, Client(server, token, max_wait)


def _merger(settings: Settings, block: str, limit: int, write: bool, force: bool) -> "Merger":
    from opmatrix.project.workspace import Workspace
    from opmatrix.tracker.merge import Merger, refusal_to_publish

    matrix = Workspace(settings).matrix()
    if refusal := "" if force else refusal_to_publish(matrix):
        if write:
            raise OpmatrixError(refusal)
        warn(refusal)
    return Merger(matrix, block, limit)


def _update(body: "Body", merger: "Merger", write: bool, comment: bool) -> str:
    """Print the diff and what came of it. Return the comment, if one is wanted and there is something to say."""
    from opmatrix.tracker.changes import comment_text
    from opmatrix.tracker.publish import diff_text, update

    done = update(body, merger, write=write)
    merged = done.merged
    if merged.flagged:
        warn(f"{body.place}: {plural(merged.flagged, 'item')} ticked by hand, where the evidence says No.")
    if not done.changed:
        _say(f"{body.place} is up to date.")
        return ""
    text = comment_text(merged.changes, merger.matrix, merger.name) if comment else ""
    emit(diff_text(done, body.place, Terminal.of_stdout()) + (f"\nComment:\n\n{text}" if text else ""))
    facts = [
        merged.changes.describe() or "no cell changed" + (", so there is no comment" if comment else ""),
        f"{plural(merged.folded, 'row')} folded" if merged.folded else "",
    ]
    outcome = f"{body.place} ({'; '.join(filter(None, facts))})."
    _say(f"Updated {outcome}" if write else f"Would update {outcome} Nothing was written; add --write.")
    return text


def _create(
    client: "Client", address: "Address", merger: "Merger", title: str, labels: tuple[str, ...], write: bool
) -> None:
    from opmatrix.tracker.issues import create_issue, find_duplicate
    from opmatrix.tracker.publish import Update, diff_text

    if write and (duplicate := find_duplicate(client, address, title, merger.name)):
        _say(
            f"{address}#{duplicate} is open already, with this title and block, so nothing was created. "
            "Name it to update it, or choose another --title."
        )
        return
    new = Update("", merger.merge("", str(address)))
    emit(diff_text(new, str(address), Terminal.of_stdout()))
    if not write:
        _say(f"Would open {title!r} in {address}. Nothing was written; add --write.")
        return
    number, url = create_issue(client, address, title, new.merged.body, labels)
    emit(url)
    _say(f"Opened {address}#{number}.")
