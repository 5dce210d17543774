"""The exact mask of `--train-on`: which of a row's tokens are trained."""

import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, groupby, takewhile
from typing import Any

from mlx_dataprep.model.engine import Engine, RenderError, TokenizerInfo
from mlx_dataprep.model.locate import Piece, function_of, locate
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.model.token_positions import TokenPositions
from mlx_dataprep.model.values import shared_length
from mlx_dataprep.records import Message

_UNFINISHED = re.compile(r"[<\[][^\s<>\[\]]*\Z")


@dataclass
class Masked:
    """A row's ids and its exact mask."""

    ids: "array[int]"
    trained: bytearray  # 1 for each target
    added_stop: bool = False
    open_turns: list[int] = field(default_factory=list)  # the trained answers that no stop token ends


def is_trained(messages: list[Message], index: int, train_on: str) -> bool:
    """Whether `--train-on` and the message's weight select a message."""
    weight = messages[index].get("weight")
    if weight == 0 or (train_on == "last" and index < len(messages) - 1):
        return False
    return train_on == "all" or weight == 1 or messages[index]["role"] == "assistant"


def turns(rendering: Rendering, train_on: str, after: int = 0) -> Iterator[tuple[int, int, int]]:
    """The message, start and end of each trained span of text; under `all`, of every message's spans.

    A turn runs from the end of the header that generation would supply through its stop token. A template can print a
    tool's result between two parts of one message, so a message can have several. The first `after` messages are
    left out.
    """
    begun = set()
    for index, run in groupby(rendering.placed, lambda piece: piece.message):
        if index >= after and (train_on == "all" or is_trained(rendering.messages, index, train_on)):
            pieces = list(run)
            yield (
                index,
                pieces[0].start if index in begun else turn_start(rendering, index),
                _turn_end(rendering, pieces[-1]),
            )
            begun.add(index)


def exact_mask(rendering: Rendering, train_on: str, after: int = 0) -> Masked:
    """Mask a conversation. If the template ends the last answer with no stop token, one is added.

    `after` is the number of messages in a preference row's prompt, whose answers are context and never trained.
    """
    messages = rendering.messages
    masked = Masked(array("I", rendering.ids), bytearray([train_on == "all"]) * len(rendering.ids))
    stops = set(rendering.engine.info.stops.values())
    is_stopped: dict[int, bool] = {}
    for index, first, last in turns(rendering, train_on, after):
        start, end = rendering.boundary(first)[0], _token_end(rendering, last)
        masked.trained[start:end] = bytes([is_trained(messages, index, train_on)]) * (end - start)
        is_stopped[index] = end > start and masked.ids[end - 1] in stops
    answers = [index for index in is_stopped if messages[index]["role"] == "assistant"]
    masked.open_turns = [index for index in answers if is_trained(messages, index, train_on) and not is_stopped[index]]
    if len(messages) - 1 in masked.open_turns and (stop := _next_stop(rendering)) is not None:
        # What the template prints after the answer leads up to that token, so it is learned too.
        start = rendering.boundary(rendering.placed[-1].end)[0]
        masked.trained[start:] = b"\1" * (len(masked.ids) - start + 1)
        masked.ids.append(stop)
        masked.added_stop = True
        masked.open_turns.remove(len(messages) - 1)
    return masked


def turn_start(rendering: Rendering, index: int) -> int:
    """The first character of a message that the model itself would write. The message must have a placed piece."""
    first = (rendering.extent(index) or (0, 0))[0]
    if rendering.messages[index]["role"] != "assistant" or index == 0:
        return first
    previous = rendering.previous_end(first)
    template_text = rendering.text[previous:first]
    if template_text not in rendering.header_lengths:
        # The prompt must hold the piece that this text follows.
        before = rendering.piece_before(first)
        messages = rendering.conversation.excerpt(min(before.message, index - 1) if before else 0, index)
        try:
            header = _text_after(rendering.engine, messages, rendering.tools)
        except RenderError:
            return first
        rendering.header_lengths[template_text] = _header_length(header, template_text, rendering.engine.info)
    return previous + rendering.header_lengths[template_text]


def _header_length(header: str, template_text: str, info: TokenizerInfo) -> int:
    """How much of the text before an answer is the generation prompt, which may differ from it in small ways."""
    pattern = info.control_pattern
    pairs = zip(pattern.finditer(header), pattern.finditer(template_text), strict=False)
    anchors = [(a.end(), b.end()) for a, b in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)]
    own, start = anchors[-1] if anchors else (0, 0)
    shared = header[own : own + shared_length(header[own:], template_text[start:])]
    # Two different tags can begin alike.
    return start + len(shared if own + len(shared) == len(header) else _UNFINISHED.sub("", shared))


def _text_after(engine: Engine, messages: list[Message], tools: list[Any] | None) -> str:
    """The end of the generation prompt for these messages: what follows the last of the user's texts."""
    text = engine.render(messages, tools, prompt=True)
    return text[max((piece.end for piece in locate(engine, messages, tools, text, prompt=True)), default=0) :]


def _turn_end(rendering: Rendering, piece: Piece) -> int:
    """Where the turn whose last piece this is ends: after its stop token, if it has one."""
    info, text, last = rendering.engine.info, rendering.text, piece.end
    limit = rendering.next_start(last)
    if stop := info.stop_pattern.search(text, last, limit):
        return stop.end()
    if piece.part == "call":
        arguments = rendering.arguments_extent(piece.message)
        last = min(max(arguments[1] if arguments else 0, last), limit)
    # Some templates close earlier turns with a token that is no stop token.
    if closer := info.control_pattern.search(text, last, limit):
        return closer.end()
    return last + len(text[last:limit].partition("\n")[0]) if piece.part == "call" else last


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
        if stop := engine.info.stop_pattern.search(longer.text, end, longer.next_start(end)):
            return engine.info.stops[stop[0]]
    return next(iter(engine.info.stops.values()), None) if engine.info.eos_id is None else engine.info.eos_id


def segment_mask(engine: Engine, segments: list[tuple[str, bool]], train_on: str) -> Masked:
    """Mask a row of segments. They are the whole text, control tokens included, so nothing is added."""
    text = "".join(part for part, _ in segments)
    ids = engine.encode(text)
    ends = accumulate(len(part) for part, _ in segments)
    positions = TokenPositions(engine, text, ids)
    bounds = [0, *(positions.boundary(end)[0] for end in ends)]
    last = max((index for index, (_, label) in enumerate(segments) if label), default=-1)
    trained = bytearray(len(ids))
    for index, (_, label) in enumerate(segments):
        if label and (train_on != "last" or index == last):
            start, end = bounds[index], max(bounds[index : index + 2])
            trained[start:end] = b"\1" * (end - start)
    is_open = last >= 0 and set(engine.info.stops.values()).isdisjoint(ids[bounds[last] : bounds[last + 1]])
    return Masked(array("I", ids), trained, open_turns=[last] if is_open else [])
