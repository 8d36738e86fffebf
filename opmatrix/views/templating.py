"""Rendering the Jinja2 files in templates/, or a user's own."""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, read_text
from opmatrix.system.package import bundled
from opmatrix.system.text import code_span, markdown_text, one_line, percent, plural
from opmatrix.views.layout import blocks_markdown
from opmatrix.views.totals import legend, totals_table
from opmatrix.views.wording import describe_share

if TYPE_CHECKING:
    import jinja2

SIZE_LIMIT = 4 * MEGABYTE
_OWN = "<your template>"


def render(name: str, context: Mapping[str, object], *, override: Path | None = None, html: bool = False) -> str:
    """Render templates/`name`, or `override`, which may extend or include shipped templates and its neighbours.

    `html` escapes every value. Markdown templates escape with the filters `code` and `text`, or in a table
    `cell_code` and `cell_text`. `markdown` lays out a list of the page model's blocks.
    """
    loaded: set[str] = set()
    environment = _environment(override, loaded, html)
    try:
        return environment.get_template(_OWN if override else name).render(context)
    except (OpmatrixError, MemoryError):
        raise
    except Exception as error:  # a user's template can raise anything
        if override is None:
            raise
        raise OpmatrixError(_describe_error(error, override, loaded, context)) from None


def _environment(override: Path | None, loaded: set[str], html: bool) -> "jinja2.Environment":
    import jinja2

    def load(name: str) -> tuple[str, str, None] | None:
        path = override if name == _OWN else _find(name, override)
        if path is None:
            return None
        loaded.add(str(path))
        return read_text(path, "template", SIZE_LIMIT), str(path), None

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(load),
        undefined=jinja2.StrictUndefined,
        autoescape=html,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        percent=percent,
        share=describe_share,
        plural=plural,
        totals=lambda summary: totals_table(summary, meanings=True),
        legend=legend,
        markdown=lambda blocks, level=2: blocks_markdown(blocks, level=level).rstrip("\n"),
        code=lambda value: code_span(str(value)),
        text=lambda value: markdown_text(str(value)),
        cell_code=lambda value: code_span(str(value), in_table=True),
        cell_text=lambda value: markdown_text(str(value), in_table=True),
    )
    return environment


def _find(name: str, override: Path | None) -> Path | None:
    """A template beside the user's own, or else the shipped one. A template never finds itself."""
    if override and (beside := override.parent / name).is_file() and not beside.samefile(override):
        return beside
    shipped = bundled("templates") / name
    return shipped if shipped.is_file() else None


def _describe_error(error: Exception, override: Path, loaded: set[str], context: Mapping[str, object]) -> str:
    import jinja2

    if isinstance(error, RecursionError):
        return f"{override}: the template is nested too deeply, or includes itself. Flatten it."
    if isinstance(error, jinja2.TemplateSyntaxError):
        problem = one_line(error.message or "").rstrip(".")
        return f"{error.filename or override}:{error.lineno}: not a valid Jinja2 template: {problem}. Fix that line."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in loaded]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else str(override)
    if isinstance(error, jinja2.TemplateNotFound):
        return f"{place}: there is no template {error.name!r}, beside this one or shipped. Check the name."
    if isinstance(error, jinja2.UndefinedError):
        return f"{place}: {error}. The variables are {', '.join(sorted(context))}; docs/commands.md describes them."
    return f"{place}: the template failed with {type(error).__name__}: {one_line(str(error))}. Fix that line."
