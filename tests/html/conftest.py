import shutil

import pytest

from opmatrix.cli.main import run
from opmatrix.model.causes import Cause
from opmatrix.model.records import Declaration, Failure, Measurement
from tests.builders import failed, opinfo, write_snapshot
from tests.html.sample import REASON, REPRO
from tests.tracker.support import missing

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        missing("the web page's tests need chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A page with a cell of every kind, written by the command."""
    folder = tmp_path_factory.mktemp("page")
    cells = {
        "cat": {},
        "concat": {},
        "nn.functional.gelu": {"jvp": failed("raises", "RuntimeError: no formula", ["aten::gelu_backward"], passed=2)},
        "bincount": {
            "fast_vmap": failed("fallback", "fell back", ["aten::bincount"]),
            "vjp": Measurement(not_differentiable=1),
        },
        "solve": {"jvp": failed("wrong_result", REASON, repro=REPRO), "vmap": failed()},
        "odd": {"vmap": failed()},
    }
    usage = {"cat": 100, "concat": 500, "nn.functional.gelu": 200, "bincount": 100, "solve": 50, "odd": 40, "bare": 10}
    xfail = Declaration("xfail", operator="cat", test="test_vjp", reason="An old decorator")
    opinfos = [opinfo(name, decorators=(xfail,) if name == "cat" else ()) for name in cells]
    write_snapshot(folder / "snapshot.json", cells, usage=usage, opinfos=opinfos)
    exemptions = f"""[[exempt]]
operators = ["odd", "solve"]
transforms = ["jvp"]
reason = '''{REASON}'''
link = 'https://example.invalid/"><b>'
"""
    (folder / "exemptions.toml").write_text(exemptions, encoding="utf-8")
    inputs = ["--snapshot", str(folder / "snapshot.json"), "--exemptions", str(folder / "exemptions.toml")]
    return _write_page(folder, "--ops", "*", *inputs)


def _write_page(folder, *flags):
    with pytest.raises(SystemExit, match="0"):
        run(["report", *map(str, flags), "-o", str(folder / "matrix.html")])
    return folder / "matrix.html"


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """One operator under one transform is selected. The others have known issues, polyfills and the like."""
    folder = tmp_path_factory.mktemp("narrow")
    zero = Failure(Cause.WRONG_RESULT, "0 instead of 3", "prod(x)", repro="edge()\n", trigger="zero", root="divides")
    sparse = Failure(Cause.RAISES, "RuntimeError: \x1b[31mno strides", "prod(x)", trigger="sparse")
    cells = {
        "cat": {},
        "prod": {"jvpjvp": Measurement(passed=3, edges=True, issues=(zero, sparse))},
        "cumprod": {"jvpjvp": Measurement(passed=3, edges=True, issues=(zero,))},
        "nn.LSTM": {"vmap": failed("raises", "RuntimeError: Batching rule not implemented for aten::lstm.input")},
        "nonzero": {"vmap": failed("raises", "RuntimeError: vmap: operators that can output dynamic shape")},
        "bessel": {"vjp": Measurement(not_differentiable=1, drops_derivative=True)},
        "excused": {"vmap": failed("raises", "RuntimeError: no rule", ["aten::hidden_kernel"])},
    }
    polyfilled = {"nn.LSTM": {"vmap": Measurement(passed=3, rules=("lstm",))}}
    write_snapshot(folder / "snapshot.json", cells, usage={"cat": 3, "prod": 1}, polyfilled=polyfilled)
    (folder / "own.toml").write_text(
        '[[exempt]]\noperators = ["excused"]\ntransforms = ["vmap"]\nreason = "We accept it."\n'
        '[[exempt]]\noperators = ["nonzero"]\ntransforms = ["vmap"]\nkind = "by_design"\nreason = "Shapes differ."\n',
        encoding="utf-8",
    )
    inputs = ["--snapshot", folder / "snapshot.json", "--exemptions", folder / "own.toml"]
    return _write_page(folder, "--ops", "cat", "--transforms", "vmap", *inputs)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return _write_page(tmp_path_factory.mktemp("shipped"), "--snapshot", "2.13.0", "--top", 10, "--transforms", "all")


@pytest.fixture
def visit(browser, report):
    """Opens a page offline. It must raise no error and ask for nothing but itself."""
    pages, trouble = [], []

    def open_page(fragment="", path=report, **options):
        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(30_000)
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or trouble.append(request.url))
        page.goto(path.as_uri() + fragment)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []
