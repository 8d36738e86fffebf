"""PyTorch's selective-build list, from model files, root operators and traces."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from msgspec import Struct
from torchgen.selective_build.operator import SelectiveBuildOperator, combine_operators
from torchgen.selective_build.selector import merge_kernel_metadata

from opmatrix.oplist.build_inputs import DependencyGraph, Model
from opmatrix.system.errors import OpmatrixError, did_you_mean, warn
from opmatrix.system.text import first_few
from opmatrix.tracer import unseen
from opmatrix.tracer.database import Calls, Usage


class BuildRule(Struct, frozen=True):
    """What a build asks for."""

    name: str | None = None
    model_name: str | None = None
    versions: Sequence[str] | None = None
    assets: Sequence[str] | None = None
    root_operators: Sequence[str] = ()
    training_root_operators: Sequence[str] = ()
    exact_roots: bool = False
    exact_closure: bool = False


class _Operators:
    """Operators merged as torchgen merges them, each with the models that need it."""

    def __init__(self) -> None:
        self._merged: dict[str, Any] = {}
        self._needed_by: dict[str, set[str]] = {}  # kept apart: torchgen would copy the whole list at each merge

    def add(self, names: Iterable[str], model: str | None, *, root: bool, training: bool, overloads: bool) -> None:
        flags = {"is_root_operator": root, "is_used_for_training": training, "include_all_overloads": overloads}
        for name in names:
            operator = SelectiveBuildOperator.from_yaml_dict(name, dict(flags))
            self._merged[name] = combine_operators(self._merged.get(name, operator), operator)
            self._needed_by.setdefault(name, set()).update([model] if model else [])

    def as_dict(self) -> dict[str, dict[str, Any]]:
        return {
            name: {**operator.to_dict(), "debug_info": sorted(self._needed_by[name])}
            for name, operator in self._merged.items()
        }


def select_models(models: Sequence[Model], rule: BuildRule) -> list[Model]:
    """The models of the rule's name, versions and assets. Each version and each asset must match some model."""
    named = [model for model in models if model.name == rule.model_name]
    if rule.versions is None:
        if models:
            warn("no model file is used, since --model-versions is not given.")
        return []
    chosen = [
        model
        for model in named
        if model.version in rule.versions and (rule.assets is None or model.asset in rule.assets)
    ]
    missing = [f"version {wanted}" for wanted in rule.versions if all(model.version != wanted for model in chosen)]
    missing += [f"asset {wanted}" for wanted in rule.assets or () if all(model.asset != wanted for model in chosen)]
    if not missing:
        return chosen
    if named:
        pairs = sorted({f"version {model.version} with asset {model.asset}" for model in named})
        remedy = f"The model files have {', '.join(pairs)}."
    else:
        names = sorted({model.name for model in models})
        remedy = "No model file has that name." + (
            did_you_mean(rule.model_name or "", names) or " Check --model-name and --models-yaml-path."
        )
    prefix = f"rule {rule.name}: " if rule.name else ""
    raise OpmatrixError(f"{prefix}model {rule.model_name} lacks {' and '.join(missing)}. {remedy}")


def everything(rule: BuildRule) -> dict[str, Any]:
    """The list of a build that is not selective."""
    origin: dict[str, Any] = {"model_name": rule.model_name, "asset_info": {}, "is_new_style_rule": False}
    return {"debug_info": [json.dumps(origin)], "include_all_operators": True, "operators": {}, "kernel_metadata": {}}


def operator_list(
    rule: BuildRule, models: Sequence[Model], graph: DependencyGraph | None, usage: Usage | None
) -> dict[str, Any]:
    """The selective-build document for a rule, the models that it selects, and a trace."""
    operators = _Operators()
    _add_static(operators, rule, models, graph)
    for model in models:
        if model.traced_operators is not None:
            for names, root in ((model.root_operators, True), (model.traced_operators, False)):
                operators.add(names, rule.model_name, root=root, training=model.train, overloads=False)
    if usage:
        _add_traces(operators, rule, usage, graph)
    listed = operators.as_dict()
    assets: dict[str, dict[str, list[str]]] = {}
    for model in sorted(models, key=lambda model: (model.asset, model.md5_hash)):
        assets.setdefault(model.asset, {"md5_hash": []})["md5_hash"].append(model.md5_hash)
    document = {
        # PyTorch's gen_oplist reads the first entry as JSON.
        "debug_info": [json.dumps({"asset_info": assets, "is_new_style_rule": rule.versions is not None})],
        "operators": listed,
        "custom_classes": sorted({name for model in models for name in model.custom_classes}),
        "build_features": sorted({name for model in models for name in model.build_features}),
        # A trace knows no kernel tags, and without them a build would leave out every dtype.
        "include_all_non_op_selectives": bool(usage) or any(op["include_all_overloads"] for op in listed.values()),
    }
    if tables := [model.kernel_metadata for model in models if model.kernel_metadata is not None]:
        merged: dict[str, list[str]] = {}
        for table in tables:
            merged = merge_kernel_metadata(merged, table)
        document["kernel_metadata"] = {tag: sorted(dtypes) for tag, dtypes in merged.items()}
    return document


def list_yaml(document: dict[str, Any]) -> str:
    return str(yaml.safe_dump(document, default_flow_style=False, sort_keys=True))


def _add_static(operators: _Operators, rule: BuildRule, models: Sequence[Model], graph: DependencyGraph | None) -> None:
    training = rule.training_root_operators
    of_models = (name for model in models if model.traced_operators is None for name in model.root_operators)
    roots = {*rule.root_operators, *training, *of_models}
    if not roots:
        return
    if graph is None:
        raise OpmatrixError("root operators that were not traced need their dependencies. Add --dep-graph-yaml-path.")
    model = rule.model_name
    operators.add(roots, model, root=True, training=False, overloads=not rule.exact_roots)
    closure = graph.closure(roots, training=False)
    operators.add(closure, model, root=False, training=False, overloads=not rule.exact_closure)
    operators.add(training, model, root=True, training=True, overloads=True)
    operators.add(graph.closure(training, training=True), model, root=False, training=True, overloads=True)


def _add_traces(operators: _Operators, rule: BuildRule, usage: Usage, graph: DependencyGraph | None) -> None:
    by_label: dict[str, list[Calls]] = {}
    for call in usage.calls:
        if call.level == "aten" and not call.func.startswith("higher_order::"):
            by_label.setdefault(call.label, []).append(call)
    if not by_label:
        raise OpmatrixError("the trace holds no ATen operators. Trace again with `--level kernels`.")
    if without := sorted({run.label for run in usage.runs if run.level == "api"} - by_label.keys()):
        warn(f"left out, since only their API calls were traced: {first_few(without, 10)}.")
    complete = {run.label for run in usage.runs if run.level == "kernels"}
    for label, calls in by_label.items():
        training = any(call.phase == "backward" for call in calls)
        names = {call.func for call in calls}
        roots = {call.func for call in calls if call.phase == "forward" and not call.within}
        operators.add(roots, label, root=True, training=training, overloads=False)
        operators.add(names, label, root=False, training=training, overloads=False)
        if graph and label not in complete:
            closure = graph.closure(names, training=training)
            operators.add(closure, label, root=False, training=training, overloads=training or not rule.exact_closure)
    if by_label.keys() - complete:
        warn(
            "a dispatch mode sees neither composite operators, such as aten::linear, nor those that kernels call. "
            "For a list to build from, trace with `--level kernels`."
        )
    for note in sorted(usage.notes.keys() - unseen.ABOUT_APIS_ONLY):
        warn(f"the list may lack operators. {note}")
