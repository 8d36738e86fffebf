"""The command against a server, over real HTTP."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from expecttest import assert_expected_inline

from tests.tracker.github_server import DROP, TOKEN, GitHub, Request
from tests.tracker.support import edit, item, missing

SECONDARY = "You have exceeded a secondary rate limit."


@pytest.fixture
def tracker(github):
    return github.add_issue("Help is welcome.")


def test_the_description_catches_wrong_requests_and_replies(description, tracker):
    if description is None:
        missing("set OPMATRIX_TEST_OPENAPI to api.github.com.json from npm's @octokit/openapi, to check exchanges")

    def problems(method="PATCH", path="/repos/o/r/issues/1", sent=None, status=200, reply=tracker):
        return description.problems(Request(method, path, {}, {}, sent), status, reply)

    assert problems(sent={"body": "text"}) == []
    assert problems(sent={"body": 3})
    assert problems(sent={"text": "misnamed"})
    assert problems(method="PUT")
    assert problems(status=201)
    assert problems(reply={**tracker, "number": None})
    assert problems("POST", "/repos/o/r/issues", {"body": "no title"}, 201)


def test_without_write_it_prints_the_diff_and_only_reads(issue, github, tracker):
    result = issue("o/r#1", "--comment")
    assert result.exit_code == 0
    assert "\n+- [ ] `sort`" in result.stdout
    assert "Nothing was written; add --write." in result.stderr
    assert github.methods == ["GET"]


def test_write_reads_again_and_sends_only_the_body(issue, github, tracker):
    assert issue("https://github.com/o/r/issues/1#issuecomment-5", "--write").exit_code == 0
    assert github.methods == ["GET", "GET", "PATCH"]
    assert list(github.requests[-1].json) == ["body"]
    assert tracker["body"].startswith("Help is welcome.\n\n<!-- opmatrix:begin")


@pytest.mark.parametrize("web_edit", [lambda body: body, lambda body: body.replace("\n", "\r\n").rstrip()])
def test_a_second_run_sends_no_write(issue, github, tracker, web_edit):
    issue("o/r#1", "--write")
    tracker["body"] = web_edit(tracker["body"])
    github.requests.clear()
    assert issue("o/r#1", "--write", "--comment") == (0, "", "o/r#1 is up to date.\n")
    assert github.methods == ["GET"]


@pytest.mark.parametrize("absent", [False, True])
def test_a_null_or_absent_body(issue, github, absent):
    tracker = github.add_issue(None)
    if absent:
        del tracker["body"]
    assert issue("o/r#1", "--write").exit_code == 0
    assert tracker["body"].startswith("<!-- opmatrix:begin")


def test_the_comment_says_what_changed(issue, github, tracker, waits):
    issue("o/r#1", "--write")
    assert issue("o/r#1", "--write", "--comment", release=1).exit_code == 0
    [(_, comment)] = github.comments
    assert_expected_inline(
        comment.rpartition("\n<!--")[0].replace("\N{EM DASH}", "--"),
        """\
The list now describes torch 2.99.0 on cpu, after torch 2.98.0 on cpu.

**Regressed** (1)

- `cat` raises under `vmap`

**Fixed** (1)

- `sort` under `vmap`
""",
    )
    assert (waits, "unposted" in tracker["body"]) == ([1, 1], False)


def test_no_comment_when_no_cell_changed(issue, github, tracker):
    issue("o/r#1", "--write")
    tracker["body"] = edit(tracker["body"], "sort", lambda line: line.replace("[ ]", "[x]"))
    result = issue("o/r#1", "--write", "--comment")
    assert "1 item ticked by hand" in result.stderr
    assert "so there is no comment" in result.stderr
    assert github.comments == []


def test_an_edit_between_the_reads_is_merged(issue, github, tracker):
    issue("o/r#1", "--write")
    github.requests.clear()
    github.inject("GET", then=lambda: tracker.update(body=edit(tracker["body"], "sort", lambda line: line + " @me")))
    result = issue("o/r#1", "--write", release=1)
    assert item(tracker["body"], "sort").startswith("- [x]")
    assert item(tracker["body"], "sort").endswith(" @me")
    assert "@me" in result.stdout
    assert github.methods == ["GET", "GET", "GET", "PATCH"]


def test_an_edit_during_a_wait_is_merged(issue, github, tracker):
    github.inject("PATCH", 429, headers={"Retry-After": 30}, then=lambda: tracker.update(body="Rewritten."))
    assert issue("o/r#1", "--write").exit_code == 0
    assert tracker["body"].startswith("Rewritten.\n\n<!--")


def test_a_body_that_never_settles_is_left_alone(issue, github, tracker):
    github.inject("GET", times=50, then=lambda: tracker.update(body=tracker["body"] + "!"))
    result = issue("o/r#1", "--write")
    assert (result.exit_code, "keeps changing" in result.stderr, "PATCH" in github.methods) == (2, True, False)


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize("method", ["GET", "PATCH", "POST"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"headers": {"Retry-After": 7, "X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 1500}}, [7, 7]),
        ({"headers": {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 1040}}, [41, 41]),
        ({"message": SECONDARY, "headers": {"X-RateLimit-Remaining": 12, "X-RateLimit-Reset": 1040}}, [60, 120]),
    ],
)
def test_rate_limits_are_waited_out(issue, github, tracker, waits, status, method, fault, expected):
    github.inject(method, status, times=2, **fault)
    result = issue("o/r#1", "--write", "--comment")
    assert (result.exit_code, "rate limit" in result.stderr, len(github.comments)) == (0, True, 1)
    assert [wait for wait in waits if wait > 1] == expected


@pytest.mark.parametrize("method", ["GET", "PATCH"])
def test_tries_are_bounded(issue, github, tracker, method):
    github.inject(method, 403, times=50, message=SECONDARY)
    result = issue("o/r#1", "--write")
    assert (result.exit_code, github.methods.count(method)) == (2, 5)
    assert "Run again later" in result.stderr


def test_a_long_wait_is_refused_unless_allowed(issue, github, tracker, waits):
    github.inject("GET", 403, times=2, headers={"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 4000})
    assert "--max-wait" in issue("o/r#1").stderr
    assert waits == []
    assert issue("o/r#1", "--max-wait", 3600).exit_code == 0
    assert waits == [3001]


@pytest.mark.parametrize(
    ("method", "status", "message", "remedy"),
    [
        ("PATCH", 403, "Resource not accessible by integration", "issues: write"),
        ("GET", 404, "Not Found", "the token can see"),
        ("GET", 410, "This issue was deleted", "--create"),
        ("GET", 401, f"Bad credentials: {TOKEN}\x1b[2J", "Renew it"),
    ],
)
def test_refusals_are_explained_and_not_retried(issue, github, tracker, waits, method, status, message, remedy):
    github.inject(method, status, message=message)
    result = issue("o/r#1", "--write")
    assert (result.exit_code, waits, tracker["body"]) == (2, [], "Help is welcome.")
    assert all(part in result.stderr for part in (str(status), message[:15], remedy))
    assert "\x1b" not in result.stderr


def test_a_body_that_the_server_finds_too_long(issue, github):
    github.add_issue("x" * 65_000)
    result = issue("o/r#1", "--write", "--limit", 0)
    assert (result.exit_code, "body is too long). Pass a lower --limit" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "fault", [{"status": 502}, {"status": DROP}, {"status": 200, "raw": b'{"num', "headers": {"Content-Length": 99}}]
)
def test_a_failed_read_is_tried_again(issue, github, tracker, waits, fault):
    github.inject("GET", times=2, **fault)
    assert issue("o/r#1").exit_code == 0
    assert waits == [1, 2]


@pytest.mark.parametrize("takes_effect", [False, True])
def test_a_patch_in_doubt_is_checked_by_reading(issue, github, tracker, takes_effect):
    github.inject("PATCH", 503, takes_effect=takes_effect)
    assert issue("o/r#1", "--write", "--comment").exit_code == 0
    assert github.methods.count("PATCH") == (2 if takes_effect else 3)  # the last drops the comment from the body
    assert (tracker["body"].count("opmatrix:begin"), len(github.comments)) == (1, 1)


@pytest.mark.parametrize("status", [502, DROP])
def test_an_issue_in_doubt_is_never_opened_again(issue, github, status):
    arguments = ("o/r", "--create")
    github.inject("POST", status, takes_effect=True)
    result = issue(*arguments, "--write")
    assert (result.exit_code, "may have been created" in result.stderr) == (2, True)
    assert issue(*arguments, "--write").exit_code == 0
    assert github.methods.count("POST") == 1


@pytest.mark.parametrize(("status", "arrived"), [(502, False), (502, True), (DROP, True), (403, False)])
@pytest.mark.parametrize("flags", [(), ("--comment",)])
def test_the_next_run_posts_a_failed_comment_once(issue, github, tracker, status, arrived, flags):
    issue("o/r#1", "--write")
    github.comments += [(1, "A person's comment.")] * 3
    github.inject("POST", status, takes_effect=arrived)
    failed = issue("o/r#1", "--write", "--comment", release=1)
    assert (failed.exit_code, "The next run with --write posts it" in failed.stderr) == (2, True)
    tracker["body"] = edit(tracker["body"], "cat", lambda line: line + " @me").replace("\n", "\r\n")
    assert "may not have been posted" in issue("o/r#1", release=1).stderr
    for _ in range(2):
        assert issue("o/r#1", "--write", *flags, release=1).exit_code == 0
    assert ["**Regressed** (1)" in body for _, body in github.comments[3:]] == [True]
    assert ("unposted" in tracker["body"], "@me" in tracker["body"]) == (False, True)


def test_an_interrupted_comment_is_posted_before_the_next_one(issue, github, tracker, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    issue("o/r#1", "--write")
    with monkeypatch.context() as patch:
        patch.setattr("opmatrix.tracker.publish.IssueBody.post", interrupt)
        assert issue("o/r#1", "--write", "--comment", release=1).exit_code == 130
    assert "Posted 2 comments" in issue("o/r#1", "--write", "--comment").stderr
    assert [body.split()[5] for _, body in github.comments] == ["2.99.0", "2.98.0"]


def test_a_comment_is_not_posted_again_when_the_body_could_not_forget_it(issue, github, tracker):
    github.inject("PATCH")
    github.inject("PATCH", 403)
    assert issue("o/r#1", "--write", "--comment").exit_code == 2
    assert issue("o/r#1", "--write", "--comment").exit_code == 0
    assert (len(github.comments), "unposted" in tracker["body"]) == (1, False)


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ({"resource": "Label", "field": "name", "code": "invalid", "value": "a,b"}, "name 'a,b': invalid). Check each --label"),
        ({"resource": "Issue", "field": "title", "code": "missing_field"}, "Choose another --title"),
        ({"resource": "Issue", "code": "custom", "message": "is spam"}, "is spam). GitHub refuses it"),
    ],
)  # fmt: skip
def test_a_422_names_its_field_and_value(issue, github, error, said):
    github.inject("POST", 422, message="Validation Failed", errors=[error])
    result = issue("o/r", "--create", "--write", "--label", "a,b")
    assert (result.exit_code, said in result.stderr, "--limit" in result.stderr) == (2, True, False)


def test_submitted_too_quickly_is_waited_out(issue, github, tracker, waits):
    error = {"resource": "IssueComment", "field": "base", "code": "custom", "message": "was submitted too quickly"}
    github.inject("POST", 422, message="Validation Failed", errors=[error])
    assert issue("o/r#1", "--write", "--comment").exit_code == 0
    assert (len(github.comments), 60 in waits) == (1, True)


def test_create(issue, github):
    assert "Would open" in issue("o/r", "--create").stderr
    assert github.requests == []
    result = issue("o/r", "--create", "--write", "--title", "Batching rules", "--label", "tracker")
    assert result.stdout.endswith("\nhttps://hub.example/o/r/issues/1\n")
    assert (github.issues[1]["title"], github.issues[1]["labels"]) == ("Batching rules", ["tracker"])
    assert issue("o/r#1", "--write").stderr == "o/r#1 is up to date.\n"
    assert "o/r#1 is open already" in issue("o/r", "--create", "--write", "--title", "Batching rules").stderr
    github.may_label = False
    assert "dropped the labels" in issue("o/r", "--create", "--write", "--label", "tracker").stderr
    assert len(github.issues) == 2


@pytest.mark.parametrize(("newer", "found"), [(99, True), (100, False)])
def test_pull_requests_do_not_use_up_the_search_for_an_open_issue(issue, github, newer, found):
    issue("o/r", "--create", "--write")
    for _ in range(newer):
        github.add_issue("Another matter.")
        github.add_issue("A fix.", pull_request=dict.fromkeys(["url", "html_url", "diff_url", "patch_url"]))
    assert ("o/r#1 is open already" in issue("o/r", "--create", "--write").stderr) == found
    assert len(github.issues) == 1 + 2 * newer + (not found)


def test_a_renamed_repository(issue, github):
    github.renamed = True
    assert issue("o/r", "--create", "--write").exit_code == 0
    result = issue("o/r#1", "--write", "--comment", release=1)
    assert (result.exit_code, "has moved" in result.stderr, len(github.comments)) == (0, True, 1)


def test_a_rename_just_before_the_write(issue, github, tracker):
    github.inject("GET")
    github.inject("GET", then=lambda: setattr(github, "renamed", True))
    assert issue("o/r#1", "--write").exit_code == 0
    assert (github.methods[-2:], "opmatrix:begin" in tracker["body"]) == (["PATCH", "PATCH"], True)


def test_a_transferred_issue(issue, github, tracker):
    moved = github.add_issue("Moved here.")
    github.transfers[1] = 2
    assert issue("o/r#1", "--write", "--comment").exit_code == 0
    assert ("opmatrix:begin" in moved["body"], tracker["body"], github.comments[0][0]) == (True, "Help is welcome.", 2)


@pytest.mark.parametrize(("method", "status"), [("GET", 301), ("PATCH", 307), ("POST", 307)])
def test_a_redirect_to_another_server_is_not_followed(issue, github, tracker, method, status):
    other = GitHub()
    github.inject(method, status, headers={"Location": f"{other.url}/repos/o/r/issues/1"})
    try:
        result = issue("o/r#1", "--write", "--comment")
    finally:
        other.close()
    assert (result.exit_code, "another host" in result.stderr, other.requests) == (2, True, [])


def test_redirects_in_a_circle(issue, github, tracker):
    github.transfers[1] = 1
    assert "in a circle" in issue("o/r#1").stderr


def test_a_retired_api_version(issue, github, tracker):
    github.inject("GET", 410, message="API version 2022-11-28 is no longer supported")
    assert issue("o/r#1", "--write").exit_code == 0
    assert github.requests[-1].headers["x-github-api-version"] == "2026-03-10"


def test_a_pull_request_is_refused(issue, github):
    github.add_issue("A fix.", pull_request=dict.fromkeys(["url", "html_url", "diff_url", "patch_url"]))
    result = issue("o/r#1", "--write")
    assert (result.exit_code, "is a pull request" in result.stderr, github.methods) == (2, True, ["GET"])


def test_a_closed_issue_is_updated_with_a_warning(issue, github):
    github.add_issue("", state="closed")
    result = issue("o/r#1", "--write")
    assert (result.exit_code, result.stderr.count("is closed")) == (0, 1)


def test_a_server_that_is_not_github(issue, github):
    github.inject("GET", 200, raw=b"<html>Sign in</html>")
    result = issue("o/r#1")
    assert (result.exit_code, "Check GITHUB_API_URL" in result.stderr) == (2, True)


def test_broken_markers_send_no_write(issue, github):
    github.add_issue("Intro\n<!-- opmatrix:begin -->\n")
    result = issue("o/r#1", "--write")
    assert (result.exit_code, "o/r#1:2: broken markers" in result.stderr, github.methods) == (2, True, ["GET"])


def test_without_a_token_it_reads_but_does_not_write(issue, github, tracker, monkeypatch, tmp_path):
    monkeypatch.delenv("GH_TOKEN")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert issue("o/r#1").exit_code == 0
    assert "authorization" not in github.requests[0].headers
    assert "--write needs a token" in issue("o/r#1", "--write").stderr
    assert github.methods == ["GET"]


def test_the_documented_workflow(cli, github, tracker, snapshots, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "tracking.md").read_text(encoding="utf-8")
    workflow = yaml.safe_load(page.partition("```yaml")[2].partition("```")[0])
    assert workflow["permissions"]["issues"] == "write"
    lines = [line for step in workflow["jobs"]["update"]["steps"] for line in step.get("run", "").splitlines()]
    commands = [
        shlex.split(line.partition(">>")[0].replace("$ISSUE", "o/r#1")) for line in lines if "--snapshot" in line
    ]
    monkeypatch.chdir(tmp_path)
    shutil.copy(snapshots[0], "snapshot.json.gz")
    assert [cli(*command[1:]).exit_code for command in commands] == [0, 0, 0]
    assert ("opmatrix:begin" in tracker["body"], len(github.comments), Path("matrix.html").exists()) == (True, 1, True)
