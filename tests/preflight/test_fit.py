"""The choice of loss, batches by token budget, --fit and the run's duration."""

import numpy as np
import pytest
from plans import config_only, run, shape, verdicts

from mlx_dataprep.preflight.layout import Batching, lay_out
from mlx_dataprep.reports.plan import plan_lines

ROWS = [500] * 16
MIXED = np.geomspace(10, 300, 200).astype(int)
EXACT = {"train_on": "assistant"}


def peak(train=ROWS, **flags):
    return run(train=train, **flags).plan.needed_bytes


def budget_for(size):
    """The smallest budget in which a peak of this size leaves the margin."""
    return str(int(size / 0.85) + 2)


def test_auto_takes_the_lean_loss_where_it_gains():
    large = config_only(vocab_size=50_000)
    lean, full = (run(large, ROWS, loss=loss, **EXACT).plan for loss in ("auto", "full"))
    assert (lean.loss, lean.loss_reason, full.loss, full.loss_reason) == ("lean", None, "full", None)
    assert lean.least_bytes < lean.peak_bytes < full.peak_bytes / 2
    assert run(large, ROWS).plan.loss == "full"


def test_auto_says_why_it_keeps_the_full_loss():
    plan = run(config_only(vocab_size=70), ROWS, **EXACT).plan
    assert plan.loss == "full"
    assert "full, not lean: it would save under 5%" in "\n".join(plan_lines(plan))
    assert run(config_only(vocab_size=70), ROWS, loss="lean", **EXACT).plan.loss == "lean"


def test_lean_is_refused_where_the_head_cannot_run_alone(tmp_path):
    model = config_only(model_file="own.py")
    (tmp_path / "model/own.py").write_text(
        "from mlx_lm.models.llama import Model as Llama, ModelArgs\n"
        "class Model(Llama):\n"
        "    def __call__(self, tokens):\n"
        "        return self.layers[1](self.model.embed_tokens(tokens)) @ self.model.embed_tokens.weight.T\n"
    )
    auto, lean = (run(model, trust_remote_code=True, loss=loss, **EXACT) for loss in ("auto", "lean"))
    assert (auto.faults, auto.plan.loss, verdicts(lean)) == ([], "full", [("invalid-setting", False)])
    assert auto.plan.loss_reason in lean.faults[0].message


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_plan_of_token_batches_is_what_the_trainer_gets(hosts):
    names = ",".join(["127.0.0.1"] * hosts)
    result = run(train=MIXED, batch_tokens=600, max_seq_length=250, epochs=2, hosts=names, loss="full", **EXACT)
    lengths = np.minimum(MIXED, 250)
    real = lay_out(shape(MIXED), Batching(1, 250, 600, hosts))
    batches = [real.shape(step, host) for step in range(len(real)) for host in range(hosts)]
    plan = result.plan
    assert (result.faults, plan.rows_never_trained, plan.real_tokens) == ([], 0, lengths.sum())
    assert (plan.batches, plan.iters, plan.widest_batch) == (len(real), 2 * len(real), [2, 250])
    assert plan.padded_tokens == sum(batch.rows * batch.width for batch in batches)
    assert plan.distinct_shapes == len(set(batches))


def test_the_fullest_token_batch_counts_as_well_as_the_widest():
    flags = {"batch_tokens": 1000, "loss": "full"} | EXACT
    model = config_only(vocab_size=50_000)
    assert run(model, [520] + [50] * 20, **flags).plan.peak_bytes > 1.5 * run(model, [520], **flags).plan.peak_bytes


def test_fit_leaves_a_run_that_fits_alone():
    assert run(train=ROWS, fit=True, machine="m4-16gb").plan.fitted == {}


@pytest.mark.parametrize("length", [{"iters": 6}, {"epochs": 3}])
def test_fit_keeps_the_rows_per_update_and_the_passes(length):
    memory = budget_for(peak(batch_size=2, grad_checkpoint=True, grad_accumulation_steps=2))
    result = run(train=ROWS, batch_size=8, grad_accumulation_steps=3, fit=True, memory=memory, **length)
    chosen = result.chosen.settings.trainer
    assert (chosen.grad_checkpoint, chosen.batch_size, chosen.grad_accumulation_steps) == (True, 2, 12)
    assert (chosen.iters, result.plan.epochs, chosen.steps_per_eval, chosen.num_layers) == (24, 3, 800, 2)
    assert result.faults == []


def test_fit_shrinks_a_token_budget_no_further_than_the_longest_row():
    flags = {"train": MIXED, "batch_tokens": 2000, "iters": 22, "loss": "full"} | EXACT
    given, fitted = run(**flags), run(fit=True, memory="1MiB", **flags)
    assert fitted.plan.fitted["batch_tokens"] == MIXED.max()
    assert fitted.plan.epochs == pytest.approx(given.plan.epochs, rel=0.01)
    assert fitted.plan.fitted["grad_accumulation_steps"] == round(fitted.plan.batches / given.plan.batches)


def test_fit_fails_with_flags_rather_than_dropping_anything():
    lightest = peak(batch_size=1, grad_checkpoint=True, grad_accumulation_steps=4)
    result = run(train=ROWS, fit=True, memory=str(lightest - 1))
    assert verdicts(result) == [("out-of-memory", False)]
    assert "--max-seq-length" in result.faults[0].hint
    assert result.chosen.settings.trainer.max_seq_length == 2048
    assert verdicts(run(train=ROWS, fit=True, memory=str(lightest))) == [("memory-tight", False)]


def test_a_hint_offers_the_lean_loss_before_dropping_rows():
    model, flags = config_only(vocab_size=50_000), {"batch_size": 1, "grad_checkpoint": True, "memory": "150MiB"}
    assert "With --train-on last the" in run(model, [2000] * 4, mask_prompt=True, **flags).faults[0].hint
    assert run(model, [2000] * 4, train_on="last", **flags).faults == []


def test_stepping_down_ends_and_a_resume_repeats_any_step():
    flags = {"batch_size": 12, "hosts": "127.0.0.1,127.0.0.1", "fit": True}
    steps = [run(**flags, train=[30] * 24)]
    while lighter := steps[-1].step_down():
        steps.append(lighter)
    assert [step.chosen.settings.trainer.batch_size for step in steps] == [12, 12, 6, 4, 2]
    assert all(steps[0].with_fitted(step.plan.fitted).plan == step.plan for step in steps)
    assert run(**flags, train=[30] * 24, iters=10).with_fitted(steps[-1].plan.fitted).plan.iters == 60


def test_fit_steps_down_when_the_lean_loss_is_ruled_out():
    model = config_only(vocab_size=50_000)
    memory = budget_for(run(model, ROWS, **EXACT).plan.peak_bytes * 2)
    lean = run(model, ROWS, fit=True, memory=memory, **EXACT)
    full = lean.without(["lean"]).plan
    assert (lean.plan.fitted, full.loss) == ({}, "full")
    assert full.fitted["batch_size"] < 4


def test_the_time_follows_the_chip_and_the_length():
    model = config_only(hidden_size=2048, intermediate_size=8192)
    base, faster, longer = (
        run(model, ROWS, machine=machine, iters=iters).plan
        for machine, iters in (("m4-16gb", 1000), ("M4 Max 64GB", 1000), ("m4-16gb", 2000))
    )
    assert faster.seconds[0] < base.seconds[0] < base.seconds[1]
    assert longer.seconds == pytest.approx([2 * seconds for seconds in base.seconds], rel=0.01)
    assert "not measured" in plan_lines(base)[-1]
    assert run(model, ROWS).plan.seconds is run(model, ROWS, machine="16gb").plan.seconds is None


def test_a_measured_speed_replaces_the_guess():
    flags = {"train": ROWS, "epochs": 3, "tokens_per_second": 10}
    assert run(**flags).plan.seconds == [600, 600]  # 16 rows of 125 trained tokens, three times
    assert "about 10 minutes" in plan_lines(run(**flags).plan)[-1]
    assert run(**flags, splits={"valid": shape(ROWS)}).plan.seconds[0] > 600
