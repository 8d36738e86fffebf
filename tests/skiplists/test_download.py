"""`--download`, against servers on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from opmatrix.skiplists.download import _servers, download_checkout
from opmatrix.skiplists.locate import SIZE_LIMIT
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.github import Server
from tests.builders import catalog
from tests.skiplists.support import write_checkout

COMMIT = catalog([]).build.commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.requests.append((self.path, self.headers.get("Authorization")))
        path = server.root / url.path.removeprefix("/repos/pytorch/pytorch/contents/")
        raw = "raw" in self.headers["Accept"] and self.headers["User-Agent"].startswith("opmatrix/")
        usual = (200, {}, path.read_bytes()) if raw and url.query == f"ref={COMMIT}" and path.is_file() else None
        status, headers, body = server.fault(self.path) or usual or (404, {}, b"{}")
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def start(tmp_path):
    root, started = write_checkout(tmp_path / "upstream"), []
    (root / "docs/source/fft.rst").rename(root / "docs/source/fft.md")

    def start_server():
        server = HTTPServer(("127.0.0.1", 0), Handler)
        server.root, server.requests, server.fault = root, [], lambda path: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        started.append(server)
        return server

    yield start_server
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def server(start, monkeypatch):
    server = start()
    monkeypatch.setenv("GITHUB_API_URL", server.url)
    monkeypatch.setattr("opmatrix.system.github.time", SimpleNamespace(sleep=lambda seconds: None))
    return server


def test_it_fetches_once_and_names_files_by_the_commit(cli, small, server, tmp_path):
    command = ["report", *small, "--download", "--format", "json", "--cache-dir", tmp_path / "cache"]
    first = cli(*command)
    assert (first.exit_code, first.stderr) == (0, "")
    assert "xfail for add (pytorch-c0ffeec0ff/test/functorch/test_ops.py:8)" in first.stdout
    assert "public by docs" in first.stdout
    server.requests.clear()
    assert (cli(*command), server.requests) == (first, [])


def test_nothing_is_fetched_unasked(cli, small, server):
    assert (cli("summary", *small, "--evidence", "declared").exit_code, server.requests) == (0, [])


def test_a_damaged_missing_or_unwritable_cache_costs_time_only(cli, small, tmp_path):
    command = ["report", *small, "--download", "--format", "json"]
    expected = cli(*command, "--cache-dir", tmp_path / "cache")
    kept = tmp_path / "cache/pytorch" / COMMIT / "test/functorch/test_ops.py"
    kept.write_bytes(kept.read_bytes().replace(b"'add'", b"'mul'"))
    (tmp_path / "a file").touch()
    for options in (["--cache-dir", tmp_path / "cache"], ["--no-cache"], ["--cache-dir", tmp_path / "a file"]):
        assert cli(*command, *options) == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((404, {}, b""), "GITHUB_API_URL selects that server"),
        ((403, {"X-RateLimit-Remaining": "0"}, b""), "set GH_ENTERPRISE_TOKEN for a higher limit"),
        ((401, {}, b""), "Renew it, or unset it"),
        ((503, {}, b""), "test_vmap.py: GitHub answered 503"),
        ((200, {"Content-Length": 999}, b"class"), "cannot fetch test/functorch/test_vmap.py"),
        ((200, {"Content-Type": "text/html"}, b"<html>"), "sent a page in place of"),
        ((200, {}, b"#" * (SIZE_LIMIT + 1)), "larger than the limit of 4 MB"),
        ((302, {"Location": "test_vmap.py"}, b""), "in a circle"),
        ((302, {"Location": "ftp://127.0.0.1/x"}, b""), "not https"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::opmatrix.system.errors.OpmatrixWarning")
def test_a_failure_names_its_cause_and_keeps_nothing(server, tmp_path, fault, message):
    server.fault = lambda path: fault if "test_vmap.py" in path else None
    with pytest.raises(OpmatrixError, match=message):
        download_checkout(COMMIT, tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_a_server_error_is_tried_again(server, tmp_path):
    server.fault = lambda path: (502, {}, b"") if len(server.requests) == 2 else None
    with pytest.warns(UserWarning, match="answered 502"):
        assert (download_checkout(COMMIT, tmp_path / "cache") / "test/functorch/test_ops.py").is_file()


def test_after_an_enterprise_server_comes_github_com_without_the_token(monkeypatch):
    monkeypatch.setenv("GITHUB_API_URL", "https://git.example/api/v3")
    mirror, public = _servers()
    assert (mirror.host, public.api, public.token_variables) == ("git.example", "https://api.github.com", ())


def test_the_next_server_answers_for_one_that_lacks_pytorch(server, start, tmp_path, monkeypatch):
    public = start()
    servers = [Server(server.url, "git.example", ()), Server(public.url, "github.com", ())]
    monkeypatch.setattr("opmatrix.skiplists.download._servers", lambda: servers)
    server.fault = lambda path: (404, {}, b"")
    assert (download_checkout(COMMIT, tmp_path / "cache") / "version.txt").is_file()
    public.fault = server.fault
    with pytest.raises(OpmatrixError, match=r"github\.com has no .* built from a fork"):
        download_checkout(COMMIT, tmp_path / "other")


def test_the_token_does_not_follow_a_redirect_to_another_server(server, start, tmp_path, monkeypatch):
    other = start()
    server.fault = lambda path: (307, {"Location": other.url + path}, b"")
    monkeypatch.setenv("GH_TOKEN", "made-up")
    assert (download_checkout(COMMIT, tmp_path / "cache") / "version.txt").is_file()
    assert {token for _, token in server.requests} == {"Bearer made-up"}
    assert {token for _, token in other.requests} == {None}


def test_a_torch_without_a_commit_and_a_bad_address_send_nothing(server, tmp_path, monkeypatch):
    with pytest.raises(OpmatrixError, match="does not record its commit"):
        download_checkout("Unknown", tmp_path)
    monkeypatch.setenv("GITHUB_API_URL", server.url.replace("//", "//user:secret@"))
    with pytest.raises(OpmatrixError, match="without a password"):
        download_checkout(COMMIT, tmp_path)
    assert server.requests == []
