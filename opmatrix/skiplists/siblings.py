"""The lists of OpInfos that a checkout keeps beside its test files."""

import ast
from pathlib import Path

from opmatrix.skiplists.locate import ADDITIONAL_OPINFOS, LAGGING_OPINFOS
from opmatrix.skiplists.source import ParsedFile

Variants = tuple[tuple[str, str], ...]


def additional_variants(folder: Path) -> Variants | None:
    """The OpInfos that only the checkout defines, or None when they cannot all be told."""
    if not (folder / ADDITIONAL_OPINFOS).is_file():
        return None
    found = []
    for node in ast.walk(ParsedFile(folder / ADDITIONAL_OPINFOS).tree):
        if isinstance(node, ast.Call) and _makes_opinfo(node):
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            name = node.args[0] if node.args else keywords.get("name")
            pair = _strings(name, keywords.get("variant_test_name", ast.Constant("")))
            if pair is None:
                return None
            found.append(pair)
    return tuple(sorted(set(found)))


def lagging_variants(folder: Path) -> Variants | None:
    """The part of `op_db` that functorch 0.2 tests, or None without its file."""
    if not (folder / LAGGING_OPINFOS).is_file():
        return None
    nodes = ast.walk(ParsedFile(folder / LAGGING_OPINFOS).tree)
    pairs = {_strings(*node.elts) for node in nodes if isinstance(node, ast.Tuple) and len(node.elts) == 2}
    return tuple(sorted(pair for pair in pairs if pair))


def _makes_opinfo(call: ast.Call) -> bool:
    name = str(getattr(call.func, "id", getattr(call.func, "attr", "")))
    return name.endswith("Info") and name != "DecorateInfo"


def _strings(name: ast.expr | None, variant: ast.expr) -> tuple[str, str] | None:
    match name, variant:
        case ast.Constant(value=str() as first), ast.Constant(value=str() as second):
            return first, second
    return None
