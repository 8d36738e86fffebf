from concurrent.futures import ThreadPoolExecutor

import pytest

from opmatrix.system.cache import Cache


def fetch(cache, value, key="key"):
    return cache.get("topic", key, list[int], lambda: value)


def test_a_value_is_computed_once_for_each_key(tmp_path):
    cache = Cache(tmp_path / "new" / "folder é")
    assert [fetch(cache, [1]), fetch(cache, [2]), fetch(cache, [3], key=("key", 2))] == [[1], [1], [3]]


def test_without_a_folder_nothing_is_kept():
    cache = Cache(None)
    assert [fetch(cache, [1]), fetch(cache, [2])] == [[1], [2]]


def test_another_version_of_opmatrix_starts_afresh(tmp_path, monkeypatch):
    fetch(Cache(tmp_path), [1])
    monkeypatch.setattr("opmatrix.system.cache.__version__", "999")
    assert fetch(Cache(tmp_path), [2]) == [2]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"[1]", b"[7]")]
)
def test_damage_is_noticed_and_mended(tmp_path, damage):
    cache = Cache(tmp_path)
    fetch(cache, [1])
    path = cache.path("topic", "key")
    path.write_bytes(damage(path.read_bytes()))
    assert [fetch(cache, [2]), fetch(cache, [3])] == [[2], [2]]


def test_an_entry_of_another_shape_is_computed_again(tmp_path):
    fetch(Cache(tmp_path), [1])
    assert Cache(tmp_path).get("topic", "key", str, lambda: "new") == "new"


def test_a_cache_that_cannot_be_written_costs_time_only(tmp_path):
    (tmp_path / "file").write_bytes(b"")
    assert fetch(Cache(tmp_path / "file" / "cache"), [1]) == [1]
    Cache(tmp_path).path("topic", "key").mkdir()
    assert fetch(Cache(tmp_path), [2]) == [2]


def test_runs_that_share_a_cache_see_whole_entries(tmp_path):
    values = [[number] * 20_000 for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert all(found in values for found in pool.map(lambda value: fetch(Cache(tmp_path), value), values))
    assert len(list(tmp_path.iterdir())) == 1
