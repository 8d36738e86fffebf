"""The reader against Python itself: generated files are really run, with stand-ins for PyTorch's helpers."""

from itertools import product
from types import SimpleNamespace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opmatrix.system.errors import OpmatrixError
from tests.skiplists.support import FLAGS, HEADER, source

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)
SETS = st.sampled_from(["one", "two", "three"])
SPECS = st.builds(
    "{}({!r}{})".format,
    st.sampled_from(["xfail", "skip"]),
    st.sampled_from(["add", "linalg.det", "a#b"]),
    st.sampled_from(["", ", 'grad'", ", device_type='cuda'"]),
)
UNKNOWN_FLAGS = ("SECRET_A", "SECRET_B")


def programs(flags):
    conditions = st.recursive(
        st.sampled_from(flags),
        lambda inner: (
            st.builds("not {}".format, inner)
            | st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or"]), inner)
        ),
        max_leaves=3,
    )
    literals = st.lists(SPECS, min_size=1, max_size=3).map(lambda specs: f"{{{', '.join(specs)}}}")
    forms = ["{}.union({})", "({} | {})", "({} - {})", "{{*{}, *{}}}"]
    sets = st.recursive(
        SETS | literals,
        lambda inner: (
            st.builds(str.format, st.sampled_from(forms), inner, inner)
            | st.builds("set({})".format, inner)
            | st.builds("({} if {} else {})".format, inner, conditions, inner)
        ),
        max_leaves=4,
    )
    simple = st.builds(
        str.format, st.sampled_from(["{} = {}", "{} |= {}", "{} -= {}", "{}.update({})"]), SETS, sets
    ) | st.builds(str.format, st.sampled_from(["{}.add({})", "{}.discard({})"]), SETS, SPECS)
    statements = simple | st.builds("if {}:\n    {}\nelse:\n    {}".format, conditions, simple, simple)
    start = "one = {xfail('add')}\ntwo = {skip('add')}\nthree = set()\n"
    return st.builds(lambda lines, used: source(used, start + "\n".join(lines)), st.lists(statements, max_size=6), sets)


def really_run(text, flags):
    """As in PyTorch, two equal `xfail`s are equal, and two `skip`s never are."""
    found = set()

    def skip_ops(specs):
        found.update(spec[:4] for spec in specs)
        return lambda function: function

    names = {
        "xfail": lambda name, variant="", device_type=None: ("xfail", name, variant, device_type),
        "skip": lambda name, variant="", device_type=None: ("skip", name, variant, device_type, object()),
        "skipOps": skip_ops,
        "ops": lambda *arguments, **keywords: lambda function: function,
        "op_db": [],
        "additional_op_db": [],
        "TestCase": object,
        "torch": SimpleNamespace(float=None),
        **flags,
    }
    exec(text.removeprefix(HEADER), names)
    return found


def assert_sound(entries, truth):
    """Each entry that is claimed is there, and each that is there is claimed or doubted."""
    read = {(each.kind, each.operator, each.variant, each.devices and each.devices[0]) for each in entries}
    assert {each for each in read if each[0] != "unresolved"} <= truth
    for spec in truth - read:
        assert {("unresolved", *spec[1:]), ("unresolved", None, None, None)} & read


@seeded
@given(programs(["IS_MACOS", "IS_X86", *UNKNOWN_FLAGS]))
def test_the_reader_holds_whatever_the_unknown_flags_are(read, text):
    entries = read(text).entries
    for values in product([False, True], repeat=len(UNKNOWN_FLAGS)):
        assert_sound(entries, really_run(text, {**FLAGS, **dict(zip(UNKNOWN_FLAGS, values, strict=True))}))


@seeded
@given(programs(["IS_MACOS", "IS_X86"]).map(lambda text: text.replace("skip(", "xfail(")))
def test_with_known_flags_the_reader_is_exact(read, text):
    found = {(each.kind, each.operator, each.variant, each.devices and each.devices[0]) for each in read(text).entries}
    assert found == really_run(text, FLAGS)


# Three marks in a row are a ruler, which reasons leave out.
WORDS = st.text("abc é#'\"(),{}", min_size=1, max_size=12).filter(lambda text: "###" not in text).map("x{}x".format)


@seeded
@given(st.lists(st.tuples(SPECS, WORDS, st.sampled_from(["after", "above", "wrapped"])), max_size=6), st.booleans())
def test_lines_and_reasons_survive_any_layout(read, rows, crlf):
    lines, expected = ["fails = ["], []
    for spec, reason, layout in rows:
        lines += [f"  # {reason}"] if layout == "above" else []
        expected.append((len(lines) + 5, " ".join(reason.split())))
        written = spec.replace("(", "(\n    ", 1) if layout == "wrapped" else spec
        lines += f"  {written},{'' if layout == 'above' else f'  # {reason}'}".split("\n")
    text = source("fails", "\n".join([*lines, "]"]))
    assert [(each.line, each.reason) for each in read(text.replace("\n", "\r\n") if crlf else text).entries] == expected


PIECES = [
    *"()[]{},.*=:|-\n",
    " ",
    "fails",
    "xfail",
    "skipOps",
    "ops",
    "skipIf",
    "decorate",
    "None",
    "'a'",
    "lambda: 0",
    "1",
]
WHOLE = source(
    "fails.union({decorate('b', decorator=unittest.skipIf(IS_X86, 'no')), skipIf('c', lambda s: s.x), ('d', '', None, None, 1)})",
    "fails = {xfail(name, dtypes=(torch.float,)) for name in ['a']}",
    body="if op.name in ('e',):\n    self.skipTest('')",
)


@settings(seeded, max_examples=300)
@given(
    st.lists(st.tuples(st.integers(len(HEADER), len(WHOLE)), st.integers(0, 6), st.sampled_from(PIECES)), max_size=2)
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(read, edits):
    text = WHOLE
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    try:
        found = read(text)
    except OpmatrixError as error:
        assert "test_ops.py" in str(error)
    else:
        assert all(0 < each.line <= text.count("\n") + 1 for each in found.entries)
