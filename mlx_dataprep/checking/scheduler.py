"""Gets a result for every block: from the cache if it is there, else from workers or this process."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlx_dataprep.checking.block_checker import BlockTask, SomeLines, warm_up
from mlx_dataprep.checking.block_result import BlockResult
from mlx_dataprep.checking.engines import EngineChoice, Tokenizers
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.inputs import Input, open_inputs
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.workers import Pool, default_workers
from mlx_dataprep.model.engine import REFERENCE
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import SPLITS
from mlx_dataprep.rules.registry import rules
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.settings.options import Options
from mlx_dataprep.sources.blocks import BLOCK_BYTES, Block
from mlx_dataprep.storage.cache import Cache

CheckBlocks = Callable[[Iterable[Block | SomeLines]], Iterator[BlockResult]]
_WORTH_CACHING = 2**22
# How much data pays for starting one worker.
_BYTES_PER_WORKER = {None: 2**23, "auto": 2**22, "fast": 2**22, REFERENCE: 2**21}


@dataclass(frozen=True)
class Scheduler:
    row_settings: RowSettings
    options: Options
    tokenizers: Tokenizers | None
    cache: Cache
    scratch: Path
    progress: Progress
    pool: Pool | None = None  # the caller's, whose workers keep their engine from one run to the next

    def run(
        self, specs: list[DatasetSpec], may_drop: bool, inputs: list[Input] | None = None
    ) -> tuple[RowTable, EngineChoice | None]:
        """Check every row of `specs`, or of `inputs` where those are open already."""
        tokenizers = self.tokenizers
        with self._pool() as pool:
            pool.grow(self._workers(sum(map(_size_on_disk, specs))))
            # Workers load while the files are hashed, unless the results are likely to be in the cache.
            if not (tokenizers and tokenizers.is_known):
                is_fast = tokenizers and self.options.engine != REFERENCE
                pool.start(
                    Tokenizers.__module__,
                    warm_up=partial(warm_up, tokenizers.files.folder if tokenizers and is_fast else None),
                )
            inputs = inputs or open_inputs(specs, self.row_settings, self.scratch, self.progress, may_drop=may_drop)
            pool.grow(self._workers(size := _size(inputs)))
            # Without a model, a small file is checked sooner than the cache is opened.
            cache = self.cache if tokenizers or size > _WORTH_CACHING else Cache()
            return self._with_engine(pool, size, partial(self._table, inputs, cache))

    def run_again(self, table: RowTable, rows: Rows) -> tuple[RowTable, EngineChoice | None]:
        """Check the lines of these rows again, and keep every other row's result."""
        jobs = {
            part.first: SomeLines(part.block, table.lines_in_block(part, rows[positions]))
            for part, positions in table.by_part(rows)
            if part.block and not part.block.oversize
        }

        def build(engine: object, check: CheckBlocks) -> RowTable:
            fresh = self._results(list(jobs.values()), self.cache if self.tokenizers else Cache(), engine, check)
            revised = RowTable(table.inputs, self.scratch, self.options.index_memory)
            for part in table.parts:
                if part.block:
                    result = table.block_result(part, next(fresh) if part.first in jobs else None)
                    revised.add(part.input, part.block, result)
            revised.close(like=table)
            return revised

        if not jobs:
            return build(None, lambda _: iter(())), None
        with self._pool() as pool:
            pool.grow(self._workers(int(table["source_size"][rows].sum())))
            return self._with_engine(pool, _size(table.inputs), build)

    def _pool(self) -> AbstractContextManager[Pool]:
        return nullcontext(self.pool) if self.pool else Pool(0)

    def _with_engine(
        self, pool: Pool, size: int, build: Callable[[object, CheckBlocks], RowTable]
    ) -> tuple[RowTable, EngineChoice | None]:
        """Call `build` with the engine's cache key and a function that checks blocks, again if an engine fails."""
        if (tokenizers := self.tokenizers) is None:
            return build(None, partial(pool.map, BlockTask(self.row_settings).without_model)), None
        self.progress.start("Loading the tokenizer")

        def attempt(name: str) -> RowTable:
            key = (name, tokenizers.key, tokenizers.info.today)
            return build(key, partial(tokenizers.map, name, pool, BlockTask(self.row_settings)))

        return tokenizers.attempt(self.options.engine, size, attempt)

    def _workers(self, size: int) -> int:
        share = _BYTES_PER_WORKER[self.options.engine if self.tokenizers else None]
        return min(self.options.workers or min(default_workers(), size // share), math.ceil(size / BLOCK_BYTES))

    def _table(self, inputs: list[Input], cache: Cache, engine: object, check: CheckBlocks) -> RowTable:
        table = RowTable(inputs, self.scratch, self.options.index_memory)
        numbered = [(number, block) for number, each in enumerate(inputs) for block in each.blocks]
        results = self._results([block for _, block in numbered], cache, engine, check)
        self.progress.start("Checking", sum(block.size for _, block in numbered))
        for (number, block), result in zip(numbered, results, strict=True):
            table.add(number, block, result)
            self.progress.advance(block.size)
        table.close()
        cache.trim()
        self.progress.finish()
        return table

    def _results(
        self, jobs: list[Block | SomeLines], cache: Cache, engine: object, check: CheckBlocks
    ) -> Iterator[BlockResult]:
        """Each job's result, from the cache or else from `check`."""
        keys = [("block", *_identity(job), self.row_settings, engine) for job in jobs]
        # Entries are read twice, since holding them all would take memory in proportion to the data.
        known = [cache.get(key, BlockResult) is not None for key in keys]
        fresh = check([job for job, is_known in zip(jobs, known, strict=True) if not is_known])
        for job, key, is_known in zip(jobs, keys, known, strict=True):
            if is_known:
                result = cache.get(key, BlockResult) or next(check([job]))
            elif not _holds_private_text(result := next(fresh)):
                cache.put(key, result)
            yield result


def _identity(job: Block | SomeLines) -> tuple[object, ...]:
    block, lines = (job.block, job.lines) if isinstance(job, SomeLines) else (job, None)
    return block.digest, block.oversize, lines


def _size(inputs: list[Input]) -> int:
    return sum(block.size for each in inputs for block in each.blocks if not block.oversize)


def _size_on_disk(spec: DatasetSpec) -> int:
    """The size of a source's file, or of the splits in its folder."""
    paths = [spec.path, *(os.path.join(spec.path, f"{name}.jsonl") for name in SPLITS)]
    return sum(os.path.getsize(path) for path in paths if os.path.isfile(path))


def _holds_private_text(result: BlockResult) -> bool:
    """Whether caching a result would store what a privacy rule found, as text, or a secret as token ids."""
    found = [rule for name in {fault.rule for fault in result.faults} if (rule := rules()[name]).redact]
    return any(result.rewritten or (result.ids and not rule.fix_only_if_named) for rule in found)
