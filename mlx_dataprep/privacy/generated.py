"""Tells a generated value from words and placeholders, and finds where one that was broken over lines ends."""

import re
from collections.abc import Iterator

# Every value that `is_random` accepts has this in it. It suits RE2 too, so screens use it.
RANDOM_SIGN = "[0-9][A-Za-z]+[0-9]|[A-Za-z][0-9]+[A-Za-z]|[A-Z]{2}[a-z]+[A-Z]|[a-z][A-Z]+[a-z][A-Z]"
_PLACEHOLDER = re.compile(
    r"(?i:x{6}|example|placeholder|redacted|changeme|your[_-]?(?:api|key|token|secret|access|own)|(?:key|token)[_-]?here)"
    r"|(?<![A-Za-z0-9])(?i:your|insert|replace|xxxx)(?![A-Za-z0-9])|0{12}"
)
PLACEHOLDER_PASSWORD = re.compile(
    r"(?:(?:my|your|the|db|user|some|proxy|app|root|admin|new|old|test|secure|strong|secret|super)[_-]?){0,3}"
    r"(?:p[a@]ss(?:w[o0]rd|wd)?|pwd?|secret|token|(?:api)?[_-]?key)(?:[_-]?here|[@_]?(?:1|2|123|1234|456)!?)?"
    r"|x+|[*.…•]+|changeme|example|redacted|x-oauth-basic|\$[a-z_][a-z0-9_]*|\$?[{(\[<].*[})\]>]|%s|%\(\w+\)s|%\w+%",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[/.~]*+(?:(?:[A-Z]?[a-z0-9]{1,15}+|[A-Z0-9]{1,15}+)(?:[_./:-]++|$)){3,}+")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A line break in a mail, a terminal or a shell command, or the joint of two string literals; then the rest.
_NEXT_PART = re.compile(
    r"""(?:[ \t]{0,4}[\\=]?\r?\n[ \t>]{0,40}|["'][\s+.\\]{1,60}["'])"""
    r"""([A-Za-z0-9_+/-]{6,}+={0,2})(?=[ \t\\]{0,4}(?:[\r\n"'`]|\Z))"""
)


def is_token(body: str) -> bool:
    """Whether it is neither a placeholder nor words, as in sk-learn-compatible-model, a link's slug or a path."""
    is_words = _WORDS.fullmatch(body) and not _UUID.search(body)
    return len(set(body)) > 1 and not is_words and not _PLACEHOLDER.search(body)


def is_random(value: str) -> bool:
    """Whether a value is generated, unlike a variable's name: it often changes between letters and digits, or cases."""
    if not re.search(RANDOM_SIGN, value) or not is_token(value):
        return False
    if len(re.findall("[A-Za-z][0-9]|[0-9][A-Za-z]", value)) >= 3:
        return True
    capitals, small = len(re.findall("[A-Z]", value)), len(re.findall("[a-z]", value))
    return len(re.findall("[a-z][A-Z]", value)) >= 3 and 0.3 <= capitals / (capitals + small) <= 0.8


def with_later_parts(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """A value's span, and those of its rest where it goes on in the next lines or string literals."""
    yield start, end
    while (part := _NEXT_PART.match(text, end)) and re.search(RANDOM_SIGN, part[1]) and is_token(part[1]):
        yield part.span(1)
        end = part.end()
