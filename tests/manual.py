"""Runs the examples of one page of the manual, in order, in the current folder."""

import contextlib
import doctest
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from opmatrix.cli.main import run

ROOT = Path(__file__).parent.parent
# These import the example's own code, which must not stay in the tests' process.
_RUN_USERS_CODE = ("check", "diagnose", "trace")
_INTERPRETER = """
import contextlib, io, json, linecache, sys, traceback
names = {"__name__": "__main__", "__file__": "example.py"}
sys.argv = ["example.py"]
for _ in sys.stdin:
    linecache.clearcache()
    with contextlib.redirect_stdout(io.StringIO()) as output, open("example.py", encoding="utf-8") as source:
        try:
            exec(compile(source.read(), "example.py", "exec"), names)
            error = ""
        except BaseException:
            error = traceback.format_exc()
    print(json.dumps([output.getvalue(), error]), flush=True)
"""


class Example(NamedTuple):
    source: str
    shown: str
    printed: str

    def is_true(self):
        """`...` stands for lines or text left out. An example that shows no output only has to run."""
        shown, printed = (_trimmed(text) for text in (self.shown, self.printed))
        return not shown.strip() or doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


def _trimmed(text):
    return "\n".join(line.rstrip() for line in text.strip("\n").splitlines()) + "\n"


def blocks(markdown):
    """Each fenced block's language and text, and the `text` block that comes straight after it."""
    tokens = MarkdownIt().parse(markdown)
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "fence":
            is_output = following is not None and following.type == "fence" and following.info == "text"
            yield token.info, token.content, following.content if is_output else ""


def run_examples(markdown, python=sys.executable):
    with contextlib.ExitStack() as stack:
        interpreter = None
        for language, text, output in blocks(markdown):
            if named := re.match(r"# file: (\S+)\n", text):
                Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
                Path(named[1]).write_text(text[named.end() :], encoding="utf-8")
            elif language == "python":
                interpreter = interpreter or stack.enter_context(
                    _start(python, "-c", _INTERPRETER, stdin=subprocess.PIPE)
                )
                yield Example(text, output, _run_block(text, interpreter))
            elif language == "console":
                for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, flags=re.MULTILINE):
                    yield Example(command, shown, _run_command(python, command, expects_error="error: " in shown))


def _start(python, *arguments, **streams):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen([python, *arguments], env=environment, stdout=subprocess.PIPE, encoding="utf-8", **streams)


def _run_block(text, interpreter):
    """The blocks of a page share one interpreter, as the cells of a notebook do. Each runs as `example.py`."""
    Path("example.py").write_text(text, encoding="utf-8")
    print(file=interpreter.stdin, flush=True)
    printed, error = json.loads(interpreter.stdout.readline())
    assert not error, f"{text}\n{error}"
    return _reproducible(printed)


def _run_command(python, command, expects_error):
    """What a terminal would show: both streams, in order."""
    program, *arguments = shlex.split(command.replace("\\\n", ""), comments=True)
    if program == "opmatrix" and arguments[0] not in _RUN_USERS_CODE:
        status, printed = _run_here(arguments)
    else:
        launch = arguments if program == "python" else ["-m", program, *arguments]
        with _start(python, *launch, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT) as child:
            printed, status = child.communicate()[0], child.returncode
    assert status in ((0, 1, 2) if expects_error else (0, 1)), f"{command}\n{printed}"
    assert program != "opmatrix" or "Traceback" not in printed or arguments[0] == "diagnose", f"{command}\n{printed}"
    return _reproducible(printed)


def _run_here(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            run(arguments)
        except SystemExit as stop:
            return stop.code or 0, output.getvalue()


def _reproducible(printed):
    """Without the folder's name, and without the progress lines that only a slow machine prints."""
    return re.sub(r"(?m)^[\w ]+: \d+/\d+, about .* left\n", "", printed.replace(os.getcwd() + os.sep, ""))
