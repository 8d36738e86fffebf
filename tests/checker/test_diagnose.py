import contextlib
import functools
import json
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import opmatrix
from opmatrix.cli import user_code
from opmatrix.model.transforms import composition
from opmatrix.system.package import DATA
from tests.checker.parts import OldStyleSquare, custom

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
x = X[0].clone()
SLOW_SCRIPT = Path(__file__).parents[1] / "cases" / "slow_script.py"


def sine(row):
    return row.sin().sum()


def with_extra(row):
    return sine(row), {"largest": row.argmax()}


def product(weights, row, scale=1.0):
    return sine((weights["matrix"] @ row + weights["bias"][0]) * scale)


class TooSteep(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(row):
        return row * row

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, upstream):
        return 6 * upstream * ctx.saved_tensors[0]


def steep(row):
    return TooSteep.apply(row).sum()


WEIGHTS = {"matrix": X[:3], "bias": [x]}
composed_earlier = vmap(grad(sine))


def is_judged_right(program):
    (call,) = diagnosed(program).calls
    return call.outcome == "works" and bool(call.compared_with)


def diagnosed(program, raises=None, **options):
    ending = pytest.raises(raises) if raises else contextlib.nullcontext()
    with ending, opmatrix.diagnose(**{"fixes": False, **options}) as report:
        program()
    return report


@pytest.mark.parametrize(
    ("transform", "program"),
    [
        ("vmap", lambda: torch.vmap(sine, in_dims=1, chunk_size=2)(X)),
        ("vmap(grad)", lambda: composed_earlier(X)),
        ("vmap(grad)", lambda: vmap(lambda row: row - grad(sine)(row))(X)),
        ("vmap(grad)", lambda: vmap(grad(product), (None, 0))(WEIGHTS, X, scale=2.0)),
        ("vmap(grad)", lambda: vmap(functools.partial(grad(product), WEIGHTS))(X)),
        ("vmap(grad_and_value)", lambda: vmap(grad_and_value(with_extra, has_aux=True))(X)),
        ("vmap(vmap)", lambda: vmap(vmap(torch.dot, (None, 0)), (0, None))(X, X)),
        ("grad", lambda: grad(product, argnums=(0, 1))(WEIGHTS, x)),
        ("jacrev", lambda: jacrev(with_extra, has_aux=True, chunk_size=1)(x)),
        ("jacfwd", lambda: jacfwd(product, argnums=1)(WEIGHTS, x)),
        ("jacfwd(jacrev)", lambda: jacfwd(jacrev(product, argnums=0), argnums=1)(WEIGHTS, x)),
        ("vmap(hessian)", lambda: vmap(hessian(sine))(X)),
        ("hessian", lambda: hessian(torch.sin)(x)),
        ("jvp(grad)", lambda: jvp(grad(sine), (x,), (x,))),
        ("vjp", lambda: vjp(torch.mul, x, x)[1](x)),
        ("linearize", lambda: linearize(torch.sin, x)[1](x)),
    ],
)
def test_each_way_of_calling_is_one_call_that_was_compared(transform, program):
    (call,) = diagnosed(program).calls
    assert (call.transform, call.outcome) == (transform, "works")
    assert call.where.endswith(f"test_diagnose.py:{program.__code__.co_firstlineno}")
    assert call.compared_with


@pytest.mark.parametrize(
    "program",
    [
        lambda: grad(steep)(x),
        lambda: vmap(grad(steep))(X),
        lambda: vmap(lambda row: row - grad(steep)(row))(X),
        lambda: jacrev(lambda a, b: steep(b) * a, argnums=1)(x, x.clone()),
    ],
)
def test_a_silently_wrong_result(program):
    report = diagnosed(program)
    (call,) = report.calls
    assert (call.outcome, report.passed()) == ("wrong", False)
    assert "TooSteep.apply" in call.blockers[0].source


def test_the_program_s_own_options_count():
    assert is_judged_right(lambda: jacrev(lambda a, b: steep(b) * a, argnums=0)(x, x.clone()))
    assert "random" in diagnosed(lambda: vmap(nn.Dropout(), randomness="different")(X)).calls[0].notes[0]
    assert is_judged_right(lambda: vmap(lambda row, n: row * n.item(), (0, None))(X, x[0]))
    assert not diagnosed(lambda: vmap(lambda row, n: row * n.item())(X, X[:, 0]), RuntimeError).passed()


def test_a_loop_is_listed_once_for_each_form():
    def program():
        for size in range(1, 4):
            for function in (sine, steep):
                for dtype in (torch.float32, torch.float64):
                    grad(lambda row, step: function(row) * step)(x[:size].to(dtype), size)  # noqa: B023

    assert [call.outcome for call in diagnosed(program).calls] == ["works", "works", "wrong", "wrong"]


def test_an_error_leaves_the_block_and_the_report_has_the_blockers_behind_it():
    def noisy(row):
        row = row * row.sum().item()
        return nn.functional.dropout(row)

    with pytest.raises(RuntimeError, match="item") as caught, opmatrix.diagnose() as report:
        vmap(noisy)(X)
    blockers = report.calls[0].blockers
    assert [(blocker.cause, blocker.evidence) for blocker in blockers] == [
        ("data_dependent", "observed"),
        ("randomness", "predicted"),
    ]
    assert all(blocker.advice for blocker in blockers)
    assert "was run again" in report.calls[0].notes[0]
    assert not any("checker/watching" in str(frame.path) for frame in caught.traceback) or sys.version_info < (3, 11)
    vmap(sine)(X)
    assert len(report.calls) == 1


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        (lambda: grad(torch.sin)(x), "Reduce the result"),
        (lambda: vmap(torch.add)(X, x), "in_dims"),
        (lambda: vmap(lambda row: (row, None))(X), "Return only the tensors"),
        (lambda: jacrev(torch.sin)(x * 1j), "view_as_real"),
        (lambda: jvp(torch.sin, x, x), "tuples"),
    ],
)
def test_a_call_that_is_misused(program, advice):
    (call,) = diagnosed(program, (RuntimeError, ValueError)).calls
    assert call.outcome == "raises"
    assert advice in " ".join(call.blockers[0].advice)


def test_an_error_in_a_later_step():
    def program():
        for matrix in (torch.eye(2), torch.zeros(2, 2)):
            vmap(torch.linalg.inv)(matrix[None])

    (call,) = diagnosed(program, RuntimeError).calls
    assert (call.outcome, "singular" in call.blockers[0].message) == ("raises", True)


def test_a_jacobian_that_is_too_large_is_judged_by_its_products(monkeypatch):
    monkeypatch.setattr("opmatrix.checker.diagnose.MAX_JACOBIAN", 2)
    (call,) = diagnosed(lambda: jacrev(TooSteep.apply)(x)).calls
    assert (call.outcome, call.notes[0].startswith("Only products")) == ("wrong", True)
    assert is_judged_right(lambda: jacrev(lambda a, b: TooSteep.apply(b) * a, argnums=0)(x, x.clone()))


def test_compiled_calls_run_and_the_report_says_that_it_lacks_them():
    with opmatrix.diagnose() as report:
        result = torch.compile(vmap(grad(sine)), backend="eager", fullgraph=True)(X)
    torch.testing.assert_close(result, X.cos())
    assert (report.calls, "torch.compile" in report.notes[0]) == ([], True)


def test_threads_and_nested_blocks():
    with opmatrix.diagnose() as outer, opmatrix.diagnose() as inner:
        thread = threading.Thread(target=lambda: composed_earlier(X))
        thread.start()
        thread.join()
    assert [call.transform for call in outer.calls] == [call.transform for call in inner.calls] == ["vmap(grad)"]
    assert outer.calls[0].compared_with == inner.calls[0].compared_with == ("a loop",)


@pytest.mark.torch_release("2.13.0")
def test_the_slow_script(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SLOW_SCRIPT, "slow.py")
    result = cli("diagnose", "--strict", "-o", "report.json", "slow.py")
    assert (result.exit_code, result.stdout) == (1, "done 16\n")
    (call,) = json.loads(Path("report.json").read_text())["calls"]
    assert (call["transform"], call["where"], call["outcome"]) == ("vmap(grad)", "slow.py:27", "fallback")
    assert {blocker["module"] for blocker in call["blockers"]} == {"net.encoder.self_attn", "net.memory"}
    assert {blocker["where"] for blocker in call["blockers"]} == {"slow.py:17"}
    assert call["fixes"][0]["outcomes"] == {"vmap(grad)": "works"}

    result = cli("diagnose", "--no-fixes", "--format", "json", "-m", "slow", "--raise")
    (call,) = json.loads(result.stdout)["calls"]
    assert (result.exit_code, call["outcome"], call["blockers"][0]["where"]) == (1, "raises", "slow.py:19")
    assert (len(call["blockers"]) >= 3, call["fixes"]) == (True, [])

    assert cli("diagnose", "--polyfill", "--strict", "slow.py").exit_code == 0


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("print('hello')", 0, "No torch.func call was seen"),
        ("import torch; torch.vmap(torch.sin)(torch.ones(2)); 1 / 0", 2, "no torch.func call is to blame"),
        ("raise SystemExit(3)", 2, "exit status 3"),
        ("raise KeyboardInterrupt", 130, "0 distinct"),
    ],
)
def test_exit_statuses(cli, tmp_path, code, status, said):
    (tmp_path / "program.py").write_text(code)
    result = cli("diagnose", tmp_path / "program.py")
    assert result.exit_code == status
    assert said in result.stdout + result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX's ways to end a process")
@pytest.mark.parametrize(
    ("ending", "message"), [("os._exit(0)", "exit status 0.*Remove the call"), ("os.kill(os.getpid(), 9)", "memory")]
)
def test_a_child_that_ends_suddenly_is_no_success(monkeypatch, ending, message):
    monkeypatch.setattr(user_code, "_START", f"import os; {ending}")
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    with pytest.raises(opmatrix.OpmatrixError, match=message):
        user_code._run_child()


def test_a_crash_on_windows_is_not_taken_for_an_exit():
    message = user_code._sudden_end(0xC0000005, "while running train.py")
    assert ("0xC0000005" in message, "Remove the call" in message) == (True, False)


def test_the_command_waits_for_the_program_s_threads(tmp_path):
    code = """
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(int)  # left idle

        def late():
            threading.main_thread().join()
            print(torch.vmap(torch.sin)(torch.zeros(1)))

        threading.Thread(target=late).start()
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "-m", "opmatrix", "diagnose", tmp_path / "program.py"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stdout.startswith("tensor([0.])\n\n1 distinct")) == (0, True), run.stderr


def distances(points):
    return torch.cdist(points, X + 1).sum()


def through_every_transform():
    """Each name that `diagnose` can show, on a function that has no forward mode and no second derivative."""
    wrappers = {"grad": grad, "grad_and_value": grad_and_value, "jacrev": jacrev, "jacfwd": jacfwd, "hessian": hessian}
    noisy = lambda points: distances(points) + torch.rand(())  # noqa: E731
    for name, wrap in wrappers.items():
        yield composition(["vmap", name]), lambda wrap=wrap: vmap(wrap(noisy))(X[None])
    yield "hessian", lambda: hessian(torch.det)(torch.eye(2, dtype=torch.float64))
    yield "jacfwd(jacrev)", lambda: jacfwd(jacrev(distances))(X)
    yield "jacrev(jacrev)", lambda: jacrev(jacrev(distances))(X)
    yield "jvp(grad)", lambda: jvp(grad(distances), (X,), (X,))
    yield "vjp(grad)", lambda: vjp(grad(distances), X)
    yield "linearize", lambda: linearize(distances, X)
    yield "vmap(vmap)", lambda: vmap(vmap(nn.Dropout()))(X)


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize(("name", "program"), list(through_every_transform()))
def test_every_name_with_a_fix_in_every_format(name, program):
    with contextlib.suppress(RuntimeError), opmatrix.diagnose() as report:
        program()
    (call,) = report.calls
    assert (call.transform, call.fixes[0].mends) == (name, (name,))
    for page in (str(report), report.to_markdown(), report._repr_html_()):
        assert f"{name} ({call.outcome} -" in page.replace("\\", "")
    jsonschema.validate(json.loads(report.to_json()), json.loads((DATA / "schemas/diagnose.schema.json").read_bytes()))


@pytest.mark.torch_release("2.13.0")
def test_vmap_over_a_pullback():
    _, pullback = vjp(lambda points: torch.cdist(points, X + 1), X)
    (call,) = diagnosed(lambda: vmap(pullback)(torch.randn(3, 4, 4))).calls
    assert call.outcome == "wrong"


@pytest.mark.torch_release("2.13.0")
def test_weights_that_functional_call_leaves_in_the_model():
    block = nn.Linear(3, 3)
    model = nn.Sequential(block, nn.Tanh(), block)
    assert "registered as 0 and as 2" in opmatrix.check(model, X, transforms="grad").notes[0]
    weights = {name: weight.detach() + 1 for name, weight in model.named_parameters()}
    (call,) = diagnosed(lambda: grad(lambda weights: functional_call(model, weights, (X,)).sum())(weights)).calls
    assert (call.outcome, call.blockers[0].operator) == ("wrong", "func.functional_call")
    assert "0.weight" in call.blockers[0].message and "functional_call(model" in call.blockers[0].source


def test_a_gradient_that_is_zero_for_every_parameter():
    model = nn.Linear(3, 3)
    weights = dict(model.named_parameters())
    (unused,) = diagnosed(lambda: vmap(grad(lambda weights, row: sine(model(row))), (None, 0))(weights, X)).calls
    (used,) = diagnosed(lambda: grad(lambda weights: sine(functional_call(model, weights, x)))(weights)).calls
    assert ("exactly zero" in unused.notes[0], used.notes) == (True, ())
    assert "exactly zero" in opmatrix.check(lambda row: row.round(), X, transforms="grad")["grad"].notes[-1]


def hooked():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    model[1].register_full_backward_hook(lambda *_: None)
    vmap(jacrev(model))(X)


def masked(weight, row):
    hidden = weight @ row
    hidden[hidden < 0] = 0.1 * hidden[hidden < 0]
    return hidden


def only_ranks(row):
    nearest = torch.special.zeta(row.abs() + 2, 2.0).argsort()  # no gradient goes through it
    return OldStyleSquare.apply(row)[nearest].sum()


def solver(row):
    for _ in range(3):
        if row.abs().max() > 0.1:
            row = row / 2
        row = row * float(row.norm() > 0)
    return row


@pytest.mark.parametrize(
    ("program", "topic", "lines"),
    [
        (hooked, "backward_hook", 1),
        (lambda: checkpoint(grad(sine), x.clone().requires_grad_(), use_reentrant=False), "checkpoint_around", 1),
        (lambda: vmap(jacrev(jacrev(masked, 1), 0), (None, 0))(X, X), "dynamic_shape", 1),
        (lambda: grad(only_ranks)(x), "autograd_function", 1),
        (lambda: vmap(solver)(X), "branch", 2),
    ],
)
def test_one_cause_is_one_blocker_with_its_lines(program, topic, lines):
    (call,) = diagnosed(program, RuntimeError).calls
    assert [(blocker.topic, len(blocker.lines)) for blocker in call.blockers] == [(topic, lines)]


def test_a_call_that_is_not_judged_says_why(monkeypatch):
    def fail(*args, **kwargs):
        raise NotImplementedError

    monkeypatch.setattr("opmatrix.checker.preflight.why_not", fail)
    (note,) = diagnosed(lambda: grad(sine)(x)).calls[0].notes
    assert note.startswith("It was not judged: NotImplementedError, in fail at ")


def with_duals(function):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(X, X)))


def with_batched_gradients():
    leaf = x.clone().requires_grad_()
    torch.autograd.grad(leaf.sin(), leaf, X, is_grads_batched=True)


@pytest.mark.parametrize(
    ("name", "program", "raises"),
    [
        ("autograd.functional.jacobian", lambda: jacobian(torch.sin, x, vectorize=True), None),
        ("autograd.functional.jacobian", lambda: jacobian(torch.sin, x, vectorize=True, strategy="forward-mode"), None),
        ("autograd.grad", with_batched_gradients, None),
        ("autograd.forward_ad", lambda: with_duals(sine), None),
        ("autograd.forward_ad", lambda: with_duals(lambda rows: torch.special.zeta(rows, 2.0)), RuntimeError),
    ],
)
def test_the_older_ways_of_torch_autograd_are_listed(name, program, raises):
    (call,) = diagnosed(program, raises).calls
    assert (call.transform, "test_diagnose.py" in call.where) == (name, True)
    assert call.outcome == "raises" if raises else "not judged" in call.notes[0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_chunk_vmap():
    (call,) = diagnosed(lambda: torch._functorch.apis.chunk_vmap(grad(steep), chunks=2)(X)).calls
    assert (call.transform, call.outcome) == ("vmap(grad)", "wrong")


def test_a_claim_to_be_compiling_is_not_believed(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    report = diagnosed(lambda: vmap(sine)(X))
    assert (report.notes, report.calls[0].compared_with) == ([], ("a loop",))


def test_a_call_in_a_backward_pass_on_another_thread():
    def in_thread(gradient, row):
        with ThreadPoolExecutor(1) as pool:
            return gradient * pool.submit(lambda: grad(steep)(row.detach())).result()

    (call,) = diagnosed(lambda: custom(torch.square, in_thread)(x.clone().requires_grad_()).sum().backward()).calls
    assert call.outcome == "wrong"


@pytest.mark.torch_release("2.13.0")
def test_a_call_is_judged_with_the_rules_and_switches_that_it_had():
    def attend(query):
        return nn.functional.scaled_dot_product_attention(query, query, query)

    heads = torch.randn(2, 1, 1, 3, 4)
    with opmatrix.diagnose(fixes=False) as report:
        jacrev(attend)(heads[0])
        with opmatrix.polyfill():
            jacrev(attend)(heads[0])
        with sdpa_kernel(SDPBackend.MATH):
            jacrev(attend)(heads[0])
        jacrev(sdpa_kernel(SDPBackend.MATH)(attend))(heads[0])
    with opmatrix.polyfill():
        assert [call.outcome for call in report.calls] == ["fallback", "works", "works", "works"]


class SteepInTheOldStyle(OldStyleSquare):
    @staticmethod
    def backward(ctx, upstream):
        return 6 * upstream * ctx.saved_tensors[0]


@pytest.mark.parametrize(("function", "outcome"), [(OldStyleSquare, "works"), (SteepInTheOldStyle, "wrong")])
def test_a_function_that_the_polyfill_adapts_is_judged(function, outcome):
    (call,) = diagnosed(lambda: vmap(grad(lambda row: function.apply(row).sum()))(X), polyfill=True).calls
    assert (call.outcome, bool(call.compared_with or call.blockers)) == (outcome, True)


@pytest.mark.torch_release("2.13.0")
def test_a_nan_from_a_transform_inside_the_function():
    matrices = torch.eye(2, dtype=torch.float64).repeat(2, 1, 1)
    (call,) = diagnosed(lambda: vmap(lambda matrix: hessian(torch.det)(matrix).sum())(matrices)).calls
    assert (call.transform, call.outcome, call.blockers[0].operator) == ("vmap(hessian)", "wrong", "det")


def test_the_report_fills_as_the_block_runs():
    with opmatrix.diagnose(fixes=False) as report:
        grad(steep)(x)
        assert [call.outcome for call in report.calls] == ["wrong"]
        grad(sine)(x)
    assert [call["outcome"] for call in json.loads(report.to_json())["calls"]] == ["wrong", "works"]
