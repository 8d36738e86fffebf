"""The published schemas follow the records. After changing a record, run this file with EXPECTTEST_ACCEPT=1."""

import json
import os
from pathlib import Path

import jsonschema
import msgspec
import pytest

from opmatrix.analysis.apis import ApisDocument
from opmatrix.analysis.audit import Audit
from opmatrix.analysis.diff import Diff
from opmatrix.analysis.document import Document
from opmatrix.analysis.explanation import Explanation
from opmatrix.analysis.gaps import Gaps
from opmatrix.model.snapshot import FORMAT, Snapshot
from opmatrix.system.resources import DATA

RECORDS = {"summary": Document, "report": Document, "explain": Explanation, "apis": ApisDocument, "snapshot": Snapshot}
RECORDS |= {"gaps": Gaps, "audit": Audit, "diff": Diff}


def generated(name):
    (_,), parts = msgspec.json.schema_components([RECORDS[name]])
    root = parts.pop(RECORDS[name].__name__)
    root["properties"]["schema"] = {"const": 1}
    if name == "snapshot":
        root["properties"]["format"] = {"const": FORMAT}
    if name == "report":
        root["required"].append("operators")
    if name == "summary":
        del root["properties"]["operators"], parts["OperatorDocument"], parts["CellDocument"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": f"opmatrix {name}",
        "$defs": parts,
    }


def published(name):
    return json.loads((DATA / "schemas" / f"{name}.schema.json").read_bytes())


def outline(schema):
    """The fields and words of a schema, without the layout, which depends on the version of msgspec."""
    parts = {"": schema, **schema["$defs"]}
    return {
        name: [sorted(part.get(key, ())) for key in ("properties", "required", "enum")] for name, part in parts.items()
    }


@pytest.mark.parametrize("name", RECORDS)
def test_published_schema_follows_the_records(name):
    if os.environ.get("EXPECTTEST_ACCEPT"):
        text = json.dumps(generated(name), indent=1) + "\n"
        (DATA / "schemas" / f"{name}.schema.json").write_text(text, encoding="utf-8")
    jsonschema.Draft202012Validator.check_schema(published(name))
    assert outline(published(name)) == outline(generated(name)), __doc__


@pytest.mark.usefixtures("releases")
@pytest.mark.parametrize(
    "command",
    [
        ["summary"],
        ["summary", "--forward-ad", "--evidence", "declared"],
        ["report", "--ops", "*"],
        ["explain", "nonzero"],
        ["explain", "histc", "--evidence", "declared"],
        ["explain", "Batching rule not implemented for aten::cat"],
        ["explain", "called random operation while in randomness error mode"],
        ["apis"],
        ["apis", "--per-test"],
        ["apis", "--list", "ranking"],
    ],
    ids=" ".join,
)
def test_output_is_valid(view, command):
    jsonschema.validate(json.loads(view(*command, "--format", "json")), published(command[0]))


def test_snapshot_is_valid_and_a_wrong_cause_is_not(small):
    text = Path(small).read_text(encoding="utf-8")
    jsonschema.validate(json.loads(text), published("snapshot"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(text.replace('"fallback"', '"slow"')), published("snapshot"))
