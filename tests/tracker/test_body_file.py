"""The command on a Markdown file."""

import codecs
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from opmatrix.tracker.merge import Merger
from opmatrix.tracker.publish import FileBody, Update, store
from tests.builders import write_snapshot
from tests.tracker.support import NO, edit, item, matrix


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
    assert "**Fixed** (1)" in issue("--body-file", readme, "--write", "--comment", release=1).stdout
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


def test_parallel_runs_keep_every_block(readme):
    """The first run is held between its last read and its write, for long enough that the second could slip in."""
    other = Merger(matrix({"sort": NO}), "other")
    second = threading.Thread(target=_store, args=(FileBody(readme), other))

    class Slow(FileBody):
        def write(self, text):
            second.start()
            second.join(0.3)
            return super().write(text)

    _store(Slow(readme), Merger(matrix({"cat": NO})))
    second.join()
    assert readme.read_text(encoding="utf-8").count("opmatrix:begin") == 2
    assert [path.name for path in readme.parent.iterdir()] == [readme.name]


def _store(body, merger):
    def plan(text):
        return Update(text, merger.merge(text, body.place))

    store(body, plan(body.read()), plan)


def test_a_lock_that_stays_is_named(issue, readme, monkeypatch):
    monkeypatch.setattr("opmatrix.tracker.publish._LOCK_WAIT", 0)
    with FileBody(readme).locked():
        result = issue("--body-file", readme, "--write")
    assert (result.exit_code, "opmatrix-lock" in result.stderr, readme.read_bytes()) == (2, True, b"# Project\n")


def test_a_block_remembers_its_selection(cli, readme, snapshots):
    def run(*flags, release=0):
        return cli("issue", "--body-file", readme, "--write", "--snapshot", snapshots[release], *flags)

    run("--top", 2, "--transforms", "vmap,vmap(grad)")
    assert "selection: --top 2 --transforms vmap, vmap(grad)\n" in run(release=1).stderr
    assert "| `vmap(grad)` |" in readme.read_text(encoding="utf-8")
    run("--ops", "bincount", release=1)
    assert "is up to date" in run(release=1).stderr
    assert "1 chosen operator" in readme.read_text(encoding="utf-8")
    assert "goes back to the older 2.98.0" in run("--all").stderr
    assert "3 operators (all" in readme.read_text(encoding="utf-8")


def test_a_usage_file_must_be_named_again(issue, readme, tmp_path):
    (usage := tmp_path / "calls.csv").write_text("name,count\nsort,5\n", encoding="utf-8")
    issue("--body-file", readme, "--write", "--usage", usage)
    result = issue("--body-file", readme, "--write")
    assert (result.exit_code, "Give that --usage again" in result.stderr) == (2, True)
    assert issue("--body-file", readme, "--write", "--usage", "github").exit_code == 0


def test_a_remembered_operator_that_torch_has_dropped(issue, cli, readme, tmp_path):
    issue("--body-file", readme, "--write", "--ops", "cat,sort")
    later = write_snapshot(tmp_path / "later.json", {"cat": {}})
    assert cli("issue", "--body-file", readme, "--write", "--snapshot", later).exit_code == 0
    assert "1 chosen operator" in readme.read_text(encoding="utf-8")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_blocks_keep_their_notes_and_their_selection(cli, readme, snapshots, version):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "formats" / f"issue-block-{version}.md", readme)
    assert cli("issue", "--body-file", readme, "--write", "--snapshot", snapshots[1]).exit_code == 0
    text = readme.read_text(encoding="utf-8")
    assert "--> fixed by example/backend#7\n  - [x] stable sort\n" in text
    assert item(text, "bincount").startswith("- [x] `bincount` falls back") and "ticked by hand" in text
    assert (text.count("| Transform |"), "### `" in text, "by PyTorch's GitHub count" in text) == (1, False, True)


@pytest.mark.parametrize(
    ("others", "selection"),
    [({}, "3 operators (all that"), ({"mm": 1}, "The 3 most used"), ({"mm": 100}, "3 chosen operators")],
)
def test_the_selection_of_a_format_1_block_is_told_from_its_rows(cli, readme, tmp_path, others, selection):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "formats" / "issue-block-1.md", readme)
    usage = {"cat": 30, "sort": 20, "bincount": 10, **others}
    snapshot = write_snapshot(tmp_path / "snapshot.json", {name: {} for name in usage}, usage=usage)
    assert cli("issue", "--body-file", readme, "--write", "--snapshot", snapshot).exit_code == 0
    assert selection in readme.read_text(encoding="utf-8")


@pytest.mark.parametrize("made_by", ["0.2", "today"])
def test_a_block_keeps_the_default_ranking_and_columns_that_it_was_made_with(cli, readme, made_by):
    if made_by == "0.2":
        shutil.copy(Path(__file__).parents[1] / "fixtures" / "formats" / "issue-block-2-known-issues.md", readme)
    for _ in range(2):
        assert cli("issue", "--body-file", readme, "--write", "--snapshot", "2.13.0", "--ops", "cat").exit_code == 0
        text = readme.read_text(encoding="utf-8")
        assert ("| `hessian` |" in text, "current models" in text) == (made_by == "today",) * 2
    for flags in (["--usage", "default"], []):
        cli("issue", "--body-file", readme, "--write", "--snapshot", "2.13.0", *flags)
        assert "current models" in readme.read_text(encoding="utf-8")


def test_a_command_names_a_shipped_snapshot_but_no_local_path(cli, issue, readme, snapshots):
    issue("--body-file", readme, "--write")
    text = readme.read_text(encoding="utf-8")
    assert ("`opmatrix explain sort --transforms vmap --fault " in text, snapshots[0].name in text) == (True, False)
    shown = cli(
        "issue", "--body-file", readme, "--snapshot", "2.13.0", "--ops", "triangular_solve", "--transforms", "jvp"
    )
    command = re.search(r"\+  - `opmatrix (explain triangular_solve .*--snapshot 2.13.0 .*--repro)`", shown.stdout)[1]
    assert "torch.triangular_solve" in cli(*command.split()).stdout


def test_a_missing_file_needs_create(issue, tmp_path):
    assert "add --create" in issue("--body-file", tmp_path / "new.md", "--write").stderr
    assert issue("--body-file", tmp_path / "new.md", "--write", "--create").exit_code == 0
    assert (tmp_path / "new.md").read_bytes().startswith(b"<!-- opmatrix:begin")


def test_a_mostly_unknown_matrix_needs_force(issue, readme):
    arguments = ("--body-file", readme, "--evidence", "declared")
    assert "warning: this matrix is mostly Unknown (6 of 6 cells)" in issue(*arguments).stderr
    assert (issue(*arguments, "--write").exit_code, readme.read_bytes()) == (2, b"# Project\n")
    assert issue(*arguments, "--write", "--force").exit_code == 0
    assert b"Unknown under some transform: `cat`" in readme.read_bytes()


def test_an_exemption_ticks_an_item_visibly(issue, readme, tmp_path):
    exemptions = tmp_path / "exemptions.toml"
    exemptions.write_bytes(b'[[exempt]]\noperators = ["sort"]\ntransforms = ["vmap"]\nreason = "Ask @org, see #1"\n')
    issue("--body-file", readme, "--write")
    issue("--body-file", readme, "--write", "--exemptions", exemptions)
    line = item(readme.read_text(encoding="utf-8"), "sort")
    assert line.startswith("- [x] `sort` under `vmap`, exempt: Ask `@org,` see `#1`")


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
    assert not modules & {b"torch", b"requests"}
