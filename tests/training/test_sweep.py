"""--sweep: its plan and its halving alone, and then real sweeps."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest
from runs import attempted, contents, launched, metric, read_record, run, summary, train, wait_for
from support import chats, write_data

from mlx_dataprep.commands.train import TrainListener, train_on
from mlx_dataprep.errors import OutputError, UsageError
from mlx_dataprep.runs.folder import RunFolder
from mlx_dataprep.runs.record import Candidate, Round
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.training.supervisor import claimed
from mlx_dataprep.training.sweep import contenders
from mlx_dataprep.training.sweep_plan import SweepPlan, for_planning, plan_rounds, plan_sweep, with_candidate

ADAPTER = "adapters.safetensors"


@pytest.fixture(autouse=True)
def _data(_isolated):
    write_data(Path("data"), train=chats(8), valid=chats(4, 50))


def planned(*sweep, objective="sft", recipe=None, **settings):
    return plan_sweep(for_planning(load_settings({"sweep": sweep or None} | settings, recipe)), objective)


@pytest.mark.parametrize("iters", [4, 7, 48, 1001])
def test_four_candidates_cost_at_most_two_runs(iters):
    plan = SweepPlan([], plan_rounds(4, iters, 1))
    assert [count for count, _ in plan.rounds] == [4, 2, 1]
    assert plan.rounds[-1][1] == iters
    assert plan.iterations <= 2 * iters


def test_rounds_end_with_an_update_and_keep_the_larger_half():
    assert plan_rounds(5, 100, 8) == [(5, 8), (3, 24), (2, 48), (1, 100)]
    assert plan_rounds(1, 10, 1) == [(1, 10)]


def test_values_as_people_type_them():
    Path("r.yaml").write_text("dataprep:\n  sweep: {learning_rate: [1e-5, 1e-4], rank: [8, 32]}")
    wanted = [{"learning_rate": rate, "rank": rank} for rate in (1e-5, 1e-4) for rank in (8, 32)]
    assert planned("learning-rate=1e-5, 0.0001,1e-4", "rank=8", "rank=32").candidates == wanted
    assert planned(recipe="r.yaml").candidates == wanted


def test_a_rate_alone_gets_a_ladder_that_suits_the_run():
    rates = [each["learning_rate"] for each in planned("learning_rate").candidates]
    assert rates == [1e-5, 3e-5, 1e-4, 3e-4, 1e-3]
    assert planned("lr", objective="dpo").candidates[0] == planned("lr", fine_tune_type="full").candidates[0]
    assert planned("lr", objective="dpo").candidates[0] == {"learning_rate": 1e-6}


def test_the_plan_is_made_for_the_heaviest_candidate():
    trainer = for_planning(load_settings({"sweep": ["rank=32,4", "num_layers=2,-1", "lr=1,1e-4"]})).trainer
    assert (trainer.lora_parameters["rank"], trainer.num_layers, trainer.learning_rate) == (32, -1, 1e-4)


def test_a_swept_rate_scales_the_schedule():
    settings = load_settings({"lr_schedule": {"name": "cosine_decay", "arguments": [1e-3, 100, 1e-4]}})
    scaled = with_candidate(settings, {"learning_rate": 2e-3}).trainer.lr_schedule
    assert scaled["arguments"] == pytest.approx([2e-3, 100, 2e-4])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("lerning_rate=1,2", "Did you mean 'learning_rate'"),
        ("batch_size=1,2", "cannot vary"),
        ("rank", "needs its values"),
        ("rank=8,1.5", "whole number"),
        ("learning_rate=nan", "must be a number"),
        ("beta=0.1,0.2", "supervised tuning has none"),
        ("rank=" + ",".join(map(str, range(1, 70))), "at most 64"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(entry, words):
    with pytest.raises(UsageError, match=words):
        planned(entry)


def test_the_shape_of_a_starting_adapter_cannot_be_swept():
    assert planned("learning_rate", resume_adapter_file="sft.safetensors").candidates
    with pytest.raises(UsageError, match="cannot vary rank"):
        planned("rank=8,16", resume_adapter_file="sft.safetensors")


@pytest.mark.parametrize("change", [{"learning_rate": 0.5}, {"grad_clip": 1.0}, {"keep_best": True}, {"iters": 9}])
def test_an_unfinished_sweep_resumes_only_with_its_own_settings(model, change):
    settings = {"sweep": "rank=2,4", "batch_size": 2, "iters": 8, "steps_per_eval": 2}
    frozen = []
    given = load_settings({"model": model, "num_layers": 2} | settings)
    train_on(["data"], given, TrainListener(on_frozen=frozen.append), dry_run=True)
    folder = RunFolder(Path("adapters"))
    folder.begin(claimed(frozen[0].build().record))
    folder.candidate(1).path.mkdir(parents=True)
    assert attempted(model, resume=True, dry_run=True, **settings).ok
    with pytest.raises(UsageError, match=f"other {next(iter(change))}"):
        attempted(model, resume=True, dry_run=True, **settings | change)


def test_a_sweep_needs_validation_rows(model):
    with pytest.raises(UsageError, match="--valid-size"):
        attempted(model, data="data/train.jsonl", sweep="learning_rate", iters=8)


def test_the_runner_up_takes_over_when_the_leader_fails():
    rounds = plan_rounds(4, 8, 1)
    a, b, c, d = each = [Candidate({"rank": n}, rounds=[Round(2, loss)]) for n, loss in enumerate((3, 1, 2, 4))]
    assert contenders(each, rounds) == [b, c]
    b.rounds.append(Round(4, 0.5))
    c.rounds.append(Round(4, 0.7))
    assert contenders(each, rounds) == [b]
    b.outcome = "non-finite"
    assert contenders(each, rounds) == [c]
    c.outcome = "non-finite"
    assert contenders(each, rounds) == [a, d]
    a.outcome = d.outcome = "non-finite"
    assert contenders(each, rounds) == []


def test_candidates_with_different_betas_are_ranked_by_accuracy():
    low, high = (
        Candidate({"beta": 0.1}, rounds=[Round(1, 0.6, 0.9)]),
        Candidate({"beta": 1}, rounds=[Round(1, 0.3, 0.6)]),
    )
    assert contenders([high, low], plan_rounds(2, 2, 1)) == [low]


SETTINGS = {"batch_size": 2, "iters": 8, "steps_per_eval": 3, "val_batches": 1, "steps_per_report": 1}


@pytest.mark.slow
def test_the_winner_is_the_adapter_of_a_direct_run_and_nan_is_just_out(model):
    result = attempted(model, sweep="learning_rate=1e30,3e-3", **SETTINGS)
    launched(model, adapter_path="direct", learning_rate=3e-3, **SETTINGS)
    assert result.ok
    assert contents("adapters").keys() >= contents("direct").keys()
    assert contents("adapters")[ADAPTER] == contents("direct")[ADAPTER]
    assert metric("adapters", "val_loss") == metric("direct", "val_loss")
    lost, won = result.to_json()["sweep"]
    assert (lost["outcome"], lost["val_loss"], won["iterations"]) == ("non-finite", None, 8)
    assert read_record("adapters")["settings"]["learning_rate"] == 3e-3
    assert read_record("adapters", "adapter_config.json")["adapter_path"] == os.path.abspath("adapters")
    assert "learning_rate=1e+30" in summary()
    longer = attempted(model, sweep="learning_rate=1e30,3e-3", resume=True, dry_run=True, **SETTINGS | {"iters": 9})
    assert "--learning-rate 0.003" in " ".join(longer.command)


@pytest.mark.slow
def test_a_sweep_of_worthless_rates_fails_and_leaves_no_adapter(model):
    result = attempted(model, sweep="learning_rate=1e30,1e31", **SETTINGS)
    assert (result.ok, RunFolder(Path("adapters")).has_adapter()) == (False, False)
    assert "Every candidate reached NaN" in summary()


@pytest.mark.slow
def test_a_detached_sweep_is_watched_killed_and_resumed(model):
    flags = ["--batch-size", 2, "--iters", 200, "--save-every", 20, "--sweep", "rank=2,4", "--learning-rate", 1e-3]
    pid = json.loads(train(model, "data", *flags, "--detach", "--json").stdout)["run"]["pid"]
    folder = RunFolder(Path("adapters"))
    try:
        wait_for(folder.candidate(2).checkpoints)
        assert "rank=2" in summary()
    finally:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: folder.current_record().outcome == "interrupted")
    with pytest.raises(OutputError, match="unfinished sweep"):
        attempted(model, iters=2)
    with pytest.raises(UsageError, match="other candidates"):
        attempted(model, resume=True, batch_size=2, iters=200, sweep="rank=1,4")
    resumed = run([*shlex.split(summary().splitlines()[-1]), "--no-trial"])
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    assert "rank=2 trains to iteration 100" not in resumed.stderr
    assert "rank=4 trains to iteration 100" in resumed.stderr
    rank = folder.current_record().winner.settings["rank"]
    launched(model, adapter_path="direct", batch_size=2, iters=200, learning_rate=1e-3, rank=rank)
    assert contents("adapters")[ADAPTER] == contents("direct")[ADAPTER]
