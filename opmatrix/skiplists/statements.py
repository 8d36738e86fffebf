"""Walking a test file from top to bottom, as an import would, to find its tests."""

import ast
from collections import ChainMap
from collections.abc import Mapping, Sequence

from msgspec import Struct

from opmatrix.skiplists.calls import TESTS, CallEvaluator
from opmatrix.skiplists.source import Node, ParsedFile
from opmatrix.skiplists.values import (
    OPERATORS,
    CollectionValue,
    DefinedClass,
    DefinedFunction,
    Opaque,
    Scope,
    Symbol,
    items_of,
)

# A port of the tests may define these itself. Its copies are taken to do what PyTorch's do.
_KNOWN_HELPERS = frozenset({"skipOps", "opsToleranceOverride", "expectedFailureIf"})
Decorators = list[tuple[object, ast.expr]]


class DecoratedMethod(Struct, frozen=True):
    """A method with the name of one of the nine tests."""

    node: ast.FunctionDef
    class_name: str
    decorators: Decorators
    """The method's decorators, and then those of its class."""
    doubt: Node | None


class StatementWalker(CallEvaluator):
    def __init__(self, source: ParsedFile, flags: Mapping[str, bool]) -> None:
        super().__init__(source, flags)
        self.globals: Scope = ChainMap()
        self.methods: dict[tuple[str, str], DecoratedMethod] = {}
        self.replaced: list[ast.Attribute] = []
        """Where a test is assigned or deleted after its class was made."""
        self._classes: list[tuple[str, Decorators]] = []

    def walk(self) -> None:
        self.run(self.source.tree.body, self.globals)

    def run(self, statements: Sequence[ast.stmt], scope: Scope, doubt: Node | None = None) -> None:
        for statement in statements:
            with self.inside(statement, doubt):
                self._statement(statement, scope)

    def assign(self, target: ast.expr, value: object, scope: Scope) -> None:
        if isinstance(target, ast.Attribute) and target.attr in TESTS:
            self.replaced.append(target)
        elif isinstance(target, ast.Name) and self._classes:
            self.methods.pop((self._classes[-1][0], target.id), None)
            if self.doubt and len(scope.maps) == 2 and target.id in self.globals:  # else the module's value shows
                scope.maps[0].setdefault(target.id, self.globals[target.id])
        super().assign(target, value, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.Assign():
                value = self.value(node.value, scope)
                for target in node.targets:
                    self.assign(target, value, scope)
            case ast.AnnAssign(value=ast.expr() as given):
                self.assign(node.target, self.value(given, scope), scope)
            case ast.AugAssign():
                self._augment(node, scope)
            case ast.Expr():
                self.value(node.value, scope)
            case ast.Delete():
                for target in node.targets:
                    self.assign(target, Opaque(node), scope)
            case ast.If():
                self._branch(node, scope)
            case ast.For():
                self._loop(node, scope)
            case ast.With():
                self.run(node.body, scope)
            case ast.FunctionDef():
                self._define(node, scope)
            case ast.ClassDef():
                self._class(node, scope)
            case ast.Try() | ast.While() | ast.Match():
                self._undecided(node, scope)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                name, path = alias.asname or alias.name, f"{node.module or '.'}.{alias.name}"
            else:
                name = alias.asname or alias.name.partition(".")[0]
                path = alias.name if alias.asname else name
            earlier = scope.get(name)
            # `try: from a import x`, `except ImportError: from b import x` is one helper.
            if not (self.doubt and isinstance(earlier, Symbol) and earlier.name == alias.name):
                self.bind(name, Symbol(path), scope.maps[0])

    def _augment(self, node: ast.AugAssign, scope: Scope) -> None:
        old, operand = self.value(node.target, scope), self.value(node.value, scope)
        if isinstance(old, CollectionValue) and old.mutable:
            self.editor.change(old, OPERATORS.get(type(node.op), ""), [operand], node, self.doubt)
        else:
            self.assign(node.target, self.combine(old, node.op, operand, node), scope)

    def _branch(self, node: ast.If, scope: Scope) -> None:
        is_main = self.source.quote(node.test).replace('"', "'") == "__name__ == '__main__'"
        holds = False if is_main else self.holds(node.test, scope)
        if holds is not False:
            self.run(node.body, scope, None if holds else node.test)
        if not holds:
            self.run(node.orelse, scope, node.test if holds is None else None)

    def _loop(self, node: ast.For, scope: Scope) -> None:
        inner = list(ast.walk(node))
        self.count_steps(len(inner), node)
        jump = next((part for part in inner if isinstance(part, ast.Break | ast.Continue)), None)
        for item in items_of(self.value(node.iter, scope), node.iter):
            outer, self.doubt = self.doubt, None  # inside the loop, its variable is certain
            self.assign(node.target, item.value, scope)
            self.doubt = outer
            self.run(node.body, scope, item.doubt or jump)
        self.run(node.orelse, scope, jump)

    def _undecided(self, node: ast.Try | ast.While | ast.Match, scope: Scope) -> None:
        """Follow every block with a doubt, since any of them may or may not run."""
        if isinstance(node, ast.Match):
            blocks = [case.body for case in node.cases]
        elif isinstance(node, ast.Try):
            blocks = [node.body, *(handler.body for handler in node.handlers), node.orelse, node.finalbody]
        else:
            blocks = [node.body, node.body, node.orelse]  # a second round sees what the first changed
        for block in blocks:
            self.run(block, scope, node)

    def _define(self, node: ast.FunctionDef, scope: Scope) -> None:
        is_test = node.name in TESTS and bool(self._classes)
        # Other tests matter only where `skipOps` names one of ours.
        relevant = [decorator for decorator in node.decorator_list if is_test or self._is_skip_ops(decorator, scope)]
        decorators = [(self.value(decorator, scope), decorator) for decorator in relevant]
        if is_test:
            class_name, of_class = self._classes[-1]
            self.methods[class_name, node.name] = DecoratedMethod(node, class_name, decorators + of_class, self.doubt)
        value: object = Opaque(node) if node.decorator_list else DefinedFunction(node, self.globals)
        self.bind(node.name, Symbol(node.name) if node.name in _KNOWN_HELPERS else value, scope.maps[0])

    def _is_skip_ops(self, decorator: ast.expr, scope: Scope) -> bool:
        if not isinstance(decorator, ast.Call) or len(decorator.args) + len(decorator.keywords) < 3:
            return False
        function = self.value(decorator.func, scope)
        return isinstance(function, Symbol) and function.name == "skipOps"

    def _class(self, node: ast.ClassDef, scope: Scope) -> None:
        decorators = [(self.value(decorator, scope), decorator) for decorator in node.decorator_list]
        bases = [self.value(base, scope) for base in node.bases]
        members: dict[str, object] = {}
        self._classes.append((node.name, decorators))
        self.run(node.body, self.globals.new_child(members))
        self._classes.pop()
        for base in bases:
            members = {**base.members, **members} if isinstance(base, DefinedClass) else members
        self.count_steps(len(members), node)
        self.bind(node.name, DefinedClass(members), scope.maps[0])
