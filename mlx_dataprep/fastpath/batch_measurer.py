"""Measures conversations in bulk, with the same results as `judging.measure`.

Rows of one shape differ only in texts and values that the template cannot react to. So the TEMPLATE rules run on the
first row of each shape and way of splitting tokens at the mask, and the other rows share that verdict. LENGTH rules
judge each row's own size, and a row that a TOKENS rule must read never comes here.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial

from mlx_dataprep.fastpath.engine import FastEngine
from mlx_dataprep.fastpath.mask_layouts import MaskLayout, mask_layout
from mlx_dataprep.fastpath.shapes import Shape, Shaped
from mlx_dataprep.fastpath.simple_chat_parser import SimpleChats
from mlx_dataprep.fastpath.skeletons import Repeats
from mlx_dataprep.findings import Fault
from mlx_dataprep.judging.measure import Measure, measure
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.registry import Reads
from mlx_dataprep.rules.registry import rules as registry

_MOST_VERDICTS, _MOST_REFUSED = 1024, 2**16
_new_measure = partial(tuple.__new__, Measure)  # several times faster than calling the class
_KINDS = (Kind.CHAT, Kind.COMPLETION)
# A shape's layout, and the TEMPLATE faults for each key that the layout has given.
_Known = tuple[MaskLayout, dict[bytes, Sequence[Fault]]]


class BatchMeasurer:
    def __init__(self, rules: RowRules) -> None:
        assert isinstance(rules.engine, FastEngine)
        self._rules, self._engine, self._settings = rules, rules.engine, rules.settings
        self._known: dict[Shape, _Known] = {}
        self._refused: set[int] = set()  # the hashes of shapes that have no layout
        self._repeats = Repeats(3)

    def measure_chats(self, chats: SimpleChats, with_ids: bool) -> list[Measure | None]:
        """None for each row that must be measured by itself."""
        shaped = self._engine.shaper.of_chats(chats.roles, chats.texts)
        return self._measure(shaped, chats.example, range(len(shaped)) if with_ids else ())

    def measure_examples(self, examples: list[Example], with_ids: Container[int]) -> list[Measure | None]:
        """As `measure_chats`. The rows whose indices are in `with_ids` keep their token ids."""
        shape_of = self._engine.shaper.of
        shaped = [shape_of(each.messages, each.tools) if each.kind in _KINDS else None for each in examples]
        return self._measure(shaped, examples.__getitem__, with_ids)

    def _measure(
        self, rows: Sequence[Shaped | None], example_at: Callable[[int], Example], with_ids: Container[int]
    ) -> list[Measure | None]:
        parts, taken = self._render(rows)
        batch = self._engine.encode_batch(parts)
        limit, length_faults = self._settings.limit, self._rules.length
        measures: list[Measure | None] = [None] * len(rows)
        for index, (layout, verdicts), at in taken:
            key, count, offset, trained, masked = layout.read(batch, at)
            answer = 0
            if key is None or offset >= count:
                continue
            if count > limit:
                if layout.answer is None:
                    continue
                answer = layout.answer.token(batch, at)
                trained = masked.trained.count(1, 1, limit) if masked else max(limit - (offset or 1), 0)
            if (faults := verdicts.get(key)) is not None:
                ids = batch.ids[batch.bounds[at] : batch.bounds[at] + count] if index in with_ids else None
                if own := length_faults(count, trained):
                    faults = [*faults, *own]
                measures[index] = _new_measure((count, offset, trained, faults, answer, ids, masked, None, None))
                continue
            first = measures[index] = measure(self._rules, example_at(index))
            agrees = (*first[:3], first.answer, first.masked) == (count, offset, trained, answer, masked)
            if agrees and len(verdicts) < _MOST_VERDICTS:
                verdicts[key] = [fault for fault in first.faults if registry()[fault.rule].reads is Reads.TEMPLATE]
        return measures

    def _render(self, rows: Sequence[Shaped | None]) -> tuple[list[str], list[tuple[int, _Known, int]]]:
        """The parts of all rows that fit a layout, and for each such row its index, layout and first part."""
        parts: list[str] = []
        taken = []
        has_markup, today, find = self._engine.shaper.has_markup, self._engine.info.today, self._known.get
        for index, shaped in enumerate(rows):
            if not shaped:
                continue
            shape, texts, values = shaped
            if not (known := find(shape) or self._learn(shape)):
                continue
            filler = known[0].filler
            strings = texts if filler.takes_any_texts else filler.strings(texts, values, has_markup)
            # Today's date in an argument could pass for one that the template printed.
            if strings is not None and not (today and today in "\n".join(strings)):
                taken.append((index, known, len(parts)))
                filler.add_parts(strings, parts)
        return parts, taken

    def _learn(self, shape: Shape) -> _Known | None:
        if hash(shape) in self._refused or len(self._refused) >= _MOST_REFUSED or not self._repeats.is_common(shape):
            return None
        if layout := mask_layout(self._engine, shape, self._settings.train_on, self._settings.mask_prompt):
            return self._known.setdefault(shape, (layout, {}))
        self._refused.add(hash(shape))
        return None
