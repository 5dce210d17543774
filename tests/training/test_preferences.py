"""Real preference runs: the reference, the figures, resume and several ranks."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from runs import Notes, attempted, launched, metric, same_weights, summary
from safetensors.numpy import load_file
from support import write_data

from mlx_dataprep.errors import UsageError
from mlx_dataprep.runs.saved_run import open_run

ADAPTER = "adapters.safetensors"
SETTINGS = {"batch_size": 2, "learning_rate": 1e-3, "steps_per_eval": 3, "steps_per_report": 2}


def pairs(count, start=0):
    return [
        {"prompt": f"{n} amber?", "chosen": "birch cedar", "rejected": "delta"} for n in range(start, start + count)
    ]


@pytest.fixture(autouse=True)
def _data(_isolated):
    write_data(Path("data"), train=pairs(6), valid=pairs(2, 50))


@pytest.mark.slow
def test_dpo_learns_and_resumes_exactly_with_the_stored_reference(model):
    whole = launched(model, adapter_path="whole", iters=8, **SETTINGS)
    assert (whole.objective, whole.options.beta) == ("dpo", 0.1)
    assert metric("whole", "val_loss")[0] == (0, pytest.approx(math.log(2), abs=1e-5))
    assert metric("whole", "val_reward_accuracy")[-1][1] == 1
    assert metric("whole", "reward_margin")[-1][1] > 0
    assert "100% of pairs are ranked right" in summary("whole")

    launched(model, iters=4, **SETTINGS)
    launched(model, notes := Notes(), iters=8, resume=True, **SETTINGS)
    assert "Computing the reference" not in notes.text
    assert same_weights(f"adapters/{ADAPTER}", f"whole/{ADAPTER}")
    with pytest.raises(UsageError, match="objective was dpo"):
        attempted(model, iters=9, resume=True, objective="orpo", **SETTINGS)


@pytest.mark.slow
def test_a_short_run_scores_only_its_own_rows_and_resumes_exactly(model):
    def scored():
        return np.isfinite(np.load(next(Path("adapters").glob("reference-*.npz")))["train"]).all(axis=1).sum()

    write_data(Path("data"), train=pairs(16), valid=pairs(2, 50))
    launched(model, iters=2, **SETTINGS)
    assert scored() == 4
    launched(model, iters=10, resume=True, **SETTINGS)
    launched(model, adapter_path="whole", iters=10, **SETTINGS)
    assert scored() == 16 and same_weights(f"adapters/{ADAPTER}", f"whole/{ADAPTER}")


@pytest.mark.slow
def test_the_starting_adapter_stays_the_reference_when_it_and_the_stored_figures_are_gone(model):
    first = launched(model, adapter_path="sft", objective="sft", iters=4, **SETTINGS)
    start = {"resume_adapter_file": f"sft/{ADAPTER}"} | SETTINGS
    launched(model, adapter_path="whole", iters=6, **start)
    assert metric("whole", "val_loss")[0] == (0, pytest.approx(math.log(2), abs=1e-5))
    launched(model, iters=3, **start)
    shutil.rmtree("sft")
    next(Path("adapters").glob("reference-*.npz")).write_bytes(b"damaged")
    launched(model, iters=6, resume=True, **SETTINGS)
    assert same_weights(f"adapters/{ADAPTER}", f"whole/{ADAPTER}")
    run = open_run(Path("adapters"))
    assert [each.frozen_id for each in run.started_from] == [first.frozen_id]
    assert run.starting_weights().parent == Path("adapters")


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_two_ranks_give_the_adapter_of_one(model, objective, monkeypatch):
    """SGD, since Adam would magnify the rounding of gradients near zero."""
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # on a CPU, each rank would spend long in the C++ compiler
    if objective == "kto":
        rows = [{"prompt": f"{n}?", "completion": "birch " * (1 + n % 3), "label": n % 2 == 0} for n in range(8)]
        write_data(Path("data"), train=rows[:6], valid=rows[6:])
    settings = SETTINGS | {"iters": 4, "optimizer": "sgd", "learning_rate": 0.01}
    launched(model, adapter_path="one", **settings)
    launched(model, adapter_path="two", hosts="127.0.0.1,127.0.0.1", trial=True, **settings)
    one, two = (load_file(f"{name}/{ADAPTER}") for name in ("one", "two"))
    assert all(np.abs(tensor).max() > 1e-5 for tensor in one.values())
    assert all(np.allclose(one[name], two[name], rtol=1e-3, atol=1e-7) for name in one)
    for name in ("val_loss", "train_loss", "reward_margin"):
        assert dict(metric("two", name)) == pytest.approx(dict(metric("one", name)), abs=1e-4)
