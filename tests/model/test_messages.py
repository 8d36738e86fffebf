import pytest

from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify


@pytest.mark.parametrize(
    ("message", "cause", "kernel"),
    [
        ("Batching rule not implemented for aten::equal. We could not", Cause.DATA_DEPENDENT, "aten::equal"),
        ("Batching rule not implemented for aten::equalize. We could", Cause.NO_BATCHING_RULE, "aten::equalize"),
        ("the derivative for 'inplace version of acosh' is not implemented.", Cause.NO_DERIVATIVE, "aten::acosh"),
        ("Could not run 'aten::view' with arguments from the 'SparseCPU' backend.", Cause.OTHER, "aten::view"),
        ("Could not run 'aten::sin' with arguments from the 'XLA' backend.", Cause.MISSING_KERNEL, "aten::sin"),
        ("Could not run 'lib::blur' with arguments from the 'CPU' backend.", Cause.MISSING_KERNEL, "lib::blur"),
        ("class Cube(torch.autograd.Function): has a typo", Cause.OTHER, None),
    ],
)
def test_classify(message, cause, kernel):
    assert classify(message) == (cause, kernel)


@pytest.mark.parametrize(
    ("message", "width", "expected"),
    [
        ("It failed. That had a long and dull cause. Try `b` instead.", 40, "It failed. Try `b` instead."),
        ("It failed. That had a cause. Try `b` instead.", 400, "It failed. That had a cause. Try `b` instead."),
        ("Not yet, please file an issue at https://a.b/c . Use `b`.", 400, "Not yet. Use `b`."),
        ("No rule. Please file us an issue. (Triggered internally at a.cpp:1.)", 400, "No rule."),
        ("Use others (e.g. Grad) here. More words follow.", 30, "Use others (e.g. Grad) here."),
        ("one sentence that is far too long", 20, "one sentence..."),
        (
            "E: RuntimeError when making fake tensor call Explanation: call_function <f at 0x1>(*(T(1),), **{}): got RuntimeError('No (way).') Developer debug context: x",
            400,
            "E: RuntimeError: No (way).",
        ),
        ("", 400, ""),
    ],
)
def test_brief(message, width, expected):
    assert brief(message, width) == expected


def test_a_request_takes_its_label_along():
    message = "It looks like (1) this or (2) that. For (1): we don't support it. For (2): please file an issue."
    assert brief(message) == "It looks like (1) this or (2) that. For (1): we don't support it."
