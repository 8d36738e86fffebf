"""`opmatrix oplist`. It takes the flags of PyTorch's gen_operators_yaml, with dashes or with underscores."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from opmatrix.cli.options import PATH, examples
from opmatrix.cli.output import emit, guarding_output
from opmatrix.system.files import readable
from opmatrix.system.text import comma_separated

_TAKES_MANY = ("--models-yaml-path", "--models_yaml_path")


class _OplistCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click has no option that takes any number of values, so repeat the flag before each.
        spread: list[str] = []
        in_list = False
        for argument in args:
            if argument.startswith("-"):
                in_list = argument.partition("=")[0] in _TAKES_MANY
            elif in_list and spread[-1] not in _TAKES_MANY:
                spread.append(_TAKES_MANY[0])
            spread.append(argument)
        return super().parse_args(ctx, spread)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = filter(None, (option.get_help_record(ctx) for option in self.get_params(ctx)))
        with formatter.section("Options"):
            formatter.write_dl([(re.sub(r", --\w+_\w+", "", flags), text) for flags, text in records])


def _option(name: str, *other_names: str, **attributes: Any) -> Callable[[Any], Any]:
    underscored = name.replace("-", "_")
    return click.option(*other_names, f"--{name}", f"--{underscored}", underscored, **attributes)


def _words(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    words = comma_separated(map(readable, values))
    return list(dict.fromkeys(words)) if values else None


def _names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    if (words := _words(context, option, values)) == []:
        raise click.BadParameter("it is empty. Give values, separated by commas.")
    return words


def _operators(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    from opmatrix.oplist.build_inputs import operator_name

    try:
        return [operator_name(word) for word in _words(context, option, values) or ()]
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


_NAMES = {"multiple": True, "metavar": "NAME,...", "callback": _names}
_OPERATORS = {"multiple": True, "metavar": "OP,...", "callback": _operators}


@click.command(
    cls=_OplistCommand,
    epilog=examples(
        "opmatrix oplist --usage usage.db -o operators.yaml",
        "opmatrix oplist --model-name net --model-versions 100,101 --models-yaml-path models/*.yaml \\",
        "  --dep-graph-yaml-path dep.yaml --output-path operators.yaml",
    ),
)
@click.option("--usage", multiple=True, type=PATH, metavar="DATABASE", help="A trace to list. Repeatable.")
@click.option("--label", "labels", multiple=True, metavar="NAME", help="Only this label of the trace, or a glob.")
@_option(
    "output-path",
    "-o",
    "--output",
    type=PATH,
    metavar="FILE",
    help="Where to write (default: stdout).",
)
@_option("models-yaml-path", multiple=True, type=PATH, metavar="FILE...", help="Model files to choose from.")
@_option("model-name", metavar="NAME", help="The model to choose.")
@_option("model-versions", **_NAMES, help="Its versions. Without them, no model file is chosen.")
@_option("model-assets", **_NAMES, help="Its assets (default: all).")
@_option("model-backends", metavar="NAME,...", expose_value=False, help="Accepted, and ignored as PyTorch ignores it.")
@_option("root-ops", **_OPERATORS, help="Operators that inference calls directly.")
@_option("training-root-ops", **_OPERATORS, help="Operators that training calls directly.")
@_option("dep-graph-yaml-path", type=PATH, metavar="FILE", help="The operator dependency graph.")
@_option("rule-name", metavar="NAME", help="The build rule, for error messages.")
@_option("include-all-operators", is_flag=True, help="Write the list of a build that is not selective.")
@_option("not-include-all-overloads-static-root-ops", is_flag=True, help="Only the named overloads of the roots.")
@_option("not-include-all-overloads-closure-ops", is_flag=True, help="Only the default overloads of what they call.")
@guarding_output("output_path")
def command(usage: tuple[Path, ...], labels: tuple[str, ...], output_path: Path | None, **given: Any) -> None:
    """Write PyTorch's selective-build YAML from a trace, from model files, or from root operators.

    Every long flag may also be spelled with underscores.
    """
    from opmatrix.oplist import selective
    from opmatrix.oplist.build_inputs import read_dependency_graph, read_model
    from opmatrix.tracer.database import read_usage

    rule = selective.BuildRule(
        given["rule_name"],
        given["model_name"] and readable(given["model_name"]),
        given["model_versions"],
        given["model_assets"],
        given["root_ops"],
        given["training_root_ops"],
        given["not_include_all_overloads_static_root_ops"],
        given["not_include_all_overloads_closure_ops"],
    )
    if given["include_all_operators"]:
        emit(selective.list_yaml(selective.everything(rule)), output_path)
        return
    if rule.model_name is None and (given["models_yaml_path"] or rule.versions):
        raise click.UsageError("model files are chosen by name. Add --model-name.")
    if not (usage or rule.model_name or rule.root_operators or rule.training_root_operators):
        raise click.UsageError("there is nothing to list. Give --usage, --models-yaml-path or --root-ops.")
    if labels and not usage:
        raise click.UsageError("--label chooses among the labels of a trace. Add --usage.")
    models = selective.select_models([read_model(path) for path in given["models_yaml_path"]], rule)
    graph = read_dependency_graph(given["dep_graph_yaml_path"]) if given["dep_graph_yaml_path"] else None
    traces = read_usage(usage, labels=labels) if usage else None
    emit(selective.list_yaml(selective.operator_list(rule, models, graph, traces)), output_path)
