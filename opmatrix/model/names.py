"""From any spelling of an API to its operator's row and OpInfos, and the funnel from all APIs to the tested ones."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase, translate
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.records import OP_DB, OWN_SAMPLES, Api, Catalog, OpInfo
from opmatrix.system.errors import OpmatrixError, did_you_mean

# Other ways to start a name, from torch's internals or from habit, each with the public one. `torch.` is dropped first.
_PREFIXES = {
    "F.": "nn.functional.",
    "_C._nn.": "nn.functional.",
    "_C._fft.fft_": "fft.",
    "_C._linalg.linalg_": "linalg.",
    "_C._special.special_": "special.",
    "_C._VariableFunctions.": "",
    "_VariableFunctionsClass.": "",
    "_VF.": "",
    "_C.TensorBase.": "Tensor.",
    "_C._TensorBase.": "Tensor.",
    "TensorBase.": "Tensor.",
    "_TensorBase.": "Tensor.",
    "_tensor.Tensor.": "Tensor.",
    "_tensor.": "Tensor.",
}
_PREFIXES_IN_LOWER_CASE = {prefix.lower(): public for prefix, public in _PREFIXES.items()}
_ANY_PREFIX = re.compile("|".join(map(re.escape, _PREFIXES)), re.IGNORECASE | re.ASCII)
_KERNEL = re.compile(
    r"(?:torch\.)?(?:(?:_?ops\.|(?=aten\.))(?P<dotted>\w+)\.|(?P<namespace>\w+)::)(?P<base>\w+)(?:\.(?P<overload>\w+))?"
)
_ABBREVIATIONS = {
    "sdpa": "nn.functional.scaled_dot_product_attention",
    "mha": "nn.MultiheadAttention",
}
_ATEN_NAMESPACES = ("linalg", "fft", "special")


def short_name(api: str) -> str:
    """An API's name less `torch.` or `torch.Tensor.`."""
    return api.removeprefix("torch.").removeprefix("Tensor.")


def expand_prefix(name: str) -> str:
    """`nn.functional.gelu` for `F.gelu` or `_C._nn.gelu`. It takes a name less `torch.`."""
    match = _ANY_PREFIX.match(name)
    return _PREFIXES_IN_LOWER_CASE[match[0].lower()] + name[match.end() :] if match else name


def is_glob(pattern: str) -> bool:
    return bool(set(pattern) & set("*?["))


class KernelName(Struct, frozen=True):
    """An operator of the dispatcher. It prints as `aten::add.Tensor`, or as `aten::relu` for a default overload."""

    namespace: str
    base: str
    overload: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}::{self.base}" + (f".{self.overload}" if self.overload else "")


def parse_kernel(spelling: str) -> KernelName | None:
    """Takes `aten::add.Tensor`, `aten.add.default` or `torch.ops.mylib.foo`. None for any other kind of name."""
    match = _KERNEL.fullmatch(spelling.strip())
    if match is None:
        return None
    overload = "" if match["overload"] in (None, "default") else match["overload"]
    return KernelName(match["dotted"] or match["namespace"], match["base"], overload)


def without_overload(kernel: str) -> str:
    """`aten::add` for `aten::add.Tensor`."""
    return kernel.partition(".")[0]


def aten_base_name(spelling: str) -> str | None:
    """`add` for `aten::add.Tensor` or `torch.ops.aten.add.default`; None for a name that is not ATen's."""
    kernel = parse_kernel(spelling)
    return kernel.base if kernel and kernel.namespace == "aten" else None


class Names:
    """Every operator that a catalog knows, with its OpInfos."""

    def __init__(self, catalog: Catalog, also: Iterable[str] = ()) -> None:
        """`also` adds rows that the catalog does not hold, such as those of a ranking."""
        self._catalog = catalog
        self._also = tuple(also)
        self._opinfos: dict[str, list[OpInfo]] = {}
        for opinfo in catalog.opinfos:
            for row in opinfo.rows:
                self._opinfos.setdefault(row, []).append(opinfo)

    @cached_property
    def rows(self) -> frozenset[str]:
        return frozenset([*self._opinfos, *self._by_api.values(), *self._also])

    @property
    def spellings(self) -> list[str]:
        """The names besides the rows' own that resolve, less `torch.`."""
        return [*self._by_api, *self._by_aten_name, *_ABBREVIATIONS]

    @cached_property
    def _by_api(self) -> dict[str, str]:
        return {api.name.removeprefix("torch."): api.operator for api in self._catalog.apis}

    @cached_property
    def _by_aten_name(self) -> dict[str, str]:
        return {opinfo.aten_name: opinfo.name for opinfo in reversed(self._catalog.opinfos) if opinfo.aten_name}

    @cached_property
    def _by_lower_case(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for spelling, row in [*self._by_api.items(), *((row, row) for row in self.rows)]:
            found.setdefault(spelling.lower(), set()).add(row)
        return found

    def opinfos(self, row: str) -> tuple[OpInfo, ...]:
        return tuple(self._opinfos.get(row, ()))

    def op_db_opinfos(self, row: str) -> list[OpInfo]:
        """The row's OpInfos that PyTorch's own tests run."""
        return [opinfo for opinfo in self.opinfos(row) if opinfo.origin == OP_DB]

    def variants(self, row: str) -> tuple[str, ...]:
        return tuple(opinfo.variant for opinfo in self.opinfos(row))

    def has_opinfo(self, row: str) -> bool:
        """Whether PyTorch or a library has an OpInfo for the row. opmatrix's own samples do not count."""
        return any(opinfo.origin != OWN_SAMPLES for opinfo in self.opinfos(row))

    def resolve(self, spelling: str) -> str | None:
        """The row for `cat`, `torch.cat`, `Tensor.cat`, `F.gelu`, `aten::cat` and the like, or None."""
        name = spelling.strip().removesuffix("()").removesuffix(".__get__")
        if name in self._opinfos:
            return name
        if kernel := parse_kernel(name):
            return self._resolve_kernel(kernel)
        name = _ABBREVIATIONS.get(name.lower().removeprefix("f."), name)
        if name[:6].lower() == "torch.":
            name = name[6:]
            if name in self._by_api:
                return self._by_api[name]
        candidates = _candidates(expand_prefix(name))
        found = self._first_exact(candidates) or self._first_in_any_case(candidates)
        home, _, last = spelling.strip().rpartition(".")
        if found is None and home.startswith("torch._"):
            return self._resolve_aten(last)  # Private modules use ATen's names, as in `torch._C._nn.log_sigmoid`.
        return found

    def may_resolve(self, spelling: str) -> bool:
        """False only where `resolve` gives None, and several times as quick, for files of a million unknown names."""
        return not self._last_words.isdisjoint(
            spelling.lower().strip().removesuffix("()").replace("::", ".").split(".")
        )

    @cached_property
    def _last_words(self) -> set[str]:
        words = {name.lower().replace("::", ".").rpartition(".")[2] for name in (*self.rows, *self.spellings)}
        return words | {f"{namespace}_{word}" for namespace in _ATEN_NAMESPACES for word in words}

    def require(self, spelling: str) -> str:
        if row := self.resolve(spelling):
            return row
        hint = did_you_mean(short_name(spelling.strip()), sorted(self.rows))
        raise OpmatrixError(
            f"torch {self._catalog.build.version} has no operator {spelling!r}."
            + (hint or " `opmatrix report --ops '*' --format csv` lists every name.")
        )

    def select(self, patterns: Iterable[str]) -> list[str]:
        """The rows for names and globs, in the order given."""
        found: list[str] = []
        for pattern in patterns:
            found += self._glob(pattern.strip()) if is_glob(pattern) else [self.require(pattern)]
        return list(dict.fromkeys(found))

    def _glob(self, pattern: str) -> list[str]:
        plain = expand_prefix(pattern.removeprefix("torch."))
        spellings = self._by_api if plain.startswith("Tensor.") else {row: row for row in self.rows}
        if found := sorted({row for spelling, row in spellings.items() if fnmatchcase(spelling, plain)}):
            return found
        raise OpmatrixError(f"no operator matches {pattern!r}. Try a wider pattern, such as 'linalg.*'.")

    def _first_exact(self, candidates: Iterable[str]) -> str | None:
        for candidate in candidates:
            if candidate in self.rows:
                return candidate
            if candidate in self._by_api:
                return self._by_api[candidate]
        return None

    def _first_in_any_case(self, candidates: Iterable[str]) -> str | None:
        for candidate in candidates:
            if rows := self._by_lower_case.get(candidate.lower()):
                return next(iter(rows)) if len(rows) == 1 else None
        return None

    def _resolve_kernel(self, kernel: KernelName) -> str | None:
        if kernel.namespace == "aten":
            return self._resolve_aten(kernel.base)
        dotted = f"{kernel.namespace}.{kernel.base}"
        return self._first_exact([dotted, f"ops.{dotted}", f"torch.ops.{dotted}", str(replace(kernel, overload=""))])

    def _resolve_aten(self, base: str) -> str | None:
        namespace, _, rest = base.partition("_")
        dotted = f"{namespace}.{rest}" if namespace in _ATEN_NAMESPACES else base
        # Prefer a function that PyTorch tests: `aten::embedding` is F.embedding, not the undocumented torch.embedding.
        tested = next(filter(self.has_opinfo, (dotted, f"nn.functional.{base}")), None)
        return tested or self._by_aten_name.get(base) or self._first_exact(_candidates(dotted))


def _candidates(name: str) -> list[str]:
    """The rows or APIs that a name may mean, the likeliest first."""
    namespace, _, last = name.rpartition(".")
    if namespace.lower() == "tensor":
        return [f"Tensor.{last}", last]
    if namespace == "functional":  # `torch.functional.einsum`, or `functional.gelu` after `from torch.nn import`
        return [f"nn.{name}", last]
    return [name] if namespace else [name, f"Tensor.{name}", f"nn.functional.{name}", f"nn.{name}"]


_METHOD = "torch.Tensor."


class Funnel(Struct, frozen=True):
    """torch's public overridable APIs, narrowed down stage by stage to the operators that an OpInfo tests."""

    public_by: str
    """`docs` or `introspection`."""
    apis: tuple[Api, ...]
    operators: tuple[Api, ...]
    """The APIs, without the methods that have a function of the same name."""
    out_of_place: tuple[Api, ...]
    cared_about: tuple[Api, ...]
    tested: tuple[Api, ...]
    method_only: tuple[Api, ...]


def _looks_public(api: Api) -> bool:
    return not api.name.rpartition(".")[2].startswith("_") and (api.has_docstring or bool(api.opinfos))


def build_funnel(catalog: Catalog, documented: Collection[str] | None, ignored: Collection[str]) -> Funnel:
    """Narrow down the catalog's APIs. `documented` holds those that the docs list, or is None without a checkout."""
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


_PROPERTIES = """
    data data_ptr const_data_ptr dense_dim device dim dim_order dtype element_size get_device has_names itemsize layout
    name names nbytes ndim ndimension nelement numel qscheme shape size sparse_dim storage storage_offset storage_type
    stride untyped_storage sym_numel sym_size sym_storage_offset sym_stride sym_is_contiguous can_cast promote_types
    result_type _base _cdata _python_dispatch _version
    _get_current_device_index _parse_to _assert
    __cuda_array_interface__ __dlpack_device__ __len__
"""
_AUTOGRAD = """
    backward grad grad_dtype grad_fn output_nr register_hook register_post_accumulate_grad_hook requires_grad
    requires_grad_ retain_grad retains_grad volatile _backward_hooks _grad _grad_fn _post_accumulate_grad_hooks
    _set_grad_enabled _set_fwd_grad_enabled _set_multithreading_enabled _set_view_replay_enabled
"""
_HOUSEKEEPING = """
    __deepcopy__ __dir__ __format__ __hash__ __reduce_ex__ __repr__ __setstate__ record_stream share_memory_
    _record_function_enter _record_function_enter_new _record_function_exit
"""
_METADATA = frozenset((_PROPERTIES + _AUTOGRAD + _HOUSEKEEPING).split())
_READS_VALUES = frozenset({"is_nonzero"})


def is_metadata(spelling: str) -> bool:
    """Whether a call only asks about a tensor or steers autograd. No transform has to support it, so it has no weight.

    It is true for `Tensor.size`, `Tensor.shape` and `is_contiguous`, and false for `Tensor.T` and `Tensor.item`.
    """
    name = spelling.strip().removesuffix("()")
    if kernel := parse_kernel(name):
        last = kernel.base
    elif name.endswith(("_descriptor.__get__", "property.__get__", ".__set__", ".__delete__")):
        return True
    else:
        last = name.removesuffix(".__get__").rpartition(".")[2]
    last = last.lower()
    return last in _METADATA or (last.startswith(("is_", "_is_", "_has_")) and last not in _READS_VALUES)
