"""Files that earlier releases wrote still open, and mean what they meant."""

import json
import re
from pathlib import Path

import jsonschema
import msgspec
import pytest

import opmatrix
from opmatrix.system.package import DATA

FORMATS = Path(__file__).parent / "fixtures" / "formats"


@pytest.mark.parametrize(
    "gate",
    [
        "diff 2.13.0 2.16.0 --ops repeat_interleave,to_dense,det --fail-on-regression",
        "summary --snapshot 2.13.0 --ops cat,cdist,bincount --fail-under 100",
        "audit --snapshot 2.13.0 --ops unique,triangular_solve --strict",
    ],
    ids=lambda gate: gate.split()[0],
)
def test_a_baseline_still_accepts_its_findings(cli, gate):
    assert cli(*gate.split()).exit_code == 1
    result = cli(*gate.split(), "--baseline", FORMATS / "baseline-1.txt")
    assert (result.exit_code, result.stderr) == (0, "")


def test_a_diagnosis_still_fits_its_schema_and_its_record():
    data = (FORMATS / "diagnose-1.json").read_bytes()
    jsonschema.validate(json.loads(data), json.loads((DATA / "schemas" / "diagnose.schema.json").read_bytes()))
    slow, raising = msgspec.json.decode(data, type=opmatrix.DiagnoseReport).calls
    assert (slow.outcome, slow.blockers[0].kernel, slow.fixes[0].title) == (
        "fallback",
        "aten::histc",
        "Use opmatrix.polyfill()",
    )
    assert (raising.transform, raising.blockers[0].where) == ("vmap(grad)", "train.py:6")


def test_each_item_of_a_tracking_issue_keeps_its_identity_and_its_note(cli, tmp_path):
    """Each note repeats what identifies its item: the hidden transform or id, and the operator."""
    item = re.compile(r"^- (?:\[.\] )?`(?P<operator>[^`]+)`.*<!--(?P<id>\S+) \S+-->(?P<note>.*)$", re.MULTILINE)
    written = (FORMATS / "issue-block-2-known-issues.md").read_text(encoding="utf-8")
    (body := tmp_path / "issue.md").write_text(item.sub(r"\g<0> \g<id> \g<operator>", written), encoding="utf-8")
    result = cli("issue", "--body-file", body, "--write", "--snapshot", "2.13.0")
    assert "no cell changed" in result.stderr
    noted = [found for found in item.finditer(body.read_text(encoding="utf-8")) if found["note"]]
    assert len(noted) == len(item.findall(written)) == 14
    for found in noted:
        assert found["note"].split() == [found["id"], found["operator"]]
        assert found[0].startswith("- [ ]") and "not tried" not in found[0]
