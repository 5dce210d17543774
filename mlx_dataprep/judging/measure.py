"""Renders and tokenizes an example, and applies the rules that read the result."""

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.native import prompt_length
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.exact_mask import Masked, exact_mask, segment_mask
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.model.values import shared_length
from mlx_dataprep.records import PAIRED, Example, Kind
from mlx_dataprep.rules.inputs import Rendered
from mlx_dataprep.rules.mask import answer_start
from mlx_dataprep.rules.template import refusal


class SideFigures(NamedTuple):
    """The numbers of a preference pair or a KTO row, whose one sequence counts as the chosen one. 0 for other rows."""

    chosen_tokens: int = 0
    rejected_tokens: int = 0
    rejected_trained: int = 0  # targets within the limit
    shared_tokens: int = 0  # the untrained tokens with which both sides of a pair begin


class Measure(NamedTuple):
    tokens: int  # before the trainer cuts the row, and of a pair's longer side; 0 if it could not be rendered
    offset: int
    trained: int  # targets within the limit
    faults: Sequence[Fault]
    answer: int = 0  # the token at which the last answer starts, for a row over the limit
    ids: Sequence[int] | None = None  # as mlx-lm makes them; the fast path keeps them only on request
    masked: Masked | None = None  # under an exact mask
    rejected: Masked | None = None  # of a pair, whose chosen side the other fields describe
    sides: SideFigures | None = None


UNMEASURED = Measure(0, 0, 0, ())


def measure(rules: RowRules, example: Example) -> Measure:
    """Count an example's tokens and find its mask, with `rules.engine`."""
    engine, settings = rules.engine, rules.settings
    if example.kind is Kind.TEXT and engine:
        return measure_texts(rules, [example])[0]
    if example.kind is Kind.SEGMENTS and engine:
        masked = segment_mask(engine, example.segments, settings.train_on or "assistant")
        return _measured(rules, Rendered(example, settings, engine, masked.ids, None, masked))
    if not engine or not engine.info.has_template:
        return UNMEASURED
    is_paired, sides = example.kind in PAIRED, []
    for messages in filter(None, (example.messages, example.rejected)):
        try:
            rendering = Rendering(engine, messages, example.tools, settings.mask_prompt and not is_paired)
        except RenderError as error:
            return Measure(0, 0, 0, [refusal(error, engine, messages, example.tools)])
        if is_paired:
            exact: Masked | None = exact_mask(rendering, "assistant", prompt_length(example))
        else:
            exact = exact_mask(rendering, settings.train_on) if settings.train_on else None
        sides.append(Rendered(example, settings, engine, rendering.ids, rendering, exact))
    return _measured_sides(rules, sides) if is_paired else _measured(rules, sides[0])


def _measured(rules: RowRules, row: Rendered) -> Measure:
    result = _counted(row)
    return result._replace(faults=[*rules.rendered(row), *rules.length(result.tokens, result.trained)])


def _measured_sides(rules: RowRules, sides: list[Rendered]) -> Measure:
    """A preference row. Each side is judged, and the row is as long as its longer one."""
    results = list(map(_counted, sides))
    chosen, longer = results[0], max(results, key=lambda each: each.tokens)
    faults = [fault for side in sides for fault in rules.rendered(side)]
    faults += rules.length(longer.tokens, min(each.trained for each in results), is_paired=True)
    result = chosen._replace(tokens=longer.tokens, answer=longer.answer, faults=list(dict.fromkeys(faults)))
    if len(results) == 1:
        return result._replace(sides=SideFigures(chosen.tokens))
    rejected = results[1]
    shared = min(shared_length(sides[0].ids, sides[1].ids), chosen.offset, rejected.offset)
    figures = SideFigures(chosen.tokens, rejected.tokens, rejected.trained, shared)
    return result._replace(rejected=rejected.masked, sides=figures)


def _counted(row: Rendered) -> Measure:
    """One sequence's numbers, without its faults."""
    limit, masked, rendering = row.settings.limit, row.masked, row.conversation
    if masked:
        count, offset, trained = len(masked.ids), max(masked.trained.find(1), 0), masked.trained.count(1, 1, limit)
    else:
        count, offset = len(row.ids), rendering.offset if rendering else 0
        trained = max(min(count, limit) - max(offset, 1), 0)
    if rendering is None:
        return Measure(count, offset, trained, (), offset, None, masked)
    start = answer_start(rendering) if count > limit else None
    answer = 0 if start is None else rendering.boundary(start)[0]
    return Measure(count, offset, trained, (), answer, rendering.ids, masked)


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
