"""Real architectures, against the installed torch's catalog."""

import os
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import opmatrix
from opmatrix.internals.tensors import tensors_in
from opmatrix.model.forms import parse_form, shipped_forms
from opmatrix.model.names import is_metadata
from opmatrix.model.snapshot import shipped_releases
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.rankings.sources import load_models_ranking
from opmatrix.tracer.database import read_usage
from opmatrix.tracer.modes import name_of
from tests.cases import models
from tests.usage.helpers import counts, notes
from tools import architectures

pytestmark = pytest.mark.filterwarnings("ignore:Threads that began", "ignore:.*no operator matches")


def workspace(*usage):
    return Workspace(Settings(usage=usage, cache_dir=Path(os.environ["OPMATRIX_CACHE_DIR"])))


def step(name, context):
    torch.manual_seed(0)
    model, args, kwargs = getattr(models, name)()
    with context:
        outputs = tensors_in(model(*args, **kwargs))
        outputs[0].sum().backward()
    return [*outputs, *model.buffers(), *(parameter.grad for parameter in model.parameters())]


class TensorCalls(TorchFunctionMode):
    """A second opinion on what a model calls."""

    def __init__(self):
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if tensors_in(result):
            self.calls[name_of(func)] += 1
        return result


@pytest.mark.parametrize("name", models.EXPECTED)
def test_results_are_unchanged_and_the_calls_have_rows(db, name):
    witness = TensorCalls()
    step(name, witness)
    plain, traced = step(name, torch.enable_grad()), step(name, opmatrix.trace(db, name, shapes=True))
    torch.testing.assert_close(traced, plain, rtol=0, atol=0)
    assert notes(db) == []
    assert Counter(counts(db)) >= witness.calls
    names = workspace().names
    assert sum(count for api, count in witness.calls.items() if names.resolve(api)) >= 0.99 * witness.calls.total()
    assert sum(workspace(str(db)).ranking.counts.values()) >= 0.99 * sum(counts(db).values())


def test_methods_dunders_and_in_place_calls_reach_their_opinfos(db):
    x = torch.ones(2, 2)
    with opmatrix.trace(db):
        torch.add(x, x), x.add(x), x + x, x.add_(x), x @ x, x == x, x**2, torch.mm(x, x), x.shape
        x += 1
    weighed = workspace(str(db))
    assert weighed.ranking.counts == {"add": 3, "add_": 2, "eq": 1, "matmul": 1, "mm": 1, "pow": 1}
    assert all(map(weighed.names.opinfos, weighed.ranking.counts))


def test_no_operator_with_an_opinfo_is_taken_for_metadata():
    names = workspace().names
    assert [row for row in names.rows if names.has_opinfo(row) and is_metadata(row)] == []


def test_the_shipped_ranking_is_broad_and_current():
    shipped = load_models_ranking().architectures
    assert len(shipped) >= 25
    assert {architecture.field for architecture in shipped.values()} == {
        "text",
        "vision",
        "speech",
        "recurrent",
        "diffusion",
    }
    top = workspace("models").ranking.top(30)
    assert {f"nn.functional.{name}" for name in ("gelu", "silu", "scaled_dot_product_attention")} <= set(top)


@pytest.mark.parametrize("polyfill", [False, True])
@pytest.mark.parametrize("release", shipped_releases())
def test_each_release_ships_the_verdicts_of_the_models_calls(release, polyfill):
    matrix = OperatorSet.from_settings(
        Settings(usage=("models",), top="500", snapshot=(release,), polyfill=polyfill)
    ).matrix()
    assert max(tally.usage_by_operator for tally in matrix.summary().values()) <= 0.05
    (indexing,) = (row for row in matrix.rows if row.name == "__getitem__")
    assert bool(indexing.cells["vmap"].verdict.support) == polyfill  # for a batch of masks
    assert sum(group.fraction for group in indexing.calls("vmap") if group.cell.verdict.support) > 0.9
    assert all(group.cell.verdict.support for group in indexing.calls("vmap") if group.call)


@pytest.mark.parametrize("name", ["llama", "gru"])
def test_the_shipped_ranking_is_what_its_command_measures(db, name):
    shipped, recipes = load_models_ranking(), architectures.recipes()
    assert list(shipped.architectures) == list(recipes)
    if any(version(library) != shipped.versions[library] for library in ("torch", "transformers")):
        pytest.skip(f"it was measured with {shipped.versions}")
    assert architectures.measure(recipes[name], db) == shipped.architectures[name]
    traced = {calls.signature: calls.count for calls in read_usage([db], forms=True).forms}
    assert traced == {
        parse_form(form.key).signature: form.calls[name] for form in shipped_forms() if name in form.calls
    }
