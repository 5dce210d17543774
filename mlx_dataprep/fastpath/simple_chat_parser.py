"""Parses the common row quickly: a chat of nothing but roles and texts, with nothing wrong in its structure.

It knows no rule. STRUCTURE rules run once for each sequence of roles, since nothing else that they read can differ.
TEXT rules run on every row. A line with another fault, or with anything more in it, is left to `checking.parsed_row`.
"""

from array import array
from collections.abc import Container, Iterable, Sequence
from itertools import compress
from typing import Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_digest, xxh3_128_digest

from mlx_dataprep.findings import Fault
from mlx_dataprep.judging.row_figures import answer_keys
from mlx_dataprep.judging.row_rules import RowRules, reads_tokens
from mlx_dataprep.records import NO_GROUP, Example, Kind
from mlx_dataprep.sources.json_text import may_repeat_key

_LAST_MESSAGE = b',{"content":'
_MOST_SHAPES = 4096


class _Turn(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Its fields are in alphabetical order, so that it encodes as canonical JSON."""

    content: str
    role: Literal["system", "user", "assistant"]


def _example(key: str, roles: Iterable[str], texts: Iterable[str]) -> Example:
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return Example(Kind.CHAT, {key: messages}, messages)


class SimpleChats(NamedTuple):
    """The rows of a block, as lists with one entry for each."""

    key: str  # the field that holds the messages
    lines: list[int]
    roles: list[tuple[str, ...]]
    texts: list[tuple[str, ...]]
    canonical: list[bytes]
    faults: list[Sequence[Fault]]  # of the TEXT rules

    def where(self, keep: Iterable[object]) -> "SimpleChats":
        flags = list(keep)
        return self if all(flags) else SimpleChats._make([self.key, *(list(compress(own, flags)) for own in self[1:])])

    def example(self, index: int) -> Example:
        return _example(self.key, self.roles[index], self.texts[index])

    def hashes(self) -> bytes:
        """The same hashes as `parsed_row` gives these rows."""
        return b"".join(
            [
                xxh3_128_digest(row) + xxh3_64_digest(row[: row.rfind(_LAST_MESSAGE)]) + NO_GROUP
                for row in self.canonical
            ]
        )

    def columns(self, starts: list[int], lines: list[bytes]) -> dict[str, Sequence[int]]:
        """The rows' columns for the block's result, given the block's lines and their starts."""
        own_starts, sizes = [starts[line] for line in self.lines], [len(lines[line]) for line in self.lines]
        keys = [answer_keys(texts[-1]) for texts in self.texts]
        return {
            "line": self.lines,
            **dict.fromkeys(("start", "source_start"), own_starts),
            **dict.fromkeys(("size", "source_size"), sizes),
            "kind": array("I", [Kind.CHAT]) * len(sizes),
            "keys": array("I", [1]) * len(sizes),
            "answer_key": [answer for answer, _ in keys],
            "closing_key": [closing for _, closing in keys],
        }


class SimpleChatParser:
    def __init__(self, rules: RowRules) -> None:
        self._rules, self._settings = rules, rules.settings
        self._key = key = rules.settings.features.chat
        self._is_sound: dict[tuple[str, ...], bool] = {}
        self._decode: Any = None
        if key.isidentifier() and not (self._settings.group_by or self._settings.system or self._settings.remove):
            fields = [("messages", list[_Turn])]
            row = msgspec.defstruct("Row", fields, rename={"messages": key}, forbid_unknown_fields=True, gc=False)
            self._decode = msgspec.json.Decoder(row).decode

    def parse(self, data: bytes, lines: list[bytes], leave: Container[int]) -> SimpleChats:
        """`lines` are those of `data`, without their ends. The ones numbered in `leave` are not taken."""
        chats = SimpleChats(self._key, [], [], [], [], [])
        if not (decode := self._decode):
            return chats
        encode, longest = msgspec.json.Encoder().encode, self._settings.longest_line
        is_sound, has_returns = self._is_sound.get, b"\r" in data
        room = len(f'{{"{self._key}":}}') + min(len('"content":"",'), len(f'"{self._key}":[],'))
        roles: tuple[str, ...]
        texts: tuple[str, ...]
        has_text: object
        _, numbers, all_roles, all_texts, rows, _ = chats
        for number, line in enumerate(lines):
            if len(line) > longest or number in leave or (has_returns and b"\r" in line):
                continue
            try:
                turns = decode(line).messages
            except (msgspec.MsgspecError, UnicodeError):
                continue
            if len(turns) == 2:  # the usual length, and much faster spelled out
                question, answer = turns
                roles, texts = (question.role, answer.role), (question.content, answer.content)
                has_text = texts[0].strip() and texts[1].strip()
            else:
                roles, texts = tuple([turn.role for turn in turns]), tuple([turn.content for turn in turns])
                has_text = all(map(str.strip, texts))
            if not has_text or not (is_sound(roles) or self._judge_roles(roles)):
                continue
            # No JSON is shorter than msgspec's, so a line that is hardly longer has no room for a repeated key.
            if len(line) - len(row := encode(turns)) >= room and may_repeat_key(line, row, 1):
                continue
            numbers.append(number)
            all_roles.append(roles)
            all_texts.append(texts)
            rows.append(row)
        return self._with_text_faults(chats)

    def _with_text_faults(self, chats: SimpleChats) -> SimpleChats:
        """Apply the TEXT rules, and leave out the rows that must be judged by themselves."""
        faults: list[Sequence[Fault]] = [()] * len(chats.lines)
        keep = [True] * len(faults)
        for index, found in self._rules.candidates_by_row(chats.texts).items():
            if reads_tokens(found):
                keep[index] = False
            elif own := self._rules.text(chats.example(index), found):
                # Faults are handed on with the row's measure, and without a model it gets none.
                faults[index], keep[index] = own, bool(self._rules.engine)
        return chats._replace(faults=faults).where(keep)

    def _judge_roles(self, roles: tuple[str, ...]) -> bool:
        """Whether a chat with these roles, and no blank text, passes the STRUCTURE rules and needs no rewriting."""
        if roles in self._is_sound or len(self._is_sound) >= _MOST_SHAPES:
            return False
        is_whole = len(roles) > 1 and roles[-1] == "assistant"
        is_expanded = self._settings.turns == "each" and roles.count("assistant") > 1
        faults = is_whole and self._rules.structure(_example(self._key, roles, ["text"] * len(roles)))
        self._is_sound[roles] = is_whole and not is_expanded and not faults
        return self._is_sound[roles]
