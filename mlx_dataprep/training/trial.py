"""Measures a few real steps on the widest batch, in a process of their own, before the run starts."""

import math
from dataclasses import dataclass, replace

from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.runs.state import BestSoFar
from mlx_dataprep.settings.options import Options
from mlx_dataprep.trainer.job import Job, TrainerReport
from mlx_dataprep.training.failures import is_out_of_memory
from mlx_dataprep.training.launch import Launch, execute
from mlx_dataprep.training.process import without_colour


@dataclass(frozen=True)
class Trial:
    report: TrainerReport
    figures: dict[str, int | float] | None = None  # peak_bytes, step_seconds, expected_seconds; None if it failed
    budget_bytes: int | None = None
    advice: str = ""  # how to need less memory
    output: bytes = b""  # the end of a failed trainer's output
    interrupt: int | None = None

    @property
    def fits(self) -> bool:
        return self.figures is not None and self.figures["peak_bytes"] <= (self.budget_bytes or math.inf)

    @property
    def needs_less_memory(self) -> bool:
        return not self.fits if self.figures else is_out_of_memory(self.report)


def wants_trial(options: Options) -> bool:
    """By default a trial runs on a GPU, and with --fit, whose choice it verifies."""
    if options.trial is not None:
        return options.trial
    import mlx.core as mx

    return options.fit or mx.default_device() == mx.gpu


def run_trial(run: Launch, widest: list[int], plan: Plan | None) -> Trial:
    """Train on the rows `widest`, or with --batch-tokens on the heaviest batches."""
    report, ended = execute(_trial_job(run.job, widest), lambda _: None)
    if report.outcome != "finished" or ended.interrupt:
        chunks: list[bytes] = []
        if report.outcome == "failed" and not report.refused:
            without_colour(chunks.append)(ended.tail.encode())
        return Trial(report, output=b"".join(chunks), interrupt=ended.interrupt)
    assert report.step_seconds and report.peak_bytes
    # A step's time is taken to grow with its padded tokens.
    share = plan.padded_tokens / plan.batches / run.job.ranks / math.prod(plan.widest_batch) if plan else 1
    figures = {
        "peak_bytes": report.peak_bytes,
        "step_seconds": report.step_seconds,
        "expected_seconds": report.step_seconds * min(share, 1) * run.remaining,
    }
    budget = plan.budget_bytes if plan else None
    if report.device_bytes and run.record.settings["dataprep"]["memory"] is None:
        budget = report.device_bytes  # the device knows better than a recipe's `machine`
    return Trial(report, figures, budget, plan.advice if plan else "")


def _trial_job(job: Job, rows: list[int]) -> Job:
    """Run long enough for the peak: until the optimizer has its state and a gradient has been carried over."""
    accumulation = min(job.trainer.grad_accumulation_steps, 2)
    trainer = replace(
        job.trainer,
        iters=(2 + accumulation) * (2 if job.batch_tokens else 1),  # token batches have two candidates for the peak
        grad_accumulation_steps=accumulation,
        steps_per_report=1,
        test=False,
        report_to=None,
    )
    return replace(job, trainer=trainer, trial_rows=rows, start=0, state_file=None, selection=BestSoFar())
