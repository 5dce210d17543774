"""The `show` job: one source line as the trainer will see it, token by token."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mlx_dataprep.checking.block_checker import BlockChecker
from mlx_dataprep.checking.inputs import Input, Request, open_inputs
from mlx_dataprep.checking.parsed_row import ParsedRow, line_too_long, parse_row
from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import Fault
from mlx_dataprep.judging.measure import Measure
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.model.exact_mask import Masked
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import edits_in
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.scratch import scratch_folder

TokenState = Literal["masked", "trained", "cut"]


@dataclass(frozen=True)
class Token:
    id: int
    fate: TokenState
    text: str  # a character that spans tokens is whole, on the last of them


@dataclass(frozen=True)
class Preview:
    title: str
    tokens: list[Token]
    faults: list[Fault]


def preview(
    request: Request, model: ModelFiles, settings: Settings, split: str, line: int, progress: Progress
) -> list[Preview]:
    """One preview for each row that the policies make of the line, and for each side of a preference pair."""
    policy = RulePolicy.of(settings.options)
    row_settings = RowSettings.of(settings, model.config, fix=policy.fix)
    specs = [spec for spec in request.specs if spec.into == split]
    if not specs:
        others = " or ".join(dict.fromkeys(spec.into for spec in request.specs))
        raise UsageError(f"No file is the {split} split. Name the one that the line is in: --split {others}.")
    with scratch_folder() as scratch:
        inputs = open_inputs(specs, row_settings, scratch, progress)
        found = [each for source in inputs for each in _lines_at(source, line, row_settings)]
    if not found:
        raise UsageError(f"No row starts on line {line:,} of {specs[0].path}. Give a --line that a finding names.")
    progress.start("Loading the tokenizer")
    engine = ReferenceEngine(model, settings.trainer.trust_remote_code, settings.options.template_arguments)
    progress.finish()
    checker, previews = BlockChecker(row_settings, engine), []
    for name, read in found:
        rows, measures = checker.judge(
            [ParsedRow(None, [read]) if isinstance(read, Fault) else parse_row(read, checker.rules)]
        )
        for number, (row, result) in enumerate(zip(rows, measures, strict=True), 1):
            title = f"{name}:{line}" + (f", part {number} of {len(rows)}" if len(rows) > 1 else "")
            if fixes := edits_in(row.fixes):
                title += f", changed by {', '.join(fixes)}"
            faults, example = [*row.faults, *result.faults], row.example
            if example and example.messages and not engine.info.has_template:
                faults.append(Fault("no-template", f"{model.id} has no chat template."))
            if result.masked and result.rejected:
                previews.append(Preview(f"{title}, chosen", _tokens(engine, result.masked, row_settings.limit), []))
                title, sequence = f"{title}, rejected", result.rejected
            else:
                sequence = result.masked or _under_stock_mask(engine, result)
                if example and example.kind is Kind.KTO:
                    title += f", labelled {'good' if example.record['label'] else 'bad'}"
            previews.append(Preview(title, _tokens(engine, sequence, row_settings.limit), faults))
    return previews


def _lines_at(source: Input, line: int, row_settings: RowSettings) -> Iterator[tuple[str, bytes | Fault]]:
    """The file and the JSON line of each row that starts on `line`, or the fault that keeps it from being read."""
    staged = source.staged
    wanted = {line - 1: source.spec.path}
    if staged:
        wanted = {at: source.files[staged.file_index[at]].name for at, own in enumerate(staged.lines) if own == line}
        yield from ((row.fault.file or "", row.fault) for row in staged.bad if row.fault.line == line)
    before = 0
    for block in source.blocks:
        lines = [b""] if block.oversize else block.read().removesuffix(b"\n").split(b"\n")
        for at in sorted(at for at in wanted if before <= at < before + len(lines)):
            yield wanted[at], line_too_long(row_settings) if block.oversize else lines[at - before]
        before += len(lines)
        if before > max(wanted, default=0):
            return


def _under_stock_mask(engine: Engine, result: Measure) -> Masked:
    ids = array("I", result.ids or ())
    ids.extend([engine.info.eos_id or 0] * (result.tokens - len(ids)))  # the end token that a text row gains
    return Masked(ids, bytearray(index >= result.offset for index in range(len(ids))))


def _tokens(engine: Engine, sequence: Masked, limit: int) -> list[Token]:
    parts = zip(sequence.ids, sequence.trained, token_texts(engine, list(sequence.ids)), strict=True)
    return [
        Token(id, "cut" if index >= limit else "trained" if is_trained else "masked", text)
        for index, (id, is_trained, text) in enumerate(parts)
    ]


def token_texts(engine: Engine, ids: list[int]) -> Iterator[str]:
    """Each token is decoded after the one before it, since a decoder may treat the start of a text differently."""
    context = done = 0
    for end in range(1, len(ids) + 1):
        known, text = engine.decode(ids[context:done]), engine.decode(ids[context:end])
        if text.endswith("\ufffd") and end < len(ids) and end - done < 8:
            yield ""
        else:
            yield text[len(known) :]
            context, done = done, end
