"""A chat template that takes the place of the model's own, and the stop tokens that come with it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TEMPLATE_FILE = "chat_template.jinja"  # in a frozen copy, as in a model's folder
_MARK = "Zq7"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": _MARK}}}
_QUESTION = {"role": "user", "content": "a"}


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
    known = [id for id in sorted(tokenizer.eos_token_ids) if 0 <= id < len(tokenizer)]
    ends = {text: id for text, id in turn_ends(tokenizer).items() if id in known}
    return ends | {text: id for id in known if (text := tokenizer.decode([id]))}


def turn_ends(tokenizer: Any) -> dict[str, int]:
    """The control tokens with which an mlx-lm tokenizer's template ends an answer, and a turn of tool calls.

    They need not be stop tokens. A marker that the vocabulary lacks is no token, and is left out.
    """
    added = tokenizer.added_tokens_decoder

    def controls_after(answer: dict[str, Any]) -> list[int]:
        with suppress(Exception):  # a template can raise anything
            text = tokenizer.apply_chat_template([_QUESTION, {"role": "assistant", **answer}], tokenize=False)
            ids = tokenizer.encode(text[text.rindex(_MARK) :], add_special_tokens=False)
            return [id for id in ids if id in added and added[id].content.strip() and not added[id].content.isalnum()]
        return []

    closing = controls_after({"content": _MARK})
    # Where a stop token follows, the ones before it only close a part of the answer.
    ends = [id for id in closing if id in tokenizer.eos_token_ids][:1] or closing[:1]
    if ends and (after_call := controls_after({"content": "", "tool_calls": [_CALL]})) and ends[0] not in after_call:
        ends += after_call[-1:]
    return {added[id].content: id for id in ends}
