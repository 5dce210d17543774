"""Hands a run to a process that no terminal owns."""

import subprocess
import time
from contextlib import suppress

from mlx_dataprep.errors import OutputError, SourceError
from mlx_dataprep.storage.atomic import writing
from mlx_dataprep.training.commands import PYTHON
from mlx_dataprep.training.folder import LOG, Record
from mlx_dataprep.training.job import encode
from mlx_dataprep.training.launch import Run


def detach(run: Run, supervisor: str) -> Record:
    """Start the module `supervisor` with the run as its argument, and return once it has written its record."""
    log = run.folder.path / LOG
    with writing(log):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as stream:
            command = [*PYTHON, "-m", supervisor, encode(run)]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, start_new_session=True
            )
    while True:
        ended = process.poll() is not None
        with suppress(SourceError):  # an earlier run's damaged record is about to be replaced
            if (record := run.folder.latest_record()) and record.pid == process.pid:
                return record
        if ended:
            raise OutputError(f"The background run did not start. The reason is at the end of {log}.")
        time.sleep(0.05)
