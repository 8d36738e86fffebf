"""A diff that takes stale entries out of PyTorch's test files, and puts missing ones in.

An entry goes only if nothing else can need it. One line of a named set such as `vmap_fail` serves several tests. If
some of the nine still need it, it moves into their own sets. If any other code uses the set, it stays. At the end the
edited file is read again, and must hold exactly the entries that were meant.
"""

import ast
import difflib
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.records import Declaration, with_variant
from opmatrix.skiplists.locate import SIZE_LIMIT
from opmatrix.skiplists.reader import FileReader
from opmatrix.skiplists.source import Display, Editor, NewEntry, entry_lines
from opmatrix.skiplists.values import Symbol
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import decode, read_bytes, real_path
from opmatrix.system.text import first_few

_NAMES_A_DEVICE = re.compile(r"(?<![a-z])(cuda|cudnn|gpu|rocm|xpu|mps)(?![a-z])", re.IGNORECASE)
_HELPERS = "common_utils"
"""The module beside PyTorch's test files that defines `xfail` and `skip`."""


class SkipListPatch(Struct):
    folder: Path
    """Where to apply it."""
    diff: str = ""
    removed: int = 0
    moved: int = 0
    """The entries that leave a shared set for the sets of the tests that still need them."""
    added: int = 0
    left: list[str] = []
    """For each stale entry that the diff leaves alone, its place and the reason."""


def write_patch(
    files: Mapping[str, Path],
    root: Path | None,
    flags: Mapping[str, bool],
    device: str,
    stale: Collection[Declaration],
    missing: Sequence[Declaration],
) -> SkipListPatch:
    """`files` are the test files by the names that entries give them. `stale` are those that pass on `device`."""
    patch = SkipListPatch(_base_folder([real_path(path) for path in files.values()], root))
    for name, path in files.items():
        found = [[entry for entry in entries if entry.file == name] for entries in (stale, missing)]
        if not any(found):
            continue
        decoded = decode(read_bytes(path, "test file", SIZE_LIMIT), name)
        if decoded.encoding != "utf-8":
            raise OpmatrixError(f"{name}: git cannot patch {decoded.encoding.upper()} text. Save the file as UTF-8.")
        edited = _FilePatch(FileReader(path, name, flags), decoded.text, device, patch).edit(*found)
        mark = decoded.mark.decode()
        patch.diff += _diff(real_path(path), patch.folder, mark + decoded.text, mark + edited)
    return patch


class _FilePatch:
    def __init__(self, reader: FileReader, text: str, device: str, patch: SkipListPatch) -> None:
        self._reader = reader
        self._device = device
        self._patch = patch
        self._editor = Editor(text)
        self._tree = reader.walker.source.tree
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}
        self._quote = "'" if text.count("xfail('") > text.count('xfail("') else '"'
        self._imported: dict[str, str] = {}
        """The helpers that new code calls and the file lacks, each with its module."""

    def edit(self, stale: Collection[Declaration], missing: Sequence[Declaration]) -> str:
        """The file's new text."""
        at: dict[tuple[int, int], list[Declaration]] = defaultdict(list)
        for entry in self._reader.entries:
            at[entry.line, entry.column].append(entry)
        leaving: dict[ast.expr, list[Declaration]] = {}
        for place, entries in sorted(at.items()):
            if passing := next((entry for entry in entries if entry in stale), None):
                if reason := self._reason_to_keep(self._elements.get(place), passing, entries):
                    self._leave(passing, reason)
                else:
                    leaving[self._elements[place]] = entries
        gone = {entry for entries in leaving.values() for entry in entries}
        staying = [entry for entry in self._reader.entries if entry not in gone]
        arriving = list(missing)
        self._patch.added += len(missing)
        for entries in leaving.values():
            needed = [entry for entry in entries if entry not in stale and not _is_covered(entry, staying + arriving)]
            arriving += needed
            self._patch.moved += bool(needed)
            self._patch.removed += not needed
        self._write(leaving, arriving)
        edited = self._editor.text()
        self._verify(edited, staying + arriving)
        return edited

    def _leave(self, entry: Declaration, reason: str) -> None:
        name = with_variant(entry.operator or "any operator", entry.variant or "")
        self._patch.left.append(f"{entry.place}: the {entry.kind} for {name} stays, since {reason}.")

    @cached_property
    def _elements(self) -> dict[tuple[int, int], ast.expr]:
        """The calls and tuples that stand directly in a set, list or tuple, by their line and column."""
        return {
            (node.lineno, node.col_offset): node
            for node, parent in self._parents.items()
            if isinstance(node, ast.Call | ast.Tuple) and isinstance(parent, Display)
        }

    def _reason_to_keep(self, node: ast.expr | None, entry: Declaration, entries: Sequence[Declaration]) -> str:
        """Why the code of a stale entry must stay, or nothing. `entries` are all that this code makes."""
        if node is None or len({replace(other, test=None, test_class=None) for other in entries}) > 1:
            return "it is not written out in a set"
        if entry.condition or entry.per_sample:
            return "it depends on a condition, which may hold elsewhere"
        # The CPU speaks for an entry that names no device. Any other device speaks only for itself.
        if entry.devices != (self._device,) and not (entry.devices is None and self._device == "cpu"):
            return f"it also holds on other devices than {self._device}"
        if entry.devices is None and (named := _NAMES_A_DEVICE.search(entry.reason)):
            return f"its comment names {named[0]}, which was not measured"
        tests = [test for test in self._reader.tests if any(other.test == test.name for other in entries)]
        if any(not test.one_dtype and len(test.dtypes or ()) != 1 for test in tests):
            return "its test runs in several dtypes"
        users = list(self._users(node, set()))
        measured = [test.name for test in self._reader.tests]
        if others := sorted({user for user in users if measured.count(user) != 1}):
            return f"its set is also used by {first_few(others, 3)}, which opmatrix does not measure"
        return ""

    def _users(self, node: ast.AST, followed: set[str]) -> Iterator[str]:
        """The tests that an expression's entries reach, through any named sets, and any other code that they reach."""
        while not isinstance(node, ast.stmt):
            if test := _named_test(node):
                yield test
                return
            node = self._parents[node]
        match node:
            case ast.FunctionDef():  # It is in one of its decorators.
                yield node.name
                return
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) | ast.AugAssign(target=target):
                name = _name_of(target)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr="add" | "update" | "extend"))):
                name = _name_of(target)
            case _:
                name = ""
        if not name:
            yield f"line {node.lineno}"
        elif name not in followed:
            followed.add(name)
            for use in self._uses.get(name, ()):
                yield from self._users(use, followed)

    @cached_property
    def _uses(self) -> dict[str, list[ast.AST]]:
        uses: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self._parents:
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                uses[_name_of(node)].append(node)
        return uses

    def _write(self, leaving: Collection[ast.expr], arriving: Sequence[Declaration]) -> None:
        added: dict[ast.AST, list[NewEntry]] = {self._parents[node]: [] for node in leaving}
        for test in dict.fromkeys(entry.test or "" for entry in arriving):
            entries = [NewEntry(self._code(entry), entry.reason) for entry in arriving if entry.test == test]
            method = [method for method in self._reader.methods if method.node.name == test][-1]
            if display := self._own_display(method.node):
                added[display] = entries
            else:
                self._decorate(method.node, method.class_name, entries)
        for node, entries in added.items():
            assert isinstance(node, Display)
            self._editor.change(node, [element for element in node.elts if element in leaving], entries)
        self._update_imports(leaving, {entry.kind for entry in arriving})

    def _own_display(self, method: ast.FunctionDef) -> Display | None:
        """A set in the method's `@skipOps` that serves this test alone, if there is one to append to."""
        for call in filter(_is_skip_ops, method.decorator_list):
            assert isinstance(call, ast.Call)
            if call.args and _named_test(call) in ("", method.name) and (display := _joined_display(call.args[-1])):
                return display
        return None

    def _decorate(self, method: ast.FunctionDef, class_name: str, entries: Sequence[NewEntry]) -> None:
        """Give a test one more `@skipOps`, in the form that the file's others have."""
        calls = [node for node in self._parents if _is_skip_ops(node)]
        names = [class_name, method.name] if any(map(_named_test, calls)) else []
        helper = self._helper("skipOps", "torch.testing._internal.common_device_type")
        indent = self._editor.indent_of(method)
        opening = f"{indent}@{helper}({''.join(f'{self._string(name)}, ' for name in names)}{{"
        self._editor.insert_lines(method.lineno, [opening, *entry_lines(entries, indent + "    "), indent + "})"])

    def _code(self, entry: Declaration) -> str:
        arguments = [self._string(text) for text in (entry.operator, entry.variant) if text]
        arguments += [f"device_type={self._string(device)}" for device in entry.devices or ()]
        if entry.dtypes is not None:
            arguments.append(f"dtypes=({''.join(f'torch.{dtype}, ' for dtype in entry.dtypes).rstrip()})")
        return f"{self._helper(entry.kind, _HELPERS)}({', '.join(arguments)})"

    def _string(self, text: str) -> str:
        return repr(text) if self._quote == "'" else json.dumps(text, ensure_ascii=False)

    def _helper(self, helper: str, module: str) -> str:
        """The name by which the file calls one of the suite's helpers. If it has none, the helper is imported."""
        names = self._reader.walker.globals
        for name, value in names.items():
            if (
                isinstance(value, Symbol)
                and value.name == helper
                and not value.module.startswith(("unittest", "pytest"))
            ):
                return name
        if helper not in names:
            self._imported[helper] = module
        return helper

    def _update_imports(self, leaving: Collection[ast.expr], called: Collection[str]) -> None:
        """Import what new entries need, and drop a helper whose last use has gone, as a linter would demand."""
        imports = [node for node in self._tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for helper, module in self._imported.items():
            # The module may be importable only after the file has changed `sys.path`.
            beside = [node for node in imports if getattr(node, "module", "") == module] or imports[-1:]
            line = (beside[0].end_lineno or 0) + 1 if beside else self._tree.body[0].lineno
            self._editor.insert_lines(line, [f"from {module} import {helper}"])
        for node in imports:
            unused = [
                alias
                for alias in node.names
                if alias.name in {"xfail", "skip", "decorate"}.difference(called)
                and (uses := self._uses.get(alias.asname or alias.name))
                and all(self._parents[use] in leaving for use in uses)
            ]
            if kept := [alias for alias in node.names if alias not in unused]:
                self._editor.remove_names(unused, kept)

    def _verify(self, edited: str, expected: Sequence[Declaration]) -> None:
        def effects(entries: Sequence[Declaration]) -> set[Declaration]:
            return {replace(entry, test_class=None, reason="", file="", line=0, column=0) for entry in entries}

        name = self._reader.walker.source.name
        try:
            found = self._reader.with_text(edited).entries
        except OpmatrixError:
            found = None
        if found is None or effects(found) != effects(expected):
            raise OpmatrixError(
                f"{name}: its skip lists are written in a way that cannot be patched safely, so there is no patch. "
                "Run audit without --patch, and edit the entries that it lists."
            )


def _is_covered(entry: Declaration, others: Sequence[Declaration]) -> bool:
    """Whether another entry does the same for that test. A skip overrules an xfail, so it covers one."""
    return any(
        (other.test, other.operator, other.variant) == (entry.test, entry.operator, entry.variant)
        and other.kind in (entry.kind, "skip")
        and other.devices in (None, entry.devices)
        and not (other.condition or other.per_sample or other.dtypes)
        for other in others
    )


def _name_of(node: ast.AST) -> str:
    """`vmap_fail` for that name, and for `TestVmap.vmap_fail`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _is_skip_ops(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _name_of(node.func) == "skipOps"


def _named_test(node: ast.AST) -> str:
    """The test that `skipOps(cls, test, specs)` names, which need not be the method that it decorates."""
    match node:
        case ast.Call(args=[_, ast.Constant(value=str() as test), *_]) if _is_skip_ops(node):
            return test
    return ""


def _joined_display(node: ast.expr) -> Display | None:
    """The literal set or list whose elements all end up in the value of an expression, as in `shared.union({...})`."""
    match node:
        case ast.Set() | ast.List() | ast.Tuple():
            return node
        case ast.Call(func=ast.Name(id="set") | ast.Attribute(attr="union"), args=[*_, last]):
            return _joined_display(last)
        case ast.BinOp(op=ast.BitOr() | ast.Add()):
            return _joined_display(node.right) or _joined_display(node.left)
    return None


def _base_folder(files: Sequence[Path], root: Path | None) -> Path:
    """The folder from which the diff names its files: the checkout, their repository, or the working directory."""
    common = Path(os.path.commonpath([path.parent for path in files]))
    repository = next((folder for folder in (common, *common.parents) if (folder / ".git").exists()), None)
    choices = [real_path(folder) for folder in (root, repository, Path.cwd()) if folder]
    return next((folder for folder in choices if common.is_relative_to(folder)), common)


def _diff(path: Path, folder: Path, before: str, after: str) -> str:
    name = path.relative_to(folder).as_posix()
    old, new = (f"{side}/{name}" for side in "ab")
    end = "\t" if " " in name else ""  # Git marks the end of such a name.
    # Only a line feed ends a line for git. A carriage return belongs to the line.
    lines = [re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after)]
    diff = "".join(
        line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(lines[0], lines[1], old + end, new + end)
    )
    # With git's own header, the names count from the top of the repository, wherever in it the diff is applied.
    return f"diff --git {old} {new}\n{diff}" if diff and (folder / ".git").exists() else diff
