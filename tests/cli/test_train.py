"""Real runs of the stock trainer, through the command line."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from runs import (
    ENDLESS,
    SCRIPTS,
    contents,
    descendants,
    is_gone,
    read_record,
    run,
    same_weights,
    started,
    train,
    train_command,
    wait_for,
)
from safetensors.numpy import load_file
from support import chat, chats, cli, read_jsonl, write_data

from mlx_dataprep.storage.hashing import file_sha256

ADAPTER = "my adapter"
RECIPE = """
train: true
test: true
seed: 7
iters: 10
mask_prompt: true
grad_accumulation_steps: 2
save_every: 4
steps_per_eval: 4
steps_per_report: 2
lora_parameters: {rank: 4, scale: 10.0, dropout: 0.1}
lr_schedule: {name: cosine_decay, arguments: [1e-3, 5]}
"""
WANDB = """
import json
def init(**_): pass
def log(values, step):
    with open("wandb.jsonl", "a") as stream:
        stream.write(json.dumps(values) + "\\n")
"""


@pytest.fixture
def data():
    return write_data(Path("data"), train=chats(12), valid=chats(4, 50))


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    """One run with a trial, in an ASCII locale, in a folder whose files are named like the trainer's imports."""
    home, tools = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("tools")
    rows = [*chats(11), chat("Où est le café ?", "Là-bas, 北边.")]
    write_data(home / "data", train=rows, valid=chats(4, 50), test=chats(4, 70))
    (home / "recipe.yaml").write_text(RECIPE)
    for name in ("mlx_lm", "numpy", "mlx_dataprep"):
        (home / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tools / "wandb.py").write_text(WANDB)
    (tools / "caffeinate").write_text('#!/bin/sh\necho "$@" >> caffeinate.txt\n')
    (tools / "caffeinate").chmod(0o755)
    env = {name: f"{tools}:{os.environ.get(name, '')}".rstrip(":") for name in ("PATH", "PYTHONPATH")}
    env |= {"LC_ALL": "C", "PYTHONUTF8": "0"}
    flags = ["data", "-c", "recipe.yaml", "--adapter-path", ADAPTER, "--report-to", "wandb", "--trial"]
    done = train(model, *flags, cwd=home, env=env)
    return SimpleNamespace(home=home, adapter=home / ADAPTER, out=done.stdout, err=done.stderr)


@pytest.fixture
def copied(finished):
    shutil.copytree(finished.home / "data", "data")
    return shutil.copytree(finished.adapter, Path("adapters"))


@pytest.mark.parity
def test_the_adapter_equals_that_of_plain_mlx_lm(finished, model):
    flags = ["--model", model, "--num-layers", "2", "--data", "data", "-c", "recipe.yaml", "--adapter-path", "plain"]
    plain = run([SCRIPTS / "mlx_lm.lora", *flags], finished.home, {"PYTHONUTF8": "1"})
    assert plain.returncode == 0, plain.stderr
    theirs, ours = contents(finished.home / "plain"), contents(finished.adapter)
    assert set(ours) == {*theirs, "run.json", "metrics.jsonl", "resume-0000010.state"}
    assert all(ours[name] == theirs[name] for name in theirs if name.endswith(".safetensors"))
    assert f"Test loss {read_record(finished.adapter)['test_loss']:.3f}," in plain.stdout


@pytest.mark.parity
def test_the_command_of_a_dry_run_gives_the_same_adapter(finished, model):
    flags = ["data", "-c", "recipe.yaml", "--adapter-path", "it's dry", "--dry-run"]
    command = train(model, *flags, cwd=finished.home).stdout.splitlines()[-1]
    assert "mlx_lm.lora" in command
    assert not (finished.home / "it's dry").exists()
    assert run(["/bin/sh", "-c", command], finished.home).returncode == 0
    assert same_weights(finished.home / "it's dry/adapters.safetensors", finished.adapter / "adapters.safetensors")


def test_the_record_names_what_was_trained_on_and_holds_no_data(finished):
    record = read_record(finished.adapter)
    frozen = Path(read_record(finished.adapter, "adapter_config.json")["data"])
    assert frozen.parent.samefile(finished.home / "frozen")
    assert record["manifest_sha256"] == file_sha256(frozen / "manifest.json")
    assert record["frozen_id"] == read_record(frozen, "manifest.json")["id"]
    assert (record["schema"], record["outcome"], record["saved_iteration"]) == (1, "finished", 10)
    assert record["started"] <= record["ended"]
    assert record["settings"]["lora_parameters"]["rank"] == 4
    assert not any(b"caf" in text for name, text in contents(finished.adapter).items() if "json" in name)


def test_metrics_reach_the_file_and_the_users_own_service(finished):
    metrics = read_jsonl(finished.adapter / "metrics.jsonl")
    assert [line["iteration"] for line in metrics if "train_loss" in line] == [2, 4, 6, 8, 10]
    assert all(line["peak_memory"] and line["tokens_per_second"] for line in metrics if "train_loss" in line)
    logged = read_jsonl(finished.home / "wandb.jsonl")
    assert [{name: line[name] for name in values} for line, values in zip(metrics[:-1], logged, strict=True)] == logged


def test_the_best_checkpoint_has_the_lowest_validation_loss(finished):
    metrics = read_jsonl(finished.adapter / "metrics.jsonl")
    measured = {line["iteration"]: line["val_loss"] for line in metrics if "val_loss" in line}
    files = {3: "0000004_adapters.safetensors", 7: "0000008_adapters.safetensors", 9: "adapters.safetensors"}
    assert f"Best checkpoint: {ADAPTER}/{files[min(files, key=measured.get)]}" in finished.out


def test_the_trial_measures_about_the_runs_peak(finished):
    record = read_record(finished.adapter)
    assert record["trial"]["peak_bytes"] == pytest.approx(record["peak_bytes"], rel=0.25)
    assert "Expect about" in finished.err
    assert min(record["process_peak_bytes"], record["trial"]["process_peak_bytes"]) > record["peak_bytes"] + 2**25


def test_a_redirected_log_has_no_colour_codes(finished):
    assert "train_loss" in finished.err
    assert "\x1b" not in finished.err


def test_the_machine_is_kept_awake(finished):
    assert (finished.home / "caffeinate.txt").read_text().startswith("-i -s -w ")


def test_the_last_lines_try_and_evaluate_the_adapter(finished):
    assert shlex.split(finished.out.splitlines()[-1])[-2:] == ["eval", ADAPTER]
    command = shlex.split(finished.out.splitlines()[-2].removeprefix("Try it: "))
    assert command[command.index("--adapter-path") + 1] == ADAPTER
    tried = run([*command, "--max-tokens", "2"], finished.home)
    assert tried.returncode == 0, tried.stderr


@pytest.mark.slow
def test_a_test_alone_reports_the_loss_and_leaves_the_adapter(copied, model):
    before = contents(copied)
    document = json.loads(train(model, "data", "--test", "--mask-prompt", "--json").stdout)
    assert document["run"]["test_loss"] == pytest.approx(read_record(copied)["test_loss"])
    assert contents(copied) == before


def test_a_failed_check_starts_nothing(model):
    write_data(Path("data"), train=[*chats(8), b"{broken"])
    assert "Loading" not in train(model, "data", "--iters", 1, expect=1).stderr
    assert not Path("adapters").exists()


def test_one_changed_byte_in_a_frozen_copy_stops_the_run(finished, model):
    frozen = shutil.copytree(read_record(finished.adapter)["settings"]["data"], Path("copy"))
    (frozen / "train.jsonl").chmod(0o644)
    (frozen / "train.jsonl").write_bytes((frozen / "train.jsonl").read_bytes().replace(b"caf", b"cab"))
    assert "changed-file" in train(model, frozen, "--iters", 1, expect=1).stdout
    assert not Path("adapters").exists()


@pytest.mark.slow
def test_a_users_own_file_is_not_taken_for_a_record(model, data):
    Path("metrics.jsonl").write_text("mine")
    assert "would replace metrics.jsonl" in train(model, data, "--adapter-path", ".", "--iters", 1, expect=2).stderr
    assert Path("metrics.jsonl").read_text() == "mine"


@pytest.mark.parametrize("flags", [["--resume", "--overwrite"], ["--test", "--detach"], ["--test", "--resume"]])
def test_flags_that_contradict_each_other_are_refused(model, data, flags):
    assert "Remove" in train(model, data, *flags, expect=2).stderr


@pytest.mark.parametrize("path", ["loop", "~no-such-user/adapters"])
def test_an_adapter_path_that_leads_nowhere_is_refused(model, data, path):
    Path("loop").symlink_to("loop")
    assert path in train(model, data, "--adapter-path", path, "--dry-run", expect=2).stderr


def test_a_run_driven_to_nan_keeps_its_last_good_adapter(copied, model):
    """The fifth update is enormous. The run also replaces an adapter that has a later checkpoint."""
    Path("r.yaml").write_text("lr_schedule: {name: step_decay, arguments: [1e-3, 1e35, 4]}")
    flags = ["-c", "r.yaml", "--iters", 8, "--save-every", 2, "--steps-per-report", 1, "--overwrite"]
    done = train(model, "data", *flags, expect=3)
    assert "last good weights, of iteration 4" in done.stdout
    assert sorted(path.name[:7] for path in copied.glob("0*")) == ["0000002", "0000004"]
    assert same_weights(copied / "adapters.safetensors", copied / "0000004_adapters.safetensors")
    assert all(np.isfinite(tensor).all() for tensor in load_file(copied / "adapters.safetensors").values())
    assert read_record(copied, "adapter_config.json")["lora_parameters"]["rank"] == 8
    assert read_record(copied)["outcome"] == "non-finite"
    last = read_jsonl(copied / "metrics.jsonl")[-1]
    assert (last["iteration"], last["train_loss"]) == (6, None)


@pytest.mark.slow
def test_a_run_that_never_has_sound_weights_leaves_the_old_adapter(copied, model):
    """The first update overflows the model, and is to be saved before any loss shows that."""
    before = contents(copied)
    done = train(model, "data", "--learning-rate", 1e30, "--save-every", 1, "--overwrite", expect=3)
    assert "is as it was" in done.stdout
    assert {name: text for name, text in contents(copied).items() if not name.startswith("next.")} == before
    assert cli("status").returncode == 3


@pytest.mark.slow
def test_starting_from_a_folders_own_weights_loses_none_of_its_files(copied, model):
    before = contents(copied)
    Path("r.yaml").write_text("lora_parameters: {rank: 4, scale: 10.0, dropout: 0.0}")
    train(model, "data", "-c", "r.yaml", "--iters", 1, "--resume-adapter-file", copied / "0000004_adapters.safetensors")
    assert contents(copied / "earlier-1") == before
    assert (read_record(copied)["saved_iteration"], list(copied.glob("0*"))) == (1, [])


@pytest.mark.slow
def test_a_trial_that_meets_nan_stops_the_launch(model, data):
    done = train(model, data, "--learning-rate", 1e30, "--trial", expect=3)
    assert "The trial failed. The training loss is" in done.stdout
    assert not Path("adapters").exists()


@pytest.mark.slow
def test_a_resume_without_a_state_skips_the_batches_and_moves_the_schedule_along(model):
    """Plain SGD has no state to lose, so it ends where an unbroken run does."""
    write_data(Path("data"), train=chats(20))
    Path("r.yaml").write_text("lr_schedule: {name: cosine_decay, arguments: [1e-2, 8]}")
    flags = ["data", "-c", "r.yaml", "--optimizer", "sgd", "--iters", 8, "--save-every", 3, "--steps-per-report", 1]
    train(model, *flags, "--adapter-path", "whole")
    broken = shutil.copytree("whole", Path("adapters"))
    for name in ("adapters.safetensors", "0000006_adapters.safetensors"):
        os.truncate(broken / name, 5000)

    done = train(model, *flags, "--resume")
    assert "Resuming after iteration 3" in done.stderr
    assert "optimizer's state is not restored" in done.stderr
    assert contents(broken).keys() == contents("whole").keys()
    assert all(same_weights(path, broken / path.name) for path in Path("whole").glob("*.safetensors"))
    whole, resumed = (read_jsonl(Path(folder, "metrics.jsonl")) for folder in ("whole", broken))
    for name in ("iteration", "learning_rate", "train_loss", "trained_tokens"):
        assert [line[name] for line in resumed] == pytest.approx([line[name] for line in whole])
    assert "8 iterations already" in train(model, *flags, "--resume").stdout


@pytest.mark.slow
def test_closed_output_streams_do_not_stop_a_run(model, data):
    command = shlex.join(train_command(model, data, "--iters", 1))
    assert run(["/bin/sh", "-c", f"{command} >&- 2>&-"]).returncode == 0
    assert read_record("adapters")["outcome"] == "finished"


@pytest.mark.slow
def test_ctrl_c_ends_the_trainer_and_the_record_says_so(model, data):
    with started(train_command(model, data, *ENDLESS, "--val-batches", 0)) as process:
        wait_for(lambda: "0000050_adapters" in Path("err.txt").read_text() or process.poll() is not None)
        children = descendants(process.pid)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    wait_for(lambda: all(map(is_gone, children)))
    assert read_record("adapters")["outcome"] == "interrupted"
    assert "Traceback" not in Path("err.txt").read_text()
    last, resume = read_record("adapters")["last_iteration"], Path("out.txt").read_text().splitlines()[-1]
    assert run([*shlex.split(resume), "--no-trial", "--iters", str(last + 1)]).returncode == 0
    assert read_record("adapters")["resumed_from"] == last


@pytest.mark.slow
def test_a_detached_run_holds_its_folder_until_it_is_killed(model, data):
    pid = json.loads(train(model, data, *ENDLESS, "--detach", "--json").stdout)["run"]["pid"]
    try:
        assert os.getsid(pid) == pid
        wait_for(Path("adapters/0000050_adapters.safetensors").exists)
        status = json.loads(cli("status", "--json").stdout)
        assert (status["outcome"], status["iteration"] >= 50, status["seconds_left"] > 0) == ("running", True, True)
        assert "Another run" in train(model, data, "--overwrite", expect=2).stderr
        children = descendants(pid)
        assert any(sys.executable in child.cmdline() for child in children)
    finally:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, children)))
    status = cli("status", "adapters")
    assert (status.returncode, "it was killed" in status.stdout, "add --resume" in status.stdout) == (3, True, True)
    assert "train_loss" in Path("adapters/train.log").read_text()
