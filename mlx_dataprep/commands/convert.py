"""The `convert` job: write sources as one JSONL file. Every row is converted or dropped, or nothing is written."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from mlx_dataprep.checking.intake import Converted, Intake
from mlx_dataprep.checking.joined_files import are_one_batch, as_one_source
from mlx_dataprep.checking.rejected import RejectedWriter
from mlx_dataprep.checking.report import Report
from mlx_dataprep.checking.tally import Tally
from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.findings import Fault, place
from mlx_dataprep.formats.transcript_join import REPEATED
from mlx_dataprep.judging.policy import READING_RULES, RulePolicy, RuleSet
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import MAX_LINE_BYTES, Kind
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.settings.options import Options
from mlx_dataprep.sources.archives import file_on_disk
from mlx_dataprep.sources.files import split_of
from mlx_dataprep.sources.raw import BadRow
from mlx_dataprep.storage.atomic import atomic_file, refuse_inputs
from mlx_dataprep.storage.paths import descriptor_of

# Only what keeps a row from being converted. Judging the rows is left to `check`.
RULES = RuleSet(frozenset({*READING_RULES, "empty-dataset"}))
_OTHER_CONTAINERS = (".gz", ".zst", ".csv", ".tsv", ".parquet", ".arrow")


@dataclass
class SourceSummary:
    name: str
    type: str | None
    rows: int
    left_out: list[str]
    revision: str | None
    notes: list[str]


@dataclass
class Conversion:
    """What `convert` did. Unless `ok`, no file was written."""

    tally: Tally
    kind: Kind | None = None
    sources: list[SourceSummary] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def ok(self) -> bool:
        return not self.tally.errors

    @property
    def rows(self) -> int:
        return sum(source.rows for source in self.sources)

    @property
    def report(self) -> Report:
        return Report(self.ok, self.tally.findings, dict(self.tally.counts), dict(self.tally.errors))


class _Failed(Exception):
    """Raised inside the writers' block, so that they discard their drafts."""


def rejected_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.rejected.jsonl")


def is_stream(out: Path) -> bool:
    """Whether the output is a descriptor, a pipe or a device, and so has no folder to write beside it in."""
    return descriptor_of(out) is not None or (out.exists() and not out.is_file())


def convert_sources(
    specs: Sequence[DatasetSpec],
    out: Path,
    *,
    drop: Collection[str] = (),
    fix: Collection[str] = (),
    keep: tuple[str, ...] = (),
    max_line_bytes: int = MAX_LINE_BYTES,
    progress: Progress = SILENT,
) -> Conversion:
    _validate(out, drop, fix)
    if len(specs) > 1 and are_one_batch(paths := [spec.path for spec in specs]):
        specs = [as_one_source(paths, specs[0])]
    intakes = [Intake(spec, keep=keep, max_line_bytes=max_line_bytes, fix=fix, progress=progress) for spec in specs]
    inputs = [file_on_disk(path) for intake in intakes for path in intake.source.paths]
    refuse_inputs(out, inputs)
    if len({split_of(Path(path).name) for path in inputs} - {None}) > 1:
        progress.note("The inputs are named as different splits, and are merged. To keep them apart, convert each.")
    options = Options(drop=tuple(drop))
    policy = RulePolicy.of(options, RULES)
    result = Conversion(Tally(policy, options.max_findings))
    with (
        suppress(_Failed),
        atomic_file(out) as draft,
        draft.open("wb") as stream,
        RejectedWriter(rejected_path(out), inputs=inputs) as rejected,
    ):
        for bad in _write(intakes, stream, result):
            if bad.fault.rule in policy.drop:
                rejected.add([bad.fault], bad.raw)
            else:
                result.tally.add([bad.fault])
        result.dropped = rejected.dropped
        if result.ok and not result.rows:
            why = "Every row was dropped." if result.dropped else "There are no rows."
            result.tally.add([Fault("empty-dataset", why, "Name a source that holds data.").at(specs[0].path)])
        if not result.ok:
            raise _Failed
    return result


def _validate(out: Path, drop: Collection[str], fix: Collection[str]) -> None:
    if others := [rule for rule in fix if rule != REPEATED]:
        raise UsageError(f"convert has only --fix {REPEATED}. Give --fix {others[0]} to check, freeze or train.")
    for rule in drop:
        if rule not in READING_RULES:
            known = f" It knows {', '.join(READING_RULES)}; freeze takes the others."
            raise UsageError(f"convert has no rule {rule!r} to drop.{did_you_mean(rule, READING_RULES) or known}")
    if out.suffix.lower() in _OTHER_CONTAINERS:
        raise UsageError(f"convert writes plain JSONL, so name the output {out.stem.partition('.')[0]}.jsonl.")
    if drop and is_stream(out):
        raise UsageError(f"--drop lists its rows beside the output, and {out} is not a file. Name one.")


def _write(intakes: list[Intake], stream: BinaryIO, result: Conversion) -> Iterator[BadRow]:
    """Write the rows that convert, and yield the others."""
    first = ""
    for intake in intakes:
        rows = 0
        for row in intake:
            if not isinstance(row, Converted):
                yield row
                continue
            if result.kind is None:
                result.kind, first = row.kind, place(row.file, row.line)
            elif row.kind is not result.kind:
                raise UsageError(
                    f"{first} is {result.kind.label} data and {place(row.file, row.line)} is {row.kind.label} data,"
                    " which no trainer reads from one file. Convert them separately."
                )
            stream.write(row.data)
            rows += 1
        source, left_out = intake.source, intake.converter.left_out
        if rows and (missing := intake.converter.never_kept):
            raise UsageError(f"{source.spec.path} has no {missing[0]!r} to keep.{did_you_mean(missing[0], left_out)}")
        result.tally.add(fault._replace(soft=True) for fault in (*source.warnings, *intake.faults))
        summary = SourceSummary(source.spec.path, intake.type, rows, left_out, source.revision, intake.notes)
        result.sources.append(summary)
