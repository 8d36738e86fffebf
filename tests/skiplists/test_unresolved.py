"""What cannot be evaluated is a doubt, as narrow as possible, and never silence."""

import pytest

from tests.skiplists.support import HEADER, brief, source

A = "base = {xfail('a')}\n"


@pytest.mark.parametrize(
    ("before", "specs", "expected"),
    [
        ("", "{xfail('a'), mystery('b')}", ["unresolved *", "xfail a"]),
        ("from lists import theirs", "theirs.union({xfail('a')})", ["unresolved *", "xfail a"]),
        ("", "{xfail('a'), *load()}", ["unresolved *", "xfail a"]),
        ("", "{xfail(name, device_type='cuda') for name in NAMES}", ["unresolved * on cuda"]),
        ("", "{xfail('a', pick())}", ["unresolved a"]),
        ("", "{xfail('a', device_type=os.environ['DEVICE'])}", ["unresolved a"]),
        ("", "{xfail('a', dtypes=floating_types())}", ["unresolved a"]),
        ("", "{xfail('a', strict=True)}", ["unresolved a"]),
        ("", "{xfail(*pair)}", ["unresolved *"]),
        ("", "{('a', '', None, None, maybe)}", ["unresolved a"]),
        ("", "{('a', '')}", ["unresolved *"]),
        ("", "{decorate('a', decorator=ownDecorator)}", ["unresolved a"]),
        ("", "{decorate('a', decorator=skipCUDAIfNoMagma)}", ["unresolved a on cuda"]),
        ("", "{decorate('a', decorator=expectedFailureIf(NEW_FLAG))}", ["unresolved a"]),
        ("", "{decorate('a', decorator=unittest.skipIf(sys.platform == 'win32', ''))}", ["unresolved a"]),
        ("", "{skipIf('a', lambda *args: NEW_FLAG)}", ["unresolved a"]),
        ("", "{skipIf('a', lambda sample: NEW_FLAG and sample.input.ndim)}", ["unresolved a"]),
        ("", "{xfailIf('a', imported_predicate)}", ["unresolved a"]),
        (A + "if probe():\n base.add(xfail('b'))", "base", ["unresolved b", "xfail a"]),
        (A + "if probe():\n base = base | {xfail('b')}", "base", ["unresolved b", "xfail a"]),
        (A + "if probe():\n base = {xfail('b')}", "base", ["unresolved a", "unresolved b"]),
        (A + "if probe():\n base.clear()", "base", ["unresolved a"]),
        (A + "probe() and base.add(xfail('b'))", "base", ["unresolved b", "xfail a"]),
        (A + "alias = base if probe() else set()\nalias.add(xfail('b'))", "base", ["unresolved b", "xfail a"]),
        (A + "try:\n import x\nexcept ImportError:\n base.add(xfail('b'))", "base", ["unresolved b", "xfail a"]),
        (A + "for name in load():\n base.add(xfail(name))", "base", ["unresolved *", "xfail a"]),
        (A + "for name in ('b',):\n if probe(): continue\n base.add(xfail(name))", "base", ["unresolved b", "xfail a"]),
        (A + "while probe():\n base.add(xfail('b'))", "base", ["unresolved b", "xfail a"]),
        (A + "patch(base)", "base", ["unresolved *", "unresolved a"]),
        (A + "def patch():\n base.add(xfail('b'))\npatch()", "base", ["unresolved *", "unresolved a"]),
        (A + "def inner():\n base.pop()\ndef outer():\n inner()\nouter()", "base", ["unresolved *", "unresolved a"]),
        (A + "def patch():\n global base\n base = set()\npatch()", "base", ["unresolved *"]),
        (A + "table = {'vjp': base}\ntable['vjp'].add(xfail('b'))", "base", ["unresolved *", "unresolved a"]),
        (A + "both = [base]\nboth[which].add(xfail('b'))", "base", ["unresolved *", "unresolved a"]),
        (A + "alias = base if probe() else load()\nalias.add(xfail('b'))", "base", ["unresolved b", "xfail a"]),
        (
            A + "if probe():\n for n in ('b', 'c'):\n  base.add(xfail(n))",
            "base",
            ["unresolved b", "unresolved c", "xfail a"],
        ),
        (A + "patch((base,))", "base", ["unresolved *", "unresolved a"]),
        (A + "base &= load()", "base", ["unresolved *", "unresolved a"]),
        (A, "base - fixed_upstream", ["unresolved a"]),
        (A, "{each for each in base if each.op_name != 'a'}", ["unresolved a"]),
        ("base = {skip('a')}", "base - {skip('a')}", ["unresolved a"]),
        ("def again():\n return again()", "again()", ["unresolved *"]),
        (
            "for op in op_db:\n op.decorators += (DecorateInfo(unittest.skip(''), 'C', 'test_vjp'),)",
            "{}",
            ["unresolved *"],
        ),
        ("for op in op_db:\n op.decorators += (DecorateInfo(unittest.skip(''), 'C', 'test_out'),)", "{}", []),
    ],
)
def test_entries(entries, before, specs, expected):
    assert entries(specs, before) == expected


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"decorators": "@ownSkips"}, "unresolved *"),
        ({"before": "@patchTheClass(1)"}, "unresolved *"),
        ({"decorators": "@unittest.skipIf(NEW_FLAG, '')"}, "unresolved *"),
        ({"ops": "@ops([op for op in op_db if supported(op)])"}, "unresolved *"),
        ({"ops": "@ops(op_db - broken)"}, "unresolved *"),
        ({"ops": "@ops(backend_ops)"}, "unresolved *"),
        ({"before": "op_db = op_db[:10]"}, "unresolved *"),
        ({"ops": "@ops(op_db, allowed_dtypes=floating_types())"}, "unresolved *"),
        ({"ops": "@ops(op_db, dtypes=OpDTypes.unsupported)"}, "unresolved *"),
        ({"body": "if not supported(op):\n self.skipTest('')"}, "unresolved *"),
        ({"body": "if op.name in THEIR_LIST:\n return"}, "unresolved *"),
        ({"body": "if op.name == 'a' and device == 'cpu':\n self.skipTest('')"}, "unresolved a"),
        ({"body": "if op.name == 'a':\n if probe():\n  self.skipTest('')"}, "unresolved a"),
        ({"body": "if supported(op):\n run(op)\nelse:\n self.skipTest('')"}, "unresolved *"),
        ({"body": "try:\n run(op)\nexcept NotImplementedError:\n self.skipTest('')"}, "unresolved *"),
    ],
)
def test_whole_tests(entries, parts, expected):
    assert entries(**parts) == [expected]


def test_a_test_that_is_replaced_or_defined_in_doubt(read):
    replaced = read(source() + "TestOperators.test_vjp = other\n")
    in_doubt = read(f"{HEADER}class TestOperators:\n if probe():\n  def test_vjp(self): pass\n")
    assert [(each.test, brief(each), each.line) for each in replaced.entries] == [("test_vjp", "unresolved *", 11)]
    assert [(each.test, brief(each), each.line) for each in in_doubt.entries] == [("test_vjp", "unresolved *", 6)]


def test_a_class_may_or_may_not_hide_the_modules_set(read):
    found = read(source("base", A).replace("(TestCase):", "(TestCase):\n    if probe():\n        base = {xfail('b')}"))
    assert list(map(brief, found.entries)) == ["unresolved a", "unresolved b"]


def test_a_target_that_cannot_be_told_touches_all_nine(read):
    found = read(source("'TestOperators', which(), {xfail('a')}"))
    assert len({each.test for each in found.entries}) == 9
    assert set(map(brief, found.entries)) == {"unresolved a"}


def test_a_doubt_gives_the_line_and_code_that_cause_it(read):
    before = "base = {xfail('a')} | load(\n    'theirs.json',\n)\nif os.environ.get('CI'):\n    base.add(skip('b'))"
    found = read(source("base", before))
    assert [(each.line, each.reason) for each in found.entries if each.kind == "unresolved"] == [
        (5, "load('theirs.json')"),
        (8, "os.environ.get('CI')"),
    ]
