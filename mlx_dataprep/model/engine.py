"""The interface to a tokenizer and its template, which the reference engine and the fast ones implement."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from mlx_dataprep.records import Message

REFERENCE = "reference"
THINK_TAG = r"</?(?:\w+[:_])?(?:think|thinking|thought|reasoning)>|\[/?THINK\]"


class RenderError(Exception):
    """The template refuses this row. That is a finding, never a failure of the command."""


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of some strings; without any it never matches."""
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


@dataclass(frozen=True)
class TokenizerInfo:
    """Facts about a tokenizer and its template. They are cached, so that using them loads nothing."""

    has_template: bool
    template_sha256: str | None
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    stops: dict[str, int]  # the tokens that end generation
    controls: list[str]  # strings that become a control token wherever they stand
    cuts: dict[str, int]  # tokens before which a text can be cut without changing any id
    think_tags: list[str]  # the opening and the closing one, where mlx-lm knows them
    needles: list[str]  # the tags and switches that the template looks for in messages
    date_format: str | None
    unknown_id: int | None
    lossy: str  # an RE2 pattern that matches every text of which the tokenizer may lose something
    variables: list[str] | None  # the names that the template reads; None if it is not Jinja
    answer_end: str | None = None  # the control token or marker with which the template ends an answer
    template_tokens: dict[str, int] = field(default_factory=dict)  # the control tokens of a plain chat
    missing_tokens: list[str] = field(default_factory=list)  # a --chat-template's markers that are not tokens here
    untrained_tokens: list[str] = field(default_factory=list)  # of `template_tokens`; only `Tokenizers` reads weights

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.controls))

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.stops))

    @cached_property
    def cut_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.cuts))

    @cached_property
    def cut_ids(self) -> frozenset[int]:
        return frozenset(self.cuts.values())

    @cached_property
    def think_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join([*map(re.escape, self.think_tags), THINK_TAG]))

    @cached_property
    def tag_pattern(self) -> re.Pattern[str]:
        """Matches the tags and switches in a message, which are markup for the template and not the user's words.

        Every alternative starts with a literal, which makes the search several times faster.
        """
        # A switch such as /think is one only as a word of its own, and not within a path.
        needles = [
            rf"/(?<![\w/]/){re.escape(needle[1:])}(?![\w/])" if needle[0] == "/" else re.escape(needle)
            for needle in sorted(self.needles, key=len, reverse=True)
        ]
        return re.compile(f"({'|'.join([self.think_pattern.pattern, *needles])})")

    @property
    def today(self) -> str | None:
        """Today's date as the template prints it, if it does."""
        return self.date_format and datetime.now().strftime(self.date_format)


class Encoded(NamedTuple):
    """The ids of many texts: text `n` is `ids[bounds[n]:bounds[n + 1]]`."""

    ids: "array[int]"
    bounds: Sequence[int]

    @classmethod
    def of(cls, rows: Iterable[Iterable[int]]) -> "Encoded":
        ids, bounds = array("I"), [0]
        for row in rows:
            ids.extend(row)
            bounds.append(len(ids))
        return cls(ids, bounds)

    def row(self, index: int) -> "array[int]":
        return self.ids[self.bounds[index] : self.bounds[index + 1]]


@dataclass(frozen=True)
class Probe:
    """A plain text or a conversation, which two engines must tokenize alike."""

    text: str | None = None
    messages: list[Message] | None = None
    tools: list[Any] | None = None
    prompt: bool = False


# A probe's ids, or the template's reason for refusing it.
Answer = list[int] | str
# A probe and a fast engine's result for it: the ids, their number, or None to have that engine asked again.
SpotCheck = tuple[Probe, Answer | int | None]


class Engine(Protocol):
    name: str
    info: TokenizerInfo

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        """The template's text; with `prompt`, ready for the assistant's next turn."""

    def tokenize(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> list[int]:
        """The ids that the trainer gets for that text."""

    def encode(self, text: str) -> list[int]:
        """Ids, with no start or end token added."""

    def encode_batch(self, texts: list[str], special: bool = False) -> Encoded:
        """With `special`, the tokenizer adds the start and end tokens that it adds by default."""

    def decode(self, ids: Sequence[int]) -> str:
        """Text, control tokens included."""
