from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from opmatrix.model.records import Measurement
from tests.builders import failed, opinfo, passed, write_snapshot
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
torch 2.99.0+cpu, measured on the CPU in float32 (snapshot s.json).
Test files: t.py.
7 operators (all, and those that entries or exemptions name): 100% of all usage, ranked by the GitHub count and current
models.

Stale entries: skipped or expected to fail, and passes when run
Remove the entry, and run its test to confirm.
operator  place
half      t.py:7
    Passes vjp. Keep it for jvpvjp. Declared: xfail for half. Run: t.py::TestOperatorsCPU::test_vjp_half_cpu_float32
fixed     t.py:6
    Passes vjp, jvpvjp. Declared: xfail for fixed: used to crash. Run:
    t.py::TestOperatorsCPU::test_vjp_fixed_cpu_float32 t.py::TestOperatorsCPU::test_jvpvjp_fixed_cpu_float32

Declared Yes, and fails in a call that PyTorch's test does not check
The test needs a sample or a stricter check. An xfail would probably be an unexpected success.
operator  transforms
liar      vjp
    torch.op(float32[3]): off by one

Entries that name no OpInfo
operator    place
gone        t.py:9
    Listed for vjp, jvpvjp.
fine (own)  t.py:10
    Listed for vjp, jvpvjp. The checkout may define it in functorch_additional_op_db.py, which is not here.

Entries that cannot be evaluated
operator  place
fine      t.py:18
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

6 findings. Nothing was edited.
--doubtful lists 2 more, which PyTorch's tests probably still need.
--patch prints a diff that mends the entries.
These measurements lack what PyTorch's tests try beyond a right result, such as error inputs and strides. So some stale
entries may still be needed, and missing ones are not found. Measure with opmatrix probe --edges.
""",
    )


def test_a_shared_line_says_which_tests_still_need_it(as_json, options):
    for selection in ([], ["--transforms", "vjp"]):
        [half] = as_json("audit", *options, "--ops", "half", *selection)["skips_that_pass"]
        assert (half["file"], half["line"], half["passes"], half["still_needed"]) == ("t.py", 7, ["vjp"], ["jvpvjp"])


def test_the_checkouts_own_list_settles_a_variant(as_json, options):
    def strays():
        return [(found["operator"], found["certain"]) for found in as_json("audit", *options)["entries_without_opinfo"]]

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
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, "--strict: 6 findings.")
    assert "## Entries that name no OpInfo" in Path("audit.md").read_text(encoding="utf-8")
    clean = cli("audit", "--snapshot", "s.json", "--ops", "fine", "--strict")
    assert (clean.exit_code, "No findings." in clean.stdout, "No test files were read" in clean.stdout) == (
        0,
        True,
        True,
    )
    assert cli("audit", "--snapshot", "s.json", "--ops", "fine", "--exemptions", "ours.toml", "--strict").exit_code == 1


def test_shipped_exemptions_are_listed_and_do_not_gate(cli, as_json):
    write_snapshot(Path("s.json"), {"unique": {}, "nonzero": {"vmap": failed()}, "zeros": {}})
    document = as_json("audit", "--snapshot", "s.json", "--transforms", "vmap")
    assert [cells["operator"] for cells in document["unneeded_exemptions"]] == ["unique"]
    assert [(cells["operator"], cells["kind"]) for cells in document["remaining_exemptions"]] == [
        ("nonzero", "by_design")
    ]
    assert cli("audit", "--snapshot", "s.json", "--strict").exit_code == 0


def test_each_kind_of_exemption_is_needed_for_its_own_reason(as_json):
    cells = {"passes": {}, "skipped": {}, "fails": {"vjp": failed()}}
    write_snapshot(Path("s.json"), cells)
    Path("t.py").write_text(source("{skip('skipped')}"), encoding="utf-8")

    def sections(kind):
        entry = f'[[exempt]]\nkind = "{kind}"\noperators = {list(cells)}\ntransforms = ["vjp"]\nreason = "Ours."\n'
        Path("ours.toml").write_text(entry, encoding="utf-8")
        document = as_json("audit", "--snapshot", "s.json", "--skip-list", "t.py", "--exemptions", "ours.toml")
        names = ("unneeded_exemptions", "remaining_exemptions", "yeses_that_fail")
        return [sorted(found["operator"] for found in document[name]) for name in names]

    assert sections("override") == [["passes", "skipped"], ["fails"], ["fails"]]
    assert sections("test") == [["fails", "passes"], [], ["fails"]]
    assert sections("by_design") == [["passes", "skipped"], ["fails"], []]


def stale_and_doubtful(as_json, cells, opinfos, entries, test="test_vmap_exhaustive", body="pass"):
    write_snapshot(Path("s.json"), cells, opinfos=opinfos)
    Path("t.py").write_text(source(entries, test=test, body=body), encoding="utf-8")
    document = as_json("audit", "--snapshot", "s.json", "--skip-list", "t.py", "--ops", "*")
    return document["skips_that_pass"], document["doubtful_skips"]


def test_a_demand_of_the_test_keeps_only_its_own_variant(as_json):
    random = Measurement(passed=2, conditions=("randomness",), suite=("no_randomness train",))
    opinfos = [opinfo("nn.drop", variant=variant) for variant in ("train", "eval")]
    entries = "{xfail('nn.drop', 'train'), xfail('nn.drop', 'eval')}"
    [stale], [doubtful] = stale_and_doubtful(as_json, {"nn.drop": {"vmap": random}}, opinfos, entries)
    assert stale["tests"] == ["t.py::TestOperatorsCPU::test_vmap_exhaustive_nn_drop_eval_cpu_float32"]
    assert (doubtful["variant"], doubtful["caveats"]) == ("train", ["it is random, which the test does not allow for"])


def test_without_a_record_of_the_demands_a_condition_is_a_doubt(as_json):
    cells = {"drop": {"vmap": Measurement(passed=2, conditions=("randomness",))}}
    stale, [doubtful] = stale_and_doubtful(as_json, cells, [opinfo("drop")], "{xfail('drop')}")
    assert (stale, doubtful["caveats"]) == ([], ["on condition: randomness"])


@pytest.mark.parametrize(
    ("failing", "body", "is_stale"),
    [
        (None, "pass", True),
        ("clip", "pass", False),
        ("clamp_", "pass", False),
        ("clamp_", "self.check(op, skip_inplace=('clamp',))", True),
    ],
)
def test_aliases_and_in_place_variants_share_the_test(as_json, failing, body, is_stale):
    cells = {row: {"vmap": failed()} if row == failing else {} for row in ("clamp", "clip", "clamp_")}
    opinfos = [opinfo("clamp", aliases=("clip",), inplace=("clamp_",))]
    stale, doubtful = stale_and_doubtful(as_json, cells, opinfos, "{xfail('clamp')}", body=body)
    assert [found["operator"] for found in (stale if is_stale else doubtful)] == ["clamp"]
    assert (doubtful if is_stale else stale) == []


def test_doubtful_skips_are_shown_on_request(cli, options):
    assert "fine (own)." not in cli("audit", *options).stdout
    assert "but the probe has no samples of this variant" in cli("audit", *options, "--doubtful").stdout


def test_a_baseline_turns_the_gate_green_until_something_is_new(cli, as_json, options):
    gate = ["audit", *options, "--strict", "--baseline", "accepted.txt"]
    assert cli(*gate, "--update-baseline").exit_code == 0
    written = Path("accepted.txt").read_text(encoding="utf-8")
    assert "audit | half | stale xfail under vjp\n" in written
    Path("t.py").write_text(f"\n\n{TESTS}", encoding="utf-8")
    green = cli(*gate)
    assert (green.exit_code, "No findings. The baseline accepts 6." in green.stdout) == (0, True)
    assert all(found["accepted"] for found in as_json(*gate)["skips_that_pass"])
    cli(*gate, "--update-baseline", "--transforms", "jvp")
    assert Path("accepted.txt").read_text(encoding="utf-8") == written
    Path("t.py").write_text(TESTS.replace("xfail('unsure')", "xfail('flagged')"), encoding="utf-8")
    red = cli(*gate)
    assert (red.exit_code, "xfail for flagged" in red.stdout, "xfail for half" in red.stdout) == (1, True, False)


def test_it_covers_listed_operators_outside_the_default_selection(as_json, options):
    Path("ours.toml").write_text('[ignore]\nfunnel = ["torch.fixed"]\n', encoding="utf-8")
    assert "fixed" in [found["operator"] for found in as_json("audit", *options)["skips_that_pass"]]
    assert "fixed" not in [found["operator"] for found in as_json("audit", *options, "--all")["skips_that_pass"]]


@pytest.mark.parametrize("choice", [["--evidence", "declared"], ["--device", "any"]])
def test_without_runs_it_says_so(cli, options, choice):
    stdout = cli("audit", *options, *choice).stdout
    assert "were not compared with runs" in stdout and "name no OpInfo" in stdout and "passes when run" not in stdout


@pytest.mark.parametrize(
    ("vjp", "jvpvjp", "passes", "caveats"),
    [
        (passed(suite=("no_writes ",)), passed(suite=()), ["jvpvjp"], []),
        (passed(types_only=True), failed(), ["vjp"], ["only its shapes and dtypes could be judged"]),
        (failed(), passed(suite=("inplace ",)), ["jvpvjp"], []),
    ],
)
def test_a_caveat_holds_for_its_own_test_alone(as_json, options, vjp, jvpvjp, passes, caveats):
    write_snapshot(Path("s.json"), {"fixed": {"vjp": vjp, "jvpvjp": jvpvjp}})
    document = as_json("audit", *options[:4])
    [entry] = document["doubtful_skips" if caveats else "skips_that_pass"]
    assert (entry["passes"], entry["caveats"]) == (passes, caveats)


@pytest.mark.parametrize(("vmap", "unneeded"), [(passed(), 1), (failed(), 0)])
def test_a_by_design_entry_is_needed_while_any_of_its_cells_fails(as_json, vmap, unneeded):
    write_snapshot(Path("s.json"), {"x": {"vmap": vmap}})
    entry = '[[exempt]]\noperators = ["x"]\ntransforms = ["vmap", "vjp"]\nkind = "by_design"\nreason = "Ours."\n'
    Path("ours.toml").write_text(entry, encoding="utf-8")
    assert len(as_json("audit", "--snapshot", "s.json", "--exemptions", "ours.toml")["unneeded_exemptions"]) == unneeded


@pytest.mark.parametrize("files", [[], ["--skip-list", "t.py"]])
def test_an_opinfo_without_autograd_declares_no_yes(cli, as_json, files):
    write_snapshot(Path("s.json"), {"x": {"vjp": failed()}}, opinfos=[opinfo("x", supports_autograd=False)])
    Path("t.py").write_text(source(), encoding="utf-8")
    assert as_json("audit", "--snapshot", "s.json", *files)["yeses_that_fail"] == []
    assert cli("audit", "--snapshot", "s.json", *files).stdout.startswith("No test files were read") == (not files)
