"""Takes one block of a file through parse, fix, render and judge. It runs in a worker, and its result is cached."""

import io
import random
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_dataprep.checking.block_result import BlockResult, Packer
from mlx_dataprep.checking.edits import Editor, one_row_per_turn
from mlx_dataprep.checking.parsed_row import ParsedRow, line_too_long, parse_row
from mlx_dataprep.judging.measure import UNMEASURED, Measure, measure, measure_texts
from mlx_dataprep.judging.redaction import text_redactor
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.model.engine import REFERENCE, Engine, Probe, SpotCheck
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import rules as registry
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.sources.blocks import Block

if TYPE_CHECKING:
    from mlx_dataprep.fastpath.batch_measurer import BatchMeasurer
    from mlx_dataprep.fastpath.simple_chat_parser import SimpleChatParser

_SPOT_CHECKS, _FIRST_SPOT_CHECKS = 1, 24
_CUTTING = ("truncate", "split")


@dataclass(frozen=True)
class SomeLines:
    """Part of a block, to be checked again under other settings."""

    block: Block
    lines: list[int]  # counted from 0 within the block


@dataclass
class BlockTask:
    """What is sent to a worker. It builds its `BlockChecker` there, once for each engine."""

    settings: RowSettings
    checker: "BlockChecker | None" = None

    def __call__(self, engine: Engine | None, job: Block | SomeLines) -> tuple[BlockResult, list[SpotCheck]]:
        if self.checker is None or self.checker.rules.engine is not engine:
            self.checker = BlockChecker(self.settings, engine)
        return self.checker.check(job)

    def without_model(self, job: Block | SomeLines) -> BlockResult:
        return self(None, job)[0]


class BlockChecker:
    def __init__(self, settings: RowSettings, engine: Engine | None) -> None:
        self.rules = RowRules(settings, engine)
        self._settings, self._editor = settings, Editor(self.rules)
        self._parser, self._measurer = _fast_paths(self.rules)
        self._with_max_id = bool(
            engine and settings.embedding_rows and engine.info.vocab_size > settings.embedding_rows
        )

    def check(self, job: Block | SomeLines) -> tuple[BlockResult, list[SpotCheck]]:
        """The block's result, and a few rows for mlx-lm's own tokenizer to confirm."""
        block = job.block if isinstance(job, SomeLines) else job
        packer = Packer(0 if block.oversize else block.size, self._settings, self._with_max_id)
        if block.oversize:
            packer.add_rows([ParsedRow(None, [line_too_long(self._settings)])], [])
            return packer.packed(1), []
        lines, starts = _lines(data := block.read())
        numbers = job.lines if isinstance(job, SomeLines) else range(len(lines))
        # The lines of a `SomeLines` job have been through this engine with their whole block.
        count = (_SPOT_CHECKS if block.start else _FIRST_SPOT_CHECKS) if self._measurer and job is block else 0
        sampled = set(random.Random(block.digest).choices(numbers, k=count))
        left = set(numbers)
        if self._parser and job is block:
            chats = self._parser.parse(data, lines, sampled)
            measures = self._measurer.measure_chats(chats, self._with_max_id) if self._measurer else []
            for index, faults in compress(enumerate(chats.faults), chats.faults):
                if result := measures[index]:
                    measures[index] = result._replace(faults=[*faults, *result.faults])
            if self._settings.fix or self._settings.overflow in _CUTTING:
                measures = [each if each and self._needs_no_change(each) else None for each in measures]
            chats = chats.where(measures)
            packer.add_columns(chats.columns(starts, lines), chats.hashes(), list(filter(None, measures)))
            left.difference_update(chats.lines)

        parsed = [parse_row(lines[number], self.rules, number, starts[number]) for number in sorted(left)]
        rows, results = self.judge(parsed, left if self._with_max_id else sampled)
        packer.add_rows(rows, results)
        checks = _spot_checks(rows, results, sampled, self._settings) if self._measurer else []
        return self._redacted(packer.packed(len(lines))), checks

    def judge(self, rows: list[ParsedRow], with_ids: Container[int] = ()) -> tuple[list[ParsedRow], list[Measure]]:
        """Apply the user's edits and fixes, and measure. The rows of the lines in `with_ids` keep their token ids."""
        settings = self._settings
        if settings.fix or settings.system or settings.remove or settings.tool_arguments:
            rows = list(map(self._editor.edited, rows))
        if settings.turns == "each":
            rows = [part for row in rows for part in one_row_per_turn(row, self.rules)]
        if self.rules.engine is None:
            return rows, [UNMEASURED] * len(rows)
        pairs = list(zip(rows, self._measure(rows, with_ids), strict=True))
        if settings.fix:
            pairs = [self._editor.fixed_for_template(*pair) for pair in pairs]
        if settings.overflow in _CUTTING:
            pairs = [part for pair in pairs for part in self._fitted(*pair, with_ids)]
        return [row for row, _ in pairs], [result for _, result in pairs]

    def _needs_no_change(self, result: Measure) -> bool:
        """Whether `judge` would leave a row with this result as it is."""
        settings = self._settings
        is_cut = result.tokens > settings.limit and settings.overflow in _CUTTING
        return not is_cut and not any(fault.rule in settings.fix for fault in result.faults)

    def _fitted(self, row: ParsedRow, result: Measure, with_ids: Container[int]) -> list[tuple[ParsedRow, Measure]]:
        if result.tokens <= self._settings.limit:
            return [(row, result)]
        from mlx_dataprep.checking.overflow import Fitter

        parts = Fitter(self.rules).fit(row)
        return [(row, result)] if parts[0] is row else list(zip(parts, self._measure(parts, with_ids), strict=True))

    def _measure(self, rows: list[ParsedRow], with_ids: Container[int]) -> list[Measure]:
        """The one place where a block's examples are rendered and tokenized."""
        examples = {index: row.example for index, row in enumerate(rows) if row.example}
        found: dict[int, Measure | None] = {}
        if self._measurer:
            shared = [index for index in examples if not rows[index].reads_tokens]
            keep_ids = {position for position, index in enumerate(shared) if rows[index].line in with_ids}
            found.update(
                zip(shared, self._measurer.measure_examples([examples[n] for n in shared], keep_ids), strict=True)
            )
        texts = {index: example for index, example in examples.items() if example.kind is Kind.TEXT}
        found.update(zip(texts, measure_texts(self.rules, texts.values()), strict=True))
        return [
            found.get(index) or (measure(self.rules, examples[index]) if index in examples else UNMEASURED)
            for index in range(len(rows))
        ]

    def _redacted(self, result: BlockResult) -> BlockResult:
        """A message can quote a key or a template's error, and a secret could be in either."""
        if not (redact := text_redactor(self._settings.fix)):
            return result
        return replace(result, faults=[fault._replace(message=redact(fault.message)) for fault in result.faults])


def warm_up(model: Path | None) -> None:
    """Load in a worker what it is likely to need, while the main process hashes the data and imports mlx-lm."""
    registry()
    with suppress(ImportError):
        if model:
            from mlx_dataprep.fastpath import batch_measurer, encoders  # noqa: F401

            encoders.build_ahead(model)


def _fast_paths(rules: RowRules) -> "tuple[SimpleChatParser | None, BatchMeasurer | None]":
    """The fast paths that apply. mlx-lm's own tokenizer gets none, so that it stays the reference."""
    engine = rules.engine
    if engine and engine.name == REFERENCE:
        return None, None
    try:
        from mlx_dataprep.fastpath.simple_chat_parser import SimpleChatParser
    except ImportError:
        return None, None
    if engine is None:
        return SimpleChatParser(rules), None
    from mlx_dataprep.fastpath.batch_measurer import BatchMeasurer

    return SimpleChatParser(rules), BatchMeasurer(rules)


def _lines(data: bytes) -> tuple[list[bytes], list[int]]:
    """The lines without their ends, and where each starts."""
    lines = io.BytesIO(data).readlines()  # twice as fast as split
    starts = list(accumulate(map(len, lines), initial=0))
    lines = [line.removesuffix(b"\n") for line in lines]
    return [line.removesuffix(b"\r") for line in lines] if b"\r" in data else lines, starts


def _spot_checks(
    rows: list[ParsedRow], measures: list[Measure], sampled: set[int], settings: RowSettings
) -> list[SpotCheck]:
    """The sampled lines, and the first row that the template refused."""
    checks: list[SpotCheck] = []
    wanted, refused = set(sampled), False
    for row, result in zip(rows, measures, strict=True):
        example = row.example
        if example and result.ids is not None and row.line in wanted:
            wanted.remove(row.line)
            probe = Probe(None, example.messages, example.tools) if example.messages else Probe(example.text)
            checks.append((probe, list(result.ids)))
            if result.offset and settings.mask_prompt and example.messages:
                answered = example.messages[-1]["role"] == "assistant"
                checks.append((Probe(None, example.messages[:-1], example.tools, answered), result.offset))
        elif example and example.messages and not result.tokens and result.faults and not refused:
            refused = True
            checks.append((Probe(None, example.messages, example.tools), None))
    return checks
