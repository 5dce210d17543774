"""Scans every block of the inputs, from the cache where it can and on workers where that pays."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mlx_dataprep.model.engine import REFERENCE
from mlx_dataprep.pipeline.engines import EngineChoice, Tokenizers
from mlx_dataprep.pipeline.inputs import Input, open_inputs
from mlx_dataprep.pipeline.pool import Pool, default_workers
from mlx_dataprep.pipeline.scan import Scanner
from mlx_dataprep.pipeline.scanned import Scanned
from mlx_dataprep.pipeline.table import Table
from mlx_dataprep.progress import Progress
from mlx_dataprep.rules.contract import Contract
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.settings.options import Options
from mlx_dataprep.sources.blocks import BLOCK_BYTES, Block
from mlx_dataprep.storage.cache import Cache

_WORTH_CACHING = 2**22
# How much data pays for starting one worker.
_BYTES_PER_WORKER = {None: 2**23, "auto": 2**22, "fast": 2**22, REFERENCE: 2**21}


@dataclass(frozen=True)
class Scan:
    contract: Contract
    options: Options
    tokenizers: Tokenizers | None
    cache: Cache
    scratch: Path
    progress: Progress

    def run(self, specs: list[DatasetSpec], may_drop: bool) -> tuple[Table, EngineChoice | None]:
        tokenizers = self.tokenizers
        with Pool(self._workers(sum(os.path.getsize(s.path) for s in specs if os.path.isfile(s.path)))) as pool:
            # Workers load while the files are hashed, unless the results are likely to be in the cache.
            if not (tokenizers and tokenizers.is_known):
                pool.start(Scanner.__module__, *(["mlx_dataprep.pipeline.express"] if tokenizers else []))
            inputs = open_inputs(specs, self.contract, self.scratch, self.progress, may_drop=may_drop)
            size = sum(block.size for each in inputs for block in each.blocks if not block.oversize)
            pool.grow(self._workers(size))
            if tokenizers is None:
                # Without a model, a small file is checked sooner than the cache is opened.
                scan = self if size > _WORTH_CACHING else replace(self, cache=Cache())
                return scan._table(inputs, None, partial(pool.map, Scanner(self.contract).without_model)), None
            self.progress.start("Loading the tokenizer")

            def attempt(name: str) -> Table:
                key = (name, tokenizers.key, tokenizers.facts.today)
                return self._table(inputs, key, partial(tokenizers.map, name, pool, Scanner(self.contract)))

            return tokenizers.attempt(self.options.engine, size, attempt)

    def _workers(self, size: int) -> int:
        share = _BYTES_PER_WORKER[self.options.engine if self.tokenizers else None]
        return min(self.options.workers or min(default_workers(), size // share), math.ceil(size / BLOCK_BYTES))

    def _table(
        self, inputs: list[Input], engine: object, scan: Callable[[Iterable[Block]], Iterator[Scanned]]
    ) -> Table:
        table = Table(inputs, self.scratch, self.options.index_memory)
        numbered = [(number, block) for number, each in enumerate(inputs) for block in each.blocks]
        keys = [("block", block.digest, block.oversize, self.contract, engine) for _, block in numbered]
        # Entries are read twice, since holding them all would take memory in proportion to the data.
        known = [self.cache.get(key, Scanned) is not None for key in keys]
        fresh = scan([block for (_, block), is_known in zip(numbered, known, strict=True) if not is_known])
        self.progress.start("Checking", sum(block.size for _, block in numbered))
        for (number, block), key, is_known in zip(numbered, keys, known, strict=True):
            if is_known:
                scanned = self.cache.get(key, Scanned) or next(scan([block]))
            else:
                scanned = next(fresh)
                self.cache.put(key, scanned)
            table.add(number, block, scanned)
            self.progress.advance(block.size)
        table.close()
        self.cache.trim()
        self.progress.finish()
        return table
