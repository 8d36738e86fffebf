"""The output options of the commands that print tables of findings: `gaps`, `audit` and `diff`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from opmatrix.cli.options import format_option, output_option
from opmatrix.cli.output import emit
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.formats import format_of
from opmatrix.views.sections import Page, page_markdown, page_text

_FORMATS = ("text", "markdown", "json")
_ROWS_AS_TEXT = 25


def page_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`--limit`, `--format` and `-o`."""
    limit_help = f"Rows in each table; 0 is all (default: {_ROWS_AS_TEXT} as text, all in Markdown). JSON holds all."
    function = format_option(*_FORMATS)(output_option(function))
    return click.option("--limit", type=click.IntRange(0), metavar="N", help=limit_help)(function)


def emit_page(document: object, page: Page, output_format: str | None, limit: int | None, output: Path | None) -> None:
    match output_format or format_of(output, _FORMATS):
        case "json":
            text = json_text(document)
        case "markdown":
            text = page_markdown(page, limit or 0)
        case _:
            text = page_text(page, Terminal.for_output(output), _ROWS_AS_TEXT if limit is None else limit)
    emit(text, output)
