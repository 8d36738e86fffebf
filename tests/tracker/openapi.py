"""Checks HTTP exchanges against GitHub's OpenAPI description."""

import json
import re

import jsonschema

_PATHS = {
    r"/issues": "/repos/{owner}/{repo}/issues",
    r"/issues/\d+": "/repos/{owner}/{repo}/issues/{issue_number}",
    r"/issues/\d+/comments": "/repos/{owner}/{repo}/issues/{issue_number}/comments",
}
# GitHub documents these for every endpoint, in prose only.
_ANYWHERE = {301, 307, 400, 401, 403, 410, 429, 500, 502}


def _as_json_schema(node):
    """OpenAPI 3.0 says `nullable` where JSON Schema has a type for null."""
    if node.get("nullable") is True:
        del node["nullable"]
        return {"anyOf": [{"type": "null"}, node]}
    return node


class Description:
    def __init__(self, path):
        self._document = json.loads(path.read_bytes(), object_hook=_as_json_schema)

    def problems(self, request, status, reply):
        tail = re.sub(r"^/(repos/[^/]+/[^/]+|repositories/\d+)", "", request.path)
        path = next((path for pattern, path in _PATHS.items() if re.fullmatch(pattern, tail)), None)
        operation = self._document["paths"].get(path, {}).get(request.method.lower())
        if operation is None:
            return [f"{request.method} {request.path} is not described"]
        parameters = {self._resolve(each)["name"] for each in operation["parameters"]}
        found = [f"unknown parameter {name}" for name in request.query if name not in parameters]
        if request.json is not None:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            found += self._errors(request.json, {**schema, "additionalProperties": False})
        if described := operation["responses"].get(str(status)):
            found += self._errors(reply, self._resolve(described)["content"]["application/json"]["schema"])
        elif status in _ANYWHERE:
            found += self._errors(reply, {"$ref": "#/components/schemas/basic-error"})
        elif status:
            found.append(f"{status} is not a reply to {request.method} {path}")
        return found

    def _resolve(self, node):
        if "$ref" not in node:
            return node
        _, _, kind, name = node["$ref"].split("/")
        return self._document["components"][kind][name]

    def _errors(self, instance, schema):
        validator = jsonschema.Draft7Validator({"allOf": [schema], "components": self._document["components"]})
        return [error.message for error in validator.iter_errors(instance)]
