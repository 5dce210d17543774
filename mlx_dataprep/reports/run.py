"""A run as text: its loss curve, how it ended, and how far it has come."""

import json
import math
import os
import shlex
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from mlx_dataprep.commands.train import TrainResult
from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.model.files import SMALL_FILES, WEIGHT_FILES
from mlx_dataprep.preflight.fit import fitted_text
from mlx_dataprep.preflight.weights import ADAPTER
from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import LOG, Record, RunFolder, as_json, losses
from mlx_dataprep.settings.command_line import as_flags
from mlx_dataprep.training.commands import program
from mlx_dataprep.training.trial import Trial

_WIDTH, _HEIGHT = 60, 10
_LOSSES = ("train_loss", "val_loss")
_HEADLINES = {"finished": "Finished", "non-finite": "Stopped", "failed": "Failed", "interrupted": "Interrupted"}


def duration_text(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def loss_curve(metrics: list[Json]) -> list[str]:
    """Draw the losses as text. Reports that share a column are averaged, and one point makes no curve."""
    series = {"*": losses(metrics, "train_loss"), "o": losses(metrics, "val_loss")}
    iterations = [iteration for points in series.values() for iteration, _ in points]
    if len(set(iterations)) < 2:
        return []
    first, last = min(iterations), max(iterations)
    cells: dict[tuple[str, int], list[float]] = {}
    for mark, points in series.items():
        for iteration, loss in points:
            cells.setdefault((mark, round((iteration - first) / (last - first) * (_WIDTH - 1))), []).append(loss)
    means = {cell: sum(values) / len(values) for cell, values in cells.items()}
    low, high = min(means.values()), max(means.values())
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for (mark, column), loss in means.items():
        grid[round((high - loss) / (high - low or 1) * (_HEIGHT - 1))][column] = mark
    labels = [f"{high:.4g}", *[""] * (_HEIGHT - 2), f"{low:.4g}"]
    return [
        "Loss: * train" + (", o valid" if series["o"] else ""),
        *(f"{label:>9} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)),
        f"{'':>9} +{'-' * _WIDTH}",
        f"{'':>11}{first:<{_WIDTH // 2},}{f'iteration {last:,}':>{_WIDTH // 2}}",
    ]


def result_text(result: TrainResult) -> str:
    """The last words of `train`."""
    folder, record = result.run.folder, result.record
    if result.kind == "not-started":
        return f"{trial_text(result.trial) if result.trial else result.message}\nTraining was not started."
    if record is None:
        return result.message
    if result.kind == "detached":
        return detached_text(folder, record)
    return run_text(folder, record) if result.run.job.trainer.train else tested_text(record)


def result_json(result: TrainResult) -> Json:
    """What `train --json` adds to the check's report."""
    if result.trial:
        return {"trial": (result.trial.figures or {}) | {"message": trial_text(result.trial)}}
    if result.record:
        trains = result.run.job.trainer.train
        return {"run": run_json(result.run.folder, result.record) if trains else as_json(result.record)}
    if result.kind == "not-started":
        return {"run": as_json(result.run.record) | {"outcome": "failed", "message": result.message}}
    return {}


def trial_text(trial: Trial) -> str:
    if trial.figures is None:
        return trial.report.message if trial.interrupt else f"The trial failed. {trial.report.message}"
    budget = f" of {size_text(trial.budget_bytes)}" if trial.budget_bytes else ""
    peak = f"The widest batch peaked at {size_text(trial.figures['peak_bytes'])}{budget}"
    if not trial.fits:
        return f"out-of-memory: {peak}. {trial.advice} To try it as it is, add --allow out-of-memory."
    return (
        f"{peak}, and a step took {trial.figures['step_seconds']:.3g} s. "
        f"Expect about {duration_text(trial.figures['expected_seconds'])} of training, plus validation."
    )


def tested_text(record: Record) -> str:
    if record.test_loss is None:
        return record.message or "No batch was tested. Raise --test-batches."
    return f"Test loss {record.test_loss:.3f}, perplexity {math.exp(min(record.test_loss, 700)):.4g}."


def detached_text(folder: RunFolder, record: Record) -> str:
    return (
        f"Training in the background as process {record.pid}, with its log in {folder.path / LOG}.\n"
        f"See how it is going: {shlex.join([program('mlx-dataprep'), 'status', str(folder.path)])}"
    )


def run_json(folder: RunFolder, record: Record) -> Json:
    metrics = folder.metrics()
    latest = {name: next((loss for _, loss in reversed(losses(metrics, name))), None) for name in _LOSSES}
    progress = {"iteration": _done(record, metrics), "seconds_left": _seconds_left(record, metrics)}
    return as_json(record) | progress | latest


def run_text(folder: RunFolder, record: Record) -> str:
    """A run's summary. For a finished run, the last two lines are the commands that evaluate and try the adapter."""
    metrics = folder.metrics()
    curve = loss_curve(metrics)
    lines = [*curve, ""] if curve else []
    lines += _figures(folder, record, metrics)
    if record.outcome == "running":
        lines.append(_progress(record, metrics))
        if (folder.path / LOG).exists():
            lines.append(f"Follow it: {shlex.join(['tail', '-f', str(folder.path / LOG)])}")
        lines.append(f"Stop it: kill {record.pid}")
    elif record.outcome == "finished":
        lines.append(_ending(record, metrics))
        lines += [f"Evaluate it: {_eval_command(folder, record, metrics)}", f"Try it: {_try_command(folder, record)}"]
    else:
        lines += [_ending(record, metrics), _what_is_left(folder, record)]
    return "\n".join(lines)


def _done(record: Record, metrics: list[Json]) -> int:
    return max([record.last_iteration or record.saved_iteration or 0, *(line["iteration"] for line in metrics)])


def _seconds_left(record: Record, metrics: list[Json]) -> float | None:
    """Estimate the time left from the speed of the latest reports. Validation is not counted."""
    speeds = [line["iterations_per_second"] for line in metrics if line.get("iterations_per_second")][-10:]
    if record.outcome != "running" or not speeds:
        return None
    return (record.settings["iters"] - _done(record, metrics)) * sum(1 / s for s in speeds) / len(speeds)


def _figures(folder: RunFolder, record: Record, metrics: list[Json]) -> list[str]:
    lines = []
    if trained := losses(metrics, "train_loss"):
        peak = f" Peak memory {size_text(record.peak_bytes)}." if record.peak_bytes else ""
        lines.append(f"Training loss {trained[-1][1]:.4g} at iteration {trained[-1][0]:,}.{peak}")
    if record.fit:
        lines.append(f"--fit chose {fitted_text(record.fit.chosen)}.")
    lines += _validation_lines(folder, record, metrics)
    if record.test_loss is not None:
        lines.append(tested_text(record))
    return lines


def _validation_lines(folder: RunFolder, record: Record, metrics: list[Json]) -> list[str]:
    """Which weights were the best, and whether they beat the baseline."""
    lines, best, finished = [], record.best, record.outcome == "finished"
    validated = losses(metrics, "val_loss")
    if record.keep_best and best:
        baseline = dict(validated).get(0)
        before = "" if baseline is None else f" ({baseline:.4g} before training)"
        lines.append(
            f"Kept the best weights in {folder.path / best.file}: those after iteration {best.iteration:,}, "
            f"with validation loss {best.val_loss:.4g}{before}."
        )
    elif record.keep_best and finished:
        lines.append("No validation came after an update, so the last weights were kept. Raise --iters.")
    elif best:
        lines.append(f"Best checkpoint: {folder.path / best.file}, validation loss {best.val_loss:.4g}.")
    if validated:
        iteration, lowest = min(validated, key=lambda point: point[1])
        saved = {record.saved_iteration, *folder.checkpoints()}
        if iteration == 0 and len(validated) > 1:
            lines.append(
                f"Validation loss never fell below the baseline of {lowest:.4g} that it had before training."
                + " The adapter is no better than the base model: try another --learning-rate." * finished
            )
        elif iteration and finished and not record.keep_best and not saved & {iteration, iteration + 1}:
            lines.append(
                f"Validation loss was lowest, {lowest:.4g}, at iteration {iteration + 1:,}, which was not saved. "
                "Add --keep-best to keep such weights."
            )
    return lines


def _elapsed(record: Record) -> str:
    end = datetime.fromisoformat(record.ended) if record.ended else datetime.now(UTC)
    return duration_text((end - datetime.fromisoformat(record.started)).total_seconds())


def _count(record: Record, metrics: list[Json]) -> str:
    return f"{_done(record, metrics):,} of {record.settings['iters']:,} iterations"


def _progress(record: Record, metrics: list[Json]) -> str:
    left = _seconds_left(record, metrics)
    rest = f", about {duration_text(left)} to go" if left else ""
    return f"Running for {_elapsed(record)}: {_count(record, metrics)}{rest}."


def _ending(record: Record, metrics: list[Json]) -> str:
    took = f" in {_elapsed(record)}" if record.ended else ""
    if record.stopped_early and record.outcome == "finished":
        patience = plural(record.settings["dataprep"].get("early_stop") or 1, "validation")
        return f"Stopped early after {_count(record, metrics)}{took}, since {patience} brought no gain."
    return f"{_HEADLINES[record.outcome]} after {_count(record, metrics)}{took}. {record.message}".rstrip()


def _what_is_left(folder: RunFolder, record: Record) -> str:
    if folder.replacing:
        return f"Nothing was saved, so the earlier adapter in {folder.path} is as it was."
    if not record.saved_iteration:
        return "No weights were saved."
    which = "best" if record.keep_best and record.best else "last good"
    kept = f"{folder.path / ADAPTER} holds the {which} weights, of iteration {record.saved_iteration:,}."
    last = record.last_iteration or record.saved_iteration
    return kept if last >= record.settings["iters"] else f"{kept} To continue after iteration {last:,}, add --resume."


def _eval_command(folder: RunFolder, record: Record, metrics: list[Json]) -> str:
    """The `eval` command for a run. Without a valid or test split it needs --data."""
    path = str(folder.path.absolute() if str(folder.path).startswith("-") else folder.path)
    flags = as_flags({"trust_remote_code": record.settings["trust_remote_code"]})
    copy = Path(record.settings.get("data") or "")
    held_out = losses(metrics, "val_loss") or any((copy / f"{name}.jsonl").exists() for name in ("valid", "test"))
    data = [] if held_out else ["--data", "HELD_OUT.jsonl"]
    return shlex.join([program("mlx-dataprep"), "eval", path, *flags, *data])


def _try_command(folder: RunFolder, record: Record) -> str:
    settings, template_arguments = record.settings, record.template_arguments
    flags = {
        "adapter_path": str(folder.path),
        "trust_remote_code": settings["trust_remote_code"],
        "chat_template_config": json.dumps(template_arguments) if template_arguments else None,
        "system_prompt": record.shaping.get("system") or settings["dataprep"].get("system"),
        "prompt": "Hello",
    }
    return f"{shlex.quote(program('mlx_lm.generate'))} --model {_model_word(record)} {shlex.join(as_flags(flags))}"


def _model_word(record: Record) -> str:
    """The base model as a shell word that also works on another machine, so never a path into the Hub's cache."""
    name, commit, folder = str(record.model.get("id")), record.model.get("revision"), Path(record.settings["model"])
    if not commit:
        # A local model keeps the name that the user gave it, unless that leads elsewhere from here.
        typed = os.path.expanduser(name)
        return shlex.quote(str(folder) if folder.is_dir() and os.path.realpath(typed) != str(folder) else typed)
    latest = None
    with suppress(OSError, ValueError):
        latest = (folder.parent.parent / "refs" / "main").read_text().strip()
    if latest == commit or (latest is None and not record.settings["dataprep"].get("revision")):
        return shlex.quote(name)
    # mlx_lm.generate has no revision flag, so the commit is downloaded first. That prints its folder.
    patterns = [word for pattern in (*SMALL_FILES, *WEIGHT_FILES) for word in ("--include", pattern)]
    return f'"$({shlex.join([program("hf"), "download", name, "--revision", commit, *patterns, "--quiet"])})"'
