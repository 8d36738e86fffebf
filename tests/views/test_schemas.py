"""The published schemas follow the records. After changing a record, run `python -m tools.schemas`."""

import json
from pathlib import Path

import jsonschema
import pytest

from opmatrix.system.package import DATA
from tools.schemas import RECORDS, schema_of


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
    jsonschema.Draft202012Validator.check_schema(published(name))
    assert outline(published(name)) == outline(schema_of(name)), __doc__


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
