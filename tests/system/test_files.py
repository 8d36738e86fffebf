import errno
import os
import stat

import pytest

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import decode, read_text, write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links and modes")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_text_is_written_back_as_it_came(encoding):
    data = "\ufeffé\r\nb".encode(encoding)
    decoded = decode(data, "place")
    assert decoded.text == "é\r\nb"
    assert decoded.encode(decoded.text) == data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb\n\xe9", "place:3: not valid UTF-8"),
        ("ab".encode("utf-16")[:-1], "UTF-16"),
        (b"a\0b\0", "byte order mark"),
    ],
)
def test_encodings_are_never_guessed(data, message):
    with pytest.raises(OpmatrixError, match=message):
        decode(data, "place")


def test_read_text(tmp_path):
    (path := tmp_path / "a é.txt").write_bytes(b"a\r\nb\rc\n")
    assert read_text(path, "note", 7) == "a\nb\nc\n"
    for unreadable, limit, message in [(path, 6, "larger than the limit"), (tmp_path, 7, "cannot read this note")]:
        with pytest.raises(OpmatrixError, match=message):
            read_text(unreadable, "note", limit)


def test_an_unchanged_file_is_left_alone(tmp_path):
    write_atomically(path := tmp_path / "f", b"same")
    os.utime(path, (1, 1))
    write_atomically(path, b"same")
    assert path.stat().st_mtime == 1
    write_atomically(path, b"else")
    assert path.read_bytes() == b"else"


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), OpmatrixError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_or_ctrl_c_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch, trouble, raised):
    def fail(descriptor):
        raise trouble

    (path := tmp_path / "f").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_atomically(path, b"new")
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("f", b"old")]


@pytest.mark.parametrize("name", [".", "no/such/folder"])
def test_places_that_cannot_be_written(tmp_path, name):
    with pytest.raises(OpmatrixError, match="cannot write"):
        write_atomically(tmp_path / name, b"x")


@posix_only
def test_links_and_modes_survive(tmp_path):
    (real := tmp_path / "real").write_bytes(b"old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (True, b"new", 0o640)
