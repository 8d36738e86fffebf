import csv
import io
import re
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opmatrix.model.names import Names
from opmatrix.model.ranking import Ranking
from opmatrix.model.snapshot import load_shipped
from opmatrix.rankings import sources
from opmatrix.rankings.sources import load_ranking
from opmatrix.rankings.tables import read_table
from opmatrix.system.errors import OpmatrixError, OpmatrixWarning
from tests import builders
from tests.usage.helpers import query, start_python, write_database

ROWS = ["add", "cat", "sum", "t", "fft.fft", "nn.functional.gelu", "nn.functional.conv2d", "uniform_"]
NAMES = Names(builders.catalog([builders.opinfo(row) for row in ROWS]))
GITHUB = Ranking("PyTorch's GitHub count", {"t": 900, "cat": 500}, frozenset({"t"}))
CLEAN = "name,count\nadd,1234567\nnn.functional.gelu,1200\ncat,7\n"
EXPECTED = {"add": 1234567, "nn.functional.gelu": 1200, "cat": 7}


@pytest.fixture
def load(tmp_path):
    def load(*contents, weight="calls"):
        paths = []
        for number, content in enumerate(contents):
            if isinstance(content, str | bytes) and content not in ("github", "models"):
                data, content = content, tmp_path / f"usage {number}.txt"
                content.write_bytes(data if isinstance(data, bytes) else data.encode())
            paths.append(str(content))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OpmatrixWarning)
            counts = load_ranking(paths, weight, NAMES, GITHUB).counts
        load.warnings = [str(each.message).replace(str(tmp_path), "").lstrip("/\\") for each in caught]
        return counts

    return load


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "no header": CLEAN.partition("\n")[2],
    "title": "Operator usage, 2026\n\n,\n" + CLEAN,
    "title without header": "Usage of our models\nadd;1234567\nF.gelu;1200\ncat;7",
    "title that is an operator": "Sum\n" + CLEAN,
    "header case and spaces": " Name , COUNT \n add , 1234567 \n\n F.gelu , 1200\ncat,7,\n",
    "remarks in brackets": CLEAN.replace("count", "Calls (all runs)") + "Total (3 rows),1235774",
    "columns swapped": "Calls,Operator\n1234567,add\n1200,F.gelu\n7,cat",
    "more columns": ",op name,note,count\n0,add,sum,1234567\n1,F.gelu,,1200\n2,cat,x,7",
    "quoted thousands": 'name,count\n"add","1,234,567"\nF.gelu,"1,200"\ncat,7',
    "dots": "name;count\nadd;1.234.567\nF.gelu;1.200\ncat;7,0",
    "spaces": "add\t1\N{NARROW NO-BREAK SPACE}234\N{NARROW NO-BREAK SPACE}567\nF.gelu\t1 200\ncat\t7",
    "apostrophes and lakhs": "add;12,34,567\nF.gelu;1'200\ncat;7.00",
    "aligned": "name      count\nadd   1 234 567\nF.gelu    1,200\ncat           7",
    "uniq -c": " 1234567 add\n    1200 F.gelu\n       7 cat",
    "markdown": "| name | count |\n|---|--:|\n| `add` | 1234567 |\n| `F.gelu` | 1.2e3 |\n| `cat` | 7 |",
    "total, comment and a repeated header": "# ours\n" + CLEAN + "name,count\nTotal,1235774\n",
    "spellings": "torch.Tensor.add,1234560\naten::add.Tensor,7\ntorch._C._nn.gelu,1200\nTORCH.CAT(),7\nTensor.size,99\nsum,0",
    "note over two lines": 'name,count,note\r\nadd,1234567,"one\n# two\nsum,5"\r\nF.gelu,1200,\r\ncat,7,x\r\n',
    "comment with a quote": '# ours, "2026\n' + CLEAN,
    "spreadsheet footer": CLEAN + "Sum,1235774\n",
    "pandas series": CLEAN.replace("name,count", ",0"),
    "time beside calls": "Name,Total,# of Calls\nadd,3.5,1234567\nF.gelu,0.5,1200\ncat,99.5,7",
    "rank beside count": "#,name,count\n1,add,1234567\n2,F.gelu,1200\n3,cat,7",
    "json object": '{"add": 1234560, "F.gelu": "1,200", "cat": 7.0, "add": 7}'.encode("utf-16"),
    "json pairs": '[["add", 1234567], ["F.gelu", 1200], ["cat", 7]]',
    "json records": '{"apis": [{"Name": "add", "Calls": 1234567}, {"name": "F.gelu", "count": 1200}, {"op": "cat", "n": 7}]}',
}


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_files_as_people_save_them(load, content):
    assert list(load(content).items()) == list(EXPECTED.items())
    assert load.warnings == []


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.dictionaries(st.sampled_from(ROWS), st.integers(0, 10**9), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["", ",", " ", "'"]),
    st.sampled_from([[], [["name", "count"]], [["Our usage"], [], ["Operator", "Calls"]]]),
)
def test_any_table_that_a_spreadsheet_writes(counts, delimiter, separator, top):
    buffer = io.StringIO()
    rows = [(name, f"{count:,}".replace(",", separator)) for name, count in counts.items()]
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([*top, *rows])
    assert read_table(buffer.getvalue(), "f", ROWS.__contains__).calls == counts


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from(["add", "name", "count", "x", "1", "200", "-", ".", ",", ";", "\t", " ", '"', "\n", "\n"]))
)
def test_any_text_gives_entries_or_a_message(pieces):
    try:
        assert all(calls >= 0 for calls in read_table("".join(pieces), "f", ROWS.__contains__).calls.values())
    except OpmatrixError as error:
        assert str(error).startswith("f:")


TORCHBENCH = """API coverage rate: 4/1382 = 0.29%
=====Used APIs=====
module_name,func_name
,TensorBase.add
torch,add
torch._C._nn,gelu
,getset_descriptor.__get__
=====Missed APIs=====
module_name,func_name
torch,cat
"""


@pytest.mark.parametrize(
    "content",
    [
        "add\nF.gelu\n\nadd\n",
        "Operators we need\nName\ntorch.add\nF.gelu",
        "Operator usage\nadd\nF.gelu",
        "add, F.gelu",
        '["add", "F.gelu", "Tensor.add"]',
        TORCHBENCH,
        TORCHBENCH.replace(",", ";").replace("=\n", "=;\n"),
    ],
)
def test_sources_without_counts_weigh_each_operator_alike(load, content):
    assert load(content) == {"add": 1, "nn.functional.gelu": 1}
    assert load.warnings == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,count\nadd,5\n\ncat,-3", ":4: the count '-3' is negative"),
        ("add,(3)", ":1: the count '(3)' is negative"),
        ("add,many\ncat,2", ":1: the count 'many' is not a number"),
        ("name,count\nadd,many", ":2: the count 'many' is not a number"),
        ("add,1\ncat,nan", ":2: the count 'nan' is not a number"),
        ("cat\nadd is the sum of two", ":1: cannot tell the name and the count"),
        ("add,1e999", ":1: the count '1e999' is too large"),
        ("add;5\ncat;1.234", ":2: the count '1.234' is ambiguous. Write 1234, or 1.2340 for the fraction"),
        ("add;0.5\nsum;0,5\ncat;1,234", ":3: the count '1,234' is ambiguous"),
        ("add,5\ncat", ":2: 'cat' lacks a name or a count"),
        ("cat\nadd,5\nsum,5", ":1: 'cat' lacks a name or a count"),
        ("name,count\n,5", ":2: ' | 5' lacks a name or a count"),
        ("name,count\nadd,1,5", ":2: 'add | 1 | 5' has more cells"),
        ("add,1,234", ":1: cannot tell the name and the count"),
        ("name,forward,backward\nadd,1,2", ":1: cannot tell whether the column 'forward' or 'backward' counts"),
        ("Funktion;Anzahl\nadd;5", ":1: cannot tell whether the column 'Anzahl' counts calls"),
        ("name,count\nadd,1,234", ":2: 'add | 1 | 234' has more cells than the table has columns. Put a count that"),
        pytest.param("add\n" * 2000 + "cat 5", ":2001: '5' is no name, and the lines above", id="late count"),
        pytest.param("add,1\n" * 2000 + "cat,x", ":2001: the count 'x' is not a number", id="late text"),
        ("name,count,Count\nadd,1,2", ":1: two columns are headed"),
        (
            "rank,name\n1,add\n2,cat",
            ":1: cannot tell whether the column 'rank' counts calls, and a rank or a time is no count",
        ),
        ("1. add\n2. cat\n3. F.gelu", "a rank is no count"),
        ("1,add\n2,cat", "a rank is no count"),
        ("name,Total (ms)\nadd,3.5\ncat,9", ":1: cannot tell whether the column 'Total (ms)' counts calls"),
        ("Kernel,time\nadd,3.5\ncat,9", "the column 'time'"),
        ("name,year\nadd,2020", "the column 'year'"),
        ("add,60%\ncat,40", ":2: the count '40' mixes percentages with counts"),
        ("add,5\ncat,3\nSum,9", ":3: 'Sum' may be a footer or the operator"),
        ("add,5\ncat,3\nsum,8", ":3: 'sum' may be a footer or the operator"),
        ('name,count,note\nadd,5,"open\ncat,3', ":2: cannot read this line: a quote is never closed"),
        ('{\n"add": 1,\n"cat": -2\n}', ":3: the count of 'cat' is negative"),
        ('{\n"add": true}', ":2: the count of 'add' is not a number"),
        ('{"add": NaN}', ":1: the count of 'add' is not a number"),
        ('{"add": 1,\n}', "not valid JSON"),
        ('[{"name": "add", "hits": 3}]', "cannot tell the name and the count of item 1"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("name,count\n", "nothing to weigh by"),
        ("apple,1\npear,2", "none of its names, such as 'apple'"),
        (CLEAN.encode("utf-16-le"), "UTF-16 without a byte order mark"),
    ],
)
def test_doubtful_files_get_a_message_with_the_line(load, content, message):
    with pytest.raises(OpmatrixError) as error:
        load(content)
    assert message in str(error.value)


def test_percentages(load):
    assert load("name,share\nadd,60%\ncat,40%") == load("add 60 %\ncat 40 %") == {"add": 60, "cat": 40}


def profiled(sizes=(1, 2, 2), **options):
    x = torch.ones(3, requires_grad=True)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True, **options
    ) as profile:
        for size in sizes:
            torch.nn.functional.gelu(torch.cat([x] * size)).add(1).sum().backward()
    return profile


@pytest.mark.parametrize("name", ["table.txt", "shapes.txt", "trace.json", "trace.json.gz"])
def test_what_the_profiler_writes(load, tmp_path, name):
    profile = profiled()
    if "trace" in name:
        profile.export_chrome_trace(str(tmp_path / name))
    else:
        averages = profile.key_averages(group_by_input_shape=name == "shapes.txt")
        (tmp_path / name).write_text(averages.table(row_limit=-1), encoding="utf-8")
    counts = load(tmp_path / name)
    assert (counts["nn.functional.gelu"], counts["cat"]) == (3, 3)
    assert not any("Backward" in warning or "row_limit" in warning for warning in load.warnings)


def test_a_profiler_table_that_was_pasted(load):
    table = profiled().key_averages().table()
    assert load(table.replace(" ", "\N{NO-BREAK SPACE}")) == load(table)
    with pytest.raises(OpmatrixError, match="runs into other text"):
        load(table.replace("# of Calls", "# of Calls (sorted)"))


def test_a_profiler_table_that_was_cut(load):
    averages = profiled(range(1, 60)).key_averages(group_by_input_shape=True)
    with pytest.raises(OpmatrixError, match=r"has 100 rows, since .* operators are missing.*row_limit=-1"):
        load(averages.table())
    load(averages.table(row_limit=20))
    assert re.search(r"has 20 rows, with .*% of the time, so operators are missing", load.warnings[0])


@pytest.mark.torch_release("2.13.0", "2.16.0")
def test_a_profiler_table_with_overload_names(load):
    profile = profiled(experimental_config=torch.profiler._ExperimentalConfig(capture_overload_names=True))
    table = profile.key_averages(group_by_overload_name=True).table(row_limit=-1)
    counts = load(table)
    assert ("Overload Name" in table, counts["nn.functional.gelu"]) == (True, 3)
    assert counts == load(profile.key_averages().table(row_limit=-1))
    assert not any("row_limit" in warning for warning in load.warnings)


def test_the_folder_that_tensorboards_handler_writes(load, tmp_path):
    with pytest.raises(OpmatrixError, match=r"this folder holds no \*.pt.trace.json"):
        load(tmp_path)
    for packed in (False, True):
        profiled(on_trace_ready=torch.profiler.tensorboard_trace_handler(str(tmp_path), use_gzip=packed))
    assert load(tmp_path)["nn.functional.gelu"] == 6


def test_the_shortcut_for_unknown_names_drops_no_known_one():
    names = Names(load_shipped("2.13.0").catalog)
    words = [*names.rows, *names.spellings]
    forms = ["{}", " torch.{}() ", "F.{}", "Tensor.{}.__get__", "aten::{}.out", "torch._C._nn.{}", "_C._fft.fft_{}"]
    spellings = [
        form.format(each) for word in words for each in (word.upper(), word.replace(".", "_")) for form in forms
    ]
    known = [spelling for spelling in spellings if names.resolve(spelling)]
    assert len(known) > 5000
    assert [spelling for spelling in known if not names.may_resolve(spelling)] == []
    assert not names.may_resolve("torch.op1")


def test_fractions(load):
    assert (
        load('{"add": 0.25, "cat": 1.125}')
        == load("add,0.25\ncat,1.125")
        == load("add;0,25\ncat;1,125")
        == {"cat": 1.125, "add": 0.25}
    )


def test_missing_and_oversized_files(load, monkeypatch):
    with pytest.raises(OpmatrixError, match=r"no such file.*Did you mean models"):
        load_ranking(["model"], "calls", NAMES, GITHUB)
    monkeypatch.setattr(sources, "SIZE_LIMIT", 10)
    with pytest.raises(OpmatrixError, match="larger than the limit"):
        load(CLEAN)


def test_unmatched_names_are_listed_with_their_share(load):
    assert load("gleu,15\nadd,80\nmy.op,5") == {"add": 80}
    assert load.warnings == [
        "usage 0.txt: no operator matches 2 names, with 20.0% of its calls. Left out: gleu (15.0%), my.op (5.0%)."
    ]


def test_a_trace_by_calls_and_by_labels(load, db):
    write_database(
        db,
        {
            "a": {"torch.add": 5, "torch.Tensor.add": 5, "<torch.cat": 1, "torch.Tensor.size": 99, "aten::sum": 4},
            "b": {"torch.cat": 2, "torch.nn.init.uniform_": 1, "torch.Tensor.uniform_@torch.nn.init.uniform_": 1},
            "scripted": {"torch.Tensor.dim": 1, "aten::cat": 1, "<aten::sum": 1},
        },
    )
    assert list(load(db, db).items()) == [("add", 10), ("cat", 4), ("uniform_", 1)]
    assert list(load(db, weight="labels").items()) == [("cat", 3), ("add", 1), ("uniform_", 1)]
    assert load.warnings == []
    query(db, "INSERT INTO notes VALUES (1, 'TorchScript ran.')")
    load(db)
    assert "did not see everything" in load.warnings[0]


def test_sources_add_up(load):
    assert load_ranking(["github"], "calls", NAMES, GITHUB) is GITHUB
    assert load("add,30\ncat,1", "cat,20", "github") == {"cat": 521, "add": 30}
    assert load("add,30\ncat,1", "name,count,models\ncat,20,4", weight="labels") == {"cat": 5, "add": 1}
    load("add,1", "github")
    assert "has only 0.2% of the calls" in load.warnings[0]
    with pytest.raises(OpmatrixError, match="does not say which models"):
        load("github", weight="labels")


def test_weighing_needs_no_torch(db, tmp_path):
    write_database(db, {"a": {"torch.add": 1}})
    (tmp_path / "u.csv").write_text("add,1", encoding="utf-8")
    code = (
        "import sys; from tests import builders; from opmatrix.model.names import Names\n"
        "from opmatrix.rankings.sources import Ranking, load_ranking\n"
        "ranking = load_ranking(sys.argv[1:], 'labels', Names(builders.catalog([builders.opinfo('add')])), Ranking('', {}))\n"
        "print(ranking.count('add') > 25, 'torch' in sys.modules)"
    )
    assert start_python("-c", code, db, "u.csv", "models", cwd=tmp_path).communicate(timeout=120)[0] == "True False\n"
