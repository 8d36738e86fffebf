"""From PyTorch's test files to their tests and entries. The files are parsed, never imported or run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from opmatrix.model.records import Declaration, FoundTest, SkipLists
from opmatrix.skiplists.bodies import BodyReader
from opmatrix.skiplists.calls import TESTS, Ops, SkipOps
from opmatrix.skiplists.marks import mark_of
from opmatrix.skiplists.siblings import additional_variants, lagging_variants
from opmatrix.skiplists.source import ParsedFile, too_deep
from opmatrix.skiplists.specs import dtypes_of, unresolved
from opmatrix.skiplists.statements import DecoratedMethod, StatementWalker
from opmatrix.skiplists.values import AllOf, Symbol, items_of
from opmatrix.system.errors import OpmatrixError

_LAGGING = "functorch_lagging_op_db"


def read_skip_lists(files: Sequence[Path], flags: Mapping[str, bool], label: Callable[[Path], str] = str) -> SkipLists:
    """`flags` are the test suite's switches, such as TEST_WITH_ROCM. A condition on any other is unresolved."""
    tests: list[FoundTest] = []
    entries: list[Declaration] = []
    for path in files:
        try:
            found = _FileReader(path, label(path), flags)
        except RecursionError:
            raise too_deep(str(path)) from None
        if not found.tests and all(entry.kind == "unresolved" for entry in found.entries):
            raise OpmatrixError(
                f"{path}: none of the nine tests is in this file ({', '.join(TESTS)}). "
                "Give PyTorch's test/functorch/test_ops.py and test_vmap.py, or a port of them."
            )
        tests += found.tests
        entries += found.entries
    extras = [additional_variants(folder) for folder in dict.fromkeys(path.parent for path in files)]
    return SkipLists(
        tuple(map(label, files)),
        tuple(tests),
        tuple(dict.fromkeys(entries)),
        None if None in extras else tuple(sorted({pair for pairs in extras for pair in pairs or ()})),
    )


class _FileReader:
    def __init__(self, path: Path, name: str, flags: Mapping[str, bool]) -> None:
        self._folder = path.parent
        self._source = ParsedFile(path, name)
        self._walker = StatementWalker(self._source, flags)
        self._walker.walk()
        methods = [method for method in self._walker.methods.values() if _is_one_of_the_nine(method)]
        self.entries = list(self._named_entries(methods))
        self.tests = [self._test(method) for method in methods]
        self.entries += [replace(unresolved(self._source, node), test=node.attr) for node in self._walker.replaced]

    def _named_entries(self, methods: Sequence[DecoratedMethod]) -> Iterator[Declaration]:
        """A fork's own name for the class is as good as PyTorch's."""
        defined = {(method.class_name, method.node.name) for method in methods}
        for entry in self._walker.named_entries:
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
            elif (mark := mark_of(value, self._walker.flags)).kind == "unresolved":
                found.append(unresolved(source, node, mark))
            elif mark.kind not in ("tolerance", "other"):
                found.append(replace(mark, file=source.name, line=node.lineno))
        body = BodyReader(self._walker, method.node, self._walker.globals.get(method.class_name), transform).read()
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
        """Apply `@ops(...)`: the OpInfos and dtypes that the test runs for. None when they cannot be told."""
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
        operators = None if "op_db" in whole else lagging_variants(self._folder)
        return replace(test, dtypes=dtypes, one_dtype=policy == "any_one", operators=operators)


def _is_one_of_the_nine(method: DecoratedMethod) -> bool:
    """Other classes have a `test_vjp` too, which does not run over OpInfos."""
    return method.class_name in TESTS[method.node.name].test_classes or any(
        isinstance(value, Ops | SkipOps) for value, _ in method.decorators
    )
