"""Turns what a model wrote, here or elsewhere, into the stored answer that scorers read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mlx_dataprep.evaluation import calls as tool_calls
from mlx_dataprep.evaluation.calls import TAG, Call, CallVerdict
from mlx_dataprep.evaluation.samples import Prompt, without_reasoning
from mlx_dataprep.model.chat_template import turn_ends
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.records import Json

_LOOP_TOKENS = 24  # a shorter repeat may be a rule or a row of zeros
_LONGEST_PERIOD = 512


class Reply(NamedTuple):
    """An answer from elsewhere, as an API gives it."""

    text: str
    stopped: bool = True
    tool_calls: Sequence[Any] = ()


@dataclass(frozen=True)
class StoredAnswer:
    text: str  # as it was written, without the stop token
    said: str  # without reasoning, and without the tags that the template puts around an answer
    tokens: int
    stopped: bool | None  # None for a text row, which need not end
    cut_off: bool  # it met --max-tokens, and so would the reference, so it cannot be judged
    repeats: bool
    prints_turn_end: bool  # it has the template's end of a turn as text, which stops nothing
    calls: list[Call]
    tries_to_call: bool
    exact_match: bool | None
    call: CallVerdict | None  # None where no call is due

    def to_json(self) -> Json:
        names = ("text", "tokens", "stopped", "repeats", "exact_match", "call", "cut_off", "prints_turn_end")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class AnswerReader:
    engine: ReferenceEngine
    max_tokens: int

    def written(self, prompt: Prompt, ids: list[int], stopped: bool) -> StoredAnswer:
        """Read what a model wrote under this template. `ids` has no stop token."""
        text = self.engine.decode(ids)
        visible, reference = without_reasoning(text, self.engine), without_reasoning(prompt.reference, self.engine)
        calls = tool_calls.read_calls(visible, self.engine.tokenizer, prompt.tools, reference) if prompt.calls else []
        return self._stored(prompt, text, ids, stopped, calls)

    def replied(self, prompt: Prompt, reply: Reply) -> StoredAnswer:
        """Read an answer from elsewhere. Its calls may be structured, in this template's form, or plain JSON."""
        visible = without_reasoning(reply.text, self.engine)
        calls = tool_calls.reference_calls(
            {"tool_calls": [each for each in reply.tool_calls if isinstance(each, dict)]}
        )
        if prompt.calls and not calls:
            calls = tool_calls.read_calls(visible, self.engine.tokenizer, prompt.tools, "")
            calls = calls or tool_calls.plain_calls(visible, prompt.tools)
        text = reply.text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        return self._stored(prompt, text, self.engine.encode(text), reply.stopped, calls)

    def _stored(self, prompt: Prompt, text: str, ids: list[int], stopped: bool, calls: list[Call]) -> StoredAnswer:
        visible, reference = without_reasoning(text, self.engine), without_reasoning(prompt.reference, self.engine)
        prints_end = any(end in text and end not in prompt.expected for end in self._turn_ends)
        said = self._unwrapped(visible, reference, prompt.expected)
        cut_off = not (stopped or prompt.open_ended or prompt.fits(self.max_tokens))
        is_same = visible == reference or (
            tool_calls.same_calls(calls, prompt.calls) if prompt.calls else said == prompt.expected != ""
        )
        is_judged = not (cut_off or prompt.open_ended)
        return StoredAnswer(
            text=text,
            said=said,
            tokens=len(ids),
            stopped=None if prompt.open_ended else stopped,
            cut_off=cut_off,
            repeats=loops(ids) and not loops(prompt.reference_ids),
            prints_turn_end=prints_end,
            calls=calls,
            tries_to_call=bool(
                calls or (prompt.tools and tool_calls.tries_to_call(visible, self.engine.tokenizer, prompt.tools))
            ),
            exact_match=stopped and is_same and not prints_end if is_judged else None,
            call=tool_calls.judge_calls(calls, prompt.calls, prompt.tools) if prompt.calls and is_judged else None,
        )

    def _unwrapped(self, visible: str, reference: str, expected: str) -> str:
        """Take off what the template put around the reference's content, but never the end of a turn."""
        before, found, after = reference.rpartition(expected) if expected else ("", "", "")
        if not found:
            return visible
        if tags := list(TAG.finditer(before)):
            visible = visible.rpartition(before[tags[-1].start() :].strip())[2]
        return (
            visible if any(end in after for end in self._turn_ends) else visible.removesuffix(after.strip())
        ).strip()

    @cached_property
    def _turn_ends(self) -> list[str]:
        """What ends a turn in the template's text: a token, or else a tag that the vocabulary lacks."""
        if not self.engine.info.has_template:
            return []
        return list(turn_ends(self.engine.tokenizer)) or TAG.findall(self._after_an_answer())[:1]

    def _after_an_answer(self) -> str:
        with suppress(RenderError):
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "Zq7"}]
            return self.engine.render(turns, None).rpartition("Zq7")[2]
        return ""


def fault_of(prompt: Prompt, answer: StoredAnswer) -> str | None:
    """What makes an answer useless whatever it says, in words that follow "The answer"."""
    if answer.prints_turn_end:
        return "prints its turn end"
    if answer.repeats:
        return "repeats itself"
    if is_empty(prompt, answer):
        return "is empty"
    return "does not stop" if answer.stopped is False and not answer.cut_off else None


def is_empty(prompt: Prompt, answer: StoredAnswer) -> bool:
    is_due = bool(prompt.expected or prompt.calls or prompt.unreadable_calls)
    return is_due and not (answer.said or answer.calls or answer.cut_off)


def loops(ids: Sequence[int]) -> bool:
    """Whether some run of tokens comes three or more times in a row, over at least `_LOOP_TOKENS` tokens."""
    tokens = np.array(ids)
    for period in range(1, min(len(tokens) // 3, _LONGEST_PERIOD) + 1):
        same = (tokens[period:] == tokens[:-period]).tobytes()
        if b"\1" * max(2 * period, _LOOP_TOKENS - period) in same:
            return True
    return False
