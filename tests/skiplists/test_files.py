"""Files as people save them, bad files, and the limits."""

import codecs

import pytest
from msgspec.structs import replace

from opmatrix.skiplists.locate import SIZE_LIMIT
from opmatrix.skiplists.source import ParsedFile
from opmatrix.skiplists.statements import StatementWalker
from opmatrix.system.errors import OpmatrixError
from tests.skiplists.support import source

CLEAN = source("fails", "fails = {\n    # naïve\n    xfail('a'),\n    skip('b'),  # größer\n}")


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.replace("\n", "\r\n").encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("    ", "\t").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("import unittest", "\x0cimport unittest").replace("naïve", "naïve\u2028").encode(),
        CLEAN.replace("pass", r"re.compile('\d')").encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "cr", "tabs", "no last newline", "other line breaks", "invalid escape"],
)
@pytest.mark.filterwarnings("error")
def test_ordinary_files_give_the_clean_result(read, data):
    def without_columns(found):
        return replace(found, entries=[replace(entry, column=0) for entry in found.entries])

    assert without_columns(read(data)) == without_columns(read(CLEAN))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.encode("cp1252"), r"test_ops.py:6: not valid UTF-8"),
        (source().encode("utf-16-le"), "UTF-16 without a byte order mark"),
        (CLEAN.replace("skip('b')", "skip('b'"), r"test_ops.py:\d+: not valid Python 3"),
        ("", "none of the nine tests"),
        ("class TestOther:\n def test_vjp(self): pass\n", "none of the nine tests"),
        ("#" * (SIZE_LIMIT + 1), "larger than the limit of 4 MB"),
        ("x = " + "[" * 5000 + "]" * 5000, "nested deeper than the limit of 100"),
        ("x = " + "[" * 101 + "]" * 101, "nested deeper than the limit of 100"),
        ("x = " + "not " * 50_000 + "a", "nested deeper than the limit of 100"),
        ("x = a" + " | a" * 100_000, "nested deeper than the limit of 100"),
        ("x = [1]\n" + "x = x + x\n" * 60, r"test_ops.py:\d+: reading takes more than the limit of 1,000,000 steps"),
        ("x = 'a'\n" + "x = f'{x}{x}'\n" * 60, "more than the limit of 1,000,000 steps"),
        ("x = 'a'\n" + "x += x\n" * 60, "more than the limit of 1,000,000 steps"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_bad_files_are_refused_with_the_cause(read, data, message):
    with pytest.raises(OpmatrixError, match=message):
        read(data)


def test_ten_times_the_entries_take_ten_times_the_steps(tmp_path):
    def steps(size):
        lines = "".join(f"fails.add(xfail('op{number}'))\n" for number in range(size))
        path = tmp_path / "test_ops.py"
        path.write_text(source("fails", f"fails = set()\n{lines}"), encoding="utf-8")
        walker = StatementWalker(ParsedFile(path), {})
        walker.walk()
        return walker.steps

    assert steps(600) > 600 and steps(6000) <= 10 * steps(600)
