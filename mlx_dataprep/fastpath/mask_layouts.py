"""How rows of one shape are cut at control tokens, so that their masks can be read off the parts' ids."""

from array import array
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from mlx_dataprep.fastpath.engine import FastEngine
from mlx_dataprep.fastpath.placeholders import PLACEHOLDER, number_of
from mlx_dataprep.fastpath.shapes import Shape, build_row, sample_tool, tool_count
from mlx_dataprep.fastpath.skeletons import Filler, Skeleton
from mlx_dataprep.model.engine import Encoded, RenderError
from mlx_dataprep.model.exact_mask import Masked, turns
from mlx_dataprep.model.locate import function_of
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.model.values import leaves, shared_length
from mlx_dataprep.rules.mask import answer_start
from mlx_dataprep.rules.template import prints_tool

# A key that rows with the same verdict share, or None if only a full rendering can tell. Then the row's number of
# tokens, its offset, its number of targets and its exact mask.
MaskReading = tuple[bytes | None, int, int, int, Masked | None]
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "QRSTUVWXYZ")


class TemplatePlace(NamedTuple):
    """A place in the template's own text: a part, and the ids of the text before the place in that part."""

    part: int
    before: "array[int]"

    def token(self, batch: Encoded, at: int) -> int:
        """How many tokens lie wholly before the place, in the row whose first part is text number `at`."""
        ids, bounds = batch
        start = bounds[at + self.part]
        own = ids[start : start + len(self.before)]
        return start - bounds[at] + (len(own) if own == self.before else shared_length(self.before, own))


@dataclass
class StockLayout:
    """The parts are the head that a row and its prompt share, its tail, and the prompt's tail unless constant."""

    filler: Filler
    answer: TemplatePlace | None  # where the last answer starts
    prompt: "array[int] | None"  # the ids of the prompt's constant tail
    is_masked: bool
    is_prefix: bool

    def read(self, batch: Encoded, at: int) -> MaskReading:
        """Read the row whose first part is text number `at` of the batch."""
        ids, bounds = batch
        start, cut, end = bounds[at : at + 3]
        prompt = ids[end : bounds[at + 3]] if self.prompt is None else self.prompt
        after = cut + len(prompt)
        if self.is_prefix and ids[cut:after] == prompt:
            key: bytes | None = b""
        else:
            key = None if self.prompt is None else ids[cut : min(after + (not self.is_prefix), end)].tobytes()
        offset = after - start if self.is_masked else 0
        return key, end - start, offset, end - start - (offset or 1), None


@dataclass
class ExactLayout:
    """A part starts at the control token before each trained turn, and at that turn's stop token."""

    filler: Filler
    answer: TemplatePlace | None  # where the last answer starts
    spans: list[tuple[TemplatePlace, int]]  # where each trained turn starts, and its stop token's part
    trains_all: bool

    def read(self, batch: Encoded, at: int) -> MaskReading:
        """Read the row whose first part is text number `at` of the batch."""
        ids, bounds = batch
        first, last = bounds[at], bounds[at + self.filler.part_count]
        trained = bytearray(b"\1") * (last - first) if self.trains_all else bytearray(last - first)
        for opening, closing in self.spans:
            start, end = opening.token(batch, at), bounds[at + closing] + 1 - first
            trained[start:end] = b"\1" * (end - start)
        return b"", last - first, trained.find(1), trained.count(1, 1), Masked(ids[first:last], trained)


MaskLayout = StockLayout | ExactLayout


def mask_layout(engine: FastEngine, shape: Shape, train_on: str | None, mask_prompt: bool) -> MaskLayout | None:
    """The layout for a shape, or None if its rows must be rendered and judged one by one."""
    sample_value = partial(_sample_value, tool_count(shape))
    messages, tools = build_row(shape, _sample_text, sample_value)
    skeletons, info = engine.skeletons(tools is not None), engine.info
    whole = skeletons.get(shape, False) if skeletons and messages[-1]["role"] == "assistant" else None
    # Whether a stop token that is no cut forms at all depends on the text before it.
    if not skeletons or not whole or any(stop in whole.traced for stop in info.stops.keys() - info.cuts.keys()):
        return None
    try:
        sample = Rendering(engine, messages, tools, mask_prompt=False)
    except RenderError:
        return None
    positions = _traced_positions(whole, sample.text, sample_value)
    if positions is None or not _prints_everything_in_place(sample):
        return None
    answer = None if (start := answer_start(sample)) is None else positions.get(start)
    if train_on:
        return _exact_layout(engine, whole, answer, sample, positions, train_on)
    prompt = skeletons.get(shape[:-1], True) if mask_prompt else whole
    return _stock_layout(engine, whole, answer, prompt, mask_prompt) if prompt else None


def _sample_text(number: int) -> str:
    """The quotation marks show whether it is printed as JSON. It has no digit, which could pass for an argument."""
    return f'text"{str(number).translate(_DIGITS_AS_LETTERS)}"'


def _sample_value(tools: int, number: int) -> dict[str, Any]:
    mark = str(number).translate(_DIGITS_AS_LETTERS)
    return sample_tool(mark) if number < tools else {"key": f"value{mark}."}


def _traced_positions(skeleton: Skeleton, text: str, sample_value: Callable[[int], Any]) -> dict[int, int] | None:
    """For each position of the sample's rendering that is not inside a text, the same place in the skeleton."""
    positions: dict[int, int] = {}
    traced, filled, end = skeleton.traced, "", 0
    for match in [*PLACEHOLDER.finditer(traced), None]:
        start = match.start() if match else len(traced)
        positions |= dict(enumerate(range(end, start + 1), len(filled)))
        filled += traced[end:start]
        if match:
            number, end = number_of(match), match.end()
            if printed := skeleton.printed.get(number):
                filled += printed.format((sample_value if printed.is_value else _sample_text)(printed.source))
            else:
                filled += _sample_text(number)
    return positions if filled == text else None


def _prints_everything_in_place(sample: Rendering) -> bool:
    """Whether all that the rules look for in a rendering is found for any row of this shape, or for none.

    Otherwise they would search for it, and what a search finds depends on the row's words.
    """
    if any(piece.is_searched for piece in sample.pieces):
        return False
    calls = [call for message in sample.messages for call in message.get("tool_calls") or ()]
    for call, name in zip(calls, (piece for piece in sample.pieces if piece.part == "call"), strict=True):
        region = sample.text[sample.previous_end(name.start) : sample.next_start(name.end)]
        values = leaves(function_of(call).get("arguments"), numbers=True)
        if name.start >= 0 and not all(value in region for value in values):
            return False
    return all(prints_tool(tool, sample.template_text) for tool in sample.tools or ())


def _place(engine: FastEngine, traced: str, edges: list[int], position: int | None) -> TemplatePlace | None:
    """The place of a position in a skeleton that is cut at `edges`. None if a text comes before it in its part."""
    part = bisect_right(edges, position or 0) - 1
    if position is None or PLACEHOLDER.search(traced, edges[part], position):
        return None
    return TemplatePlace(part, engine.encode_batch([traced[edges[part] : position]]).ids)


def _stock_layout(
    engine: FastEngine, whole: Skeleton, answer: int | None, prompt: Skeleton, mask_prompt: bool
) -> StockLayout:
    shared = shared_length(whole.traced, prompt.traced)
    own, other = ({match.span() for match in engine.info.cut_pattern.finditer(s.traced)} for s in (whole, prompt))
    cut = max((start for start, end in own & other if end <= shared), default=0)
    rest = prompt.traced[cut:] if mask_prompt else ""
    parts = [whole.traced[:cut], whole.traced[cut:], *([rest] if PLACEHOLDER.search(rest) else [])]
    constant = None if len(parts) > 2 else engine.encode_batch([rest]).ids
    filler = Filler(parts, whole.conditions | prompt.conditions, whole.printed | prompt.printed)
    place = _place(engine, whole.traced, [0, cut], answer)
    return StockLayout(filler, place, constant, mask_prompt, is_prefix=whole.traced.startswith(rest, cut))


def _exact_layout(
    engine: FastEngine, whole: Skeleton, answer: int | None, sample: Rendering, positions: dict[int, int], train_on: str
) -> ExactLayout | None:
    """None unless each trained turn starts in the template's own text, and ends with a stop token."""
    info, text = engine.info, whole.traced
    if train_on == "all" and any(message.get("weight") == 0 for message in sample.messages):
        return None
    cuts = list(info.cut_pattern.finditer(text))
    starts, stops = (
        [0, *(cut.start() for cut in cuts)],
        {cut.end(): cut.start() for cut in cuts if cut[0] in info.stops},
    )
    bounds = []
    for index, first, last in turns(sample, "assistant" if train_on == "all" else train_on):
        start, end = positions.get(first), positions.get(last)
        if start is None or end is None or end not in stops:
            return None
        bounds.append((index, starts[bisect_right(starts, start) - 1], start, stops[end]))
    if not bounds or bounds[-1][0] != len(sample.messages) - 1:
        return None
    edges = sorted({0, *(edge for _, anchor, _, stop in bounds for edge in (anchor, stop))})
    spans = []
    for _, _, start, stop in bounds:
        if not (place := _place(engine, text, edges, start)):
            return None
        spans.append((place, edges.index(stop)))
    filler = Filler([text[start:end] for start, end in pairwise([*edges, len(text)])], whole.conditions, whole.printed)
    return ExactLayout(filler, _place(engine, text, edges, answer), spans, trains_all=train_on == "all")
