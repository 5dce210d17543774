"""Rules about characters and control tokens in a row's text."""

import re
from collections.abc import Iterator
from typing import Any

from mlx_dataprep.findings import Fault, quoted
from mlx_dataprep.model.alphabet import is_dropped
from mlx_dataprep.model.engine import Engine, TokenizerInfo, any_of
from mlx_dataprep.model.values import leaves
from mlx_dataprep.records import REASONING_KEYS, Json, Kind, Message
from mlx_dataprep.rules.inputs import Row, texts_of
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.rules.rewriting import map_strings
from mlx_dataprep.rules.template_probes import per_engine

# What the bytes 0x80 to 0xBF look like when UTF-8 is read as Windows-1252 or Latin-1.
_TRAIL = "[\x80-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]"
# Real text has an accented letter before a quote or a no-break space, so those need the commonest leads, or a run.
_GARBLED = (
    f"Ã(?![”’»…]){_TRAIL}|Â[\xa0-\xba\xbc-\xbf]|â[€\x80„†ˆ‚‰œ]{_TRAIL}|ð[Ÿ\x9f]{_TRAIL}|ï»¿|ï¿½"
    f"|(?:[Ä-ß]{_TRAIL}){{2}}|(?:[à-ï]{_TRAIL}{{2}}){{2}}"
)
_GARBLED_START = f"[Â-ð]{_TRAIL}"
_ABOUT_ENCODINGS = re.compile(
    r"(?i)mojibake|utf-?8|latin-?1|8859-1|(?:cp|windows)-?1252|charset"
    r"|(?:character|text|wrong|file) encoding|garbled|乱码"
)
# The garbage alone between quotes, or set against what it should be.
_SHOWN = re.compile(
    f"""[`"'“«](?:{_GARBLED}){_TRAIL}?[`"'”»]"""
    f"""|(?:{_GARBLED})\\S{{0,20}} (?:instead of|in place of|rather than|should be) [`"']?\\w{{0,20}}[À-ÿ’]"""
)


def _is_about_garbage(texts: list[str]) -> bool:
    """Whether the row asks about garbled text or explains it. Then the garbage is its subject, and must stay."""
    return any(_ABOUT_ENCODINGS.search(text) or _SHOWN.search(text) for text in texts)


def _decode_again(row: Row) -> Iterator[Json]:
    """Undo the wrong decoding, and nothing else: quotes, ligatures and spacing stay. A lost character stays lost."""
    import ftfy

    yield map_strings(row.example.record, lambda text: ftfy.fix_encoding(text) if re.search(_GARBLED, text) else text)


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model learns to write the garbage.",
    hint="Use --fix mojibake, export the data again as UTF-8, or use --drop mojibake.",
    fix=_decode_again,
    fix_is_safe=True,
    example=chat("Where?", "In the cafÃ©."),
    screen=f"{_GARBLED_START}|\ufffd",
)
def mojibake(row: Row) -> Iterator[Fault]:
    """Text that was decoded with the wrong encoding, or has replacement characters."""
    example = row.example
    texts = texts_of([example.text, example.messages, example.tools, example.rejected])
    is_lost = any("\ufffd" in text or "ï¿½" in text for text in texts)
    if (is_lost or any(re.search(_GARBLED, text) for text in texts)) and not _is_about_garbage(texts):
        hint = "Characters are lost for good. Export the data again as UTF-8, or use --drop mojibake." * is_lost
        yield Fault("mojibake", "The text looks as if it was decoded with the wrong encoding.", hint)


_is_dropped = per_engine(is_dropped)


def _trained_texts(row: Row) -> Iterator[str]:
    """The texts that reach the tokenizer. Tools and arguments are printed as JSON, which escapes control characters."""
    yield row.example.text
    structured: list[Any] = [row.example.tools]
    for messages in row.conversations:
        for message in messages:
            yield from leaves([message.get(key) for key in ("content", *REASONING_KEYS)])
            structured.append(message.get("tool_calls"))
    yield from (re.sub("[\0-\x1f]", " ", text) for text in leaves(structured))


def _has_unknown(engine: Engine, text: str) -> bool:
    """A control token that is written out, the unknown one too, is left to special-token-in-content."""
    info = engine.info
    return info.unknown_id is not None and info.unknown_id in engine.encode(info.control_pattern.sub(" ", text))


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model never sees those characters, and cannot learn to write them.",
    hint="Choose a model whose tokenizer has them, take them out with --remove REGEX, or use --drop lost-characters.",
    example=chat("Which byte ends the message?", "This one: \x04"),
    needs_model=True,
    screen=lambda tokenizer: tokenizer.lossy,
)
def lost_characters(row: Row) -> Iterator[Fault]:
    """Text that the tokenizer drops or turns into its unknown token. Normalizing case, accents or spaces is no loss."""
    assert row.engine
    engine, text = row.engine, " ".join(_trained_texts(row)).encode(errors="ignore").decode()
    if _has_unknown(engine, text):
        yield Fault("lost-characters", "The tokenizer turns some of the text into its unknown token.")
    elif dropped := [character for character in dict.fromkeys(text) if _is_dropped(engine, character)]:
        yield Fault("lost-characters", f"The tokenizer drops characters, the first of them U+{ord(dropped[0]):04X}.")


def _control_tokens(tokenizer: TokenizerInfo) -> str:
    import re2

    return "|".join(map(re2.escape, tokenizer.controls))


@rule(
    Reads.TEXT,
    Level.ERROR,
    harm="It ends the turn or starts another in the middle of a message.",
    hint="Remove it from the text, or use --drop special-token-in-content.",
    example=chat("How does a text end?", "With <|eos|> of course."),
    needs_model=True,
    screen=_control_tokens,
)
def special_token_in_content(row: Row) -> Iterator[Fault]:
    """Text that the tokenizer reads as a control token. In text rows, which may be formatted on purpose, a
    warning.
    """
    assert row.engine
    tokenizer = row.engine.info
    if row.example.kind is Kind.TEXT:
        yield from _in_plain_text(row.example.text, tokenizer)
    for messages in row.conversations if tokenizer.has_template else ():
        # Most rows that get here have think tags and no other token, which one search shows.
        if _not_think_tags(row.engine).search("\0".join(texts_of([messages, row.example.tools]))):
            yield from _in_messages(messages, row.example.tools, tokenizer)


@per_engine
def _not_think_tags(engine: Engine) -> re.Pattern[str]:
    return re.compile(any_of(token for token in engine.info.controls if not engine.info.think_pattern.fullmatch(token)))


def _in_plain_text(text: str, tokenizer: TokenizerInfo) -> Iterator[Fault]:
    """A text row may end with its stop token, and may be a conversation that was formatted beforehand."""
    for match in tokenizer.control_pattern.finditer(text):
        if match.end() < len(text) or tokenizer.stops.get(match[0]) != tokenizer.eos_id:
            hint = "Remove the token, unless the text was formatted on purpose."
            yield Fault("special-token-in-content", f"The text holds the control token {quoted(match[0])}.", hint, True)
            return


def _in_messages(messages: list[Message], tools: list[Any] | None, tokenizer: TokenizerInfo) -> Iterator[Fault]:
    places = [(f"Message {number}", message) for number, message in enumerate(messages, 1)]
    for name, value in [*places, ("A tool definition", {"tools": tools})]:
        texts = leaves([value.get(key) for key in ("content", "tool_calls", "tools", "name", *REASONING_KEYS)])
        found = (token for text in texts for token in tokenizer.control_pattern.findall(text))
        is_answer = value.get("role") == "assistant"
        # An answer may open its reasoning with the first token of a longer tag.
        ordinary = tokenizer.think_tags[0] if tokenizer.think_tags and is_answer else ""
        if token := next((t for t in found if not tokenizer.think_pattern.fullmatch(t) and t not in ordinary), None):
            yield Fault("special-token-in-content", f"{name} holds the control token {quoted(token)}.")
            return
