"""Hashes of what a row says, whatever its format, key order, letter case, spacing or punctuation."""

import json
import re
import unicodedata
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from mlx_dataprep.evaluation.calls import reference_calls
from mlx_dataprep.records import Example, Message
from mlx_dataprep.rules.answers import visible_answer

_LONG_ANSWER, _LONG_SENTENCE = 80, 40  # with this many characters, they do not recur by chance
_PUNCTUATION = re.compile(r"""[.,;:!?"'`()‘’“”„«»。、「」]""")  # but no sign of arithmetic
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|[。\n]")


class Content(NamedTuple):
    setting: int  # the system prompt and the tools
    prompt: int  # the turns before the last answer
    stages: list[int]  # the turns as they stood after each answer; the last is the whole row
    passages: dict[int, int]  # the lengths of its long answers, each after its turn, or of a text's long sentences
    length: int  # of all its answers, or of its text


def content_of(example: Example, messages: list[Message] | None = None) -> Content:
    """`messages` stands in for the row's own, for the rejected side of a pair."""
    if example.segments:
        whole, sentences = _folded(example.text), map(_folded, _SENTENCE_END.split(example.text))
        passages = {_hash(each): len(each) for each in sentences if len(each) >= _LONG_SENTENCE}
        return Content(0, _hash(whole), [_hash(whole)], passages, len(whole))

    setting = _hash(json.dumps(example.tools or None, sort_keys=True))
    turns, prompt, stages, passages, length, before = 0, 0, [], {}, 0, ""
    for message in messages or example.messages:
        text = _text_of(message)
        if message["role"] in ("system", "developer"):
            setting = _hash(setting, text)
            continue
        earlier, turns = turns, _hash(turns, message["role"], text)
        if message["role"] == "assistant":
            prompt, length = earlier, length + len(text)
            stages.append(turns)
            if len(text) >= _LONG_ANSWER:
                passages[_hash(before, text)] = len(text)
        before = text
    return Content(setting, prompt if stages else turns, stages or [turns], passages, length)


def plain_content(message: Message) -> str:
    """A message's text, without reasoning."""
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return visible_answer(content) if isinstance(content, str) else ""


def _text_of(message: Message) -> str:
    calls = reference_calls(message)
    return _folded(plain_content(message) + (json.dumps(calls, sort_keys=True) if calls else ""))


def _folded(text: str) -> str:
    return " ".join(_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).casefold()).split())


def _hash(*parts: Any) -> int:
    return xxh3_64_intdigest("\0".join(map(str, parts)).encode(errors="surrogatepass"))
