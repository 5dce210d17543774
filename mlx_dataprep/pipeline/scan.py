"""All the work on one block of a file. It runs in a worker, and its result can be cached."""

import random
from itertools import accumulate
from typing import TYPE_CHECKING

from mlx_dataprep.model.engine import REFERENCE, Engine
from mlx_dataprep.model.probes import Probe, Witness
from mlx_dataprep.pipeline.measure import Measure, measure, measure_texts
from mlx_dataprep.pipeline.plain import NONE, read_plain
from mlx_dataprep.pipeline.scanned import Packer, Scanned
from mlx_dataprep.pipeline.units import Unit, line_too_long, read_unit
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.contract import Contract
from mlx_dataprep.sources.blocks import Block

if TYPE_CHECKING:
    from mlx_dataprep.pipeline.express import Express

_UNMEASURED = Measure(0, 0, 0, ())
_WITNESSES, _FIRST_WITNESSES = 1, 24


class Scanner:
    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._express: Express | None = None

    def __call__(self, engine: Engine | None, block: Block) -> tuple[Scanned, list[Witness]]:
        """The result, and a few rows for mlx-lm's own tokenizer to confirm."""
        contract, packer = self._contract, Packer(0 if block.oversize else block.size)
        if block.oversize:
            packer.add_units([Unit(None, [line_too_long(contract)])], [])
            return packer.packed(1), []
        lines, starts = _lines(data := block.read())
        express = self._express_of(engine)
        count = (_WITNESSES if block.start else _FIRST_WITNESSES) if express else 0
        chosen = set(random.Random(block.digest).choices(range(len(lines)), k=count))
        plain = read_plain(data, lines, contract, chosen) if express or not engine else NONE
        found = express.measure_plain(plain) if express else []
        plain = plain.where(found)
        packer.add_plain(plain, starts, lines, list(filter(None, found)))

        others = sorted(set(range(len(lines))).difference(plain.lines))
        units, measures = self.judge(engine, [read_unit(lines[n], contract, n, starts[n]) for n in others], chosen)
        packer.add_units(units, measures)
        return packer.packed(len(lines)), _witnesses(units, measures, chosen, contract) if express else []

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
        found: list[Measure | None] = [None] * len(examples)
        if express := self._express_of(engine):
            found = express.measure_examples(examples, {n for n, unit in enumerate(sound) if unit.line in chosen})
        texts = {index: example for index, example in enumerate(examples) if example.kind is Kind.TEXT}
        for index, result in zip(texts, measure_texts(engine, texts.values(), contract), strict=True):
            found[index] = result
        results = (
            result or measure(engine, example, contract) for result, example in zip(found, examples, strict=True)
        )
        return [next(results) if unit.example else _UNMEASURED for unit in units]

    def _express_of(self, engine: Engine | None) -> "Express | None":
        if engine and engine.name != REFERENCE and not self._express:
            from mlx_dataprep.model.fast import FastEngine
            from mlx_dataprep.pipeline.express import Express

            assert isinstance(engine, FastEngine)
            self._express = Express(engine, self._contract)
        return self._express


def _lines(data: bytes) -> tuple[list[bytes], list[int]]:
    """The lines without their ends, and where each starts."""
    lines = data.split(b"\n")
    if not lines[-1]:
        lines.pop()
    starts = list(accumulate([len(line) + 1 for line in lines], initial=0))
    return [line.removesuffix(b"\r") for line in lines] if b"\r" in data else lines, starts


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
