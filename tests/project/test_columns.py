"""Which columns a matrix has by default, and what decides those that PyTorch does not test."""

import pytest
from msgspec.structs import replace

from opmatrix import Operator, OperatorSet
from opmatrix.model.records import ProbeSettings
from opmatrix.model.transforms import DEFAULT_TRANSFORMS, TESTED_TRANSFORMS
from opmatrix.project import measuring
from tests.builders import failed, passed, snapshot, write_snapshot

JACOBIANS = dict.fromkeys(("jacrev", "jacfwd", "hessian"), passed())
COMPILED = "compile(vmap(grad))"


@pytest.mark.parametrize(
    ("cells", "options", "columns"),
    [
        (JACOBIANS, {}, DEFAULT_TRANSFORMS),
        (JACOBIANS, {"evidence": "declared"}, TESTED_TRANSFORMS),
        ({"hessian": passed()}, {}, (*TESTED_TRANSFORMS, "hessian")),
        ({}, {}, TESTED_TRANSFORMS),
    ],
)
def test_the_default_leaves_out_what_nothing_could_decide(tmp_path, cells, options, columns):
    path = write_snapshot(tmp_path / "s.json", {"op": cells})
    assert tuple(OperatorSet.from_names("op", snapshot=path, **options).summary()) == columns


def test_an_old_snapshot_does_not_answer_for_a_jacobian_with_a_stricter_column(tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"op": {"vmapvjp": failed()}})
    operator = Operator("op", snapshot=path)
    assert [operator.supports(name) for name in ("vmapvjp", "jacrev", "jacfwd")] == ["no", "unknown", "unknown"]


def test_an_exemption_of_a_jacobian_is_its_own(tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"op": {"jacrev": failed(), "jacfwd": failed(), "vmapvjp": failed()}})
    exemptions = tmp_path / "exemptions.toml"
    exemptions.write_text('[[exempt]]\noperators = ["op"]\ntransforms = ["jacrev", "batching"]\nreason = "Ours."\n')
    operator = Operator("op", snapshot=path, exemptions=exemptions)
    assert [operator.supports(name) for name in ("jacrev", "vmapvjp", "jacfwd")] == ["yes", "yes", "no"]


@pytest.mark.parametrize(("backend", "has_compiled"), [("", True), ("aot_eager", True), ("inductor", False)])
def test_a_shipped_compiled_column_serves_unless_another_backend_is_named(monkeypatch, backend, has_compiled):
    shipped = snapshot({"op": {COMPILED: passed()}}, version="2.13.0+cpu")
    shipped = replace(shipped, settings=replace(shipped.settings, compile_backend="aot_eager"))
    monkeypatch.setattr(measuring, "load_shipped", lambda release: shipped)
    found = measuring.shipped_for(shipped.catalog.build, ProbeSettings("cpu", "float32", compile_backend=backend))
    assert found.columns == [*TESTED_TRANSFORMS, *([COMPILED] if has_compiled else [])]
