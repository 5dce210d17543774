"""Rules about the mask: is the whole answer trained, with a stop token and none of the prompt?"""

from collections.abc import Iterator, Sequence

from mlx_dataprep.findings import Fault, Remedy, plural
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.model.exact_mask import Masked, turn_start
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.rules.inputs import Rendered
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_HELLO, _MASK_PROMPT = chat("Hi", "Hello"), {"mask_prompt": True}
_LAST, _ASSISTANT = Remedy.safe(train_on="last"), Remedy.safe(train_on="assistant")


def _with_prompt_masked(row: Rendered) -> Rendering | None:
    return row.under_stock_mask if row.settings.mask_prompt else None


@rule(
    Reads.TEMPLATE,
    Level.ERROR,
    harm="The model never learns how its answers begin.",
    hint="For an exact mask, use {}.",
    example=_HELLO,
    example_settings=_MASK_PROMPT,
    remedies=(_LAST, _ASSISTANT),
)
def answer_masked(row: Rendered) -> Iterator[Fault]:
    """A stock mask that covers the start of the answer."""
    if (rendering := _with_prompt_masked(row)) and (start := answer_start(rendering)) is not None:
        before, remainder = rendering.boundary(start)
        masked = rendering.ids[before : rendering.offset]
        if masked and _visible(rendering, masked) > _visible(rendering, remainder):
            yield Fault("answer-masked", "The stock mask covers the start of the answer.")


@rule(
    Reads.TEMPLATE,
    Level.ERROR,
    harm="The model learns to write the prompt, though --mask-prompt was asked for.",
    hint="For an exact mask, use {}.",
    example={"messages": [{"role": "system", "content": "Be brief, and be kind to everyone."}, *_HELLO["messages"]]},
    example_settings=_MASK_PROMPT,
    remedies=(_LAST, _ASSISTANT),
)
def prompt_trained(row: Rendered) -> Iterator[Fault]:
    """A stock mask that leaves some of the prompt trained."""
    if rendering := _with_prompt_masked(row):
        last = len(rendering.messages) - 1
        end = max((piece.end for piece in rendering.placed if piece.message < last), default=0)
        if _visible(rendering, rendering.ids[rendering.offset : rendering.boundary(end)[0]]):
            yield Fault("prompt-trained", "The stock mask leaves part of the prompt trained.")


@rule(
    Reads.TEMPLATE,
    Level.HARMLESS,
    harm="Little: the model is prompted slightly differently than it was trained.",
    hint="Nothing needs doing.",
    example=chat("Hi", "\nHello"),
    example_settings=_MASK_PROMPT,
)
def prompt_mismatch(row: Rendered) -> Iterator[Fault]:
    """A prompt whose tokens are not the start of the row's, though the whole answer is trained."""
    rendering = _with_prompt_masked(row)
    differs = rendering and rendering.prompt_ids != rendering.ids[: rendering.offset]
    if differs and not [*answer_masked(row), *prompt_trained(row)]:
        yield Fault("prompt-mismatch", "The prompt's tokens differ from the row's, but the whole answer is trained.")


@rule(
    Reads.TEMPLATE,
    Level.WARNING,
    harm="They cost time and memory, and teach nothing.",
    hint="Use --train-on assistant to learn every turn, or --turns each for one row per turn.",
    example=chat("Hi", "Hello", "How are you?", "Fine."),
    example_settings=_MASK_PROMPT,
    remedies=(_ASSISTANT,),
)
def untrained_turns(row: Rendered) -> Iterator[Fault]:
    """Assistant turns before the last one, under --mask-prompt."""
    if (rendering := _with_prompt_masked(row)) and not row.settings.turns_expanded:
        earlier = sum(message["role"] == "assistant" for message in rendering.messages[:-1])
        if earlier:
            yield Fault("untrained-turns", f"Only the last answer is trained, not {plural(earlier, 'earlier turn')}.")


@rule(
    Reads.TEMPLATE,
    Level.ERROR,
    harm="The model never learns to stop.",
    hint="Use --train-on last or --train-on assistant, which add the stop token.",
    example=_HELLO,
    remedies=(_ASSISTANT,),
)
def no_stop_token(row: Rendered) -> Iterator[Fault]:
    """An answer that no trained stop token follows. Under --train-on, an earlier answer without one is a warning."""
    if row.masked:
        yield from _open_turns(row.masked, len(row.example.messages) - 1 if row.conversation else None)
    elif rendering := row.under_stock_mask:
        extent = rendering.extent(len(rendering.messages) - 1)
        end = extent[1] if extent else rendering.previous_end(len(rendering.text))
        after = rendering.ids[max(rendering.boundary(end)[0], rendering.offset) :]
        if rendering.offset < len(rendering.ids) and set(row.engine.info.stops.values()).isdisjoint(after):
            yield _without_stop(row.engine.info)


def _without_stop(info: TokenizerInfo) -> Fault:
    fault = Fault("no-stop-token", "No trained stop token follows the answer.")
    if info.answer_end is None or info.answer_end in info.stops:
        return fault
    # An exact mask alone would add a stop token after that marker, and leave the marker to be printed.
    hint = f"Make the template's {info.answer_end} one, as turn-end-printed says, or use {{}}."
    return fault.offering(Remedy.unsafe(chat_template="plain"), hint=hint)


def _open_turns(masked: Masked, last: int | None) -> Iterator[Fault]:
    """Answers without a stop token under an exact mask. `last` is the last message, or None for segments."""
    if last in masked.open_turns:
        yield Fault(
            "no-stop-token", "The model has no stop token to add.", "Name one as eos_token_id in its config.json."
        )
    elif masked.open_turns and last is None:
        yield Fault("no-stop-token", "The last trained segment has no stop token.", "End its text with one.", soft=True)
    elif masked.open_turns:
        hint = "To train each as a last answer, which has one, use --turns each --train-on last."
        yield Fault("no-stop-token", "The template ends earlier answers with no stop token.", hint, soft=True)


def answer_start(rendering: Rendering) -> int | None:
    """The first character of the last turn that must be trained."""
    last = len(rendering.messages) - 1
    first = next((piece for piece in rendering.placed if piece.message == last), None)
    if first is None or first.part != "call":
        return first.start if first else None
    # The markup that opens a call is part of the answer. An empty reasoning block before it is not.
    start = turn_start(rendering, last)
    for tag in rendering.engine.info.think_pattern.finditer(rendering.text, rendering.previous_end(start), first.start):
        start = max(start, tag.end())
    return first.start - len(rendering.text[start : first.start].lstrip())


def _visible(rendering: Rendering, ids: Sequence[int]) -> int:
    return len("".join(rendering.engine.decode(ids).split())) if ids else 0
