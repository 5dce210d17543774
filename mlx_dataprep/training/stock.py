"""--stock: runs the unmodified `mlx_lm.lora` on the frozen copy, and keeps the record."""

import shutil
from dataclasses import replace
from pathlib import Path

from mlx_dataprep.errors import UsageError
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.runs.state import is_sound
from mlx_dataprep.settings.merge import flag_name
from mlx_dataprep.settings.options import Options
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.trainer.environment import model_environment
from mlx_dataprep.trainer.job import TrainerReport
from mlx_dataprep.training.commands import PYTHON, beyond_stock, stock_flags
from mlx_dataprep.training.failures import conclude
from mlx_dataprep.training.launch import Launch
from mlx_dataprep.training.process import watch, without_colour
from mlx_dataprep.training.supervisor import Ended, Listener, recording

_MISSING_GUARDS = (
    "--stock runs mlx_lm.lora as it is, without these guards: no trial, no stop at NaN, no check of the weights before "
    "a save, no atomic saves, no metrics and no exact resume. An earlier adapter is replaced at once."
)


def refuse_beyond_stock(options: Options, *, is_paired: bool = False) -> None:
    """Refuse --stock together with anything that needs our own loop."""
    if not options.stock:
        return
    if is_paired:
        raise UsageError("mlx_lm.lora cannot read preference data. Remove --stock.")
    if names := [*beyond_stock(options), *["trial"] * bool(options.trial)]:
        instead = " The stock mask is --mask-prompt, on the data's source files." * ("train_on" in names)
        flags = ", ".join(map(flag_name, names))
        raise UsageError(f"mlx_lm.lora cannot honour {flags}. Remove that, or remove --stock.{instead}")


def run_stock(run: Launch, listener: Listener) -> Ended:
    """The caller holds `locked_folder`."""
    job, echo = run.job, listener.echo or (lambda _: None)
    with recording(run) as record:
        trainer = job.trainer
        if trainer.train:
            listener.progress.note(_MISSING_GUARDS)
            trainer = _clear_folder(run)
        awake = [caffeinate, "-i", "-s"] if (caffeinate := shutil.which("caffeinate")) else []
        ended = watch(
            [*awake, *PYTHON, "-m", "mlx_lm", "lora", *stock_flags(trainer)],
            echo if listener.terminal else without_colour(echo),
            direct=listener.terminal,
            env=model_environment(Path(trainer.model or "")),
        )
        if listener.terminal:
            echo(b"\x1b[?25h")  # its progress bar hides the cursor
        report = conclude(job, TrainerReport("finished" if ended.status == 0 else "running"), ended)
        if trainer.train and report.outcome == "finished":
            if is_sound(run.folder.path / ADAPTER):
                record.last_iteration = trainer.iters
            else:
                message = f"mlx_lm.lora left weights that are NaN or do not load in {run.folder.path / ADAPTER}."
                report = TrainerReport("non-finite", f"{message} Lower --learning-rate.")
        record.outcome, record.message = report.outcome, report.message
    return Ended(record, report, ended.interrupt)


def _clear_folder(run: Launch) -> Trainer:
    """Remove an earlier adapter, whose files mlx-lm would mix with its own. Weights to start from are set aside."""
    trainer, start = run.job.trainer, Path(run.job.trainer.resume_adapter_file or "")
    starts_here = start.is_file() and start.parent.samefile(run.folder.path)
    aside = run.folder.take_over(delete=run.job.overwrite and not starts_here)
    if aside and starts_here and not start.exists():
        return replace(trainer, resume_adapter_file=str(aside.absolute() / start.name))
    return trainer
