"""Validates answers against the user's JSON Schema, for `check` and `eval`. Nothing is ever fetched."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from mlx_dataprep.errors import UsageError, first_line
from mlx_dataprep.findings import quoted
from mlx_dataprep.records import Json
from mlx_dataprep.rules.answers import visible_answer

# A file without any of these is likely an example answer, and as a schema it would accept everything.
_KEYWORDS = {"$schema", "$ref", "type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "required", "items"}
_KEYWORDS |= {"properties", "patternProperties", "additionalProperties", "prefixItems", "propertyNames", "pattern"}


class AnswerSchema:
    """`name` says in errors where the schema came from."""

    def __init__(self, schema: Json, name: str = "The answer schema") -> None:
        import jsonschema_rs

        def refuse(uri: str) -> Any:
            raise ValueError("other files are not read; copy the definition into $defs")

        self.schema = schema
        try:
            self._validator = jsonschema_rs.validator_for(schema, retriever=refuse)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise UsageError(f"{name} is not a valid JSON Schema: {first_line(error)}. Correct it.") from None

    @classmethod
    def read(cls, path: str) -> "AnswerSchema":
        """Read a schema, also one that is wrapped as an API's `response_format`."""
        try:
            schema = json.loads(Path(path).expanduser().read_bytes())
        except OSError as error:
            raise UsageError(f"Cannot read --answer-schema {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"--answer-schema {path} is not JSON: {first_line(error)}. Correct it.") from None
        for wrapper in ("response_format", "json_schema", "schema"):
            if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
                schema = schema[wrapper]
        if not isinstance(schema, dict) or _KEYWORDS.isdisjoint(schema):
            example = '{"type": "object", "required": ["city"]}'
            raise UsageError(f"--answer-schema {path} would accept any answer. Write a JSON Schema, such as {example}.")
        return cls(schema, f"--answer-schema {path}")

    def fault(self, answer: str) -> str | None:
        """How an answer breaks the schema, in words that follow "The answer" and quote no value. None if it fits."""
        text = visible_answer(answer)
        try:
            value = msgspec.json.decode(text)
            if self._validator.is_valid(value):
                return None
            return f"breaks the schema: {_described(next(self._validator.iter_errors(value)))}"
        except (ValueError, msgspec.DecodeError, RecursionError):
            return "is in a code fence, so it is not JSON" if text.startswith("```") else "is not valid JSON"


def _described(error: Any) -> str:
    """Only the schema's own names are quoted: a key of the answer can be data."""
    path = list(error.schema_path)
    names = [name for before, name in pairwise(path) if before == "properties"]
    subject = quoted(names[-1]) if names else "the value"
    match path[-1:]:
        case ["required"]:
            return f"the required {quoted(error.kind.property)} is missing"
        case ["type"]:
            return f"{subject} must be of type {' or '.join(error.kind.types)}"
        case ["additionalProperties"]:
            return "a field is not declared"
    return f"its {quoted(path[-1] if path else 'false')} does not allow {subject}"
