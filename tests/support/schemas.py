"""Checks a document against its JSON Schema in docs/schemas."""

import json

import jsonschema

from tests.support.cli import ROOT


def validate(name, document):
    schema = json.loads((ROOT / "docs" / "schemas" / f"{name}.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(document, schema)
