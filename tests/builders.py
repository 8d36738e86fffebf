"""Small made-up catalogs and snapshots, for tests that need no torch."""

from opmatrix.model.causes import Cause
from opmatrix.model.messages import classify
from opmatrix.model.records import Api, Build, Catalog, Failure, Measurement, OpInfo, ProbeSettings
from opmatrix.model.snapshot import new_snapshot, save_snapshot, upgraded
from opmatrix.model.transforms import TESTED_TRANSFORMS

FLOATS = {"cpu": ("float32", "float64")}


def opinfo(name, **fields):
    defaults = {"dtypes": FLOATS, "backward_dtypes": FLOATS, "supports_autograd": True, "supports_forward_ad": True}
    return OpInfo(name, **{**defaults, **fields})


def catalog(opinfos, usage=None, version="2.99.0+cpu", flags=None):
    """`usage` maps names to GitHub counts. A name in it that has no OpInfo becomes an API without one."""
    usage = usage or {}
    tested = {row: each.name for each in opinfos for row in each.rows}
    apis = tuple(
        Api(f"torch.{row}", row, has_docstring=True, opinfos=(tested[row],) if row in tested else ())
        for row in {**tested, **usage}
    )
    functional = tuple(pair for pair in usage.items() if pair[0].startswith("nn.functional."))
    others = tuple(pair for pair in usage.items() if pair not in functional)
    return Catalog(
        Build(version, "c0ffee" * 6 + "c0de", "Linux x86_64"), apis, tuple(opinfos), flags or {}, others, functional
    )


def passed(samples=3, **fields):
    return Measurement(passed=samples, dtype="float32", **fields)


def failed(
    cause="raises",
    message="RuntimeError: no",
    kernels=(),
    passed=0,
    call="torch.op(float32[3])",
    repro="import torch\n",
    **fields,
):
    """`fields` are the Failure's. As the probe does, it takes an error's reason and kernel from the message."""
    if cause == "raises":
        reason, kernel = classify(message)
        fields = {"reason": reason, "kernel": kernel or "", **fields}
    failure = Failure(Cause(cause), message, call, repro=repro, **fields)
    return Measurement(passed=passed, failed=1, dtype="float32", kernels=tuple(kernels), failure=failure)


def issue(cause="wrong_result", trigger="zero", message="differs by 1", **fields):
    """A known issue, for `passed(edges=True, issues=(issue(),))`."""
    defaults = {"call": "torch.op(float32[3])", "repro": "import torch\n"}
    return Failure(Cause(cause), message, trigger=trigger, **{**defaults, **fields})


def at_edges(*issues):
    """A Yes with these known issues."""
    return passed(edges=True, issues=issues)


def snapshot(cells, usage=None, version="2.99.0+cpu", device="cpu", opinfos=None, **rest):
    """`cells` maps each operator to the transforms that did not simply pass: `{"cat": {}, "bincount": {"fast_vmap": failed()}}`.

    A failure that is given no `root` gets the one that the loader would give it.
    """
    measurements = {name: {**dict.fromkeys(TESTED_TRANSFORMS, passed()), **row} for name, row in cells.items()}
    listed = opinfos if opinfos is not None else [opinfo(name) for name in cells]
    return new_snapshot(
        catalog(listed, usage, version), ProbeSettings(device, "float32"), upgraded(measurements), **rest
    )


def write_snapshot(path, cells, **options):
    save_snapshot(snapshot(cells, **options), path)
    return path
