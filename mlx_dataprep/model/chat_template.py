"""A chat template that takes the place of the model's own, and the stop tokens that come with it."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_dataprep.model.engine import any_of
from mlx_dataprep.records import Message

TEMPLATE_FILE = "chat_template.jinja"  # in a frozen copy, as in a model's folder
_MARK = "Zq7"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": _MARK}}}
_QUESTION, _FOLLOW_UP = {"role": "user", "content": "a"}, {"role": "user", "content": "Xj4"}
_ANSWER = {"role": "assistant", "content": _MARK}
# How control tokens are spelled: <|im_end|>, <｜User｜>, <|turn>, <end_of_turn>, </s>.
_MARKER = r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<\w+_of_\w+>|</?s>"


@dataclass(frozen=True)
class ChatTemplate:
    source: str = field(repr=False)  # Jinja
    name: str = field(default=TEMPLATE_FILE, compare=False)  # as the user gave it


def stored_template(copy: Path) -> ChatTemplate | None:
    """The template that a frozen copy was made with. None if that was the model's own."""
    path = copy / TEMPLATE_FILE
    return ChatTemplate(path.read_bytes().decode(), str(path)) if path.is_file() else None


def use_template(tokenizer: Any, template: ChatTemplate | None) -> None:
    """Make an mlx-lm tokenizer render with `template` and stop where its turns end. None changes nothing."""
    if template is None:
        return
    tokenizer.chat_template, tokenizer.has_chat_template = template.source, True
    tokenizer._chat_template = None  # a template in Python would come first
    tokenizer.eos_token_ids = {*tokenizer.eos_token_ids, *turn_ends(tokenizer).values()}


def stop_tokens(tokenizer: Any) -> dict[str, int]:
    """The text and id of each token at which an mlx-lm tokenizer stops, with the one that ends an answer first."""
    known = [id for id in sorted(tokenizer.eos_token_ids) if id >= 0]
    ends = {text: id for text, id in turn_ends(tokenizer).items() if id in known}
    return ends | {text: id for id in known if (text := tokenizer.decode([id]))}


def turn_ends(tokenizer: Any) -> dict[str, int]:
    """The control tokens with which an mlx-lm tokenizer's template ends an answer, and a turn of tool calls.

    They need not be stop tokens. A marker that the vocabulary lacks is no token, and is left out.
    """
    markup = TemplateMarkup(tokenizer)
    return {text: markup.ids[text] for text in (markup.answer_end, markup.call_end) if text and text in markup.ids}


class TemplateMarkup:
    """The control tokens in a template's output, and the markers that only look like one. Tiny chats show them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
        # Whitespace and plain words can be tokens of their own, and are ordinary text all the same.
        self.ids = {text: id for text, id in added.items() if text.strip() and not text.isalnum()}
        self._stops = {text for text, id in self.ids.items() if id in tokenizer.eos_token_ids}
        self._pattern = re.compile(f"{any_of(self.ids)}|{_MARKER}")

    @cached_property
    def used(self) -> list[str]:
        """Those of a plain chat."""
        text = self._render(_ANSWER, _FOLLOW_UP, _ANSWER)
        return list(dict.fromkeys(self._pattern.findall(text)))

    @cached_property
    def answer_end(self) -> str | None:
        """The one that ends an answer. None where nothing does but the start of the next turn."""
        # Where a stop token stands between two turns, the tokens before it only close a part of the answer.
        if self._stops.intersection(self._after_mark(_ANSWER, _FOLLOW_UP, _ANSWER | {"content": "b"})):
            return next((text for text in self._closing if text in self._stops), None)
        return next(iter(self._closing), None)

    @cached_property
    def call_end(self) -> str | None:
        """The one that ends a turn of tool calls."""
        after = self._after_mark({"role": "assistant", "content": "", "tool_calls": [_CALL]})
        usual = [text for text in after if text in self._closing or text in self._stops]
        return None if self.answer_end in (None, *after) else next(iter(usual or after[-1:]), None)

    @cached_property
    def _closing(self) -> list[str]:
        return self._after_mark(_ANSWER)

    def _after_mark(self, *messages: Message) -> list[str]:
        _, found, rest = self._render(*messages).rpartition(_MARK)
        return self._pattern.findall(rest.partition(_FOLLOW_UP["content"])[0]) if found else []

    def _render(self, *messages: Message) -> str:
        try:
            return self._tokenizer.apply_chat_template([_QUESTION, *messages], tokenize=False)
        except Exception:  # a template can raise anything
            return ""
