"""The rule about empty think blocks that the model would be trained to write."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.model.engine import Engine, RenderError, TokenizerInfo
from mlx_dataprep.rules.inputs import Rendered
from mlx_dataprep.rules.reasoning import closes
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.rules.template_probes import QUESTION, per_engine, turn

_SWITCH = "enable_thinking"


def _empty_blocks(text: str, tokenizer: TokenizerInfo) -> Iterator[re.Match[str]]:
    """The closing tag of each block that holds nothing."""
    for first, second in pairwise(tokenizer.think_pattern.finditer(text)):
        is_block = not closes(first[0], tokenizer) and closes(second[0], tokenizer)
        if is_block and not text[first.end() : second.start()].strip():
            yield second


@per_engine
def _reasoning_is_off(engine: Engine) -> bool:
    """Whether the prompt itself ends in an empty block. The model then never has to write one."""
    with suppress(RenderError):
        return any(_empty_blocks(engine.render([turn("user", QUESTION)], None, prompt=True), engine.info))
    return False


def _is_trained(row: Rendered, position: int) -> bool:
    assert row.conversation
    token = row.conversation.boundary(position)[0]
    return any(row.masked.trained[token : token + 1]) if row.masked else token >= row.conversation.offset


@rule(
    Reads.TEMPLATE,
    Level.WARNING,
    harm="The model learns to skip its reasoning, also where it is asked to reason.",
    hint="Give the answers reasoning, or choose a model that does not reason. Ignore this if it is meant to stop.",
    example={"messages": [*chat("Two and two?")["messages"], turn("assistant", "<think>\n\n</think>\n\nFour.")]},
)
def empty_reasoning(row: Rendered) -> Iterator[Fault]:
    """An empty think block among the trained tokens. Some templates add one to every answer without reasoning."""
    if not row.conversation:
        return
    info, text = row.engine.info, row.conversation.text
    closings = [closing.start() for closing in _empty_blocks(text, info)]
    if not any(_is_trained(row, start) for start in closings) or _reasoning_is_off(row.engine):
        return
    fault = Fault("empty-reasoning", "An empty think block is among the trained tokens.")
    if _SWITCH in (info.variables or ()):
        remedy = Remedy.safe(train_on=row.settings.train_on or "assistant", template_arg=(f"{_SWITCH}=false",))
        fault = fault.offering(remedy, hint="To train the mode without reasoning, use {}, and prompt it that way too.")
    yield fault
