"""Write the published JSON schemas from the records: `python -m tools.schemas [NAME ...]`."""

import json
import pkgutil
import sys
from typing import Any

import msgspec

from opmatrix.model.snapshot import FORMAT, SCHEMA
from opmatrix.system.package import DATA

RECORDS = {
    "summary": "opmatrix.analysis.document:Document",
    "report": "opmatrix.analysis.document:Document",
    "explain": "opmatrix.analysis.explanation:Explanation",
    "apis": "opmatrix.analysis.apis:ApisDocument",
    "snapshot": "opmatrix.model.snapshot:Snapshot",
    "gaps": "opmatrix.analysis.gaps:Gaps",
    "audit": "opmatrix.analysis.audit:Audit",
    "diff": "opmatrix.analysis.diff:Diff",
    "check": "opmatrix.views.checks:CheckReport",
    "diagnose": "opmatrix.views.checks:DiagnoseReport",
    "usage": "opmatrix.analysis.usage:Overview",
}


def schema_of(name: str) -> dict[str, Any]:
    record = pkgutil.resolve_name(RECORDS[name])
    _, parts = msgspec.json.schema_components([record])
    root = parts.pop(record.__name__)
    root["properties"]["schema"] = {"const": 1}
    if name == "snapshot":
        root["properties"]["schema"] = {"enum": list(range(1, SCHEMA + 1))}
        root["properties"]["format"] = {"const": FORMAT}
    if name == "report":
        root["required"].append("operators")
    if name == "summary":
        del root["properties"]["operators"], root["properties"]["patterns"]
        del parts["OperatorDocument"], parts["CellDocument"]
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, **root, "title": f"opmatrix {name}", "$defs": parts}


if __name__ == "__main__":
    for name in sys.argv[1:] or RECORDS:
        text = json.dumps(schema_of(name), indent=1) + "\n"
        (DATA / "schemas" / f"{name}.schema.json").write_text(text, encoding="utf-8")
