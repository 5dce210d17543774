"""Splits a conversation into its shape and the texts and values that fill it.

The shape is everything that a template is likely to act on: roles, keys, tags such as `<think>`, the whitespace around
texts, and the number of calls and tools. The texts are the user's words, names and ids. The values are the objects that
templates print as JSON: tool definitions and call arguments. For a template that prints arguments one by one, their
names belong to the shape instead, and their strings are texts.
"""

import marshal
import re
from collections.abc import Callable, Sequence
from itertools import chain, compress, count, repeat
from operator import contains, is_not
from typing import Any

from mlx_dataprep.model.engine import TokenizerInfo, any_of
from mlx_dataprep.model.locate import spellings
from mlx_dataprep.records import REASONING_KEYS, Message

# One part for each message, after one for the tools if there are any. So `shape[:-1]` is the prompt's shape.
#   a message:  its role, if it has nothing else but one text; (_PLAIN, role, text); or an object
#   an object:  (_OBJECT, key, part, key, part, ...)
#   a list:     (_LIST, part, part, ...)
#   a text:     _TEXT, or (_TEXTS, literal, literal, ...) with a text between each two literals
#   others:     _VALUE; (_SAME, an earlier text's number); a str or a marshalled constant, which stand for themselves
Shape = tuple[Any, ...]
Shaped = tuple[Shape, Sequence[str], Sequence[Any]]  # with the texts and the values
_TEXT, _VALUE, _TEXTS, _SAME, _PLAIN, _OBJECT, _LIST = range(7)
_WRAPPED_TOOLS = {
    ("type", "function"): (_OBJECT, "type", "function", "function", _VALUE),
    ("function", "type"): (_OBJECT, "function", _VALUE, "type", "function"),
}
_PROSE_KEYS = frozenset({"content", *REASONING_KEYS})
_MOST_MESSAGES, _MOST_CALLS, _MOST_TOOLS, _MOST_TEXTS = 512, 64, 256, 2048
_LONGEST_CONSTANT = 64  # in bytes; longer ones would hardly repeat


class _NoShape(Exception):
    """The conversation holds something that a shape cannot describe."""


class Shaper:
    """Finds shapes. The texts that it returns hold no markup, are not empty and have no whitespace at either end."""

    def __init__(self, info: TokenizerInfo, opens_arguments: Callable[[], bool] = bool) -> None:
        """`opens_arguments` tells whether the template looks inside a call's arguments. By default it does not."""
        self._opens_arguments = opens_arguments
        self._tags = info.tag_pattern
        # Within a value, a token may be escaped.
        tokens = {form for token in (*info.controls, *info.stops) for form in spellings(token)}
        markup = f"{any_of(tokens)}|{info.tag_pattern.pattern}"
        openers = {text[0] for text in (*tokens, *info.needles, *info.think_tags, "<", "[")}
        # A pattern that starts with a literal is searched for many times faster.
        self._markup = [(opener, re.compile(f"{re.escape(opener)}(?<=(?={markup}).)", re.S)) for opener in openers]

    def has_markup(self, text: str) -> bool:
        """Whether a text holds a control token, a stop token or a tag."""
        for opener, pattern in self._markup:  # noqa: SIM110 - any() takes twice as long
            if opener in text and pattern.search(text):
                return True
        return False

    def of_chats(self, roles: list[tuple[str, ...]], contents: list[tuple[str, ...]]) -> list[Shaped | None]:
        """The shapes of chats whose messages have just a role and a content that is not blank."""
        shaped: list[Shaped | None] = list(zip(roles, contents, repeat(())))
        # Most chats need nothing more. The others are found without running Python code for each text.
        flat = list(chain.from_iterable(contents))
        owners = list(chain.from_iterable(map(repeat, count(), map(len, contents))))
        others = set(compress(owners, map(is_not, map(str.strip, flat), flat)))
        for opener, pattern in self._markup:
            suspects = compress(zip(owners, flat, strict=True), map(contains, flat, repeat(opener)))
            others.update([owner for owner, text in suspects if pattern.search(text)])
        for index in others:
            shaped[index] = self._of_chat(roles[index], contents[index])
        return shaped

    def _of_chat(self, roles: tuple[str, ...], contents: tuple[str, ...]) -> Shaped | None:
        texts: list[str] = []
        try:
            parts = [self._plain(role, content, texts) for role, content in zip(roles, contents, strict=True)]
        except _NoShape:
            return None
        return tuple(parts), texts, ()

    def of(self, messages: list[Message], tools: list[Any] | None) -> Shaped | None:
        """The shape of any conversation, if it has one."""
        if len(messages) > _MOST_MESSAGES:
            return None
        texts: list[str] = []
        values: list[Any] = []
        ids: dict[str, int] = {}
        try:
            parts: list[Any] = [] if tools is None else [_tools(tools, values)]
            for message in messages:
                if len(message) == 2 and type(content := message.get("content")) is str:
                    parts.append(self._plain(message["role"], content, texts))
                else:
                    parts.append(self._object(message, texts, values, ids))
        except _NoShape:
            return None
        return (tuple(parts), texts, values) if len(texts) <= _MOST_TEXTS else None

    def _plain(self, role: str, content: str, texts: list[str]) -> Any:
        part = self._prose(content, texts)
        return role if part == _TEXT else (_PLAIN, role, part)

    def _prose(self, content: str, texts: list[str]) -> Any:
        has_markup = self.has_markup(content)
        if not has_markup and content and content.strip() is content:
            texts.append(content)
            return _TEXT
        literals = [""]
        for number, run in enumerate(self._tags.split(content) if has_markup else [content]):
            if number % 2 or not (text := run.strip()):
                literals[-1] += run
            elif not (has_markup and self.has_markup(text)):
                start = run.find(text[0])
                literals[-1] += run[:start]
                literals.append(run[start + len(text) :])
                texts.append(text)
            else:
                raise _NoShape
        if len(texts) > _MOST_TEXTS:
            raise _NoShape
        return (_TEXTS, *literals)

    def _object(self, fields: Any, texts: list[str], values: list[Any], ids: dict[str, int]) -> Any:
        """A message, a call or its function."""
        if type(fields) is not dict:
            raise _NoShape
        parts: list[Any] = [_OBJECT]
        has_reasoning = False
        for key, value in fields.items():
            part: Any
            if type(value) is str:
                if key == "role" or key == "type" or not value:
                    part = value
                elif key in _PROSE_KEYS:
                    # Whether two reasoning fields are equal matters, and is no part of a shape.
                    if key != "content" and has_reasoning:
                        raise _NoShape
                    has_reasoning |= key != "content"
                    part = self._prose(value, texts)
                elif key == "tool_call_id" and value in ids:
                    part = _SAME, ids[value]
                elif value.strip() is value and not self.has_markup(value):
                    if key == "id":
                        ids[value] = len(texts)
                    texts.append(value)
                    part = _TEXT
                else:
                    raise _NoShape
            elif not value or type(value) in (int, float, bool):
                part = marshal.dumps(value, 2)
            elif key == "function":
                part = self._object(value, texts, values, ids)
            elif key == "arguments" and type(value) is dict:
                part = self._arguments(value, texts, values)
            elif key == "tool_calls" and type(value) is list and len(value) <= _MOST_CALLS:
                part = _LIST, *[self._object(call, texts, values, ids) for call in value]
            else:
                raise _NoShape
            parts += key, part
        return tuple(parts)

    def _arguments(self, arguments: dict[str, Any], texts: list[str], values: list[Any]) -> Any:
        if not self._opens_arguments():
            values.append(arguments)
            return _VALUE
        parts: list[Any] = [_OBJECT]
        for name, value in arguments.items():
            if type(value) is str and value and not self.has_markup(value):
                parts += name, self._prose(value, texts)
            elif len(constant := marshal.dumps(value, 2)) <= _LONGEST_CONSTANT:
                parts += name, constant
            else:
                raise _NoShape
        return tuple(parts)


def _tools(tools: list[Any], values: list[Any]) -> Any:
    if len(tools) > _MOST_TOOLS:
        raise _NoShape
    parts: list[Any] = [_LIST]
    for tool in tools:
        wrapper = type(tool) is dict and tool.get("type") == "function" and _WRAPPED_TOOLS.get(tuple(tool))
        value = tool["function"] if wrapper else tool
        if type(value) is not dict or not value:
            raise _NoShape
        values.append(value)
        parts.append(wrapper or _VALUE)
    return tuple(parts)


def tool_count(shape: Shape) -> int:
    """How many tools a shape has. They are its first values."""
    return len(shape[0]) - 1 if shape and shape[0][:1] == (_LIST,) else 0


def sample_tool(mark: str) -> dict[str, Any]:
    """A typical tool, with `mark` in every text that a template must print."""
    field = {"type": "string", "description": "Its key."}
    schema = {"type": "object", "properties": {f"field{mark}_": field}, "required": []}
    return {"name": f"tool{mark}_", "description": f"Finds{mark}.", "parameters": schema}


def build_row(
    shape: Shape, text: Callable[[int], str], value: Callable[[int], Any], *, role_first: bool = True
) -> tuple[list[Message], list[Any] | None]:
    """The messages and tools of a shape. `text` and `value` give what fills it, by number.

    A shape does not record the order of a plain message's two keys, so `role_first` chooses it.
    """
    texts, values = map(text, count()), map(value, count())

    def build(part: Any) -> Any:
        if isinstance(part, str | bytes):
            return part if isinstance(part, str) else marshal.loads(part)
        if isinstance(part, int):
            return next(texts if part == _TEXT else values)
        kind, *rest = part
        if kind == _TEXTS:
            return rest[0] + "".join([next(texts) + literal for literal in rest[1:]])
        if kind == _SAME:
            return text(rest[0])
        if kind == _PLAIN:
            fields = [("role", rest[0]), ("content", build(rest[1]))]
            return dict(fields if role_first else reversed(fields))
        if kind == _OBJECT:
            return dict(zip(rest[::2], map(build, rest[1::2]), strict=True))
        return list(map(build, rest))

    built = [build((_PLAIN, part, _TEXT) if isinstance(part, str) else part) for part in shape]
    return (built[1:], built[0]) if built and isinstance(built[0], list) else (built, None)
