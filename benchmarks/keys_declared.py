"""Check declared evidence against answer keys that were recorded by running PyTorch's own code.

    python benchmarks/keys_declared.py KEYS --pytorch-2.0 CHECKOUT --xpu-2.13 FOLDER

KEYS holds skip-lists-pytorch-2.0.json, skip-lists-xpu-2.13.json and ancestor-torch-2.0.1.json. The reader is checked
under any torch. Under torch 2.0.1 the matrix is also compared with discover_coverage's, and under 2.13.0 the port's
files are applied. The exit status is 1 when something differs that no stated rule explains.
"""

import argparse
import json
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from opmatrix import OperatorSet

sys.path.insert(0, str(Path(__file__).parent.parent))

from opmatrix.model.causes import Cause
from opmatrix.model.records import ACCELERATOR, OP_DB
from opmatrix.model.transforms import TESTED_TRANSFORMS, TRANSFORMS
from opmatrix.model.verdict import Source
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.skiplists.locate import test_files
from opmatrix.skiplists.reader import read_skip_lists

TRANSFORM_OF_TEST = {transform.test: name for name, transform in TRANSFORMS.items() if transform.test}
STAGES = {"apis": "apis", "ops": "operators", "outplace": "out_of_place", "care": "cared_about", "tested": "tested"}
failures = []


def check(what, found, expected):
    if found == expected:
        print(f"ok    {what}")
        return
    failures.append(what)
    if isinstance(found, set):
        found, expected = sorted(found - expected, key=str), sorted(expected - found, key=str)
    print(f"FAIL  {what}: found {found}, expected {expected}")


def as_in_key(entry):
    kind = "per-sample" if entry.per_sample else "conditional" if entry.condition else entry.kind
    device = "/".join(entry.devices).replace(ACCELERATOR, "<runtime>") if entry.devices else None
    return TRANSFORM_OF_TEST[entry.test], entry.operator, entry.variant, kind, device, entry.dtypes


def check_reader(key_path, files, flags):
    start = time.process_time()
    found = read_skip_lists(files, flags)
    seconds = time.process_time() - start
    key = {
        (each["transform"], each["op"], each["variant"], each["kind"], each["device"], dtypes and tuple(dtypes))
        for each in json.loads(key_path.read_text(encoding="utf-8"))
        for dtypes in [each["dtypes"] and [dtype.removeprefix("torch.") for dtype in each["dtypes"]]]
    }
    check(f"{key_path.name}: {len(key)} entries, read in {seconds:.2f} CPU s", set(map(as_in_key, found.entries)), key)
    check(f"{key_path.name}: the nine tests", {test.name for test in found.tests}, set(TRANSFORM_OF_TEST))


def stated_rule(workspace, row, transform, theirs):
    """The sentence of docs/cells.md by which a cell differs from discover_coverage's, or None."""
    verdict = row.cells[transform].verdict
    opinfos = [each for each in workspace.names.opinfos(row.name) if each.origin == OP_DB]
    findings = workspace.declarations.matches(row.name, TRANSFORMS[transform])
    named = [each for each in findings if each.declaration.test is not None]
    if theirs == "unknown":
        return "an API is mapped to its OpInfo by the function too, and not by name alone" if opinfos else None
    if theirs == "no" and verdict.source is not Source.EXEMPTION and not any(each.is_skip for each in findings):
        if any(not each.declaration.active for each in named):
            return "an inactive condition is not a skip"
        if any(each.declaration.kind in ("xfail", "skip") for each in named):
            return "a skip counts only for a dtype and device that the test uses"
        if any(each.declaration.kind in ("tolerance", "other") for each in named):
            return "a decorator that neither skips nor fails is not a skip"
        if TRANSFORMS[transform].needs_forward_ad and not all(each.supports_autograd for each in opinfos):
            return "each OpInfo is asked by itself, and one that is not differentiable needs no forward AD"
    if theirs == "yes" and verdict.cause is Cause.UNTESTED:
        if any(each.active and each.declaration.kind in ("xfail", "skip", "only") for each in findings):
            return "a skip of all tests says nothing about a transform"
        if any(each.is_inplace or not each.takes_tensors for each in opinfos):
            return "the test's body must not leave the operator out"
        if not any("float32" in each.dtypes_on("cpu") for each in opinfos):
            return "the test must run for one of the operator's dtypes"
    return None


def compare_cells(workspace, key):
    rows = {name: workspace.names.resolve(name) or name for name in key["cells"]}
    matrix = {
        row.name: row for row in OperatorSet.from_settings(workspace.settings).with_rows(rows.values()).matrix().rows
    }
    by_rule = defaultdict(list)
    for name, cells in key["cells"].items():
        for transform, theirs in cells.items():
            row = matrix[rows[name]]
            ours = row.cells[transform].verdict
            if str(ours.support) != theirs:
                rule = stated_rule(workspace, row, transform, theirs)
                by_rule[rule].append(f"{name} under {transform}: {theirs} there, {ours.support} ({ours.cause}) here")
    total = sum(map(len, key["cells"].values()))
    print(f"      {total - sum(map(len, by_rule.values()))} of {total} cells are the same")
    for rule, cells in by_rule.items():
        print(f"      {len(cells)} by the rule: {rule or 'NONE'}", *(f"        {cell}" for cell in cells), sep="\n")
    check("every differing cell follows from a stated rule", len(by_rule[None]), 0)


def compare_with_ancestor(key_path, root):
    key = json.loads(key_path.read_text(encoding="utf-8"))
    workspace = Workspace(Settings(pytorch_root=root, device="any"))
    for theirs, ours in STAGES.items():
        names = {api.name for api in getattr(workspace.funnel, ours)}
        check(f"funnel: {len(names)} {ours}", names, set(key["funnel"][theirs]))
    methods = {api.name.rpartition(".")[2] for api in workspace.funnel.method_only}
    check(f"funnel: {len(methods)} method_only", methods, set(key["funnel"]["method_only"]))
    for size in (60, 125, 160):
        names = key["sets"][f"top{size}"]
        matrix = OperatorSet.top(size, usage="github", pytorch_root=root, device="any").matrix()
        check(f"top {size}: the operators", {row.name for row in matrix.rows}, set(names))
        share = round(matrix.usage_share, 9)
        check(f"top {size}: {share:.1%} of usage", share, round(key["usage_share"][f"top{size}"], 9))
        for transform in TESTED_TRANSFORMS if size != 160 else ():
            counts = Counter(str(row.cells[transform].verdict.support) for row in matrix.rows)
            check(f"top {size}: {transform} {dict(counts)}", counts, Counter(key["cells"][n][transform] for n in names))
    compare_cells(workspace, key)
    comparisons = ["eq", "ne", "gt", "ge", "lt"]
    for device, expected in (("any", "no"), ("cpu", "yes")):
        matrix = OperatorSet.from_names(comparisons, pytorch_root=root, device=device).matrix("vmap")
        found = {str(row.cells["vmap"].verdict.support) for row in matrix.rows}
        check(f"{', '.join(comparisons)} under vmap with --device {device}: {expected}", found, {expected})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", type=Path)
    parser.add_argument("--pytorch-2.0", dest="checkout", type=Path, required=True, help="PyTorch at c10acb834d")
    parser.add_argument("--xpu-2.13", dest="port", type=Path, required=True, help="the folder of test_ops_xpu.py")
    arguments = parser.parse_args()
    port = (arguments.port / "test_ops_xpu.py", arguments.port / "test_vmap_xpu.py")
    catalog = Workspace(Settings()).catalog
    flags = {"TEST_XPU": False, **catalog.flags}
    print(f"torch {catalog.build.version}")
    check_reader(arguments.keys / "skip-lists-pytorch-2.0.json", test_files(arguments.checkout), flags)
    check_reader(arguments.keys / "skip-lists-xpu-2.13.json", port, flags)
    if catalog.build.release == "2.0.1":
        compare_with_ancestor(arguments.keys / "ancestor-torch-2.0.1.json", arguments.checkout)
    if catalog.build.release == "2.13.0":
        [row] = OperatorSet.from_names("bmm", skip_list=port).matrix("jvp").rows
        check("bmm under jvp on cpu, by the port's files: yes", row.cells["jvp"].verdict.cause, Cause.TESTED)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
