"""A run as text: its loss curve, how it ended or how far it has come, and what to do next."""

import math
import shlex
from datetime import UTC, datetime

from mlx_dataprep.commands.train_result import TrainResult
from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.preflight.fit import fitted_text
from mlx_dataprep.reports.curves import curves_text
from mlx_dataprep.reports.run_commands import eval_command, resume_command, try_command
from mlx_dataprep.reports.sweep import sweep_lines
from mlx_dataprep.runs.advice import advice
from mlx_dataprep.runs.folder import LOG, losses
from mlx_dataprep.runs.record import Record
from mlx_dataprep.runs.status import RunStatus, duration_text

_HEADLINES = {"finished": "Finished", "non-finite": "Stopped", "failed": "Failed", "interrupted": "Interrupted"}
_REWARDS = {"chosen_reward": "chosen", "rejected_reward": "rejected", "reward_margin": "margin"}


def result_text(result: TrainResult) -> str:
    """The last words of `train`, after the check's report."""
    if result.kind == "dry-run":
        return "\n".join(shlex.join(words) for words in (result.download, result.command) if words)
    if result.kind == "not-started":
        return f"{result.message}\nTraining was not started."
    if result.status and result.kind == "detached":
        folder, pid = result.status.folder, result.status.record.pid
        return (
            f"Training in the background as process {pid}, with its log in {folder.path / LOG}.\n"
            f"See how it is going: {folder.command('status')}"
        )
    if result.status:
        return run_text(result.status)
    return _tested_text(result.record) if result.record else result.message


def _tested_text(record: Record) -> str:
    if record.test_loss is None:
        nothing = (
            "mlx_lm.lora printed the test loss above." if record.stock else "No batch was tested. Raise --test-batches."
        )
        return record.message or nothing
    if record.objective != "sft":
        return f"Test loss {record.test_loss:.3f}."
    return f"Test loss {record.test_loss:.3f}, perplexity {math.exp(min(record.test_loss, 700)):.4g}."


def run_text(status: RunStatus) -> str:
    """A run's summary. Its last line is the next command: for a finished run, the one that evaluates the adapter."""
    folder, record = status.folder, status.record
    lines = sweep_lines(record.sweep) if record.sweep else []
    series = {"*": losses(status.metrics, "train_loss"), "o": losses(status.metrics, "val_loss")}
    if curve := curves_text("Loss: * train" + ", o valid" * bool(series["o"]), series):
        lines += [*curve, ""]
    lines += [*_figures(status), *advice(record, status.metrics).values()]
    if record.outcome == "running":
        rest = f", about {duration_text(status.seconds_left)} to go" if status.seconds_left else ""
        lines.append(f"Running for {_elapsed(record)}: {_count(status)}{rest}.")
        if (folder.path / LOG).exists():
            lines.append(f"Follow it: {shlex.join(['tail', '-f', str(folder.path / LOG)])}")
        lines.append(f"Stop it: kill {record.pid}")
    elif record.outcome == "finished":
        lines.append(_ending(status))
        if not record.options.chat_template:  # mlx_lm.generate would use the model's own
            lines.append(f"Try it: {try_command(folder, record)}")
        lines.append(f"Evaluate it: {eval_command(status)}")
    else:
        lines += [_ending(status), *_what_is_left(status)]
    return "\n".join(lines)


def _figures(status: RunStatus) -> list[str]:
    record, lines = status.record, []
    if trained := losses(status.metrics, "train_loss"):
        peak = f" Peak memory {size_text(record.peak_bytes)}" if record.peak_bytes else ""
        if peak:
            peak += f", and {size_text(whole)} for the whole process." if (whole := record.process_peak_bytes) else "."
        lines.append(f"Training loss {trained[-1][1]:.4g} at iteration {trained[-1][0]:,}.{peak}")
    if record.stock:
        lines.append("This is a run of the unmodified mlx_lm.lora, without guards or metrics.")
    if record.fit and record.options.fit:
        lines.append(f"--fit chose {fitted_text(record.fit.chosen)}.")
    lines += [*_reward_lines(status), *_validation_lines(status)]
    if record.test_loss is not None:
        lines.append(_tested_text(record))
    return lines


def _reward_lines(status: RunStatus) -> list[str]:
    """A preference run's latest figures; for validation, those of the weights that are kept."""
    record, lines = status.record, []
    kept = record.best.iteration if record.keep_best and record.best else math.inf
    for prefix, label, limit in (("", "Training", math.inf), ("val_", "Validation", kept)):
        measured = [line for line in status.metrics if line.get(f"{prefix}reward_accuracy") is not None]
        if line := next((line for line in reversed(measured) if line["iteration"] <= limit), None):
            rewards = [
                f"{word} {value:.3g}"
                for name, word in _REWARDS.items()
                if (value := line.get(prefix + name)) is not None
            ]
            rows = "rows" if record.objective == "kto" else "pairs"
            accuracy = line[f"{prefix}reward_accuracy"]
            lines.append(f"{label} rewards: {', '.join(rewards)}; {accuracy:.0%} of {rows} are ranked right.")
    return lines


def _validation_lines(status: RunStatus) -> list[str]:
    """Which weights were the best, and whether they beat the baseline."""
    folder, record, metrics = status.folder, status.record, status.metrics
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
                + " The adapter is no better than the model that it started from: try --sweep learning_rate." * finished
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


def _count(status: RunStatus) -> str:
    return f"{status.done:,} of {status.planned:,} iterations{' of the sweep' * status.is_sweeping}"


def _ending(status: RunStatus) -> str:
    record = status.record
    took = f" in {_elapsed(record)}" if record.ended else ""
    if record.stopped_early and record.outcome == "finished":
        patience = plural(record.options.early_stop or 1, "validation")
        return f"Stopped early after {_count(status)}{took}, since {patience} brought no gain."
    return f"{_HEADLINES[record.outcome]} after {_count(status)}{took}. {record.message}".rstrip()


def _what_is_left(status: RunStatus) -> list[str]:
    folder, record = status.folder, status.record
    resume = "add --resume to the command, or run:"
    if folder.unfinished_sweep():
        return [f"To continue the sweep, {resume}", resume_command(folder, record)]
    if folder.replacing:
        return [f"Nothing was saved, so the earlier adapter in {folder.path} is as it was."]
    if not record.saved_iteration:
        return ["No weights were saved."]
    if record.stock and record.outcome == "non-finite":
        return []
    which = "best" if record.keep_best and record.best else "last" if record.stock else "last good"
    kept = f"{folder.path / ADAPTER} holds the {which} weights, of iteration {record.saved_iteration:,}."
    last = record.last_iteration or record.saved_iteration
    if last >= status.planned or record.stock:
        return [kept]
    if record.outcome == "non-finite":  # the same command would reach NaN again
        return [f"{kept} To continue after iteration {last:,} with other settings, add --resume."]
    return [f"{kept} To continue after iteration {last:,}, {resume}", resume_command(folder, record)]
