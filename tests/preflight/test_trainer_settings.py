import inspect
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx import optimizers
from mlx_lm.tuner.callbacks import SUPPORT_CALLBACK
from mlx_lm.tuner.utils import build_schedule

from mlx_dataprep.errors import UsageError
from mlx_dataprep.preflight.optimizer import ARGUMENTS
from mlx_dataprep.preflight.schedule import SCHEDULES, rate_at
from mlx_dataprep.preflight.trainer_settings import REPORTERS, setting_faults
from mlx_dataprep.settings.merge import load_settings

LORA = "lora_parameters: {rank: 4, scale: 8, dropout: 0"
COSINE = "lr_schedule: {name: cosine_decay, arguments: [1e-5, "


def faults(recipe="", **flags):
    Path("recipe.yaml").write_text(recipe)
    return setting_faults(load_settings(flags, "recipe.yaml"))


@pytest.mark.parametrize(
    "recipe",
    [
        "",
        LORA + ", keys: [self_attn.q_proj]}",
        LORA + ", keys: null}",
        COSINE + "1000]}",
        COSINE + "900], warmup: 100, warmup_init: 1e-7}\nlearning_rate: 1e-5",
        COSINE + "50, 1e-6]}",
        COSINE + "250]}\ngrad_accumulation_steps: 4",
        "lr_schedule: {name: linear_schedule, arguments: [1e-5, 0, 1000]}",
        "optimizer: adamw\noptimizer_config: {adamw: {betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0}}",
        "optimizer: adafactor\nlearning_rate: 1e-4\noptimizer_config: {adafactor: {relative_step: false}}",
        "report_to: 'WandB, swanlab'\nproject_name: mine",
        "test: true\nlora_parameters: {rank: 4}",
        "dataprep: {machine: M3-Max-64GB, memory: 10GiB, epochs: 2}",
    ],
)
def test_sound_settings_pass(recipe):
    assert faults(recipe) == []


@pytest.mark.parametrize(
    ("recipe", "rule", "words"),
    [
        (LORA + ", alpha: 16}", "unknown-setting", "scale: 4"),
        (LORA + ", target_modules: [q]}", "unknown-setting", "Use keys"),
        (LORA + ", target_modules: all-linear}", "unknown-setting", "Without keys"),
        (LORA + ", lora_alpha: 16}", "unknown-setting", "scale: 4"),
        (LORA + ", use_dora: true}", "unknown-setting", "fine_tune_type: dora"),
        (LORA + ", task_type: CAUSAL_LM}", "unknown-setting", "PEFT's"),
        (LORA + ", 3: 4}", "unknown-setting", "Remove it"),
        (LORA + ", keys: self_attn.q_proj}", "invalid-setting", "list of module names"),
        (LORA + ", keys: []}", "invalid-setting", "list of module names"),
        ("lora_parameters: {rank: 4, dropout: 0}", "invalid-setting", "scale: 20.0"),
        ("lora_parameters: {rank: 4.5, scale: 1, dropout: 0}", "invalid-setting", "whole number"),
        ("lora_parameters: {rank: 4, scale: .nan, dropout: 0}", "invalid-setting", "scale must"),
        ("lora_parameters: {rank: 4, scale: 1, dropout: 1}", "invalid-setting", "below 1"),
        (LORA + "}\nfine_tune_type: full", "ignored-setting", "Full tuning"),
        ("lr_schedule: {name: cosine, arguments: [1e-5, 9]}", "invalid-setting", "cosine_decay"),
        ("lr_schedule: {name: [], arguments: 3}", "invalid-setting", "linear_schedule"),
        ("lr_schedule: {name: step_decay, arguments: [1e-5]}", "invalid-setting", "step_size"),
        (COSINE + "0]}", "invalid-setting", "at least 1"),
        (COSINE + "1000], warmup: 0.1}", "invalid-setting", "not a share"),
        (COSINE + "1000], warmup_steps: 9}", "unknown-setting", "Use warmup."),
        (COSINE + "1000]}\nlearning_rate: 2e-4", "ignored-setting", "0.0002"),
        (COSINE + "50]}", "schedule", "last 951"),
        (COSINE + "1000]}\ngrad_accumulation_steps: 8", "schedule", "to 125"),
        (COSINE + "1000], warmup: 1000}", "schedule", "warmup: 100"),
        ("lr_schedule: {name: exponential_decay, arguments: [1e-5, 0.9]}", "schedule", "closer to 1"),
        ("lr_schedule: {name: exponential_decay, arguments: [1e-5, 1000]}", "schedule", "grows"),
        ("learning_rate: 0", "schedule", "nothing is learned"),
        ("optimizer_config: {weight_decay: 0.1}", "unknown-setting", "Nest it"),
        ("optimizer_config: {adamw: {weight_decay: 0.1}}", "ignored-setting", "optimizer: adamw"),
        ("optimizer_config: {adam: {weight_decay: 0.1}}", "invalid-setting", "optimizer: adamw"),
        ("optimizer_config: {adam: null}", "invalid-setting", "mapping"),
        ("optimizer_config: {adam: {betas: [0.9, 1]}}", "invalid-setting", "below 1"),
        ("optimizer: sgd\noptimizer_config: {sgd: {nesterov: true}}", "invalid-setting", "momentum"),
        ("optimizer: adafactor\nlearning_rate: 1e-4", "ignored-setting", "relative_step"),
        ("report_to: tensorboard", "invalid-setting", "wandb"),
        ("project_name: mine", "ignored-setting", "report_to"),
        ("num_layers: 0", "ignored-setting", "every layer"),
        ("iters: 3\ngrad_accumulation_steps: 4", "invalid-setting", "first update"),
        ("resume_adapter_file: absent.safetensors", "invalid-setting", "no file"),
        ("iters: 9\ndataprep: {epochs: 2}", "invalid-setting", "Remove one"),
        ("batch_size: 3\ndataprep: {hosts: '10.0.0.1,10.0.0.2'}", "invalid-setting", "--batch-size 4"),
        ("dataprep: {machine: big}", "invalid-setting", "m4-16gb"),
    ],
)
def test_a_fault_names_its_recipe_and_a_way_forward(recipe, rule, words):
    (fault,) = faults(recipe)
    assert (fault.rule, fault.file) == (rule, "recipe.yaml")
    assert fault.hint
    assert words in f"{fault.message} {fault.hint}"


def test_epochs_and_iters_clash_only_at_one_level():
    assert faults("iters: 9", epochs=2) == faults("dataprep: {epochs: 2}", iters=9) == []
    assert [fault.rule for fault in faults(iters=9, epochs=2)] == ["invalid-setting"]


@pytest.mark.parametrize("flags", [{"machine": "m4"}, {"memory": "16"}, {"memory": "lots"}])
def test_a_bad_budget_flag_is_a_usage_error(flags):
    with pytest.raises(UsageError, match=r"^--m"):
        faults(**flags)


def test_nothing_heavy_is_imported():
    code = "import sys, mlx_dataprep.preflight.trainer_settings; "
    code += "print({'mlx', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parity
def test_the_tables_equal_mlxs_signatures():
    classes = {name.lower(): value for name, value in vars(optimizers).items()}
    for name, ours in ARGUMENTS.items():
        _, *theirs = inspect.signature(classes[name]).parameters.values()
        assert {p.name: list(p.default) if isinstance(p.default, tuple) else p.default for p in theirs} == ours
    functions = dict(inspect.getmembers(optimizers.schedulers, inspect.isfunction))
    assert functions.keys() - {"join_schedules"} == SCHEDULES.keys()
    for name, ours in SCHEDULES.items():
        theirs = inspect.signature(functions[name]).parameters
        assert (tuple(theirs), sum(p.default is p.empty for p in theirs.values())) == ours
    assert set(SUPPORT_CALLBACK) == set(REPORTERS)


@pytest.mark.parametrize("warmup", [{}, {"warmup": 5}, {"warmup": 3, "warmup_init": 0.01}])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cosine_decay", [0.1, 20]),
        ("cosine_decay", [0.1, 20, 0.02]),
        ("linear_schedule", [0.1, 0.01, 15]),
        ("exponential_decay", [0.1, 0.9]),
        ("step_decay", [0.1, 0.5, 4]),
    ],
)
@pytest.mark.parity
def test_the_simulated_rate_equals_the_trainers(name, arguments, warmup):
    schedule = {"name": name, "arguments": arguments} | warmup
    real = build_schedule(schedule)
    expected = [real(mx.array(update, mx.uint64)).item() for update in range(30)]
    assert [rate_at(schedule, update) for update in range(30)] == pytest.approx(expected, abs=1e-6)
