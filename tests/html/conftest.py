import shutil

import pytest
from msgspec.structs import replace

from opmatrix.cli.main import run
from opmatrix.model.causes import Cause, Scope, Severity
from opmatrix.model.records import Declaration, Failure, Measurement
from opmatrix.model.snapshot import save_snapshot, upgraded
from opmatrix.model.transforms import TESTED_TRANSFORMS
from tests.builders import at_edges, failed, issue, opinfo, passed, snapshot, write_snapshot
from tests.html.sample import CONTROL_FLOW, IMMUTABLE, NO_FORMULA, REASON, REPRO
from tests.tracker.support import missing

_PROGRAMS = {"chromium": ["chromium", "chromium-browser", "google-chrome"], "firefox": ["firefox-esr", "firefox"]}
# Neither browser may look up a name or use a proxy, so nothing of theirs reaches the network.
_LAUNCH = {
    "chromium": {
        "args": [
            *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"),
            *("--disable-component-update", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
        ]
    },
    "firefox": {
        "channel": "moz-firefox",
        "firefox_user_prefs": {"network.dns.disabled": True, "network.proxy.type": 0},
    },
}


@pytest.fixture(scope="module", params=_PROGRAMS)
def browser(request):
    name = request.param
    program = next(filter(None, map(shutil.which, _PROGRAMS[name])), None)
    if program is None:
        missing(f"the web page's tests need {name} on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(executable_path=program, **_LAUNCH[name])
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    """The tests take turns in one tab, since Firefox needs a second to open another."""
    return browser.new_page(offline=True)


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
        run(["report", *map(str, flags), "--usage", "github", "-o", str(folder / "matrix.html")])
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


@pytest.fixture(scope="module")
def scoped_snapshot(tmp_path_factory):
    """Failures with a scope, a condition, a severity and a fix, and two code patterns."""

    def no(cause, scope, message="RuntimeError: no", **fields):
        return failed(cause, message, passed=int(scope != "always"), scope=Scope(scope), **fields)

    smoothing = no("raises", "corner", when="`label_smoothing` is set", root="masked_fill_")
    loop = no("fallback", "always", "fell back", kernels=["aten::slow"], kernel="aten::slow")
    autocast = issue(
        trigger="autocast", scope=Scope.CORNER, severity=Severity.DTYPE, root="autocast", when="autocast is on"
    )
    at_zero = issue(scope=Scope.CORNER, severity=Severity.VALUE, root="divides", when="`input` holds a zero")
    cells = {
        "add": {"vmap": at_edges(autocast)},
        "nn.functional.cross_entropy": {"vmap": smoothing, "fast_vmap": smoothing},
        "nn.functional.scaled_dot_product_attention": {"jvp": no("raises", "always", NO_FORMULA), "fast_vmap": loop},
        "nn.functional.mse_loss": {"jvpvjp": no("raises", "common", IMMUTABLE, when="`target` is a constant")},
        "nn.functional.gelu": {},
        "nn.functional.glu": {"jvpvjp": no("raises", "always", kernels=["aten::glu_jvp"])},
        "prod": {"jvp": at_edges(at_zero)},
        "triangular_solve": {"jvp": no("wrong_result", "common", "off by 2", severity=Severity.VALUE, fixed_in="2.16.0", when="`transpose` is set")},
        "polar": {"vjp": no("wrong_result", "corner", "off by 1", severity=Severity.VALUE, autograd=True, when="`abs` is negative")},
    }  # fmt: skip
    branches = no("raises", "always", CONTROL_FLOW)
    patterns = {name: dict.fromkeys(TESTED_TRANSFORMS, passed()) for name in ("if tensor", "one_hot(labels)")}
    patterns["if tensor"] |= {"vmap": branches, "fast_vmap": branches}
    polyfilled = {
        "nn.functional.scaled_dot_product_attention": {"jvp": passed(rules=("attention",))},
        "if tensor": dict.fromkeys(["vmap", "fast_vmap"], passed(rules=("split",))),
    }
    usage = {name: 100 - 10 * rank for rank, name in enumerate(cells)}
    path = tmp_path_factory.mktemp("scoped") / "snapshot.json"
    save_snapshot(replace(snapshot(cells, usage, polyfilled=polyfilled), patterns=upgraded(patterns)), path)
    return path


@pytest.fixture(scope="module")
def scoped(scoped_snapshot):
    return _write_page(scoped_snapshot.parent, "--snapshot", scoped_snapshot, "--top", 9)


@pytest.fixture(scope="module")
def with_polyfill(scoped_snapshot, tmp_path_factory):
    return _write_page(tmp_path_factory.mktemp("polyfill"), "--snapshot", scoped_snapshot, "--polyfill")


@pytest.fixture
def visit(browser, tab, report):
    """Opens a page offline. It must raise no error and ask for nothing but itself.

    `options` are those of a new tab, such as `color_scheme`. Playwright can emulate them in Chromium only.
    """
    trouble, own_tabs = [], []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: message.type == "error" and trouble.append(message.text),
        "request": lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url),
    }

    def listen(page):
        for event, listener in listeners.items():
            page.on(event, listener)
        return page

    def open_page(fragment="", path=report, size=(1280, 720), **options):
        if options:
            own_tabs.append(listen(browser.new_page(offline=True, **options)))
        page = own_tabs[-1] if options else tab
        page.set_default_timeout(30_000)
        page.goto("about:blank")  # Otherwise a new fragment would not load the page again.
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.goto(path.as_uri() + fragment)
        return page

    listen(tab)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    for page in own_tabs:
        page.close()
    assert trouble == []
