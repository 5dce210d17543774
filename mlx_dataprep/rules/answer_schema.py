"""Validates answers against the user's JSON Schema, for `check` and `eval`. Nothing is ever fetched."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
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
_WRAPPERS = ("response_format", "json_schema", "function", "schema", "parameters", "input_schema")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_KNOWN = {*_KEYWORDS, *_MAPS, *_NESTED, "format", "multipleOf", "uniqueItems", "contains", "dependentRequired"}
_KNOWN |= {
    f"{bound}{what}" for bound in ("min", "max") for what in ("imum", "Length", "Items", "Properties", "Contains")
}
_KNOWN |= {"exclusiveMinimum", "exclusiveMaximum", "additionalItems", "unevaluatedItems", "unevaluatedProperties"}
_KNOWN |= {"dependencies", "title", "description", "default", "examples", "example", "propertyOrdering", "$id", "id"}


class AnswerSchema:
    """`name` says in errors where the schema came from."""

    def __init__(self, schema: Json, name: str = "The answer schema") -> None:
        import jsonschema_rs

        def refuse(uri: str) -> Any:
            raise ValueError("other files are not read; copy the definition into $defs")

        self.schema = schema
        try:
            self._validator = jsonschema_rs.validator_for(schema, validate_formats=True, retriever=refuse)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise UsageError(f"{name} is not a valid JSON Schema: {first_line(error)}. Correct it.") from None

    @classmethod
    def read(cls, path: str) -> "AnswerSchema":
        """Read a schema, also one that is wrapped as an API's `response_format` or as a tool."""
        try:
            schema = json.loads(Path(path).expanduser().read_bytes())
        except OSError as error:
            raise UsageError(f"Cannot read --answer-schema {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"--answer-schema {path} is not JSON: {first_line(error)}. Correct it.") from None
        for wrapper in _WRAPPERS:
            if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
                schema = schema[wrapper]
        if not isinstance(schema, dict) or _KEYWORDS.isdisjoint(schema):
            example = '{"type": "object", "required": ["city"]}'
            raise UsageError(f"--answer-schema {path} would accept any answer. Write a JSON Schema, such as {example}.")
        for key, meant in _misspelled(schema):
            raise UsageError(f"--answer-schema {path} has {quoted(key)}, which checks nothing. Did you mean {meant!r}?")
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


def _misspelled(schema: Any) -> Iterator[tuple[str, str]]:
    """The keys that are nearly keywords, with those keywords. A validator passes over any key that it does not know."""
    for part in schema if isinstance(schema, list) else [schema]:
        for key, value in part.items() if isinstance(part, dict) else ():
            if key in _MAPS and isinstance(value, dict):
                yield from _misspelled(list(value.values()))
            elif key in _NESTED:
                yield from _misspelled(value)
            elif key not in _KNOWN and not key.startswith("x-"):
                yield from ((key, meant) for meant in get_close_matches(key, sorted(_KNOWN), n=1, cutoff=0.8))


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
