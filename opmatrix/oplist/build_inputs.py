"""The YAML inputs of a selective build: model files and the operator dependency graph."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from opmatrix.model.names import parse_kernel, without_overload
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.files import MEGABYTE, read_text

SIZE_LIMIT = 32 * MEGABYTE
DEPTH_LIMIT = 20
VALUES_LIMIT = 3_000_000
_BASE, _TRAINING_ROOT = "__BASE__", "__ROOT__"
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_MODEL_KEYS = (
    "model",
    "train",
    "root_operators",
    "traced_operators",
    "kernel_metadata",
    "custom_classes",
    "build_features",
)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Model(Struct, frozen=True):
    name: str
    version: str
    asset: str
    md5_hash: str
    root_operators: list[str]
    traced_operators: list[str] | None
    """The operators that a trace of the model saw. It is None for a model whose operators come from static analysis."""
    train: bool
    kernel_metadata: dict[str, list[str]] | None
    custom_classes: list[str]
    build_features: list[str]


class DependencyGraph(Struct, frozen=True):
    depends: dict[str, set[str]]

    def closure(self, roots: Iterable[str], *, training: bool) -> set[str]:
        """The roots without their overloads, and all that they and the runtime call. Empty if there are no roots."""
        found = {without_overload(root) for root in roots}
        waiting = [*found, _BASE, *([_TRAINING_ROOT] if training else [])] if found else []
        while waiting:
            fresh = self.depends.get(waiting.pop(), set()) - found
            found |= fresh
            waiting += fresh
        return found - {_BASE, _TRAINING_ROOT}


def operator_name(spelling: str) -> str:
    """The name as a build needs it, `aten::relu`. For `aten.relu` or `aten::relu.default` it would select nothing."""
    name = spelling.strip()
    if name in (_BASE, _TRAINING_ROOT):
        return name
    if (kernel := parse_kernel(name)) is None:
        raise ValueError(f"{spelling[:80]!r} is not an operator's name, such as aten::add.Tensor")
    return str(kernel)


class _File:
    """Reads YAML nodes, not values, so that errors have lines, and version 1.10 and hash 0123 stay as written."""

    def __init__(self, path: Path, what: str) -> None:
        self.path = path
        text = read_text(path, what, SIZE_LIMIT)
        try:
            self._check_limits(text)
            self.root = yaml.compose(text, _LOADER)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            tabs = mark and "\t" in text.split("\n")[min(mark.line, text.count("\n"))]
            place = f"{path}:{mark.line + 1}" if mark else path
            hint = " Indent with spaces, not tabs." if tabs else ""
            raise OpmatrixError(f"{place}: not valid YAML: {problem}.{hint}") from None

    def _check_limits(self, text: str) -> None:
        """Count values with the aliases expanded, before anything recurses or expands them."""
        total = 0
        opened: list[tuple[str | None, int]] = []
        sizes: dict[str | None, int] = {}
        for event in yaml.parse(text, _LOADER):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, total))
                sizes[event.anchor] = VALUES_LIMIT  # an alias inside its own anchor would expand for ever
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = opened.pop()
                sizes[anchor] = total - start
            total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(opened) > DEPTH_LIMIT or total > VALUES_LIMIT:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise OpmatrixError(
                    f"{self.path}:{line}: past the limit of {DEPTH_LIMIT} levels of nesting or "
                    f"{VALUES_LIMIT:,} values, aliases included."
                )

    def error(self, node: Any, problem: str) -> OpmatrixError:
        return OpmatrixError(f"{self.path}:{node.start_mark.line + 1 if node else 1}: {problem}")

    def mapping(self, node: Any, what: str, *, required: Iterable[str] = (), any_case: bool = True) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} should be a mapping of `key: value`.")
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key_node, value in node.value:
            key = self.text(key_node, "a key")
            key = key.lower().replace("-", "_") if any_case else key
            if key == "<<":
                for parent in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited.update(self.mapping(parent, what, any_case=any_case))
            elif own.setdefault(key, value) is not value:
                raise self.error(key_node, f"`{key}` comes twice in {what}. Keep one.")
        found = {**inherited, **own}
        for key in required:
            if key not in found:
                raise self.error(node, f"{what} lacks `{key}`.")
        return found

    def items(self, node: Any, what: str) -> list[Any]:
        if node is None or node.tag.endswith(":null"):
            return []
        if node.tag.endswith(":set") and isinstance(node, yaml.MappingNode):
            return [key for key, _ in node.value]
        if not isinstance(node, yaml.SequenceNode):
            raise self.error(node, f"{what} should be a list.")
        return list(node.value)

    def text(self, node: Any, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, f"{what} should be a single value.")
        return str(node.value).strip()

    def texts(self, node: Any, what: str) -> list[str]:
        return [self.text(item, f"an item of {what}") for item in self.items(node, what)]

    def operator(self, node: Any) -> str:
        try:
            return operator_name(self.text(node, "an operator"))
        except ValueError as error:
            raise self.error(node, f"{error}.") from None


def read_model(path: Path) -> Model:
    file = _File(path, "model file")
    top = file.mapping(file.root, "a model file", required=("model", "root_operators"))
    for key in top.keys() - _MODEL_KEYS:
        # Other keys are ignored, but not a typo that would turn a traced model into a static one.
        if close := difflib.get_close_matches(key, set(_MODEL_KEYS) - top.keys(), cutoff=0.85):
            raise file.error(top[key], f"unknown key `{key}`. Did you mean {close[0]}?")
    identity = ("name", "version", "asset", "md5_hash")
    model = file.mapping(top["model"], "`model`", required=identity)
    name, version, asset, md5_hash = (file.text(model[key], f"`{key}`") for key in identity)

    def operators(key: str) -> list[str]:
        return [file.operator(item) for item in file.items(top[key], f"`{key}`")]

    traced, train, kernels = None, "false", None
    if "traced_operators" in top:
        traced = operators("traced_operators")
        train = file.text(top["train"], "`train`").lower() if "train" in top else ""
        if train not in _TRUE + _FALSE:
            raise file.error(top.get("train", file.root), "with `traced_operators`, `train` must be true or false.")
    if "kernel_metadata" in top and not top["kernel_metadata"].tag.endswith(":null"):
        tags = file.mapping(top["kernel_metadata"], "`kernel_metadata`", any_case=False)
        kernels = {tag: file.texts(dtypes, f"`{tag}`") for tag, dtypes in tags.items()}
    classes, features = (file.texts(top.get(key), f"`{key}`") for key in ("custom_classes", "build_features"))
    roots = operators("root_operators")
    return Model(name, version, asset, md5_hash, roots, traced, train in _TRUE, kernels, classes, features)


def read_dependency_graph(path: Path) -> DependencyGraph:
    file = _File(path, "dependency graph")
    depends: dict[str, set[str]] = {}

    def entry(node: Any) -> tuple[str, Any]:
        if isinstance(node, yaml.ScalarNode):
            return without_overload(file.operator(node)), None
        fields = file.mapping(node, "an entry of the graph", required=("name",))
        for key in fields.keys() - {"name", "depends"}:
            if hint := did_you_mean(key, ["depends"]):
                raise file.error(node, f"unknown key `{key}`.{hint}")
        return without_overload(file.operator(fields["name"])), fields.get("depends")

    for node in file.items(file.root, "the dependency graph"):
        name, callees = entry(node)
        depends.setdefault(name, set()).update(entry(callee)[0] for callee in file.items(callees, "`depends`"))
    if not depends:
        raise OpmatrixError(f"{path}: the dependency graph is empty, so the list would lack all that the roots call.")
    return DependencyGraph(depends)
