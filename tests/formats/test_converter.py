import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assistant, chat, system, user

from mlx_dataprep.errors import UsageError
from mlx_dataprep.formats.converter import Converter
from mlx_dataprep.formats.detect import detect_type, looks_like
from mlx_dataprep.formats.fields import LeftOut, Unconvertible
from mlx_dataprep.formats.registry import TYPES
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.raw import Cells

QA = chat("q", "a")
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
TOOL = {"name": "f", "parameters": {}}


def convert(row, type="auto", mapping=None, **options):
    converter = Converter(DatasetSpec("a.json", type=type, mapping=mapping or {}, options=options))
    converter.choose("a.json", [row])
    [result] = converter(row)
    converter.verify_mapping([row], complete=True)
    return result


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in zip(turns[::2], turns[1::2], strict=True)]


def call(number, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "f", "arguments": arguments}}


@pytest.mark.parametrize(
    ("row", "name", "expected"),
    [
        ({"instruction": "q", "input": "", "output": "a", "text": "rendered"}, "alpaca", QA),
        ({"Instruction ": "q", "INPUT": "i", "Output": 7}, "alpaca", chat("q\n\ni", "7")),
        (
            {"instruction": "q", "output": "a", "system": "s", "history": [["h", "r"]]},
            "alpaca",
            {"messages": [system("s"), *chat("h", "r", "q", "a")["messages"]]},
        ),
        ({"instruction": "q", "context": "c", "response": "a"}, "gpteacher", chat("q\n\nc", "a")),
        ({"question": "q", "answer": "a", "label": 1}, "qa", QA),
        ({"input": "q", "output": "a"}, "qa", QA),
        ({"prompt": [user("q")], "completion": [assistant("a")]}, "qa", QA),
        ({"system_prompt": "s", "question": "q", "response": "a"}, "qa", {"messages": [system("s"), *QA["messages"]]}),
        (
            {"instruction": "Human: say Human: hi\nAssistant:hi\nHuman:q\nAssistant: ", "input": "", "output": " a"},
            "belle",
            chat("say Human: hi", "hi", "q", "a"),
        ),
        ({"instruction": "Human: q Assistant:", "output": "a"}, "belle", QA),
        ({"instruction": "q", "instances": [{"input": "", "output": "a"}]}, "self_instruct", QA),
        ({"question": "q", "choices": ["x", 2], "solution": "a"}, "explainchoice", chat('q\n\n- "x"\n- "2"', "a")),
        ({"conversations": sharegpt("Human", "q", "gpt", "a")}, "sharegpt", QA),
        ({"messages": json.dumps(QA["messages"])}, "messages", QA),
        (QA["messages"], "messages", QA),
        ({"conversation": [{"input": "q", "output": "a"}]}, "exchanges", QA),
        ({"text": "t", "id": 1}, "text", {"text": "t"}),
        ({"segments": [{"text": "t", "label": 0}]}, "input_output", {"segments": [{"label": False, "text": "t"}]}),
        (PAIR, "preference", PAIR),
        ({"system": "s", "question": "q", "chosen": "a", "rejected": "b"}, "preference", {"system": "s", **PAIR}),
        ({"chosen_messages": QA["messages"], "rejected_messages": chat("q", "b")["messages"]}, "preference", PAIR),
        ({**QA, "prompt": "q", "chosen": QA["messages"], "rejected": chat("q", "b")["messages"]}, "preference", PAIR),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}, "preference", PAIR),
        (
            {
                "conversations": sharegpt("human", "h", "gpt", "r", "human", "q"),
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            "preference",
            {"prompt": chat("h", "r", "q")["messages"], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        ),
        (
            {
                "prompt": "q",
                "answers": [{"answer": text, "rank": rank} for rank, text in ((3, "c"), (1, "a"), (2, "b"))],
            },
            "zephyr.nectar",
            PAIR,
        ),
        ({"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": "a", "rejected": "b"}, "preference", PAIR),
        (
            {"input": chat("q"), "preferred_output": [assistant("a")], "non_preferred_output": [assistant("b")]},
            "preference",
            PAIR,
        ),
        ({"instruction": "q", "input": "", "context": "c", "output": "a"}, "alpaca", chat("q\n\nc", "a")),
        ({"input": [user("q")], "output": "a"}, "qa", QA),
        (chat("q") | {"response": "a"}, "messages", QA),
        (Cells(conversations=repr(sharegpt("human", "it's", "gpt", "a\n"))), "sharegpt", chat("it's", "a\n")),
        (Cells(messages=str(np.array(QA["messages"]))), "messages", QA),
        ({**QA, "label": False}, "kto", {"prompt": "q", "completion": "a", "label": False}),
        ({"instruction": "q", "output": "a", "kto_tag": 1}, "kto", {"prompt": "q", "completion": "a", "label": True}),
    ],
)
def test_shapes_are_detected_and_converted(row, name, expected):
    assert looks_like(row) == name
    assert convert(row) == convert(row, name) == expected
    assert convert(expected) == expected


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("alpaca:chatml", {"instruction": "q", "output": "a"}, QA),
        ("completion", {"prompt": "q", "completion": "a"}, QA),
        ("completion", {"text": "t"}, {"text": "t"}),
        ("oasst", {"INSTRUCTION": "q", "RESPONSE": "a"}, QA),
        ("jeopardy", {"question": "q", "category": "c", "answer": "a"}, chat("q\n\nc", "what is a")),
        ("context_qa", {"article": "t", "question": "q", "answer": "a"}, chat("t\n===\nq", "a")),
        (
            "context_qa.load_v2",
            {"context": "t", "question": "q", "answer": "a"},
            chat("Context: t\nQuestion: q", "Answer: a"),
        ),
        (
            "reflection",
            {"instruction": "q", "output": "a", "reflection": "b", "corrected": "c"},
            chat("q", "a\n\nb\n\nc"),
        ),
        (
            "creative_acr.load_critique",
            {"instruction": "q", "answer": "a", "scores": {"tone": 3}, "critiques": "c"},
            chat("q\n\na", "scores:\n  tone: 3\ncritiques: c"),
        ),
        ("turns", {"data": ["q", {"message": "a"}]}, QA),
        ("chatml.icr", {"input": "q", "chosen": "a", "rejected": "b"}, PAIR),
        ("llama3", {"instruction": "q", "chosen_response": "a", "rejected_response": "b"}, PAIR),
        (
            "chatml.argilla_chat",
            {"completion": QA["messages"], "label": True},
            {"prompt": "q", "completion": "a", "label": True},
        ),
    ],
)
def test_named_types(name, row, expected):
    assert convert(row, name) == expected


def test_function_calls_become_tool_calls_that_their_results_name():
    calls = json.dumps([{"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": '{"x": 2}'}])
    turns = sharegpt("human", "q", "gpt", "Wait.", "function_call", calls, "observation", "1", "observation", {"y": 2})
    assert convert({"conversations": turns, "tools": json.dumps([TOOL])}) == {
        "messages": [
            user("q"),
            assistant("Wait.", tool_calls=[call(1, x=1), call(2, x=2)]),
            {"role": "tool", "content": "1", "tool_call_id": "call00001"},
            {"role": "tool", "content": '{"y": 2}', "tool_call_id": "call00002"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
    }
    assert convert(QA | {"tools": "[]"}) == convert(QA | {"tools": ""}) == QA


@pytest.mark.parametrize("key", ["text", "value"])
def test_content_parts_are_flattened(key):
    parts = [("reasoning", "r"), ("text", "a"), ("text", "b"), ("tool_call", '{"name": "f", "arguments": {}}')]
    row = {"messages": [user("q"), assistant([{"type": kind, key: text} for kind, text in parts])]}
    assert convert(row)["messages"][1] == assistant("ab", reasoning_content="r", tool_calls=[call(1)])


def test_training_marks_survive_only_where_they_say_something():
    marks = [
        user("q") | {"loss_weight": 0.0},
        assistant("a", loss=False),
        user("q") | {"weight": 1},
        assistant("a", weight=1),
    ]
    assert [message.get("weight") for message in convert({"messages": marks})["messages"]] == [None, 0, 1, None]
    assert [message.get("weight") for message in convert(QA, roles_to_train=["human"])["messages"]] == [1, 0]
    assert convert(QA, roles_to_train=["gpt"]) == QA
    row = {"messages": [*QA["messages"], user("q"), assistant("a", train=True)]}
    assert [message.get("weight") for message in convert(row, roles_to_train=[])["messages"]] == [None, 0, None, None]
    row = {"messages": [user("q"), assistant("a", learn=False)]}
    assert convert(row, mapping={"weight": "learn"})["messages"][1] == assistant("a", weight=0)


def test_a_table_can_hold_a_pair_as_json():
    row = Cells(Chosen=json.dumps(QA["messages"]), Rejected=json.dumps(chat("q", "b")["messages"]))
    assert convert(row) == PAIR


def test_mappings_and_options():
    row = {"messages": [{"role": "client", "content": "q"}], "chosen": "a", "rejected": "b"}
    assert convert(row, mapping={"user": "client"}) == PAIR
    assert convert({"Client": "q", "Agent": "a"}, mapping={"user": "client", "assistant": "agent"}) == QA
    assert convert({"question": "q", "answer": "a", "doc": None}, mapping={"input": "doc"}) == QA
    assert convert({"a": {"b": ["q"]}, "Out Put": "a"}, mapping={"question": "a.b.0", "answer": "out_put"}) == QA
    assert convert({"instruction": "x", "input": "q", "output": "a"}, "alpaca", {"instruction": "input"}) == QA
    assert convert({"instruction": "q", "output": "x", "better": "a"}, mapping={"answer": "better"}) == QA
    assert convert(QA | {"images": ["a.png"]}, mapping={"images": ""}) == QA
    thought = {"messages": [user("q"), assistant("a", reasoning_content="r")]}
    assert convert({"question": "q", "CoT": "r", "response": "a"}, mapping={"reasoning": "CoT"}) == thought
    row = {"log": [{"who": "Client", "says": "q"}, {"who": "agent", "says": "a"}]}
    mapping = {"messages": "log", "role": "who", "content": "says", "user": "client"}
    assert convert(row, mapping=mapping, roles={"assistant": ["agent"]}) == QA
    row = {"messages": [system("s"), user("q"), assistant("<think>r</think>\na")]}
    assert convert(row, drop_system_message=True, split_thinking=True) == {
        "messages": [user("q"), assistant("a", reasoning_content="r")]
    }
    row = {"task": "{q}", "output": "a"}
    assert convert(row, "user_defined", {"instruction": "task"}, format="{{{instruction}}}") == chat("{{q}}", "a")
    assert convert(PAIR, "chat_template", rl="preference") == PAIR


@pytest.mark.parametrize(
    ("row", "rule", "said"),
    [
        ({"conversations": sharegpt("humna", "q")}, "unknown-role", "Did you mean 'human'"),
        (QA | {"images": ["a.png"]}, "unsupported-media", "images"),
        ([user([{"type": "input_audio", "input_audio": {}}])], "unsupported-media", "input_audio"),
        ([user([{"type": "txet", "text": "q"}])], "invalid-record", "txet"),
        ([{"role": "user", "contents": "q"}], "invalid-record", "no value for 'content'"),
        ([user("q"), assistant("a", weight=0.5)], "invalid-record", "0 or 1"),
        ({"conversations": sharegpt("function_call", "f(1)")}, "invalid-tool-call", "Not valid JSON"),
        ({"instruction": "q", "output": "a", "history": "[['a' 'b', 'c']]"}, "invalid-record", "Not valid JSON"),
        ({"question": "q", "answer": ["a", "b"]}, "invalid-record", "a list, not text"),
        ({"chosen": QA["messages"], "rejected": chat("x", "b")["messages"]}, "invalid-record", "different prompts"),
        ({"chosen": QA["messages"], "rejected": [user("q")]}, "no-final-answer", "rejected"),
        ({"instruction": "Human: a\nHuman: b\nAssistant:", "output": "c"}, "role-order", "take turns"),
    ],
)
def test_what_cannot_be_converted_says_why(row, rule, said):
    with pytest.raises(Unconvertible, match=said) as caught:
        convert(row)
    assert caught.value.fault.rule == rule


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"type": "alpacca"}, "Did you mean 'alpaca'"),
        ({"type": "missing_module:f"}, "Cannot load the type"),
        ({"type": "alpaca", "mapping": {"imput": "extra"}}, "Did you mean 'input'"),
        ({"type": "alpaca", "mapping": {"input": "extar"}}, "Did you mean 'extra'"),
        ({"type": "alpaca", "mapping": {"extra": "context"}}, "--map context=extra"),
        ({"type": "alpaca", "rl": "preference"}, "rl asks for preference"),
        ({"roles_to_train": ["assistent"]}, "Did you mean 'assistant'"),
        ({"type": "user_defined", "format": "{instruction.__class__}"}, "neither a column"),
    ],
)
def test_a_setting_that_cannot_be_meant_is_refused(arguments, said):
    with pytest.raises(UsageError, match=said):
        convert({"instruction": "q", "output": "a", "extra": "e"}, **arguments)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"question": {"0": "q", "1": "r"}, "answer": {"0": "a", "1": "b"}}, "orient='records'"),
        ({"0": {"question": "q", "answer": "a"}}, "orient='records'"),
        (Cells({"When?": "", "At eight.": ""}), "add a header line"),
    ],
)
def test_a_table_that_mapping_would_lose_rows_of_is_explained(row, said):
    with pytest.raises(UsageError, match=said):
        convert(row)


def test_the_type_comes_from_many_rows():
    rows = [{"instruction": "q", "text": "t"}, *[{"instruction": "q", "output": "a", "text": "t"}] * 2]
    assert detect_type(rows, {}) == "alpaca"
    assert detect_type([*rows, {"instruction": "Human: q\nAssistant:", "output": "a"}], {}) == "belle"


def test_a_custom_type_is_one_function(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("own_types.py").write_text("def ask(row):\n    return {'question': row['x'], 'answer': 'a'}\n")
    Path("own-1.dist-info").mkdir()
    Path("own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
    Path("own-1.dist-info/entry_points.txt").write_text("[mlx_dataprep.types]\nasked = own_types:ask\n")
    assert [convert({"x": "q"}, name) for name in ("own_types:ask", "own_types.py:ask", "asked")] == [QA] * 3
    with pytest.raises(Unconvertible, match="KeyError"):
        convert({}, "own_types:ask")


KEYS = "messages role content type text tool_calls function name tools weight prompt chosen rejected label history"
KEYS += " instruction output question answer answers rank instances segments choices completion"
WORDS = ["user", "assistant", "tool", "function_call", "text", "tool_call", "", "[]", "Human: a\nAssistant:"]
ROWS = st.recursive(
    st.sampled_from([None, True, 1, 0.5, *WORDS, user("q"), assistant("a"), TOOL]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=6),
    max_leaves=14,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(ROWS)
def test_no_row_causes_a_traceback_or_is_changed(row):
    before = json.dumps(row)
    for name in ("auto", *{shape.convert: name for name, shape in TYPES.items()}.values()):
        converter = Converter(DatasetSpec("a.json", type=name))
        with suppress(LeftOut, Unconvertible, UsageError):
            converter.choose("a.json", [row])
            assert all(map(looks_like, converter(row)))
    assert json.dumps(row) == before
