"""The live OpInfos: torch's, opmatrix's own, and those of a user's library."""

from collections.abc import Sequence
from typing import Any

from opmatrix.catalog.libraries import import_library, library_opinfos
from opmatrix.catalog.own_samples.opinfos import own_opinfos
from opmatrix.internals import opinfos
from opmatrix.model.records import OP_DB, OWN_SAMPLES


def live_opinfos(imports: Sequence[str], libraries: Sequence[str]) -> list[tuple[str, Any]]:
    """Each OpInfo with its origin."""
    for module in imports:
        import_library(module, "--import")
    found = [(OP_DB, opinfo) for opinfo in opinfos.op_db()]
    covered = {row for _, opinfo in found for row in functions_by_row(opinfo)}
    found += [(OWN_SAMPLES, opinfo) for opinfo in own_opinfos() if opinfo.name not in covered]
    return found + [(library, opinfo) for library in libraries for opinfo in library_opinfos(library)]


def inplace_functions(opinfo: Any) -> dict[str, Any]:
    variants = {f"{named.name}_": named.inplace_variant for named in (opinfo, *opinfo.aliases)}
    return {row: function for row, function in variants.items() if function and not row.endswith("__")}


def functions_by_row(opinfo: Any) -> dict[str, Any]:
    """Each row that the OpInfo has samples for, with the function that is that row's own."""
    aliases = {alias.name: alias.op for alias in opinfo.aliases}
    return {opinfo.name: opinfo.op, **aliases, **inplace_functions(opinfo)}
