"""Proxies and certificates. `git.example` is never looked up: a proxy on loopback leads to the test's own server."""

import base64
import select
import shutil
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import StreamRequestHandler, TCPServer

import pytest

from tests.tracker.github_server import GitHub
from tests.tracker.support import missing

REMOTE = "https://git.example/api/v3"


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    for name in ("https_proxy", "all_proxy", "no_proxy", "requests_ca_bundle", "curl_ca_bundle", "ssl_cert_file"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        missing("making a certificate needs openssl on PATH")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=git.example"
    names = "-addext subjectAltName=DNS:git.example,IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(f"{command} {names}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem"


@pytest.fixture
def secure(certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    server = GitHub(prefix="/api/v3", tls=context)
    server.add_issue("")
    monkeypatch.setenv("GITHUB_API_URL", server.url)
    yield server
    server.close()


def relay(connection, port):
    with socket.create_connection(("127.0.0.1", port)) as upstream:
        ends = {connection: upstream, upstream: connection}
        while (ready := select.select(list(ends), [], [], 5)[0]) and (data := ready[0].recv(65536)):
            ends[ready[0]].sendall(data)


@pytest.fixture
def proxy(secure, certificate, monkeypatch):
    class Tunnel(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            allowed = self.headers["Proxy-Authorization"] == server.password
            self.send_response(200 if allowed else 407)
            self.end_headers()
            if allowed:
                relay(self.connection, secure.port)

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Tunnel)
    server.password, server.address = None, f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    monkeypatch.setenv("HTTPS_PROXY", f"http://{server.address}")
    monkeypatch.setenv("GITHUB_API_URL", REMOTE)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    yield server
    server.shutdown()
    server.server_close()


def test_an_untrusted_certificate_is_final(issue, secure, waits):
    result = issue("o/r#1")
    assert (result.exit_code, waits, "SSL_CERT_FILE or REQUESTS_CA_BUNDLE" in result.stderr) == (2, [], True)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_bundle_makes_it_trusted(issue, secure, certificate, monkeypatch, variable, waits):
    monkeypatch.setenv(variable, str(certificate))
    assert issue("o/r#1", "--write").exit_code == 0
    monkeypatch.setenv(variable, str(certificate) + "x")
    assert f"{certificate}x. Set SSL_CERT_FILE" in issue("o/r#1").stderr
    monkeypatch.setenv(variable, __file__)
    assert ("to a PEM file" in issue("o/r#1").stderr, waits) == (True, [])


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_DIR"])
def test_a_folder_of_certificates(issue, secure, certificate, monkeypatch, tmp_path, variable):
    """SSL_CERT_DIR moves the system's own store, so it shows that the store is trusted by default."""
    shutil.copy(certificate, tmp_path)
    subprocess.run(["openssl", "rehash", tmp_path], check=True, capture_output=True)
    monkeypatch.setenv(variable, str(tmp_path))
    assert issue("o/r#1").exit_code == 0


def test_a_proxy_without_a_scheme(issue, proxy, secure, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    assert (issue("o/r#1").exit_code, secure.methods) == (0, ["GET"])


def test_a_proxy_with_a_password(issue, proxy, secure, monkeypatch, waits):
    proxy.password = "Basic " + base64.b64encode(b"me:se@cret").decode()
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{proxy.address}")
    refused = issue("o/r#1")
    assert ("wants a name and password" in refused.stderr, "secret" in refused.stderr, waits) == (True, False, [])
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:se%40cret@{proxy.address}")
    assert issue("o/r#1").exit_code == 0
    assert "proxy-authorization" not in secure.requests[0].headers


@pytest.mark.parametrize("value", ["ftp://me:secret@127.0.0.1:1", "http://me:secret@127.0.0.1:port", "http://"])
def test_a_proxy_that_cannot_be_used_is_named(issue, proxy, monkeypatch, waits, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    error = issue("o/r#1").stderr
    assert ("HTTPS_PROXY must look like" in error, "secret" in error, waits) == (True, False, [])


def test_a_socks_proxy(issue, proxy, secure, monkeypatch):
    class Socks(StreamRequestHandler):
        def handle(self):
            self.rfile.read(self.rfile.read(2)[1])  # the ways to log in
            self.wfile.write(b"\5\0")
            hosts.append(self.rfile.read(self.rfile.read(5)[4] + 2)[:-2])
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            relay(self.connection, secure.port)

    hosts = []
    with TCPServer(("127.0.0.1", 0), Socks) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.delenv("HTTPS_PROXY")
        monkeypatch.setenv("ALL_PROXY", f"socks5h://127.0.0.1:{server.server_address[1]}")
        assert (issue("o/r#1").exit_code, hosts) == (0, [b"git.example"])


def test_no_proxy_takes_a_port(issue, proxy, secure, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: look_up("127.0.0.1", *rest))
    monkeypatch.setenv("GITHUB_API_URL", f"https://git.example:{secure.port}/api/v3")
    proxy.password = "one that is never given"
    monkeypatch.setenv("NO_PROXY", "git.example:1")
    assert "wants a name and password" in issue("o/r#1").stderr
    monkeypatch.setenv("NO_PROXY", f"git.example:{secure.port}")
    assert issue("o/r#1").exit_code == 0


def test_netrc_does_not_replace_the_token(issue, secure, certificate, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret", encoding="utf-8")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert issue("o/r#1").exit_code == 0
    assert secure.requests[0].headers["authorization"].startswith("Bearer ")
