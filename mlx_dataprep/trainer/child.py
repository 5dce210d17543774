"""The trainer's process, one for each rank: `python -m mlx_dataprep.trainer.child JOB`."""

import os
import shutil
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlx_dataprep.errors import DataprepError, UsageError, first_line
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.trainer.environment import model_environment
from mlx_dataprep.trainer.guard import Guard, NonFinite, Refused, UnknownTrainer
from mlx_dataprep.trainer.job import RANK_FAILED, FailureCause, Job, decode
from mlx_dataprep.trainer.process_memory import process_peak_bytes
from mlx_dataprep.trainer.ranks import barrier, gather_numbers, share_file, verify_rank

_PACKAGE = Path(__file__).parent.parent
_CAUSES: dict[type, FailureCause] = {Refused: "setting", UnknownTrainer: "mlx-lm"}


def main(job: Job) -> int:
    _stay_awake()
    if not job.terminal:
        os.environ["TERM"] = "dumb"  # ssh gives a rank a terminal, which mlx-lm would draw on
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
        _train(verify_rank(job, rank), guard)
        peak_bytes, device_bytes, process_bytes = _tightest_peak()
    except (Exception, SystemExit) as error:  # some of mlx-lm's model modules call exit()
        failure = _as_unknown_trainer(error) or error
        if guard is None:
            os.write(2, f"{RANK_FAILED} {rank}: {_describe(failure)}\n".encode(errors="backslashreplace"))
        else:
            guard.report.outcome = "non-finite" if isinstance(failure, NonFinite) else "failed"
            guard.report.message, guard.report.cause = _describe(failure), _CAUSES.get(type(failure))
            guard.publish()
        return 1
    if guard:
        guard.report.outcome, guard.report.device_bytes = "finished", device_bytes or None
        guard.report.peak_bytes, guard.report.process_peak_bytes = peak_bytes, process_bytes
        guard.publish()
    return 0


def _train(job: Job, guard: Guard | None) -> None:
    os.environ.update(model_environment(Path(job.trainer.model or "")))
    from mlx_dataprep.trainer.seam import run_trainer

    barrier()  # no rank starts before all have verified
    with scratch_folder() as scratch:
        weights = job.trainer.resume_adapter_file
        trainer = replace(job.trainer, resume_adapter_file=weights and share_file(weights, scratch))
        run_trainer(replace(job, trainer=trainer if guard else replace(trainer, report_to=None)), guard, scratch)


def _tightest_peak() -> list[int]:
    """MLX's peak, Metal's working set (0 without Metal) and the process's peak, on the rank with the least room."""
    working_set = mx.device_info().get("max_recommended_working_set_size") or 0
    hosts = gather_numbers(mx.get_peak_memory(), working_set, process_peak_bytes())
    return max(hosts, key=lambda host: host[0] / (host[1] or 1))


def _as_unknown_trainer(error: BaseException) -> UnknownTrainer | None:
    """Recognise a name or a signature that our code relies on, and that mlx-lm has changed."""
    if not isinstance(error, ImportError | AttributeError | TypeError):
        return None
    frame = traceback.extract_tb(error.__traceback__)[-1]
    # A call that does not fit raises in the caller, which for the seam is mlx_lm.lora.
    at_the_border = Path(frame.filename).is_relative_to(_PACKAGE) or frame.filename.endswith("mlx_lm/lora.py")
    return UnknownTrainer(first_line(error)) if at_the_border else None


def _stay_awake() -> None:
    """Keep a Mac from idle sleep. The display may still sleep, which helps against the GPU watchdog."""
    if caffeinate := shutil.which("caffeinate"):
        nowhere = subprocess.DEVNULL
        with suppress(OSError):
            command = [caffeinate, "-i", "-s", "-w", str(os.getpid())]
            subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)


def _describe(error: BaseException) -> str:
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
