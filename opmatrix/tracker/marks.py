"""The hidden mark after each generated item or heading, by which a person's words on that line are told from ours."""

import base64
import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from opmatrix.tracker.markers import escape_markers
from opmatrix.tracker.state import KNOWN_ISSUES, Key, checksum

_MARK = re.compile(
    r"<!--(?P<transform>[a-z_()]+)(?::(?P<id>[0-9a-f]{8}))? (?P<words>[0-9]{1,3})\.(?P<digest>[A-Za-z0-9+/]{6})-->"
)
_STRUCK_BOX = re.compile(r"^(\s*)(?:~~(- )|(- )~~)(\[[ xX]\] )")
_EMPHASES = [("~~", "~~"), ("~", "~"), ("**", "**"), ("*", "*"), ("__", "__"), ("_", "_")]
_EMPHASES += [(f"<{tag}>", f"</{tag}>") for tag in ("s", "del", "strike", "b")]
_BEFORE_NOTE = " \N{MIDDLE DOT}"
_START = re.compile(r"\s*(?:(?P<heading>#{1,6})|(?:[-*+]|[0-9]{1,9}[.)])(?:\s+\[(?P<box>[ xX]?)\])?)\s+")
_CODE_SPAN = re.compile(r"(?<!`)(`{1,8})(?!`)(.{1,200}?)(?<!`)\1(?!`)")


class Emphasis(Struct, frozen=True):
    """Markup that a person put around generated words, such as a strike-through."""

    opening: str
    closing: str
    around: Literal["line", "name", "status"]

    def apply(self, name: str, status: str) -> str:
        if self.around == "line":
            return self.opening + name + status + self.closing
        if self.around == "name" or not status:
            return self.opening + name + self.closing + status
        return f"{name} {self.opening}{status.lstrip()}{self.closing}"


class Marked(Struct, frozen=True):
    """A line that was generated, and perhaps edited since."""

    key: Key
    """A heading has no operator."""
    ticked: bool
    note: str
    intact: bool
    """Whether all the generated words were found. If not, the whole line counts as the person's note."""
    subject: str = ""
    """The operator that the line names."""
    emphasis: Emphasis | None = None


def _digest(text: str) -> str:
    return base64.b64encode(checksum(text)).decode()[:6]


def marked_line(start: str, key: Key, words: tuple[str, str], note: str, emphasis: Emphasis | None) -> str:
    """A generated line with its mark, and a person's note after that. `words` are its name and its description."""
    name, status = map(escape_markers, words)
    separator = _BEFORE_NOTE if note and key.operator else ""
    plain = name + status + separator
    shown = emphasis.apply(name, status) + separator if emphasis else plain
    tag = f"{key.transform}:{key.operator}" if key.transform == KNOWN_ISSUES and key.operator else key.transform
    return f"{start} {shown} <!--{tag} {len(plain.split())}.{_digest(plain)}-->" + (f" {note}" if note else "")


def without_marks(line: str) -> str:
    while _MARK.search(line):
        line = _MARK.sub("", line)
    return line


def read_marked(line: str) -> Marked | None:
    """Take a line with a mark apart into the generated words and a person's. It is None for any other line."""
    line = _STRUCK_BOX.sub(r"\1\2\3\4~~", line)
    mark = _MARK.search(line)
    start = mark and _START.match(line, 0, mark.start())
    if not (mark and start):
        return None
    for text, after, emphasis in _readings(line[start.end() : mark.start()], line[mark.end() :].strip()):  # noqa: B007
        generated, added = _separate(text, int(mark["words"]), mark["digest"])
        if generated:
            break
    else:
        text, after, emphasis = line[start.end() : mark.start()], line[mark.end() :].strip(), None
        added = text
    name = _CODE_SPAN.search(generated or text)
    operator = name[2].strip() if name and not start["heading"] else ""
    if not (operator or start["heading"]) or (operator and (mark["transform"] == KNOWN_ISSUES) != bool(mark["id"])):
        return None
    if name and operator and not generated and text.startswith(name[0] + " "):
        added = text[name.end() :]
    note = " ".join(filter(None, [added.strip(), after]))
    key = Key(mark["transform"], operator and (mark["id"] or operator))
    return Marked(key, start["box"] in ("x", "X"), note, bool(generated), operator, emphasis)


def _readings(text: str, after: str) -> Iterator[tuple[str, str, Emphasis | None]]:
    """The text before and after the mark: as it is, and then with one pair of emphasis marks taken out."""
    yield text, after, None
    masked = _CODE_SPAN.sub(lambda span: "x" * len(span[0]), text)
    name = _CODE_SPAN.search(text)
    name_end = name.end() if name else 0
    for opening, closing in _EMPHASES:
        if (first := masked.find(opening)) < 0:
            continue
        inner = first + len(opening)
        around: Literal["line", "status"] = "status" if name and first >= name_end else "line"
        for last in dict.fromkeys([masked.rfind(closing, inner), masked.find(closing, inner)]):
            if last >= 0:
                emphasis = Emphasis(opening, closing, "name" if last == name_end else around)
                yield text[:first] + text[inner:last] + text[last + len(closing) :], after, emphasis
        if closing in after:  # it runs on into the note, which keeps its part
            note = after.removeprefix(closing).lstrip() if after.startswith(closing) else opening + after
            yield text[:first] + text[inner:], note, Emphasis(opening, closing, around)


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
    """Each way to find `count` words with this checksum in the text, as those words and the rest."""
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
