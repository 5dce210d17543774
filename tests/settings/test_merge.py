from pathlib import Path

import pytest

from mlx_dataprep import DataprepError
from mlx_dataprep.settings.merge import load_settings


def load(text, **flags):
    Path("r.yaml").write_text(text)
    return load_settings(flags, "r.yaml")


def test_flags_win_over_the_recipe_and_that_over_defaults():
    settings = load("iters: 5\nlearning_rate: 2e-4\nseed: null\ndataprep: {drop: duplicate}", iters=7, seed=None)
    assert (settings.trainer.iters, settings.trainer.learning_rate, settings.trainer.seed) == (7, 2e-4, 0)
    assert (settings.options.drop, settings.faults) == (("duplicate",), ())


@pytest.mark.parametrize(
    ("text", "rule", "said"),
    [
        ("lora_layers: 2", "unknown-setting", "num_layers"),
        ("batchsize: 2", "unknown-setting", "batch_size"),
        ("epochs: 2", "unknown-setting", "under dataprep"),
        ("dataprep: {iters: 2}", "unknown-setting", "top level"),
        ("dataprep: [1]", "invalid-setting", "mapping"),
        ("batch_size: 0", "invalid-setting", "at least 1"),
        ("iters: many", "invalid-setting", "whole number"),
        ("mask_prompt: 'false'", "invalid-setting", "true or false"),
        ("learning_rate: .nan", "invalid-setting", "a number"),
        ("optimizer: adamv", "invalid-setting", "Did you mean"),
    ],
)
def test_a_bad_recipe_value_is_a_fault_with_a_way_forward(text, rule, said):
    (fault,) = load(text).faults
    assert (fault.rule, fault.file) == (rule, "r.yaml")
    assert said in fault.message + fault.hint


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("iters: 1\nmodel: [", "r.yaml:2"),
        ("iters: 1\niters: 2", "r.yaml:2: 'iters' is set twice"),
        ("- 1", "mapping"),
        (BOMB, "aliases"),
        ("a: &a [*a]", "aliases"),
        ("a: " + "[" * 5000, "YAML"),
        ("a: !!python/object/apply:os.getcwd []", "YAML"),
    ],
    ids=range(7),
)
def test_an_unreadable_recipe(text, said):
    with pytest.raises(DataprepError, match=said):
        load(text)


ROLES = "datasets:\n- {path: a.jsonl, roles_to_train: [assistant]}\n"


@pytest.mark.parametrize(
    ("text", "flags", "train_on", "rules"),
    [
        (ROLES, {}, "assistant", []),
        ("train_on_inputs: false", {}, "assistant", []),
        ("train_on_inputs: true\n" + ROLES, {}, None, []),
        ("train_on_inputs: false\nrl: dpo", {}, None, []),
        ("mask_prompt: true\n" + ROLES, {}, None, []),
        (ROLES, {"mask_prompt": False}, None, []),
        ("train_on_inputs: false", {"train_on": "last"}, "last", []),
        ("train_on_inputs: true", {"mask_prompt": True}, None, ["ignored-setting"]),
        ("train_on_inputs: false", {"train_on": "all"}, "all", ["ignored-setting"]),
        ("train_on_inputs: maybe", {}, None, ["invalid-setting"]),
    ],
)
def test_axolotls_keys_select_the_mask_unless_one_is_named(text, flags, train_on, rules):
    Path("r.yaml").write_text(text)
    settings = load_settings(flags, "r.yaml")
    assert (settings.options.train_on, [fault.rule for fault in settings.faults]) == (train_on, rules)
    assert ("train_on" in settings.given) == ("train_on" in flags)
    assert settings.without_derived_mask().options.train_on == flags.get("train_on")


@pytest.mark.parametrize(("written", "found"), [("../models/m", "job/../models/m"), ("org/name", "org/name")])
def test_a_recipes_model_may_be_a_folder_beside_it(written, found):
    for folder in ("job", "models/m"):
        Path(folder).mkdir(parents=True)
    Path("job/r.yaml").write_text(f"model: {written}")
    assert load_settings({}, "job/r.yaml").trainer.model == found
