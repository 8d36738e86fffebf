import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from opmatrix.model.causes import Cause
from opmatrix.model.exemptions import load_exemptions
from opmatrix.model.names import Names
from opmatrix.model.records import Build
from opmatrix.model.transforms import TRANSFORMS
from opmatrix.model.verdict import Support
from opmatrix.system.errors import OpmatrixError, OpmatrixWarning
from opmatrix.system.package import bundled
from tests.builders import catalog, opinfo, write_snapshot

FIXTURE = Path(__file__).parents[1] / "fixtures" / "formats" / "exemptions-1.toml"
NAMES = Names(catalog([*map(opinfo, ["cat", "nn.functional.gelu", "nonzero", "zeros", "kaiser_window"])]))
ENTRY = '[[exempt]]\noperators = ["cat"]\ntransforms = ["vmap"]\nreason = "Because."\n'


def cells(path=None, version="2.13.0+cpu", device="cpu"):
    return load_exemptions(path).cells(Build(version, "", ""), device, NAMES.resolve)


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content):
        Path("own.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Path("own.toml")

    return write


def test_the_shipped_file_keeps_its_four_lists_apart():
    shipped = load_exemptions()
    factories = set(shipped.entries[0].operators)
    assert len(factories) == 14
    assert shipped.need_no_opinfo - factories == {"bartlett_window", "blackman_window", "hann_window"}
    assert "equal" in shipped.ignored_in_ranking
    assert "torch.equal" not in shipped.ignored_in_funnel
    assert "torch.Tensor.as_strided" in shipped.ignored_in_funnel
    assert "as_strided" not in shipped.ignored_in_ranking


def test_the_shipped_file_is_silent_about_operators_that_torch_lacks():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = cells()
        assert cells(bundled("exemptions.toml")) == found
    assert {found["zeros", transform].cause for transform in TRANSFORMS} == {Cause.FACTORY}


def test_a_users_file_is_not(own):
    with pytest.warns(OpmatrixWarning, match=r"own.toml:1: torch 2.13.0\+cpu has no operator 'gone'"):
        assert ("cat", "vmap") in cells(own(ENTRY.replace('"cat"', '"gone", "cat"')))


def test_the_format_sample_is_laid_over_the_shipped_file():
    found, exemptions = cells(FIXTURE), load_exemptions(FIXTURE)
    assert found["nn.functional.gelu", "fast_vmap"].reason == "Our café backend handles it."
    replaced, kept = found["nonzero", "vmap"], found["nonzero", "fast_vmap"]
    assert (replaced.support, replaced.link, replaced.place) == (Support.NO, "https://example.org/1", f"{FIXTURE}:8")
    assert (replaced.kind, kept.kind, kept.shipped) == ("override", "by_design", True)
    assert found["kaiser_window", "jvp"].cause is Cause.FACTORY
    assert {"mode", "load"} <= exemptions.ignored_in_ranking
    assert {"torch.special.*", "*quant*"} <= exemptions.ignored_in_funnel
    assert {"kaiser_window", "zeros"} <= exemptions.need_no_opinfo


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_files_as_windows_saves_them(own, encoding, line_end):
    text = FIXTURE.read_text(encoding="utf-8")
    clean = load_exemptions(own(text))
    assert load_exemptions(own(text.replace("\n", line_end).replace(" = ", "\t=\t").encode(encoding))) == clean


def test_letter_case_in_values(own):
    found = cells(own(ENTRY.replace("vmap", "VMAP").replace("cat", "Torch.Cat") + 'support = "No"\ndevices = ["CPU"]'))
    assert found["cat", "vmap"].support is Support.NO


def test_ignore_lists_take_the_usual_spellings(own):
    exemptions = load_exemptions(own('[ignore]\nfunnel = ["abs", "Tensor.neg"]\nranking = ["torch.cat", "F.gelu"]'))
    shipped = load_exemptions()
    assert exemptions.ignored_in_funnel - shipped.ignored_in_funnel == {
        "torch.abs",
        "torch.Tensor.abs",
        "torch.Tensor.neg",
    }
    assert exemptions.ignored_in_ranking - shipped.ignored_in_ranking == {"cat", "nn.functional.gelu"}


@pytest.mark.parametrize(
    ("limit", "version", "device", "applies"),
    [
        ('torch = ">=2.4"', "2.13.0+cpu", "cpu", True),
        ('torch = ">=2.4"', "2.4.0.dev20240501", "cpu", True),
        ('torch = ">=2.4"', "2.4.0a0+git12ab", "cpu", True),
        ('torch = ">=2.4"', "2.4.0.nv24.05", "cpu", True),
        ('torch = ">=2.4"', "2.0.1+cu117", "cpu", False),
        ('torch = ">=2.4, <2.13"', "2.13.0", "cpu", False),
        ('torch = "==2.13.*"', "2.13.1", "cpu", True),
        ('devices = ["cuda"]', "2.13.0", "cuda:1", True),
        ('devices = ["cuda"]', "2.13.0", "cpu", False),
        ('devices = ["npu"]', "2.13.0", "npu", True),
    ],
)
def test_ranges_and_devices(own, limit, version, device, applies):
    assert (("cat", "vmap") in cells(own(ENTRY + limit), version, device)) == applies


@pytest.mark.parametrize("device", ["gpu", "cdua"])
def test_a_misspelt_device_gets_a_warning(own, device):
    with pytest.warns(OpmatrixWarning, match="Did you mean cuda"):
        load_exemptions(own(f'{ENTRY}devices = ["{device}"]'))


def test_opposite_entries_may_hold_for_different_releases(own):
    path = own(f'{ENTRY}torch = "<2.5"\n{ENTRY}support = "no"\ntorch = ">=2.5"')
    assert [cells(path, version)["cat", "vmap"].support for version in ("2.4.1", "2.5.0")] == ["yes", "no"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("```toml\n" + ENTRY, "Fix that line, which starts '```toml'"),
        (ENTRY + "link =", "own.toml: not valid TOML"),
        (ENTRY.replace('"Because."', "\u201cBecause.\u201d"), "line 4, column 10). Replace the curly quotes"),
        (ENTRY.replace("Because.", "See C:\\Users"), "in 'single quotes'"),
        (ENTRY.replace("reason = ", "reason =\xa0"), "no-break spaces"),
        ("version = " + "9" * 5000, "not valid TOML"),
        ("\n" + ENTRY + 'suport = "no"', "own.toml:2: unknown key 'suport'. Did you mean support?"),
        (ENTRY.replace("reason", "Reason"), "Did you mean reason?"),
        (ENTRY.replace("exempt", "exemptions"), "own.toml: unknown key 'exemptions'. Did you mean exempt?"),
        ("[factories]\nnames = []", "[factories]: unknown key 'names'. The keys here are exempt,"),
        (ENTRY + ENTRY.replace("vmap", "vmpa"), "own.toml:5: unknown transform 'vmpa'. Did you mean vmap"),
        (
            ENTRY + ENTRY.replace("cat", "torch.cat") + 'support = "no"',
            "own.toml:5: says no for cat under vmap, which contradicts own.toml:1",
        ),
        (ENTRY.replace('reason = "Because."', ""), "own.toml:1: Object missing required field `reason`"),
        (ENTRY.replace("Because.", " "), "`reason` is empty"),
        (ENTRY.replace('"vmap"', ""), "`transforms` is empty"),
        (ENTRY.replace('["cat"]', '"cat"'), "Expected `array`, got `str` - at `$.operators`"),
        (ENTRY.replace("[[exempt]]", "[exempt]"), "Write [[exempt]], with two brackets"),
        ('exempt = ["cat"]', "own.toml, entry 1: Expected `object`"),
        (ENTRY + 'support = "maybe"', 'Write "yes", "no" or "unknown"'),
        (ENTRY + 'kind = "design"', 'own.toml:1: `kind` is \'design\'. Write "override", "test" or "by_design"'),
        (ENTRY + 'kind = "test"\nsupport = "no"', "the run decides the support"),
        (ENTRY + 'causes = ["fallback"]', 'Add kind = "by_design"'),
        (ENTRY + 'kind = "by_design"\ncauses = ["wrong_result"]', "`causes` is 'wrong_result'"),
        (ENTRY + ENTRY + 'kind = "test"', "says test for cat under vmap, which contradicts own.toml:1 (yes)"),
        (ENTRY + 'torch = "2.4"', "Write a range such as"),
        (ENTRY + 'link = "javascript:x"', "starts with https://"),
        ("version = 2\nnew_key = 1", "Upgrade opmatrix"),
        ('version = "1"', "Write `version = 1`"),
        (ENTRY.replace("Because", "Café").encode("cp1252"), "own.toml:4: not valid UTF-8"),
        (ENTRY.encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a." * 50_000 + "a = 1", "nested too deeply"),
        ("#" * (4 * 2**20 + 1), "limit of 4 MB"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", str(value))[-24:],
)
def test_bad_input_gets_one_message_and_status_2(cli, own, content, message):
    result = cli("summary", "--snapshot", write_snapshot(Path("s.json"), {"cat": {}}), "--exemptions", own(content))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_an_empty_file_gets_a_warning(own):
    with pytest.warns(OpmatrixWarning, match="is empty"):
        assert cells(own("")) == cells()


def test_a_missing_file(tmp_path):
    with pytest.raises(OpmatrixError, match="cannot read this exemptions file"):
        load_exemptions(tmp_path / "gone.toml")


def test_an_accented_path_outside_a_utf8_locale(tmp_path, pytestconfig):
    (path := tmp_path / "règles.toml").write_bytes(ENTRY.encode())
    options = ["--snapshot", write_snapshot(tmp_path / "s.json", {"cat": {}}), "--exemptions", path, "--format", "json"]
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "opmatrix", "explain", "cat", *options]
    assert "règles.toml:1".encode() in subprocess.check_output(command, env=plain, cwd=pytestconfig.rootpath)
