"""Printing a page, in the format that the options or the output file's name ask for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from opmatrix.cli.options import format_option, output_option
from opmatrix.cli.output import emit
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.formats import format_of
from opmatrix.views.layout import lay_out
from opmatrix.views.page import Page

_FORMATS = ("text", "markdown", "html", "json")
_ROWS_AS_TEXT = 25


def page_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`--limit`, `--format` and `-o`."""
    limit_help = f"Rows in each table; 0 is all (default: {_ROWS_AS_TEXT} as text, all in Markdown). JSON holds all."
    function = format_option(*_FORMATS)(output_option(function))
    return click.option("--limit", type=click.IntRange(0), metavar="N", help=limit_help)(function)


def emit_page(document: object, page: Page, output_format: str | None, limit: int | None, output: Path | None) -> None:
    """`document` is the JSON form of the page. `limit=0` shows every row."""
    output_format = output_format or format_of(output, _FORMATS) or "text"
    if limit is None:
        limit = _ROWS_AS_TEXT if output_format == "text" else 0
    if output_format == "json":
        emit(json_text(document), output)
    else:
        emit(lay_out(page, output_format, Terminal.for_output(output), limit), output)
