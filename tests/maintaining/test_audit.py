from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from opmatrix.model.records import Measurement
from tests.builders import failed, opinfo, write_snapshot
from tests.skiplists.support import HEADER, source

TESTS = f"""{HEADER}\
shared = {{
    xfail('fixed'),  # used to crash
    xfail('half'),
    skip('broken'),
    xfail('gone'),
    xfail('fine', 'own'),
    xfail('fine', device_type='cuda'),
    xfail('NumpyCubeAutogradFunction'),
    xfail('unsure'),
}}
class TestOperators(TestCase):
    @skipOps(shared)
    def test_vjp(self, device, dtype, op): pass
    @skipOps(shared | {{decorate('fine', decorator=ours)}})
    def test_jvpvjp(self, device, dtype, op): pass
"""
EXEMPTIONS = """\
[[exempt]]
operators = ["fine", "broken", "liar"]
transforms = ["vjp"]
reason = "Ours."
"""


@pytest.fixture
def options():
    unsure = Measurement(inconclusive=2, note="noisy")
    cells = {
        "fine": {},
        "fixed": {},
        "half": {"jvpvjp": failed()},
        "broken": {"vjp": failed(message="RuntimeError: hidden"), "jvpvjp": failed()},
        "liar": {"vjp": failed("wrong_result", "off by one")},
        "unsure": {"vjp": unsure, "jvpvjp": unsure},
        "flagged": {},
    }
    opinfos = [opinfo(name, supports_forward_ad=name != "flagged") for name in cells]
    write_snapshot(Path("s.json"), cells, opinfos=opinfos, usage={"half": 5, "fixed": 2})
    Path("t.py").write_text(TESTS, encoding="utf-8")
    Path("ours.toml").write_text(EXEMPTIONS, encoding="utf-8")
    return ["--snapshot", "s.json", "--skip-list", "t.py", "--exemptions", "ours.toml"]


def test_text_and_nothing_is_edited(cli, options):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("audit", *options)
    assert (result.exit_code, {path: path.read_bytes() for path in Path().iterdir()}) == (0, before)
    assert_expected_inline(
        result.stdout,
        """\
torch 2.99.0+cpu on cpu, by float32 measurements from snapshot s.json, then declarations from the OpInfos and t.py.
7 operators (all, and those that entries or exemptions name), with 100% of all usage by PyTorch's GitHub count.

Declared Yes, and fails when run
operator  cause         transforms
liar      wrong_result  vjp
    torch.op(float32[3]): off by one

Skipped or expected to fail, and passes when run
These are candidates: PyTorch's test may try more than the probe, so run it before you remove a line.
operator  place
half      t.py:7
    Passes vjp. Keep it for jvpvjp. Declared: xfail for half
fixed     t.py:6
    Passes vjp, jvpvjp. Declared: xfail for fixed: used to crash
flagged   its OpInfo
    Passes jvp, vmapjvp, fast_vmapjvp. Declared: The OpInfo of flagged has supports_autograd without
    supports_forward_ad.
fine      t.py:10
    Passes vjp, jvpvjp (the probe has no samples of this variant). Declared: xfail for fine (own)

Entries that name no OpInfo
operator    place
gone        t.py:9
    Listed for vjp, jvpvjp.
fine (own)  t.py:10
    Listed for vjp, jvpvjp. The checkout may define it in functorch_additional_op_db.py, which is not here.

Entries that cannot be evaluated
place    operator
t.py:18  fine
    jvpvjp: decorate('fine', decorator=ours)

Exemptions that are no longer needed
operator  place        without it
fine      ours.toml:1  Yes
    Says Yes for vjp. It still decides under --evidence declared.

What the remaining exemptions hide
operator  place        without it
broken    ours.toml:1  No (raises)
    Says Yes for vjp. torch.op(float32[3]): RuntimeError: hidden
liar      ours.toml:1  No (wrong_result)
    Says Yes for vjp. Not hidden, since no exemption covers this: torch.op(float32[3]): off by one

8 findings. Nothing was edited.
""",
    )


def test_a_shared_line_says_which_tests_still_need_it(as_json, options):
    for selection in ([], ["--transforms", "vjp"]):
        [half] = as_json("audit", *options, "--ops", "half", *selection)["skips_that_pass"]
        assert (half["file"], half["line"], half["passes"], half["still_needed"]) == ("t.py", 7, ["vjp"], ["jvpvjp"])


def test_the_checkouts_own_list_settles_a_variant(as_json, options):
    def strays():
        return [(each["operator"], each["certain"]) for each in as_json("audit", *options)["entries_without_opinfo"]]

    assert strays() == [("gone", True), ("fine", False)]
    Path("functorch_additional_op_db.py").write_text("db = []", encoding="utf-8")
    assert strays() == [("gone", True), ("fine", True)]
    Path("functorch_additional_op_db.py").write_text("db = [OpInfo('fine', variant_test_name='own')]", encoding="utf-8")
    assert strays() == [("gone", True)]


def test_an_in_place_variant_that_the_body_leaves_out(as_json):
    write_snapshot(Path("s.json"), {"add": {}, "add_": {}}, opinfos=[opinfo("add", inplace=("add_",))])
    text = source(test="test_op_has_batch_rule", body="self.check(op, skip_inplace=('add',))")
    Path("t.py").write_text(text, encoding="utf-8")
    [found] = as_json("audit", "--snapshot", "s.json", "--skip-list", "t.py", "--ops", "add*")["skips_that_pass"]
    assert (found["operator"], found["kind"], found["passes"]) == ("add_", "inplace_skip", ["fast_vmap"])


def test_strict_gates(cli, options):
    result = cli("audit", *options, "--strict", "-o", "audit.md")
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, "--strict: 8 findings.")
    assert "## Entries that name no OpInfo" in Path("audit.md").read_text(encoding="utf-8")
    clean = cli("audit", "--snapshot", "s.json", "--ops", "fine", "--strict")
    assert (clean.exit_code, "No findings." in clean.stdout, "No test files were read" in clean.stdout) == (
        0,
        True,
        True,
    )
    assert cli("audit", "--snapshot", "s.json", "--ops", "fine", "--exemptions", "ours.toml", "--strict").exit_code == 1


def test_shipped_exemptions_are_listed_and_do_not_gate(cli, as_json):
    write_snapshot(Path("s.json"), {"svd": {}, "nonzero": {"vmap": failed()}, "zeros": {}})
    document = as_json("audit", "--snapshot", "s.json", "--transforms", "vmap")
    assert [each["operator"] for each in document["unneeded_exemptions"]] == ["svd"]
    assert [(each["operator"], each["evidence"]) for each in document["remaining_exemptions"]] == [
        ("nonzero", "No (raises)")
    ]
    assert cli("audit", "--snapshot", "s.json", "--strict").exit_code == 0


def test_it_covers_listed_operators_outside_the_default_selection(as_json, options):
    Path("ours.toml").write_text('[ignore]\nfunnel = ["torch.fixed"]\n', encoding="utf-8")
    assert "fixed" in [each["operator"] for each in as_json("audit", *options)["skips_that_pass"]]
    assert "fixed" not in [each["operator"] for each in as_json("audit", *options, "--all")["skips_that_pass"]]


@pytest.mark.parametrize("choice", [["--evidence", "declared"], ["--device", "any"]])
def test_without_runs_it_says_so(cli, options, choice):
    stdout = cli("audit", *options, *choice).stdout
    assert "were not compared with runs" in stdout and "name no OpInfo" in stdout and "passes when run" not in stdout
