"""Reading the last error of a log: its message, the user's line, and the code that ran below that line."""

import re
import traceback
from typing import NamedTuple

from opmatrix.model.messages import message_of

LONGEST_MESSAGE = 10_000
_DECORATION = re.compile(r"\x1b\[[\d;]*m|^\[rank\d+\]: ?", re.MULTILINE)  # colours, and torchrun's prefix
# Python's frames, IPython's, and pytest's in its short style.
_FRAME = re.compile(
    r'File "(?P<file>[^"\n]+)", line (?P<line>\d+)(?:, in (?P<name>\S+))?'
    r"|^(?:Cell |File )(?P<file2>In ?\[\d+\]|\S[^\n]{0,300}?)(?:, line |:)(?P<line2>\d+)"
    r"(?:, in (?P<name2>[^\s(]+)[^\n]*)?$"
    r"|^(?P<file3>\S{1,300}\.py):(?P<line3>\d+): in (?P<name3>\S+)",
    re.MULTILINE,
)
_ERROR = re.compile(r"(?<![\w.\"'(])(?:\w+\.)*\w*(?:Error|Exception|Unsupported|SymNode|Failed): ")
_LIBRARY = re.compile(r"(?:site|dist)-packages[/\\]|[/\\]lib[/\\]python[\d.]*[/\\]|^<frozen|^<eval_with_key")
# These parts of opmatrix stand between a program and torch. The polyfills stay there after a block has ended.
_OPMATRIX = re.compile(r"[/\\]opmatrix[/\\](?:checker|cli|engine|internals|polyfills|probe|tracer)[/\\]")
_TORCH = re.compile(r"(?:^|[/\\])(?:torch|functorch)[/\\]")
_WARNING = re.compile(r"(?P<file>\S{1,300}\.py):(?P<line>\d+): \w*Warning: ")


class _Frame(NamedTuple):
    file: str
    line: str
    name: str
    code: str


class FailingCode(NamedTuple):
    message: str
    """The last error, or the end of the text when it holds none."""
    where: str | None = None
    """`file:line` of the innermost frame that is in no installed package."""
    line: str = ""
    """The code there."""
    calls: str = ""
    """The code of the innermost frame outside torch, and of those below it."""
    source: str = ""
    """`calls`, with the names of the frames, for the advice table."""
    in_library: bool = False
    """Whether the innermost frame outside torch is in an installed package."""


def failing_code(log: BaseException | str) -> FailingCode:
    text = log if isinstance(log, str) else "".join(traceback.format_exception(log))
    text = _DECORATION.sub("", text.replace("\r\n", "\n"))
    # torch.compile quotes the user's stack after its message, and that one is the more telling.
    text, _, compiled = text.partition("from user code:")
    last = text.rpartition("Traceback (most recent call last)")[2]
    frames = _frames(last)
    after_frames = max((match.end() for match in _FRAME.finditer(last)), default=0)
    error = _ERROR.search(last, after_frames) or _ERROR.search(last)
    words = last[error.start() :][:LONGEST_MESSAGE] if error else text[-LONGEST_MESSAGE:]
    message = message_of(words, (frame.name for frame in frames))
    frames += _frames(compiled)
    if not frames:
        warning = None if error else _WARNING.search(text)
        own = warning and not _is_library(warning["file"])
        return FailingCode(message, f"{warning['file']}:{warning['line']}" if warning and own else None)
    user = next((frame for frame in reversed(frames) if not _is_library(frame.file)), None)
    start = max((index for index, frame in enumerate(frames) if not _TORCH.search(frame.file)), default=0)
    calls = "\n".join(frame.code for frame in frames[start:])
    names = [frame.name for frame in frames] + [frame.file for frame in frames[start + 1 :]]
    where = f"{user.file}:{user.line}" if user else None
    in_library = _is_library(frames[start].file) and not _TORCH.search(frames[start].file)
    return FailingCode(message, where, user.code if user else "", calls, "\n".join([calls, *names]), in_library)


def _is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file) or _TORCH.search(file) or _OPMATRIX.search(file))


def _frames(text: str) -> list[_Frame]:
    """opmatrix's own frames are left out, since they only pass calls on."""
    matches = list(_FRAME.finditer(text))
    frames = []
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        file, line, name = (
            match[key] or match[f"{key}2"] or match[f"{key}3"] or "" for key in ("file", "line", "name")
        )
        body = _ERROR.split(text[match.end() : following.start() if following else len(text)], maxsplit=1)[0]
        marked = re.search(r"^-+> *\d+ (.*)", body, re.MULTILINE)  # IPython shows the lines around it too
        code = marked[1] if marked else body.strip().partition("\n")[0]
        frames.append(_Frame(file, line, name, re.sub(r"\s[~^]{3,}\s*$|^E\s*$", "", code).strip()))
    return [frame for frame in frames if not _OPMATRIX.search(frame.file)]
