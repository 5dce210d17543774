"""The example recipes, run from the repository's root as their comments say."""

import json
from collections import Counter
from pathlib import Path

import pytest
from support import read_jsonl

import mlx_dataprep

ROOT = Path(__file__).parents[1]


@pytest.fixture
def frozen(model, tmp_path, monkeypatch):
    def freeze(name):
        monkeypatch.chdir(ROOT)
        out = tmp_path / name
        result = mlx_dataprep.freeze(out=out, config=f"recipes/{name}.yaml", model=model, num_layers=2)
        assert not result.report.findings
        return read_jsonl(out / "train.jsonl"), read_jsonl(out / "valid.jsonl")

    return freeze


def questions(rows):
    return [row["messages"][0]["content"] for row in rows]


def test_alpaca(frozen):
    train, valid = frozen("alpaca")
    source = json.loads((ROOT / "recipes/data/units.json").read_bytes())
    assert sorted(questions(train + valid)) == sorted(f"{row['instruction']}\n\n{row['input']}" for row in source)


def test_sharegpt_with_tools(frozen):
    train, valid = frozen("sharegpt-tools")
    assert (len(train), len(valid)) == (9, 3)
    for row in train + valid:
        question, call, result, _ = row["messages"]
        assert call["tool_calls"][0]["function"]["arguments"]["item"] in question["content"]
        assert result["tool_call_id"] == call["tool_calls"][0]["id"]
        assert row["tools"][0]["function"]["name"] == "stock"


def test_dpo(frozen):
    train, valid = frozen("dpo")
    assert (len(train), len(valid)) == (9, 3)
    pair = {"prompt": "What is the capital of Canada?", "chosen": "It is Ottawa.", "rejected": "It is Toronto."}
    assert pair in train + valid


def test_weighted_mix(frozen):
    train, valid = frozen("mix")
    counts = Counter(questions(train))
    assert {(question.startswith("Convert"), count) for question, count in counts.items()} == {(True, 1), (False, 3)}
    assert not counts.keys() & set(questions(valid))
    left = 24 - sum(question.startswith("Convert") for question in questions(valid))
    assert abs(sum(question.startswith("Convert") for question in counts) - left / 2) <= 0.5
