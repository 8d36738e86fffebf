"""What a test's own body leaves out."""

import ast
from dataclasses import dataclass, field

from msgspec.structs import replace

from opmatrix.model.records import Declaration
from opmatrix.model.transforms import Transform
from opmatrix.skiplists.marks import provided
from opmatrix.skiplists.specs import unresolved
from opmatrix.skiplists.statements import StatementWalker
from opmatrix.skiplists.values import CollectionValue, DefinedClass, Opaque, Scope


@dataclass
class BodyFacts:
    skips_inplace_operators: bool = False
    skipped_inplace_variants: tuple[str, ...] = ()
    runs_without_forward_ad: tuple[str, ...] = ()
    declarations: list[Declaration] = field(default_factory=list)
    """Its other early exits."""


class BodyReader:
    """Reads the guards at the top level of a test, such as `if op.name in NAMES: self.skipTest(...)`."""

    def __init__(self, walker: StatementWalker, test: ast.FunctionDef, owner: object, transform: Transform) -> None:
        self._walker = walker
        self._test = test
        self._transform = transform
        self._body = BodyFacts()
        parameters = [parameter.arg for parameter in test.args.args]
        self._scope: Scope = walker.globals.new_child(dict.fromkeys(parameters, Opaque(test)))
        if isinstance(owner, DefinedClass):
            self._scope["self"] = owner

    def read(self) -> BodyFacts:
        for statement in self._test.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
                self._walker.run([statement], self._scope)
            elif _leaves(statement):
                self._declare(Declaration("skip"), statement)
                break
            else:
                self._exits_in([statement])
        for node in ast.walk(self._test):
            if isinstance(node, ast.keyword) and node.arg == "skip_inplace":
                self._body.skipped_inplace_variants = self._names(node.value)
        return self._body

    def _exits_in(self, statements: list[ast.stmt]) -> None:
        """Follow an `if` and its `elif`s. A skip in any other place may hit any operator."""
        certain = True
        while len(statements) == 1 and isinstance(branch := statements[0], ast.If):
            leaves = any(map(_leaves, branch.body))
            if leaves or _first_skip(branch.body):
                self._guard(branch.test, certain=certain and leaves)
            certain, statements = certain and leaves, branch.orelse
        if skip := _first_skip(statements) or next(filter(_leaves, statements), None):
            self._declare(Declaration("unresolved"), skip)

    def _names(self, node: ast.expr) -> tuple[str, ...]:
        value = self._walker.value(node, self._scope)
        names = (value,) if isinstance(value, str) else value.strings() if isinstance(value, CollectionValue) else None
        if names is None:
            self._declare(Declaration("unresolved"), node)
        return tuple(dict.fromkeys(names or ()))

    def _guard(self, test: ast.expr, *, certain: bool = True) -> None:
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
            for alternative in test.values:
                self._guard(alternative, certain=certain)
            return
        parts = test.values if isinstance(test, ast.BoolOp) else [test]
        lacks = set(map(_lacked_flag, parts))
        if "supports_forward_ad" in lacks and self._transform.needs_forward_ad:
            for part in parts:
                if names := _compared_with_name(part, ast.NotIn, ast.NotEq):
                    self._body.runs_without_forward_ad += self._names(names)
        elif any(isinstance(part, ast.Call) and getattr(part.func, "id", "") == "is_inplace" for part in parts):
            self._body.skips_inplace_operators = True
        elif not ("supports_autograd" in lacks and self._transform.differentiates):
            self._other_guard(test, parts, certain=certain)

    def _other_guard(self, test: ast.expr, parts: list[ast.expr], *, certain: bool) -> None:
        named = next((part for part in parts if _compared_with_name(part, ast.In, ast.Eq)), None)
        others = [part for part in parts if part is not named]
        answers = [self._walker.holds(part, self._scope) for part in others]
        holds = False if False in answers else None if None in answers or not certain else True
        skip = provided(Declaration("skip"), holds, " and ".join(map(self._walker.source.quote, others)))
        if isinstance(named, ast.Compare):
            for operator in self._names(named.comparators[0]):
                self._declare(replace(skip, operator=operator), test)
        else:
            self._declare(skip, test)

    def _declare(self, declaration: Declaration, node: ast.expr | ast.stmt) -> None:
        source = self._walker.source
        if declaration.kind == "unresolved":
            self._body.declarations.append(unresolved(source, node, declaration))
        else:
            reason = "The test's body skips it."
            self._body.declarations.append(replace(declaration, reason=reason, file=source.name, line=node.lineno))


def _lacked_flag(node: ast.expr) -> str:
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


def _leaves(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Return):
        return statement.value is None or isinstance(statement.value, ast.Constant) or _skips(statement.value)
    if isinstance(statement, ast.Raise):
        return statement.exc is not None and _skips(statement.exc)
    return isinstance(statement, ast.Expr) and _skips(statement.value)
