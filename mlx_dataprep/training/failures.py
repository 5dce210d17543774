"""Turns the way a trainer ended into an outcome, a cause and a way forward."""

import re
import signal
from dataclasses import replace

from mlx_dataprep.trainer.environment import RELAX_WATCHDOG, UNFUSED_ATTENTION
from mlx_dataprep.trainer.job import RANK_FAILED, FailureCause, Job, TrainerReport
from mlx_dataprep.training.process import Exit

_USE_LESS_MEMORY = (
    "Add --grad-checkpoint, halve --batch-size and double --grad-accumulation-steps, lower --num-layers or "
    "--max-seq-length, or use a 4-bit model."
)
_OUT_OF_MEMORY = (
    r"Insufficient Memory|ErrorOutOfMemory|maximum allowed buffer size|Unable to allocate|bad_alloc|MemoryError"
)
# Metal's errors usually abort the process from C++, so they are known only by what it printed.
_KNOWN = {
    r"Resource limit \(\d+\) exceeded": (
        "Metal's limit on the number of buffers was reached. It grows with the number of distinct batch widths: "
        "lower --max-seq-length, use --train-on with --batch-tokens, or continue with --resume."
    ),
    r"Impacting ?Interactivity": (
        "macOS stopped a GPU step that kept the display waiting too long. Let the display sleep ('pmset "
        f"displaysleepnow') and disconnect screen sharing. On some Macs, {RELAX_WATCHDOG}=1 before the command "
        "helps. A smaller batch reportedly does not."
    ),
    r"GPU Timeout Error|CallbackErrorTimeout|GPU Hang Error|CallbackErrorHang": (
        "macOS stopped a GPU step that took too long. Lower --batch-size or --max-seq-length, close other programs "
        f"that use the GPU, or let the display sleep. On some Macs, {RELAX_WATCHDOG}=1 before the command helps."
    ),
    r"NYI.*(?i:sinks)": (
        f"Metal's fused attention cannot train this model's attention sinks. Put {UNFUSED_ATTENTION}=1 before the "
        "command; it needs more memory."
    ),
}


def conclude(job: Job, report: TrainerReport, ended: Exit) -> TrainerReport:
    """Decide the outcome. Only rank 0's report counts as success, since mlx.launch exits 0 whatever its ranks do."""
    finished = report.outcome == "finished" and (ended.status == 0 or ended.interrupt)
    if finished or report.outcome == "non-finite" or report.cause:
        return report
    if ended.interrupt:
        return replace(report, outcome="interrupted", message=f"Stopped by {_signal_name(ended.interrupt)}.")
    message, cause = _explain(job, report, ended)
    return replace(report, outcome="failed", message=message, cause=cause)


def _explain(job: Job, report: TrainerReport, ended: Exit) -> tuple[str, FailureCause | None]:
    printed = report.message + ended.tail
    for pattern, advice in _KNOWN.items():
        if re.search(pattern, printed):
            return advice, None
    if re.search(_OUT_OF_MEMORY, printed):
        return f"The trainer ran out of memory. {_USE_LESS_MEMORY}", "memory"
    # When one rank fails the others report a broken connection, so the first other complaint is the cause.
    from_ranks = [f"Rank {text}" for text in re.findall(rf"{RANK_FAILED} ([^\r\n]+)", ended.tail)]
    for complaint in (*from_ranks, report.message):
        if complaint and not re.search(r"\[(ring|jaccl)\]", complaint):
            return complaint, None
    if job.launcher and (lost := re.search(r"rank (\d+) exited with code (-9|255)\b", ended.tail)):
        if lost[2] == "-9":
            return f"Rank {lost[1]} was killed, most often for lack of memory. {_USE_LESS_MEMORY}", "memory"
        return f"The host of rank {lost[1]} cannot be reached. Check that ssh logs in there without a password.", None
    if report.message or from_ranks:
        return report.message or from_ranks[0], None
    if ended.status == -signal.SIGKILL:
        return f"The trainer was killed, most often for lack of memory. {_USE_LESS_MEMORY}", "memory"
    if ended.status < 0:
        return f"The trainer was ended by {_signal_name(-ended.status)}.", None
    if job.launcher:
        return "A rank did not start, or ended early. The output of mlx.launch is above.", None
    return f"The trainer exited with status {ended.status}. Its output is above.", None


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
