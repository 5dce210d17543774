from pathlib import Path

import pytest

from mlx_dataprep.errors import UsageError
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.settings.mix import flag_spec, recipe_datasets
from mlx_dataprep.settings.options import Options


def read(text, name="recipe.yaml", **flags):
    Path(name).write_text(text)
    return recipe_datasets(load_settings(flags, name))


def test_a_recipe_without_sources_has_none():
    assert read("iters: 1") == ([], [], [])


def test_an_axolotl_block_pastes_in():
    specs, faults, notices = read("""
chat_template: llama3
datasets:
  - path: org/chats
    name: en
    split: train[:10%]
    type: chat_template
    chat_template: llama3
    field_messages: conversations
    message_property_mappings: {role: from, content: value}
    roles_to_train: [assistant]
    train_on_eos: turn
    shards:
    weight: 3
  - path: json
    data_files: old.jsonl
    message_field_role: from
  - path: a.csv
    type: {field_instruction: task, format: "Do: {instruction}"}
test_datasets:
  - path: held.jsonl
""")
    assert not faults
    assert notices == [
        "roles_to_train selects the exact mask, as --train-on assistant does.",
    ]
    mapping = {"messages": "conversations", "role": "from", "content": "value"}
    options = {"roles_to_train": ["assistant"]}
    assert specs == [
        DatasetSpec(
            "org/chats", "train", "chat_template", mapping, options, 3, hub_split="train[:10%]", hub_config="en"
        ),
        DatasetSpec(".", "train", "auto", {"role": "from"}, hub_split="train", data_files=("old.jsonl",)),
        DatasetSpec(
            "a.csv",
            "train",
            "user_defined",
            {"instruction": "task"},
            {"format": "Do: {instruction}"},
            hub_split="train",
        ),
        DatasetSpec("held.jsonl", "valid", hub_split="train"),
    ]


@pytest.mark.parametrize(
    ("text", "rule", "said"),
    [
        ("datasets: [{path: a, wieght: 2}]", "unknown-setting", "use weight"),
        ("datasets: [{path: a, type: {feild_input: x}}]", "unknown-setting", "use field_input"),
        ("datasets: [{path: a, shards: 10}]", "unknown-setting", "split: train[:10%]"),
        ("datasets: [{path: a, weight: 0}]", "invalid-setting", "above 0"),
        ("datasets: [{path: a, weight: true}]", "invalid-setting", "above 0"),
        ("datasets: [{path: a, train_on_eos: last}]", "invalid-setting", "'turn'"),
        ("datasets: [{path: a, roles: [user]}]", "invalid-setting", "mapping"),
        ("datasets: [{type: alpaca}]", "invalid-setting", "no path"),
        ("datasets: [a.jsonl]", "invalid-setting", "- path:"),
        ("datasets: []", "invalid-setting", "empty"),
        ("test_datasets: [{path: a, weight: 2}]", "invalid-setting", "only training data"),
        ("rl: grpo", "invalid-setting", "dpo"),
        ("hf_dataset: {path: a, promt_feature: q}", "unknown-setting", "use prompt_feature"),
        ("test: true\nhf_dataset: {path: a}", "invalid-setting", "test_split"),
        ("datasets: [{path: a}]\nhf_dataset: {path: b}", "invalid-setting", "both"),
    ],
)
def test_what_cannot_be_honoured_is_a_fault(text, rule, said):
    _, [fault], _ = read(text)
    assert (fault.rule, fault.file) == (rule, "recipe.yaml")
    assert said in fault.message + fault.hint


def test_rl_gives_the_type():
    [spec], _, _ = read("rl: orpo\ndatasets: [{path: a}]")
    assert (spec.type, spec.options) == ("preference", {"rl": "preference"})


def test_a_path_is_tried_in_the_working_folder_and_then_beside_the_recipe():
    Path("sub").mkdir()
    for name in ("a", "sub/a", "sub/b"):
        Path(name).touch()
    specs, _, _ = read("datasets: [{path: a}, {path: b}, {path: 'b*'}, {path: org/c}]", "sub/recipe.yaml")
    assert [spec.path for spec in specs] == ["a", "sub/b", "sub/b*", "org/c"]


def test_hf_dataset_has_mlx_lms_defaults():
    specs, _, _ = read(
        "hf_dataset: {path: org/a, chat_feature: log, test_split: test, config: {name: en, data_dir: x}}"
    )
    assert [(spec.into, spec.hub_split) for spec in specs] == [
        ("train", "train[:80%]"),
        ("valid", "train[-10%:]"),
        ("test", "test"),
    ]
    assert (specs[0].mapping, specs[0].hub_config, specs[0].load_options) == (
        {"messages": "log"},
        "en",
        {"data_dir": "x"},
    )


def test_map_alone_asks_for_detection():
    assert flag_spec("a", "valid", Options(map=("Text = a=b",))) == DatasetSpec("a", "valid", "auto", {"text": "a=b"})
    for pairs in (("text",), ("text=a", "text=b")):
        with pytest.raises(UsageError, match="--map"):
            flag_spec("a", "train", Options(map=pairs))
