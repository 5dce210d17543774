"""Keeps the ranks of a run in agreement: verifies what each one sees, and passes data between them.

Every exchange runs on the CPU and is evaluated at once. A GPU that waits for another host is stopped by macOS after a
few seconds.
"""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_dataprep.errors import SourceError
from mlx_dataprep.frozen.verify import verify
from mlx_dataprep.model.files import ModelFiles, fetch_weights, resolve_model
from mlx_dataprep.preflight.weights import weight_files
from mlx_dataprep.storage.atomic import writing
from mlx_dataprep.storage.hashing import file_sha256, json_sha256
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.version import installed

_CHUNK_BYTES = 2**24


def fingerprints(job: Job, model: ModelFiles) -> dict[str, str]:
    """What every rank must find equal, by name. Local weights are hashed whole only if there are several copies."""
    found = {"the model's tokenizer or config": json_sha256(model.hashes)}
    if job.ranks > 1:
        found |= {f"the version of {name}": str(installed(name)) for name in ("mlx-lm", "mlx-dataprep")}
        found["the model's commit"] = str(model.revision)
        found |= {str(path): file_sha256(path) for path in ([] if model.revision else weight_files(model.folder))}
    return found | {"the model's weights": str(model.identity)}


def verify_rank(job: Job, rank: int) -> Job:
    """Verify this rank's data and model. Return the job with this machine's own snapshot as its model."""
    frozen = Path(job.trainer.data or "")
    if not frozen.is_dir():
        raise SourceError(f"There is no frozen copy at {frozen}. Copy it to that path on every host.")
    verification = verify(frozen)
    if not verification.ok or verification.manifest_sha256 != job.manifest_sha256:
        raise SourceError(f"{frozen} is not the copy that was checked. Run 'mlx-dataprep verify' on it there.")
    model = ModelFiles(job.model_id, job.revision, Path(job.trainer.model or ""))
    if rank and job.revision:
        model = resolve_model(job.model_id, job.revision)
    elif not model.folder.is_dir():
        raise SourceError(f"There is no model at {model.folder}. Copy it to that path on every host.")
    fetch_weights(model)
    found = fingerprints(job, model)
    for name, expected in job.fingerprints.items():
        if found.get(name) != expected:
            advice = "Make it the same on every host." if rank else "Run the command again."
            raise SourceError(f"What was checked is missing or different here: {name}. {advice}")
    return replace(job, trainer=replace(job.trainer, model=str(model.folder)))


def gather(array: Any) -> Any:
    """Every rank's `array`, stacked in rank order. All ranks must call this."""
    import mlx.core as mx

    with mx.stream(mx.cpu):
        stacked = mx.distributed.all_gather(array[None], stream=mx.cpu)
        mx.eval(stacked)
    return stacked


def gather_numbers(*numbers: int) -> list[list[int]]:
    import mlx.core as mx

    return gather(mx.array(np.array(numbers, np.int64))).tolist()


def barrier() -> None:
    """Return once every rank has come this far."""
    gather_numbers(0)


def share_file(path: str, scratch: Path) -> str:
    """Send rank 0's file to the other ranks' `scratch` folders. Return this rank's path to it."""
    import mlx.core as mx

    group = mx.distributed.init()
    if group.size() == 1:
        return path
    sends = group.rank() == 0
    size = gather_numbers(os.path.getsize(path) if sends else 0)[0][0]
    own = Path(path) if sends else scratch / Path(path).name
    with nullcontext() if sends else writing(own), own.open("rb" if sends else "wb") as stream:
        for start in range(0, size, _CHUNK_BYTES):
            count = min(_CHUNK_BYTES, size - start)
            # MLX has no broadcast, so the other ranks add zeros.
            chunk = np.frombuffer(stream.read(count), np.uint8) if sends else np.zeros(count, np.uint8)
            received = np.array(mx.distributed.all_sum(mx.array(chunk), stream=mx.cpu))
            if not sends:
                stream.write(received.tobytes())
    return str(own)


def load_shared_weights(model: Any, path: str) -> None:
    """Load rank 0's adapter file into the model on every rank."""
    import mlx.core as mx

    with scratch_folder() as scratch:
        model.load_weights(share_file(path, scratch), strict=False)
        mx.eval(model.trainable_parameters())
