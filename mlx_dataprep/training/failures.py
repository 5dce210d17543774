"""Turns the way a trainer ended into an outcome, a cause and a way forward."""

import re
import signal
from dataclasses import replace

from mlx_dataprep.trainer.job import RANK_FAILED, Job, TrainerReport
from mlx_dataprep.training.process import Exit

_USE_LESS_MEMORY = (
    "Add --grad-checkpoint, halve --batch-size and double --grad-accumulation-steps, lower --num-layers or "
    "--max-seq-length, or use a 4-bit model."
)
_RELAX_WATCHDOG, _UNFUSED_ATTENTION = ADVISED_VARIABLES = ("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "MLX_SDPA_VJP_FALLBACK")
# Metal's errors usually abort the process from C++, so they are known only by what it printed.
_KNOWN = {
    r"Resource limit \(\d+\) exceeded": (
        "Metal's limit on the number of buffers was reached. It grows with the number of distinct batch widths: "
        "lower --max-seq-length, use --train-on with --batch-tokens, or continue with --resume."
    ),
    r"Impacting ?Interactivity": (
        "macOS stopped a GPU step that kept the display waiting too long. Let the display sleep ('pmset "
        f"displaysleepnow') and disconnect screen sharing. On some Macs, {_RELAX_WATCHDOG}=1 before the command "
        "helps. A smaller batch reportedly does not."
    ),
    r"GPU Timeout Error|CallbackErrorTimeout|GPU Hang Error|CallbackErrorHang": (
        "macOS stopped a GPU step that took too long. Lower --batch-size or --max-seq-length, close other programs "
        f"that use the GPU, or let the display sleep. On some Macs, {_RELAX_WATCHDOG}=1 before the command helps."
    ),
    r"NYI.*(?i:sinks)": (
        f"Metal's fused attention cannot train this model's attention sinks. Put {_UNFUSED_ATTENTION}=1 before the "
        "command; it needs more memory."
    ),
    r"Insufficient Memory|ErrorOutOfMemory|maximum allowed buffer size|Unable to allocate|bad_alloc|MemoryError": (
        f"The trainer ran out of memory. {_USE_LESS_MEMORY}"
    ),
}


def conclude(job: Job, report: TrainerReport, ended: Exit) -> TrainerReport:
    """Decide the outcome. Only rank 0's report counts as success, since mlx.launch exits 0 whatever its ranks do."""
    finished = report.outcome == "finished" and (ended.status == 0 or ended.interrupt)
    if finished or report.outcome == "non-finite" or report.refused:
        return report
    if ended.interrupt:
        return replace(report, outcome="interrupted", message=f"Stopped by {_signal_name(ended.interrupt)}.")
    return replace(report, outcome="failed", message=_cause(job, report, ended))


def is_out_of_memory(report: TrainerReport) -> bool:
    """Whether a concluded report blames memory."""
    return report.message.endswith(_USE_LESS_MEMORY)


def _cause(job: Job, report: TrainerReport, ended: Exit) -> str:
    for pattern, advice in _KNOWN.items():
        if re.search(pattern, report.message + ended.tail):
            return advice
    # When one rank fails the others report a broken connection, so the first other complaint is the cause.
    from_ranks = [f"Rank {text}" for text in re.findall(rf"{RANK_FAILED} ([^\r\n]+)", ended.tail)]
    for complaint in (*from_ranks, report.message):
        if complaint and not re.search(r"\[(ring|jaccl)\]", complaint):
            return complaint
    if job.launcher and (lost := re.search(r"rank (\d+) exited with code (-9|255)\b", ended.tail)):
        if lost[2] == "255":
            return f"The host of rank {lost[1]} cannot be reached. Check that ssh logs in there without a password."
        return f"Rank {lost[1]} was killed, most often for lack of memory. {_USE_LESS_MEMORY}"
    if report.message or from_ranks:
        return report.message or from_ranks[0]
    if ended.status == -signal.SIGKILL:
        return f"The trainer was killed, most often for lack of memory. {_USE_LESS_MEMORY}"
    if ended.status < 0:
        return f"The trainer was ended by {_signal_name(-ended.status)}."
    if job.launcher:
        return "A rank did not start, or ended early. The output of mlx.launch is above."
    return f"The trainer exited with status {ended.status}. Its output is above."


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
