"""Finding, caching and warning about test files, through the command line."""

import json

import pytest

from opmatrix.project.checkout import Checkout
from opmatrix.project.settings import Settings
from opmatrix.system.cache import Cache
from tests.builders import catalog
from tests.skiplists.support import source, write_checkout


@pytest.fixture
def vjp(cli, small):
    def run(*options):
        result = cli("report", *small, "--ops", "add,mul", "--format", "json", *options)
        assert result.exit_code == 0, result.stderr
        rows = json.loads(result.stdout)["operators"]
        return " ".join(row["cells"]["vjp"]["cause"] for row in rows), result.stderr

    return run


def test_a_checkout_and_a_backends_file_add_up(vjp, tmp_path):
    root = write_checkout(tmp_path / "my pytorch é")
    own = tmp_path / "backend.py"
    own.write_text(source("{skip('mul')}"), encoding="utf-8")
    assert vjp("--pytorch-root", root) == ("xfail tested", "")
    assert vjp("--skip-list", own) == ("tested skip", "")
    assert vjp("--pytorch-root", root, "--skip-list", own, "--skip-list", own) == ("xfail skip", "")


def test_a_warm_run_does_not_parse_and_an_edit_is_noticed(vjp, tmp_path, monkeypatch):
    root = write_checkout(tmp_path / "pytorch", "{xfail('add', 'own')}")
    assert vjp("--pytorch-root", root)[0] == "xfail tested"
    with monkeypatch.context() as patch:
        patch.delattr("opmatrix.skiplists.reader.read_skip_lists")
        assert vjp("--pytorch-root", root)[0] == "xfail tested"
    (root / "test/functorch/test_ops.py").write_text(source("{xfail('mul', 'own')}"), encoding="utf-8")
    assert vjp("--pytorch-root", root)[0] == "tested xfail"
    (root / "test/functorch/functorch_additional_op_db.py").write_text("db = []", encoding="utf-8")
    assert vjp("--pytorch-root", root)[0] == "tested tested"


def test_doubts_are_warned_about_in_warm_runs_too(vjp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(source("{decorate('mul', decorator=ours)}"), encoding="utf-8")
    warning = (
        "warning: own.py:8: cannot evaluate `decorate('mul', decorator=ours)`, so it leaves mul Unknown in test_vjp.\n"
    )
    assert vjp("--skip-list", "own.py") == vjp("--skip-list", "own.py") == ("tested unresolved", warning)


def test_many_doubts_become_a_count(vjp, tmp_path):
    (tmp_path / "own.py").write_text(source("{" + ",\n".join(["ours()"] * 14) + "}"), encoding="utf-8")
    lines = vjp("--skip-list", tmp_path / "own.py")[1].splitlines()
    assert (len(lines), lines[-1].startswith("warning: 9 more places")) == (6, True)


@pytest.mark.parametrize("option", ["--pytorch-root", "--skip-list"])
def test_another_version_is_a_warning(vjp, tmp_path, option):
    root = write_checkout(tmp_path / "pytorch", version="2.9.0a0")
    _, stderr = vjp(option, root if option == "--pytorch-root" else root / "test/functorch/test_ops.py")
    assert stderr.count("are of version 2.9.0a0, but torch is 2.99.0+cpu") == 1


def test_a_device_turns_its_own_flag_on(vjp, tmp_path):
    root = write_checkout(tmp_path / "pytorch", "{decorate('add', decorator=expectedFailureIf(not TEST_XPU))}")
    assert vjp("--pytorch-root", root)[0] == "xfail tested"
    assert vjp("--pytorch-root", root, "--device", "xpu")[0] == "tested tested"


def test_the_docs_decide_what_is_public_where_they_exist(cli, small, tmp_path):
    def funnel(root):
        result = cli("apis", *small, "--pytorch-root", root, "--format", "json")
        document = json.loads(result.stdout)
        return document["public_by"], document["funnel"]["apis"], "introspection decides" in result.stderr

    assert funnel(write_checkout(tmp_path / "whole")) == ("docs", 1, False)
    assert funnel(write_checkout(tmp_path / "sparse", docs=False)) == ("introspection", 2, True)


@pytest.mark.parametrize("command", ["summary", "apis"])
def test_a_wrong_root_names_the_remedy(cli, small, tmp_path, command):
    root = write_checkout(tmp_path / "pytorch")
    (tmp_path / "empty").mkdir()
    for wrong, remedy in [
        (root / "test", f"Did you mean {root.resolve()}?"),
        (root / "version.txt", "--skip-list takes single files"),
        (tmp_path / "empty", "Give the top of a PyTorch checkout"),
    ]:
        result = cli(command, *small, "--pytorch-root", wrong)
        assert (result.exit_code, result.stdout, remedy in result.stderr) == (2, "", True)


def test_wrong_files_and_options(cli, small, tmp_path):
    (tmp_path / "other.py").write_text("x = 1\n", encoding="utf-8")
    for options, message in [
        (["--skip-list", tmp_path / "absent.py"], "absent.py: cannot read this test file"),
        (["--skip-list", tmp_path], "cannot read this test file"),
        (["--skip-list", tmp_path / "other.py"], "other.py: none of the nine tests"),
        (["--pytorch-root", tmp_path, "--download"], "Give one of them"),
    ]:
        result = cli("summary", *small, *options)
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_functorchs_own_repository_is_a_root(vjp, tmp_path):
    root = write_checkout(tmp_path / "functorch", version="2.99")
    for path in (root / "test/functorch").iterdir():
        path.rename(root / "test" / path.name)
    (root / "test/functorch_additional_op_db.py").write_text("", encoding="utf-8")
    assert vjp("--pytorch-root", root) == ("xfail tested", "")


def test_an_editable_install_is_found_by_itself(tmp_path, monkeypatch):
    def found(package, **settings):
        monkeypatch.setattr("opmatrix.project.checkout.torch_directory", lambda: package)
        return Checkout(Settings(**settings), catalog([]), Cache(None), "cpu")

    package = write_checkout(tmp_path / "pytorch") / "torch"
    assert [each.operator for each in found(package).skip_lists.entries] == ["add"]
    assert "torch.add" in found(package).documented
    assert found(package, snapshot=("2.13.0",)).skip_lists is None
    assert found(tmp_path / "site-packages" / "torch").skip_lists is None
