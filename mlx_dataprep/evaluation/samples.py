"""Makes the prompts that every model answers, each with its reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

from mlx_dataprep.errors import UsageError
from mlx_dataprep.evaluation.calls import Call, read_calls, reference_calls
from mlx_dataprep.evaluation.held_out import HeldOut, is_good, spread
from mlx_dataprep.evaluation.row_content import plain_content
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.exact_mask import exact_mask, is_trained, segment_mask
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.records import Example, Json, Kind, Message

_INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True)
class Prompt:
    """One thing to ask each model: a conversation up to an assistant turn, or the start of a text."""

    row: int
    ids: list[int]
    reference_ids: list[int]
    reference: str  # what the model should write, in the template's own form and without the stop token
    expected: str  # the same as the user wrote it, without reasoning or calls
    messages: list[Message] = field(default_factory=list)
    tools: list[Json] | None = None
    calls: list[Call] = field(default_factory=list)  # the expected calls, if they can be judged
    unreadable_calls: bool = False  # a call is expected, but not even the reference's can be parsed
    open_ended: bool = False  # a text row, which has no one right continuation
    turn: int | None = None  # the number of messages before the answer, unless it is the row's last

    def fits(self, max_tokens: int) -> bool:
        """Whether the reference and its stop token are within the limit."""
        return len(self.reference_ids) < max_tokens


def choose_prompts(held_out: HeldOut, engine: ReferenceEngine, count: int) -> list[Prompt]:
    """The prompts of `count` rows from all over the file. Every run takes the same ones."""
    wanted = set(spread(held_out.rows, count))
    prompts: list[Prompt] = []
    for row, example in zip(range(max(wanted, default=-1) + 1), held_out.examples(), strict=False):
        if row in wanted and is_good(example):
            found = _turn_prompts if example.messages else _text_prompts
            prompts += found(row, example, engine, held_out.settings.limit)
    return [prompt for prompt in prompts if 0 < len(prompt.ids) < held_out.settings.limit]


def with_examples(prompt: Prompt, examples: Sequence[Example], engine: ReferenceEngine) -> list[int]:
    """A prompt's ids with these rows as earlier turns, after its system message."""
    start = next((n for n, message in enumerate(prompt.messages) if message["role"] not in _INSTRUCTIONS), 0)
    shots = [message for each in examples for message in each.messages if message["role"] not in _INSTRUCTIONS]
    try:
        return engine.tokenize([*prompt.messages[:start], *shots, *prompt.messages[start:]], prompt.tools, prompt=True)
    except RenderError as error:
        raise UsageError(f"The template refuses training rows as earlier turns ({error}). Remove --few-shot.") from None


def without_reasoning(text: str, engine: ReferenceEngine) -> str:
    for closing in (*engine.info.think_tags[-1:], "</think>"):
        text = text.rpartition(closing)[2]
    return text.strip()


def _turn_prompts(row: int, example: Example, engine: ReferenceEngine, _limit: int) -> Iterator[Prompt]:
    """Ask for the last answer, and for the first call if that comes earlier."""
    messages, tools = example.messages, example.tools
    answers = [
        index
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and is_trained(messages, index, "assistant")
    ]
    calling = [index for index in answers if messages[index].get("tool_calls")]
    for index in sorted({*calling[:1], *answers[-1:]}):
        try:
            ids = engine.tokenize(messages[:index], tools, prompt=True)
            masked = exact_mask(Rendering(engine, messages[: index + 1], tools, mask_prompt=False), "last")
        except RenderError:  # some templates accept only whole conversations
            continue
        reference_ids, reference = _until_stop(list(compress(masked.ids, masked.trained)), engine)
        expected, answer = reference_calls(messages[index]), without_reasoning(reference, engine)
        parsed = read_calls(answer, engine.tokenizer, tools, answer) if expected else []
        readable = {call.name for call in parsed} == {call.name for call in expected}
        yield Prompt(
            row,
            ids,
            reference_ids,
            reference,
            without_reasoning(plain_content(messages[index]), engine),
            messages[:index],
            tools,
            parsed if readable else [],
            unreadable_calls=not readable,
            turn=None if index == answers[-1] else index,
        )


def _text_prompts(row: int, example: Example, engine: ReferenceEngine, limit: int) -> Iterator[Prompt]:
    """Ask for the second half of a text, or for the last labelled segment."""
    if example.kind is Kind.TEXT:
        ids = list(engine.encode_batch([example.text], special=True).row(0))[:limit]
        start, end = (len(ids) + 1) // 2, len(ids)
    else:
        masked = segment_mask(engine, example.segments, "last")
        ids, start, end = list(masked.ids), max(masked.trained.find(1), 0), masked.trained.rfind(1) + 1
    reference_ids, reference = _until_stop(ids[start:end], engine)
    expected = without_reasoning(reference, engine)
    yield Prompt(row, ids[:start], reference_ids, reference, expected, open_ended=example.kind is Kind.TEXT)


def _until_stop(ids: list[int], engine: ReferenceEngine) -> tuple[list[int], str]:
    stops = set(engine.info.stops.values())
    while ids and ids[-1] in stops:
        ids = ids[:-1]
    return ids, engine.decode(ids)
