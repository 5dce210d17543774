import os
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from runs import Notes, make_record

from mlx_dataprep.commands.train_inputs import training_settings
from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.progress import SILENT
from mlx_dataprep.runs.folder import RunFolder
from mlx_dataprep.runs.state import Best, BestSoFar, Position, State, write_tensors
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.storage.hashing import file_sha256
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.training.resume import resume_point as find_resume_point
from mlx_dataprep.training.resume import rewind


def resume_point(folder, record, progress):
    point = find_resume_point(folder, record, Job(Trainer()), progress)
    return point.iteration, Path(point.weights).relative_to(Path.cwd())


@pytest.fixture
def folder():
    folder = RunFolder(Path("adapters"))
    folder.begin(make_record(saved_iteration=25))
    for name in ("0000010_adapters", "0000020_adapters", "adapters"):
        save(name, 1.0)
    return folder


def save(name, value):
    mx.save_safetensors(f"adapters/{name}.safetensors", {"a": mx.array([value], mx.bfloat16)})


def test_the_newest_sound_weights_are_chosen(folder):
    longer = make_record(settings={"iters": 500, "learning_rate": 1e-6})
    assert resume_point(folder, longer, SILENT) == (25, Path("adapters/adapters.safetensors"))
    save("adapters", float("nan"))
    save("0000020_adapters", float("inf"))
    assert resume_point(folder, longer, SILENT) == (10, Path("adapters/0000010_adapters.safetensors"))
    Path("adapters/0000010_adapters.safetensors").write_bytes(b"")
    with pytest.raises(UsageError, match="no sound checkpoint"):
        resume_point(folder, longer, SILENT)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"frozen_id": "other"}, "id was abc, and is now other"),
        ({"model": {"id": "org/name", "revision": "beef"}}, "commit"),
        ({"settings": {"num_layers": 1}}, "num_layers"),
        ({"objective": "orpo"}, "objective was sft"),
        ({"settings": {"dataprep": {"beta": 0.5}}}, "beta"),
        ({"settings": {"fine_tune_type": "dora"}}, "fine_tune_type"),
        ({"settings": {"lora_parameters": {"rank": 4, "scale": 20.0}}}, "rank"),
    ],
)
def test_another_runs_weights_are_refused(folder, change, words):
    with pytest.raises(UsageError, match=words):
        resume_point(folder, make_record(**change), SILENT)


@pytest.mark.parametrize("recorded", [True, False], ids=["with its identity", "as released"])
def test_other_local_base_weights_are_refused_and_a_moved_model_is_not(folder, model, recorded):
    moved, other = (shutil.copytree(model, Path(name)) for name in ("moved", "other"))
    weights = mx.load(str(model / "model.safetensors"))
    mx.save_safetensors("other/model.safetensors", {name: tensor + 1 for name, tensor in weights.items()})

    def record(path, with_identity=True):
        identity = {"identity": resolve_model(str(path)).identity} if with_identity else {}
        about = {"id": path.name, "revision": None} | identity
        return make_record(saved_iteration=25, model=about, settings={"model": str(path)})

    folder.end(record(model, recorded))
    assert resume_point(folder, record(moved), SILENT)[0] == 25
    with pytest.raises(UsageError, match="base weights"):
        resume_point(folder, record(other), SILENT)


@pytest.mark.parametrize("train_on", [None, "assistant"])
def test_a_run_keeps_its_recorded_mask_under_a_recipe_that_selects_one(folder, train_on):
    Path("r.yaml").write_text("datasets:\n- {path: rows.jsonl, type: chat_template, roles_to_train: [assistant]}")
    folder.end(make_record(settings={"dataprep": {"train_on": train_on}}))
    assert training_settings(load_settings({}, "r.yaml")).options.train_on == "assistant"
    assert training_settings(load_settings({"resume": True}, "r.yaml")).options.train_on == train_on


def test_a_run_takes_the_template_of_the_adapter_that_it_starts_from(folder):
    folder.end(make_record(settings={"dataprep": {"chat_template": "plain"}}))
    start = {"resume_adapter_file": "adapters/adapters.safetensors", "adapter_path": "next"}
    assert training_settings(load_settings(start)).options.chat_template == "plain"
    other = training_settings(load_settings(start | {"chat_template": "llama3"}), notes := Notes())
    assert (other.options.chat_template, "warning" in notes.text) == ("llama3", True)


def test_the_state_of_other_weights_is_not_used(folder):
    """A kill between a state and its weights leaves the previous pair whole."""
    job = Job(Trainer())
    for iteration, weights in ((20, file_sha256(Path("adapters/0000020_adapters.safetensors"))), (30, "0" * 64)):
        parts = {"position": Position([], 0, []), "random_key": [0, 0], "selection": BestSoFar()}
        state = State(iteration=iteration, weights_sha256=weights, settings=job.state_settings, **parts)
        write_tensors(folder.state_path(iteration), {"optimizer.step": mx.array(iteration)}, state)
    folder.end(make_record())
    assert find_resume_point(folder, make_record(), job, SILENT).state_file == str(folder.state_path(20).absolute())
    other = Job(Trainer(optimizer="sgd"))
    assert find_resume_point(folder, make_record(), other, SILENT).state_file is None
    os.truncate(folder.state_path(20), folder.state_path(20).stat().st_size - 2)
    point = find_resume_point(folder, make_record(), job, SILENT)
    assert (point.iteration, point.state_file) == (20, None)


@pytest.mark.parametrize(
    ("earlier", "best"),
    [
        ({}, (5, 1.0)),
        ({"resumed_from": 10, "best": Best("adapters.safetensors", 5, 1.0)}, (5, 1.0)),
        ({"resumed_from": 10}, (15, 2.0)),  # --keep-best was added then
    ],
)
def test_the_best_weights_of_a_killed_run_outlive_its_state(folder, earlier, best):
    folder.end(make_record(keep_best=True, **earlier))
    for iteration, loss in ((0, 0.5), (5, 1.0), (15, 2.0), (20, 3.0)):
        folder.add_metrics({"iteration": iteration, "val_loss": loss})
    save("adapters", 7.0)
    point = find_resume_point(folder, make_record(), Job(Trainer()), SILENT)
    assert (point.iteration, point.selection.best) == (20, Best("adapters.safetensors", *best))
    rewind(folder, point)
    assert mx.load("adapters/adapters.safetensors")["a"].item() == 7.0


@pytest.mark.parametrize(
    ("keep_best", "before", "now", "warns"),
    [
        (True, {"val_batches": 25}, {"val_batches": 5}, True),
        (True, {"val_batches": 25}, {"val_batches": 25, "seed": 1}, True),
        (True, {"val_batches": -1}, {"val_batches": -1, "seed": 1}, False),
        (False, {"val_batches": 25}, {"val_batches": 5}, False),
    ],
)
def test_other_validation_rows_are_warned_of_under_keep_best(folder, keep_best, before, now, warns):
    folder.end(make_record(keep_best=keep_best, settings=before))
    resume_point(folder, make_record(settings=now), notes := Notes())
    assert ("validation may take other rows" in notes.text) == warns


def test_another_batch_size_or_seed_is_warned_of(folder):
    folder.end(make_record(saved_iteration=25, settings={"batch_size": 4, "seed": 0}))
    resume_point(folder, make_record(settings={"batch_size": 4, "seed": 0}), notes := Notes())
    assert notes.text == ""
    resume_point(folder, make_record(settings={"batch_size": 2, "seed": 1}), notes)
    assert "--batch-size was 4, and is now 2" in notes.text
    assert "--seed was 0, and is now 1" in notes.text


def test_other_data_is_refused_with_the_place_of_the_first(folder):
    Path("first").mkdir()
    folder.end(make_record(saved_iteration=25, settings={"data": "first"}))
    with pytest.raises(UsageError, match="name its frozen copy as the data: first"):
        resume_point(folder, make_record(frozen_id="other"), SILENT)


def test_an_adapter_that_was_to_be_replaced_continues_only_once_the_user_says_so(folder):
    folder.begin(make_record(settings={"learning_rate": 0.5}))
    with pytest.raises(UsageError, match=r"--overwrite.*rm adapters/next\.run\.json"):
        resume_point(folder, make_record(), SILENT)
    Path("adapters/next.run.json").unlink()
    assert resume_point(folder, make_record(), SILENT)[0] == 25


def test_weights_of_unknown_origin_are_refused(folder):
    with pytest.raises(UsageError, match="no checkpoint"):
        resume_point(RunFolder(Path("nowhere")), make_record(), SILENT)
    edited = Path("adapters/run.json").read_text().replace('"iters"', '"steps"')
    for text, words in (('{"schema": 2}', "newer"), ("{", "no record"), ("[]", "no record"), (edited, "iters")):
        Path("adapters/run.json").write_text(text)
        with pytest.raises(SourceError, match=words):
            resume_point(folder, make_record(), SILENT)
    Path("adapters/run.json").unlink()
    with pytest.raises(UsageError, match="--resume-adapter-file"):
        resume_point(folder, make_record(), SILENT)
