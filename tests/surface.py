"""Lists what programs can rely on, one fact to a line.

To record a release, run this file from outside the checkout, with that release on PYTHONPATH:

    python tests/surface.py > tests/fixtures/surface/VERSION.txt
"""

import contextlib
import enum
import functools
import inspect
import io
import json
import re
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import click
import jinja2
from _pytest.config.argparsing import Parser

import opmatrix
from opmatrix import pytest_plugin
from opmatrix.cli.main import group, run

PACKAGE = Path(opmatrix.__file__).parent
PROTOCOLS = ("and", "bool", "contains", "getitem", "iter", "le", "len", "lt", "or", "sub", "xor")
TEMPLATE_DEPTH = 4


def commands():
    context = click.Context(group)
    for name in ["", *group.list_commands(context)]:
        command = group.get_command(context, name) if name else group
        yield f"opmatrix {name}".strip()
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        yield from (f"{name} takes argument {position + 1}" for position in range(len(arguments)))
        for option in command.params:
            if isinstance(option, click.Option):
                yield from (f"{name or 'opmatrix'} {fact}" for fact in _option(option))
    parser = Parser(_ispytest=True)
    pytest_plugin.pytest_addoption(parser)
    yield from (f"pytest {flag}" for option in parser.getgroup("opmatrix").options for flag in option.names())


def _option(option):
    for flag in [*option.opts, *option.secondary_opts]:
        yield flag if option.is_flag else f"{flag} VALUE"
        if option.multiple:
            yield f"{flag} repeats"
        if option.envvar:
            yield f"{flag} reads {option.envvar}"
        yield from (f"{flag} {choice}" for choice in getattr(option.type, "choices", ()))


def python():
    for name in opmatrix.__all__:
        value = getattr(opmatrix, name)
        yield name
        if inspect.isclass(value):
            yield from _class(name, value)
        elif callable(value):
            yield from _parameters(name, value)
    operators = opmatrix.OperatorSet.from_names(["cat"], snapshot="2.13.0")
    yield from _attributes("OperatorSet.summary()", operators.summary("vmap"), depth=2)
    yield from _attributes("Operator.opinfos", next(iter(operators)).opinfos, depth=1)


def _class(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if issubclass(base, Exception | str)]
    yield from (f"{name} is a {base}" for base in bases if not base.startswith("_"))
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} == {member.value!r}" for member in cls)
    elif not issubclass(cls, Exception):
        yield from _parameters(name, cls)
    own = {member for base in cls.__mro__ if base.__module__.startswith("opmatrix") for member in vars(base)}
    for member in own & set(dir(cls)):
        if not member.startswith("_") or member in [f"__{protocol}__" for protocol in PROTOCOLS]:
            yield f"{name}.{member}"
            if not member.startswith("_") and inspect.isroutine(method := getattr(cls, member)):
                yield from _parameters(f"{name}.{member}", method)


def _parameters(name, function):
    parameters = [value for value in inspect.signature(function).parameters.values() if value.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from (f"{name}({keyword}=) is optional" for keyword in _keywords())
            continue
        yield f"{name}({parameter.name}=)"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}=) is argument {position + 1}"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}=) is optional"
    # A new parameter without a default breaks callers too, and changes this line.
    needed = [value.name for value in parameters if value.default is value.empty and value.kind != value.VAR_KEYWORD]
    yield f"{name} needs ({', '.join(needed)})"


def _keywords():
    """What `**options` takes."""
    if (PACKAGE / "workspace").is_dir():  # release 0.1
        return import_module("opmatrix.workspace.shared").Options.__annotations__
    return import_module("opmatrix.project.settings").KEYWORDS


def json_fields():
    for path in (PACKAGE / "data" / "schemas").glob("*.schema.json"):
        schema = json.loads(path.read_bytes())
        yield from _fields(path.name.partition(".")[0], schema, schema.get("$defs", {}), ())


def _fields(path, schema, definitions, inside):
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in inside:
        yield from _fields(path, definitions[reference.rpartition("/")[2]], definitions, (*inside, reference))
    yield from (f"{path} can be {json.dumps(word)}" for word in schema.get("enum", ()))
    yield from (f"{path}.{name} is always there" for name in schema.get("required", ()))
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(f"{path}.{name}", field, definitions, inside)
    for part in [schema.get("items"), schema.get("additionalProperties")]:
        yield from _fields(f"{path}[]", part, definitions, inside)
    for alternative in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        yield from _fields(path, alternative, definitions, inside)


def templates():
    for output_format, shipped in [("markdown", "report.md.j2"), ("html", "report.html.j2")]:
        environment, variables = _render_own_template(output_format)
        yield from (f"{shipped} has block {block}" for block in environment.get_template(shipped).blocks)
        yield from (f"{shipped} has filter {name}" for name in environment.filters.keys() - jinja2.filters.FILTERS)
        for name, value in variables.items():
            yield from _attributes(f"{shipped} has {name}", value, TEMPLATE_DEPTH)
    yield from (f"{path.name} can be included" for path in (PACKAGE.parent / "templates").glob("*.md.j2"))


def _render_own_template(output_format):
    """The environment and the variables that `report --template` gives a user's file."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(jinja2.Template, "render", autospec=True, return_value="") as render,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        own = Path(folder, "own.j2")
        own.touch()
        operators = "cat,histc,triangular_solve,F.dropout"
        selection = ["--snapshot", "2.13.0", "--ops", operators, "--transforms", "jvp,fast_vmap"]
        run(["report", *selection, "--format", output_format, "--template", str(own)])
    template, variables = render.call_args.args
    return template.environment, variables


def _attributes(path, value, depth):
    yield path
    if not depth or isinstance(value, str | int | float | None):
        return
    if isinstance(value, dict) or (isinstance(value, list | tuple) and not hasattr(value, "_fields")):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _attributes(f"{path}[]", element, depth)
        return
    for name in dir(value):
        if not name.startswith("_") and not callable(attribute := getattr(value, name)):
            yield from _attributes(f"{path}.{name}", attribute, depth - 1)


@functools.cache
def _code_in_manual(*pages):
    """The text of the code spans and fenced blocks in these pages of the release's manual."""
    texts = [path.read_text(encoding="utf-8") for page in pages for path in PACKAGE.parent.glob(page)]
    return "\n".join(code for text in texts for code in re.findall(r"```.*?```|`[^`\n]+`", text, flags=re.DOTALL))


def _is_promised(area, fact):
    """Python code and templates can reach more than the manual shows. Only what it shows has to stay."""
    if area == "template":
        variable = fact.partition(" has ")[2]
        shown = set(re.findall(r"\w+", _code_in_manual("docs/commands.md", "docs/web-page.md")))
        return shown.issuperset(re.findall(r"(?:^|\.)(\w+)", variable.rpartition(" ")[2]))
    if area == "python":
        code = _code_in_manual("README.md", "docs/*.md")
        constructor = re.match(r"([A-Z]\w+)(\(\w+=\)| needs)", fact)
        if constructor and f"{constructor[1]}(" not in code:
            return False
        keywords = [flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", code)]
        shown = {*re.findall(r"\w+", code), *keywords, *opmatrix.__all__, *(f"__{name}__" for name in PROTOCOLS)}
        return shown.issuperset(re.findall(r"\w+", fact.partition(" ")[0]))
    return True


AREAS = {"command": commands, "python": python, "json": json_fields, "template": templates}

if __name__ == "__main__":
    for area, facts in AREAS.items():
        for fact in sorted(set(facts())):
            if _is_promised(area, fact):
                print(f"{area}: {fact}")
