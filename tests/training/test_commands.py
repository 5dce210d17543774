from dataclasses import asdict
from pathlib import Path

import mlx.core as mx
import pytest
import yaml
from mlx_lm import lora

from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.objectives.objective import choose_objective
from mlx_dataprep.records import FrozenCopy, Kind
from mlx_dataprep.settings.command_line import recipe_only, trainer_flags
from mlx_dataprep.settings.merge import Settings, load_settings
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.trainer.environment import model_environment
from mlx_dataprep.trainer.job import Job, decode, encode
from mlx_dataprep.training.commands import download_command, equivalent_command
from mlx_dataprep.training.launch import build_run

MODEL = ModelFiles("org/name", "c0ffee", Path("/snapshots/c0ffee"))


def planned(settings):
    return build_run(
        settings,
        MODEL,
        FrozenCopy(Path("frozen/abc"), "abc", "0" * 64, {}),
        choose_objective(settings.options, Kind.CHAT),
    ).job


def test_settings_survive_the_way_to_mlx_lms_parser():
    trainer = Trainer(
        model="/m",
        data="/caf\udce9",
        project_name="-odd name",
        adapter_path="",
        num_layers=-1,
        learning_rate=1.25e-7,
        trust_remote_code=True,
        clear_cache_threshold=2**30,
        optimizer_config={"adafactor": {"clip_threshold": float("inf")}},
        chat_feature="turns",
    )
    received = decode(encode(Job(trainer)), Job).trainer
    parsed = vars(lora.build_parser().parse_args(trainer_flags(received)))
    stated = {name: value for name, value in parsed.items() if value is not None}
    assert asdict(Trainer()) | recipe_only(received) | stated == asdict(trainer)


def test_the_trainer_is_never_pointed_at_other_data():
    Path("r.yaml").write_text("data: raw\nhf_dataset: {path: org/set}\ntext_feature: body\ndataprep: {order: length}")
    settings = load_settings({}, "r.yaml")
    command = equivalent_command(planned(settings))
    parsed = lora.build_parser().parse_args(command[3:])
    assert (parsed.model, parsed.data, parsed.train) == (str(MODEL.folder), str(Path("frozen/abc").absolute()), True)
    assert yaml.safe_load(Path(parsed.config).read_text()) == {"text_feature": "body"}


@pytest.mark.parametrize(
    ("name", "value"), [("train_on", "last"), ("hosts", "127.0.0.1,127.0.0.1"), ("early_stop", 2), ("grad_clip", 0.5)]
)
def test_what_mlx_lm_cannot_do_alone_is_a_pinned_command_of_our_own(name, value):
    settings = Settings().with_values(**{name: value})
    command = " ".join(equivalent_command(planned(settings)))
    assert "mlx-dataprep train --model org/name --data /" in command
    assert f"--{name.replace('_', '-')} {value} --revision c0ffee" in command


def test_our_own_command_repeats_every_option_that_changes_the_training():
    options = {"loss": "full", "batch_tokens": 512, "keep_best": True, "template_arg": ("a=1", "b=x,y")}
    options |= {"shared_start": False, "max_shapes": 4}
    settings = Settings().with_values(train_on="last", **options)
    command = " ".join(equivalent_command(planned(settings)))
    for flags in ("--loss full", "--batch-tokens 512", "--keep-best", "--template-arg a=1 --template-arg b=x,y"):
        assert flags in command
    assert "--max-shapes 4" in command
    assert "--no-shared-start" in command


def test_attention_sinks_get_metals_fallback_unless_the_user_has_chosen(model, monkeypatch):
    monkeypatch.delenv("MLX_SDPA_VJP_FALLBACK", raising=False)
    mx.save_safetensors("model.safetensors", {"model.layers.0.self_attn.sinks": mx.zeros(2)})
    assert "MLX_SDPA_VJP_FALLBACK=1" in equivalent_command(Job(Trainer(model=".")))
    assert model_environment(model) == {}
    monkeypatch.setenv("MLX_SDPA_VJP_FALLBACK", "0")
    assert model_environment(Path()) == {}


def test_one_host_needs_no_launcher():
    """mlx.launch cannot make a ring of one."""
    assert planned(Settings().with_values(hosts="127.0.0.1")).launcher == []


def test_missing_weights_come_with_the_command_that_fetches_them(model):
    assert download_command(MODEL)[1:5] == ["download", "org/name", "--revision", "c0ffee"]
    assert download_command(ModelFiles("org/name", "c0ffee", model)) is None
