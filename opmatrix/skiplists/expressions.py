"""Evaluating a test file's expressions without running them. Whatever is not understood becomes Opaque."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager

from opmatrix.skiplists.entries import truth
from opmatrix.skiplists.source import NESTING_LIMIT, Node, ParsedFile, too_deep
from opmatrix.skiplists.values import (
    OPERATORS,
    Accelerator,
    AllOf,
    CollectionValue,
    ContainerEditor,
    DefinedClass,
    DefinedFunction,
    Element,
    Opaque,
    Scope,
    Symbol,
    in_doubt,
    is_plain,
    items_of,
    merge_branches,
)
from opmatrix.system.errors import OpmatrixError

STEP_LIMIT = 1_000_000
_Comprehension = ast.SetComp | ast.ListComp | ast.GeneratorExp


class Evaluator(ABC):
    """Evaluates every expression but a call, which `CallEvaluator` adds."""

    def __init__(self, source: ParsedFile, flags: Mapping[str, bool]) -> None:
        self.source = source
        self.flags = flags
        self.editor = ContainerEditor(self.count_steps)
        self.doubt: Node | None = None
        """The condition or loop that makes it uncertain whether the current code runs. None if it certainly does."""
        self.steps = 0
        self._depth = 0

    def count_steps(self, steps: int, node: Node) -> None:
        """Count work towards the limit, so that a file of nested loops is refused rather than followed for hours."""
        self.steps += steps
        if self.steps > STEP_LIMIT:
            raise OpmatrixError(
                f"{self.source.name}:{node.lineno}: reading takes more than the limit of {STEP_LIMIT:,} steps. "
                "Write the skip lists out as plain sets."
            )

    @contextmanager
    def inside(self, node: Node, doubt: Node | None = None) -> Iterator[None]:
        """Go one level deeper. With a `doubt`, the code in there may or may not run."""
        self.count_steps(1, node)
        if self._depth >= NESTING_LIMIT:
            raise too_deep(f"{self.source.name}:{node.lineno}")
        outer = self.doubt
        self._depth += 1
        self.doubt = outer or doubt
        yield
        self._depth -= 1
        self.doubt = outer

    def value(self, node: ast.expr, scope: Scope, doubt: Node | None = None) -> object:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return scope.get(node.id, Symbol(node.id))
        with self.inside(node, doubt):
            return self._compound(node, scope)

    def holds(self, node: ast.expr, scope: Scope) -> bool | None:
        return truth(self.value(node, scope), self.flags)

    @abstractmethod
    def call(self, node: ast.Call, scope: Scope) -> object: ...

    def assign(self, target: ast.expr, value: object, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, Opaque(value.node) if isinstance(value, AllOf) else value, scope.maps[0])
        elif isinstance(target, ast.Tuple | ast.List):
            items = items_of(value, target)
            fits = len(items) == len(target.elts) and not any(item.doubt for item in items)
            for index, element in enumerate(target.elts):
                self.assign(element, items[index].value if fits else Opaque(target), scope)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, Opaque(target), scope)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            owner = self.value(target.value, scope)
            if isinstance(owner, DefinedClass) and isinstance(target, ast.Attribute):
                self.bind(target.attr, value, owner.members)
            else:
                self.editor.mark_unknown(owner, target)
                self.editor.mark_unknown(value, target)

    def bind(self, name: str, value: object, names: MutableMapping[str, object]) -> None:
        if self.doubt and name in names:
            value = merge_branches(names[name], value, self.doubt)
            self.count_steps(
                len(value.items) + len(value.may_be) if isinstance(value, CollectionValue) else 0, self.doubt
            )
        names[name] = value

    def _compound(self, node: ast.expr, scope: Scope) -> object:
        match node:
            case ast.Call():
                return self.call(node, scope)
            case ast.Attribute():
                return attribute(self.value(node.value, scope), node)
            case ast.Set() | ast.List() | ast.Tuple():
                items = self.elements(node.elts, scope)
                return CollectionValue(
                    items, "set" if isinstance(node, ast.Set) else "list" if type(node) is ast.List else "tuple"
                )
            case ast.Dict(keys=[]):
                return CollectionValue([], "set")
            case ast.SetComp() | ast.ListComp() | ast.GeneratorExp():
                return CollectionValue(
                    self._comprehend(node, 0, scope), "set" if isinstance(node, ast.SetComp) else "list"
                )
            case ast.BinOp():
                return self.combine(self.value(node.left, scope), node.op, self.value(node.right, scope), node)
            case ast.UnaryOp(op=ast.Not()):
                holds = self.holds(node.operand, scope)
                return Opaque(node) if holds is None else not holds
            case ast.BoolOp():
                return self._and_or(node, scope)
            case ast.Compare(ops=[operator], comparators=[right]):
                return self._compare(self.value(node.left, scope), operator, self.value(right, scope), node)
            case ast.IfExp():
                return self._conditional(node, scope)
            case ast.NamedExpr():
                value = self.value(node.value, scope)
                self.assign(node.target, value, scope)
                return value
            case ast.Lambda():
                return DefinedFunction(node, scope)
            case ast.JoinedStr():
                return self._f_string(node, scope)
            case ast.Subscript():
                return self._subscript(self.value(node.value, scope), self.value(node.slice, scope), node)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                value = self.value(child, scope, node)
                if isinstance(node, ast.Dict):  # it may be changed through the dictionary
                    self.editor.mark_unknown(value, node)
        return Opaque(node)

    def elements(self, nodes: list[ast.expr], scope: Scope) -> list[Element]:
        items: list[Element] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.editor.copy(self.value(node.value, scope), node).items
            else:
                self.count_steps(1, node)
                items.append(Element(self.value(node, scope), node))
        return items

    def combine(self, left: object, operator: ast.operator, right: object, node: Node) -> object:
        if isinstance(left, str) and isinstance(right, str) and isinstance(operator, ast.Add):
            self.count_steps(len(left) + len(right), node)
            return left + right
        method = OPERATORS.get(type(operator))
        if method is None or is_plain(left) or is_plain(right):
            return Opaque(node)
        result = self.editor.copy(left, node)
        self.editor.change(result, method, [right], node, None)
        return result

    def _comprehend(self, node: _Comprehension, level: int, scope: Scope) -> list[Element]:
        if level == len(node.generators):
            return [Element(self.value(node.elt, scope), node.elt)]
        generator, found = node.generators[level], []
        for item in items_of(self.value(generator.iter, scope), generator.iter):
            with self.inside(node, item.doubt):
                inner = scope.new_child()
                self.assign(generator.target, item.value, inner)
                filters = [self.holds(condition, inner) for condition in generator.ifs]
                if False not in filters:
                    doubt = item.doubt or (generator.ifs[filters.index(None)] if None in filters else None)
                    with self.inside(node, doubt):
                        found += in_doubt(self._comprehend(node, level + 1, inner), doubt)
        return found

    def _and_or(self, node: ast.BoolOp, scope: Scope) -> object:
        decisive, doubt = isinstance(node.op, ast.Or), None
        for operand in node.values:
            value = self.value(operand, scope, doubt)
            holds = truth(value, self.flags)
            if holds is decisive and doubt:  # the truth is known even so, but not the value
                return decisive if isinstance(value, bool | Symbol) else Opaque(node)
            if holds is decisive:
                return value
            doubt = node if holds is None else doubt
        return Opaque(node) if doubt else value

    def _compare(self, left: object, operator: ast.cmpop, right: object, node: Node) -> object:
        negated = isinstance(operator, ast.NotEq | ast.IsNot | ast.NotIn)
        if isinstance(operator, ast.In | ast.NotIn):
            self.count_steps(len(right.items) if isinstance(right, CollectionValue) else 0, node)
            names = right.strings() if isinstance(right, CollectionValue) else None
            return Opaque(node) if names is None or not isinstance(left, str) else (left in names) != negated
        if isinstance(operator, ast.Eq | ast.NotEq | ast.Is | ast.IsNot) and is_plain(left) and is_plain(right):
            return (left == right) != negated
        return Opaque(node)

    def _conditional(self, node: ast.IfExp, scope: Scope) -> object:
        holds = self.holds(node.test, scope)
        if holds is not None:
            return self.value(node.body if holds else node.orelse, scope)
        body, orelse = self.value(node.body, scope, node.test), self.value(node.orelse, scope, node.test)
        # `"cuda" if torch.cuda.is_available() else "cpu"` is the accelerator in use, spelt out.
        asks_for_body = isinstance(body, str) and self.source.quote(node.test) == f"torch.{body}.is_available()"
        if asks_for_body and orelse in ("cpu", Accelerator()):
            return Accelerator()
        return merge_branches(body, orelse, node.test)

    def _subscript(self, owner: object, index: object, node: Node) -> object:
        items = owner.items if isinstance(owner, CollectionValue) else []
        self.count_steps(len(items), node)
        if isinstance(index, int) and index < len(items) and not any(item.doubt for item in items):
            return items[index].value
        for item in items:  # any of them may be the one that was taken out, and be changed later
            self.editor.mark_unknown(item.value, node)
        return Opaque(node)

    def _f_string(self, node: ast.JoinedStr, scope: Scope) -> object:
        text = ""
        for part in node.values:
            if isinstance(part, ast.FormattedValue) and part.conversion == -1 and not part.format_spec:
                part = part.value
            value = self.value(part, scope)
            if not isinstance(value, str) and value not in range(100):
                return Opaque(node)
            text += str(value)
            self.count_steps(len(str(value)), node)
        return text


def attribute(owner: object, node: ast.Attribute) -> object:
    if isinstance(owner, Symbol):
        return Symbol(f"{owner.path}.{node.attr}")
    if isinstance(owner, DefinedClass):
        return owner.members.get(node.attr, Opaque(node))
    return owner if isinstance(owner, Accelerator) and node.attr == "type" else Opaque(node)
