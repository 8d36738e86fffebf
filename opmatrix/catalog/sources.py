"""The live OpInfos: torch's, opmatrix's own, and those of a user's library."""

from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from opmatrix.catalog.own_samples.opinfos import own_opinfos
from opmatrix.internals import opinfos
from opmatrix.model.messages import brief
from opmatrix.model.records import OP_DB, OWN_SAMPLES
from opmatrix.system.errors import OpmatrixError


def live_opinfos(imports: Sequence[str], libraries: Sequence[str]) -> list[tuple[str, Any]]:
    """Each OpInfo with its origin."""
    for module in imports:
        _import(module, "--import")
    found = [(OP_DB, opinfo) for opinfo in opinfos.op_db()]
    covered = {row for _, opinfo in found for row in functions_by_row(opinfo)}
    found += [(OWN_SAMPLES, opinfo) for opinfo in own_opinfos() if opinfo.name not in covered]
    return found + [(library, opinfo) for library in libraries for opinfo in library_opinfos(library)]


def library_opinfos(library: str) -> list[Any]:
    module, _, name = library.partition(":")
    if not name.isidentifier():
        raise OpmatrixError(f"--opinfos {library}: write it as module:name, where `name` is a list of OpInfos.")
    found = getattr(_import(module, "--opinfos"), name, None)
    listed = list(found) if isinstance(found, Iterable) else []
    if not listed or not all(isinstance(each, opinfos.opinfo_class()) for each in listed):
        raise OpmatrixError(f"--opinfos {library}: {module} has no list of OpInfos named {name}. Check the name.")
    return listed


def inplace_functions(opinfo: Any) -> dict[str, Any]:
    variants = {f"{each.name}_": each.inplace_variant for each in (opinfo, *opinfo.aliases)}
    return {row: function for row, function in variants.items() if function and not row.endswith("__")}


def functions_by_row(opinfo: Any) -> dict[str, Any]:
    """Each row that the OpInfo has samples for, with the function that is that row's own."""
    aliases = {alias.name: alias.op for alias in opinfo.aliases}
    return {opinfo.name: opinfo.op, **aliases, **inplace_functions(opinfo)}


def _import(module: str, flag: str) -> ModuleType:
    try:
        return import_module(module)
    except Exception as error:
        raise OpmatrixError(
            f"{flag} {module}: the import failed with {brief(error)}. Give a module that Python finds from this folder."
        ) from None
