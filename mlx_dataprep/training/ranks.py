"""Proves that a rank sees the data and the model that were checked."""

from dataclasses import replace
from pathlib import Path

from mlx_dataprep.errors import SourceError
from mlx_dataprep.frozen.verify import verify
from mlx_dataprep.model.files import WEIGHT_FILES, ModelFiles, fetch_weights, resolve_model
from mlx_dataprep.storage.hashing import file_sha256, json_sha256
from mlx_dataprep.training.job import Job
from mlx_dataprep.version import installed


def fingerprints(job: Job, model: ModelFiles) -> dict[str, str]:
    """Weights are hashed only where no commit vouches for them and there is more than one copy."""
    found = {"the model's tokenizer or config": json_sha256(model.hashes)}
    if job.ranks > 1:
        found["the version of mlx-lm"] = str(installed("mlx-lm"))
        found["the model's commit"] = str(model.revision)
        paths = [] if model.revision else sorted(model.folder.glob(WEIGHT_FILES[0]))
        if job.trainer.resume_adapter_file:
            paths.append(Path(job.trainer.resume_adapter_file))
        found |= {str(path): file_sha256(path) for path in paths if path.exists()}
    return found


def verify_rank(job: Job, rank: int) -> Job:
    """The job, with this machine's own snapshot of the pinned commit as its model."""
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
