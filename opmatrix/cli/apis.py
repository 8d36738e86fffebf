"""`opmatrix apis`."""

from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.analysis import apis
from opmatrix.analysis.document import SCHEMA
from opmatrix.analysis.phrases import describe_basis
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import emit, format_of, format_option, output_option
from opmatrix.model.names import Funnel
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.apis import apis_csv, apis_page, apis_text
from opmatrix.views.layout import page_markdown


@click.command(
    epilog=examples(
        "opmatrix apis",
        "opmatrix apis --list method-only",
        "opmatrix apis --list need-opinfo --top 125",
        "opmatrix apis --per-test --pytorch-root ~/pytorch",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option(
    "--list",
    "listed",
    type=click.Choice(apis.LISTS, case_sensitive=False),
    help="Print a stage of the funnel; the cared-about APIs that are untested; the methods with no function; "
    "the operators that need an OpInfo, most used first; or the selection by usage count.",
)
@click.option("--per-test", is_flag=True, help="Count Yes, No and Unknown over the OpInfo-tested operators.")
@format_option("text", "markdown", "csv", "json")
@output_option
def command(
    settings: Settings, listed: str | None, per_test: bool, output_format: str | None, output: Path | None
) -> None:
    """Show the funnel from public overridable APIs down to the operators that an OpInfo tests.

    --top and --ops narrow it to those operators.
    """
    if listed and per_test:
        raise OpmatrixError("--list and --per-test print different tables. Give one of them.")
    operators = OperatorSet.from_settings(settings)
    workspace = operators.workspace
    funnel, title = workspace.funnel, settings.narrowed_to or "all operators"
    if settings.narrowed_to:
        funnel = apis.narrow(funnel, operators.names)
    counts = {name: len(apis.stage(funnel, name)) for name in apis.STAGES}
    document = apis.ApisDocument(SCHEMA, workspace.catalog.build.version, funnel.public_by, title, counts)
    if listed:
        document = replace(document, list=listed, names=_names(listed, funnel, workspace))
    if per_test:
        matrix = operators.with_rows(api.operator for api in funnel.tested).matrix()
        figures = apis.per_test_counts(funnel.tested, matrix)
        document = replace(document, rests_on=describe_basis(matrix.basis), per_test=figures)
    match output_format or format_of(output, ("markdown", "csv", "json")):
        case "json":
            text = json_text(document)
        case "csv":
            text = apis_csv(document)
        case "markdown":
            text = page_markdown(apis_page(document))
        case _:
            text = apis_text(document, Terminal.for_output(output))
    emit(text, output)


def _names(listed: str, funnel: Funnel, workspace: Workspace) -> tuple[apis.Listed, ...]:
    if listed not in ("need-opinfo", "ranking"):
        return apis.list_apis(apis.stage(funnel, listed), workspace.ranking)
    rows = workspace.selection()
    if not workspace.settings.narrowed_to:  # the funnel covers the catalog, however few operators a snapshot measured
        rows = list(dict.fromkeys(rows + workspace.select(Settings(all=True)).rows))
    if listed == "need-opinfo":
        rows = apis.needing_opinfo(rows, workspace.names, workspace.exemptions.need_no_opinfo)
    return apis.list_by_count(rows, workspace.ranking)
