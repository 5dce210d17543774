"""Tokenizes rows through a handler as they come, and writes them. Memory does not grow with the data."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.engines import Tokenizers
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.rejected import RejectedWriter
from mlx_dataprep.checking.workers import Pool, default_workers
from mlx_dataprep.errors import SourceError
from mlx_dataprep.exports.documents import Documents, Written
from mlx_dataprep.exports.encoding import EncodedBlock, Encoder, Handler, is_dropped
from mlx_dataprep.exports.feed import Chunk, Feed, selected_chunks
from mlx_dataprep.exports.layout import ExportLayout
from mlx_dataprep.exports.outcome import ExportResult
from mlx_dataprep.findings import Fault
from mlx_dataprep.frozen.manifest import REJECTED
from mlx_dataprep.frozen.rejected import write_rejected
from mlx_dataprep.frozen.split_files import portable, portable_names
from mlx_dataprep.judging.policy import RulePolicy, RuleSet
from mlx_dataprep.sources.blocks import Block
from mlx_dataprep.sources.files import find_files
from mlx_dataprep.sources.hub import needs_datasets

_BYTES_PER_WORKER = 2**21
_MOST_BY_DEFAULT = 3  # each holds a tokenizer, and more would take about a gigabyte together


def local_files(resolved: ResolvedData) -> list[str]:
    names = []
    for spec in resolved.request.specs:
        with suppress(SourceError):
            names += find_files(spec)
    return names


class Stream:
    """One streamed export, of the rows that `checked` selected, or else of all rows of the sources."""

    def __init__(
        self,
        resolved: ResolvedData,
        rule_set: RuleSet,
        handler: Handler,
        layout: ExportLayout,
        outcome: ExportResult,
        checked: Checked | None = None,
    ) -> None:
        self._resolved, self._layout, self._outcome, self._checked = resolved, layout, outcome, checked
        self._rule_set = rule_set
        self._options = options = resolved.settings.options
        self._policy = RulePolicy.of(options, rule_set)
        self._encoder = Encoder(handler, self._policy.drop, options.max_line_bytes)
        self._files = checked.table.files if checked else local_files(resolved)
        self._names = dict(zip(self._files, portable(self._files), strict=True))
        self.feed = Feed([] if checked else resolved.request.specs, options.max_line_bytes, resolved.progress)

    def write(self, draft: Path, tokenizers: Tokenizers) -> dict[str, Written]:
        size = sum(map(os.path.getsize, filter(os.path.isfile, self._files)))
        if any(map(needs_datasets, self._resolved.request.specs)):
            size = max(size, 2**30)
        wanted = self._options.workers or min(default_workers(), _MOST_BY_DEFAULT)
        # Megatron command lines, written for servers, often ask for dozens of workers.
        with Pool(min(wanted, os.cpu_count() or 1, size // _BYTES_PER_WORKER)) as pool:
            pool.start(
                type(self._encoder.handler).__module__, "mlx_dataprep.checking.engines", "mlx_dataprep.fastpath.engine"
            )
            self.feed.survey()
            self._resolved.progress.start("Loading the tokenizer")
            splits, engine = tokenizers.attempt(
                self._options.engine, size, lambda name: self._attempt(draft, tokenizers, name, pool)
            )
        self._outcome.engine = engine.name
        self._outcome.notes += self.feed.notes
        return splits

    def _attempt(self, draft: Path, tokenizers: Tokenizers, engine: str, pool: Pool) -> dict[str, Written]:
        outcome, checked = self._outcome, self._checked
        outcome.restart(checked.report if checked else None, self._policy)
        path = draft / f"{self._layout.place.prefix}{REJECTED}"
        path.unlink(missing_ok=True)
        waiting: deque[Chunk] = deque()

        def jobs() -> Iterator[Block | bytes]:
            for chunk in selected_chunks(checked, self._resolved.progress) if checked else self.feed:
                waiting.append(chunk)
                yield chunk.job

        results = ((waiting.popleft(), result) for result in tokenizers.map(engine, pool, self._encoder, jobs()))
        with RejectedWriter(path) as self._rejected:
            if checked and outcome.rejected:
                self._rejected.extend(write_rejected(checked, path, portable_names(checked.table)))
            splits = {
                split: self._layout.write(draft, split, (batch for _, batch in own), tokenizers.info)
                for split, own in groupby(self._tallied(results), lambda pair: pair[0])
            }
        outcome.tally.add(fault for fault in self.feed.faults if fault.rule in self._rule_set.names)
        for spec in self._resolved.request.specs:
            if outcome.ok and not splits.get(spec.into, Written()).tokens:
                fault = Fault("empty-dataset", f"The {spec.into} split has no text.", "Name a source that holds some.")
                outcome.tally.add([fault.at(spec.path)])
        return splits

    def _tallied(self, results: Iterable[tuple[Chunk, EncodedBlock]]) -> Iterator[tuple[str, dict[str, Documents]]]:
        before = 0
        for chunk, result in results:
            block = chunk.job if isinstance(chunk.job, Block) else None
            before = before if block and block.start else 0
            rows: list[tuple[list[Fault], bytes | Iterable[bytes] | None]] = [([b.fault], b.raw) for b in chunk.bad]
            for found in result.faulty if block or chunk.places else ():
                where = (chunk.file, before + found.index + 1) if block else chunk.places[found.index]
                row = block.chunks(3 * 2**20) if block and block.oversize else found.left_out
                rows.append(([fault.at(*where) for fault in found.faults], row))
            for faults, left_out in sorted(rows, key=lambda each: (each[0][0].file or "", each[0][0].line or 0)):
                self._tally_row(faults, left_out, chunk.split)
            before += result.lines
            if not self._checked:
                blanks = sum(found.faults[0].rule == "blank-line" for found in result.faulty)
                self._outcome.rows += len(chunk.bad) + (result.lines - blanks if block else len(chunk.places))
            yield chunk.split, result.batch

    def _tally_row(self, faults: list[Fault], left_out: bytes | Iterable[bytes] | None, split: str) -> None:
        outcome, policy = self._outcome, self._policy
        if left_out is None:
            known = self._checked.report.counts if self._checked else {}
            outcome.tally.add(fault for fault in faults if fault.rule not in known)
        elif reasons := [fault for fault in faults if is_dropped(fault, policy.drop)]:
            outcome.tally.add(reasons, left_out=True)
            outcome.dropped.update({fault.rule for fault in reasons})
            outcome.rejected += 1
            named = [fault._replace(file=self._names.get(fault.file or "", fault.file)) for fault in reasons]
            self._rejected.add(named, left_out, split=split)
        else:
            # An unreadable row is an error even under --allow.
            outcome.tally.add_findings(replace(policy.finding(fault), severity="error") for fault in faults)
