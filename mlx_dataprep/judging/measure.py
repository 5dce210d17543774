"""Renders and tokenizes an example, and applies the rules that read the result."""

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mlx_dataprep.findings import Fault
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.exact_mask import Masked, exact_mask, segment_mask
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.records import PAIRED, Example, Kind
from mlx_dataprep.rules.inputs import Rendered
from mlx_dataprep.rules.mask import answer_start
from mlx_dataprep.rules.template import refusal


class Measure(NamedTuple):
    tokens: int  # before the trainer cuts the row; 0 if it could not be rendered
    offset: int
    trained: int  # targets within the limit
    faults: Sequence[Fault]
    answer: int = 0  # the token at which the last answer starts, for a row over the limit
    ids: Sequence[int] | None = None  # as mlx-lm makes them; the fast path keeps them only on request
    masked: Masked | None = None  # under an exact mask


UNMEASURED = Measure(0, 0, 0, ())


def measure(rules: RowRules, example: Example) -> Measure:
    """Count an example's tokens and find its mask, with `rules.engine`."""
    engine, settings = rules.engine, rules.settings
    if example.kind is Kind.TEXT and engine:
        return measure_texts(rules, [example])[0]
    if example.kind is Kind.SEGMENTS and engine:
        masked = segment_mask(engine, example.segments, settings.train_on or "assistant")
        return _measured(rules, [Rendered(example, settings, engine, masked.ids, None, masked)])
    if not engine or not engine.info.has_template:
        return UNMEASURED
    is_paired, sides = example.kind in PAIRED, []
    for messages in filter(None, (example.messages, example.rejected)):
        try:
            rendering = Rendering(engine, messages, example.tools, settings.mask_prompt and not is_paired)
        except RenderError as error:
            return Measure(0, 0, 0, [refusal(error, engine, messages, example.tools)])
        exact = exact_mask(rendering, settings.train_on) if settings.train_on and not is_paired else None
        sides.append(Rendered(example, settings, engine, rendering.ids, rendering, exact))
    return _measured(rules, sides)


def _measured(rules: RowRules, sides: list[Rendered]) -> Measure:
    """A preference pair has two sides, and counts as its longer one."""
    limit, masked, rendering = rules.settings.limit, sides[0].masked, sides[0].conversation
    if masked:
        count, offset, trained = len(masked.ids), max(masked.trained.find(1), 0), masked.trained.count(1, 1, limit)
    else:
        count, offset = max(len(side.ids) for side in sides), rendering.offset if rendering else 0
        trained = max(min(count, limit) - max(offset, 1), 0)
    faults = [*dict.fromkeys(fault for side in sides for fault in rules.rendered(side)), *rules.length(count, trained)]
    if rendering is None:
        return Measure(count, offset, trained, faults, offset, None, masked)
    start = answer_start(rendering) if count > limit else None
    answer = 0 if start is None else rendering.boundary(start)[0]
    return Measure(count, offset, trained, faults, answer, rendering.ids, masked)


def measure_texts(rules: RowRules, examples: Collection[Example]) -> list[Measure]:
    """`measure` for many text rows, which are tokenized in one batch."""
    engine, settings = rules.engine, rules.settings
    assert engine
    batch = engine.encode_batch([example.text for example in examples], special=True)
    end, measures = engine.info.eos_id, []
    for index, example in enumerate(examples):
        ids = batch.row(index)
        if not ids or end is None:
            cause = "The tokenizer has no end token" if ids else "The text has no tokens"
            measures.append(Measure(0, 0, 0, [Fault("template-error", f"{cause}, so the trainer raises.")]))
            continue
        closing = [end] if ids[-1] != end else []
        count = len(ids) + len(closing)
        trained = min(count, settings.limit) - 1
        masked = Masked(ids + array("I", closing), bytearray(b"\1") * count) if settings.train_on else None
        faults = [
            *rules.rendered(Rendered(example, settings, engine, ids, None, masked)),
            *rules.length(count, trained),
        ]
        measures.append(Measure(count, 0, trained, faults, 0, ids, masked))
    return measures
