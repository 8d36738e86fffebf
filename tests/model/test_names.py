import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opmatrix.model.names import Names, parse_kernel
from opmatrix.model.records import Api
from opmatrix.model.snapshot import load_snapshot, shipped_releases
from opmatrix.system.errors import OpmatrixError
from tests.builders import catalog, opinfo

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
OPINFOS = [
    opinfo("cat", aliases=("concat",)),
    opinfo("add", inplace=("add_",)),
    opinfo("max", variant="binary"),
    opinfo("max", variant="reduction"),
    opinfo("nn.functional.logsigmoid", aten_name="log_sigmoid"),
    *map(
        opinfo, ["t", "T", "unfold", "nn.functional.unfold", "nn.functional.gelu", "linalg.svd", "fft.fft", "nn.LSTM"]
    ),
]
MADE = catalog(OPINFOS)
NAMES = Names(msgspec.structs.replace(MADE, apis=(*MADE.apis, Api("torch.Tensor.__add__", "add"))), also=["ranked"])
ROWS = st.sampled_from(sorted(NAMES.rows))


@pytest.mark.parametrize(
    ("row", "spellings"),
    [
        ("cat", "cat torch.cat Tensor.cat torch.Tensor.cat torch.cat() CAT aten::cat torch.ops.aten.cat.default"),
        ("concat", "concat torch.concat"),
        ("add", "aten::add.Tensor TensorBase.add Tensor.__add__ __add__"),
        ("add_", "add_ Tensor.add_ aten::add_.Tensor"),
        (
            "nn.functional.gelu",
            "gelu F.gelu f.gelu functional.gelu torch.nn.functional.gelu torch._C._nn.gelu aten::gelu",
        ),
        ("nn.functional.logsigmoid", "aten::log_sigmoid"),
        ("linalg.svd", "torch.linalg.svd aten::linalg_svd torch._C._linalg.linalg_svd"),
        ("fft.fft", "torch._C._fft.fft_fft aten::fft_fft"),
        ("nn.LSTM", "torch.nn.LSTM LSTM nn.lstm"),
        ("unfold", "unfold Tensor.unfold aten::unfold"),
        ("nn.functional.unfold", "F.unfold"),
        ("t", "t torch.t"),
        ("T", "T Tensor.T Tensor.T.__get__"),
        ("ranked", "torch.ranked"),
        (None, "torch. svd.linalg linalg.cat F.cat mylib::cat aten:: aten::nothing ."),
    ],
)
def test_spellings(row, spellings):
    assert {spelling: NAMES.resolve(spelling) for spelling in spellings.split()} == dict.fromkeys(
        spellings.split(), row
    )


def test_variants_and_aliases_find_their_opinfos():
    assert [each.variant for each in NAMES.opinfos("max")] == ["binary", "reduction"]
    assert NAMES.opinfos("concat") == NAMES.opinfos("cat")
    assert NAMES.opinfos("ranked") == ()


def test_select_keeps_the_order_and_drops_repeats():
    assert NAMES.select(["max", "F.*l?", "torch.c*", "cat"]) == [
        "max",
        "nn.functional.gelu",
        "nn.functional.unfold",
        "cat",
        "concat",
    ]
    assert NAMES.select(["Tensor.__*"]) == ["add"]
    assert set(NAMES.select(["*"])) == NAMES.rows


@pytest.mark.parametrize(
    ("pattern", "message"), [("F.gleu", "nn.functional.gelu"), ("qqqq", "lists every name"), ("q*", "wider pattern")]
)
def test_what_matches_nothing(pattern, message):
    with pytest.raises(OpmatrixError, match=message):
        NAMES.select([pattern])


@seeded
@given(ROWS, st.sampled_from(["", "torch.", "Torch."]), st.sampled_from(["", "()"]), st.text(" \t\r\n", max_size=2))
def test_decoration_never_changes_the_row(row, prefix, call, space):
    assert NAMES.resolve(space + prefix + row + call + space) == row


@seeded
@given(ROWS, st.randoms(use_true_random=False))
def test_letter_case_changes_the_row_only_to_an_exact_match(row, random):
    spelling = "".join(random.choice([letter.lower(), letter.upper()]) for letter in row)
    assert NAMES.resolve(spelling) == (spelling if spelling in NAMES.rows else row)


@seeded
@given(
    st.lists(
        st.sampled_from(["torch.", "F.", "Tensor.", "aten::", "cat", "_", ".", "*", "[", "]", "!", "-"])
        | st.text(max_size=2),
        max_size=6,
    ).map("".join)
)
def test_any_text_gives_a_row_or_a_clear_error(text):
    row = NAMES.resolve(text)
    assert row is None or (row in NAMES.rows and NAMES.resolve(row) == row)
    with contextlib.suppress(OpmatrixError):
        assert set(NAMES.select([text])) <= NAMES.rows


def test_every_name_of_a_real_torch_resolves_to_its_row():
    real = load_snapshot(shipped_releases()[0]).catalog
    names = Names(real)
    assert len(names.rows) > 800
    assert [row for row in names.rows if names.resolve(row) != row] == []
    assert [api.name for api in real.apis if names.resolve(api.name) != api.operator] == []


@pytest.mark.parametrize(
    ("spelling", "printed"),
    [
        ("aten::add.Tensor", "aten::add.Tensor"),
        ("aten::relu.default", "aten::relu"),
        ("aten.add_.Scalar", "aten::add_.Scalar"),
        ("torch.ops.aten.relu.default", "aten::relu"),
        ("torch._ops.aten.relu", "aten::relu"),
        ("torch.ops.mylib.cube.out", "mylib::cube.out"),
        *((other, "None") for other in ("add", "linalg.det", "torch.add", "aten::", "aten::a.b.c", "a b::c")),
    ],
)
def test_kernel_names(spelling, printed):
    assert str(parse_kernel(spelling)) == printed


def test_an_aten_name_goes_to_the_operator_that_pytorch_tests():
    own, tested = opinfo("embedding", origin="opmatrix"), opinfo("nn.functional.embedding")
    names = Names(catalog([own, tested, opinfo("mylib.cube"), opinfo("nn.functional.scaled_dot_product_attention")]))
    assert [names.has_opinfo(row) for row in ("embedding", tested.name)] == [False, True]
    assert [names.resolve(spelling) for spelling in ("aten::embedding", "torch.embedding", "mylib::cube", "SDPA")] == [
        tested.name,
        "embedding",
        "mylib.cube",
        "nn.functional.scaled_dot_product_attention",
    ]
