"""All the work on one block of a file. It runs in a worker, and its result can be cached."""

import random
from array import array
from dataclasses import dataclass
from itertools import chain

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.engine import REFERENCE, Engine
from mlx_dataprep.model.probes import Probe, Witness
from mlx_dataprep.pipeline.measure import Measure, measure, measure_texts
from mlx_dataprep.pipeline.units import Flag, Unit, line_too_long, read_units
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.contract import Contract
from mlx_dataprep.sources.blocks import Block

# `start` and `size` locate the line to write, in the block's bytes followed by its rewritten lines.
COLUMNS = (
    *("line", "source_start", "source_size", "start", "size"),
    *("kind", "flags", "keys", "tokens", "offset", "trained", "answer"),
)
_UNMEASURED = Measure(0, 0, 0, ())
_WITNESSES, _FIRST_WITNESSES = 2, 24


@dataclass(frozen=True)
class Scanned:
    """Packed, since it crosses a pipe and is stored. Numbers are 32-bit, in this machine's byte order."""

    lines: int
    columns: bytes
    hashes: bytes
    faults: list[Fault]  # each distinct one once
    hits: bytes  # pairs of a row and an index into `faults`
    rewritten: bytes = b""
    ids: bytes = b""  # under an exact mask
    trained: bytes = b""


class Scanner:
    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._express: object = None

    def __call__(self, engine: Engine | None, block: Block) -> tuple[Scanned, list[Witness]]:
        """The result, and a few rows for mlx-lm's own tokenizer to confirm."""
        contract = self._contract
        if block.oversize:
            return _packed([Unit(None, [line_too_long(contract)])], [_UNMEASURED], 1, 0), []
        units = read_units(block.read(), contract)
        lines = len(units)
        count = _WITNESSES if block.start else _FIRST_WITNESSES
        chosen = set(random.Random(block.digest).choices(range(lines), k=count))
        units, measures = self.judge(engine, units, chosen)
        witnesses = _witnesses(units, measures, chosen, contract) if engine and engine.name != REFERENCE else []
        return _packed(units, measures, lines, block.size), witnesses

    def without_model(self, block: Block) -> Scanned:
        return self(None, block)[0]

    def judge(self, engine: Engine | None, units: list[Unit], chosen: set[int]) -> tuple[list[Unit], list[Measure]]:
        """Apply the policies and measure. The rows of the `chosen` lines keep their ids."""
        contract = self._contract
        if contract.tool_arguments or contract.turns != "keep":
            from mlx_dataprep.pipeline.reshape import rewritten

            units = [new for unit in units for new in rewritten(unit, contract)]
        if engine is None:
            return units, [_UNMEASURED] * len(units)
        measures = self._measure(engine, units, chosen)
        if contract.overflow not in ("truncate", "split"):
            return units, measures
        from mlx_dataprep.pipeline.reshape import Fitter

        fitter = Fitter(engine, contract)
        pairs: list[tuple[Unit, Measure]] = []
        for unit, result in zip(units, measures, strict=True):
            parts = fitter.fit(unit) if result.tokens > contract.limit else [unit]
            pairs += zip(parts, [result] if parts[0] is unit else self._measure(engine, parts, chosen), strict=True)
        return [unit for unit, _ in pairs], [result for _, result in pairs]

    def _measure(self, engine: Engine, units: list[Unit], chosen: set[int]) -> list[Measure]:
        contract = self._contract
        sound = [unit for unit in units if unit.example]
        examples = [unit.example for unit in sound if unit.example]
        found = self._quickly(engine, examples, {index for index, unit in enumerate(sound) if unit.line in chosen})
        texts = {index: example for index, example in enumerate(examples) if example.kind is Kind.TEXT}
        for index, result in zip(texts, measure_texts(engine, texts.values(), contract), strict=True):
            found[index] = result
        results = (
            result or measure(engine, example, contract) for result, example in zip(found, examples, strict=True)
        )
        return [next(results) if unit.example else _UNMEASURED for unit in units]

    def _quickly(self, engine: Engine, examples: list[Example], with_ids: set[int]) -> list[Measure | None]:
        from mlx_dataprep.model.fast import FastEngine
        from mlx_dataprep.pipeline.express import Express

        if not isinstance(engine, FastEngine):
            return [None] * len(examples)
        if not isinstance(self._express, Express):
            self._express = Express(engine, self._contract)
        return self._express.measure_all(examples, with_ids)


def _witnesses(units: list[Unit], measures: list[Measure], chosen: set[int], contract: Contract) -> list[Witness]:
    """The chosen lines, and the first row that the template refused."""
    witnesses: list[Witness] = []
    wanted, refused = set(chosen), False
    for unit, result in zip(units, measures, strict=True):
        example = unit.example
        if example and result.ids is not None and unit.line in wanted:
            wanted.remove(unit.line)
            probe = Probe(None, example.messages, example.tools) if example.messages else Probe(example.text)
            witnesses.append((probe, list(result.ids)))
            if result.offset and contract.mask_prompt and example.messages:
                answered = example.messages[-1]["role"] == "assistant"
                witnesses.append((Probe(None, example.messages[:-1], example.tools, answered), result.offset))
        elif example and example.messages and not result.tokens and result.faults and not refused:
            refused = True
            witnesses.append((Probe(None, example.messages, example.tools), None))
    return witnesses


def _packed(units: list[Unit], measures: list[Measure], lines: int, size: int) -> Scanned:
    rows: list[int] = []
    hits = array("I")
    known: dict[Fault, int] = {}
    rewritten, ids, trained = bytearray(), array("I"), bytearray()
    rendered = int(Flag.RENDERED)
    for row, (unit, result) in enumerate(zip(units, measures, strict=True)):
        tokens, offset, targets, faults, answer, _, masked = result
        start, length, flags = unit.start, unit.size, unit.flags | rendered if tokens else unit.flags
        if unit.data is not None:
            start, length = size + len(rewritten), len(unit.data)
            rewritten += unit.data
        if masked:
            ids.extend(masked.ids)
            trained += masked.trained
            flags |= Flag.ADDED_STOP if masked.added_stop else 0
        if faults or unit.faults:
            for fault in chain(unit.faults, faults):
                hits.extend((row, known.setdefault(fault, len(known))))
        keys = len(unit.example.record) if unit.example else 0
        rows += unit.line, unit.start, unit.size, start, length, unit.kind, flags, keys, tokens, offset, targets, answer
    hashes = b"".join([unit.hashes for unit in units])
    columns = array("I", rows).tobytes()
    return Scanned(lines, columns, hashes, list(known), hits.tobytes(), bytes(rewritten), ids.tobytes(), bytes(trained))
