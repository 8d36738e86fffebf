"""Made-up matrices, and ways to look at a merged body."""

import os
import re
from functools import cache

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from msgspec.structs import replace

from opmatrix.model.matrix import Basis, Matrix, Row
from opmatrix.model.records import Build, Measurement, ProbeSettings
from opmatrix.model.rule import Cell, measured_verdict
from opmatrix.model.snapshot import upgraded
from opmatrix.tracker.merge import Merger
from tests.builders import failed, issue, passed

YES = passed()
NO = failed("raises", "RuntimeError: no rule")
SLOW = failed("fallback", "fell back", kernels=["aten::slow"])
UNKNOWN = Measurement(inconclusive=1, note="not finite")


def missing(reason):
    """Skip, unless this is a run that must leave nothing out."""
    if os.environ.get("OPMATRIX_TEST_REQUIRE_ALL") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


WRONG = failed("wrong_result", "off by 3", passed=2)


class ByDesign(Measurement, frozen=True):
    """A measurement whose failure an exemption calls intended."""


BY_DESIGN = ByDesign(failed=1, dtype="float32", failure=NO.failure)


def with_failure(measurement, **fields):
    return replace(measurement, failure=replace(measurement.failure, **fields))


def with_issues(*issues):
    """Each issue is a cause, a trigger and a root."""
    found = tuple(
        issue(cause, trigger, "off by 1", root=root, call="torch.op(float32[])") for cause, trigger, root in issues
    )
    return passed(edges=True, issues=found)


@cache
def _cell(measurement):
    verdict = replace(measured_verdict(measurement), by_design=isinstance(measurement, ByDesign))
    return Cell(verdict, verdict, None, verdict, measurement, None)


def matrix(cells, transforms=("vmap",), version="2.99.0", device="cpu"):
    """`cells` maps operators, most used first, to one measurement for all transforms, or a tuple with one for each."""
    rows = []
    for rank, (name, found) in enumerate(cells.items()):
        each = found if isinstance(found, tuple) else [found] * len(transforms)
        usage = len(cells) - rank
        runs = upgraded({name: dict(zip(transforms, each, strict=True))})[name]
        rows.append(Row(name, usage, usage, True, {transform: _cell(run) for transform, run in runs.items()}))
    settings = ProbeSettings(device, "float32")
    basis = Basis(
        Build(version, "", ""), device, "float32", "measured", "all", "a made-up count", "", (), settings, "0.2.0"
    )
    return Matrix(basis, tuple(transforms), tuple(rows), 1.0)


def merge(body, cells, transforms=("vmap",), **options):
    """Merge, and check on the way that a second run changes nothing."""
    merger = Merger(matrix(cells, transforms), **options)
    merged = merger.merge(body or "", "body").body
    assert merger.merge(merged, "body").body == merged
    return merged


def checklists(body):
    """The block from its first section on, without what is hidden, the details, and the counts."""
    text = re.sub(r"(?m)^.* <!--more .*\n|^<sub>\d.*\n", "", body[body.index("### ") :])
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r" ?<!--.*?-->", "", text))
    return text.strip().replace("\N{EM DASH}", "--").replace("\N{MIDDLE DOT}", "|") + "\n"


def item(body, name):
    return next(line for line in body.splitlines() if re.match(rf"- \[.\] `{re.escape(name)}`", line))


def edit(body, name, change):
    line = item(body, name)
    return body.replace(line, change(line), 1)


def tick(line):
    return line.replace("[ ]", "[x]", 1)


def rendered(markdown):
    return cmarkgfm.github_flavored_markdown_to_html(markdown, options=Options.CMARK_OPT_UNSAFE)
