import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx
import pytest
from plans import FOUR_BIT, LORA, config_only, run, shape, verdicts

from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.run import preflight, version_fault
from mlx_dataprep.preflight.trainer_settings import setting_faults
from mlx_dataprep.reports.plan import plan_lines
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.storage.cache import Cache
from mlx_dataprep.version import NEWEST_TESTED_MLX_LM

ROOT = Path(__file__).parents[2]


def test_a_sound_run_has_a_plan_and_no_faults():
    result = run(train=[30] * 4 + [40] * 4, epochs=2.5, machine="m4-16gb")
    plan = result.plan
    assert result.faults == []
    assert (plan.real_tokens, plan.padded_tokens, plan.widest_batch) == (280, 392, [4, 65])
    assert (plan.iters, plan.epochs, plan.distinct_widths) == (5, 2.5, 2)
    assert 0 < plan.least_bytes < plan.peak_bytes == sum(plan.breakdown.values())
    assert json.loads(json.dumps(asdict(plan))) == asdict(plan)
    text = "\n".join(plan_lines(plan))
    assert all(words in text for words in ("4 rows of 65", "29% is padding", "2.5 epochs", "11.8 GiB", "logits"))


def test_a_run_shorter_than_a_pass_says_so():
    assert "0.3 epochs; 7 of the batches not reached" in "\n".join(plan_lines(run(train=[30] * 40, iters=3).plan))


def test_there_is_no_plan_without_a_batch():
    assert run(train=[30] * 3).plan is run(train=[]).plan is run(batch_size=3, hosts="a,b").plan is None


def test_epochs_decide_the_schedules_length():
    result = run(train=[30] * 80, epochs=10, lr_schedule={"name": "cosine_decay", "arguments": [1e-5, 20]})
    assert verdicts(result) == [("schedule", False)]
    assert "200 updates" in result.faults[0].message


def test_left_over_rows_and_padding_are_reported():
    never, padding = run(train=[10, 10, 10, 500] * 4 + [10, 10]).faults
    assert (never.rule, padding.rule) == ("rows-never-trained", "padding")
    assert "--batch-size 3" in never.hint
    assert "--order length" in padding.hint


@pytest.mark.parametrize(
    ("config", "flags", "rule", "words"),
    [
        ({}, {"num_layers": 3}, "invalid-setting", "--num-layers 2"),
        (
            {},
            {"lora_parameters": LORA | {"keys": ["mlp.up_proj", "q_proj"]}},
            "lora-key-unmatched",
            "self_attn.q_proj?",
        ),
        ({}, {"lora_parameters": LORA | {"keys": ["mlp"]}}, "lora-key-unmatched", "mlp.up_proj"),
        (FOUR_BIT, {"fine_tune_type": "full"}, "invalid-setting", "no gradient"),
        ({"model_type": "mixtral"}, {"fine_tune_type": "dora"}, "invalid-setting", "DoRA"),
        ({"model_type": "imaginary"}, {}, "invalid-setting", "Upgrade mlx-lm"),
        ({"model_type": "olmo"}, {}, "invalid-setting", "pip install ai2-olmo"),
        ({"model_type": None}, {}, "invalid-setting", "model_type"),
        ({}, {"adapter_path": "model/config.json/a"}, "invalid-setting", "--adapter-path"),
        ({}, {"test": True}, "invalid-setting", "Add --train"),
    ],
)
def test_what_would_stop_the_trainer_blocks_a_launch(config, flags, rule, words, capsys):
    (fault,) = run(config_only(**config), launching=True, **flags).faults
    assert (fault.rule, fault.soft) == (rule, False)
    assert words in f"{fault.message} {fault.hint}"
    assert capsys.readouterr().out == ""


def test_keys_may_name_modules_outside_the_layers():
    assert run(lora_parameters=LORA | {"keys": ["model.embed_tokens", "model.layers.0.mlp.up_proj"]}).faults == []


def test_a_mixture_of_experts_is_modelled():
    few, many = (run(config_only(model_type="mixtral", num_experts_per_tok=n), [500] * 4).plan for n in (1, 4))
    assert many.breakdown["activations"] > few.breakdown["activations"]


def test_a_models_own_code_runs_only_when_trusted():
    model = config_only(model_file="own.py")
    Path("model/own.py").write_text("open('ran', 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs")
    assert verdicts(run(model)) == [("invalid-setting", False)]
    assert not Path("ran").exists()
    assert run(model, trust_remote_code=True).plan.peak_bytes == run(config_only()).plan.peak_bytes


MAMBA = {"model_type": "mamba", "state_size": 8, "conv_kernel": 4, "time_step_rank": 4}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": None}, "no config.json"),
        ({"hidden_size": None}, "cannot be built"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        (MAMBA | {"use_bias": False, "use_conv_bias": True}, "recurrent"),
    ],
)
def test_what_is_not_modelled_is_said_and_blocks_nothing(config, words):
    result = run(config_only(**config))
    assert (result.faults, result.plan.peak_bytes) == ([], None)
    assert words in "\n".join(plan_lines(result.plan))
    assert verdicts(run(config_only(**config), machine="16gb")) == [("memory-tight", False)]


def test_the_lower_bound_and_an_estimate_far_over_the_budget_block():
    plan = run().plan
    assert "at least" in run(memory=str(plan.least_bytes - 1)).faults[0].message
    assert verdicts(run(memory=str(int(plan.needed_bytes / 1.51)))) == [("out-of-memory", False)]
    assert verdicts(run(memory=str(int(plan.needed_bytes / 1.49)))) == [("memory-tight", False)]
    assert run(memory=str(plan.needed_bytes * 2)).faults == []


def test_this_machines_memory_blocks_only_a_launch():
    huge = config_only(vocab_size=2**27, hidden_size=2**14)
    assert verdicts(run(huge, iters=1)) == [("out-of-memory", True)]
    (fault,) = run(huge, iters=1, launching=True).faults
    assert not fault.soft
    assert "weights alone" in fault.hint


@pytest.mark.parametrize(("share", "flag"), [(0.9, "--grad-checkpoint"), (0.3, "--batch-size"), (0.04, "--max-seq")])
def test_the_advised_flags_fit(share, flag):
    model, rows = config_only(num_hidden_layers=4), [1000] * 8
    flags = {"num_layers": 4, "memory": str(int(run(model, rows, num_layers=4).plan.peak_bytes * share))}
    (fault,) = run(model, rows, **flags).faults
    assert flag in fault.hint
    for name, number in re.findall(
        r"--([a-z-]+) ?(\d+)?", fault.hint.partition("estimate")[0].replace("--overflow drop", "")
    ):
        flags[name.replace("-", "_")] = int(number) if number else True
    assert run(model, rows, **flags).faults == []


def test_wide_validation_rows_count_and_unread_test_rows_do_not():
    wide, plain = shape([2000] * 4), run().plan.peak_bytes
    assert run(splits={"valid": wide}).plan.peak_bytes > 10 * plain
    assert run(splits={"test": wide}).plan.peak_bytes == plain


def test_the_weights_size_follows_the_files_over_the_config(model):
    stored = sum(array.nbytes for array in mx.load(str(model / "model.safetensors")).values())
    assert run(ModelFiles("tiny", None, model)).plan.breakdown["weights"] == stored
    half = run().plan.breakdown["weights"]
    assert run(config_only(torch_dtype="float32")).plan.breakdown["weights"] == 2 * half
    assert run(config_only(half + 99, torch_dtype="float32")).plan.breakdown["weights"] == half
    assert run(config_only(**FOUR_BIT)).plan.breakdown["weights"] == pytest.approx(half * 5 / 16, rel=0.01)


def test_an_adapter_is_protected():
    Path("adapters").mkdir()
    Path("adapters/adapter_config.json").touch()
    assert run(launching=True).faults == []
    Path("adapters/0000100_adapters.safetensors").touch()
    assert verdicts(run()) == [("adapter-exists", True)]
    assert verdicts(run(launching=True)) == [("adapter-exists", False)]
    assert run(launching=True, overwrite=True).faults == run(launching=True, resume=True).faults == []


@pytest.mark.parametrize(
    ("layers", "rank", "expected"),
    [([1], 8, []), ([1], 4, [("invalid-setting", False)]), ([0], 8, [("invalid-setting", False)])],
)
def test_resumed_weights_must_fit_the_run(layers, rank, expected):
    mx.save_safetensors("old", {f"model.layers.{n}.mlp.up_proj.lora_a": mx.zeros((64, rank)) for n in layers})
    assert verdicts(run(num_layers=1, resume_adapter_file="old.safetensors")) == expected


@pytest.mark.parametrize(
    ("saved", "changes", "soft"),
    [({"scale": 10}, {"lora_scale": 10}, True), ({"rank": 4, "scale": 10}, {"rank": 4, "lora_scale": 10}, False)],
)
def test_resumed_weights_need_the_rank_and_scale_that_they_were_trained_with(saved, changes, soft):
    lora = {"rank": 8, "scale": 20} | saved
    Path("adapter_config.json").write_text(json.dumps({"num_layers": 2, "lora_parameters": lora}))
    mx.save_safetensors("old", {"model.layers.1.mlp.up_proj.lora_a": mx.zeros((64, lora["rank"]))})
    (fault,) = run(resume_adapter_file="old.safetensors").faults
    assert (fault.remedies[0].changes, fault.soft) == (changes, soft)
    assert run(resume_adapter_file="old.safetensors", **changes).faults == []


def test_needs_on_one_disk_add_up():
    most = int(shutil.disk_usage(".").free * 0.6)
    assert run(frozen_bytes=most).faults == []
    (fault,) = run(config_only(most), [30] * 400, frozen_bytes=most, launching=True, iters=1000).faults
    assert (fault.rule, fault.soft) == ("disk-space", False)
    assert all(words in fault.message for words in ("weights", "frozen copy", "11 files", "optimizer"))
    assert verdicts(run(iters=10**400, save_every=1)) == [("many-epochs", False), ("disk-space", True)]


def test_a_resumed_run_needs_room_for_the_remaining_checkpoints_only():
    Path("adapters").mkdir()
    Path(f"adapters/{10**15 - 100}_adapters.safetensors").touch()
    assert run(iters=10**15, resume=True, launching=True, early_stop=1).faults == []
    assert verdicts(run(iters=10**15, early_stop=1, overwrite=True, launching=True)) == [("disk-space", False)]


def test_only_a_newer_mlx_lm_is_untested():
    assert version_fault(NEWEST_TESTED_MLX_LM) is version_fault("0.9.0") is None
    assert version_fault("0.100.0.dev1").rule == "untested-version"


def test_a_repeated_preflight_needs_no_mlx():
    config_only()
    code = """
import sys, numpy
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.preflight.run import Cache, RowSizes, preflight
from mlx_dataprep.settings.merge import load_settings
settings = load_settings({"memory": "1MiB"})
splits = {"train": RowSizes(numpy.full(4, 99), *numpy.ones((2, 4), int))}
print(preflight(settings, resolve_model("model"), splits, frozen_bytes=0, launching=False, cache=Cache.open(True)).plan)
print("mlx" in sys.modules)
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() for _ in range(2))
    assert (cold[1], warm[1]) == ("True", "False")
    assert cold[0] == warm[0]


QWEN = {"vocab_size": 152064, "quantization": {"bits": 4, "group_size": 64}, "rope_theta": 1e6}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


@pytest.mark.parametrize(
    ("size", "kind", "sizes"), [("4b", "qwen3", (2560, 9728, 36, 32, 8)), ("7b", "qwen2", (3584, 18944, 28, 28, 4))]
)
def test_the_16_gb_recipes_fit_at_their_full_width(size, kind, sizes):
    more = {"head_dim": 128, "max_position_embeddings": 32768, "tie_word_embeddings": size == "4b"}
    model = config_only(model_type=kind, **QWEN, **more, **dict(zip(SIZES, sizes, strict=True)))
    settings = load_settings({}, ROOT / "recipes" / f"m4-16gb-{size}.yaml")
    result = preflight(settings, model, {"train": shape([2048] * 8)}, frozen_bytes=0, launching=False, cache=Cache())
    assert [*settings.faults, *setting_faults(settings), *result.faults] == []
    assert result.plan.peak_bytes > 2**31
