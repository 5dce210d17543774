"""Opens what `eval` and `ship` need from an adapter's folder: its model, its held-out rows and its training rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlx_dataprep.checking.check import run_check
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.check import DamagedCopy, resolve_data
from mlx_dataprep.errors import DataprepError, SourceError, UsageError
from mlx_dataprep.evaluation.held_out import HeldOut, frozen_split
from mlx_dataprep.evaluation.training_rows import TrainingFile
from mlx_dataprep.findings import plural
from mlx_dataprep.formats.native import Features
from mlx_dataprep.frozen.inherit import recorded_policies
from mlx_dataprep.frozen.split_files import write_splits
from mlx_dataprep.judging.policy import RuleSet
from mlx_dataprep.model.chat_template import stored_template
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.templates import TEMPLATE_NAMES, find_template
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import FrozenCopy, Json, Kind
from mlx_dataprep.rules.answer_schema import AnswerSchema
from mlx_dataprep.rules.registry import rules
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.runs.base_model import find_base_model
from mlx_dataprep.runs.record import RECORD
from mlx_dataprep.runs.saved_run import SavedRun, open_run
from mlx_dataprep.runs.state import read_state
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import Settings, load_settings, names_with
from mlx_dataprep.storage.hashing import file_sha256
from mlx_dataprep.storage.scratch import scratch_folder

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
class OpenedRun:
    """A run with its frozen copy, if that is here, and its base model under the template that it was trained with."""

    name: str  # the folder as the user gave it
    run: SavedRun
    copy: FrozenCopy | None
    model: ModelFiles
    notes: list[str]

    @classmethod
    def of(cls, adapter: str, given: Settings, progress: Progress) -> "OpenedRun":
        run, notes = open_run(Path(os.path.expanduser(adapter))), []
        if run.record and run.record.outcome != "finished":
            notes.append("The run has not finished, so these are its last saved weights. See 'mlx-dataprep status'.")
        found = run.find_copy(progress, given.trainer.data)
        if found and not found.ok and not given.trainer.data:
            raise DamagedCopy(found.problems)
        copy = found.copy if found and found.ok else None
        model = find_base_model(run, copy, progress, notes, named=given.trainer.model, revision=given.options.revision)
        template, named = copy and stored_template(copy.path), given.options.chat_template
        if named or (not copy and (named := run.stored.get("chat_template"))):
            if not (given.options.chat_template or named in TEMPLATE_NAMES):
                raise SourceError(
                    f"The run's template is in its frozen copy, {run.stored.get('data')}, which is not here. "
                    "Name the copy with --data, or the template with --chat-template."
                )
            template = find_template(named, progress)
        return cls(adapter, run, copy, model.with_template(template) if template else model, notes)

    def policy(self, name: str, given: Settings) -> object:
        """A setting that chose the rows: the user's flag, or else the run's, or that of an earlier `freeze`."""
        frozen = recorded_policies(self.copy.manifest) if self.copy else {}
        return given.value(name) or self.run.stored.get(name) or frozen.get(name)

    def answer_schema(self, given: Settings) -> AnswerSchema | None:
        if given.options.answer_schema:
            return AnswerSchema.read(given.options.answer_schema)
        if self.copy and (schema := (self.copy.manifest.get("demands") or {}).get("answer_schema")):
            return AnswerSchema(schema)
        named = self.run.stored.get("answer_schema")
        return AnswerSchema.read(str(next(filter(Path.is_file, self.run.places(named)), named))) if named else None

    @property
    def has_foreign_weights(self) -> bool:
        """Whether the weights are none that the run saved. Only a run that kept its last weights can tell."""
        folder, record = self.run.folder, self.run.record
        if not record or record.outcome != "finished" or record.keep_best or record.sweep:
            return False
        saved = {state.weights_sha256 for path in folder.path.glob("resume-*.state") if (state := read_state(path))}
        own = file_sha256(folder.path / ADAPTER)
        return bool(saved) and own not in saved and own not in map(file_sha256, folder.checkpoints().values())

    def training_files(self, progress: Progress) -> list[TrainingFile | None]:
        """The run's own training data, then that of each adapter that it started from. None if it is not here."""
        files = [_training_file(self.run, self.copy)]
        for adapter in self.run.started_from:
            found, earlier = self.run.find_copy_of(adapter, progress), None
            with suppress(SourceError, StopIteration):
                earlier = open_run(next(filter(Path.is_file, self.run.places(adapter.file))).parent)
            files.append(_training_file(earlier, found.copy if found and found.ok else None))
        return files


def _training_file(run: SavedRun | None, copy: FrozenCopy | None) -> TrainingFile | None:
    stored: Json
    if copy:
        stored, folders = copy.manifest.get("settings") or {}, [copy.path]
    elif run and not run.record:
        stored, folders = run.stored, list(run.places(run.stored.get("data")))
    else:
        return None
    features = Features(*(stored.get(f"{name}_feature") or usual for name, usual in Features()._asdict().items()))
    return next((TrainingFile(path, features) for each in folders if (path := each / "train.jsonl").is_file()), None)


@contextmanager
def open_rows(
    run: SavedRun, given: Settings, copy: FrozenCopy | None, model: ModelFiles, progress: Progress, notes: list[str]
) -> Iterator[tuple[HeldOut, Json]]:
    """Yield the rows to evaluate on, and a description of them for the result."""
    settings, data = run.row_settings(given), given.trainer.data
    if copy and (not data or (os.path.isdir(data) and os.path.samefile(data, copy.path))):
        filled = {name for name, entry in copy.manifest["files"].items() if entry.get("rows")}
        split = next((name for name in ("test", "valid") if f"{name}.jsonl" in filled), None)
        if split is None:
            raise UsageError("The run has no test or validation split. Name rows that it did not train on with --data.")
        data = str(copy.path)
        if given.flags.isdisjoint({*names_with(Role.TOKENS | Role.READING | Role.ROWS), "drop", "max_line_bytes"}):
            described = {"path": str(copy.path / f"{split}.jsonl"), "split": split, "frozen_id": copy.id}
            yield frozen_split(copy, split, RowSettings.of(settings, model.config)), described
            return
    elif not data and run.record:
        raise SourceError(
            f"The run's frozen copy, {run.stored.get('data')}, is not here. "
            "Name it, or a file of held-out rows, with --data."
        )
    elif not data:
        places = run.places(run.stored.get("data"))
        folders = (path for path in places if any(path.glob("test.jsonl")) or any(path.glob("valid.jsonl")))
        if (data := next(map(str, folders), None)) is None:
            raise SourceError(f"{run.folder.path} has no {RECORD} to find held-out rows by. Name them with --data.")
    if copy and given.flags.isdisjoint(names_with(Role.READING)) and (reading := _reading_of(copy, data)):
        notes.append(f"{data} is read as the run's own data was, with --type {reading['type']}.")
        settings = run.row_settings(load_settings({name: given.value(name) for name in given.flags} | reading))
    with checked_rows(data, settings, model, progress, notes) as found:
        yield found


def _reading_of(copy: FrozenCopy, data: str) -> Json:
    """How the run converted a table like this one. Read plainly, a `text,label` file would lose its labels."""
    suffix = Path(data).suffix.lower()
    for source in copy.manifest.get("sources", ()) if suffix not in ("", ".jsonl", ".json") else ():
        if Path(source["name"]).suffix.lower() == suffix and source.get("type"):
            return {"type": source["type"], "map": (copy.manifest.get("reading") or {}).get("map")}
    return {}


@contextmanager
def checked_rows(
    data: str, settings: Settings, model: ModelFiles, progress: Progress, notes: list[str]
) -> Iterator[tuple[HeldOut, Json]]:
    """Check one split of `data`, and write it to a scratch folder in the frozen layout.

    Only faults that leave a row unreadable block. The others are no reason to refuse a measurement.
    """
    settings = settings.with_values(chat_template=None, answer_schema=None)  # `model` carries the template
    own = {name: settings.value(name) for name in names_with(Role.TOKENS)}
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
        if kind is Kind.SEGMENTS and not own["train_on"]:
            raise UsageError(f"{data} holds {kind.label} rows, which the run could not read. Name other rows.")
        if report.counts:
            found = ", ".join(f"{rule} ({count:,})" for rule, count in report.counts.items())
            notes.append(f"These rows have findings, which 'mlx-dataprep check' explains: {found}.")
        if left_out := int(checked.selection.rejected.sum()):
            notes.append(f"Left out by --drop or --overflow: {plural(left_out, 'row')}.")
        write_splits(checked, scratch, progress)
        row_settings, lines = RowSettings.of(checked.settings, model.config), np.arange(len(rows))
        held_out = HeldOut(scratch, "test", lines, row_settings, lambda line: checked.table.place(rows[line]))
        path = request.specs[0].path if len(request.specs) == 1 else data
        yield held_out, {"path": path, "split": split if path != data or len(specs) > 1 else None, "frozen_id": None}
