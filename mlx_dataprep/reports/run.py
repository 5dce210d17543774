"""A run as text: its loss curve, how it ended, and how far it has come."""

import math
import shlex
from datetime import UTC, datetime

from mlx_dataprep.findings import size_text
from mlx_dataprep.preflight.weights import ADAPTER
from mlx_dataprep.records import Json
from mlx_dataprep.training.commands import generate_command, program
from mlx_dataprep.training.folder import LOG, Record, RunFolder, as_json, losses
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
    """Reports that share a column are averaged. One point makes no curve."""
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


def trial_text(trial: Trial) -> str:
    if trial.figures is None:
        return f"The trial failed. {trial.failure}"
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
    """Once there is an adapter and the run has finished, the last line is the command that tries it."""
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
        lines += [_ending(record, metrics), f"Try it: {shlex.join(_try_command(folder, record))}"]
    else:
        lines += [_ending(record, metrics), _what_is_left(folder, record)]
    return "\n".join(lines)


def _done(record: Record, metrics: list[Json]) -> int:
    return max([record.saved_iteration or 0, *(line["iteration"] for line in metrics)])


def _seconds_left(record: Record, metrics: list[Json]) -> float | None:
    """From the speed of the latest reports. Validation is not counted."""
    speeds = [line["iterations_per_second"] for line in metrics if line.get("iterations_per_second")][-10:]
    if record.outcome != "running" or not speeds:
        return None
    return (record.settings["iters"] - _done(record, metrics)) * sum(1 / s for s in speeds) / len(speeds)


def _figures(folder: RunFolder, record: Record, metrics: list[Json]) -> list[str]:
    lines = []
    if trained := losses(metrics, "train_loss"):
        peak = f" Peak memory {size_text(record.peak_bytes)}." if record.peak_bytes else ""
        lines.append(f"Training loss {trained[-1][1]:.4g} at iteration {trained[-1][0]:,}.{peak}")
    if record.best:
        lines.append(f"Best checkpoint: {folder.path / record.best.file}, validation loss {record.best.val_loss:.4g}.")
    if validated := losses(metrics, "val_loss"):
        iteration, lowest = min(validated, key=lambda point: point[1])
        saved = {record.saved_iteration, *folder.checkpoints()}
        if iteration == 0 and len(validated) > 1:
            lines.append(f"Validation loss never fell below the {lowest:.4g} that it had before training.")
        elif iteration and record.outcome == "finished" and not saved & {iteration, iteration + 1}:
            lines.append(
                f"Validation loss was lowest, {lowest:.4g}, at iteration {iteration + 1:,}, which was not saved. "
                "Set --save-every to --steps-per-eval to keep each."
            )
    if record.test_loss is not None:
        lines.append(tested_text(record))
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
    return f"{_HEADLINES[record.outcome]} after {_count(record, metrics)}{took}. {record.message}".rstrip()


def _what_is_left(folder: RunFolder, record: Record) -> str:
    if folder.replacing:
        return f"Nothing was saved, so the earlier adapter in {folder.path} is as it was."
    if not record.saved_iteration:
        return "No weights were saved."
    kept = f"{folder.path / ADAPTER} holds the last good weights, of iteration {record.saved_iteration:,}."
    return kept if record.saved_iteration >= record.settings["iters"] else f"{kept} To go on from there, add --resume."


def _try_command(folder: RunFolder, record: Record) -> list[str]:
    """mlx_lm.generate has no revision flag, so a chosen revision is named by its snapshot."""
    settings = record.settings
    by_name = record.model.get("revision") and not settings["dataprep"].get("revision")
    model = record.model.get("id") if by_name else settings["model"]
    return generate_command(str(model), folder.path, settings["trust_remote_code"])
