"""The rows that a proof asks about, and what a runtime answers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.errors import SourceError
from mlx_dataprep.evaluation.held_out import HeldOut, is_good
from mlx_dataprep.evaluation.samples import choose_prompts
from mlx_dataprep.findings import place
from mlx_dataprep.records import Json, Kind, Message
from mlx_dataprep.shipping.chat import ChatSetup

LISTED = 100  # the likeliest tokens that a runtime reports at each position
_FIRST, _LAST = 16, 8  # the tokens of a long answer that are read


class AnswerToken(NamedTuple):
    """A token of an answer. It is predicted from the ids before `at`."""

    at: int
    is_whole: bool  # False for a part of a character, whose probability llama-server does not report
    is_end: bool  # the stop token after the answer


@dataclass(frozen=True)
class ProofRow:
    place: str  # file:line
    messages: list[Message]  # the chat up to the answer; empty for a text
    tools: list[Json] | None
    ids: list[int]  # the prompt, the row's answer and its stop token
    positions: list[AnswerToken]


class LogProbs(NamedTuple):
    """One model's log-probabilities, with a row for each position of each `ProofRow`."""

    ids: NDArray[np.int64]  # the likeliest tokens, best first
    logprobs: NDArray[np.float64]
    answer: NDArray[np.float64]  # of the token that the row has there

    @classmethod
    def of(cls, positions: Iterable[tuple[Iterable[int], Iterable[float | None], float | None]]) -> "LogProbs":
        ids, logprobs, answer = zip(*positions, strict=True)
        return cls(np.array(ids, np.int64), np.array(logprobs, np.float64), np.array(answer, np.float64))

    @property
    def is_finite(self) -> bool:
        return not (np.isnan(self.logprobs).any() or np.isnan(self.answer).any())


class Runtime(Protocol):
    """A shipped model, as its users' program loads it."""

    @property
    def respells_tools(self) -> bool:
        """Whether it parses tools and calls, and hands its template a version of its own."""

    def prompt(self, messages: list[Message], tools: list[Json] | None) -> tuple[str, list[int]]:
        """The prompt for a chat, and its tokens. Raises `RenderError` if the template refuses."""

    def encode(self, text: str) -> list[int]:
        """A text's tokens, with none added."""

    def stops_at(self, token: int) -> bool: ...

    def read(self, rows: list[ProofRow]) -> LogProbs: ...


def choose_rows(held_out: HeldOut, chat: ChatSetup, count: int) -> list[ProofRow]:
    rows = []
    if held_out.kind is Kind.KTO:  # only its good rows have an answer to follow
        held_out = held_out.take([row for row, example in enumerate(held_out.examples()) if is_good(example)])
    for prompt in choose_prompts(held_out, chat.engine, count):
        end = list(chat.stops.values())[:1] if prompt.messages else []
        whole = [*prompt.ids, *prompt.reference_ids, *end]
        ids = whole[: held_out.settings.limit]
        indexes = range(len(prompt.ids), len(ids))
        positions = [
            AnswerToken(index, "\ufffd" not in chat.engine.decode([ids[index]]), bool(end) and index == len(whole) - 1)
            for index in sorted({*indexes[:_FIRST], *indexes[-_LAST:]})
        ]
        if positions:
            rows.append(ProofRow(place(*held_out.place(prompt.row)), prompt.messages, prompt.tools, ids, positions))
    if not rows:
        raise SourceError("No held-out row has an answer to compare the models on. Name other rows with --data.")
    return rows
