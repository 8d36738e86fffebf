"""Calls in a test file: the suite's helpers, the methods of collections, and the file's own small functions."""

import ast
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.records import Declaration
from opmatrix.model.transforms import TRANSFORMS
from opmatrix.skiplists.entries import SpecReader, called_mark, makes_spec, mark_of, truth, unresolved, with_condition
from opmatrix.skiplists.expressions import Evaluator, attribute
from opmatrix.skiplists.source import ParsedFile
from opmatrix.skiplists.values import (
    COPYING,
    READING,
    Accelerator,
    CollectionValue,
    DefinedClass,
    DefinedFunction,
    ImportedCall,
    Mark,
    Opaque,
    Scope,
    Spec,
    Symbol,
)

TESTS = {transform.test: transform for transform in TRANSFORMS.values() if transform.test}
_HARMLESS_BUILTINS = frozenset({"len", "print", "filter", "map", "any", "all", "zip", "enumerate", "isinstance"})
_DECORATE_INFO = ("decorators", "cls_name", "test_name", "device_type", "dtypes", "active_if")


class SkipOps(Struct, frozen=True):
    """`skipOps(specs)`, whose target is the method that it decorates."""

    entries: tuple[Declaration, ...]


class Ops(Struct, frozen=True, eq=False):
    """`@ops(...)`, which chooses the OpInfos and dtypes of a test."""

    call: ImportedCall


class CallEvaluator(Evaluator):
    def __init__(self, source: ParsedFile, flags: Mapping[str, bool]) -> None:
        super().__init__(source, flags)
        self.named_entries: list[Declaration] = []
        """The entries of calls that name their test. They take effect wherever in the file the call is."""
        self._specs = SpecReader(source, flags, self._per_sample)
        self._running: list[ast.AST] = []

    def call(self, node: ast.Call, scope: Scope) -> object:
        owner = self.value(node.func.value, scope) if isinstance(node.func, ast.Attribute) else None
        function = attribute(owner, node.func) if isinstance(node.func, ast.Attribute) else self.value(node.func, scope)
        positional = self.elements(node.args, scope)
        args = [item.value for item in positional]
        kwargs = {keyword.arg or "**": self.value(keyword.value, scope) for keyword in node.keywords}
        exact = "**" not in kwargs and not any(item.doubt for item in positional)
        result: object = None
        if isinstance(node.func, ast.Attribute) and exact:
            result = self._method(owner, node.func.attr, args, node)
        if result is None and isinstance(function, Symbol) and exact:
            result = self._imported(ImportedCall(function, args, kwargs, node))
        if result is None and isinstance(function, DefinedFunction) and exact:
            result = self._inline(function, args, kwargs, node)
        if result is None:
            self._assume_changed(node, [owner, function, *args, *kwargs.values()])
        return Opaque(node) if result is None else result

    def _method(self, owner: object, name: str, args: list[object], node: ast.Call) -> object:
        if owner == Symbol("set") and name == "union":
            owner = CollectionValue([], "set")
        if name in COPYING and isinstance(owner, CollectionValue | Symbol | Opaque) and owner != Symbol("copy"):
            result = self.editor.copy(owner, node)
            self.editor.change(result, COPYING[name], args, node, None)
            return result
        if not isinstance(owner, CollectionValue):
            return None
        if name not in READING:
            self.editor.change(owner, name, args, node, self.doubt)
        return Opaque(node)

    def _imported(self, call: ImportedCall) -> object:
        path, name = call.function.path, call.function.name
        if path in ("set", "frozenset", "list", "tuple", "sorted", "copy.copy", "copy.deepcopy"):
            items = self.editor.copy(call.args[0], call.node).items if call.args else []
            return CollectionValue(
                items, "tuple" if path in ("tuple", "frozenset") else "set" if path == "set" else "list"
            )
        if path in _HARMLESS_BUILTINS and not any(isinstance(arg, DefinedFunction) for arg in call.args):
            return Opaque(call.node)
        if name == "current_accelerator" or (path in ("getattr", "str") and call.args[:1] == [Accelerator()]):
            return Accelerator()
        if name == "namedtuple" and call.args[:1] in (["DecorateMeta"], ["SkipSpec"]):
            return Symbol(str(call.args[0]))
        if name == "skipOps":
            return self._skip_ops(call)
        if name == "ops":
            return Ops(call)
        if name == "DecorateInfo":
            self._note_decorate_info(call)
        return self._specs.from_call(call) if makes_spec(call) else called_mark(call, self.flags, self.source)

    def _skip_ops(self, call: ImportedCall) -> object:
        named = len(call.args) + len(call.kwargs) > 1
        bound = call.bind(*(("test_case_name", "base_test_name") if named else ()), "to_skip") or {}
        class_name, test = bound.get("test_case_name"), bound.get("base_test_name")
        if isinstance(test, str) and test not in TESTS:
            return Mark(Declaration("other"))
        specs = bound.get("to_skip", Opaque(call.node))
        self.count_steps(len(specs.items) if isinstance(specs, CollectionValue) else 0, call.node)
        entries = list(self._specs.declarations(specs, call.node.args[-1] if call.node.args else call.node))
        if not named:
            return SkipOps(tuple(entries))
        doubt = self.doubt if isinstance(test, str) and isinstance(class_name, str | None) else call.node
        for name in [test] if isinstance(test, str) else TESTS:
            for entry in entries:
                entry = unresolved(self.source, doubt, entry) if doubt and entry.active else entry
                self.named_entries.append(
                    replace(entry, test=name, test_class=class_name if isinstance(class_name, str) else None)
                )
        return Mark(Declaration("other"))

    def _note_decorate_info(self, call: ImportedCall) -> None:
        """The file adds a `DecorateInfo` to some OpInfo by hand. Which one is unknown, so the test is unresolved."""
        bound = call.bind(*_DECORATE_INFO) or {}
        test = bound.get("test_name")
        if mark_of(bound.get("decorators"), self.flags).kind not in ("tolerance", "other"):
            for name in TESTS.keys() & {test} if isinstance(test, str) else TESTS:
                self.named_entries.append(replace(unresolved(self.source, call.node), test=name))

    def _inline(
        self, function: DefinedFunction, args: list[object], kwargs: dict[str, object], node: ast.Call
    ) -> object:
        """Follow a function that only returns an expression."""
        parameters, returned = function.node.args, _returned(function)
        if returned is None or parameters.vararg or parameters.kwarg or function.node in self._running:
            return None
        names = [parameter.arg for parameter in parameters.posonlyargs + parameters.args]
        keywords = [parameter.arg for parameter in parameters.kwonlyargs]
        bound = ImportedCall(Symbol(""), args, kwargs, node).bind(*names, *keywords)
        if bound is None:
            return None
        defaults = dict(zip(names[::-1], parameters.defaults[::-1], strict=False))
        for name, default in (defaults | dict(zip(keywords, parameters.kw_defaults, strict=True))).items():
            if name not in bound and isinstance(default, ast.Constant):
                bound[name] = default.value
        self._running.append(function.node)
        result = self.value(returned, function.scope.new_child(dict.fromkeys(names + keywords, Opaque(node)) | bound))
        self._running.pop()
        return Spec(result.declaration, node) if isinstance(result, Spec) else result

    def _per_sample(self, effect: Declaration, predicate: object) -> Declaration:
        """Apply the predicate of `xfailIf` or `skipIf`. It may look at the sample, or just return a flag."""
        if not isinstance(predicate, DefinedFunction):
            return with_condition(effect, None, "")
        parameters = {part.arg for part in ast.walk(predicate.node.args) if isinstance(part, ast.arg)}
        returned, unknown = _returned(predicate), Opaque(predicate.node)
        scope = predicate.scope.new_child(dict.fromkeys(parameters, unknown))
        if returned and (holds := self.holds(returned, scope)) is not None:
            return with_condition(effect, holds, self.source.quote(returned))
        used = self._names_in(predicate.node)
        switches = [scope.get(name, Symbol(name)) for name in used if name.isupper()]
        if any(isinstance(switch, Symbol | Opaque) and truth(switch, self.flags) is None for switch in switches):
            return with_condition(effect, None, "")
        return replace(effect, per_sample=True) if used & parameters else with_condition(effect, None, "")

    def _names_in(self, code: ast.FunctionDef | ast.Lambda) -> set[str]:
        nodes = list(ast.walk(code))
        self.count_steps(len(nodes), code)
        return {part.id for part in nodes if isinstance(part, ast.Name)}

    def _assume_changed(self, node: ast.Call, involved: list[object]) -> None:
        """Code that we do not follow may change each collection that it is given or that it names."""
        seen: set[int] = set()
        while involved:
            value = involved.pop()
            if id(value) in seen or not isinstance(value, CollectionValue | DefinedFunction | DefinedClass):
                continue
            seen.add(id(value))
            if isinstance(value, CollectionValue):
                self.editor.mark_unknown(value, node)
                involved += [item.value for item in value.items]
                self.count_steps(len(value.items), node)
            elif isinstance(value, DefinedFunction):
                involved += self._reached_by(value, node)

    def _reached_by(self, function: DefinedFunction, node: ast.Call) -> list[object]:
        """The values that a function of the file names, and so may change. Its `global` names become unknown."""
        names = self._names_in(function.node)
        reached = [function.scope.get(name) for name in sorted(names)]
        for part in ast.walk(function.node):
            if isinstance(part, ast.Global):
                function.scope.maps[-1].update(dict.fromkeys(part.names, Opaque(node)))
            elif isinstance(part, ast.Attribute) and isinstance(part.value, ast.Name):
                reached.append(attribute(function.scope.get(part.value.id), part))
        if any(isinstance(value, Symbol) and value.name in ("skipOps", "DecorateInfo") for value in reached):
            self.named_entries += [replace(unresolved(self.source, node), test=name) for name in TESTS]
        return reached


def _returned(function: DefinedFunction) -> ast.expr | None:
    """The expression that a function returns, if it does nothing else but assert."""
    if isinstance(function.node, ast.Lambda):
        return function.node.body
    *before, last = function.node.body
    only_checks = all(
        isinstance(statement, ast.Assert)
        or (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        for statement in before
    )
    return last.value if only_checks and isinstance(last, ast.Return) else None
