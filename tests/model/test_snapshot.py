import gzip
import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from opmatrix import Operator
from opmatrix.model import snapshot as snapshots
from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Severity
from opmatrix.model.records import Declaration, Failure, Measurement, ProbeSettings, SkipLists
from opmatrix.model.snapshot import encode_snapshot, load_snapshot, merge_snapshots, missing_shards, save_snapshot
from opmatrix.model.transforms import TRANSFORMS
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.package import DATA
from tests.builders import failed, passed, snapshot

FIXTURE = Path(__file__).parents[1] / "fixtures" / "formats" / "snapshot-1.json.gz"
GOOD = snapshot({"cat": {}, "abs": {"jvp": failed(message="café")}})
ENCODED = encode_snapshot(GOOD)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TEXT, COUNT = st.text(max_size=6), st.integers(0, 10**6)
NAME = st.text(min_size=1, max_size=6)
TEXTS = st.lists(TEXT, max_size=2).map(tuple)
FAILURES = st.builds(
    Failure,
    st.sampled_from(FAILURES_WORST_FIRST),
    TEXT,
    TEXT,
    TEXT,
    TEXT,
    kernel=NAME,
    root=NAME,
    severity=st.sampled_from(Severity),
)
CELLS = st.builds(
    Measurement,
    passed=COUNT,
    failed=COUNT,
    timed_out=st.booleans(),
    kernels=TEXTS,
    note=TEXT,
    failure=st.none() | FAILURES,
)
MEASUREMENTS = st.dictionaries(TEXT, st.dictionaries(st.sampled_from(list(TRANSFORMS)), CELLS, max_size=2), max_size=4)
# None matches anything, and an empty tuple or string does not, so the file must keep them apart.
ENTRIES = st.builds(
    Declaration, st.just("xfail"), variant=st.none() | TEXT, devices=st.none() | TEXTS, active=st.booleans()
)
SKIP_LISTS = st.none() | st.builds(SkipLists, TEXTS, st.just(()), st.lists(ENTRIES, max_size=2).map(tuple))


@seeded
@given(measurements=MEASUREMENTS, skip_lists=SKIP_LISTS, name=st.sampled_from(["s.json", "s é.json.gz"]))
def test_round_trip(tmp_path_factory, measurements, skip_lists, name):
    made, path = replace(GOOD, measurements=measurements, skip_lists=skip_lists), tmp_path_factory.mktemp("trip") / name
    save_snapshot(made, path)
    assert load_snapshot(str(path)) == made
    backwards = replace(made, measurements=dict(reversed(measurements.items())))
    assert encode_snapshot(backwards) == encode_snapshot(made)


@seeded
@given(MEASUREMENTS, st.integers(2, 4), st.randoms(use_true_random=False))
def test_shards_merge_to_the_whole_in_any_order(measurements, total, random):
    rows = list(measurements.items())
    parts = [
        (f"part {index}", replace(GOOD, measurements=dict(rows[index::total]), shards=((index + 1, total),)))
        for index in range(total)
    ]
    random.shuffle(parts)
    merged = merge_snapshots([*parts, parts[0]])
    assert (merged.measurements, missing_shards(merged)) == (measurements, [])
    assert len(missing_shards(merge_snapshots(parts[1:]))) == 1


def test_shards_from_two_gpus_merge_with_their_forms_and_polyfills():
    def part(number, row):
        extras = {"forms": {f"form:{row}": {"jvp": failed()}}, "polyfilled": {row: {"jvp": passed(rules=("r",))}}}
        return row, snapshot({row: {}}, device=f"cuda:{number}", shards=((number + 1, 2),), **extras)

    merged = merge_snapshots([part(0, "cat"), part(1, "abs")])
    assert (merged.settings.device, list(merged.measurements)) == ("cuda", ["cat", "abs"])
    assert (list(merged.forms), list(merged.polyfilled)) == (["form:cat", "form:abs"], ["cat", "abs"])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (snapshot({"neg": {}}, version="2.98.0"), "version is '2.99.0.cpu' in one and '2.98.0' in the other"),
        (replace(GOOD, settings=ProbeSettings("cuda", "float32")), "device is"),
        (replace(GOOD, settings=ProbeSettings("cpu", "float32", thorough=True)), "thorough is"),
        (replace(GOOD, polyfilled={}), "only one was made with --polyfill"),
        (replace(GOOD, opmatrix="0.0.0"), "written by opmatrix"),
        (replace(GOOD, skip_lists=SkipLists((), (), ())), "different test files"),
        (replace(GOOD, measurements={"cat": {"jvp": failed()}}), "disagree about cat under jvp"),
        (replace(GOOD, shards=((1, 3),)), "different splits"),
    ],
)
def test_parts_that_do_not_belong_together(other, message):
    with pytest.raises(OpmatrixError, match=message):
        merge_snapshots([("a", replace(GOOD, shards=((1, 2),))), ("b", other)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_snapshot_that_an_editor_saved(tmp_path, encoding):
    text = json.dumps(json.loads(ENCODED), indent="\t", ensure_ascii=False, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "s.json").write_bytes(text.encode(encoding))
    assert load_snapshot(str(tmp_path / "s.json")) == GOOD


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated"),
        (ENCODED[:-40], "truncated"),
        (gzip.compress(ENCODED)[:-40], "truncated"),
        (gzip.compress(ENCODED)[:-8] + bytes(8), "damaged"),
        (b"name,count\n", "not a snapshot"),
        (b"PK\x03\x04\0\0", "binary"),
        (b"[1]", "not an opmatrix snapshot"),
        (b'{"schema": 1, "summary": {}}', "not an opmatrix snapshot"),
        (b'{"a":' + b"[" * 10**5, "not a snapshot"),
        (ENCODED.replace(b'"schema":2', b'"schema":3'), "newer"),
        (b'{"format": "opmatrix-snapshot", "schema": 7, "catalog": 1}', "Upgrade opmatrix"),
        (ENCODED.replace(b'"raises"', b'"odd"'), "damaged"),
        (ENCODED.decode().encode("cp1252"), "not a snapshot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(cli, tmp_path, data, message):
    (path := tmp_path / "s.json").write_bytes(data)
    result = cli("summary", "--snapshot", path)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith(f"error: {path}")
    assert message in result.stderr


def test_the_limit_holds_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr("opmatrix.system.files.JSON_LIMIT", 2**20)
    (tmp_path / "s.gz").write_bytes(gzip.compress(b" " * 2**21))
    with pytest.raises(OpmatrixError, match="limit of 1 MB"):
        load_snapshot(str(tmp_path / "s.gz"))


def test_releases_sort_as_numbers_and_take_their_usual_spellings(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "SHIPPED", tmp_path)
    for release in ("2.10.0", "2.9.1"):
        save_snapshot(GOOD, tmp_path / f"{release}.json.gz")
    assert load_snapshot("v2.9.1") == load_snapshot("2.10.0+cpu") == GOOD
    with pytest.raises(OpmatrixError, match=r"neither a file nor a shipped torch release \(2.9.1, 2.10.0\)"):
        load_snapshot("2.9.0")


def test_schema_1_gets_its_codes_on_loading(tmp_path):
    error = "RuntimeError: Batching rule not implemented for aten::foo.Tensor. We could not generate a fallback."
    cells = {
        "vmap": Measurement(failed=1, failure=Failure(Cause.RAISES, error)),
        "jvp": passed(conditions=("judged by shape and dtype alone", 'randomness="different"')),
        "fast_vmap": Measurement(failed=1, kernels=("aten::bar",), failure=Failure(Cause.FALLBACK, "vmap loops.")),
    }
    save_snapshot(replace(GOOD, measurements={"cat": cells}, schema=1), tmp_path / "old.json")
    loaded = load_snapshot(str(tmp_path / "old.json")).measurements["cat"]
    assert [(found.reason, found.kernel, found.root) for cell in loaded.values() for found in cell.failures] == [
        ("fallback", "aten::bar", "fallback of aten::bar"),
        ("no_batching_rule", "aten::foo.Tensor", "no_batching_rule of aten::foo.Tensor"),
    ]
    assert loaded["jvp"] == passed(conditions=('randomness="different"',), types_only=True)


def test_the_format_sample_still_opens(cli):
    schema = json.loads((DATA / "schemas" / "snapshot.schema.json").read_bytes())
    jsonschema.validate(json.loads(gzip.decompress(FIXTURE.read_bytes())), schema)
    report = json.loads(cli("report", "--snapshot", FIXTURE, "--ops", "cat,bincount", "--format", "json").stdout)
    assert [each["cells"]["fast_vmap"]["cause"] for each in report["operators"]] == ["passed", "fallback"]


def test_the_sample_of_schema_2_still_opens():
    path = FIXTURE.with_name("snapshot-2.json.gz")
    assert [Operator("F.mse_loss", snapshot=path, polyfill=on).supports("hvp") for on in (False, True)] == ["no", "yes"]
    assert Operator("special.bessel_j0", snapshot=path).verdict("grad(grad(grad))").drops_derivative
    assert len(load_snapshot(str(path)).forms) == 65
