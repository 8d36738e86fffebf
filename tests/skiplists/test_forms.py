"""Every way in which PyTorch and its ports have written a skip list."""

import pytest

from opmatrix.model.records import ACCELERATOR
from tests.skiplists.support import FLAGS, HEADER, brief, source

CORE = "from torch.testing._internal.common_utils import"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("xfail('add')", "xfail add"),
        ("skip('nn.functional.max_unpool2d', 'grad')", "skip nn.functional.max_unpool2d (grad)"),
        ("xfail(op_name='norm', variant_name='nuc')", "xfail norm (nuc)"),
        ("xfail('eq', device_type='cuda')", "xfail eq on cuda"),
        ("xfail('eq', device_type=('cuda', 'xpu'))", "xfail eq on cuda/xpu"),
        ("skip('mm', dtypes=(torch.float, torch.long, torch.bfloat16))", "skip mm for float32/int64/bfloat16"),
        ("('add', '', None, None, True)", "xfail add"),
        ("('add', 'x', 'cpu', [torch.half], False)", "skip add (x) on cpu for float16"),
        ("SkipSpec('add', '', 'cpu', None, expected_failure=True)", "xfail add on cpu"),
        ("DecorateMeta('add', '', unittest.expectedFailure, None, None)", "xfail add"),
        ("decorate('add', decorator=unittest.skip('no'))", "skip add"),
        ("decorate('add', decorator=expectedFailureIf(IS_MACOS and IS_X86))", "xfail add inactive"),
        ("decorate('add', decorator=expectedFailureIf(not (TEST_WITH_ROCM or TEST_XPU)))", "xfail add"),
        ("decorate('add', decorator=expectedFailureIf(IS_MACOS and NEW_FLAG))", "xfail add inactive"),
        ("decorate('add', decorator=expectedFailureIf(NEW_FLAG or IS_X86))", "xfail add"),
        ("decorate('add', decorator=unittest.skipIf(TEST_WITH_ASAN, 'slow'))", "skip add inactive"),
        ("decorate('add', decorator=unittest.skipIf(condition=IS_X86, reason='slow'))", "skip add"),
        ("decorate('add', decorator=unittest.skipUnless(IS_MACOS, 'no'))", "skip add"),
        ("decorate('add', decorator=skipIfRocm)", "skip add inactive"),
        ("decorate('add', decorator=runOnRocm)", "skip add"),
        ("decorate('add', decorator=skipIfTorchDynamo())", "skip add inactive"),
        ("decorate('add', decorator=skipCUDAIf(True, 'no'))", "skip add on cuda"),
        ("decorate('add', device_type='cpu', decorator=skipCUDAIf(True, 'no'))", "skip add on "),
        ("decorate('add', decorator=expectedFailureMPS)", "xfail add on mps"),
        ("decorate('add', decorator=onlyCUDA)", "only add on cpu/xpu/mps/meta/<other>"),
        ("decorate('add', decorator=toleranceOverride({torch.float32: tol(1, 1)}))", "tolerance add"),
        ("xfailIf('to', lambda sample: sample.kwargs['x'] == torch.channels_last)", "xfail to per sample"),
        (
            "xfailIf('to', lambda sample: sample.input.ndim > 2, 'v', device_type='cpu')",
            "xfail to (v) on cpu per sample",
        ),
        ("skipIf('solve', lambda *args: TEST_WITH_ROCM)", "skip solve inactive"),
        ("skipIf('solve', lambda *args: IS_X86)", "skip solve"),
        ("skipIf('solve', lambda sample: TEST_WITH_ROCM and sample.input.ndim)", "skip solve inactive"),
    ],
)
def test_spec(entries, spec, expected):
    assert entries(f"{{{spec}}}") == [expected]


def test_flags_decide_conditions(read):
    text = source("{decorate('a', decorator=skipIfRocm), decorate('b', decorator=runOnRocm)}")
    found = read(text, {**FLAGS, "TEST_WITH_ROCM": True}).entries
    assert [(each.active, each.condition) for each in found] == [
        (True, "TEST_WITH_ROCM"),
        (False, "not TEST_WITH_ROCM"),
    ]


@pytest.mark.parametrize(
    ("imports", "spec", "expected"),
    [
        (f"{CORE} xfailIf", "decorate('add', decorator=xfailIf(IS_MACOS))", "xfail add inactive"),
        ("from unittest.case import skipIf", "decorate('add', decorator=skipIf(IS_X86, 'no'))", "skip add"),
        ("from unittest import skip", "decorate('add', decorator=skip('no'))", "skip add"),
        ("from unittest.case import skipIf", "skipIf('add', 'not an entry')", "unresolved *"),
        ("from common_utils import xfail as broken", "broken('add')", "xfail add"),
        ("import common_utils as cu", "cu.skip('add')", "skip add"),
        (f"{CORE} IS_MACOS as MAC", "decorate('add', decorator=expectedFailureIf(MAC))", "xfail add inactive"),
        ("IS_MACOS = True", "decorate('add', decorator=expectedFailureIf(IS_MACOS))", "xfail add"),
        ("try:\n from a import xfail\nexcept ImportError:\n from b import xfail", "xfail('add')", "xfail add"),
    ],
)
def test_imports_decide_what_a_name_means(entries, imports, spec, expected):
    assert entries(f"{{{spec}}}", imports) == [expected]


@pytest.mark.parametrize(
    "value",
    [
        "acc.type if (acc := torch.accelerator.current_accelerator(True)) else 'cpu'",
        "torch.accelerator.current_accelerator().type",
        "getattr(torch.accelerator.current_accelerator(), 'type', None)",
        "'cuda' if torch.cuda.is_available() else 'cpu'",
        "'xpu' if torch.xpu.is_available() else 'cuda' if torch.cuda.is_available() else 'cpu'",
    ],
)
def test_a_variable_can_hold_the_accelerator(entries, value):
    assert entries("{xfail('eq', device_type=device_type)}", f"device_type = {value}") == [f"xfail eq on {ACCELERATOR}"]


@pytest.mark.parametrize(
    ("before", "specs", "expected"),
    [
        ("", "set({xfail('a')})", "a"),
        ("", "{}", ""),
        ("", "[xfail('a'), xfail('b')]", "ab"),
        ("base = {xfail('a')}", "base", "a"),
        ("base: set = {xfail('a')}", "base.union({xfail('b')}, [xfail('c')])", "abc"),
        ("base = {xfail('a')}", "base | {xfail('b')}", "ab"),
        ("base = {xfail('a')}", "{*base, xfail('b')}", "ab"),
        ("base = {xfail('a'), xfail('b')}", "base - {xfail('a')}", "b"),
        ("base = {xfail('a'), xfail('b')}\nbase.discard(xfail('b'))", "base", "a"),
        ("base = {xfail('a')}\nbase.add(xfail('b'))\nbase |= {xfail('c')}\nbase.update([xfail('d')])", "base", "abcd"),
        ("base = {xfail('a')}\nsame = base\nsame.add(xfail('b'))", "base", "ab"),
        ("base = {xfail('a')}\nother = base.copy()\nother.add(xfail('b'))", "base", "a"),
        ("base = {xfail('a')}\nbase = {xfail('b')}", "base", "b"),
        ("base = {xfail('a')}\nif IS_MACOS:\n base.add(xfail('b'))\nelse:\n base.add(xfail('c'))", "base", "ac"),
        ("", "{xfail('a')} if IS_MACOS else {xfail('b')}", "b"),
        ("names = ('a', 'b', 'c')", "{xfail(name) for name in names if name != 'b'}", "ac"),
        ("base = []\nfor name, variant in [('a', ''), ('b', '')]:\n base += [xfail(f'{name}', variant)]", "base", "ab"),
        ("def broken(name, variant=''):\n return xfail(name, variant)", "{broken('a')}", "a"),
        ("base = {xfail('a')}\nboth = [base]\nboth[0].add(xfail('b'))", "base", "ab"),
        ("class Shared:\n fails = {xfail('a')}", "Shared.fails", "a"),
        ("base = {xfail('a')}\nprint(len(base))\nif __name__ == '__main__':\n base.clear()", "base", "a"),
    ],
)
def test_containers(entries, before, specs, expected):
    assert entries(specs, before) == [f"xfail {name}" for name in expected]


def test_a_set_changed_after_its_use_does_not_count(read):
    text = source("base", "base = {xfail('a')}") + "base.add(xfail('b'))\n"
    assert list(map(brief, read(text).entries)) == ["xfail a"]


def test_class_level_sets_and_two_skip_ops_in_any_order(read):
    found = read(f"""{HEADER}
vjp_fail = {{xfail('a')}}
class TestOperatorsDevice(TestCase):
    vmapvjp_fail = vjp_fail.union({{xfail('b')}})
    @skipOps({{skip('c')}})
    @with_tf32_off
    @ops(op_db, allowed_dtypes=(torch.float,))
    @opsToleranceOverride('TestOperators', 'test_vmapvjp', (tol1('d', {{}}), tol2('e', 'f', {{}})))
    @skipOps(vmapvjp_fail)
    @toleranceOverride({{torch.float32: tol(atol=1e-4, rtol=1e-4)}})
    def test_vmapvjp(self, device, dtype, op): pass
    @ops(op_db)
    @skipOps({{xfail('of another test'), mystery()}})
    def test_grad(self, device, dtype, op): pass
class TestSomethingElse(TestCase):
    def test_vjp(self): pass
""")
    assert [test.name for test in found.tests] == ["test_vmapvjp"]
    assert [(each.test, brief(each)) for each in found.entries] == [
        ("test_vmapvjp", "skip c"),
        ("test_vmapvjp", "xfail a"),
        ("test_vmapvjp", "xfail b"),
    ]


def test_before_2_13_the_strings_name_the_target(read):
    found = read(f"""{HEADER}
class TestOperatorsXPU(TestCase):
    @ops(op_db)
    @skipOps('TestOperatorsXPU', 'test_jvp', {{xfail('a')}})
    @skipOps('TestOperatorsXPU', 'test_grad', {{xfail('b')}})
    def test_vjp(self, device, dtype, op): pass
    @ops(op_db)
    @skipOps('TestElsewhere', 'test_jvp', {{xfail('c')}})
    def test_jvp(self, device, dtype, op): pass
    @skipOps('TestOperators', 'test_vjp', {{xfail('d')}})
    def test_other(self): pass
""")
    assert [(each.operator, each.test, each.test_class) for each in found.entries] == [
        ("a", "test_jvp", None),
        ("c", "test_jvp", "TestElsewhere"),
        ("d", "test_vjp", "TestOperators"),
    ]


def test_a_file_with_its_own_helpers(read):
    helpers = """
    DecorateMeta = namedtuple('DecorateMeta', 'op_name variant_name decorator device_type dtypes')
    def xfail(name, variant='', *, device_type=None, dtypes=None):
        assert name
        return DecorateMeta(name, variant, unittest.expectedFailure, device_type, dtypes)
    def skip(name, variant='', *, device_type=None, dtypes=None):
        return (name, variant, device_type, dtypes, False)
    def skipOps(to_skip):
        for each in to_skip: pass
    """
    found = read(source("{xfail('a', device_type='cpu'),\n skip('b')}", helpers))
    assert [(brief(each), each.line) for each in found.entries] == [("xfail a on cpu", 15), ("skip b", 16)]


def test_places_and_reasons(read, tmp_path):
    found = read(
        source(
            "fails",
            """
            fails = {
                # ------------- BUGS -------------
                # the block
                # right above
                xfail('a'),
                xfail('b'),
                # not this one
                xfail('c'),  # its own, café  # noqa: B950
                xfail(
                    'd#1', ''
                ),  # after the bracket
                xfail(
                    # inside
                    'e',
                ),
                # for the disabled one
                # xfail('gone'),
                xfail('é'), xfail('f'),  # of the last
                decorate('g', decorator=unittest.skip('the message')),
            }
            """,
        )
    )
    assert {each.file for each in found.entries} == {str(tmp_path / "test_ops.py")}
    assert [(each.operator, each.line, each.reason) for each in found.entries] == [
        ("a", 9, "BUGS the block right above"),
        ("b", 10, ""),
        ("c", 12, "its own, café"),
        ("d#1", 13, "after the bracket"),
        ("e", 16, "inside"),
        ("é", 22, ""),
        ("f", 22, "of the last"),
        ("g", 23, "the message"),
    ]


@pytest.mark.parametrize(
    ("ops", "dtypes", "one"),
    [
        ("@ops(op_db + additional_op_db + custom_op_db, dtypes=OpDTypes.any_one)", None, True),
        ("@ops(op_db, allowed_dtypes=(torch.float, torch.double))", ("float32", "float64"), False),
        ("@ops(op_db, dtypes=[torch.cfloat])", ("complex64",), False),
        ("@ops([*op_db, extra])", None, False),
        ("", ("float32",), False),
    ],
)
def test_dtypes_of_a_test(read, ops, dtypes, one):
    found = read(source(ops=ops))
    assert (found.tests[0].dtypes, found.tests[0].one_dtype, found.entries) == (dtypes, one, ())


def test_what_a_body_leaves_out(read):
    body = """
    VJP_DECOMP = {'nn.functional.logsigmoid'}
    failures = ('abs', 'div', 'div')
    if not op.supports_forward_ad and op.name not in VJP_DECOMP:
        self.skipTest('no forward AD')
        return
    if is_inplace(op, op.get_op()):
        self.skipTest('in place')
        return
    if op.name in ('a', 'b') or op.name == 'c':
        raise unittest.SkipTest('not on this backend')
    elif TEST_WITH_ROCM and op.name == 'd':
        return
    self.opinfo_vmap_test(device, dtype, op, skip_inplace=failures)
    """
    found = read(source(body=body, test="test_jvp"))
    [test] = found.tests
    assert test.runs_without_forward_ad == ("nn.functional.logsigmoid",)
    assert (test.skips_inplace_operators, test.skipped_inplace_variants) == (True, ("abs", "div"))
    assert list(map(brief, found.entries)) == ["skip a", "skip b", "skip c", "skip d inactive"]


@pytest.mark.parametrize("way_out", ["return", "return None"])
def test_an_early_return_is_a_skip(read, way_out):
    found = read(source(body=f"if op.name == 'a':\n    {way_out}\ncheck(op)"))
    assert list(map(brief, found.entries)) == ["skip a"]


def test_decorators_on_the_whole_test_or_class(read):
    found = read(
        source(before="@unittest.skipIf(TEST_WITH_ASAN, 'slow')\n@unMarkDynamoStrictTest", decorators="@skipXPU")
    )
    assert list(map(brief, found.tests[0].decorators)) == ["skip * on xpu", "skip * inactive"]
    assert found.entries == ()


def test_the_lists_beside_the_test_files(read, tmp_path):
    text = source(ops="@ops(functorch_lagging_op_db + additional_op_db)")
    assert (read(text).extra_variants, read(text).tests[0].operators) == (None, None)
    additional = tmp_path / "functorch_additional_op_db.py"
    additional.write_text(
        "db = [OpInfo('conv', variant_test_name='bias', skips=(DecorateInfo(x),)), UnaryUfuncInfo(name='own')]", "utf-8"
    )
    (tmp_path / "functorch_lagging_op_db.py").write_text("meta = {('add', ''), ('norm', 'nuc')}", "utf-8")
    found = read(text)
    assert found.extra_variants == (("conv", "bias"), ("own", ""))
    assert found.tests[0].operators == (("add", ""), ("norm", "nuc"))
    additional.write_text("db = [OpInfo(name, variant_test_name='x') for name in names]", "utf-8")
    assert read(text).extra_variants is None


def test_the_file_is_never_run(read, tmp_path):
    marker = tmp_path / "ran"
    found = read(source("{xfail('a')}", f"open({str(marker)!r}, 'w').close()\nraise SystemExit(3)"))
    assert len(found.entries) == 1
    assert not marker.exists()
