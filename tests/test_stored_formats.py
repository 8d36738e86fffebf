"""Files that earlier releases wrote still open, and mean what they meant."""

import json
import re
from pathlib import Path

import jsonschema
import msgspec
import pytest

import opmatrix
from opmatrix.system.package import DATA
from tests.builders import failed, write_snapshot
from tests.skiplists.support import source

FORMATS = Path(__file__).parent / "fixtures" / "formats"


@pytest.mark.parametrize(
    "gate",
    [
        "diff 2.13.0 2.16.0 --ops repeat_interleave,to_dense,det --fail-on-regression",
        "summary --snapshot 2.13.0 --ops cat,cdist,bincount --fail-under 100",
    ],
    ids=lambda gate: gate.split()[0],
)
def test_a_baseline_still_accepts_its_findings(cli, gate):
    assert cli(*gate.split()).exit_code == 1
    result = cli(*gate.split(), "--baseline", FORMATS / "baseline-1.txt")
    # Most cells of `repeat_interleave` fail on both releases with a ragged batch, and so are no regressions.
    needless = r"warning: \S+ accepts what this run did not find: repeat_interleave .*\n"
    assert (result.exit_code, re.sub(needless, "", result.stderr)) == (0, "")


def test_a_baseline_still_accepts_an_audits_findings(cli, tmp_path):
    snapshot = write_snapshot(tmp_path / "s.json", {"unique": {"vjp": failed()}})
    (tests := tmp_path / "test_ops.py").write_text(source(), encoding="utf-8")
    gate = ["audit", "--snapshot", snapshot, "--skip-list", tests, "--strict"]
    assert (cli(*gate).exit_code, cli(*gate, "--baseline", FORMATS / "baseline-1.txt").exit_code) == (1, 0)


def test_a_baseline_of_format_2_has_the_default_ranking(cli):
    gate = "summary --snapshot 2.13.0 --ops cat,cdist,bincount --fail-under 100 --format json --baseline"
    results = [cli(*gate.split(), FORMATS / f"baseline-{version}.txt") for version in (1, 2)]
    rankings = [json.loads(result.stdout)["ranking"] for result in results]
    assert rankings == ["PyTorch's GitHub count", "the GitHub count and current models"]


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


# The probe shows two faults of `cdist` by other calls than when these blocks were written, and so with other errors.
# The fault in the same place takes such an item over. Format 2 did not keep the place, so there the item stays open.
SHOWN_OTHERWISE = ("issues:395a68d6", "issues:862462ad")


@pytest.mark.parametrize("name", ["issue-block-2-known-issues.md", "issue-block-3.md"])
def test_each_item_of_a_tracking_issue_keeps_its_identity_and_its_note(cli, tmp_path, name):
    """Each note repeats what identifies its item: the hidden transform or id, and the operator."""
    item = re.compile(r"^- \[.\] `(?P<operator>[^`]+)`.*<!--(?P<id>\S+) \S+-->", re.MULTILINE)
    written = (FORMATS / name).read_text(encoding="utf-8")
    (body := tmp_path / "issue.md").write_text(item.sub(r"\g<0> NOTE \g<id> \g<operator>", written), encoding="utf-8")
    result = cli("issue", "--body-file", body, "--write", "--snapshot", "2.13.0")
    assert not re.search("regressed|fixed", result.stderr)
    kept = []
    for text in re.split(r"\n(?=- |#)", body.read_text(encoding="utf-8")):
        for identity, operator in re.findall(r"NOTE (\S+) (\S+)", text):
            kept.append((operator, identity))
            assert text.startswith("- [ ]") and f"`{operator}`" in text
            assert "opmatrix explain" in text or identity in SHOWN_OTHERWISE
            assert f"<!--{identity} " in text or not identity.startswith("issues:") or identity in SHOWN_OTHERWISE
    assert sorted(kept) == sorted(item.findall(written))


def test_only_an_old_baseline_accepts_a_known_issue_at_other_edges(cli, tmp_path):
    (marked := tmp_path / "ok.txt").write_text((FORMATS / "baseline-1.txt").read_text() + "# format 2\n")
    gate = ["diff", "2.13.0", "2.16.0", "--ops", "det", "--fail-on-regression", "--baseline"]
    assert [cli(*gate, path).exit_code for path in (FORMATS / "baseline-1.txt", marked)] == [0, 1]
