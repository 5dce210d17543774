"""The plan for preference objectives, shared starts, gated-delta layers and compiled steps."""

import numpy as np
import pytest
from plans import DELTA, QWEN3_4B, QWEN35_4B, config_only, run, verdicts

from mlx_dataprep.preflight import fit
from mlx_dataprep.preflight.duration import scaled
from mlx_dataprep.preflight.row_sizes import RowSizes, Sides
from mlx_dataprep.preflight.shared_starts import shared_starts
from mlx_dataprep.records import Kind
from mlx_dataprep.reports.plan import plan_lines

EXACT = {"train_on": "assistant", "loss": "lean"}
MAC = {"machine": "m4-16gb"}
LARGE = {"hidden_size": 2048, "intermediate_size": 8192}


def pairs(count, length, prompt):
    each = np.ones(count, int)
    sides = Sides(length * each, length * each, (prompt - 1) * each)
    return {"train": RowSizes(length * each, 0 * each, 2 * (length - prompt) * each, None, sides)}


def with_start(count, length, shared):
    each = np.ones(count, int)
    starts = shared_starts(lambda row: np.where(np.arange(length) < shared, 0, row + 1), count)
    return {"train": RowSizes(length * each, 0 * each, 20 * each, starts)}


def text(plan):
    return "\n".join(plan_lines(plan))


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_shared_start_lowers_the_memory_and_the_hours(checkpoint):
    flags = {"splits": with_start(16, 510, 450), "batch_size": 8, "grad_checkpoint": checkpoint} | EXACT | MAC
    shared, plain = (run(config_only(**LARGE), shared_start=on, iters=20, **flags).plan for on in (True, False))
    assert (shared.shared_start, plain.shared_start, shared.computed_tokens) == (449, 0, 2 * (449 + 8 * 61))
    assert shared.breakdown["activations"] < plain.breakdown["activations"] / 2
    assert shared.least_bytes < shared.peak_bytes
    assert shared.seconds[1] < plain.seconds[1] / 3
    assert "4.4 times fewer" in text(shared)
    assert "Shared" not in text(plain)


def test_the_plan_says_why_a_start_is_not_shared():
    flags = {"splits": with_start(8, 300, 250), "batch_size": 8} | EXACT
    dropout = run(lora_parameters={"rank": 8, "scale": 1, "dropout": 0.1}, **flags).plan
    differs = run(**flags).without(["shared_start"]).plan
    assert (dropout.shared_start, differs.shared_start) == (0, 0)
    assert "dropout" in text(dropout)
    assert "on this device" in text(differs)


def test_the_hours_count_the_references_pass_and_a_prompt_once():
    flags = {"splits": pairs(40, 1000, 900), "kind": Kind.PREFERENCE, "iters": 10, "loss": "lean"} | MAC
    dpo, orpo, twice = (
        run(config_only(**LARGE), **flags | more).plan
        for more in ({}, {"objective": "orpo"}, {"objective": "orpo", "shared_start": False})
    )
    assert (dpo.objective, dpo.shared_prompt, twice.shared_prompt) == ("dpo", True, False)
    assert 1.2 * orpo.seconds[1] < dpo.seconds[1]
    assert 1.5 * orpo.seconds[1] < twice.seconds[1]
    assert scaled(orpo, 30) == [3 * seconds for seconds in orpo.seconds]


def test_the_references_batches_count_where_they_are_the_largest():
    flags = {"splits": pairs(64, 16, 8), "kind": Kind.PREFERENCE, "batch_size": 1, "loss": "lean"}
    assert run(**flags).plan.peak_bytes > 1.5 * run(objective="simpo", **flags).plan.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "prompt"), [(Kind.PREFERENCE, 16), (Kind.PREFERENCE, 1024), (Kind.KTO, 1024)])
def test_preferences_on_a_4b_model_fit_16_gb(kind, prompt):
    flags = {"splits": pairs(8, 2048, prompt), "kind": kind, "num_layers": 16} | MAC
    result = run(config_only(**QWEN3_4B), fit=True, **flags)
    assert result.faults == []
    assert result.plan.fitted["grad_checkpoint"]


@pytest.mark.parametrize("machine", [{}, MAC], ids=["cpu", "metal"])
def test_gated_delta_layers_in_chunks_grow_with_the_length(machine):
    def plan(length, **more):
        flags = {"num_layers": 3, "batch_size": 1, "grad_checkpoint": True} | EXACT | machine | more
        return run(
            config_only(**DELTA | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}),
            [length],
            **flags,
        ).plan

    short, long, plain = plan(512), plan(1024), plan(1024, chunked_recurrence=False)
    assert (long.recurrence, plain.recurrence) == ("chunks", "token-by-token")
    assert short.peak_bytes < long.peak_bytes < min(2.3 * short.peak_bytes, plain.peak_bytes / 4)
    assert long.trace_bytes < plain.trace_bytes / 10
    assert (bool(long.seconds), plain.seconds) == (bool(machine), None)


@pytest.mark.slow
def test_qwen35_4b_fits_16_gb_in_chunks_and_the_hint_says_so():
    flags = {"num_layers": 16, "batch_size": 1, "grad_checkpoint": True, "max_seq_length": 4096} | MAC
    assert run(config_only(**QWEN35_4B), [4096], train_on="all", **flags).faults == []
    stock = run(config_only(**QWEN35_4B), [2048], **flags)
    assert verdicts(stock) == [("out-of-memory", False)]
    assert "With --train-on all the" in stock.faults[0].hint


def test_each_shape_that_the_run_reaches_has_a_compiled_step():
    def plan(**more):
        return run(train=range(30, 350, 32), batch_size=1, **{"iters": 100} | more).plan

    one, many = run(train=[318], batch_size=1).plan, plan()
    assert (many.peak_bytes, many.trace_bytes) == (one.peak_bytes, 10 * one.trace_bytes)
    assert plan(iters=4).trace_bytes == 4 * one.trace_bytes
    assert plan(grad_accumulation_steps=4, stock=True).trace_bytes == 3 * plan(grad_accumulation_steps=4).trace_bytes
    assert verdicts(run(train=range(30, 350, 32), batch_size=1, iters=100, memory=str(many.needed_bytes)))
    assert "compiled steps" in text(many)


def test_dear_shapes_are_made_fewer_and_a_resume_can_keep_them(monkeypatch):
    flags = {"train": np.geomspace(10, 300, 200).astype(int), "batch_tokens": 600, "iters": 50} | EXACT
    usual = run(**flags).plan
    monkeypatch.setattr(fit, "_DEAR_TRACES", usual.trace_bytes // 3)
    result = run(**flags)
    assert (usual.fitted, result.plan.fitted, result.plan.iters) == ({}, {"max_shapes": 8}, 50)
    assert result.plan.trace_bytes <= usual.trace_bytes // 3
    assert (result.with_fitted({}).plan, result.with_fitted({"max_shapes": 8}).plan) == (usual, result.plan)
    assert run(max_shapes=32, **flags).plan == usual
