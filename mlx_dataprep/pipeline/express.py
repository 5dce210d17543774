"""Measures plain conversations in bulk, with the same results as `measure`.

Rows of one shape differ only in texts that the template cannot react to. So the rules run on the first row of each
shape and way of splitting tokens at the mask, and the other rows share that verdict.
"""

import re
from collections.abc import Callable, Container, Sequence

from mlx_dataprep.model.fast import FastEngine
from mlx_dataprep.model.skeleton import MAX_SHAPES, Shape, Shaped, shape_from, shape_of
from mlx_dataprep.pipeline.lanes import Lane, exact_lane, stock_lane
from mlx_dataprep.pipeline.measure import Measure, measure
from mlx_dataprep.pipeline.plain import Plain
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.contract import Contract

_MAX_VERDICTS = 1024
_KINDS = (Kind.CHAT, Kind.COMPLETION)


class Express:
    def __init__(self, engine: FastEngine, contract: Contract) -> None:
        self._engine, self._contract = engine, contract
        self._lanes: dict[Shape, Lane | None] = {}
        facts = engine.facts
        markup = f"{facts.control_pattern.pattern}|{facts.tag_pattern.pattern}"
        openers = {text[0] for text in (*facts.controls, *facts.needles, *facts.think_tags, "<", "[")}
        # A pattern that starts with a literal is searched for many times faster.
        self._markup = [(opener, re.compile(f"{re.escape(opener)}(?<=(?={markup}).)", re.S)) for opener in openers]

    def measure_plain(self, plain: Plain) -> list[Measure | None]:
        return self._measure(list(map(shape_from, plain.roles, plain.texts)), plain.example, ())

    def measure_examples(self, examples: list[Example], with_ids: Container[int]) -> list[Measure | None]:
        shaped = [shape_of(each.messages) if each.tools is None and each.kind in _KINDS else None for each in examples]
        return self._measure(shaped, examples.__getitem__, with_ids)

    def _measure(
        self, rows: Sequence[Shaped | None], example_at: Callable[[int], Example], with_ids: Container[int]
    ) -> list[Measure | None]:
        """None for each row that must go the long way."""
        texts: list[str] = []
        taken = []
        for index, shaped in enumerate(rows):
            if not shaped:
                continue
            shape, slots = shaped
            lane = self._lanes[shape] if shape in self._lanes else self._new_lane(shape)
            if lane and self._is_free_of_markup(slots) and (lane.takes_any or lane.conditions.hold(slots)):
                taken.append((index, lane, len(texts)))
                for fill in lane.fills:
                    texts.append(fill(*slots))
        batch = self._engine.encode_batch(texts)
        longest = min(self._contract.limit, self._contract.context or self._contract.limit)
        measures: list[Measure | None] = [None] * len(rows)
        for index, lane, at in taken:
            key, count, offset, trained, masked = lane.read(batch, at)
            if key is None or not offset < count <= longest:
                continue
            if (faults := lane.verdicts.get(key)) is not None:
                ids = batch.ids[batch.bounds[at] : batch.bounds[at] + count] if index in with_ids else None
                measures[index] = Measure(count, offset, trained, faults, 0, ids, masked)
                continue
            first = measures[index] = measure(self._engine, example_at(index), self._contract)
            agrees = first[:3] == (count, offset, trained) and first.masked == masked
            if agrees and len(lane.verdicts) < _MAX_VERDICTS:
                lane.verdicts[key] = first.faults
        return measures

    def _is_free_of_markup(self, slots: Sequence[str]) -> bool:
        for text in slots:
            for opener, pattern in self._markup:
                if opener in text and pattern.search(text):
                    return False
        return True

    def _new_lane(self, shape: Shape) -> Lane | None:
        if len(self._lanes) >= MAX_SHAPES:
            return None
        engine, contract, last = self._engine, self._contract, shape[-1]
        is_answered = (last if isinstance(last, str) else last[0]) == "assistant"
        whole = engine.skeletons.get(shape, False) if engine.skeletons and is_answered else None
        # Whether a stop token that is no cut forms at all depends on the text before it.
        if not whole or any(stop in whole.traced for stop in engine.facts.stops.keys() - engine.facts.cuts.keys()):
            self._lanes[shape] = None
        elif contract.train_on:
            self._lanes[shape] = exact_lane(engine, shape, whole, contract.train_on)
        else:
            self._lanes[shape] = stock_lane(engine, shape, whole, contract.mask_prompt)
        return self._lanes[shape]
