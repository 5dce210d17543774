"""What an export's workers run: reads lines of JSONL, and tokenizes them through a handler."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from mlx_dataprep.exports.documents import Documents
from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.fields import Unconvertible
from mlx_dataprep.model.engine import REFERENCE, Encoded, Engine, Probe, SpotCheck
from mlx_dataprep.sources.blocks import Block
from mlx_dataprep.sources.json_text import BLANK_LINE, read_line
from mlx_dataprep.sources.raw import too_long

EMPTY = "empty-content"
_SPOT_CHECK_CHARACTERS = 2000
_BLANK = BLANK_LINE._replace(hint="An export skips blank lines. Remove them to silence this warning.")


@dataclass
class Tokenized:
    batch: dict[str, Documents]  # by key
    faults: list[tuple[int, Fault]] = field(default_factory=list)  # by row
    spot_checks: list[SpotCheck] = field(default_factory=list)


class Handler(Protocol):
    """Turns rows into tokens without a chat template, as Megatron's and Ascend's handlers do."""

    def read(self, record: Any) -> tuple[Any, list[Fault]]:
        """Extract what is to be tokenized from a row. Raises Unconvertible."""

    def tokenize(self, engine: Engine, rows: list[Any]) -> Tokenized: ...


@dataclass
class LineFaults:
    """The faults of one line of a job."""

    index: int
    faults: list[Fault]
    left_out: bytes | None = None  # the line, if it is not in the batch


@dataclass(frozen=True)
class EncodedBlock:
    batch: dict[str, Documents]
    faulty: list[LineFaults]
    lines: int


def spot_checks(texts: list[str], batch: Encoded | None) -> list[SpotCheck]:
    """A sample of the texts, for mlx-lm's tokenizer to confirm. `batch` holds their ids, with special tokens.

    Without a batch, and for the start of a long text, the fast engine is asked again.
    """
    checks: list[SpotCheck] = []
    for index in range(0, len(texts), len(texts) // 2 + 1):
        is_known = len(texts[index]) <= _SPOT_CHECK_CHARACTERS
        ids = batch.row(index).tolist() if is_known and batch is not None else None
        checks.append((Probe(texts[index][:_SPOT_CHECK_CHARACTERS]), ids))
    return checks


def is_dropped(fault: Fault, drop: frozenset[str]) -> bool:
    """Whether the fault leaves its row out. A row with only some of its keys empty is kept."""
    return fault.rule in drop and not (fault.soft and fault.rule == EMPTY)


@dataclass(frozen=True)
class Encoder:
    handler: Handler
    drop: frozenset[str]
    max_line_bytes: int

    def __call__(self, engine: Engine, job: Block | bytes) -> tuple[EncodedBlock, list[SpotCheck]]:
        if isinstance(job, Block) and job.oversize:
            lines = [next(job.chunks(self.max_line_bytes + 8)).ljust(self.max_line_bytes + 8)]
        else:
            lines = (job.read() if isinstance(job, Block) else job).removesuffix(b"\n").split(b"\n")
        rows, faulty = {}, {}
        for index, line in enumerate(lines):
            row, faults = self._read(line)
            if row is not None:
                rows[index] = row
            if faults:
                faulty[index] = LineFaults(
                    index, faults, line if row is None and faults[0].rule != "blank-line" else None
                )
        result, indices = self.handler.tokenize(engine, list(rows.values())), list(rows)
        for position, fault in result.faults:
            found = faulty.setdefault(index := indices[position], LineFaults(index, []))
            found.faults.append(fault)
            if is_dropped(fault, self.drop):
                found.left_out = lines[index]
                rows.pop(index, None)
        if len(rows) < len(indices):
            result = self.handler.tokenize(engine, list(rows.values()))
        encoded = EncodedBlock(result.batch, [faulty[index] for index in sorted(faulty)], len(lines))
        return encoded, [] if engine.name == REFERENCE else result.spot_checks

    def _read(self, line: bytes) -> tuple[Any, list[Fault]]:
        """The handler's reading of a line, or None if it gives no document, and its faults."""
        read = read_line(line, self.max_line_bytes, max_depth=None)
        if not read.has_value:
            (fault,) = read.faults
            if fault.rule == "line-too-long":
                fault = too_long("", 0, read.body, self.max_line_bytes).fault
            return None, [_BLANK if fault is BLANK_LINE else fault]
        try:
            row, faults = self.handler.read(read.value)
        except Unconvertible as error:
            return None, [error.fault]
        faults = read.faults + faults
        return None if faults and any(is_dropped(fault, self.drop) for fault in faults) else row, faults
