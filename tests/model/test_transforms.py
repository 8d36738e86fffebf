import pytest

from opmatrix.model.transforms import Step, transform_named
from opmatrix.system.errors import OpmatrixError


@pytest.mark.parametrize(
    ("text", "name", "column"),
    [
        ("grad", "grad", "vjp"),
        ("jacrev", "jacrev", "jacrev"),
        ("functionalize(grad)", "functionalize(grad)", "functionalize(grad)"),
        ("Per-Sample-Grad", "per_sample_grad", "vmapvjp"),
        (" vmap( grad ) ", "vmap(grad)", "vmapvjp"),
        ("fast_vmap(jvp)", "fast_vmap(jvp)", "fast_vmapjvp"),
        ("grad(grad)", "grad(grad)", "vjpvjp"),
        ("hvp", "hvp", "jvpvjp"),
        ("jacfwd(jacfwd)", "jacfwd(jacfwd)", "jacfwd(jacfwd)"),
    ],
)
def test_a_name_stands_for_its_column(text, name, column):
    transform = transform_named(text)
    assert (transform.name, transform.column) == (name, column)


def test_steps_are_outermost_first():
    assert transform_named("compile(per_sample_grad)").steps == (Step.COMPILE, Step.VMAP, Step.GRAD)


@pytest.mark.parametrize(
    ("text", "words", "place"),
    [
        ("vmap(grd)", "Did you mean grad", 5),
        ("vmap(grad", "expected ')'", 9),
        ("vmap()", "name is missing", 5),
        ("vmap(grad))", "unexpected ')'", 10),
        ("vmap grad", "unexpected 'grad'", 5),
        ("vmap(export)", "does not compose", 5),
        ("grad(grad(grad(grad(grad))))", "at most 4 steps", 20),
    ],
)
def test_a_bad_expression_is_shown_with_its_place(text, words, place):
    with pytest.raises(OpmatrixError) as caught:
        transform_named(text)
    problem, shown, caret = str(caught.value).splitlines()
    assert words in problem
    assert (shown, caret) == (f"  {text}", " " * (2 + place) + "^")
