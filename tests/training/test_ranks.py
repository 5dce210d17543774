"""Two ranks on this machine."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from runs import (
    ENDLESS,
    descendants,
    is_gone,
    launched,
    metric,
    read_record,
    same_weights,
    started,
    train,
    train_command,
    wait_for,
)
from support import chats, cli, read_jsonl, write_data

from mlx_dataprep.errors import SourceError
from mlx_dataprep.frozen.verify import verify
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.trainer.ranks import fingerprints, verify_rank

HOSTS = ["--hosts", "127.0.0.1,127.0.0.1"]


@pytest.fixture(autouse=True)
def _data(_isolated):
    write_data(Path("data"), train=chats(4))


@pytest.mark.slow
def test_two_ranks_share_each_batch_and_produce_an_adapter(model):
    Path("hosts.json").write_text(json.dumps([{"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}] * 2))
    train(model, "data", "--hostfile", "hosts.json", "--train-on", "assistant", "--iters", 2, "--learning-rate", 1e-3)
    record = read_record("adapters")
    assert (record["outcome"], record["ranks"]) == ("finished", 2)
    assert Path("adapters/adapters.safetensors").exists()
    (report,) = read_jsonl(Path("adapters/metrics.jsonl"))
    assert report["trained_tokens"] == 2 * np.load(Path(record["settings"]["data"], "train.trained.npy")).sum()


@pytest.mark.slow
def test_two_ranks_resume_with_their_own_gradients_and_stop_early_together(model, monkeypatch):
    """Token batches with the lean loss. The break comes between two updates, and the rate is too high to last."""
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # on a CPU, each rank would spend long in the C++ compiler
    write_data(Path("data"), train=chats(9), valid=chats(3, 50))
    settings = {"hosts": HOSTS[1], "train_on": "assistant", "batch_tokens": 100, "loss": "lean", "early_stop": 2}
    settings |= {"grad_accumulation_steps": 2, "steps_per_eval": 3, "learning_rate": 0.05}
    whole = launched(model, adapter_path="whole", iters=200, **settings)
    launched(model, iters=3, **settings)
    resumed = launched(model, iters=200, resume=True, **settings)
    assert (whole.stopped_early, whole.loss, whole.last_iteration > 3) == (True, "lean", True)
    assert (resumed.best, resumed.last_iteration) == (whole.best, whole.last_iteration)
    assert metric("adapters", "val_loss") == metric("whole", "val_loss")
    assert same_weights("whole/adapters.safetensors", "adapters/adapters.safetensors")


# It waits at an unknown host key as ssh does, unless BatchMode forbids that. It connects to nothing.
FAKE_SSH = """#!/bin/sh
case "$*" in *BatchMode=yes*) echo "Host key verification failed." >&2; exit 255;; esac
touch prompted; sleep 600
"""


def test_an_ssh_prompt_fails_the_launch_with_a_way_forward(model, tmp_path):
    (tmp_path / "ssh").write_text(FAKE_SSH)
    (tmp_path / "ssh").chmod(0o755)
    Path("hosts.json").write_text(json.dumps([{"ssh": "localhost", "ips": ["127.0.0.1"]}] * 2))
    done = train(model, "data", "--hostfile", "hosts.json", expect=3, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "Host key verification failed. Run 'ssh localhost true'" in done.stdout
    assert not Path("prompted").exists()
    assert not Path("adapters").exists()


@pytest.mark.slow
def test_one_lost_rank_fails_the_run_and_leaves_no_process(model):
    with started(train_command(model, "data", *HOSTS, *ENDLESS, "--save-every", 1)) as process:
        wait_for(lambda: Path("adapters/adapters.safetensors").exists() or process.poll() is not None)
        children = descendants(process.pid)
        (second,) = [child for child in children if child.environ().get("MLX_RANK") == "1"]
        second.kill()
        assert process.wait() == 3
    wait_for(lambda: all(map(is_gone, children)))
    assert "Rank 1 was killed" in read_record("adapters")["message"]


def test_a_rank_refuses_other_data_or_another_model(model):
    copy = shutil.copytree(model, Path("model").absolute())
    assert cli("freeze", "data", "--out", "frozen").returncode == 0
    sha256 = verify(Path("frozen")).manifest_sha256
    job = Job(Trainer(model=str(copy), data="frozen"), manifest_sha256=sha256, ranks=2)
    job = replace(job, fingerprints=fingerprints(job, resolve_model("model")))
    assert verify_rank(job, 1) == job

    def refused(job, why):
        with pytest.raises(SourceError, match=why):
            verify_rank(job, 1)

    refused(replace(job, manifest_sha256="0" * 64), "not the copy that was checked")
    refused(replace(job, trainer=replace(job.trainer, data="elsewhere")), "no frozen copy")
    refused(replace(job, fingerprints=job.fingerprints | {"the model's commit": "c0ffee"}), "commit")
    for path, why in (
        (copy / "model.safetensors",) * 2,
        (copy / "config.json", "config"),
        ("frozen/train.jsonl", "copy"),
    ):
        Path(path).chmod(0o644)
        with open(path, "ab") as stream:
            stream.write(b" ")
        refused(job, Path(why).name)
