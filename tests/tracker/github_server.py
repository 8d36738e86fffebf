"""A GitHub on loopback, with faults to inject."""

import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

TOKEN = "made-up-token-for-tests"
_TIME = "2026-01-01T00:00:00Z"
_DOCS = "https://docs.example/rest"
DROP = 0
"""As a fault's status: close the connection without a reply."""


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    json: object


@dataclass
class Fault:
    method: str
    status: int | None = None
    """None answers as usual."""
    message: str = "injected"
    headers: dict = field(default_factory=dict)
    takes_effect: bool = False
    then: Callable | None = None
    """Runs once the reply is decided, like a person who edits at that moment."""
    raw: bytes | None = None
    errors: list | None = None


class GitHub:
    def __init__(self, description=None, prefix="", tls=None):
        self.issues, self.comments, self.requests, self.faults, self.problems = {}, [], [], [], []
        self.renamed = False
        self.transfers = {}
        self.may_label = True
        self._description, self._prefix = description, prefix
        self._server = HTTPServer(("127.0.0.1", 0), _handler(self))
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}{prefix}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True)
        self._thread.start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def add_issue(self, body, **fields):
        number = len(self.issues) + 1
        url = f"{self.url}/repos/o/r/issues/{number}"
        self.issues[number] = {
            **dict.fromkeys(["url", "comments_url", "events_url", "labels_url", "repository_url"], url),
            **dict.fromkeys(["assignee", "closed_at", "milestone", "user"]),
            **dict.fromkeys(["created_at", "updated_at"], _TIME),
            "id": number,
            "node_id": "I_1",
            "number": number,
            "html_url": f"https://hub.example/o/r/issues/{number}",
            "comments": 0,
            "labels": [],
            "locked": False,
            "state": "open",
            "title": "Tracker",
            "body": body,
            **fields,
        }
        return self.issues[number]

    def inject(self, method, status=None, times=1, **fields):
        self.faults += [Fault(method, status, **fields)] * times

    @property
    def methods(self):
        return [request.method for request in self.requests]

    def answer(self, request):
        if not request.path.startswith(self._prefix):
            self.problems.append(f"{request.path} lacks the prefix")
        request.path = request.path.removeprefix(self._prefix)
        self.requests.append(request)
        fault = next((each for each in self.faults if each.method == request.method), None)
        if fault:
            self.faults.remove(fault)
        if not fault or fault.status is None or fault.takes_effect:
            status, reply, headers = self._serve(request)
            reply = json.loads(json.dumps(reply))
        if fault and fault.status is not None:
            details = {"errors": fault.errors} if fault.errors else {}
            status, reply, headers = fault.status, {**_error(fault.message), **details}, fault.headers
        if fault and fault.then:
            fault.then()
        if fault and fault.raw is not None:
            return status, fault.raw, headers
        self.problems += _header_problems(request)
        if self._description:
            self.problems += self._description.problems(request, status, reply)
        return status, json.dumps(reply).encode(), headers

    def _serve(self, request):
        route = re.fullmatch(r"/(repos/o/r|repositories/7)(/issues(?:/(\d+)(/comments)?)?)", request.path)
        if not route:
            return 404, _error("Not Found"), {}
        authorization = request.headers.get("authorization")
        if authorization != f"Bearer {TOKEN}" and (authorization or request.method != "GET"):
            return 401, _error("Bad credentials"), {}
        number = route[3] and int(route[3])
        if self.renamed and route[1] == "repos/o/r":
            location = f"{self.url}/repositories/7{route[2]}"
            return 301 if request.method == "GET" else 307, _error("Moved Permanently"), {"Location": location}
        if number in self.transfers:
            location = f"{self.url}/repositories/7/issues/{self.transfers[number]}"
            return 301, _error("Moved Permanently"), {"Location": location}
        if number and number not in self.issues:
            return 404, _error("Not Found"), {}
        if request.method == "GET" and route[4]:
            return self._list_comments(number, int(request.query.get("page", ["1"])[0]))
        if request.method == "GET":
            return (200, self.issues[number], {}) if number else self._list_issues(request.query)
        if len(request.json["body"]) > 65536:
            detail = {"resource": "Issue", "field": "body", "code": "custom", "message": "body is too long"}
            return 422, {**_error("Validation Failed"), "errors": [detail]}, {}
        return self._store(request.json, number, bool(route[4]))

    def _comment(self, number, body):
        urls = dict.fromkeys(["url", "html_url", "issue_url"], self.issues[number]["url"])
        times = dict.fromkeys(["created_at", "updated_at"], _TIME)
        return {"id": 1, "node_id": "C_1", "user": None, "body": body, **urls, **times}

    def _list_comments(self, number, page):
        """Two to a page."""
        found = [self._comment(number, body) for issue, body in self.comments if issue == number]
        link = f'<{self.url}/repositories/7/issues/{number}/comments?page={page + 1}>; rel="next"'
        return 200, found[2 * page - 2 : 2 * page], {"Link": link} if len(found) > 2 * page else {}

    def _list_issues(self, query):
        """Newest first, pull requests included."""
        size, page = int(query.get("per_page", ["30"])[0]), int(query.get("page", ["1"])[0])
        found = list(reversed(self.issues.values()))
        link = f'<{self.url}/repositories/7/issues?state=open&per_page={size}&page={page + 1}>; rel="next"'
        return 200, found[size * (page - 1) : size * page], {"Link": link} if len(found) > size * page else {}

    def _store(self, fields, number, is_comment):
        if is_comment:
            self.comments.append((number, fields["body"]))
            return 201, self._comment(number, fields["body"]), {}
        if number:
            self.issues[number].update(fields)
            return 200, self.issues[number], {}
        return 201, self.add_issue(**{**fields, **({} if self.may_label else {"labels": []})}), {}


def _error(message):
    return {"message": message, "documentation_url": _DOCS}


def _header_problems(request):
    wanted = {
        "accept": r"application/vnd\.github\+json",
        "user-agent": r"opmatrix/\S+",
        "x-github-api-version": "2022-11-28|2026-03-10",
        **({} if request.json is None else {"content-type": "application/json"}),
    }
    return [f"bad {name}" for name, form in wanted.items() if not re.fullmatch(form, request.headers.get(name, ""))]


def _handler(github):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = urlsplit(self.path)
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.command, url.path, parse_qs(url.query), headers, json.loads(data) if data else None)
            status, reply, headers = github.answer(request)
            if status == DROP:
                return
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(reply), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PATCH = do_POST = respond

        def log_message(self, *arguments):
            pass

    return Handler
