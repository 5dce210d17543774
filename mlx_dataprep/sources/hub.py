"""Datasets on the Hugging Face Hub, read through `datasets` at one commit."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlx_dataprep.errors import DataprepError, SourceError, first_line, http_status, import_extra, program
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import SourceFile
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.settings.mix import flag_spec
from mlx_dataprep.settings.options import Options
from mlx_dataprep.sources.columnar import as_json
from mlx_dataprep.sources.files import ALL_SUFFIXES, SPLIT_NAMES, suffix
from mlx_dataprep.sources.raw import RawRow

_TIMEOUT_SECONDS = 10
_COMMIT = re.compile(r"\b[0-9a-f]{40}\b")
_BUILDERS = {".csv": "csv", ".tsv": "csv", ".txt": "text", ".parquet": "parquet", ".arrow": "arrow"}


def is_hub_name(path: str) -> bool:
    """Whether the path names a Hub dataset, as org/name, and is not a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII) or suffix(path) in ALL_SUFFIXES:
        return False
    return not os.path.lexists(path.partition("/")[0])


def needs_datasets(spec: DatasetSpec) -> bool:
    """Whether the `datasets` library reads the source. It reads local files too, if they have a config or options."""
    return bool(spec.hub or spec.hub_config or spec.load_options) or is_hub_name(spec.path)


def hub_specs(name: str, options: Options, progress: Progress = SILENT) -> list[DatasetSpec]:
    """The train, valid and test splits that a dataset has, all pinned to one commit."""
    dataset = HubDataset(replace(flag_spec(name, "train", options), hub=True), progress)
    present = list(dataset.load(None))
    found = {into: next((word for word in words if word in present), None) for into, words in SPLIT_NAMES.items()}
    if not any(found.values()):
        raise SourceError(
            f"{name} has no train, valid or test split, only {', '.join(present)}. Choose one with split: under a"
            " recipe's datasets:, or with convert --split."
        )
    pinned = replace(dataset.spec, revision=dataset.revision)
    return [replace(pinned, into=into, hub_split=split) for into, split in found.items() if split]


class HubDataset:
    """The rows of one split. Once they are read, `file` holds the hash of the rows as JSON."""

    def __init__(self, spec: DatasetSpec, progress: Progress) -> None:
        self.spec, self._progress = spec, progress
        self.revision: str | None = None
        self.file: SourceFile | None = None

    def __iter__(self) -> Iterator[RawRow]:
        split = self.spec.hub_split or self.spec.load_options.get("split") or "train"
        name = "/".join(filter(None, (self.spec.path.rstrip("/"), self.spec.hub_config, split)))
        rows = self.load(split)
        if media := re.search(r"\b(Image|Audio|Video)\(", repr(rows.features)):
            raise SourceError(f"{name}: unsupported-media: it has {media[1].lower()} columns; only text can be used.")
        digest, size = hashlib.sha256(), 0
        self._progress.start(f"Reading {name}")
        with self._explained():
            for number, row in enumerate(rows, 1):
                value = as_json(row)
                line = json.dumps(value, separators=(",", ":")).encode() + b"\n"
                digest.update(line)
                size += len(line)
                self._progress.advance(len(line))
                yield RawRow(name, number, value)
        self.file = SourceFile(name, digest.hexdigest(), size)

    def load(self, split: str | None) -> Any:
        spec = self.spec
        datasets = import_extra("datasets", "hub", f"{spec.path} is read as a Hugging Face dataset, which")
        arguments: dict[str, Any] = {
            "path": spec.path,
            "name": spec.hub_config,
            "data_files": list(spec.data_files) or None,
        }
        arguments |= {"revision": spec.revision, **spec.load_options, "split": split}
        failure = None
        if os.path.isfile(spec.path):
            arguments |= {"path": _BUILDERS.get(suffix(spec.path), "json"), "data_files": [spec.path]}
            arguments = ({"sep": "\t"} if suffix(spec.path) == ".tsv" else {}) | arguments
        elif not os.path.isdir(spec.path) and spec.path not in ("json", *_BUILDERS.values()):
            failure = self._pin(arguments)
        if not os.isatty(2) or not self.revision:
            datasets.disable_progress_bars()
        with self._explained(failure):
            loaded = datasets.load_dataset(**arguments)
        if failure or self.revision:
            self._confirm_commit(loaded, arguments["revision"], failure)
        return loaded

    def _pin(self, arguments: dict[str, Any]) -> Exception | None:
        """Pin the load to one commit. Returns the error if the Hub did not answer: a cached copy may still do."""
        from huggingface_hub import HfApi

        try:
            api = HfApi(token=arguments.get("token"))
            info = api.dataset_info(self.spec.path, revision=arguments["revision"], timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # the HTTP client's own errors differ between huggingface-hub releases
            if http_status(error) in (401, 403, 404) or isinstance(error, ValueError):
                raise SourceError(_explain(self.spec.path, error)) from None
            return error
        arguments["revision"] = self.revision = info.sha
        return None

    def _confirm_commit(self, loaded: Any, wanted: str | None, failure: Exception | None) -> None:
        """Check that the wanted commit was loaded. On any failure, `datasets` silently uses its newest cached copy."""
        commits = _COMMIT.findall(str(getattr(loaded, "cache_files", "")))
        if failure is None:
            if commits and wanted not in commits:
                raise SourceError(
                    f"Cannot download {self.spec.path}, and the cached copy is another commit. Try again."
                )
            return
        if not commits or wanted not in (None, "main", commits[0]):
            raise SourceError(_explain(self.spec.path, failure))
        self.revision = commits[0]
        self._progress.note(f"The Hub did not answer for {self.spec.path}; using the cached commit {commits[0][:12]}.")

    @contextmanager
    def _explained(self, earlier: Exception | None = None) -> Iterator[None]:
        import datasets

        verbosity, offline = datasets.logging.get_verbosity(), datasets.config.HF_HUB_OFFLINE
        datasets.config.HF_HUB_OFFLINE = offline or earlier is not None  # or it would retry for minutes
        datasets.logging.set_verbosity(datasets.logging.CRITICAL)
        try:
            yield
        except (DataprepError, MemoryError):
            raise
        except Exception as error:  # `datasets` lets through whatever its readers raise
            if earlier or http_status(error):
                raise SourceError(_explain(self.spec.path, earlier or error)) from None
            cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
            raise SourceError(f"Cannot load the dataset {self.spec.path}: {cause}.") from None
        finally:
            datasets.logging.set_verbosity(verbosity)
            datasets.config.HF_HUB_OFFLINE = offline


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    login = f"{program('hf')} auth login"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The dataset {name} has no such revision. Name one of its branches, tags or commits."
    if isinstance(error, errors.GatedRepoError) or http_status(error) == 403:
        return f"The dataset {name} is gated. Accept its terms on the Hub, then log in with: {login}"
    if http_status(error) in (401, 404) or isinstance(error, ValueError):
        return (
            f"There is no file or folder {name}, and the Hub shows no such dataset. Check the name; if it is private,"
            f" log in with: {login}"
        )
    if http_status(error) == 429:
        return f"The Hub is limiting requests (429), and {name} is not cached. Wait, or log in with: {login}"
    if constants.HF_HUB_OFFLINE:
        return f"There is no file or folder {name}, nor a cached dataset, and HF_HUB_OFFLINE is set. Unset it."
    return f"There is no file or folder {name}, and the Hub did not answer ({first_line(error)}). Check the network."
