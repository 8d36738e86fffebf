"""The hidden mark after each generated item or heading, by which a person's words on that line are told from ours."""

import base64
import re
from collections.abc import Iterator
from typing import NamedTuple

from opmatrix.tracker.markers import defuse
from opmatrix.tracker.state import Key, checksum

_MARK = re.compile(r"<!--(?P<transform>[a-z_()]+) (?P<words>[0-9]{1,3})\.(?P<digest>[A-Za-z0-9+/]{6})-->")
_START = re.compile(r"\s*(?:(?P<heading>#{1,6})|(?:[-*+]|[0-9]{1,9}[.)])(?:\s+\[(?P<box>[ xX]?)\])?)\s+")
_CODE_SPAN = re.compile(r"(?<!`)(`{1,8})(?!`)(.{1,200}?)(?<!`)\1(?!`)")


class Marked(NamedTuple):
    """A line that was generated, and perhaps edited since."""

    key: Key
    """A heading has no operator."""
    ticked: bool
    note: str
    intact: bool
    """Whether all the generated words were found. If not, the whole line counts as the person's note."""


def _digest(text: str) -> str:
    return base64.b64encode(checksum(text)).decode()[:6]


def marked_line(start: str, transform: str, generated: str, note: str) -> str:
    text = defuse(generated)
    return f"{start} {text} <!--{transform} {len(text.split())}.{_digest(text)}-->" + (f" {note}" if note else "")


def without_marks(line: str) -> str:
    while _MARK.search(line):
        line = _MARK.sub("", line)
    return line


def read_marked(line: str) -> Marked | None:
    mark = _MARK.search(line)
    start = mark and _START.match(line, 0, mark.start())
    if not (mark and start):
        return None
    text = line[start.end() : mark.start()]
    generated, added = _separate(text, int(mark["words"]), mark["digest"])
    name = _CODE_SPAN.search(generated or text)
    operator = name[2].strip() if name and not start["heading"] else ""
    if not (operator or start["heading"]):
        return None
    if name and operator and not generated and text.startswith(name[0] + " "):
        added = text[name.end() :]
    note = " ".join(filter(None, [added.strip(), line[mark.end() :].strip()]))
    return Marked(Key(mark["transform"], operator), start["box"] in ("x", "X"), note, bool(generated))


def read_hand_written(line: str, transform: str) -> Marked | None:
    """Read a line such as "- [ ] `sort` I will take this one" as an item of `transform`."""
    start = None if line[:1].isspace() else _START.match(line)
    name = start and start["box"] is not None and _CODE_SPAN.match(line, start.end())
    if not (start and name):
        return None
    return Marked(Key(transform, name[2].strip()), start["box"] in ("x", "X"), line[name.end() :].strip(), False)


def _separate(text: str, count: int, digest: str) -> tuple[str, str]:
    """Split `text` into the `count` generated words and what a person put among them, or give all of it as theirs."""
    spans = [word.span() for word in re.finditer(r"\S+", text)]
    found = {(" ".join(ours.split()), theirs.strip()) for ours, theirs in _cuts(text, spans, count, digest)}
    # With two readings, the person's words might come back in another order.
    return found.pop() if len(found) == 1 else ("", text)


def _cuts(text: str, spans: list[tuple[int, int]], count: int, digest: str) -> Iterator[tuple[str, str]]:
    extra = len(spans) - count
    if extra < 0 or not count:
        return
    if not extra:
        yield from [(text, "")] if _digest(text) == digest else []
        return
    words = text.split()
    for at in range(count + 1):  # one insertion, anywhere
        ours = " ".join(words[:at] + words[at + extra :])
        if _digest(ours) == digest:
            yield ours, text[spans[at][0] : spans[at + extra - 1][1]]
    for at in range(1, min(extra, 50)):  # words before ours, and more after them
        ours = " ".join(words[at : at + count])
        if _digest(ours) == digest:
            yield ours, f"{text[: spans[at - 1][1]]} {text[spans[at + count][0] :]}"
