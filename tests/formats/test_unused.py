"""Columns that hold content and are not read."""

import json
from pathlib import Path

import pytest
from source_rows import converted, texts, write_table
from support import chat, write_data, write_jsonl

from mlx_dataprep import check

QA = {"question": "Two and two?", "answer": "Four."}
ALPACA = {"instruction": "Add.", "input": "2 2", "output": "Four."}
CHAT = chat("Two and two?", "Four.")
PAIR = {"prompt": "Two and two?", "completion": "Four."}
TOOLS = [{"name": "ZEBRA", "parameters": {}}]
EXTRAS = [
    {"Complex_CoT": "ZEBRA adds them."},
    {"sql_context": "CREATE TABLE ZEBRA"},
    {"choices": ["ZEBRA", "horse"]},
    {"A": "horse", "B": "ZEBRA"},
    {"rejectedResponse": "ZEBRA"},
    {"available_tools": TOOLS},
    {"systemPrompt": "Be ZEBRA."},
]


@pytest.mark.parametrize(
    "row",
    [
        *(base | extra for base in (QA, ALPACA, CHAT, PAIR) for extra in EXTRAS),
        {"text": "Broken.", "text_pair": "ZEBRA", "label": 1.0},
        {"text": "Broken.", "category": "ZEBRA"},
        {"text": "Broken.", "summary": "ZEBRA"},
    ],
)
def test_the_column_is_reported_and_its_remedy_reads_it(row):
    data = write_jsonl(Path("a.jsonl"), [row])
    [fault] = converted(data).faults
    assert (fault.rule, fault.line) == ("unused-field", 1)
    changes = fault.remedies[0].changes
    cured = converted(data, *changes["map"], type=changes.get("type", "auto"))
    assert ("ZEBRA" in cured.path.read_text(), cured.faults, cured.bad) == (True, [], [])
    assert converted(data, fault.hint.rpartition("--map ")[2]).faults == []


def test_text_rows_with_a_speaker_are_reported():
    assert "unused-field" in check(write_table("a.csv", ["id", "role", "text"], [1, "agent", "Hello"])).counts


def test_a_row_that_needs_no_conversion_is_reported_too():
    rows = [{"text": "Fine."}, {"text": "Broken.", "label": 0}]
    [finding] = [each for each in check(write_jsonl(Path("a.jsonl"), rows)).findings if each.rule == "unused-field"]
    assert (finding.line, finding.severity) == (2, "warning")


@pytest.mark.parametrize(
    "row",
    [
        QA | {"category": "maths", "id": 7, "source": "quiz", "has_context": "yes", "reasoning": "", "thinking": "off"},
        CHAT | {"question": "Two and two?", "tools_used": 2},
        {"text": "Q: Two and two? A: Four.", "solution_id": "a", "summary": "Four."},
    ],
)
def test_metadata_and_text_that_is_trained_already_are_not_reported(row):
    data = write_jsonl(Path("a.jsonl"), [row])
    assert converted(data).faults == []
    assert "unused-field" not in check(data).counts


@pytest.mark.parametrize(
    ("header", "pairs"),
    [(["text", "label"], ()), (["Review", "Sentiment"], ()), (["Body", "Queue"], ("text=Body", "label=Queue"))],
)
def test_texts_with_labels_become_questions_and_answers(header, pairs):
    name = write_table("a.csv", header, ["Arrived broken.", "complaint "], ["Lovely.", "0"])
    assert texts(converted(name, *pairs)) == [["Arrived broken.", "complaint"], ["Lovely.", "0"]]


def test_a_named_type_or_an_empty_mapping_keeps_plain_text():
    name = write_table("a.csv", ["text", "label"], ["Lovely.", "praise"])
    for staged in (converted(name, type="text"), converted(name, "label=")):
        assert json.loads(staged.path.read_text()) == {"text": "Lovely."}


def test_a_type_reads_a_split_under_its_other_names():
    write_data(Path("data"), train=[CHAT], val=[chat("One?", "1.")], dev_notes=[chat("x", "y")])
    assert {name: split.rows for name, split in check("data", type="auto").splits.items()} == {"train": 1, "valid": 1}
    assert any("val.jsonl is not read" in note for note in check("data").notes)


def test_the_hint_reads_a_reply_as_an_answer_and_not_as_a_label():
    name = write_table("a.csv", ["Text", "Reply"], ["Open today?", "Yes, until six."])
    [finding] = check(name, type="auto").findings
    assert "--type qa --map question=Text --map answer=Reply" in finding.hint
    assert texts(converted(name, "question=Text", "answer=Reply", type="qa")) == [["Open today?", "Yes, until six."]]
