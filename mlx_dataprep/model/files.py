"""Finds a model, pins it to a commit, and downloads its small files. Weights are downloaded only on request."""

import json
import os
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import ModelError, first_line, http_status, program
from mlx_dataprep.model.chat_template import ChatTemplate
from mlx_dataprep.model.fingerprint import fingerprint
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.storage.atomic import is_litter
from mlx_dataprep.storage.hashing import file_sha256

# What mlx-lm itself downloads.
SMALL_FILES = ["*.json", "*.py", "tokenizer.model", "*.tiktoken", "tiktoken.model", "*.txt", "*.jsonl", "*.jinja"]
WEIGHT_FILES = ["model*.safetensors"]
_TOKENIZER_FILES = (
    *(
        "token*",
        "*.tiktoken",
        "tiktoken.model",
        "*vocab*",
        "merges.txt",
        "special_tokens_map.json",
        "added_tokens.json",
    ),
    *("*.jinja", "chat_template.json", "config.json", "generation_config.json", "*.py"),
)
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class ModelFiles:
    id: str  # the Hub name, or the folder as the user gave it
    revision: str | None  # the commit; None for a local folder
    folder: Path
    weight_bytes: int | None = None  # as the Hub lists them, if it was asked
    chat_template: ChatTemplate | None = None  # in place of the model's own

    def with_template(self, template: ChatTemplate | None) -> "ModelFiles":
        """This model, with a tokenizer that renders with `template`. None stands for its own."""
        return self if template == self.chat_template else replace(self, chat_template=template)

    @cached_property
    def config(self) -> dict[str, Any]:
        """`config.json`; empty for a folder that holds only a tokenizer."""
        return self.read_json("config.json")

    @property
    def stop_ids(self) -> list[int]:
        """The stop tokens that the configuration names. The tokenizer's end token is one too."""
        ids = self.read_json("generation_config.json").get("eos_token_id") or self.config.get("eos_token_id")
        return ids if isinstance(ids, list) else [] if ids is None else [ids]

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file that affects tokenization."""
        paths = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        return {
            path.relative_to(self.folder).as_posix(): file_sha256(path)
            for path in sorted(paths)
            if path.is_file() and not is_litter(path.name) and any(fnmatch(path.name, p) for p in _TOKENIZER_FILES)
        }

    @cached_property
    def identity(self) -> str | None:
        """What tells these weights from others: the commit, or a local folder's fingerprint.

        None for a local folder without complete weights.
        """
        if self.revision or not has_weights(self.folder):
            return self.revision
        try:
            return fingerprint(sorted(path for path in self.folder.glob(WEIGHT_FILES[0]) if path.is_file()))
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename or self.folder}: {error.strerror}.") from None

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {path}: {first_line(error)}. Download the model again.") from None
        if not isinstance(content, dict):
            raise ModelError(f"{path} holds no JSON object. Download the model again.")
        return content


def resolve_model(name: str, revision: str | None = None, progress: Progress = SILENT) -> ModelFiles:
    """Find a local folder, or a Hub model's snapshot with its tokenizer and configuration."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if revision:
            raise ModelError(f"{name} is a local folder, which has no revisions. Remove --revision.")
        return ModelFiles(name, None, path.resolve())
    if (
        os.path.lexists(path)
        or name.startswith((".", "/", "~"))
        or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name, re.ASCII)
    ):
        raise ModelError(f"There is no model folder {name}. Name a folder, or a Hub model as org/name.")

    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.HfApi().model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        weights = [file.size or 0 for file in info.siblings or () if fnmatch(file.rfilename, WEIGHT_FILES[0])]
        listed = [file.rfilename for file in info.siblings or ()]
        folder = _cached(name, info.sha, listed) or _download(name, info.sha, SMALL_FILES)
        _record_branch(name, revision, folder.name)
        return ModelFiles(name, folder.name, folder, sum(weights) or None)
    except (errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise ModelError(_explain(name, revision, error)) from None
    except Exception as error:  # the HTTP client's own errors differ between huggingface-hub releases
        if cached := _cached(name, revision):
            progress.note(f"The Hub did not answer for {name}; using the cached commit {cached.name[:12]}.")
            return ModelFiles(name, cached.name, cached)
        raise ModelError(_explain(name, revision, error)) from None


def fetch_weights(model: ModelFiles, progress: Progress = SILENT) -> Path:
    """Download the pinned commit's weights if they are missing, and return the model's folder."""
    if model.revision and not has_weights(model.folder):
        try:
            _download(model.id, model.revision, SMALL_FILES + WEIGHT_FILES, quiet=not progress.prints)
        except Exception as error:
            raise ModelError(_explain(model.id, model.revision, error)) from None
    if not has_weights(model.folder):
        way = f"Convert it with {program('mlx_lm.convert')}."
        raise ModelError(f"{model.id} has no complete model*.safetensors weights. {way}")
    return model.folder


def fetch_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """Download one file of a Hub model. None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():  # type: ignore[attr-defined,unused-ignore]
            return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        raise ModelError(_explain(name, revision, error)) from None


def has_weights(folder: Path) -> bool:
    """Whether the folder has weights, with every shard present."""
    names = {path.name for path in folder.glob(WEIGHT_FILES[0]) if path.exists()}
    shards = [match for name in names if (match := re.search(r"-of-(\d+)\.safetensors$", name))]
    return bool(names) and all(int(match[1]) <= len(shards) for match in shards)


def _download(name: str, commit: str | None, patterns: list[str], *, quiet: bool = True) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars() if quiet else nullcontext():  # type: ignore[attr-defined,unused-ignore]
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))


def _repository(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))


def _cached(name: str, revision: str | None, listed: list[str] | None = None) -> Path | None:
    """The cached snapshot, if it has every small file of `listed`, or at least a tokenizer."""
    reference = _repository(name) / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision or ""
    folder = _repository(name) / "snapshots" / commit
    if not re.fullmatch("[0-9a-f]{40}", commit) or not folder.is_dir():
        return None
    if listed:
        whole = all((folder / file).exists() for file in listed if any(fnmatch(file, p) for p in SMALL_FILES))
        return folder if whole else None
    return folder if any(folder.glob("token*")) else None


def _record_branch(name: str, revision: str | None, commit: str) -> None:
    """Record the branch's commit in the Hub cache. A download by commit does not, and offline runs need it."""
    reference = _repository(name) / "refs" / (revision or "main")
    with suppress(OSError):
        if revision != commit and not (reference.is_file() and reference.read_text() == commit):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit)


def _explain(name: str, revision: str | None, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status, login = http_status(cause), f"'{program('hf')} auth login'"
    if isinstance(cause, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its Hub page, then run {login}."
    if status == 403:
        return f"{name} is refused (403). If it is gated, accept its terms and {login}; or a proxy blocks it."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Check --revision."
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 404):
        return f"No folder or Hub model is named {name}. Check the spelling; for a private model run {login}."
    if status == 429:
        return f"The Hub is limiting requests (429) and {name} is not cached. Wait a few minutes, or {login}."
    if constants.HF_HUB_OFFLINE:
        return f"{name} is not cached and HF_HUB_OFFLINE is set. Unset it once, or name a local folder."
    if isinstance(cause, OSError) and cause.filename:
        return f"Cannot store {name}: {cause.strerror}. Free some space, or point HF_HOME at another disk."
    return f"Cannot reach the Hub for {name} ({first_line(cause, 80)}). Check the connection, or name a local folder."
