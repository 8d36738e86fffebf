"""Lines 5 to 9 of the cell rule."""

import pytest

from opmatrix.model.declared import DeclaredRule
from opmatrix.model.names import Names
from opmatrix.model.records import ACCELERATOR, Declaration, FoundTest, SkipLists
from opmatrix.model.transforms import TESTED_TRANSFORMS, TRANSFORMS
from tests.builders import catalog, opinfo

PLAIN = opinfo("op")
ONLY_CUDA = Declaration("only", "op", "gpu", devices=("cpu",))
INTEGERS = {"cpu": ("int64",)}


def entry(kind="xfail", transform="vjp", variant="", operator="op", **fields):
    return Declaration(kind, operator, variant, test=TRANSFORMS[transform].test, file="t.py", line=7, **fields)


def nine(**fields):
    return tuple(
        FoundTest(
            each.test, "t.py", 1, ("float32",) if each.differentiates else None, not each.differentiates, **fields
        )
        for each in map(TRANSFORMS.get, TESTED_TRANSFORMS)
    )


def verdict(*entries, opinfos=(PLAIN,), transform="vjp", device="cpu", row="op", tests=None, extras=None, read=True):
    lists = SkipLists(("t.py",), nine() if tests is None else tests, entries, extras) if read else None
    return DeclaredRule(Names(catalog(opinfos)), lists, device).verdict(row, TRANSFORMS[transform])


def said(*entries, **options):
    found = verdict(*entries, **options)
    return f"{found.support} {found.cause}{' partial' if found.partial else ''}"


def test_a_skip_or_xfail_is_a_no_for_its_test_alone():
    assert verdict(entry(reason="why")).detail == "xfail for op (t.py:7): why"
    assert said(entry()) == "no xfail"
    assert said(entry("skip")) == "no skip"
    assert said(entry(), transform="jvp") == "yes tested"
    assert said(entry(operator="other")) == "yes tested"


@pytest.mark.parametrize(
    ("fields", "device", "expected"),
    [
        ({"devices": ("cuda",)}, "cpu", "yes tested"),
        ({"devices": ("cuda",)}, "cuda:1", "no xfail"),
        ({"devices": ("cuda",)}, "any", "no xfail partial"),
        ({"devices": ("mps",)}, "any", "no xfail partial"),
        ({"devices": (ACCELERATOR,)}, "cpu", "yes tested"),
        ({"devices": (ACCELERATOR,)}, "xpu", "no xfail"),
        ({"devices": (ACCELERATOR,)}, "any", "no xfail partial"),
        ({"dtypes": ("float64",)}, "cpu", "yes tested"),
        ({"dtypes": ("float32", "float64")}, "cpu", "no xfail"),
        ({"active": False}, "any", "yes tested"),
        ({"test_class": "TestCommon"}, "cpu", "yes tested"),
        ({"test_class": "TestOperatorsDevice"}, "cpu", "no xfail"),
        ({"per_sample": True}, "cpu", "no xfail partial"),
        ({"kind": "tolerance"}, "cpu", "yes tested"),
    ],
)
def test_active_means_the_same_in_a_file_and_on_an_opinfo(fields, device, expected):
    assert said(entry(**fields), device=device) == expected
    assert said(opinfos=[opinfo("op", decorators=(entry(**fields),))], device=device) == expected


def test_vmap_tests_use_one_dtype_and_prefer_a_differentiable_one():
    complex_only = opinfo("op", dtypes={"cpu": ("float32", "complex64")}, backward_dtypes={"cpu": ("complex64",)})
    assert said(entry(transform="vmap", dtypes=("float64",)), transform="vmap") == "yes tested"
    assert said(entry(transform="vmap", dtypes=("complex64",)), transform="vmap", opinfos=[complex_only]) == "no xfail"


def test_variants():
    both = [PLAIN, opinfo("op", variant="grad")]
    assert said(entry(), opinfos=both) == "no xfail partial"
    assert said(entry(), entry(variant="grad"), opinfos=both) == "no xfail"
    assert said(entry(), opinfos=both[1:]) == "yes tested"  # an empty variant is the unnamed one only


def test_variants_that_only_the_checkout_defines():
    own = entry(variant="functorch")
    assert said(own) == said(own, extras=(("op", "functorch"),)) == "no xfail partial"
    assert said(own, extras=()) == "yes tested"


@pytest.mark.parametrize(
    "elsewhere",
    [{"decorators": (ONLY_CUDA,)}, {"dtypes": {"cpu": (), "cuda": ("float32",)}}],
)
def test_a_variant_that_cannot_run_on_the_device_does_not_count(elsewhere):
    opinfos = [PLAIN, opinfo("op", variant="gpu", supports_forward_ad=False, **elsewhere)]
    assert said(entry(transform="jvp", variant="gpu"), opinfos=opinfos, transform="jvp") == "yes tested"
    assert said(opinfos=opinfos, transform="jvp", device="cuda") == "no no_forward_ad partial"
    assert said(opinfos=opinfos[1:]) == "unknown untested"


def test_an_only_entry_takes_its_variant_out_of_that_test():
    only = entry("only", variant="gpu", devices=("cpu",))
    assert said(only, entry(variant="gpu"), opinfos=[PLAIN, opinfo("op", variant="gpu")]) == "yes tested"


def test_aliases_share_their_opinfo():
    assert said(entry(), opinfos=[opinfo("op", aliases=("alias",))], row="alias") == "no xfail"


@pytest.mark.parametrize("read", [True, False])
def test_flags_decide_without_test_files_too(read):
    reverse_only = [opinfo("op", supports_forward_ad=False)]
    lacking = [
        name
        for name in TESTED_TRANSFORMS
        if said(opinfos=reverse_only, transform=name, read=read) == "no no_forward_ad"
    ]
    assert lacking == ["jvp", "vmapjvp", "fast_vmapjvp"]
    integral = [opinfo("op", supports_autograd=False, supports_forward_ad=False)]
    assert said(opinfos=integral, transform="jvp", read=read) == "yes not_differentiable"
    assert said(opinfos=integral, transform="vmap", read=read) == ("yes tested" if read else "unknown untested")


def test_forward_ad_is_asked_of_each_variant_by_itself():
    opinfos = [PLAIN, opinfo("op", variant="complex", supports_autograd=False, supports_forward_ad=False)]
    assert said(opinfos=opinfos, transform="jvp") == "yes tested"


def test_a_jacobian_takes_the_yes_of_its_stricter_test_but_not_the_no():
    assert said(transform="jacrev") == "yes tested"
    assert said(entry(transform="vmapvjp"), transform="jacrev") == "unknown untested"
    assert said(transform="hessian") == "unknown untested"


def test_a_test_may_run_an_operator_without_forward_ad():
    options = {"opinfos": [opinfo("op", supports_forward_ad=False)], "transform": "jvp"}
    assert said(tests=nine(runs_without_forward_ad=("op",)), **options) == "yes tested"


def test_the_first_line_that_applies_decides():
    assert (
        said(entry(transform="jvp"), opinfos=[opinfo("op", supports_forward_ad=False)], transform="jvp") == "no xfail"
    )
    assert said(entry(), opinfos=[opinfo("op", supports_autograd=False)]) == "no xfail"


@pytest.mark.parametrize(
    "options",
    [
        {"read": False},
        {"tests": ()},
        {"transform": "vjpvjp"},
        {"opinfos": [opinfo("op", dtypes=INTEGERS)]},
        {"opinfos": [opinfo("op", takes_tensors=False)]},
        {"opinfos": [opinfo("op", decorators=(Declaration("skip", "op", ""),))]},
        {"opinfos": [opinfo("op", is_inplace=True)], "tests": nine(skips_inplace_operators=True)},
        {"tests": nine(decorators=(Declaration("skip"),))},
        {"tests": nine(decorators=(Declaration("only", devices=("cpu",)),))},
        {"tests": nine(operators=(("other", ""),))},
    ],
)
def test_silence_is_not_a_yes(options):
    assert said(**options) == "unknown untested"


def test_variants_without_the_tests_dtype_are_set_aside():
    assert said(opinfos=[PLAIN, opinfo("op", variant="integer", dtypes=INTEGERS)]) == "yes tested"


def test_of_two_definitions_the_one_that_runs_counts():
    assert said(tests=nine() + nine(decorators=(Declaration("only", devices=("cpu",)),))) == "yes tested"


def test_no_opinfo():
    assert said(row="other") == "unknown no_opinfo"


def test_a_doubt_makes_unknown_only_what_it_may_touch():
    anything = entry("unresolved", operator=None, variant=None)
    assert said(anything) == said(entry("unresolved")) == "unknown unresolved"
    assert said(anything, opinfos=[opinfo("op", supports_autograd=False)]) == "unknown unresolved"
    assert said(anything, entry()) == "no xfail"
    assert said(anything, transform="jvp") == said(entry("unresolved", operator="other")) == "yes tested"
    assert said(entry("unresolved", devices=("cuda",))) == "yes tested"
    assert said(entry("unresolved", devices=("cuda",)), device="any") == "unknown unresolved"


def test_in_place_variants():
    options = {"opinfos": [opinfo("op", inplace=("op_",))], "row": "op_"}
    assert said(transform="vmap", **options) == "yes tested"
    assert said(transform="vmap", tests=nine(skipped_inplace_variants=("op",)), **options) == "no skip"
    assert said(entry(transform="vmap"), transform="vmap", **options) == "unknown untested"
    assert said(transform="vmapvjp", **options) == "unknown untested"
