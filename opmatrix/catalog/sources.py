"""The live OpInfos: torch's, opmatrix's own, and those of a user's library."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch

from opmatrix.catalog.libraries import import_library, library_opinfos
from opmatrix.catalog.own_samples import layers, opinfo_for, tensors
from opmatrix.engine.naming import torch_attribute
from opmatrix.internals import opinfos
from opmatrix.model.records import OP_DB, OWN_SAMPLES


def live_opinfos(imports: Sequence[str], libraries: Sequence[str]) -> list[tuple[str, Any]]:
    """Each OpInfo with its origin. Our own samples are used only for rows that torch has no OpInfo for."""
    for module in imports:
        import_library(module, "--import")
    found = [(OP_DB, opinfo) for opinfo in opinfos.op_db()]
    covered = {row for _, opinfo in found for row in functions_by_row(opinfo)}
    found += [(OWN_SAMPLES, opinfo) for opinfo in _own_opinfos() if opinfo.name not in covered]
    return found + [(library, opinfo) for library in libraries for opinfo in library_opinfos(library)]


def inplace_functions(opinfo: Any) -> dict[str, Any]:
    variants = {f"{named.name}_": named.inplace_variant for named in (opinfo, *opinfo.aliases)}
    return {row: function for row, function in variants.items() if function and not row.endswith("__")}


def functions_by_row(opinfo: Any) -> dict[str, Any]:
    """Each row that the OpInfo has samples for, with the function that is that row's own."""
    aliases = {alias.name: alias.op for alias in opinfo.aliases}
    return {opinfo.name: opinfo.op, **aliases, **inplace_functions(opinfo)}


def _on_symmetric_part(function: Callable[..., Any], matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return function((matrix + matrix.mT) / 2, *args, **kwargs)


def _on_log_probabilities(function: Callable[..., Any], scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(scores.log_softmax(-1), *args, **kwargs)


# These keep finite differences inside an operator's domain.
_GRADCHECK_WRAPPERS = {"lobpcg": _on_symmetric_part, "ctc_loss": _on_log_probabilities}


def _own_opinfos() -> Iterator[Any]:
    """The tables of `own_samples` as OpInfos, for the functions that this torch has."""
    for path, calls in (tensors.SAMPLES | layers.SAMPLES).items():
        if (function := torch_attribute(path)) is not None:
            wrapper = _GRADCHECK_WRAPPERS.get(path)
            fields = {"gradcheck_wrapper": wrapper} if wrapper else {}
            row = path.removeprefix("Tensor.")
            yield opinfo_for(row, function if callable(function) else attrgetter(row), calls, **fields)
