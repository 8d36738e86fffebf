"""Hosts and tokens are chosen by pure functions, so nothing is sent here."""

import os

import pytest

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.github import find_token
from opmatrix.tracker.publish import Address, choose_server, parse_address

ALL_TOKENS = {name: name for name in ("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a-b/c.d#12", ("", "a-b/c.d", 12)),
        (" a/b ", ("", "a/b", None)),
        ("https://github.com/a/b/issues/12", ("github.com", "a/b", 12)),
        ("HTTPS://www.GitHub.com/a/b/issues/12/?x=1#issuecomment-3", ("github.com", "a/b", 12)),
        ("github.com/a/b/issues/12", ("github.com", "a/b", 12)),
        ("https://git.example:8443/a/b/", ("git.example:8443", "a/b", None)),
    ],
)
def test_addresses(text, expected):
    assert parse_address(text) == Address(*expected)


@pytest.mark.parametrize(
    "text",
    ["12", "#12", "a/b#0", "a/b#x", "a/..#1", "a/b/c#1", "https://github.com/a/b/pull/3", "https://u:secret@h/a/b"],
)
def test_what_is_no_issue(text):
    with pytest.raises(OpmatrixError, match=r"names no issue|pull request") as error:
        parse_address(text)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "environment", "api", "token"),
    [
        ("a/b#1", {}, "https://api.github.com", "GH_TOKEN"),
        ("https://github.com/a/b/issues/1", {"GH_HOST": "git.example"}, "https://api.github.com", "GH_TOKEN"),
        ("https://acme.ghe.com/a/b/issues/1", {}, "https://api.acme.ghe.com", "GH_TOKEN"),
        ("http://git.example/a/b/issues/1", {}, "https://git.example/api/v3", "GH_ENTERPRISE_TOKEN"),
        ("a/b#1", {"GH_HOST": "git.example"}, "https://git.example/api/v3", "GH_ENTERPRISE_TOKEN"),
        (
            "a/b#1",
            {"GITHUB_API_URL": "https://git.example/api/v3/"},
            "https://git.example/api/v3",
            "GH_ENTERPRISE_TOKEN",
        ),
        ("github.com/a/b/issues/1", {"GITHUB_API_URL": "https://api.github.com"}, "https://api.github.com", "GH_TOKEN"),
    ],
)
def test_server_and_token(text, environment, api, token):
    server = choose_server(parse_address(text), environment)
    assert (server.api, find_token(server, ALL_TOKENS)) == (api, token)


def test_a_token_goes_only_to_a_server_that_is_meant_for_it():
    public, enterprise = {"GITHUB_TOKEN": "public"}, {"GH_ENTERPRISE_TOKEN": "enterprise"}
    assert find_token(choose_server(parse_address("https://git.example/a/b/issues/1"), {}), public) == ""
    assert find_token(choose_server(parse_address("a/b#1"), {}), enterprise) == ""
    in_actions = choose_server(parse_address("a/b#1"), {"GITHUB_API_URL": "https://git.example/api/v3"})
    assert find_token(in_actions, public) == "public"


def test_a_url_on_another_host_than_the_api():
    with pytest.raises(OpmatrixError, match=r"GITHUB_API_URL selects github\.com"):
        choose_server(parse_address("https://git.example/a/b/issues/1"), {"GITHUB_API_URL": "https://api.github.com"})


@pytest.mark.parametrize(
    "url", ["git.example", "http://git.example", "https://u:secret@git.example", "https://h:x", "https://["]
)
def test_bad_api_urls(url):
    with pytest.raises(OpmatrixError, match="must look like") as error:
        choose_server(parse_address("a/b#1"), {"GITHUB_API_URL": url})
    assert "secret" not in str(error.value)


def test_a_malformed_token_is_not_shown():
    with pytest.raises(OpmatrixError, match="GH_TOKEN holds") as error:
        find_token(choose_server(parse_address("a/b#1"), {}), {"GH_TOKEN": "secret\nmore"})
    assert "secret" not in str(error.value)


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for gh is a shell script")
@pytest.mark.parametrize(
    ("script", "token"), [('echo "$1-$2$3=$4"', "auth-token--hostname=git.example"), ("echo no; exit 1", "")]
)
def test_gh_is_asked_last(tmp_path, script, token):
    (tmp_path / "gh").write_text(f"#!/bin/sh\n{script}\n", encoding="ascii")
    (tmp_path / "gh").chmod(0o755)
    server = choose_server(parse_address("https://git.example/a/b/issues/1"), {})
    assert find_token(server, {"PATH": str(tmp_path)}) == token
    assert find_token(server, {"PATH": str(tmp_path), "GITHUB_ENTERPRISE_TOKEN": " set\n"}) == "set"
