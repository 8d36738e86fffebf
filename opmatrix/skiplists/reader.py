"""From PyTorch's test files to their tests and entries. The files are parsed, never imported or run."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from opmatrix.model.records import Declaration, FoundTest, SkipLists
from opmatrix.model.transforms import Transform
from opmatrix.skiplists.calls import TESTS, Ops, SkipOps
from opmatrix.skiplists.entries import dtypes_of, mark_of, unresolved, with_condition
from opmatrix.skiplists.locate import ADDITIONAL_OPINFOS, LAGGING_OPINFOS
from opmatrix.skiplists.source import ParsedFile, too_deep
from opmatrix.skiplists.statements import DecoratedMethod, StatementWalker
from opmatrix.skiplists.values import AllOf, CollectionValue, DefinedClass, Opaque, Scope, Symbol, items_of
from opmatrix.system.errors import OpmatrixError

_LAGGING = "functorch_lagging_op_db"
Variants = tuple[tuple[str, str], ...]


def read_skip_lists(files: Sequence[Path], flags: Mapping[str, bool], label: Callable[[Path], str] = str) -> SkipLists:
    """`flags` are the test suite's switches, such as TEST_WITH_ROCM. A condition on any other is unresolved."""
    tests: list[FoundTest] = []
    entries: list[Declaration] = []
    for path in files:
        try:
            found = FileReader(path, label(path), flags)
        except RecursionError:
            raise too_deep(str(path)) from None
        if not found.tests and all(entry.kind == "unresolved" for entry in found.entries):
            raise OpmatrixError(
                f"{path}: none of the nine tests is in this file ({', '.join(TESTS)}). "
                "Give PyTorch's test/functorch/test_ops.py and test_vmap.py, or a port of them."
            )
        tests += found.tests
        entries += found.entries
    extras = [_additional_variants(folder) for folder in dict.fromkeys(path.parent for path in files)]
    return SkipLists(
        tuple(map(label, files)),
        tuple(tests),
        tuple(dict.fromkeys(entries)),
        None if None in extras else tuple(sorted({pair for pairs in extras for pair in pairs or ()})),
    )


class FileReader:
    """The tests and the entries of one file."""

    def __init__(self, path: Path, name: str, flags: Mapping[str, bool], text: str | None = None) -> None:
        self._path = path
        self._source = ParsedFile(path, name, text)
        self.walker = StatementWalker(self._source, flags)
        self.walker.walk()
        self.methods = [method for method in self.walker.methods.values() if _is_one_of_the_nine(method)]
        self.entries = list(self._named_entries(self.methods))
        self.tests = [self._test(method) for method in self.methods]
        self.entries += [replace(unresolved(self._source, node), test=node.attr) for node in self.walker.replaced]

    def with_text(self, text: str) -> "FileReader":
        """Read the file as if it held this text."""
        return FileReader(self._path, self._source.name, self.walker.flags, text)

    def _named_entries(self, methods: Sequence[DecoratedMethod]) -> Iterator[Declaration]:
        """The entries of `skipOps(cls, test, specs)`. They apply even if a fork has given the class another name."""
        defined = {(method.class_name, method.node.name) for method in methods}
        for entry in self.walker.named_entries:
            yield replace(entry, test_class=None) if (entry.test_class, entry.test) in defined else entry

    def _test(self, method: DecoratedMethod) -> FoundTest:
        name, source, transform = method.node.name, self._source, TESTS[method.node.name]
        test = FoundTest(
            name,
            source.name,
            method.node.lineno,
            dtypes=("float32",) if transform.differentiates else None,
            one_dtype=not transform.differentiates,
            test_class=method.class_name,
        )
        found = [unresolved(source, method.doubt)] if method.doubt else []
        for value, node in method.decorators:
            if isinstance(value, SkipOps):
                found += value.entries
            elif isinstance(value, Ops):
                selected = self._select(test, value)
                found += [] if selected else [unresolved(source, node)]
                test = selected or test
            elif (mark := mark_of(value, self.walker.flags)).kind == "unresolved":
                found.append(unresolved(source, node, mark))
            elif mark.kind not in ("tolerance", "other"):
                found.append(replace(mark, file=source.name, line=node.lineno))
        body = _BodyReader(self.walker, method.node, self.walker.globals.get(method.class_name), transform)
        body.read()
        on_the_test = []
        for declaration in found + body.declarations:
            if declaration.operator is None and declaration.kind != "unresolved":
                on_the_test.append(declaration)
            else:
                self.entries.append(replace(declaration, test=name))
        return replace(
            test,
            skips_inplace_operators=body.skips_inplace_operators,
            skipped_inplace_variants=body.skipped_inplace_variants,
            runs_without_forward_ad=body.runs_without_forward_ad,
            decorators=tuple(on_the_test),
        )

    def _select(self, test: FoundTest, ops: Ops) -> FoundTest | None:
        """Apply `@ops(...)`: the OpInfos and dtypes that the test runs for. None when they are unknown."""
        bound = ops.call.bind("op_list", "dtypes", "allowed_dtypes", "skip_if_dynamo") or {}
        items = items_of(bound.get("op_list"), ops.call.node)
        whole = {item.value.collection.name for item in items if isinstance(item.value, AllOf)}
        if not whole & {"op_db", _LAGGING}:
            return None
        wanted, allowed = bound.get("dtypes", Symbol("supported")), bound.get("allowed_dtypes")
        policy = wanted.name if isinstance(wanted, Symbol) else ""
        limits = [dtypes_of(limit) for limit in (allowed, None if policy else wanted) if limit is not None]
        if None in limits or policy not in ("", "supported", "any_one"):
            return None
        dtypes = tuple(dtype for dtype in limits[0] or () if dtype in (limits[-1] or ())) if limits else None
        operators = None if "op_db" in whole else _lagging_variants(self._path.parent)
        return replace(test, dtypes=dtypes, one_dtype=policy == "any_one", operators=operators)


def _is_one_of_the_nine(method: DecoratedMethod) -> bool:
    """Whether it is PyTorch's test of that name. Other classes have a `test_vjp` that does not run over OpInfos."""
    return method.class_name in TESTS[method.node.name].test_classes or any(
        isinstance(value, Ops | SkipOps) for value, _ in method.decorators
    )


class _BodyReader:
    """Reads the guards at the top level of a test, such as `if op.name in NAMES: self.skipTest(...)`."""

    def __init__(self, walker: StatementWalker, test: ast.FunctionDef, owner: object, transform: Transform) -> None:
        self._walker = walker
        self._test = test
        self._transform = transform
        self.skips_inplace_operators = False
        self.skipped_inplace_variants: tuple[str, ...] = ()
        self.runs_without_forward_ad: tuple[str, ...] = ()
        self.declarations: list[Declaration] = []
        """The test's other early exits."""
        parameters = [parameter.arg for parameter in test.args.args]
        self._scope: Scope = walker.globals.new_child(dict.fromkeys(parameters, Opaque(test)))
        if isinstance(owner, DefinedClass):
            self._scope["self"] = owner

    def read(self) -> None:
        for statement in self._test.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
                self._walker.run([statement], self._scope)
            elif _ends_the_test(statement):
                self._declare(Declaration("skip"), statement)
                break
            else:
                self._exits_in([statement])
        for node in ast.walk(self._test):
            if isinstance(node, ast.keyword) and node.arg == "skip_inplace":
                self.skipped_inplace_variants = self._names(node.value)

    def _exits_in(self, statements: list[ast.stmt]) -> None:
        """Follow an `if` and its `elif`s. A skip in any other place may hit any operator."""
        certain = True
        while len(statements) == 1 and isinstance(branch := statements[0], ast.If):
            ends = any(map(_ends_the_test, branch.body))
            if ends or _first_skip(branch.body):
                self._guard(branch.test, certain=certain and ends)
            certain, statements = certain and ends, branch.orelse
        if skip := _first_skip(statements) or next(filter(_ends_the_test, statements), None):
            self._declare(Declaration("unresolved"), skip)

    def _names(self, node: ast.expr) -> tuple[str, ...]:
        value = self._walker.value(node, self._scope)
        names = (value,) if isinstance(value, str) else value.strings() if isinstance(value, CollectionValue) else None
        if names is None:
            self._declare(Declaration("unresolved"), node)
        return tuple(dict.fromkeys(names or ()))

    def _guard(self, test: ast.expr, *, certain: bool = True) -> None:
        """Record what a condition skips. The guards that PyTorch's own tests have become facts about the test."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
            for alternative in test.values:
                self._guard(alternative, certain=certain)
            return
        parts = test.values if isinstance(test, ast.BoolOp) else [test]
        lacks = set(map(_negated_attribute, parts))
        if "supports_forward_ad" in lacks and self._transform.needs_forward_ad:
            for part in parts:
                if names := _compared_with_name(part, ast.NotIn, ast.NotEq):
                    self.runs_without_forward_ad += self._names(names)
        elif any(isinstance(part, ast.Call) and getattr(part.func, "id", "") == "is_inplace" for part in parts):
            self.skips_inplace_operators = True
        elif not ("supports_autograd" in lacks and self._transform.differentiates):
            self._other_guard(test, parts, certain=certain)

    def _other_guard(self, test: ast.expr, parts: list[ast.expr], *, certain: bool) -> None:
        named = next((part for part in parts if _compared_with_name(part, ast.In, ast.Eq)), None)
        others = [part for part in parts if part is not named]
        answers = [self._walker.holds(part, self._scope) for part in others]
        holds = False if False in answers else None if None in answers or not certain else True
        skip = with_condition(Declaration("skip"), holds, " and ".join(map(self._walker.source.quote, others)))
        if isinstance(named, ast.Compare):
            for operator in self._names(named.comparators[0]):
                self._declare(replace(skip, operator=operator), test)
        else:
            self._declare(skip, test)

    def _declare(self, declaration: Declaration, node: ast.expr | ast.stmt) -> None:
        source = self._walker.source
        if declaration.kind == "unresolved":
            self.declarations.append(unresolved(source, node, declaration))
        else:
            reason = "The test's body skips it."
            self.declarations.append(replace(declaration, reason=reason, file=source.name, line=node.lineno))


def _negated_attribute(node: ast.expr) -> str:
    """`supports_autograd` for `not op.supports_autograd`."""
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=ast.Attribute(attr=flag)):
            return flag
    return ""


def _compared_with_name(node: ast.expr, *operators: type[ast.cmpop]) -> ast.expr | None:
    """`NAMES` for `op.name in NAMES`."""
    match node:
        case ast.Compare(left=ast.Attribute(attr="name"), ops=[operator], comparators=[names]):
            return names if isinstance(operator, operators) else None
    return None


def _skips(node: ast.AST) -> bool:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", getattr(function, "id", "")) in ("skipTest", "SkipTest", "skip")


def _first_skip(statements: list[ast.stmt]) -> ast.Call | None:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return next((node for node in nodes if isinstance(node, ast.Call) and _skips(node)), None)


def _ends_the_test(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Return):
        return statement.value is None or isinstance(statement.value, ast.Constant) or _skips(statement.value)
    if isinstance(statement, ast.Raise):
        return statement.exc is not None and _skips(statement.exc)
    return isinstance(statement, ast.Expr) and _skips(statement.value)


def _additional_variants(folder: Path) -> Variants | None:
    """The OpInfos that only the checkout defines, or None when the name of one is unknown."""
    if not (folder / ADDITIONAL_OPINFOS).is_file():
        return None
    found = []
    for node in ast.walk(ParsedFile(folder / ADDITIONAL_OPINFOS).tree):
        if isinstance(node, ast.Call) and _makes_opinfo(node):
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            name = node.args[0] if node.args else keywords.get("name")
            pair = _strings(name, keywords.get("variant_test_name", ast.Constant("")))
            if pair is None:
                return None
            found.append(pair)
    return tuple(sorted(set(found)))


def _lagging_variants(folder: Path) -> Variants | None:
    """The part of `op_db` that functorch 0.2 tests, or None without its file."""
    if not (folder / LAGGING_OPINFOS).is_file():
        return None
    nodes = ast.walk(ParsedFile(folder / LAGGING_OPINFOS).tree)
    pairs = {_strings(*node.elts) for node in nodes if isinstance(node, ast.Tuple) and len(node.elts) == 2}
    return tuple(sorted(pair for pair in pairs if pair))


def _makes_opinfo(call: ast.Call) -> bool:
    name = str(getattr(call.func, "id", getattr(call.func, "attr", "")))
    return name.endswith("Info") and name != "DecorateInfo"


def _strings(name: ast.expr | None, variant: ast.expr) -> tuple[str, str] | None:
    match name, variant:
        case ast.Constant(value=str() as first), ast.Constant(value=str() as second):
            return first, second
    return None
