"""The example recipes, run from the repository's root as their comments say."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from support import chat, cli, read_jsonl

import mlx_dataprep
from mlx_dataprep.settings.merge import load_settings

ROOT = Path(__file__).parents[1]
EXAMPLES = ("alpaca", "dpo", "help-desk", "mix", "sharegpt-tools")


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
    assert (len(train), len(valid)) == (36, 12)
    pair = {"chosen": "The capital is Brasília.", "rejected": "Try a map of Brazil."}
    assert {"prompt": "What is the capital of Brazil?", **pair} in train + valid


def test_weighted_mix(frozen):
    train, valid = frozen("mix")
    counts = Counter(questions(train))
    assert {(question.startswith("Convert"), count) for question, count in counts.items()} == {(True, 1), (False, 3)}
    assert not counts.keys() & set(questions(valid))
    left = 24 - sum(question.startswith("Convert") for question in questions(valid))
    assert abs(sum(question.startswith("Convert") for question in counts) - left / 2) <= 0.5


def test_help_desk(frozen, tmp_path):
    train, valid = frozen("help-desk")
    assert (len(train), len(valid)) == (20, 4)
    assert (
        chat("Hello,\n\nwhich bulb fits the Otter floor lamp?", "It takes an E27 bulb of up to 12 watts.")
        in train + valid
    )
    source = (ROOT / "recipes/data/help-desk.csv").read_text()
    written = "".join(path.read_text() for path in (tmp_path / "help-desk").glob("*.json*"))
    for text in ("Fh3kQ9zLw2Xc7VbN5mTr", "Monday to Friday", "Packer has been told", "Will do, thanks"):
        assert (text in source, text in written) == (True, False)


@pytest.mark.slow
def test_the_help_desk_page_leads_to_a_better_model(model):
    Path("recipes").symlink_to(ROOT / "recipes")
    commands = re.findall("^mlx-dataprep (.*)", (ROOT / "docs/help-desk.md").read_text(), re.M)
    assert [command.split()[0] for command in commands] == ["check", "train", "eval"]
    for command, flags in zip(commands[1:], (["--model", model], ["--samples", 0]), strict=True):
        done = cli(*command.split(), *flags)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("path", [*(f"recipes/{name}.yaml" for name in EXAMPLES), "mlx_dataprep/starter/recipe.yaml"])
def test_the_worst_warnings_are_denied(path):
    assert {"secret", "untrained-calls"} <= set(load_settings({}, ROOT / path).options.deny)
