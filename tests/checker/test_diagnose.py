import functools
import json
import logging
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.utils.flop_counter import FlopCounterMode

import opmatrix
from opmatrix.checker import diagnose_call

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


def diagnosed(program, raises=None, **options):
    with opmatrix.diagnose(**{"fixes": False, **options}) as report:
        if raises:
            with pytest.raises(raises):
                program()
        else:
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
    assert diagnosed(lambda: jacrev(lambda a, b: steep(b) * a, argnums=0)(x, x.clone())).passed()
    assert diagnosed(lambda: vmap(nn.Dropout(), randomness="different")(X)).passed()
    assert diagnosed(lambda: vmap(lambda row, n: row * n.item(), (0, None))(X, x[0])).passed()
    assert not diagnosed(lambda: vmap(lambda row, n: row * n.item())(X, X[:, 0]), RuntimeError).passed()


def test_a_loop_pays_once_for_each_form(monkeypatch):
    judged = []
    check_call = diagnose_call.check_call
    monkeypatch.setattr(diagnose_call, "check_call", lambda *args, **kw: judged.append(1) or check_call(*args, **kw))

    def program():
        for size in range(1, 4):
            for function in (sine, steep):
                for dtype in (torch.float32, torch.float64):
                    grad(lambda row, step: function(row) * step)(x[:size].to(dtype), size)  # noqa: B023

    assert [call.outcome for call in diagnosed(program).calls] == ["works", "works", "wrong", "wrong"]
    assert len(judged) == 4


steps = 0


def test_the_program_notices_nothing(capsys, caplog):
    def program():
        global steps
        torch.manual_seed(0)
        random.seed(0)
        steps, history, local = 0, [], 0
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())

        def loss(parameters, buffers, batch):
            global steps
            nonlocal local
            steps, local = steps + 1, local + 2
            history.append(random.random())
            print("step", steps)
            logging.getLogger("program").warning("step %d", steps)
            return sine(functional_call(model, (parameters, buffers), (batch,)))

        gradients = [grad(loss)(parameters, buffers, X)["0.weight"].tolist() for _ in range(2)]
        logged = caplog.messages
        caplog.clear()
        statistics = model[1].running_mean.tolist()
        return gradients, statistics, steps, local, history, torch.rand(1).item(), capsys.readouterr(), logged

    plainly = program()
    with opmatrix.diagnose() as report:
        assert program() == plainly
    assert len(report.calls) == 1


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
    assert not any("entries.py" in str(frame.path) for frame in caught.traceback) or sys.version_info < (3, 11)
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


def test_a_call_that_check_cannot_take_still_shows_its_fallback(monkeypatch):
    def refuse(*args, **kwargs):
        raise opmatrix.OpmatrixError("it is too large.")

    monkeypatch.setattr(diagnose_call, "check_call", refuse)
    (call,) = diagnosed(lambda: vmap(lambda row: torch.bincount(row, minlength=2))((X > 0).long())).calls
    assert (call.outcome, call.compared_with, call.notes) == (
        "fallback",
        (),
        ("Its values were not compared: it is too large.",),
    )
    assert call.blockers[0].kernel == "aten::bincount"


def test_a_jacobian_that_is_too_large_is_judged_by_its_products(monkeypatch):
    monkeypatch.setattr("opmatrix.checker.captured.MAX_JACOBIAN", 2)
    (call,) = diagnosed(lambda: jacrev(TooSteep.apply)(x)).calls
    assert (call.outcome, call.notes[0].startswith("Only products")) == ("wrong", True)
    assert diagnosed(lambda: jacrev(lambda a, b: TooSteep.apply(b) * a, argnums=0)(x, x.clone())).passed()


def test_a_counter_of_work_counts_the_same():
    def flops():
        with FlopCounterMode(display=False) as counter:
            vmap(torch.mv, (None, 0))(X, X)
        return counter.get_total_flops()

    plainly = flops()
    with opmatrix.diagnose() as report:
        assert flops() == plainly > 0
    assert "not judged" in report.calls[0].notes[0]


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
    assert len(call["blockers"]) >= 3

    assert cli("diagnose", "--polyfill", "--strict", "slow.py").exit_code == 0


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("print('hello')", 0, "hello\n\n0 distinct torch.func calls"),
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


def test_a_program_that_ends_the_process_is_no_success(tmp_path):
    (tmp_path / "program.py").write_text("import os; os._exit(0)")
    run = subprocess.run(
        [sys.executable, "-m", "opmatrix", "diagnose", tmp_path / "program.py"], capture_output=True, text=True
    )
    assert (run.returncode, "the process ended" in run.stderr) == (2, True)
