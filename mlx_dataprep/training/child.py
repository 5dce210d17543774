"""The trainer's process, one for each rank: `python -m mlx_dataprep.training.child JOB`."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlx_dataprep.errors import DataprepError, UsageError, first_line
from mlx_dataprep.training.guard import Guard, NonFinite
from mlx_dataprep.training.job import RANK_FAILED, Job, decode
from mlx_dataprep.training.ranks import verify_rank


def main(job: Job) -> int:
    _stay_awake()
    rank, guard = int(os.environ.get("MLX_RANK", 0)), None
    try:
        # Connect first: a host that must download the model would keep the others waiting past their timeout.
        group = mx.distributed.init()
        rank = group.rank()
        if rank == 0:
            if not Path(job.report_file).parent.is_dir():
                raise UsageError("The first host must be the machine that runs mlx-dataprep train. List it first.")
            guard = Guard(job)
        if group.size() != job.ranks:
            raise UsageError(f"Expected {job.ranks} ranks and found {group.size()}. Name them with --hosts.")
        peak_bytes = _train(verify_rank(job, rank), guard)
    except Exception as error:
        if guard is None:
            os.write(2, f"{RANK_FAILED} {rank}: {_describe(error)}\n".encode(errors="backslashreplace"))
        else:
            guard.report.outcome = "non-finite" if isinstance(error, NonFinite) else "failed"
            guard.report.message = _describe(error)
            guard.publish()
        return 1
    if guard:
        guard.report.outcome, guard.report.peak_bytes = "finished", peak_bytes
        guard.publish()
    return 0


def _train(job: Job, guard: Guard | None) -> int:
    from mlx_dataprep.training.hooks import run_trainer

    _highest_peak()  # no rank starts before all have verified
    if guard is None and job.trainer.train:
        # The trainer makes the adapter's folder on every rank, though only the first writes there.
        job = replace(job, trainer=replace(job.trainer, adapter_path=tempfile.gettempdir(), report_to=None))
    run_trainer(job, guard)
    return _highest_peak()


def _highest_peak() -> int:
    """Among all ranks. It returns only when each has come this far."""
    return mx.distributed.all_max(mx.array(mx.get_peak_memory(), mx.int64), stream=mx.cpu).item()


def _stay_awake() -> None:
    if caffeinate := shutil.which("caffeinate"):
        nowhere = subprocess.DEVNULL
        subprocess.Popen([caffeinate, "-i", "-s", "-w", str(os.getpid())], stdout=nowhere, stderr=nowhere)


def _describe(error: Exception) -> str:
    if isinstance(error, DataprepError | NonFinite):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "/".join(Path(frame.filename).parts[-2:])
    # The second line is where mlx-lm puts the first tensor that does not fit.
    cause = first_line(Exception(" ".join(str(error).split("\n")[:2])))
    return f"The trainer failed in {where}:{frame.lineno} with {type(error).__name__}: {cause}"


if __name__ == "__main__":
    try:
        sys.exit(main(decode(sys.argv[1], Job)))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
