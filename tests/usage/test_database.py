import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opmatrix.model.forms import parse_form
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import readable
from opmatrix.tracer.database import ONLY_NONE, Batch, Callee, Destination, Profile, append, prepare, read_usage
from tests.usage.helpers import counts, query, start_python, write_database

SAMPLE = Path(__file__).parents[1] / "fixtures" / "formats" / "usage-1.db"


def tensor(*sizes, dtype="float32", device="cpu", grad=False):
    return Profile(True, False, dtype, device, sizes, grad)


@pytest.mark.parametrize(
    ("one", "other", "merged"),
    [
        (tensor(2, 3), tensor(4, 3), "float32[?, 3] cpu"),
        (tensor(2, 3), tensor(2), "float32[...] cpu"),
        (tensor(), tensor(dtype="float64"), "?[] cpu"),
        (tensor(1, device="cuda:0"), tensor(1, device="cuda:1"), "float32[1] ?"),
        (tensor(1), tensor(1, grad=True), "float32[1] cpu requires_grad?"),
        (ONLY_NONE, tensor(1), "float32[1] cpu, or None"),
        (ONLY_NONE, ONLY_NONE, "None"),
    ],
)
def test_profiles_merge_as_the_jit_merges_them(one, other, merged):
    assert one.merge(other).describe() == merged


PROFILES = st.just(ONLY_NONE) | st.builds(
    lambda sizes, dtype, grad: tensor(*sizes, dtype=dtype, grad=grad),
    st.lists(st.integers(1, 2), max_size=2),
    st.sampled_from(["float32", "int64"]),
    st.booleans(),
)


@settings(derandomize=True, database=None, deadline=None)
@given(PROFILES, PROFILES, PROFILES)
def test_the_order_of_writers_does_not_matter_and_unknown_stays_unknown(a, b, c):
    assert a.merge(b).merge(c) == c.merge(a).merge(b) == a.merge(b.merge(c))
    assert a.merge(b).merge(a) == a.merge(b)


def test_the_sample_of_format_1_opens_and_can_be_added_to(db):
    shutil.copy(SAMPLE, db)
    usage = read_usage([db], profiles=True)
    assert (usage.labels, len(usage.overridable)) == (["net"], 1426)
    assert (
        usage.profiles[Callee("aten", "aten::relu", "forward"), "self"].describe() == "float32[?, 2] cpu requires_grad"
    )
    assert read_usage([db], forms=True).forms == []
    assert db.read_bytes() == SAMPLE.read_bytes()
    tables = ("labels", "funcs", "runs", "calls", "profiles", "notes", "overridable")
    before = [query(db, f"SELECT * FROM {table}") for table in tables]
    prepare(db)
    assert [query(db, f"SELECT * FROM {table}") for table in tables] == before
    assert (query(db, "PRAGMA user_version"), query(db, "SELECT * FROM forms_view")) == ([(2,)], [])
    write_database(db, {"net": {"torch.nn.functional.linear": 1}})
    assert counts(db)["torch.nn.functional.linear"] == 3


def test_the_sample_of_format_2_opens():
    forms = read_usage([SAMPLE.with_name("usage-2.db")], forms=True).forms
    assert {parse_form(calls.example).describe(): calls.count for calls in forms} == {
        "torch.randn(4, 3)": 1,
        "torch.Tensor.__getitem__(float32[4, 3], 1)": 4,
        "torch.Tensor.gt(float32[4, 3], 0)": 1,
        "torch.Tensor.__getitem__(float32[4, 3], bool[4, 3])": 1,
    }


def test_parallel_writers_lose_nothing(db, tmp_path):
    code = (
        "import sys, pathlib; from tests.usage.helpers import write_database\n"
        "for _ in range(25): write_database(pathlib.Path(sys.argv[1]), {'all': {'torch.add': 1}, sys.argv[2]: {'torch.mul': 2}})"
    )
    writers = [start_python("-c", code, db, number, cwd=tmp_path) for number in range(4)]
    assert [writer.communicate(timeout=120) for writer in writers] == [("", "")] * 4
    assert counts(db) == {"torch.add": 100, "torch.mul": 200}


def test_a_save_that_is_interrupted_adds_nothing(db):
    def batches():
        yield Batch("a", "f", {(Callee("api", "torch.add", "forward"), ""): 5}, {}, set(), {})
        raise KeyboardInterrupt

    write_database(db, {"a": {"torch.add": 1}})
    with pytest.raises(KeyboardInterrupt):
        append(Destination(db, "2.99.0", "api"), batches(), 0)
    assert counts(db) == {"torch.add": 1}


def test_labels_stay_text(db):
    labels = ["'); DROP TABLE calls; --", "test[a*]", "naïve"]
    write_database(db, {label: {"torch.add": 1} for label in [*labels, "bad \udcff name"]})
    assert read_usage([db], labels=labels).labels == sorted(labels)
    assert read_usage([db], labels=["bad*"]).labels == [readable("bad \udcff name")]
    with pytest.raises(OpmatrixError, match="matches 'naive'. Did you mean naïve"):  # noqa: RUF043
        read_usage([db], labels=["naive"])


def truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: query(path, "PRAGMA user_version = 3"), "has format 3.*Upgrade opmatrix"),
        (lambda path: query(path, "PRAGMA application_id = 0"), "not an opmatrix usage database"),
        (lambda path: path.write_bytes(b"name,count\n" * 20), "not a (usage )?database"),
        (lambda path: path.write_bytes(b"x"), "not an? (opmatrix )?(usage )?database"),
        (truncate, "malformed"),
    ],
)
def test_other_files_are_refused_and_left_alone(db, spoil, message):
    spoil(write_database(db, {"a": {"torch.add": 1}}))
    before = db.read_bytes()
    with pytest.raises(OpmatrixError, match=message):
        read_usage([db])
    with pytest.raises(OpmatrixError, match=message):
        write_database(db, {"a": {"torch.add": 1}})
    assert db.read_bytes() == before


@pytest.mark.parametrize("count", ["-1", "'many'"])
def test_a_count_that_was_edited_into_nonsense(db, count):
    query(write_database(db, {"a": {"torch.add": 1}}), f"UPDATE calls SET count = {count}")
    with pytest.raises(OpmatrixError, match="cannot read this usage database"):
        read_usage([db])
