"""The exact mask: which tokens of a row are targets."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

from mlx_dataprep.model.engine import Engine, Facts, RenderError
from mlx_dataprep.model.layout import function_of, locate
from mlx_dataprep.model.rendering import Rendering, shared_length
from mlx_dataprep.records import Message

_UNFINISHED = re.compile(r"[<\[][^\s<>\[\]]*\Z")


@dataclass
class Masked:
    ids: list[int]
    trained: bytearray  # 1 for each target
    added_stop: bool = False


def is_trained(messages: list[Message], index: int, train_on: str) -> bool:
    weight = messages[index].get("weight")
    if weight == 0 or (train_on == "last" and index < len(messages) - 1):
        return False
    return train_on == "all" or weight == 1 or messages[index]["role"] == "assistant"


def exact_mask(rendering: Rendering, train_on: str) -> Masked:
    """A turn runs from the end of the header that generation would supply through its stop token."""
    ids, messages = list(rendering.ids), rendering.messages
    everything = train_on == "all"
    trained = bytearray([everything]) * len(ids)
    for index in range(len(messages)):
        wanted = is_trained(messages, index, train_on)
        if wanted != everything and (extent := rendering.extent(index)):
            start = rendering.boundary(turn_start(rendering, index))[0]
            end = _token_end(rendering, _turn_end(rendering, index, extent[1]))
            trained[start:end] = bytes([wanted]) * (end - start)
    last = len(messages) - 1
    extent = rendering.extent(last)
    stop = None
    if extent and messages[last]["role"] == "assistant" and is_trained(messages, last, train_on):
        stop = None if rendering.engine.facts.stop_pattern.search(rendering.text, extent[1]) else _next_stop(rendering)
        if stop is not None:
            # What the template prints after the answer leads up to that token, so it is learned too.
            start = rendering.boundary(extent[1])[0]
            trained[start:] = b"\1" * (len(ids) - start + 1)
            ids.append(stop)
    return Masked(ids, trained, stop is not None)


def turn_start(rendering: Rendering, index: int) -> int:
    """The first character that the model itself would write. The message must have a surviving piece."""
    first = (rendering.extent(index) or (0, 0))[0]
    if rendering.messages[index]["role"] != "assistant" or index == 0:
        return first
    previous = rendering.previous_end(first)
    try:
        header = _text_after(rendering.engine, rendering.messages[:index], rendering.tools)
    except RenderError:
        return first
    return previous + _header_length(header, rendering.text[previous:first], rendering.engine.facts)


def _header_length(header: str, glue: str, facts: Facts) -> int:
    """How much of the text before an answer is the generation prompt, which may differ from it in small ways."""
    pattern = facts.control_pattern
    pairs = zip(pattern.finditer(header), pattern.finditer(glue), strict=False)
    anchors = [(a.end(), b.end()) for a, b in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)]
    own, start = anchors[-1] if anchors else (0, 0)
    shared = header[own : own + shared_length(header[own:], glue[start:])]
    # Two different tags can begin alike.
    return start + len(shared if own + len(shared) == len(header) else _UNFINISHED.sub("", shared))


def _text_after(engine: Engine, messages: list[Message], tools: list[Any] | None) -> str:
    """What a prompt has after the last of the user's texts."""
    text = engine.render(messages, tools, prompt=True)
    return text[max((piece.end for piece in locate(engine, messages, tools, text, prompt=True)), default=0) :]


def _turn_end(rendering: Rendering, index: int, last: int) -> int:
    facts, limit = rendering.engine.facts, rendering.next_start(last)
    if stop := facts.stop_pattern.search(rendering.text, last, limit):
        return stop.end()
    # Some templates close earlier turns with a token that is no stop token. A call's arguments come before it.
    closers = list(facts.control_pattern.finditer(rendering.text, last, limit))
    if rendering.messages[index].get("tool_calls"):
        return closers[-1].start() if closers else limit
    return closers[0].end() if closers else last


def _token_end(rendering: Rendering, position: int) -> int:
    count, remainder = rendering.boundary(position)
    return min(count + len(remainder), len(rendering.ids))


def _next_stop(rendering: Rendering) -> int | None:
    """The stop token that would close the last turn if the conversation went on."""
    engine, messages = rendering.engine, rendering.messages
    reply: Message = {"role": "user", "content": "?"}
    if calls := messages[-1].get("tool_calls"):
        reply = {"role": "tool", "content": "?", "name": function_of(calls[-1])["name"]}
        reply["tool_call_id"] = calls[-1].get("id")
    with suppress(RenderError):
        longer = Rendering(engine, [*messages, reply], rendering.tools, mask_prompt=False)
        end = (longer.extent(len(messages) - 1) or (0, len(longer.text)))[1]
        if stop := engine.facts.stop_pattern.search(longer.text, end, longer.next_start(end)):
            return engine.facts.stops[stop[0]]
    return engine.facts.eos_id


def segment_mask(engine: Engine, segments: list[tuple[str, bool]], train_on: str) -> Masked:
    """Segments are the whole text, control tokens included, so nothing is added to them."""
    text = "".join(part for part, _ in segments)
    ids = engine.encode(text)
    ends = accumulate(len(part) for part, _ in segments)
    bounds = [0, *(shared_length(engine.encode(text[:end]), ids) for end in ends)]
    last = max((index for index, (_, label) in enumerate(segments) if label), default=-1)
    trained = bytearray(len(ids))
    for index, (_, label) in enumerate(segments):
        if label and (train_on != "last" or index == last):
            start, end = bounds[index], max(bounds[index : index + 2])
            trained[start:end] = b"\1" * (end - start)
    return Masked(ids, trained)
