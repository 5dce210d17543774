"""Turns the way a trainer ended into an outcome, a cause and a way forward."""

import re
import signal
from dataclasses import replace

from mlx_dataprep.training.job import RANK_FAILED, Job, Report
from mlx_dataprep.training.process import Exit

_USE_LESS_MEMORY = (
    "Add --grad-checkpoint, halve --batch-size and double --grad-accumulation-steps, lower --num-layers or "
    "--max-seq-length, or use a 4-bit model."
)
# Metal's errors usually abort the process from C++, so they are known only by what it printed.
_KNOWN = {
    r"Resource limit \(\d+\) exceeded": (
        "Metal's limit on the number of buffers was reached. It grows with the number of distinct batch widths: "
        "lower --max-seq-length, or restart from the last checkpoint with --resume."
    ),
    r"Impacting ?Interactivity|GPU Timeout Error|CallbackErrorTimeout|GPU Hang Error|CallbackErrorHang": (
        "macOS stopped a GPU step that took too long. Lower --batch-size or --max-seq-length, and close other "
        "programs that use the GPU or let the display sleep."
    ),
    r"Insufficient Memory|ErrorOutOfMemory|maximum allowed buffer size|Unable to allocate|bad_alloc|MemoryError": (
        f"The trainer ran out of memory. {_USE_LESS_MEMORY}"
    ),
}


def conclude(job: Job, report: Report, ended: Exit) -> Report:
    """Only rank 0's word counts as success, since mlx.launch exits 0 whatever its ranks do."""
    if report.outcome == "non-finite" or (report.outcome == "finished" and (ended.status == 0 or ended.interrupt)):
        return report
    if ended.interrupt:
        return replace(report, outcome="interrupted", message=f"Stopped by {_signal_name(ended.interrupt)}.")
    return replace(report, outcome="failed", message=_cause(job, report, ended))


def _cause(job: Job, report: Report, ended: Exit) -> str:
    for pattern, advice in _KNOWN.items():
        if re.search(pattern, report.message + ended.tail):
            return advice
    # When one rank fails the others report a broken connection, so the first other complaint is the cause.
    told = [f"Rank {text}" for text in re.findall(rf"{RANK_FAILED} ([^\r\n]+)", ended.tail)]
    for complaint in (*told, report.message):
        if complaint and not re.search(r"\[(ring|jaccl)\]", complaint):
            return complaint
    if job.launcher and (lost := re.search(r"rank (\d+) exited with code (-9|255)\b", ended.tail)):
        if lost[2] == "255":
            return f"The host of rank {lost[1]} cannot be reached. Check that ssh logs in there without a password."
        return f"Rank {lost[1]} was killed, most often for lack of memory. {_USE_LESS_MEMORY}"
    if report.message or told:
        return report.message or told[0]
    if ended.status == -signal.SIGKILL:
        return f"The trainer was killed, most often for lack of memory. {_USE_LESS_MEMORY}"
    if ended.status < 0:
        return f"The trainer was ended by {_signal_name(-ended.status)}."
    if job.launcher:
        return "A rank did not start, or ended early. The output of mlx.launch is above."
    return f"The trainer exited with status {ended.status}. Its output is above."


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
