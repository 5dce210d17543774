"""Measures a few real steps on the widest batch, in a process of their own, before the run starts."""

import math
from dataclasses import dataclass, replace

from mlx_dataprep.findings import size_text
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.runs.status import duration_text
from mlx_dataprep.settings.options import Options
from mlx_dataprep.trainer.job import Job, TrainerReport
from mlx_dataprep.training.launch import Launch
from mlx_dataprep.training.process import without_colour
from mlx_dataprep.training.supervisor import Listener, execute


@dataclass(frozen=True)
class Trial:
    report: TrainerReport
    figures: dict[str, int | float] | None = None  # `trial` in run.json; None if it failed
    budget_bytes: int | None = None
    advice: str = ""  # how to need less memory
    output: bytes = b""  # the end of a failed trainer's output
    interrupt: int | None = None

    @property
    def fits(self) -> bool:
        """The run will compile more shapes than the trial did, so the plan's figure for those is added."""
        figures = self.figures
        return figures is not None and figures["peak_bytes"] + figures["trace_bytes"] <= (self.budget_bytes or math.inf)

    @property
    def needs_less_memory(self) -> bool:
        return not self.fits if self.figures else self.report.cause == "memory"

    @property
    def message(self) -> str:
        figures = self.figures
        if figures is None:
            return self.report.message if self.interrupt else f"The trial failed. {self.report.message}"
        budget = f" of {size_text(self.budget_bytes)}" if self.budget_bytes else ""
        traces = f", plus {size_text(figures['trace_bytes'])} for compiled steps" if figures["trace_bytes"] else ""
        peak = f"The widest batch peaked at {size_text(figures['peak_bytes'])}{budget}{traces}"
        if not self.fits:
            return f"out-of-memory: {peak}. {self.advice} To try it as it is, add --allow out-of-memory."
        return (
            f"{peak}, and a step took {figures['step_seconds']:.3g} s. "
            f"Expect about {duration_text(figures['expected_seconds'])} of training, plus validation."
        )


def wants_trial(options: Options) -> bool:
    """By default a trial runs on a GPU, and with --fit, whose choice it verifies."""
    if options.trial is not None or options.stock:
        return bool(options.trial)
    import mlx.core as mx

    return options.fit or mx.default_device() == mx.gpu


def run_trial(run: Launch, widest: list[int], plan: Plan | None) -> Trial:
    """Train on the rows `widest`, or under an exact mask on the heaviest batches."""
    report, ended = execute(_trial_job(run.job, widest), Listener())
    if report.outcome != "finished" or ended.interrupt:
        chunks: list[bytes] = []
        if report.outcome == "failed" and report.cause in (None, "memory"):
            without_colour(chunks.append)(ended.tail.encode())
        return Trial(report, output=b"".join(chunks), interrupt=ended.interrupt)
    assert report.step_seconds and report.peak_bytes and report.process_peak_bytes
    figures = {
        "peak_bytes": report.peak_bytes,
        "process_peak_bytes": report.process_peak_bytes,
        "trace_bytes": plan.trace_bytes if plan else 0,
        "step_seconds": report.step_seconds,
        "expected_seconds": report.step_seconds * (plan.mean_step_share if plan else 1) * run.remaining,
    }
    budget = plan.budget_bytes if plan else None
    if report.device_bytes and run.job.options.memory is None:
        budget = report.device_bytes  # the device knows better than a recipe's `machine`
    return Trial(report, figures, budget, plan.advice if plan else "")


def _trial_job(job: Job, rows: list[int]) -> Job:
    """Run long enough for the peak: until the optimizer has its state and a gradient has been carried over."""
    accumulation = min(job.trainer.grad_accumulation_steps, 2)
    trainer = replace(
        job.trainer,
        iters=2 + accumulation,  # for each of the heaviest batches
        grad_accumulation_steps=accumulation,
        steps_per_report=1,
        test=False,
        report_to=None,
    )
    return replace(job, trainer=trainer, trial_rows=rows, resume=None)
