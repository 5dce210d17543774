"""--exclude and --answer-schema."""

import json
import random
from pathlib import Path

import pytest
from support import assistant, calling, chat, chats, found, system, user, words, write_data, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.errors import DataprepError

QUESTION = "A ferry makes 12 + 3 crossings a day, and carries 40 cars on each. How many cars is that?"
SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}


def lines(report, rule):
    return [line for name, line in found(report) if name == rule]


def overlaps(rows, benchmark, **settings):
    excluded = write_jsonl(Path("bench.jsonl"), benchmark) if isinstance(benchmark, list) else benchmark
    return lines(check(write_jsonl(Path("t.jsonl"), rows), exclude=[str(excluded)], **settings), "excluded-overlap")


@pytest.mark.parametrize(
    "row",
    [
        chat(QUESTION, "Another answer."),
        chat(f"Think first.\n\n{QUESTION.upper()}\nBe brief.", "600"),
        chat("Hi.", "Hello.", QUESTION.replace(" ", "\n").replace(",", " \u2013"), "600"),
        chat(QUESTION.replace("12 + 3", "\uff11\uff12+3"), "600"),
        json.dumps(chat(f"\u201c{QUESTION}\u201d".replace(" ", "\xa0"), "600")).encode(),
        {"messages": [system(f"An example: **{QUESTION}**"), user("Next?"), assistant("None.")]},
        {"text": f"Q: {QUESTION} A: 600"},
    ],
)
def test_a_prompt_is_found_in_any_dress(row):
    assert overlaps([row], [{"question": QUESTION, "answer": "600"}]) == [1]


def test_a_row_that_is_not_standard_json_is_searched_too():
    row = json.dumps(chat(f"\xe9 {QUESTION}", "600") | {"score": float("nan")}).encode()
    assert overlaps([row], [{"question": QUESTION}], allow="nonstandard-constant") == [1]


def test_entities_and_separators_of_thousands_do_not_count():
    question = "Caf\xe9 owners pay 1,000 in rent & 20 in tax. What is the total?"
    rows = [
        chat(question.replace("&", "&amp;"), "So."),
        chat(question.replace(",", "").replace("\xe9", "e\u0301"), "So."),
    ]
    assert overlaps(rows, [{"question": question}]) == [1, 2]


def test_a_tools_parameters_serve_as_a_schema_with_their_formats():
    schema = {"type": "object", "properties": {"requires": {"type": "string", "format": "date"}}}
    Path("s.json").write_text(json.dumps({"type": "function", "function": {"name": "book", "parameters": schema}}))
    rows = [chat(day, json.dumps({"requires": day})) for day in ("2026-03-01", "tomorrow")]
    assert lines(check(write_jsonl(Path("t.jsonl"), rows), answer_schema="s.json"), "answer-schema") == [2]


def test_other_questions_are_left_alone():
    others = [QUESTION.replace("+", "-"), QUESTION.replace("40", "400"), QUESTION[:60], "Why? Because.", "Is 17 prime?"]
    benchmark = [chat(text, "So.") for text in (QUESTION, "Why?", "Is 7 prime?")]
    rows = [chat(text, "Why?") for text in (*others, "why", "Question: Is 7 prime?")]
    assert overlaps(rows, benchmark) == [6, 7]


@pytest.mark.parametrize("question", ["Сколько машин перевозит паром за один день?", "渡轮一天能运送多少辆汽车过河？"])
def test_other_scripts(question):
    rows = [json.dumps(chat(f"1. {question.upper()}", "600")).encode(), chat(question[:9], "No.")]
    assert overlaps(rows, [{"prompt": question}]) == [1]


def test_the_benchmarks_own_wording_is_not_needed_and_is_no_match():
    task = "Answer the following question as well as you can. Question:"
    benchmark = [chat(f"{task} {words(8, n)}?\nAnswer:", "So.") for n in range(5)]
    assert overlaps([chat(f"Help! {words(8, 3)}", "So."), chat(f"{task} {words(8, 9)}?", "So.")], benchmark) == [1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.txt", f"{QUESTION}\n"),
        ("b.txt", f"1. {QUESTION}\n2. Why?\n"),
        ("b.md", f"# Test\n\n- Name the longest river of Peru.\n- {QUESTION[:-1]}.\n"),
        ("b.jsonl", json.dumps({"text": f"Question: {QUESTION[:-1]}.\nAnswer: 600 cars."})),
        ("b.jsonl", json.dumps({"text": f"<s>[INST] {QUESTION} [/INST] 600 cars.</s>"})),
        ("b.jsonl", json.dumps({"text": f"<|im_start|>user\n{QUESTION[:-1]}<|im_end|>\n<|im_start|>assistant\n600"})),
        ("b.csv", f'id,Question\n1,"{QUESTION}"\n'),
        ("b.json", json.dumps([{"instruction": QUESTION, "input": ""}])),
        ("b.jsonl", json.dumps({"messages": [user(QUESTION)]})),
        ("b.jsonl", json.dumps({"question_id": 1, "turns": [QUESTION, "Sure?"]})),
    ],
)
def test_a_source_needs_no_answers(name, text):
    Path(name).write_text(text)
    assert overlaps([chat("Sure?", "Yes."), chat(QUESTION, "600")], name) == [2]


@pytest.mark.parametrize("text", [None, "", '{"a": 1, "b": 2}\n', '{"question": "Why?"}\n{"question\n'])
def test_a_source_without_its_prompts_is_refused(text):
    if text is not None:
        Path("b.jsonl").write_text(text)
    with pytest.raises(DataprepError, match=r"b\.jsonl"):
        overlaps(chats(2), "b.jsonl")


def test_the_held_out_split_itself_can_be_excluded():
    data = write_data(Path("data"), train=[*chats(5), chat(QUESTION, "600")], valid=[chat(QUESTION, "600")])
    result = freeze(data, "copy", exclude="data/valid.jsonl", drop="excluded-overlap")
    assert {name: split.rows for name, split in result.report.splits.items()} == {"train": 5, "valid": 1}
    assert [each["name"] for each in result.copy.manifest["demands"]["exclude"]] == ["valid.jsonl"]


def test_workers_find_exactly_the_planted_rows():
    prompts = [f"{words(12, 5000 + n)}?" for n in range(1, 200)]
    rows = [chat(f"{n} {words(12, n)}?", words(200, n)) for n in range(1200)]
    planted = sorted(random.Random(0).sample(range(len(rows)), 30))
    for number, prompt in zip(planted, prompts, strict=False):
        rows[number] = chat(f"Task {number}: {prompt.title()}", "So.")
    assert overlaps(rows, [{"prompt": each} for each in prompts], workers=2) == [number + 1 for number in planted]


def test_answers_are_held_against_the_schema():
    Path("s.json").write_text(json.dumps({"name": "place", "schema": SCHEMA}))
    good = '{"city": "Oban"}'
    answers = [good, f"<think>Hm.</think>\n{good}", '{"canary": 1}', '{"city": 1}', f"```json\n{good}\n```", "NaN"]
    rows = [chat(f"{n}?", text) for n, text in enumerate(answers)] + [chat("A?", "No.", "B?", good)]
    rows.append(calling() | {"messages": [*calling()["messages"][:3], assistant(good)]})
    report = check(write_jsonl(Path("t.jsonl"), rows), answer_schema="s.json")
    assert lines(report, "answer-schema") == [3, 4, 5, 6, 7] and not report.ok
    assert "canary" not in json.dumps(report.to_json())
    pair = {"prompt": "Where?", "chosen": good, "rejected": "Oban."}
    assert check(write_jsonl(Path("t.jsonl"), [pair]), answer_schema="s.json").ok


def test_a_copy_may_do_without_only_the_excluded_sources_that_it_was_frozen_with():
    bench = write_jsonl(Path("bench.jsonl"), [chat("Which river runs through Perth?", "The Tay.")])
    Path("r.yaml").write_text("dataprep: {exclude: [bench.jsonl]}")
    freeze(write_jsonl(Path("t.jsonl"), [chat("Where?", "Oban.")]), "copy", config="r.yaml")
    bench.unlink()
    assert check("copy", config="r.yaml").ok
    Path("r.yaml").write_text("dataprep: {exclude: [bench.jsonl, other.jsonl]}")
    with pytest.raises(DataprepError, match=r"other\.jsonl"):
        check("copy", config="r.yaml")


def test_a_copy_keeps_its_schema_when_the_file_is_gone():
    Path("job").mkdir()
    Path("job/s.json").write_text(json.dumps(SCHEMA))
    Path("job/r.yaml").write_text("dataprep: {answer_schema: s.json}")
    copy = freeze(write_jsonl(Path("t.jsonl"), [chat("Where?", '{"city": "Oban"}')]), "copy", config="job/r.yaml").copy
    Path("job/s.json").unlink()
    assert copy.manifest["demands"]["answer_schema"] == SCHEMA
    assert check("copy", config="job/r.yaml").ok
    assert "answer-schema" in check("copy", remove="city").errors


@pytest.mark.parametrize(
    "text",
    [
        None,
        "{",
        "[]",
        '{"type": "object", "requires": ["a"]}',
        '{"city": "Oban"}',
        '{"type": "town"}',
        '{"$ref": "other.json"}',
    ],
)
def test_a_schema_that_cannot_judge_is_refused(text):
    if text:
        Path("s.json").write_text(text)
    with pytest.raises(DataprepError, match=r"s\.json"):
        check(write_jsonl(Path("t.jsonl"), chats(1)), answer_schema="s.json")
