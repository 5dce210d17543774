"""The rules null-padding and schema-mismatch."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support import assistant, found, read_jsonl, user, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.checking.parsed_row import judge_record
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.rules.row_settings import RowSettings

RULES = RowRules(RowSettings())
TEXT, COUNT = {"type": "string"}, {"type": "integer"}


def fields(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def row(schema, arguments, name="tide"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tool = {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": schema}}
    return {"messages": [user(f"Ask {name}."), assistant("", tool_calls=[call])], "tools": [tool]}


def faults(record):
    return [each for each in judge_record(record, RULES).faults if each.rule in ("null-padding", "schema-mismatch")]


def reported(record):
    return [fault.rule for fault in faults(record)]


def test_the_fix_undoes_a_round_trip_through_arrow():
    import datasets
    import pyarrow

    stop = fields(city=TEXT)
    rows = [
        row(fields(["port"], port=TEXT | {"enum": ["Leith"]}, days=COUNT), {"port": "Leith"}),
        row(fields(["sku"], sku=TEXT | {"description": "The code."}, days=COUNT), {"sku": "A1", "days": 2}, "stock"),
        row(fields(stops={"type": "array", "items": stop}), {"stops": [{"city": "Oslo"}]}, "route"),
        row(fields(stops={"type": "array", "items": fields(zip=TEXT)}), {"stops": [{"zip": "0150"}]}, "post"),
        row(fields(), {}, "now"),
        {"messages": [user("Hi"), assistant("Hello")]},
    ]
    padded = datasets.Dataset(pyarrow.Table.from_struct_array(pyarrow.array(rows))).to_list()
    data = write_jsonl(Path("train.jsonl"), padded)
    assert found(check(data)) == [("null-padding", line) for line in range(1, 7)]
    assert not found(freeze(data, "copy", fix=["null-padding"]).report)
    assert read_jsonl(Path("copy/train.jsonl")) == rows


def test_arguments_in_a_string_stay_a_string():
    data = write_jsonl(Path("train.jsonl"), [row(fields(port=TEXT), '{"port": "Malmö", "sku": null}')])
    freeze(data, "copy", fix=["null-padding"])
    assert read_jsonl(Path("copy/train.jsonl")) == [row(fields(port=TEXT), '{"port": "Malmö"}')]


@pytest.mark.parametrize(
    "schema",
    [
        fields(a={"type": ["string", "null"]}),
        fields(a={"anyOf": [TEXT, {"type": "null"}]}),
        fields(a=TEXT | {"default": None}),
        fields(a=TEXT | {"nullable": True}),
        fields(a={"enum": ["b", None]}),
        fields(a={"const": None}),
        fields(a={"type": "Optional[str]"}),
        fields(a={"$ref": "#/$defs/maybe"}) | {"$defs": {"maybe": {"type": ["string", "null"]}}},
        fields() | {"additionalProperties": True},
    ],
)
def test_a_null_that_the_schema_allows_is_no_finding(schema):
    assert reported(row(schema, {"a": None})) == []


def test_nulls_in_a_free_form_object_or_without_a_schema_are_meant():
    assert reported(row(fields(a={"type": "object"}), {"a": {"b": None}})) == []
    assert reported({"messages": row({}, {"a": None})["messages"]}) == []


def test_a_null_is_reported_once():
    assert reported(row(fields(a=TEXT) | {"additionalProperties": False}, {"a": None, "b": None})) == ["null-padding"]
    assert reported(row(fields(["a"], a=TEXT), {"a": None})) == ["schema-mismatch"]
    assert reported(row(fields(a=TEXT, b=None), {"a": 3, "b": None})) == ["null-padding", "schema-mismatch"]


@pytest.mark.parametrize("spell", [dict, json.dumps])
@pytest.mark.parametrize(
    ("schema", "arguments", "cause"),
    [
        (fields(["a"], a=TEXT), {"b": "canary"}, "the required 'a' is missing"),
        (fields(a=COUNT), {"a": "canary"}, "'a' must be of type integer"),
        (fields(a=COUNT | {"default": None}), {"a": "canary"}, "'a' must be of type integer"),
        (fields(a={"type": "int"}) | {"type": "dict"}, {"a": "canary"}, "'a' must be of type integer"),
        (fields(a={"enum": ["b"]}), {"a": "canary"}, "'enum'"),
        (fields(a=TEXT | {"pattern": "^(?!c)"}), {"a": "canary"}, "'pattern'"),
        (fields(a=TEXT) | {"additionalProperties": False}, {"canary": 1}, "not declared"),
        (fields() | {"additionalProperties": COUNT}, {"canary": "canary"}, "type integer"),
        (fields(a={"type": "array", "items": fields(b=COUNT)}), {"a": [{"b": "canary"}]}, "'b' must be"),
        (fields(a={"$ref": "#/definitions/n"}) | {"definitions": {"n": COUNT}}, {"a": "canary"}, "type integer"),
        (fields(a=COUNT | {"required": True}), {"a": "canary"}, "type integer"),
    ],
)
def test_a_mismatch_names_its_cause_and_no_value(schema, arguments, cause, spell):
    (fault,) = faults(row(schema, spell(arguments)))
    assert fault.rule == "schema-mismatch" and cause in fault.message and "canary" not in fault.message


@pytest.mark.parametrize(
    "schema",
    [
        *(fields(a={"type": name}) for name in ("str", "STRING", "any", "str, optional", "Union[int, str]", 7, [])),
        fields(a=TEXT | {"format": "email"}),
        fields(a=TEXT | {"pattern": "("}),
        fields(a={"minLength": "two"}),
        fields(a="string"),
        fields(a={"$ref": "#/nowhere"}),
        fields(a={"$ref": "#/properties/a"}),
        fields(a={"oneOf": [{"type": "date"}, TEXT]}),
        {"$ref": "#"},
        {"allOf": [{"$ref": "#"}]},
        {"properties": ["a"], "required": "a"},
        {"a": {"type": "str"}, "type": {"type": "int"}},
        "an object",
    ],
)
def test_an_odd_or_invalid_schema_raises_no_alarm(schema):
    assert reported(row(schema, {"a": "b", "big": 10**30})) == []


def test_a_rejected_answer_may_break_the_schema():
    good, bad = (row(fields(a=TEXT), {"a": value}) for value in ("b", 1))
    pair = {"prompt": good["messages"][:1], "tools": good["tools"]}
    assert reported(pair | {"chosen": good["messages"][1:], "rejected": bad["messages"][1:]}) == []
    assert reported(pair | {"chosen": bad["messages"][1:], "rejected": good["messages"][1:]}) == ["schema-mismatch"]


def test_nothing_is_fetched(tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    (file := tmp_path / "count.json").write_text(json.dumps(COUNT))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for address in (f"http://127.0.0.1:{server.server_port}/count.json", file.as_uri()):
            link = {"$ref": address}
            for schema in (
                fields(a=link),
                fields(a={"not": link}),
                fields() | {"unevaluatedProperties": link},
                fields(a={"$ref": "count.json"}) | {"$id": address, "$schema": address},
            ):
                assert reported(row(schema, {"a": "b"})) == []
            assert reported(row(fields(a=link, b=COUNT), {"a": "b", "b": "c"})) == ["schema-mismatch"]
        server.shutdown()
    assert requests == []
