"""The reference model's log-probabilities, for DPO and KTO.

The reference is the model before its first update, so no second copy of it is needed. Its figures are computed once and
kept in a file, which a resume and a sweep's other candidates read. A row that no run has needed yet has NaN there.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.storage.atomic import atomic_file
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.trainer.batches import Batcher
from mlx_dataprep.trainer.guard import NonFinite
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.trainer.ranks import gather_numbers, share_file
from mlx_dataprep.trainer.reporter import Reporter


def attach_reference(job: Job, model: Any, splits: dict[str, Batcher], reporter: Reporter) -> None:
    """Give each split its reference. `model` must not have been trained yet."""
    if job.is_trial:  # a step costs the same with any figures
        for batcher in splits.values():
            batcher.reference = np.zeros((batcher.row_count, 2), np.float32)
        return
    assert job.reference_file
    known = _read_shared(job.reference_file)
    for name, batcher in splits.items():
        wanted = np.isnan(known[name][:, 0]) if name in known else np.ones(batcher.row_count, bool)
        if name == "train" and not job.resume and job.trainer.iters < len(batcher):
            wanted &= batcher.first_rows(job.trainer.iters)
        if name not in known or wanted.any():
            computed = _compute(model, name, batcher, wanted, reporter)
            known[name] = np.where(wanted[:, None], computed, known.get(name, np.float32("nan")))
            if mx.distributed.init().rank() == 0:
                with atomic_file(Path(job.reference_file)) as draft, draft.open("wb") as stream:
                    np.savez(stream, allow_pickle=False, **known)
        batcher.reference = known[name]


def _read_shared(path: str) -> dict[str, NDArray[np.float32]]:
    """The first host's file. A missing or damaged one is empty on every rank."""
    if not gather_numbers(Path(path).is_file())[0][0]:
        return {}
    with scratch_folder() as scratch:
        own = share_file(path, scratch)
        with suppress(ValueError, EOFError, BadZipFile), open(own, "rb") as stream:
            return dict(np.load(stream))
    return {}


def _compute(
    model: Any, split: str, batcher: Batcher, wanted: NDArray[np.bool_], reporter: Reporter
) -> NDArray[np.float32]:
    total, done = int(wanted.sum()), 0

    def advance(rows: int) -> None:
        nonlocal done
        done = min(done + rows, total)
        reporter.show_progress(f"Reference for {split}", done, total, "row")

    reporter.note(f"Computing the reference's log-probabilities for {split}, once.")
    model.eval()
    log_probs = batcher.log_probs(model, advance, wanted).log_probs
    mx.clear_cache()
    if not np.isfinite(log_probs).all():
        raise NonFinite(f"The model gives NaN on {split} before any training. A float16 model may need bfloat16.")
    return log_probs
