"""The frozen records that collectors write and the rules read. Together they are the snapshot format."""

import re
from typing import Literal

from msgspec import Struct

from opmatrix.model.causes import Cause, Reason, Scope, Severity
from opmatrix.system.errors import did_you_mean, warn

ACCELERATOR = "<accelerator>"
"""Among a declaration's devices: every device but the CPU."""
OTHER_DEVICES = "<other>"
"""Among a declaration's devices: every device outside KNOWN_DEVICES."""
KNOWN_DEVICES = ("cpu", "cuda", "xpu", "mps", "meta")
OP_DB = "op_db"
MODULE_DB = "module_db"
OWN_SAMPLES = "opmatrix"
CHECKSUM_LENGTH = 3
"""The letters that stand for one edge input in `Failure.edge` and `Measurement.edges_passed`."""
LAST_RESORT = "last_resort"
"""The polyfill rule that runs a whole call in a loop, or with ordinary autograd."""


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Build(Record, frozen=True):
    version: str
    commit: str
    platform: str

    @property
    def release(self) -> str:
        """The version without its local part: `2.13.0` for `2.13.0+cpu`."""
        return self.version.partition("+")[0]


def canonical_dtype(name: str) -> str:
    """`float32` for `float`, and so on."""
    aliases = {
        "float": "float32",
        "double": "float64",
        "half": "float16",
        "short": "int16",
        "int": "int32",
        "long": "int64",
    }
    return (aliases | {"chalf": "complex32", "cfloat": "complex64", "cdouble": "complex128"}).get(name, name)


def minor_version(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def device_type(device: str) -> str:
    return device.partition(":")[0]


def with_variant(name: str, variant: str) -> str:
    return f"{name} ({variant})" if variant else name


class Declaration(Record, frozen=True):
    """A decorator on an OpInfo, or an entry of a skip list. None matches anything, as in `DecorateInfo`."""

    kind: Literal["xfail", "skip", "only", "tolerance", "other", "unresolved"]
    """`only` keeps the variant off `devices`; `other` neither skips nor fails anything."""
    operator: str | None = None
    variant: str | None = None
    test_class: str | None = None
    test: str | None = None
    devices: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    active: bool = True
    """False when `condition` does not hold on this build."""
    condition: str = ""
    per_sample: bool = False
    reason: str = ""
    file: str = ""
    line: int = 0
    column: int = 0
    """Tells the entries of one line apart."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "torch's own OpInfo"

    def applies_on(self, device: str) -> bool:
        return (
            self.devices is None
            or device in self.devices
            or (ACCELERATOR in self.devices and device != "cpu")
            or (OTHER_DEVICES in self.devices and device not in KNOWN_DEVICES)
        )

    def keeps_off(self, device: str) -> bool:
        return self.kind == "only" and self.active and self.test is None and self.applies_on(device)


class OpInfo(Record, frozen=True):
    """One variant of an operator that has samples."""

    name: str
    variant: str = ""
    origin: str = OP_DB
    """OP_DB, MODULE_DB, OWN_SAMPLES, or the `module:name` of a library's own list."""
    aliases: tuple[str, ...] = ()
    inplace: tuple[str, ...] = ()
    """The rows of its in-place variants, those of its aliases included."""
    aten_name: str = ""
    dtypes: dict[str, tuple[str, ...]] = {}
    """The supported dtypes, by device. A device that is not listed supports the same ones as the CPU."""
    backward_dtypes: dict[str, tuple[str, ...]] = {}
    supports_autograd: bool = False
    supports_forward_ad: bool = False
    supports_fwgrad_bwgrad: bool = False
    is_inplace: bool = False
    takes_tensors: bool = True
    decorators: tuple[Declaration, ...] = ()

    @property
    def label(self) -> str:
        return with_variant(self.name, self.variant)

    @property
    def rows(self) -> tuple[str, ...]:
        return (self.name, *self.aliases, *self.inplace)

    def dtypes_on(self, device: str) -> tuple[str, ...]:
        return self.dtypes.get(device, self.dtypes.get("cpu", ()))

    def backward_dtypes_on(self, device: str) -> tuple[str, ...]:
        return self.backward_dtypes.get(device, self.backward_dtypes.get("cpu", ()))

    def runs_on(self, device: str) -> bool:
        return bool(self.dtypes_on(device)) and not any(decorator.keeps_off(device) for decorator in self.decorators)


class Api(Record, frozen=True):
    """A function or method of torch: `torch.abs`, `torch.Tensor.abs` and `torch.Tensor.abs_` are three."""

    name: str
    operator: str
    """The name of its row in the matrix."""
    overridable: bool = True
    has_docstring: bool = False
    opinfos: tuple[str, ...] = ()
    """The OpInfos that test this very function."""


class Catalog(Record, frozen=True):
    build: Build
    apis: tuple[Api, ...]
    opinfos: tuple[OpInfo, ...]
    flags: dict[str, bool]
    """The test suite's switches on this build, such as TEST_WITH_ROCM."""
    github_torch: tuple[tuple[str, int], ...]
    github_functional: tuple[tuple[str, int], ...]
    composite_kernels: tuple[str, ...] = ()
    """The kernels that are written in terms of others, and so often need only a decomposition."""


class FoundTest(Record, frozen=True):
    """One of the nine tests, as a test file defines it."""

    name: str
    file: str
    line: int
    dtypes: tuple[str, ...] | None = None
    """The dtypes that it allows; None is every supported one."""
    one_dtype: bool = False
    operators: tuple[tuple[str, str], ...] | None = None
    """The only OpInfos that it runs for, by name and variant; None is all of `op_db`."""
    skips_inplace_operators: bool = False
    skipped_inplace_variants: tuple[str, ...] = ()
    runs_without_forward_ad: tuple[str, ...] = ()
    decorators: tuple[Declaration, ...] = ()
    """The decorators on the test or its class. They apply to every operator."""
    test_class: str = ""


class SkipLists(Record, frozen=True):
    files: tuple[str, ...]
    tests: tuple[FoundTest, ...]
    entries: tuple[Declaration, ...]
    extra_variants: tuple[tuple[str, str], ...] | None = None
    """The OpInfos that only the checkout defines, or None if the file that defines them was not found."""


class Failure(Record, frozen=True):
    """How a cell fails: the worst kind of failure that the probe saw, and the simplest call that shows it."""

    cause: Cause
    message: str
    call: str = ""
    variant: str = ""
    repro: str = ""
    """A script that needs only torch and shows the failure."""
    partial: bool = False
    """Whether some other call, or another way of batching this one, passed."""
    reason: Cause | None = None
    """What lies behind an error, such as a missing batching rule."""
    kernel: str = ""
    """The kernel at fault, where it is known."""
    origin: str = ""
    """The simplest column that fails on this call, such as `jvp` in a `vmapjvp` cell. Empty for the cell's own."""
    trigger: str = ""
    """For a known issue, a key of `TRIGGERS`."""
    root: str = ""
    """Names what has to be mended. With `cause`, it is the identity of the fault: see `faults.py`."""
    expected: str = ""
    actual: str = ""
    scope: Scope | None = None
    """None if it was not measured, as in a snapshot of opmatrix 0.2."""
    when: str = ""
    """What sets this call apart from the nearest one that passes, as a clause such as "`max_norm` is set"."""
    severity: Severity | None = None
    """For a failure that gives no error."""
    autograd: bool = False
    """Whether ordinary autograd fails in the same way, so that it is no gap of `torch.func`."""
    fixed_in: str = ""
    """The first shipped torch release from which on `repro` passes, and the cell does not fail in another way."""
    passes_on: tuple[str, ...] = ()
    """The shipped releases on which `repro` was run and passed. `python -m tools.cross_check` fills in these three."""
    fails_on: tuple[str, ...] = ()
    edge: str = ""
    """For a known issue, the checksums of the edge inputs that show it: see `Measurement.edges_passed`."""


def kernel_root(reason: Cause | None, kernel: str) -> str:
    """The `root` of a failure in which torch itself names the kernel that is to blame."""
    return f"{reason} of {kernel}"


class Measurement(Record, frozen=True):
    """What the probe saw for one cell. The counts are of samples."""

    passed: int = 0
    failed: int = 0
    inconclusive: int = 0
    not_differentiable: int = 0
    timed_out: bool = False
    in_doubt: bool = False
    """Whether a sample differed widely from one reference and no other could confirm it, which rules out a Yes."""
    dtype: str = ""
    kernels: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    note: str = ""
    """Why samples were inconclusive, or why there were none."""
    failure: Failure | None = None
    edges: bool = False
    """Whether edge inputs were tried."""
    issues: tuple[Failure, ...] = ()
    """What failed at edge inputs: one for each trigger, wrong results first."""
    edges_passed: str | None = None
    """The checksums of the edge inputs that ran without failing, joined together. None if they were not kept.

    A known issue is a regression only if the earlier side has one of its checksums here. One string loads quickly.
    """
    types_only: bool = False
    """Whether random or uninitialised results left only shapes and dtypes to judge."""
    drops_derivative: bool = False
    """Autograd takes the output for a constant, although finite differences show that it is not."""
    rules: tuple[str, ...] = ()
    """The polyfill rules that ran."""
    reason: Reason | None = None
    """What `note` says, as a code."""
    suite: tuple[str, ...] | None = None
    """What PyTorch's own test checks beyond the probe and would fail on. None when that was not looked at."""

    @property
    def failures(self) -> tuple[Failure, ...]:
        """The failure of an ordinary call, if there is one, and then the known issues."""
        return (self.failure, *self.issues) if self.failure else self.issues

    @property
    def has_wrong_result(self) -> bool:
        return any(failure.cause is Cause.WRONG_RESULT for failure in self.failures)


class ProbeSettings(Record, frozen=True):
    """All that a measurement depends on, apart from the build."""

    device: str
    dtype: str
    thorough: bool = False
    imports: tuple[str, ...] = ()
    opinfos: tuple[str, ...] = ()
    compile_backend: str = ""
    """The backend of `compile`, or empty for torch's default."""
    polyfill: bool = False


Measurements = dict[str, dict[str, Measurement]]
"""What the probe saw, by operator and then by column."""


def warn_about_device_typo(device_type: str, place: str) -> None:
    """Warn about a name such as `gpu` or `cdua`. Any other unknown name may be an out-of-tree backend."""
    likeness = "cuda" if device_type == "gpu" else device_type
    if device_type not in KNOWN_DEVICES and (hint := did_you_mean(likeness, ["cuda"])):
        warn(f"{place}: torch has no device {device_type!r} of its own.{hint}")
