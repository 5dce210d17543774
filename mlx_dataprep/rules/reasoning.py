"""The rules about think tags in answers.

What a template does with tags depends on their order and the answer's place, and not on the words between them. So
each such outline is rendered once, with stand-ins for the words, and the verdict is cached.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.engine import Engine, TokenizerInfo
from mlx_dataprep.records import REASONING_KEYS, Json, Message
from mlx_dataprep.rules import template_probes as probes
from mlx_dataprep.rules.inputs import Rendered, Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.rules.rewriting import map_messages
from mlx_dataprep.rules.template_probes import ANSWER, QUESTION, REASONING, per_engine, turn

_MOST_TAGS = 8
_DROP = "or use --drop reasoning-markup."
_NEVER_CLOSED = ("opens a think tag and never closes it", f"Complete the answer, which may have been cut off, {_DROP}")
_DOUBLED = ("has think tags that would be trained twice over", f"Keep one reasoning block, {_DROP}")
_OPENED_TWICE = (
    "opens a think tag that the template has opened already",
    "Take the opening tag out with --remove '^\\s*{}\\s*', " + _DROP,
)
_VISIBLE = "has reasoning that would be trained as part of the visible answer, not in the model's reasoning channel"
_CUT = ("mentions a think tag, and the template cuts the answer there", f"Write the tag another way, {_DROP}")
_QUOTES = ("`", "'", '"', "“", "(")


class _Parts(NamedTuple):
    """An answer, split after the reasoning that opens it."""

    opening: str  # "" if the template is left to open the block
    reasoning: str
    closing: str  # "" if there is no block
    answer: str


class _Outline(NamedTuple):
    """All that decides what a template does with an answer's tags."""

    opening: str
    closing: str
    mentions: tuple[str, ...]  # the tags in the visible answer
    has_field: bool  # the message also has reasoning in a field
    has_calls: bool
    is_earlier: bool  # the user speaks again afterwards
    switches: str  # such as /no_think


def closes(tag: str, tokenizer: TokenizerInfo) -> bool:
    return tag[1] == "/" or tag in tokenizer.think_tags[1:]


def _split(text: str, tags: list[re.Match[str]], tokenizer: TokenizerInfo) -> _Parts:
    first = tags[0]
    before = text[: first.start()]
    if closes(first[0], tokenizer):
        after = text[first.end() :]
        is_in_sentence = re.match(r"[.,;:!?]| +[a-z]|\s*\Z", after) or re.search(r"[^.!?\s] \Z", before[-2:])
        if not (is_in_sentence or before.endswith(_QUOTES) or before.count("```") % 2):
            return _Parts("", before, first[0], after)
    elif not before.strip():
        own = tokenizer.think_tags[-1] if first[0] in tokenizer.think_tags else f"{first[0][0]}/{first[0][1:]}"
        for tag in tags:
            if tag[0] == own:
                return _Parts(first[0], text[first.end() : tag.start()], own, text[tag.end() :])
    return _Parts("", "", "", text)


def _is_left_open(text: str, tags: list[re.Match[str]], tokenizer: TokenizerInfo) -> bool:
    """Whether the last tag opens a block, rather than being mentioned in a sentence or in code."""
    last = tags[-1]
    if closes(last[0], tokenizer):
        return False
    before = text[: last.start()]
    if not text[: tags[0].start()].strip() and not any(closes(tag[0], tokenizer) for tag in tags):
        return True
    return before.endswith("\n") and text.startswith("\n", last.end()) and not before.count("```") % 2


def _outline(parts: _Parts, mentions: list[str], messages: list[Message], index: int, info: TokenizerInfo) -> _Outline:
    message = messages[index]
    system = messages[0].get("content") if messages[0]["role"] == "system" else None
    switches = [needle for needle in info.needles if needle[0] == "/" and needle in system] if system else ()
    return _Outline(
        parts.opening,
        parts.closing,
        tuple(mentions[:_MOST_TAGS]),
        any(map(message.get, REASONING_KEYS)),
        bool(message.get("tool_calls")),
        any(messages[later]["role"] == "user" for later in range(index + 1, len(messages))),
        " ".join(switches),
    )


def _turn_text(engine: Engine, outline: _Outline, content: str, **fields: str) -> str:
    """What the template prints for an answer in the outline's place."""
    before = [turn("system", outline.switches)] * bool(outline.switches) + [turn("user", QUESTION)]
    after = [turn("user", probes.NEXT_QUESTION), turn("assistant", probes.NEXT_ANSWER)] * outline.is_earlier
    message = turn("assistant", content, **fields)
    if outline.has_calls:
        text = probes.rendered_with_call(engine, before, message, after).partition(probes.RESULT)[0]
    else:
        text = probes.rendered(engine, [*before, message, *after])
    return text.partition(QUESTION)[2].partition(probes.NEXT_QUESTION)[0]


@per_engine
def _channel(engine: Engine) -> tuple[str, _Outline] | None:
    """The field that the template reads reasoning from, and a place in which it prints it."""
    for has_calls in (False, True):
        place = _Outline("", "", (), False, has_calls, False, "")
        # Each field has its own text, since transformers copies a lone one to the other names.
        text = _turn_text(engine, place, "" if has_calls else ANSWER, **{key: f"zq{key}qz" for key in REASONING_KEYS})
        if key := next((key for key in REASONING_KEYS if f"zq{key}qz" in text), None):
            return key, place
    return None


@per_engine
def _refuses_both(engine: Engine) -> bool:
    """Whether the template raises on a call that has both reasoning and text, so that the fix cannot cure it."""
    place = _Outline("", "", (), False, True, False, "")
    return bool((channel := _channel(engine)) and not _turn_text(engine, place, ANSWER, **{channel[0]: REASONING}))


def _block(outline: _Outline) -> str:
    return f"{outline.opening}\n{REASONING}\n{outline.closing}\n\n" if outline.closing else ""


def _stays_visible(engine: Engine, outline: _Outline) -> bool:
    """Whether the template has a reasoning channel, and does not take this block for it."""
    if not (channel := _channel(engine)) or REASONING not in _turn_text(engine, outline, _block(outline) + ANSWER):
        return False
    key, place = channel
    inline = _turn_text(engine, place, _block(outline) + ANSWER)
    return "".join(inline.split()) != "".join(_turn_text(engine, place, ANSWER, **{key: REASONING}).split())


@per_engine
def _field_for(engine: Engine, outline: _Outline) -> str | None:
    """The field to which the block can move. Templates leave out earlier turns' reasoning on purpose."""
    if not (channel := _channel(engine)) or not outline.opening or outline.has_field:
        return None
    key, place = channel
    return key if outline.is_earlier or outline.has_calls or not place.has_calls else None


@per_engine
def _verdict(engine: Engine, outline: _Outline) -> tuple[str, str] | None:
    """What is wrong, and the hint."""
    fields = {REASONING_KEYS[0]: "zqfieldqz"} if outline.has_field else {}
    if outline.closing:
        if _stays_visible(engine, outline):
            hint = f"Take the reasoning out with --remove '(?s)^.*?{re.escape(outline.closing)}\\s*', {_DROP}"
            return _VISIBLE, "" if _field_for(engine, outline) else hint
        printed = engine.info.think_pattern.findall(_turn_text(engine, outline, _block(outline) + ANSWER, **fields))
        if printed == [outline.opening, outline.opening, outline.closing]:
            return _OPENED_TWICE[0], _OPENED_TWICE[1].format(re.escape(outline.opening))
        if len(printed) > 2:
            return _DOUBLED
    if outline.mentions:
        answer = " ".join([*(f"zq{number}qz {tag}" for number, tag in enumerate(outline.mentions)), ANSWER])
        text = _turn_text(engine, outline, _block(outline) + answer, **fields)
        # An answer that is lost whole is left to content-dropped.
        if answer not in text and ANSWER in _turn_text(engine, outline, _block(outline) + ANSWER, **fields):
            return _CUT[0], "" if _field_for(engine, outline) else _CUT[1]
    return None


def _fault(engine: Engine, messages: list[Message], index: int) -> tuple[str, str] | None:
    info, message = engine.info, messages[index]
    for key in REASONING_KEYS:
        if (field := message.get(key)) and info.think_pattern.match(field.lstrip()) and _channel(engine):
            return _DOUBLED[0], f"Take the tags out of {key!r}, {_DROP}"
    text = message.get("content") or ""
    if not (tags := list(info.think_pattern.finditer(text))):
        return None
    if _is_left_open(text, tags, info):
        return _NEVER_CLOSED
    parts = _split(text, tags, info)
    start = len(text) - len(parts.answer)
    mentions = [tag[0] for tag in tags if tag.start() >= start]
    if parts.closing and len(tags) > 1 + bool(parts.opening):
        repeated = (parts.opening or parts.closing, parts.closing)
        if parts.reasoning.lstrip().startswith(repeated) or parts.answer.lstrip().startswith(repeated):
            return _DOUBLED
    verdict = _verdict(engine, _outline(parts, mentions, messages, index, info))
    if verdict and not verdict[1] and message.get("tool_calls") and parts.answer.strip() and _refuses_both(engine):
        return verdict[0], f"Beside a call this template takes reasoning or text, not both. Remove one, {_DROP}"
    return verdict


def _move_to_field(row: Row) -> Iterator[Json]:
    """Move each closed block that opens an answer to the field that the template reads. Other tags stay."""
    engine = row.engine
    assert engine

    def moved(messages: list[Message], index: int) -> Message:
        message, info = messages[index], engine.info
        text = message.get("content") or "" if message["role"] == "assistant" else ""
        tags = list(info.think_pattern.finditer(text))
        if not tags or _fault(engine, messages, index) in (None, _DOUBLED, _NEVER_CLOSED):
            return message
        parts = _split(text, tags, info)
        key = _field_for(engine, _outline(parts, [], messages, index, info))
        if not key or not (parts.answer.strip() or message.get("tool_calls")):
            return message
        others = {name: value for name, value in message.items() if name not in REASONING_KEYS}
        reasoning = {key: parts.reasoning.strip()} if parts.reasoning.strip() else {}
        # An answer may open with indented code.
        return others | {"content": re.sub(r"\A(?:\s*\n| +)", "", parts.answer)} | reasoning

    yield map_messages(row.example, row.settings, lambda messages: [moved(messages, n) for n in range(len(messages))])


def _screen(tokenizer: TokenizerInfo) -> str:
    return "|".join([*map(re.escape, tokenizer.think_tags), r"(?:think|thinking|thought|reasoning)>|THINK\]"])


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model learns to reason without end, to show its reasoning to the user, or to give half an answer.",
    hint="Use --fix reasoning-markup to move the reasoning to the field that the template reads, " + _DROP,
    example=chat("Two and two?", "<think>\nAdd them, and then"),
    needs_model=True,
    screen=_screen,
    fix=_move_to_field,
    fix_is_safe=True,
)
def reasoning_markup(row: Row) -> Iterator[Fault]:
    """Think tags that this template trains wrongly: never closed, doubled, left in the visible answer although the
    model has a reasoning channel, or only mentioned, so that the template cuts the answer.
    """
    assert row.engine
    for messages in row.conversations:
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and (fault := _fault(row.engine, messages, index)):
                yield Fault("reasoning-markup", f"Message {index + 1} {fault[0]}.", fault[1])
                return


def _ends_open(text: str, tokenizer: TokenizerInfo) -> bool:
    tags = tokenizer.think_pattern.findall(text)
    return bool(tags) and not closes(tags[-1], tokenizer)


@per_engine
def _opens_plain_answers(engine: Engine) -> bool:
    """Whether the template opens a block before a last answer, and leaves it to the answer to close it."""
    return _ends_open(_turn_text(engine, _Outline("", "", (), False, False, False, ""), ANSWER), engine.info)


def _switch_hint(tokenizer: TokenizerInfo) -> str:
    """How this template turns reasoning off. Empty, for the rule's own hint, if it reads no known switch."""
    if "/no_think" in tokenizer.needles:
        return "Turn reasoning off with /no_think in each system message; --system /no_think serves rows without one."
    if "enable_thinking" in (tokenizer.variables or ()):
        return "Turn reasoning off with --train-on assistant --template-arg enable_thinking=false."
    return ""


@rule(
    Reads.TEMPLATE,
    Level.WARNING,
    harm="The model learns to answer inside its reasoning, which servers hide from the user.",
    hint="Turn reasoning off as the model's card says, or open each answer with reasoning and the closing tag.",
    example=chat("Hi", "Hello"),
)
def answer_in_reasoning(row: Rendered) -> Iterator[Fault]:
    """An answer without reasoning, for which the template opens a think tag that nothing closes."""
    if not row.conversation or not _opens_plain_answers(row.engine):
        return
    last, info = row.conversation.messages[-1], row.engine.info
    is_plain = last["role"] == "assistant" and not info.think_pattern.search(last.get("content") or "")
    if is_plain and _ends_open(row.conversation.template_text, info):
        message = "The template opens a think tag before the answer, and nothing closes it."
        yield Fault("answer-in-reasoning", message, _switch_hint(info))
