"""Measures plain conversations in bulk, with the same results as `measure`.

Rows of one shape differ only in texts that the template cannot react to. So the rules run on the first row of each
shape and way of splitting tokens at the mask, and the other rows share that verdict.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.fast import FastEngine
from mlx_dataprep.model.skeleton import MAX_SHAPES, Fill, Shape, filler, shape_of
from mlx_dataprep.model.tracing import PLACEHOLDER, Conditions
from mlx_dataprep.model.values import shared_length
from mlx_dataprep.pipeline.measure import Measure, measure
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.contract import Contract

_MAX_VERDICTS = 1024
_KINDS = (Kind.CHAT, Kind.COMPLETION)


@dataclass
class _Lane:
    """A shape's text, cut at the last control token that the row and its prompt share. Only the tails differ."""

    conditions: Conditions
    head: Fill
    tail: Fill
    prompt_tail: Fill | None  # None where it holds no text of the row, and so has constant ids
    prompt_ids: bytes
    is_prefix: bool
    verdicts: dict[bytes, Sequence[Fault]] = field(default_factory=dict)


class Express:
    def __init__(self, engine: FastEngine, contract: Contract) -> None:
        self._engine, self._contract = engine, contract
        self._lanes: dict[Shape, _Lane | None] = {}
        facts = engine.facts
        markup = f"{facts.control_pattern.pattern}|{facts.tag_pattern.pattern}"
        openers = {text[0] for text in (*facts.controls, *facts.needles, *facts.think_tags, "<", "[")}
        # A pattern that starts with a literal is searched for many times faster.
        self._markup = [(opener, re.compile(f"{re.escape(opener)}(?<=(?={markup}).)", re.S)) for opener in openers]

    def measure_all(self, examples: list[Example], with_ids: Container[int]) -> list[Measure | None]:
        """None for each row that must go the long way."""
        texts: list[str] = []
        taken = []
        for index, example in enumerate(examples):
            shaped = example.tools is None and example.kind in _KINDS and shape_of(example.messages)
            if not shaped:
                continue
            shape, slots = shaped
            lane = self._lanes[shape] if shape in self._lanes else self._lane(shape)
            if lane and lane.conditions.hold(slots) and self._is_free_of_markup(slots):
                taken.append((index, lane, len(texts)))
                texts += lane.head(*slots), lane.tail(*slots)
                if lane.prompt_tail:
                    texts.append(lane.prompt_tail(*slots))
        batch = self._engine.encode_batch(texts)
        data, bounds = batch.ids.tobytes(), batch.bounds
        contract = self._contract
        longest = min(contract.limit, contract.context or contract.limit)
        measures: list[Measure | None] = [None] * len(examples)
        for index, lane, at in taken:
            start, cut, end = bounds[at : at + 3]
            prompt = data[4 * end : 4 * bounds[at + 3]] if lane.prompt_tail else lane.prompt_ids
            offset = cut - start + len(prompt) // 4 if contract.mask_prompt else 0
            if not offset < end - start <= longest:
                continue
            if lane.is_prefix and data.startswith(prompt, 4 * cut):
                key = b""
            elif lane.prompt_tail:
                continue
            else:
                key = data[4 * cut : 4 * cut + len(prompt) + (0 if lane.is_prefix else 4)]
            faults = lane.verdicts.get(key)
            if faults is None:
                measures[index] = self._first_of_its_kind(examples[index], lane, key, (end - start, offset))
            else:
                ids = batch.ids[start:end] if index in with_ids else None
                measures[index] = Measure(end - start, offset, end - start - (offset or 1), faults, 0, ids)
        return measures

    def _is_free_of_markup(self, slots: list[str]) -> bool:
        for text in slots:
            for opener, pattern in self._markup:
                if opener in text and pattern.search(text):
                    return False
        return True

    def _first_of_its_kind(self, example: Example, lane: _Lane, key: bytes, counts: tuple[int, int]) -> Measure:
        result = measure(self._engine, example, self._contract)
        if (result.tokens, result.offset) == counts and len(lane.verdicts) < _MAX_VERDICTS:
            lane.verdicts[key] = result.faults
        return result

    def _lane(self, shape: Shape) -> _Lane | None:
        if len(self._lanes) >= MAX_SHAPES:
            return None
        self._lanes[shape] = None
        skeletons, last = self._engine.skeletons, shape[-1]
        if not skeletons or (last if isinstance(last, str) else last[0]) != "assistant":
            return None
        whole = skeletons.get(shape, False)
        prompt = skeletons.get(shape[:-1], True) if self._contract.mask_prompt else whole
        if not whole or not prompt:
            return None
        facts = self._engine.facts
        # Whether such a stop token forms depends on the text before it.
        if any(stop in whole.traced for stop in facts.stops.keys() - facts.cuts.keys()):
            return None
        shared = shared_length(whole.traced, prompt.traced)
        cuts = [{match.span() for match in facts.cut_pattern.finditer(text)} for text in (whole.traced, prompt.traced)]
        cut = max((start for start, end in cuts[0] & cuts[1] if end <= shared), default=0)
        rest = prompt.traced[cut:] if self._contract.mask_prompt else ""
        varies = bool(PLACEHOLDER.search(rest))
        lane = self._lanes[shape] = _Lane(
            conditions=whole.conditions | prompt.conditions,
            head=filler(whole.traced[:cut]),
            tail=filler(whole.traced[cut:]),
            prompt_tail=filler(rest) if varies else None,
            prompt_ids=b"" if varies else self._engine.encode_batch([rest]).ids.tobytes(),
            is_prefix=whole.traced.startswith(rest, cut),
        )
        return lane
