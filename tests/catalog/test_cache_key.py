"""The catalog's cache and its errors, with a stand-in for the torch package."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from opmatrix.catalog import fingerprint, load
from opmatrix.catalog.load import load_installation
from opmatrix.system.cache import Cache

ROOT = Path(__file__).parents[2]


@pytest.fixture
def fake_torch(tmp_path, monkeypatch):
    for name in ("__init__.py", "lib/libtorch.so", "testing/_internal/opinfo/core.py"):
        (tmp_path / "torch" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "torch" / name).write_text("raise ImportError('libtorch.so: cannot open shared object file')")
    monkeypatch.setattr(fingerprint, "torch_directory", lambda: tmp_path / "torch")
    return tmp_path / "torch"


@pytest.mark.parametrize("name", ["lib/libtorch.so", "testing/_internal/opinfo/core.py"])
def test_a_rebuilt_or_edited_torch_is_noticed(fake_torch, name):
    before = fingerprint.torch_fingerprint()
    assert fingerprint.torch_fingerprint() == before
    os.utime(fake_torch / name, (1, 1))
    assert fingerprint.torch_fingerprint() != before


def test_the_test_suites_switches_are_noticed(fake_torch, monkeypatch):
    before = fingerprint.torch_fingerprint()
    monkeypatch.setenv("PYTORCH_TEST_WITH_ROCM", "1")
    assert fingerprint.torch_fingerprint() != before


def test_an_edited_library_is_noticed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_ops.py").write_text("a = 1")
    before = fingerprint.module_fingerprint("my_ops")
    (tmp_path / "my_ops.py").write_text("a = 22")
    assert fingerprint.module_fingerprint("my_ops") != before


def test_a_package_that_the_opinfos_import_is_watched_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_kernels").mkdir()
    (tmp_path / "my_kernels/__init__.py").write_text("factor = 1")
    (tmp_path / "backend.py").write_text("import my_kernels")
    arguments = (Cache(tmp_path / "cache"), ["backend"], [])
    before = load_installation(*arguments)
    with monkeypatch.context() as patch:
        patch.setattr(load, "_collect", None)
        assert load_installation(*arguments) == before
    (tmp_path / "my_kernels/__init__.py").write_text("factor = 22")
    assert load_installation(*arguments).key != before.key


def test_a_torch_that_fails_to_import(cli, fake_torch, monkeypatch):
    monkeypatch.syspath_prepend(fake_torch.parent)
    result = cli("summary", "--no-cache")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "failed to import: ImportError: libtorch.so" in result.stderr


def test_a_missing_torch(cli, monkeypatch):
    monkeypatch.setattr(fingerprint, "find_spec", lambda name: None)
    result = cli("summary")
    assert result.exit_code == 2
    assert "torch is not installed" in result.stderr


def test_a_warm_summary_does_not_import_torch(cli):
    arguments = ["summary", "--top", "3"]
    expected = cli(*arguments).stdout
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "opmatrix", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.stdout, "msgspec" in imported) == (expected, True)
    assert not imported & {"torch", "numpy", "jinja2", "subprocess"}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the host's name stands in")
def test_the_key_tells_gpu_models_apart_but_not_two_of_one_model(tmp_path, monkeypatch):
    def key(model, serial):
        information = tmp_path / "proc/driver/nvidia/gpus/0000:01:00.0/information"
        information.parent.mkdir(parents=True, exist_ok=True)
        information.write_text(f"Model: \t\t {model}\nGPU UUID: \t GPU-{serial}\n", encoding="utf-8")
        return fingerprint.torch_fingerprint()

    monkeypatch.setattr(fingerprint, "accelerator_models", partial(fingerprint.accelerator_models, str(tmp_path)))
    assert key("NVIDIA H100", 1) == key("NVIDIA H100", 2) != key("NVIDIA A10", 2)
