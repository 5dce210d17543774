"""A few real steps on the widest batch, in a process of their own, before the run is trusted to last."""

import math
from dataclasses import dataclass, replace

from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.settings.options import Options
from mlx_dataprep.training.job import Job
from mlx_dataprep.training.launch import Run, execute


@dataclass(frozen=True)
class Trial:
    figures: dict[str, int | float] | None = None  # peak_bytes, step_seconds, expected_seconds; None if it failed
    budget_bytes: int | None = None
    advice: str = ""  # how to need less memory
    failure: str = ""
    output: str = ""  # the end of a failed trainer's output
    interrupt: int | None = None

    @property
    def fits(self) -> bool:
        return self.figures is not None and self.figures["peak_bytes"] <= (self.budget_bytes or math.inf)


def wants_trial(options: Options) -> bool:
    if options.trial is not None:
        return options.trial
    import mlx.core as mx

    return mx.default_device() == mx.gpu


def run_trial(run: Run, widest: list[int], plan: Plan | None) -> Trial:
    report, ended = execute(_trial_job(run.job, widest), lambda _: None, direct=False)
    if report.outcome != "finished" or ended.interrupt:
        output = ended.tail if report.outcome == "failed" else ""
        return Trial(failure=report.message, output=output, interrupt=ended.interrupt)
    assert report.step_seconds and report.peak_bytes
    # A step's time is taken to grow with its padded tokens.
    share = plan.padded_tokens / plan.batches / run.job.ranks / math.prod(plan.widest_batch) if plan else 1
    figures = {
        "peak_bytes": report.peak_bytes,
        "step_seconds": report.step_seconds,
        "expected_seconds": report.step_seconds * share * run.remaining,
    }
    return Trial(figures, plan.budget_bytes, plan.advice) if plan else Trial(figures)


def _trial_job(job: Job, rows: list[int]) -> Job:
    """The peak comes once the optimizer has its state and, with accumulation, a gradient is carried over."""
    accumulation = min(job.trainer.grad_accumulation_steps, 2)
    trainer = replace(
        job.trainer,
        iters=2 + accumulation,
        grad_accumulation_steps=accumulation,
        steps_per_report=1,
        test=False,
        report_to=None,
    )
    return replace(job, trainer=trainer, trial_rows=rows, start=0)
