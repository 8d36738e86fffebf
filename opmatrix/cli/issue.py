"""`opmatrix issue`."""

import os
from pathlib import Path

import click

from opmatrix.cli.options import EVIDENCE, PATH, SELECTION, examples, with_settings
from opmatrix.cli.output import emit
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.github import Client, find_token
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import plural
from opmatrix.tracker.markers import BODY_LIMIT, DEFAULT_NAME, MAX_WAIT, block_name
from opmatrix.tracker.merge import Merger, refusal_to_publish, remembered_settings
from opmatrix.tracker.publish import (
    Address,
    Body,
    FileBody,
    IssueBody,
    Update,
    choose_server,
    create_issue,
    diff_text,
    find_duplicate,
    parse_address,
    post_comments,
    store,
)
from opmatrix.tracker.state import BlockSelection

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
@click.option("--comment", is_flag=True, help="Also post what regressed, was fixed or is new.")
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
    """Rewrite one marked block of a GitHub issue: the totals, then a checkbox for each fault.

    Text outside the block is left alone, and notes added to an item follow it. The block remembers its operators,
    transforms and ranking; --usage default goes back to the default ranking. The token comes from GH_TOKEN,
    GITHUB_TOKEN or `gh auth token`, and GITHUB_API_URL selects the server.
    """
    block = block_name(block)
    if (target is None) == (body_file is None):
        raise OpmatrixError("name either an issue, as OWNER/REPO#NUMBER or by its URL, or a file, with --body-file.")
    if (title is not None or labels) and not (create and target):
        raise OpmatrixError("--title and --label describe a new issue. Use them with OWNER/REPO and --create.")
    body: Body
    if body_file is not None:
        body = FileBody(body_file, create=create)
    else:
        address, client = _connect(target or "", create, write, max_wait)
        if create:
            merger = _merger(settings, block, limit, write, force)
            _create(client, address, merger, (title or "").strip() or _TITLE, labels, write)
            return
        body = IssueBody(client, address)
    text = body.read()
    settings = _with_remembered(settings, text, body.place, block)
    _update(body, text, _merger(settings, block, limit, write, force), write, comment)


def _say(text: str) -> None:
    click.echo(text, err=True)


def _connect(target: str, create: bool, write: bool, max_wait: int) -> tuple[Address, Client]:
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


def _with_remembered(settings: Settings, text: str, place: str, block: str) -> Settings:
    completed = remembered_settings(text, place, block, settings)
    if flags := BlockSelection.of(completed).flags_beyond(BlockSelection.of(settings)):
        _say(f"Keeping the block's selection: {flags}")
    return completed


def _merger(settings: Settings, block: str, limit: int, write: bool, force: bool) -> Merger:
    matrix = OperatorSet.from_settings(settings).matrix(scripts=False)
    if refusal := "" if force else refusal_to_publish(matrix):
        if write:
            raise OpmatrixError(refusal)
        warn(refusal)
    return Merger(matrix, block, limit, BlockSelection.of(settings))


def _update(body: Body, text: str, merger: Merger, write: bool, comment: bool) -> None:
    """Print the diff and the comment, and with `write` store the one and post the other."""
    issue = body if isinstance(body, IssueBody) else None
    warned: set[str] = set()

    def plan(text: str) -> Update:
        merged = merger.merge(text, body.place, comment=comment, queue=issue is not None)
        for warning in merged.warnings:
            if warning not in warned:
                warn(warning)
        warned.update(merged.warnings)
        return Update(text, merged)

    done = plan(text)
    if write and done.changed:
        done = store(body, done, plan)
    merged = done.merged
    comment_body = merged.comment
    if done.changed:
        emit(
            diff_text(done, body.place, Terminal.of_stdout())
            + (f"\nComment:\n\n{comment_body}" if comment_body else "")
        )
        facts = [
            merged.changes.describe() or "no fault changed" + (", so there is no comment" if comment else ""),
            f"{plural(merged.folded, 'item')} folded" if merged.folded else "",
        ]
        outcome = f"{body.place} ({'; '.join(filter(None, facts))})."
        _say(f"Updated {outcome}" if write else f"Would update {outcome} Nothing was written; add --write.")
    else:
        _say(f"{body.place} is up to date.")
    if issue and write:
        if posted := post_comments(issue, done):
            _say("Posted the comment." if posted == 1 else f"Posted {posted} comments.")
    elif issue and any(packed in text for packed in merged.unposted):
        _say("An earlier run's comment may not have been posted. The next run with --write sees to it.")
    elif write and comment_body:
        _say("A file takes no comments, so the comment was only printed.")


def _create(client: Client, address: Address, merger: Merger, title: str, labels: tuple[str, ...], write: bool) -> None:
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
