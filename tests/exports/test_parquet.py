import json
from pathlib import Path

import numpy as np
import pytest
from support import assistant, build_model, chat, chats, read_jsonl, user, write_data, write_jsonl

from mlx_dataprep.errors import UsageError

parquet = pytest.importorskip("pyarrow.parquet")

# Like a reasoning model's, it prints the last answer differently from the others.
UNEVEN = (
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content }}<|close|>\n{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def rows_of(name):
    return parquet.read_table(name).to_pylist()


def test_load_dataset_opens_the_folder(export, model, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write_data(Path("data"), train=[*chats(4), b"{"], valid=chats(2, 4))
    export("data", "--format", "parquet", "--model", model, "--out", "out", "--drop", "invalid-json")
    loaded = datasets.load_dataset("out", cache_dir="cache")
    assert {name: split.num_rows for name, split in loaded.items()} == {"train": 4, "validation": 2}
    assert loaded["train"].column_names == ["messages", "input_ids", "labels"]
    assert loaded["validation"][1]["messages"] == chats(1, 5)[0]["messages"]


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [("assistant", "a1<|close|><think></think>a2<|close|>"), ("last", "<think></think>a2<|close|>"), ("all", None)],
)
def test_labels_follow_the_real_template(export, run, tokenizer, train_on, expected):
    from mlx_lm.utils import load_tokenizer

    model, source = build_model(Path("m"), UNEVEN), chat("q1", "a1", "q2", "a2")
    write_jsonl(Path("a.jsonl"), [source])
    export("a.jsonl", "--format", "parquet", "--model", model, "--out", "out", "--train-on", train_on)
    (row,) = rows_of("out/train.parquet")
    assert row["input_ids"] == load_tokenizer("m").apply_chat_template(source["messages"], return_dict=False)
    trained = tokenizer.decode([label for label in row["labels"] if label != -100], False)
    assert trained == (expected or tokenizer.decode(row["input_ids"], False))
    assert "a2<|close|>" in run("show", "out").rpartition("[trained]")[2]


def test_foreign_rows_are_converted_unasked(export, run):
    write_jsonl(Path("a.jsonl"), [{"instruction": "amber", "input": "", "output": "birch"}])
    export("a.jsonl", "--format", "parquet", "--out", "out")
    assert rows_of("out/train.parquet") == [chat("amber", "birch")]
    assert json.loads(run("show", "out")) == chat("amber", "birch")


def test_values_of_no_one_type_survive_as_json(export):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    first = {"messages": [user("q"), assistant("", tool_calls=[call])], "tools": tools, "id": 1, "score": 1, "meta": {}}
    write_data(Path("data"), train=[first], valid=[chat("a", "b") | {"id": "two", "score": 0.5, "big": 2**70}])
    export("data", "--format", "parquet", "--out", "out")
    (one,), (two,) = rows_of("out/train.parquet"), rows_of("out/valid.parquet")
    assert [json.loads(text) for text in (one["tools"], one["id"], two["id"], two["big"])] == [tools, 1, "two", 2**70]
    assert (one["score"], two["score"], one["meta"], two["tools"]) == (1.0, 0.5, "{}", None)
    assert json.loads(one["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"x": 1}
    assert (
        "messages[].tool_calls[].function.arguments" in json.loads(Path("out/manifest.json").read_text())["json_fields"]
    )


def test_preference_rows_are_parquet_only(export, model):
    rows = [{"prompt": "q", "chosen": "good", "rejected": "bad"}]
    write_jsonl(Path("a.jsonl"), rows)
    export("a.jsonl", "--format", "parquet", "--model", model, "--out", "out")
    assert rows_of("out/train.parquet") == rows
    with pytest.raises(UsageError, match="Use --format parquet"):
        export("a.jsonl", "--format", "bin", "--model", model, "--out", "bins")


def test_a_frozen_copy_gives_its_own_ids_and_order(export, run):
    """The template prints the time, so rendering again would give other ids."""
    model = build_model(Path("m"), "{{ strftime_now('%S.%f') }}" + UNEVEN)
    write_jsonl(Path("a.jsonl"), chats(8))
    options = ("--train-on", "last", "--num-layers", 2, "--order", "shuffle")
    run("freeze", "a.jsonl", "--model", model, "--out", "copy", *options)
    export("copy", "--format", "parquet", "--out", "out")
    rows = rows_of("out/train.parquet")
    assert [row["messages"] for row in rows] == [row["messages"] for row in read_jsonl(Path("copy/train.jsonl"))]
    assert [id for row in rows for id in row["input_ids"]] == np.load("copy/train.ids.npy").tolist()
    assert [label != -100 for row in rows for label in row["labels"]] == np.load("copy/train.trained.npy").tolist()


def test_a_changed_frozen_copy_is_refused(export, run):
    write_jsonl(Path("a.jsonl"), chats(4))
    run("freeze", "a.jsonl", "--out", "copy")
    Path("copy/train.jsonl").chmod(0o644)
    write_jsonl(Path("copy/train.jsonl"), chats(5))
    assert export("copy", "--format", "parquet", "--out", "out", status=1)["counts"] == {"changed-file": 1}
