"""`audit --patch`. Every diff is applied by git, and the patched files must leave a second run nothing to do."""

import ast
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.builders import failed, opinfo, passed, write_snapshot
from tests.skiplists.support import HEADER, OPS, source, write_checkout

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
FAILS_THE_TEST = replace(failed(message="RuntimeError: no rule. Please file an issue."), suite=("own_samples",))
CELLS = {
    "ok": {"vjp": passed(suite=())},
    "ok2": {},
    "bad": {"vjp": FAILS_THE_TEST, "jvpvjp": FAILS_THE_TEST},
    "half": {"jvpvjp": FAILS_THE_TEST},
    "corner": {"vjp": replace(failed(), suite=())},
}


def git(*arguments, folder="."):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def patched(cli):
    """Patch a file with this text, and return its new text and what the command said."""

    def run(text, *options, cells=CELLS, **snapshot):
        write_snapshot(Path("s.json"), cells, **snapshot)
        Path("t.py").write_bytes(text.encode())
        command = ["audit", "--snapshot", "s.json", "--skip-list", "t.py", "--patch", *options]
        result = cli(*command, "-o", "t.patch")
        assert result.exit_code == 0, result.stderr
        assert Path("t.py").read_bytes() == text.encode()
        if Path("t.patch").read_bytes():
            git("apply", "t.patch")
        ast.parse(Path("t.py").read_bytes())
        again = cli(*command)
        assert (again.stdout, "There is nothing to patch." in again.stderr) == ("", True)
        return Path("t.py").read_bytes().decode(), result.stderr

    return run


def lines(*entries):
    return "{\n" + "".join(f"    {entry}\n" for entry in entries) + "}"


BAD = "xfail('bad'),"
REMOVALS = {
    "first on a line": ("{xfail('ok'), xfail('bad')}", "{xfail('bad')}"),
    "last on a line": ("{xfail('bad'), xfail('ok'), skip('ok2')}", "{xfail('bad')}"),
    "a tuple keeps its comma": ("(xfail('bad'), xfail('ok'))", "(xfail('bad'),)"),
    "a plain tuple as the entry": ("[xfail('bad'), ('ok', '', None, None, True)]", "[xfail('bad')]"),
    "its own comment": (lines("xfail('ok'),  # é, old", "              # and more", BAD), lines(BAD)),
    "over several lines": (lines("xfail(", "    'ok'", "),  # old", BAD), lines(BAD)),
    "a comment on a shared line": (lines("xfail('bad'), xfail('ok'),  # both"), lines("xfail('bad'),  # both")),
    "the end of a shared line": (lines("xfail('bad'), xfail('ok'),"), lines(BAD)),
    "the comment above": (lines("# old", "# news", "xfail('ok'),", "# new", BAD), lines("# new", BAD)),
    "the comment of a group": (lines(BAD, "# old", "xfail('ok'),", "skip('ok2'),"), lines(BAD)),
    "a comment that heads another too": (lines("# both", "xfail('ok'),", BAD), lines("# both", BAD)),
    "a heading": (lines(BAD, "# --- BUGS ---", "# To fix", "xfail('ok'),"), lines(BAD, "# --- BUGS ---", "# To fix")),
    "a disabled entry": (lines(BAD, "# xfail('x'),", "xfail('ok'),"), lines(BAD, "# xfail('x'),")),
    "one device of two": (
        lines(BAD, "xfail('ok', device_type='cpu'), xfail('ok', device_type='cuda'),"),
        lines(BAD, "xfail('ok', device_type='cuda'),"),
    ),
}
USES_ALL = "others = [xfail, skip, decorate]"


@pytest.mark.parametrize(("before", "after"), REMOVALS.values(), ids=REMOVALS)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_removing(patched, before, after, newline):
    text, _ = patched(source(before, USES_ALL).replace("\n", newline))
    assert text == source(after, USES_ALL).replace("\n", newline)


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ("xfail('ok', device_type=('cpu', 'cuda'))", "it also holds on other devices than cpu"),
        ("decorate('ok', decorator=expectedFailureIf(not False))", "it depends on a condition"),
        ("xfailIf('ok', lambda sample: sample.args)", "it depends on a condition"),
        ("*[xfail(name) for name in ('ok', 'ok2')]", "it is not written out in a set"),
        ("xfail('ok'),  # fails on CUDA", "its comment names CUDA"),
    ],
)
def test_an_entry_that_may_be_needed_elsewhere_stays(patched, entry, why):
    before = source(lines(BAD, entry))
    text, said = patched(before)
    assert (text, f"the xfail for ok stays, since {why}" in said) == (before, True)


def test_another_device_speaks_only_for_itself(patched):
    before = source("{xfail('ok'), xfail('ok2', device_type='xpu')}")
    text, said = patched(before, device="xpu")
    assert text == source("{xfail('ok'), xfail('bad', device_type='xpu')}")
    assert "it also holds on other devices than xpu" in said


def two_tests(shared, vjp="shared", jvpvjp="shared", more=""):
    tests = [("test_vjp", vjp), ("test_jvpvjp", jvpvjp), *([(more, "wider")] if more else [])]
    methods = "".join(
        f"    {OPS}\n    @skipOps({specs})\n    def {name}(self, device, dtype, op): pass\n" for name, specs in tests
    )
    return f"{HEADER}shared = {shared}\nwider = shared.union(set())\nclass TestOperators(TestCase):\n{methods}"


def test_a_shared_entry_moves_to_the_test_that_still_needs_it(patched):
    own = "shared.union({\n        skip('corner')\n    })"
    text, said = patched(two_tests(lines(BAD, "xfail('half'),  # why", "xfail('ok'),"), jvpvjp=own), "--ops", "half,ok")
    moved = "shared.union({\n        skip('corner'),\n        xfail('half'),  # why\n    })"
    assert text == two_tests(lines(BAD), jvpvjp=moved)
    assert "Removes 1 stale entry. Moves 1 shared entry to the tests that still need them." in said


def test_a_test_that_was_not_selected_keeps_its_entry(patched):
    text, _ = patched(two_tests("{xfail('ok')}", jvpvjp="shared | set({})"), "--ops", "ok", "--transforms", "vjp")
    decorated = "    @skipOps({\n        xfail('ok'),\n    })\n    def test_jvpvjp"
    assert text == two_tests("set()", jvpvjp="shared | set({})").replace("    def test_jvpvjp", decorated)


def test_a_set_that_an_unmeasured_test_uses_is_left_alone(patched):
    before = two_tests("{xfail('ok'), xfail('bad')}", more="test_grad")
    text, said = patched(before, "--ops", "ok")
    assert (text, "its set is also used by test_grad" in said) == (before, True)


def test_only_what_fails_pytorchs_own_test_gets_an_entry(patched, cli):
    text, said = patched(source(lines("skip('gone'),")))
    assert text == source(lines("skip('gone'),", 'xfail("bad"),  # RuntimeError: no rule'))
    assert "Adds 1 missing entry." in said
    audit = cli("audit", "--snapshot", "s.json", "--skip-list", "t.py").stdout
    assert ("corner" in audit, "Missing entries" in audit) == (True, False)


def test_each_variant_gets_its_own_entry(patched):
    cells = {"op": {"vjp": replace(failed(), suite=("own_samples a", "own_samples b"))}}
    opinfos = [opinfo("op", variant=variant) for variant in "abc"]
    text, _ = patched(source("{xfail('op', 'a')}"), cells=cells, opinfos=opinfos)
    assert text == source("{xfail('op', 'a'), xfail('op', 'b')}")


def test_helpers_are_imported_and_dropped(patched):
    before = source("{skip('ok')}").replace(", xfail, ", ", ").replace("skip, skipIf, xfailIf", "skipIf, skip")
    text, _ = patched(before.replace("\n", "\r\n"))
    assert "import decorate, expectedFailureIf, skipIf\r\nfrom common_utils import xfail\r\n" in text
    assert '@skipOps({xfail("bad")})' in text


def test_a_helper_keeps_the_name_that_the_file_gives_it(patched):
    text, _ = patched(source("{xf('ok')}").replace(" xfail,", " xfail as xf,"))
    assert '@skipOps({xf("bad")})' in text


def test_the_older_form_names_its_test_in_a_new_decorator(patched):
    text, _ = patched(source("'TestOperators', 'test_vjp', known", "known = {xfail('gone')}"))
    assert "    @skipOps('TestOperators', 'test_vjp', {\n        xfail('bad'),  # RuntimeError: no rule\n" in text


def test_a_byte_order_mark_and_no_last_line_end(patched):
    text, _ = patched("\ufeff" + source("{xfail('ok'), xfail('bad')}").rstrip())
    assert text == "\ufeff" + source("{xfail('bad')}").rstrip()


def test_a_name_that_means_something_else_stops_the_patch(cli):
    write_snapshot(Path("s.json"), CELLS)
    Path("t.py").write_text(source("set()", "from pytest import xfail"), encoding="utf-8")
    result = cli("audit", "--snapshot", "s.json", "--skip-list", "t.py", "--patch")
    assert (result.exit_code, result.stdout, "cannot be patched safely" in result.stderr) == (2, "", True)


@pytest.mark.parametrize("folder", ["my checkout", "my checkout/test"])
def test_a_checkouts_diff_applies_anywhere_in_it(cli, folder):
    write_snapshot(Path("s.json"), CELLS)
    root = write_checkout(Path("my checkout"), "{xfail('ok')}", docs=False)
    git("init", folder=root)
    cli("audit", "--snapshot", "s.json", "--pytorch-root", str(root), "--patch", "-o", "t.patch")
    git("apply", str(Path("t.patch").resolve()), folder=folder)
    assert (root / "test/functorch/test_ops.py").read_text(encoding="utf-8") == source("{xfail('bad')}")


def test_what_the_baseline_accepts_is_not_patched(cli, patched):
    before = source("{xfail('ok')}")
    write_snapshot(Path("s.json"), CELLS)
    Path("t.py").write_text(before, encoding="utf-8")
    cli("audit", "--snapshot", "s.json", "--skip-list", "t.py", "--baseline", "b.txt", "--update-baseline")
    assert patched(before, "--baseline", "b.txt")[0] == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--patch needs the test files"),
        (["--skip-list", "t.py", "--evidence", "declared"], "takes --evidence both"),
        (["--skip-list", "t.py", "--format", "json"], "--patch prints a diff, not json"),
        (["--skip-list", "t.py", "-o", "t.py"], "the output would replace it"),
    ],
)
def test_bad_requests(cli, options, message):
    write_snapshot(Path("s.json"), CELLS)
    Path("t.py").write_text(source(), encoding="utf-8")
    result = cli("audit", "--snapshot", "s.json", "--patch", *options)
    assert (result.exit_code, message in result.stderr) == (2, True)
