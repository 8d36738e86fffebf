"""The text of a test file: reading its syntax tree with the comments that the tree leaves out, and editing it."""

import ast
import contextlib
import gc
import io
import re
import symtable
import sys
import textwrap
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import Struct

from opmatrix.skiplists.locate import SIZE_LIMIT
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_text, unix_lines

NESTING_LIMIT = 100
Node = ast.expr | ast.stmt

_QUOTE_WIDTH = 80
_TRAILING = re.compile(r"[\s,)\]}]*(#.*)")
_FOR_TOOLS = re.compile(r"#\s*(?:noqa|type:|fmt:|pyrefly:|pylint:)[^#]*")
_DISABLED_ENTRY = re.compile(r"#\s*(?:xfail|skip|decorate)\w*\(\s*['\"]")
_RULER = re.compile(r"[-=*#~_]{3,}(?!\w)")
Display = ast.Set | ast.List | ast.Tuple
_Placed = ast.expr | ast.stmt | ast.alias
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_COMMA_AFTER = re.compile(rb"[ \t]*,[ \t]*")
_WIDTH = 88
"""The line length of PyTorch's formatter."""


def too_deep(place: str) -> OpmatrixError:
    return OpmatrixError(f"{place}: nested deeper than the limit of {NESTING_LIMIT} levels. Flatten the code.")


class ParsedFile:
    def __init__(self, path: Path, name: str = "", text: str | None = None) -> None:
        """`text` stands in for what the file holds."""
        self.name = name or str(path)
        text = read_text(path, "test file", SIZE_LIMIT) if text is None else unix_lines(text)
        self.tree = _parse(text, self.name)
        self._lines = text.encode().split(b"\n")  # the tree counts columns in bytes

    def quote(self, node: Node) -> str:
        """The node's code on one line, shortened."""
        text = " ".join(re.sub(r"\s#\s.*", "", self._segment(node, 4 * _QUOTE_WIDTH)).split())
        text = re.sub(r"(?<=[(\[{]) |,? (?=[)\]}])", "", text)
        return text if len(text) <= _QUOTE_WIDTH else text[: _QUOTE_WIDTH - 3] + "..."

    def reason(self, node: Node) -> str:
        """The comments inside or after an entry, or else the block right above it."""
        return _prose(self._inner_comments(node) + self._trailing_comment(node)) or _prose(self._block_above(node))

    def _segment(self, node: Node, limit: int = 4000) -> str:
        last = node.end_lineno or node.lineno
        if last == node.lineno:
            data = self._lines[last - 1][node.col_offset : min(node.end_col_offset or 0, node.col_offset + limit)]
        else:
            head = self._lines[node.lineno - 1][node.col_offset :]
            middle = self._lines[node.lineno : min(last - 1, node.lineno + limit)]
            data = b"\n".join([head, *middle, self._lines[last - 1][: node.end_col_offset]])
        return data[:limit].decode(errors="ignore")

    def _inner_comments(self, node: Node) -> list[str]:
        found = []
        if "#" in (segment := self._segment(node)):
            with contextlib.suppress(tokenize.TokenError, SyntaxError):  # a very long entry is cut short
                for token in tokenize.generate_tokens(io.StringIO(segment).readline):
                    if token.type == tokenize.COMMENT:
                        found.append(token.string)
        return found

    def _trailing_comment(self, node: Node) -> list[str]:
        end = node.end_col_offset or 0
        rest = self._lines[(node.end_lineno or node.lineno) - 1][end : end + 4000]
        match = _TRAILING.match(rest.decode(errors="ignore"))
        return [match[1]] if match else []

    def _block_above(self, node: Node) -> list[str]:
        block: list[str] = []
        if node.col_offset > 400 or self._lines[node.lineno - 1][: node.col_offset].strip(b" \t@"):
            return block
        for index in range(node.lineno - 2, -1, -1):
            line = self._lines[index].decode().strip()
            if not line.startswith("#") or _DISABLED_ENTRY.match(line) or (block and _is_ruler(line)):
                break
            block.append(line)
        return block[::-1]


def _is_remark(line: str) -> bool:
    """Whether a line is a comment that may explain an entry: not a ruler, nor an entry that is commented out."""
    return line.startswith("#") and not (_DISABLED_ENTRY.match(line) or _RULER.search(line))


def _is_ruler(comment: str) -> bool:
    return bool(re.fullmatch(r"#\s*[-=*#~_]{3,}\s*", comment))


def _prose(comments: list[str]) -> str:
    return " ".join(" ".join(_RULER.sub("", _FOR_TOOLS.sub("", comment).lstrip("# ")) for comment in comments).split())


def _parse(text: str, name: str) -> ast.Module:
    collecting = gc.isenabled()
    gc.disable()  # the collector would scan the growing tree again and again, and a tree has no cycles
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the file's own invalid escapes are not our concern
            if sys.version_info < (3, 11):
                # There ast.parse crashes on a very long chain of operators, which this pass refuses cleanly.
                symtable.symtable(text, name, "exec")
            return ast.parse(text, name)
    except SyntaxError as error:
        place = f"{name}:{error.lineno or 1}"
        if "too many" in error.msg or "too complex" in error.msg:
            raise too_deep(place) from None
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise OpmatrixError(
            f"{place}: not valid Python {version}: {error.msg}. Fix the file, or use the Python it was written for."
        ) from None
    except (RecursionError, MemoryError):
        raise too_deep(name) from None
    finally:
        if collecting:
            gc.enable()


class NewEntry(Struct, frozen=True):
    code: str
    comment: str = ""


class Editor:
    """Takes entries out of a file's sets and puts others in, and leaves every other byte as it is.

    Edits are collected against the original text and applied together, so the positions in the tree stay true.
    """

    def __init__(self, text: str) -> None:
        self._data = text.encode()  # The tree counts columns in bytes.
        self._lines = [b"", *_LINE.findall(self._data)]
        """Numbered from 1, as in the tree."""
        self._starts = [0]
        for line in self._lines:
            self._starts.append(self._starts[-1] + len(line))
        self._deleted = bytearray(len(self._data))
        self._inserted: dict[int, str] = defaultdict(str)

    def text(self) -> str:
        kept = bytearray()
        for offset, byte in enumerate(self._data):
            if offset in self._inserted:
                kept += self._inserted[offset].encode()
            if not self._deleted[offset]:
                kept.append(byte)
        return kept.decode() + self._inserted.get(len(self._data), "")

    def change(self, display: Display, removed: Collection[ast.expr], added: Sequence[NewEntry]) -> None:
        """Remove elements of a set, list or tuple, and append others."""
        kept = [element for element in display.elts if element not in removed]
        if not (kept or added) and isinstance(display, ast.Set):
            self._delete(self._start(display), self._end(display))
            self._inserted[self._start(display)] += "set()"  # `{}` would be a dict.
            return
        self._remove(removed, kept)
        closing = self._end(display) - 1
        last_line = display.end_lineno or display.lineno
        if self._data[self._starts[last_line] : closing].strip():
            # The bracket closes on the last element's line, so what lies between them is written anew.
            start = self._end(kept[-1]) if kept else self._start(display) + 1
            if b"#" not in self._left(start, closing):
                self._delete(start, closing)
                codes = ", ".join(entry.code for entry in added)
                is_single = isinstance(display, ast.Tuple) and len(kept) + len(added) == 1
                self._inserted[closing] += (", " if kept and added else "") + codes + ("," if is_single else "")
                return
        if added and kept and not _COMMA_AFTER.match(self._data, self._end(kept[-1])):
            self._inserted[self._end(kept[-1])] += ","
        if self._data[self._starts[last_line] : closing].strip():
            self._inserted[closing] += "".join(f"{entry.code}, " for entry in added).rstrip()
            return
        line = display.elts[-1].lineno if display.elts else display.lineno
        indent = self._indent(line) if line > display.lineno else self._indent(last_line) + "    "
        self.insert_lines(last_line, entry_lines(added, indent))

    def remove_names(self, removed: Collection[ast.alias], kept: Sequence[ast.alias]) -> None:
        """Remove names from an import."""
        self._remove(removed, kept)
        for alias in removed:
            if alias.lineno == kept[-1].lineno and alias.col_offset > kept[-1].col_offset:
                self._delete(self._end(kept[-1]), self._end(alias))

    def _remove(self, removed: Collection[_Placed], kept: Sequence[_Placed]) -> None:
        """Remove items of a list with commas, and the comments that speak of them alone."""
        for node in removed:
            comma = _COMMA_AFTER.match(self._data, self._end(node))
            self._delete(self._start(node), comma.end() if comma else self._end(node))
        for node in removed:
            first, last = node.lineno, node.end_lineno or node.lineno
            rest = self._left(self._starts[first], self._starts[last + 1])
            if rest.strip()[:1] not in (b"", b"#"):
                self._tidy_end(last)
                continue
            # A comment that is indented further goes on from the entry's own.
            while rest.strip() and self._is_remark(last + 1) and self._indent(last + 1) > self._indent(first):
                last += 1
            self._delete(self._starts[first], self._starts[last + 1])
        staying = {node.lineno for node in kept}
        for node in removed:
            if not self._left(self._starts[node.lineno], self._starts[node.lineno + 1]):
                self._remove_comment_above(node.lineno, staying)

    def insert_lines(self, before: int, lines: Sequence[str]) -> None:
        """Put whole lines above the line of that number. They end as the line before them does."""
        neighbour = self._lines[max(before - 1, 1)]
        newline = neighbour[len(neighbour.rstrip(b"\r\n")) :].decode() or "\n"
        self._inserted[self._starts[before]] += "".join(line + newline for line in lines)

    def indent_of(self, node: ast.stmt) -> str:
        return self._indent(node.lineno)

    def _remove_comment_above(self, line: int, staying: Collection[int]) -> None:
        """A comment heads the entries down to the next comment or blank line, and goes with the last of them.

        One that follows a ruler, such as `# ---- BUGS ----`, heads a whole section and stays.
        """
        below = line
        while below < len(self._lines) and not self._left(self._starts[below], self._starts[below + 1]):
            if self._is_remark(below) and self._indent(below) <= self._indent(line):
                break
            below += 1
        top = line
        while self._is_remark(top - 1) and self._indent(top - 1) <= self._indent(line):
            top -= 1
        above = self._lines[top - 1].strip()
        heads_a_section = above.startswith(b"#") and above.endswith((b"---", b"===", b"###"))
        if below not in staying and not heads_a_section:
            self._delete(self._starts[top], self._starts[line])

    def _tidy_end(self, line: int) -> None:
        """Where a line has lost its last entry, leave no blank at its end and two before its comment."""
        start, text = self._starts[line], self._lines[line]
        cut = self._deleted.rfind(1, start, start + len(text)) + 1
        after = self._data[cut : start + len(text)].strip()
        if not cut or after[:1] not in (b"", b"#"):
            return
        end = cut
        while end > start and (self._deleted[end - 1] or self._data[end - 1] in b" \t"):
            end -= 1
        self._delete(end, cut)
        if after and self._data[cut : cut + 1] == b"#":
            self._inserted[cut] = "  "

    def _is_remark(self, line: int) -> bool:
        return 0 < line < len(self._lines) and _is_remark(self._lines[line].decode().strip())

    def _indent(self, line: int) -> str:
        text = self._lines[line]
        return text[: len(text) - len(text.lstrip(b" \t"))].decode()

    def _left(self, start: int, end: int) -> bytes:
        return bytes(self._data[offset] for offset in range(start, end) if not self._deleted[offset])

    def _delete(self, start: int, end: int) -> None:
        self._deleted[start:end] = b"\1" * (end - start)

    def _start(self, node: _Placed) -> int:
        return self._starts[node.lineno] + node.col_offset

    def _end(self, node: _Placed) -> int:
        return self._starts[node.end_lineno or node.lineno] + (node.end_col_offset or 0)


def entry_lines(entries: Sequence[NewEntry], indent: str) -> list[str]:
    """Each entry on a line of its own. Its comment follows it if there is room, and otherwise stands above it."""
    lines = []
    for entry in entries:
        line = f"{indent}{entry.code},"
        if entry.comment and len(f"{line}  # {entry.comment}") <= _WIDTH:
            lines.append(f"{line}  # {entry.comment}")
        else:
            wrapped = textwrap.wrap(entry.comment, max(_WIDTH - len(indent) - 2, 40), break_long_words=False)
            lines += [*(f"{indent}# {words}" for words in wrapped), line]
    return lines
