"""The funnel from overridable APIs down to the operators that an OpInfo tests."""

import re
from collections.abc import Collection
from fnmatch import translate

from msgspec import Struct

from opmatrix.model.names import is_glob, short_name
from opmatrix.model.records import Api, Catalog

_METHOD = "torch.Tensor."


class Funnel(Struct, frozen=True):
    public_by: str
    """`docs` or `introspection`."""
    apis: tuple[Api, ...]
    operators: tuple[Api, ...]
    """Without the methods that have a function of the same name."""
    out_of_place: tuple[Api, ...]
    cared_about: tuple[Api, ...]
    tested: tuple[Api, ...]
    method_only: tuple[Api, ...]


def _looks_public(api: Api) -> bool:
    return not api.name.rpartition(".")[2].startswith("_") and (api.has_docstring or bool(api.opinfos))


def build_funnel(catalog: Catalog, documented: Collection[str] | None, ignored: Collection[str]) -> Funnel:
    """`documented` holds the full names that the docs list; without it, introspection decides what is public."""
    apis = [
        api
        for api in catalog.apis
        if api.overridable and (_looks_public(api) if documented is None else api.name in documented)
    ]
    names = {api.name for api in apis}
    operators = [
        api for api in apis if not api.name.startswith(_METHOD) or f"torch.{short_name(api.name)}" not in names
    ]
    out_of_place = [api for api in operators if not api.name.endswith("_")]
    globs = filter(is_glob, ignored)
    matches_glob = re.compile("|".join(map(translate, globs)) or "$^").match
    listed = [api for api in out_of_place if api.name not in ignored]
    cared_about = [api for api in listed if not matches_glob(api.name)]
    return Funnel(
        "introspection" if documented is None else "docs",
        tuple(apis),
        tuple(operators),
        tuple(out_of_place),
        tuple(cared_about),
        tuple(api for api in cared_about if api.opinfos),
        tuple(api for api in listed if api.name.startswith(_METHOD)),
    )
