"""Finds what `eval` needs from an adapter's folder: the run's settings, its model and its held-out rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mlx_dataprep.checking.check import run_check
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.check import DamagedCopy, resolve_data
from mlx_dataprep.errors import DataprepError, ModelError, SourceError, UsageError
from mlx_dataprep.evaluation.held_out import HeldOut, frozen_split
from mlx_dataprep.findings import plural
from mlx_dataprep.frozen.manifest import MANIFEST, BadManifest, parse, read_small
from mlx_dataprep.frozen.split_files import write_splits
from mlx_dataprep.frozen.verify import verify
from mlx_dataprep.frozen.writer import DEFAULT_HOME
from mlx_dataprep.judging.policy import RuleSet
from mlx_dataprep.model.files import ModelFiles, fetch_weights, has_weights, resolve_model
from mlx_dataprep.preflight.weights import ADAPTER, ADAPTER_CONFIG
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import PAIRED, FrozenCopy, Json, Kind
from mlx_dataprep.rules.registry import rules
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.runs.folder import RECORD, Record, RunFolder
from mlx_dataprep.settings.merge import Settings, load_settings
from mlx_dataprep.settings.options import Options
from mlx_dataprep.storage.scratch import scratch_folder

# How the run made tokens of a row, and how it shaped its rows. `--data` gets the same treatment.
_TOKEN_SETTINGS = (
    *("max_seq_length", "mask_prompt", "train_on", "template_arg"),
    *("prompt_feature", "completion_feature", "chat_feature", "text_feature"),
)
_SHAPING = (
    *("system", "remove", "fix", "drop", "near_duplicates"),
    *("overflow", "turns", "tool_arguments", "max_line_bytes"),
)
_NOT_ABOUT_ROWS = {"model", "revision", "data", "trust_remote_code"}
_BEST_SPLIT_FIRST = ("test", "valid", "train")


class FaultyData(DataprepError):
    """The rows of `--data` fail the check."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        first = next(finding for finding in self.report.findings if finding.severity == "error")
        return f"{first.file}:{first.line}: {first.message} {first.hint}" if first.line else first.message


@dataclass(frozen=True)
class AdapterRun:
    """The run that made an adapter."""

    folder: RunFolder
    record: Record | None  # None for an adapter of plain mlx_lm.lora
    stored: Json  # its settings, from the record or else from adapter_config.json
    given: Settings  # what the user passed to `eval`

    @property
    def settings(self) -> Settings:
        """The run's row settings, under the user's flags. Running a model's own code is never inherited."""
        inherited = {name: self.stored.get(name) for name in (*_TOKEN_SETTINGS, *_SHAPING)}
        for name in ("overflow", "turns"):
            if inherited[name] == getattr(Options(), name):  # stated, it would contradict a copy made with another
                inherited[name] = None
        flags = {name: self.given.value(name) for name in self.given.flags}
        for name in ("fix", "drop"):
            flags[name] = (*(inherited[name] or ()), *flags.get(name, ()))
        return load_settings(inherited | flags | {"data": None})

    def places(self, setting: str) -> Iterator[Path]:
        """Where a folder that the run named may be now: where it was, or in the same place beside the adapter."""
        path, was_at = self.stored.get(setting), self.stored.get("adapter_path")
        if isinstance(path, str):
            yield _shortened(path)
            here = os.path.abspath(self.folder.path)
            if isinstance(was_at, str) and was_at:
                yield _shortened(os.path.join(here, os.path.relpath(path, was_at)))
            yield _shortened(Path(here).parent / Path(path).name)


def _shortened(path: str | Path) -> Path:
    """The path relative to the working folder, if it is inside it."""
    whole = Path(os.path.abspath(path))
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole


def open_run(path: Path, given: Settings) -> AdapterRun:
    if not path.is_dir():
        raise SourceError(f"There is no folder {path}. Name the --adapter-path of a run.")
    for name in (ADAPTER, ADAPTER_CONFIG):
        if not (path / name).is_file():
            raise SourceError(f"{path} has no {name}. Name the --adapter-path of a run that has saved its weights.")
    folder = RunFolder(path)
    if record := folder.adapter_record():
        return AdapterRun(folder, record, record.settings["dataprep"] | record.settings | record.shaping, given)
    try:
        config = ModelFiles(str(path), None, path).read_json(ADAPTER_CONFIG)
    except ModelError:
        raise SourceError(f"{path / ADAPTER_CONFIG} is damaged. Copy the adapter's folder again.") from None
    return AdapterRun(folder, None, config, given)


def find_copy(run: AdapterRun, progress: Progress) -> FrozenCopy | None:
    """Find and verify the frozen copy that the run trained on. If `--data` is given, it need not be there."""
    if run.record is None:
        return None
    data, wanted = run.given.trainer.data, run.record.frozen_id
    homes = (DEFAULT_HOME, run.folder.path.absolute().parent / DEFAULT_HOME)
    places = [*([Path(data)] if data else []), *run.places("data")]
    damaged = None
    for path in [*places, *(path for home in homes for path in sorted(home.glob(f"{wanted}*")))]:
        with suppress(BadManifest, OSError):
            if parse(read_small(path / MANIFEST))["id"] == wanted:
                progress.start(f"Verifying {path}")
                if (found := verify(path)).ok:
                    return found.copy
                damaged = damaged or DamagedCopy(found.problems)
    if damaged and not data:
        raise damaged
    return None


def find_base_model(run: AdapterRun, copy: FrozenCopy | None, progress: Progress, notes: list[str]) -> ModelFiles:
    """Find the model that the adapter was trained on, with its weights. Refuse any other."""
    trained_on = run.record.model if run.record else {"id": run.stored.get("model")}
    name, commit = trained_on.get("id"), trained_on.get("revision")
    frozen_for = (copy.manifest.get("model") if copy else None) or {}
    identity = trained_on.get("identity") or commit or frozen_for.get("fingerprint")
    revision = run.given.options.revision
    if named := run.given.trainer.model:
        candidates = [(named, revision or (commit if named == name else None))]
    elif commit:
        candidates = [(str(name), revision or commit)]
    else:
        folders = [path for path in (*run.places("model"), Path(str(name))) if os.path.isdir(path)]
        candidates = [(str(path), revision) for path in folders]
        if not candidates and not run.record and isinstance(name, str) and not os.path.isabs(name):
            candidates = [(name, revision)]
    if not candidates:
        raise ModelError(f"The model that was trained on, {name}, is not here. Name its folder with --model.")

    refusals = []
    for candidate in candidates:
        progress.start(f"Finding {candidate[0]}")
        model = resolve_model(*candidate, progress)
        if difference := _difference(model, str(name), commit, identity, frozen_for.get("files")):
            refusals.append(f"{model.id} is not the model that the adapter was trained on: {difference}.")
            continue
        fetch_weights(model)
        if not identity:
            missing = "The run's record has no fingerprint of the model" if run.record else f"There is no {RECORD}"
            notes.append(f"{missing}, so it is not certain that these are the weights that were trained on.")
        return model
    way = f"Leave out --model and --revision to use {name}" if commit else f"Name the original {name} with --model"
    raise ModelError(f"{refusals[0]} {way}.")


def _difference(
    model: ModelFiles, name: str, commit: str | None, identity: str | None, files: Json | None
) -> str | None:
    """Say how `model` differs from the run's, as far as the run recorded it."""
    if commit and model.revision and model.revision != commit:
        return f"its commit is {model.revision[:12]}, not {commit[:12]}"
    # Stop tokens may be corrected after a run; they change no token of a row.
    names = {*files, *model.hashes} - {"generation_config.json"} if files else set()
    if changed := sorted(file for file in names if (files or {}).get(file) != model.hashes.get(file)):
        return f"its {changed[0]} differs"
    if not identity or commit == (model.revision or model.folder.name):
        return None
    if commit:  # a local copy of a Hub model
        original = resolve_model(name, commit).folder
        if not has_weights(original):
            return f"it cannot be compared with commit {commit[:12]}, which is not downloaded"
        identity = _fingerprint(original)
    return None if _fingerprint(fetch_weights(model)) == identity else "its weights differ"


def _fingerprint(folder: Path) -> str | None:
    return ModelFiles(str(folder), None, folder).identity


@contextmanager
def open_rows(
    run: AdapterRun, copy: FrozenCopy | None, model: ModelFiles, progress: Progress, notes: list[str]
) -> Iterator[tuple[HeldOut, Json]]:
    """Yield the rows to evaluate on, and a description of them for the result."""
    settings, data = run.settings, run.given.trainer.data
    if copy and (not data or (os.path.isdir(data) and os.path.samefile(data, copy.path))):
        files = copy.manifest["files"]
        split = next((name for name in ("test", "valid") if files.get(f"{name}.jsonl", {}).get("rows")), None)
        if split is None:
            raise UsageError("The run has no test or validation split. Name rows that it did not train on with --data.")
        data = str(copy.path)
        if run.given.flags <= _NOT_ABOUT_ROWS:
            described = {"path": str(copy.path / f"{split}.jsonl"), "split": split, "frozen_id": copy.id}
            yield frozen_split(copy, split, RowSettings.of(settings, model.config)), described
            return
    elif not data and run.record:
        raise SourceError(
            f"The run's frozen copy, {run.stored.get('data')}, is not here. "
            "Name it, or a file of held-out rows, with --data."
        )
    elif not data:
        folders = (path for path in run.places("data") if any(path.glob("test.jsonl")) or any(path.glob("valid.jsonl")))
        if (data := next(map(str, folders), None)) is None:
            raise SourceError(f"{run.folder.path} has no {RECORD} to find held-out rows by. Name them with --data.")
    with _checked_rows(data, settings, model, progress, notes) as found:
        yield found


@contextmanager
def _checked_rows(
    data: str, settings: Settings, model: ModelFiles, progress: Progress, notes: list[str]
) -> Iterator[tuple[HeldOut, Json]]:
    """Check one split of `data`, and write it to a scratch folder in the frozen layout.

    Only faults that leave a row unreadable block. The others are no reason to refuse a measurement.
    """
    own = {name: settings.value(name) for name in _TOKEN_SETTINGS}
    settings = settings.with_values(model=str(model.folder), revision=None, train=False, test=True)
    resolved = resolve_data([data], replace(settings, given=settings.given | {"model", "revision"}), progress)
    specs = resolved.request.specs
    split = min((spec.into for spec in specs), key=_BEST_SPLIT_FIRST.index, default="test")
    request = replace(resolved.request, specs=[replace(spec, into="test") for spec in specs if spec.into == split])
    resolved = replace(resolved, settings=resolved.settings.with_values(**own), request=request, model=model)
    rule_set = RuleSet.about_data().with_warnings_for(*(name for name, rule in rules().items() if not rule.fatal))
    with run_check(resolved, rule_set) as checked, scratch_folder() as scratch:
        report = checked.report
        if not report.ok:
            raise FaultyData(report)
        kind, rows = checked.selection.kinds["test"], checked.selection.splits["test"]
        if kind in PAIRED or (kind is Kind.SEGMENTS and not own["train_on"]):
            raise UsageError(f"{data} holds {kind.label} rows, which the run could not read. Name other --data.")
        if report.counts:
            found = ", ".join(f"{rule} ({count:,})" for rule, count in report.counts.items())
            notes.append(f"These rows have findings, which 'mlx-dataprep check' explains: {found}.")
        if left_out := int(checked.selection.rejected.sum()):
            notes.append(f"Left out by --drop or --overflow: {plural(left_out, 'row')}.")
        write_splits(checked, scratch, progress)
        row_settings = RowSettings.of(checked.settings, model.config)
        held_out = HeldOut(scratch, "test", len(rows), row_settings, lambda row: checked.table.place(rows[row]))
        path = request.specs[0].path if len(request.specs) == 1 else data
        yield held_out, {"path": path, "split": split if path != data or len(specs) > 1 else None, "frozen_id": None}
