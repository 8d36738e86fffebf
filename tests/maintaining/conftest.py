import json

import jsonschema
import pytest

from opmatrix.system.package import DATA


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def as_json(cli):
    """A command's JSON, checked against its published schema."""

    def run(command, *options):
        result = cli(command, *options, "--format", "json")
        assert result.exit_code == 0, result.stderr
        document = json.loads(result.stdout)
        jsonschema.validate(document, json.loads((DATA / "schemas" / f"{command}.schema.json").read_bytes()))
        return document

    return run
