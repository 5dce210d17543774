import json
import os
import shlex
from pathlib import Path

import psutil
import pytest
from mlx_lm.generate import setup_arg_parser
from runs import make_record, summary

from mlx_dataprep.errors import SourceError
from mlx_dataprep.reports.curves import curves_text
from mlx_dataprep.runs.folder import RunFolder, checkpoint_name, losses
from mlx_dataprep.runs.status import duration_text, run_status


def loss_curve(metrics):
    return curves_text("Loss", {"*": losses(metrics, "train_loss"), "o": losses(metrics, "val_loss")})


def folder_with(record, validations=(), checkpoints=()):
    folder = RunFolder(Path("adapters"))
    folder.begin(record)
    for iteration, loss in validations:
        folder.add_metrics({"iteration": iteration, "val_loss": loss})
    for iteration in checkpoints:
        (folder.path / checkpoint_name(iteration)).touch()
    return folder


def test_the_curve_runs_from_the_first_loss_to_the_last():
    metrics = [{"iteration": n, "train_loss": 1000 - n} for n in range(1000)] + [{"iteration": 5, "val_loss": None}]
    _, top, *_, bottom, _, axis = lines = loss_curve(metrics)
    assert top.split("|")[1].startswith("*")
    assert len(bottom.split("|")[1]) == 60
    assert axis.split() == ["0", "iteration", "999"]
    assert max(map(len, lines)) <= 80


def test_a_flat_curve_draws_and_a_single_point_does_not():
    assert loss_curve([{"iteration": 1, "train_loss": 2.0}]) == []
    assert loss_curve([{"iteration": n, "train_loss": 2.0} for n in (1, 2)])[1].count("*") == 2


def test_the_best_checkpoint_is_one_that_was_saved():
    record = make_record(outcome="finished", saved_iteration=100)
    validations = [(0, 3.0), (19, 2.0), (39, 1.5), (49, 1.0), (79, float("nan")), (99, 1.8)]
    folder_with(record, validations, [1, 20, 40, 80])
    text = summary()
    assert "Best checkpoint: adapters/0000040_adapters.safetensors, validation loss 1.5." in text
    assert "lowest, 1, at iteration 50, which was not saved" in text


def test_a_run_that_made_things_worse_says_so():
    record = make_record(outcome="finished", saved_iteration=100)
    assert "never fell below" in summary(folder_with(record, [(0, 1.0), (99, 2.0)]).path, record)


@pytest.mark.parametrize(
    ("revision", "main", "by_name"), [(None, None, True), ("c0ffee", "c0ffee", True), ("v1", "beef", False)]
)
def test_the_adapter_is_tried_on_its_own_revision_with_no_path_into_the_cache(revision, main, by_name):
    snapshot = Path("hub/snapshots/c0ffee").absolute()
    if main:
        Path("hub/refs").mkdir(parents=True)
        Path("hub/refs/main").write_text(main)
    record = make_record(outcome="finished", settings={"model": str(snapshot), "dataprep": {"revision": revision}})
    line = summary(folder_with(record).path, record).splitlines()[-2]
    assert ("--model org/name " if by_name else "download org/name --revision c0ffee ") in line
    assert "snapshots" not in line


def test_the_last_lines_carry_the_runs_template_arguments_and_a_local_models_name():
    Path("base").mkdir()
    options = {"template_arg": ["enable_thinking=false"], "system": "It's brief."}
    settings = {"model": str(Path("base").resolve()), "dataprep": options, "trust_remote_code": True}
    record = make_record(outcome="finished", model={"id": "base", "revision": None}, settings=settings)
    attempt, evaluate = map(shlex.split, summary(folder_with(record).path, record).splitlines()[-2:])
    assert evaluate[3:] == ["eval", "adapters", "--trust-remote-code", "--data", "HELD_OUT.jsonl"]
    parsed = setup_arg_parser().parse_args(attempt[3:])
    assert (parsed.model, parsed.system_prompt) == ("base", "It's brief.")
    assert json.loads(parsed.chat_template_config) == {"enable_thinking": False}


def test_a_live_run_has_a_time_left_and_a_torn_line_does_no_harm():
    folder = folder_with(make_record(pid=os.getpid(), pid_started=psutil.Process().create_time()))
    folder.add_metrics({"iteration": 40, "train_loss": 2.5, "iterations_per_second": 0.25})
    with open("adapters/metrics.jsonl", "a") as stream:
        stream.write('{"iteration": 50, "tra')
    assert "40 of 100 iterations, about 4 min to go" in summary()
    status = run_status(folder, folder.current_record()).to_json()
    assert (status["outcome"], status["seconds_left"], status["train_loss"]) == ("running", 240, 2.5)


def test_another_process_with_the_runs_id_is_not_the_run():
    folder = folder_with(make_record(pid=os.getpid(), pid_started=1.0), checkpoints=[20])
    record = folder.current_record()
    assert (record.outcome, record.saved_iteration) == ("interrupted", 20)


def test_a_folder_without_a_run_is_an_error():
    with pytest.raises(SourceError, match="has no run"):
        RunFolder(Path("nowhere")).current_record()


def test_durations():
    assert [duration_text(s) for s in (0.2, 89, 600, 3599, 9000)] == [
        "1 s",
        "89 s",
        "10 min",
        "1 h 00 min",
        "2 h 30 min",
    ]
