"""What `eval` and `ship` say of a folder that they cannot use yet, or only in part."""

import os
import shutil
from pathlib import Path

import psutil
import pytest
from adapters import edit_tensors
from runs import make_record

from mlx_dataprep.commands.eval import evaluate
from mlx_dataprep.commands.ship import ship
from mlx_dataprep.errors import ModelError, SourceError
from mlx_dataprep.runs.folder import RunFolder
from mlx_dataprep.runs.record import Candidate

SWEEP = {"sweep": [Candidate({"learning_rate": 1e-4})]}


@pytest.mark.parametrize(
    ("fields", "is_alive", "words"),
    [
        (SWEEP, False, "sweep was interrupted. Continue it with --resume"),
        (SWEEP, True, "sweep is still going"),
        ({}, True, "run is still going"),
        ({"outcome": "failed"}, False, "stopped before it saved any weights"),
    ],
)
def test_a_run_without_weights_says_how_to_get_them(fields, is_alive, words):
    folder = RunFolder(Path("my run"))
    process = {"pid": os.getpid(), "pid_started": psutil.Process().create_time()} if is_alive else {}
    folder.begin(make_record(**fields, **process))
    if "sweep" in fields:
        folder.candidate(1).path.mkdir(parents=True)
    for job in (evaluate, lambda path: ship(path, format="mlx")):
        with pytest.raises(SourceError, match=f"{words}.*mlx-dataprep status 'my run'$"):
            job(folder.path)


@pytest.fixture
def killed():
    shutil.copytree(Path(__file__).parents[1] / "stored/killed-run", ".", dirs_exist_ok=True)


def test_the_card_of_a_killed_run_says_how_far_it_came(killed):
    result = ship(format="peft")
    assert "has not finished" in result.notes[0]
    assert "| Weights | Those after iteration 4 |" in Path("shipped/README.md").read_text()


def test_a_model_that_changed_in_place_is_not_asked_for_by_its_name(killed):
    edit_tensors("model/model.safetensors", lambda tensors: {name: each * 2 for name, each in tensors.items()})
    with pytest.raises(ModelError, match=r"its weights differ\. It has changed since the run"):
        evaluate()
