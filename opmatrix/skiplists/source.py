"""A test file as a syntax tree, with the comments that the tree leaves out."""

import ast
import contextlib
import gc
import io
import re
import symtable
import sys
import tokenize
import warnings
from pathlib import Path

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


def is_remark(line: str) -> bool:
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
