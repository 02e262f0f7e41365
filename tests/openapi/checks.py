"""Reads an OpenAPI document as a client would, and compares real answers with it."""

import jsonschema
import openapi_spec_validator

_UNDESCRIBED = {"content-length", "content-type"}  # OpenAPI says these by "content"


def refusals(document):
    """The 429 and 503 of each operation, such as ``{"GET /a": "429 503"}``, of a valid document."""
    openapi_spec_validator.validate(document)
    return {
        f"{method.upper()} {path}": " ".join(sorted({"429", "503"} & operation["responses"].keys()))
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }


def described(document, operation, status):
    method, path = operation.split()
    return document["paths"][path][method.lower()]["responses"][str(status)]


def check_answer(document, operation, answer, *, may_lack=()):
    """The answer has the headers and the body that are described, and nothing else."""
    response = described(document, operation, answer.status)
    sent = {name.lower() for name in answer.headers.keys()} - _UNDESCRIBED  # noqa: SIM118
    assert sent | set(may_lack) == {name.lower() for name in response["headers"]}
    for name, header in response["headers"].items():
        if (text := answer.headers.get(name)) is not None:
            jsonschema.validate(int(text) if text.isdigit() else text, header["schema"])
    reference = response["content"][answer.headers["Content-Type"]]["schema"]["$ref"]
    schema = document["components"]["schemas"][reference.rpartition("/")[2]]
    jsonschema.validate(answer.json, schema | {"additionalProperties": False})
