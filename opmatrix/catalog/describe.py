"""Turns the imported torch into a catalog."""

import contextlib
import platform
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from opmatrix.catalog.apis import describe_apis
from opmatrix.catalog.decorators import describe_decorators, dtype_names
from opmatrix.catalog.sources import inplace_functions, live_opinfos
from opmatrix.internals import opinfos
from opmatrix.internals.tensors import tensors_in
from opmatrix.model.records import MODULE_DB, Build, Catalog, OpInfo

_DEVICES_WITH_OWN_DTYPES = ("cuda", "xpu", "mps", "hpu")


def describe_torch(imports: Sequence[str], libraries: Sequence[str]) -> Catalog:
    warnings.simplefilter("ignore")
    live = live_opinfos(imports, libraries)
    github_torch, github_functional = opinfos.github_counts()
    return Catalog(
        Build(str(torch.__version__), torch.version.git_version, f"{platform.system()} {platform.machine()}"),
        tuple(describe_apis(live)),
        (*(_describe_opinfo(origin, opinfo) for origin, opinfo in live), *_describe_modules()),
        opinfos.suite_flags(),
        tuple(github_torch),
        tuple(github_functional),
        opinfos.composite_kernels(),
    )


def _describe_opinfo(origin: str, opinfo: Any) -> OpInfo:
    return OpInfo(
        opinfo.name,
        opinfo.variant_test_name,
        origin,
        aliases=tuple(alias.name for alias in opinfo.aliases),
        inplace=tuple(inplace_functions(opinfo)),
        aten_name=opinfo.aten_name or "",
        dtypes=_by_device(opinfo.supported_dtypes),
        backward_dtypes=_by_device(opinfo.supported_backward_dtypes),
        supports_autograd=bool(opinfo.supports_autograd),
        supports_forward_ad=bool(opinfo.supports_forward_ad),
        supports_fwgrad_bwgrad=bool(opinfo.supports_fwgrad_bwgrad),
        is_inplace=opinfo.op is opinfo.inplace_variant
        or (opinfo.name.endswith("_") and not opinfo.name.endswith("__")),
        takes_tensors=_takes_tensors(opinfo),
        decorators=tuple(describe_decorators(opinfo)),
    )


def _describe_modules() -> Iterator[OpInfo]:
    for info in opinfos.module_db():
        dtypes = {"cpu": dtype_names(info.dtypes)}
        for mode in ("train", "eval"):
            yield OpInfo(info.name, mode, MODULE_DB, dtypes=dtypes, supports_autograd=True)


def _by_device(supported: Callable[[str], Iterable[torch.dtype]]) -> dict[str, tuple[str, ...]]:
    found = {"cpu": dtype_names(supported("cpu"))}
    for device in _DEVICES_WITH_OWN_DTYPES:
        with contextlib.suppress(RuntimeError, TypeError):  # a device that this torch does not know
            if (dtypes := dtype_names(supported(device))) != found["cpu"]:
                found[device] = dtypes
    return found


def _takes_tensors(opinfo: Any) -> bool:
    dtypes = sorted(opinfo.supported_dtypes("cpu"), key=lambda dtype: (dtype != torch.float32, str(dtype)))
    if opinfo.method_variant or not dtypes:
        return True
    with contextlib.suppress(Exception):  # samples that need another device
        samples = opinfo.sample_inputs_func(opinfo, "cpu", dtypes[0], False)
        return any(tensors_in([sample.input, sample.args]) for sample in samples)
    return True
