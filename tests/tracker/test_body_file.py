"""The command on a Markdown file."""

import codecs
import subprocess
import sys

import pytest

from tests.tracker.support import edit, item


@pytest.fixture
def readme(tmp_path):
    path = tmp_path / "r\xe9ad me.md"
    path.write_bytes(b"# Project\n")
    return path


def test_it_writes_only_with_write_and_stays_offline(issue, readme, github):
    shown = issue("--body-file", readme)
    assert readme.read_bytes() == b"# Project\n"
    assert issue("--body-file", readme, "--write").stdout == shown.stdout
    assert item(readme.read_text(encoding="utf-8"), "bincount")
    assert issue("--body-file", readme, "--write") == (0, "", f"{readme} is up to date.\n")
    assert "**Fixed** (1 cell)" in issue("--body-file", readme, "--write", "--comment", release=1).stdout
    assert github.requests == []


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_a_file_keeps_its_encoding_and_line_ends(issue, readme, mark, encoding):
    issue("--body-file", readme, "--write")
    text = edit(readme.read_text(encoding="utf-8"), "sort", lambda line: line + " caf\xe9")
    readme.write_bytes(text.encode())
    issue("--body-file", readme, "--write", release=1)
    expected = readme.read_text(encoding="utf-8")
    readme.write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    assert issue("--body-file", readme, "--write", release=1).exit_code == 0
    assert readme.read_bytes() == mark + expected.replace("\n", "\r\n").encode(encoding)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"caf\xe9", "not valid UTF-8"),
        (b"<!-- opmatrix:end -->", "broken markers"),
        (b"x" * 5_000_000, "limit of 4 MB"),
    ],
    ids=["latin-1", "markers", "size"],
)
def test_a_file_that_cannot_be_merged_is_left_alone(issue, readme, data, message):
    readme.write_bytes(data)
    result = issue("--body-file", readme, "--write")
    assert (result.exit_code, message in result.stderr, readme.read_bytes()) == (2, True, data)


def test_a_missing_file_needs_create(issue, tmp_path):
    assert "add --create" in issue("--body-file", tmp_path / "new.md", "--write").stderr
    assert issue("--body-file", tmp_path / "new.md", "--write", "--create").exit_code == 0
    assert (tmp_path / "new.md").read_bytes().startswith(b"<!-- opmatrix:begin")


def test_a_mostly_unknown_matrix_needs_force(issue, readme):
    arguments = ("--body-file", readme, "--evidence", "declared")
    assert "warning: this matrix is mostly Unknown (6 of 6 cells)" in issue(*arguments).stderr
    assert (issue(*arguments, "--write").exit_code, readme.read_bytes()) == (2, b"# Project\n")
    assert issue(*arguments, "--write", "--force").exit_code == 0
    assert b"Unknown: `cat`" in readme.read_bytes()


def test_an_exemption_ticks_an_item_visibly(issue, readme, tmp_path):
    exemptions = tmp_path / "exemptions.toml"
    exemptions.write_bytes(b'[[exempt]]\noperators = ["sort"]\ntransforms = ["vmap"]\nreason = "Ask @org, see #1"\n')
    issue("--body-file", readme, "--write")
    issue("--body-file", readme, "--write", "--exemptions", exemptions)
    line = item(readme.read_text(encoding="utf-8"), "sort")
    assert line.startswith("- [x] `sort` \N{EM DASH} exempt: Ask `@org,` see `#1`")


def test_the_diff_cannot_drive_the_terminal(issue, readme):
    readme.write_bytes(b"\x1b[2J\n")
    assert "\x1b" not in issue("--body-file", readme).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "name either"),
        (("o/r#1", "--body-file", "x.md"), "name either"),
        (("o/r",), "--create"),
        (("o/r#1", "--create"), "takes no number"),
        (("o/r#1", "--title", "x"), "describe a new issue"),
        (("o/r#1", "--block", "a -->"), "cannot name a block"),
    ],
)
def test_bad_usage(issue, github, arguments, message):
    result = issue(*arguments)
    assert (result.exit_code, message in result.stderr, github.requests) == (2, True, [])


def test_it_imports_neither_torch_nor_http(readme, snapshots):
    arguments = ["-X", "importtime", "-m", "opmatrix", "issue", "--body-file", readme, "--snapshot", snapshots[0]]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    modules = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"jinja2" in modules
    assert not modules & {b"torch", b"urllib3", b"rich"}
