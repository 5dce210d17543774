"""The policies that rewrite rows. Each result is counted again by mlx-lm."""

import json
from pathlib import Path

import pytest
from support import (
    assistant,
    calling,
    chat,
    chats,
    found,
    read_jsonl,
    system,
    trainer_view,
    user,
    with_model,
    words,
    write_jsonl,
)

from mlx_dataprep import check, freeze

pytestmark = pytest.mark.parity
LIMIT = 64


def frozen(model, rows, limit=LIMIT, **settings):
    settings = with_model(model, max_seq_length=limit, mask_prompt="text" not in rows[0]) | settings
    result = freeze(write_jsonl(Path("source.jsonl"), rows), "out", **settings)
    assert result.ok, result.report.findings
    assert all(offset < len(ids) <= limit for ids, offset in trainer_view(model, "out", settings["mask_prompt"]))
    assert check("out", num_layers=2, batch_size=1).ok
    rejected = read_jsonl(Path("out/rejected.jsonl")) if Path("out/rejected.jsonl").exists() else []
    return read_jsonl(Path("out/train.jsonl")), rejected, result.copy.manifest


def test_drop(model):
    long = chat(words(99), "b")
    rows, rejected, manifest = frozen(model, [*chats(2), long], overflow="drop")
    assert rows == chats(2)
    assert [(each["line"], each["row"]) for each in rejected] == [(3, long)]
    assert (manifest["policies"]["overflow"], manifest["dropped"]) == ("drop", {"too-long": 1})


def test_truncate_removes_old_exchanges_before_it_shortens_the_prompt(model):
    opening, last = system("Be."), chat("near", "far", "last?", "yes")["messages"]
    history = {"messages": [opening, *chat(words(30), words(30, 1))["messages"], *last]}
    prompt, hopeless = words(99, 2), chat("a", words(99))
    rows, rejected, manifest = frozen(model, [history, chat(prompt, "yes"), hopeless], overflow="truncate")
    assert rows[0] == {"messages": [opening, *last]}
    kept, answer = (message["content"] for message in rows[1]["messages"])
    assert prompt.endswith(f" {kept}")
    assert len(kept.split()) > 40
    assert answer == "yes"
    assert [each["row"] for each in rejected] == [hopeless]
    assert manifest["changes"] == {"truncated": 2, "rejected": 1}


@pytest.mark.parametrize("side", ["start", "middle", "end"])
def test_truncate_cuts_where_it_is_told_between_words_and_warns(model, side):
    prompt = ["First", *words(99).split(), "last"]
    rows = [chat(" ".join(prompt), "b"), chat(words(99), "old", "Short?", "b")]
    kept = frozen(model, rows, overflow="truncate", truncate=side)[0][0]["messages"][0]["content"].split(" ")
    assert (kept[0] == "First", kept[-1] == "last") == (side != "start", side != "end")
    assert any(kept == prompt[:head] + prompt[len(prompt) - len(kept) + head :] for head in range(len(kept) + 1))
    assert len(kept) > 35
    settings = with_model(model, max_seq_length=LIMIT, overflow="truncate", truncate=side)
    assert [line for rule, line in found(check("source.jsonl", **settings)) if rule == "prompt-cut"] == [1]
    assert check("source.jsonl", drop="prompt-cut", **settings).splits["train"].rows == 1


@pytest.mark.parametrize("side", ["start", "middle", "end"])
@pytest.mark.parametrize("character", ["汉", "e\u0301", "👩‍👩‍👧", "🇳🇴", "👍🏽"])
def test_truncate_keeps_characters_whole(model, character, side):
    rows, _, _ = frozen(model, [{"prompt": character * 99, "completion": "b"}], overflow="truncate", truncate=side)
    assert rows[0]["prompt"]
    assert not rows[0]["prompt"].replace(character, "")


def test_truncate_keeps_a_call_with_its_result(model):
    row = calling()
    question, call, result, answer = row["messages"]
    row["messages"] = [question, call, result | {"content": words(99)}, call, result, answer]
    assert frozen(model, [row], 200, overflow="truncate")[0] == [calling()]


def test_split_cuts_between_exchanges(model):
    exchanges = [chat(words(8, n), words(8, -n - 1))["messages"] for n in range(6)]
    huge = chat("a", words(99))["messages"]
    row = {
        "messages": [system("Be."), *(message for turns in (*exchanges[:3], huge, *exchanges[3:]) for message in turns)]
    }
    rows, rejected, _ = frozen(model, [row], 80, overflow="split")
    assert all(each["messages"][0] == system("Be.") for each in rows)
    assert [message for each in rows for message in each["messages"][1:]] == [m for turns in exchanges for m in turns]
    assert len(rows) < len(exchanges)
    assert [each["row"] for each in rejected] == [row]
    assert {each["source_line"] for each in read_jsonl(Path("out/origins.jsonl"))} == {1}


@pytest.mark.parametrize(
    ("sentence", "end"), [("{} " + words(9) + ". ", ". "), ("{}汉字汉字。", "。"), ("{} a. b\n\n", "\n\n")]
)
def test_split_cuts_text_at_ends_and_loses_none(model, sentence, end):
    text = "".join(map(sentence.format, range(40)))
    rows, _, _ = frozen(model, [{"text": text}], overflow="split")
    assert "".join(row["text"] for row in rows) == text
    assert all(row["text"].endswith(end) for row in rows)


def test_truncate_keeps_more_than_a_title_or_a_question_mark(model):
    text = "Tides\n\n" + f"{words(5)}. " * 40
    assert len(frozen(model, [{"text": text}], overflow="truncate")[0][0]["text"].split()) > 40
    rows = [chat(words(99), "amber" + " amber" * count) for count in range(45, 56)]
    freeze(write_jsonl(Path("t.jsonl"), rows), "chats", **with_model(model, max_seq_length=LIMIT, overflow="truncate"))
    assert min(len(row["messages"][0]["content"].split()) for row in read_jsonl(Path("chats/train.jsonl"))) >= 3


@pytest.mark.parametrize("overflow", ["truncate", "split"])
def test_a_call_written_as_text_stays_with_its_result(model, overflow):
    row = chat(words(60), "<tool_call>a</tool_call>", "<tool_response>", "b")
    rows, _, _ = frozen(model, [row, *chats(1)], 100, overflow=overflow)
    assert all(each["messages"][0]["content"] != "<tool_response>" for each in rows)


def test_a_part_with_nothing_to_train_is_rejected(model):
    row = {"messages": [user(words(20)), assistant(words(20), weight=0), user(words(20)), assistant("b")]}
    settings = with_model(model, max_seq_length=LIMIT, overflow="split", train_on="assistant")
    report = check(write_jsonl(Path("t.jsonl"), [row]), **settings)
    assert (report.ok, report.splits["train"].rows, report.dropped) == (True, 1, {"too-long": 1})


def test_the_record_of_a_policy_survives_freezing_again(model):
    frozen(model, [chat(words(99), "b")], overflow="truncate")
    manifest = freeze("out", "again", num_layers=2, batch_size=1).copy.manifest
    assert (manifest["policies"]["overflow"], manifest["changes"]) == ("truncate", {"truncated": 1})


def test_changed_rows_are_checked_for_duplicates(model):
    rows = [chat(words(99, n), "b", "same", "again") for n in range(2)]
    settings = with_model(model, max_seq_length=LIMIT, overflow="truncate")
    assert check(write_jsonl(Path("t.jsonl"), rows), **settings).errors == {"duplicate": 1}


def test_one_row_for_each_turn(model):
    rows, _, _ = frozen(model, [chat("a", "b", "c", "d") | {"id": 1}], turns="each")
    assert rows == [chat("a", "b") | {"id": 1}, chat("a", "b", "c", "d") | {"id": 1}]
    assert "untrained-turns" not in check("out", num_layers=2, batch_size=1).counts


def test_arguments_are_rewritten_in_their_own_key_order(model):
    rows, _, _ = frozen(
        model, [calling('{"z": "é", "a": 1}'), {"messages": [user("a"), assistant("b")]}], 256, tool_arguments="object"
    )
    assert list(rows[0]["messages"][1]["tool_calls"][0]["function"]["arguments"].items()) == [("z", "é"), ("a", 1)]


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_remove_reaches_reasoning_and_the_values_of_arguments(form):
    def row(mark):
        called = calling(form({"port": [f"Leith{mark}"], "key ID-1": 2}))
        called["messages"][1]["reasoning_content"] = f"Look up{mark}."
        return called

    copy = freeze(write_jsonl(Path("t.jsonl"), [row(' ID-7"')]), remove=[r' ID-\d"?']).copy
    assert read_jsonl(copy.path / "train.jsonl") == [row("")]
