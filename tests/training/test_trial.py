from pathlib import Path

import pytest
from runs import Notes, attempted, launched
from support import chat, words, write_data

from mlx_dataprep.training import trial


@pytest.mark.slow
def test_fit_steps_down_to_the_devices_own_figure_and_a_resume_repeats_it(model, monkeypatch):
    """The trial is real. Only the working set, which a CPU lacks, is put into its report."""
    write_data(Path("data"), train=[chat(words(40, n), words(40, -n - 1)) for n in range(4)])
    execute, peaks = trial.execute, []

    def on_a_smaller_device(*arguments):
        report, ended = execute(*arguments)
        peaks.append(report.peak_bytes)
        report.device_bytes = int(peaks[0] * 0.7) + traces
        return report, ended

    settings = {"fit": True, "machine": "m4-16gb", "batch_size": 2, "grad_checkpoint": True, "trial": None}
    traces = attempted(model, dry_run=True, iters=1, **settings).report.plan.trace_bytes
    monkeypatch.setattr(trial, "execute", on_a_smaller_device)
    record = launched(model, notes := Notes(), iters=1, **settings)
    assert "steps down to --batch-size 1 --grad-accumulation-steps 2 --iters 2" in notes.text
    assert (len(peaks), record.trial["peak_bytes"], record.last_iteration) == (2, peaks[1], 2)
    assert (record.fit.given["batch_size"], record.fit.chosen["batch_size"]) == (2, 1)

    for fit in (True, False):
        again = attempted(model, notes := Notes(), dry_run=True, iters=3, resume=True, **settings | {"fit": fit})
        assert "--batch-size 1 --train --num-layers 2 --iters 6" in " ".join(again.command)
        assert "warning" not in notes.text


@pytest.mark.slow
def test_a_trial_over_the_budget_stops_the_launch(model, monkeypatch):
    write_data(Path("data"), train=[chat(words(4, n), words(4, -n - 1)) for n in range(4)])
    execute = trial.execute

    def with_no_room_for_compiled_steps(*arguments):
        report, ended = execute(*arguments)
        report.device_bytes = report.peak_bytes + 1
        return report, ended

    monkeypatch.setattr(trial, "execute", with_no_room_for_compiled_steps)
    result = attempted(model, iters=1, trial=True)
    assert (result.kind, result.refused, "--allow out-of-memory" in result.message) == ("not-started", True, True)
    assert not Path("adapters").exists()
