"""Reads the text file of WhatsApp's "Export chat", from Android or iOS, as one row for each message.

The phone's locale spells each line's date and time. A row has them with ASCII digits and on a 24-hour clock, but with
day and month still in the phone's order: only the whole file can settle that.
"""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from mlx_dataprep.sources.raw import FileContext, RawRow, Row

_MARKS = dict.fromkeys(map(ord, "\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u061c\ufeff"))
_SPACES = str.maketrans("\u00a0\u202f\u2009\u2011", "   -")
_M = f"[{''.join(map(chr, _MARKS))}]*"
_DATE = rf"(?P<a>\d{{1,4}}){_M}[./年-] ?(?P<b>\d{{1,2}}){_M}[./月-] ?(?P<c>\d{{1,4}})"
_CLOCK = r"(?P<hour>\d{1,2})(?:[:.h]| h )(?P<minute>\d\d)(?:[:.](?P<second>\d\d))?"
_BEFORE, _AFTER = r"(?P<before>[^\d\[\]:]{1,16})", r"(?P<after>[^\d\[\]:–-]{0,20}?)"
_STYLES = tuple(
    re.compile(_M + style)
    for style in (
        rf"\[{_M}{_DATE}{_BEFORE}{_CLOCK}{_AFTER}\] ?",  # iOS
        rf"{_DATE}{_BEFORE}{_CLOCK}{_AFTER} [-–] ",  # Android
        rf"{_DATE}{_BEFORE}{_CLOCK}{_AFTER}: ",  # iOS before 2018
        rf"\[(?P<before>){_CLOCK}{_AFTER}, {_DATE}\] ",  # copied from the web app
    )
)
_ANDROID = _STYLES[1]
# How each month's name starts, in English, German, Dutch, French, Spanish, Portuguese, Italian and Indonesian.
_MONTHS = (
    *("jan|jän|ene|gen", "feb|fév|fev", "mar|mär|mrt|maa", "apr|avr|abr", "may|mai|mei|mag", "jun|juin|giu"),
    *("jul|juil|lug", "aug|aoû|ago|agu|agt", "sep|set", "oct|okt|out|ott", "nov", "dec|déc|dez|dic|des"),
)
_MONTH, _YEAR = rf"(?P<month>(?:{'|'.join(_MONTHS)})[^\W\d]{{0,7}})\.?", r"(?P<year>\d{4}|\d\d)(?![\d:])"
_NAMED_DATES = tuple(
    re.compile(rf"(?i)(?P<lead>{_M}(?:\[(?:[^\],]{{4,16}}, )?)?){date}")
    for date in (
        rf"(?P<day>\d\d?)\.?(?: de |[ /-]){_MONTH}(?: de |, |[ /-]){_YEAR}",
        rf"{_MONTH} (?P<day>\d\d?),? {_YEAR}",
    )
)
_AUTHOR = re.compile(r"([^\n\"“„«]{1,80}?):(?: |$)")
# Each language's words for the parts of the day, without spaces and dots.
_AFTERNOON = re.compile(
    r"pm|nachm|^mittag|abend|afternoon|evening|tarde|chiều|ch$|ös|μμ|م|ب‌ظ|下午|中午|傍晚|晚上|午後|오후|दोपहर|शाम|siang|sore|ip$|em$"
)
_MORNING = re.compile(
    r"am|vorm|morgen|morning|manh|mañana|madrugada|sa$|öö|πμ|ص|上午|凌晨|清晨|早上|午前|오전|सुबह|pagi|ap$|fm$"
)
_NIGHT = re.compile(r"night|nacht|noite|noche|malam|रात")
_LOG_LEVEL = re.compile(r"(?i)\b(debug|info|notice|warn(ing)?|error|critical|fatal|trace)\b")
_SAMPLE_LINES, _HEADER_CHARACTERS = 200, 200


class _Start(NamedTuple):
    """The line that starts a message. A notice has no author."""

    sent: str
    author: str
    text: str
    is_ios: bool = False
    has_attachment: bool = False  # iOS starts such a line with a direction mark


class LineStyle(NamedTuple):
    """How one file's messages start. A line that starts another way was pasted into a message."""

    pattern: re.Pattern[str]
    has_words: bool  # beside the clock, such as PM
    names_months: bool


def without_direction_marks(text: str) -> str:
    return text.translate(_MARKS)


def _with_numeric_date(line: str) -> str:
    """The line with year/month/day in place of a date such as 14 Mar 2026. Empty if it starts with none."""
    for pattern in _NAMED_DATES:
        if found := pattern.match(line[:_HEADER_CHARACTERS].translate(_SPACES)):
            month = next(n for n, names in enumerate(_MONTHS, 1) if re.match(names, found["month"], re.IGNORECASE))
            return f"{found['lead']}{2000 + int(found['year']) % 100}/{month}/{found['day']}{line[found.end() :]}"
    return ""


def _start(line: str, style: LineStyle) -> _Start | None:
    line = _with_numeric_date(line) if style.names_months else line
    head = line[:_HEADER_CHARACTERS].translate(_SPACES)
    if not (found := style.pattern.match(head)) or int(found["hour"]) > 24 or int(found["minute"]) > 59:
        return None
    if any(map(str.isalpha, found["before"] + found["after"])) != style.has_words:
        return None
    date = "/".join(f"{int(part):0{len(part)}}" for part in found.group("a", "b", "c"))
    if "." in head[found.end("a") : found.start("b")]:
        date = date.replace("/", ".")
    sent = f"{date} {_hour(found):02}:{int(found['minute']):02}:{int(found['second'] or 0):02}"
    if not (author := _AUTHOR.match(head, found.end())):
        return _Start(sent, "", line[found.end() :])
    name = without_direction_marks(author[1]).removeprefix("~").strip()
    is_ios = style.pattern is not _ANDROID
    return _Start(sent, name, line[author.end() :], is_ios, is_ios and line.startswith("\u200e"))


def _hour(found: re.Match[str]) -> int:
    hour, words = (
        int(found["hour"]),
        re.sub(r"[ .,]", "", without_direction_marks(found["before"] + found["after"]).lower()),
    )
    if _AFTERNOON.search(words):
        return hour if hour > 10 and ("中午" in words or "siang" in words) else hour % 12 + 12
    if _NIGHT.search(words):
        return hour % 12 + 12 * (hour % 12 > 5)
    return hour % 12 if _MORNING.search(words) else hour


def whatsapp_style(head: bytes) -> LineStyle | None:
    """How the file's lines start, if it is a WhatsApp chat. A program's log can look much the same."""
    lines = [line for line in head[: 2**16].decode(errors="replace").splitlines() if line.strip()][:_SAMPLE_LINES]
    for line, pattern, has_words, names_months in product(lines[:3], _STYLES, (False, True), (False, True)):
        if _start(line, style := LineStyle(pattern, has_words, names_months)):
            starts = list(filter(None, (_start(line, style) for line in lines)))
            people = [start for start in starts if start.author and not _LOG_LEVEL.search(start.author)]
            is_chat = 2 * len(people) >= sum(bool(start.author) for start in starts) and len(starts) > 1
            return style if "WhatsApp" in "".join(lines[:3]) or (people and is_chat) else None
    return None


def read_whatsapp(file: FileContext, lines: Iterator[bytes], style: LineStyle) -> Iterator[Row]:
    """A line that starts with no date continues the message. What precedes the first message is one notice."""
    first, start, raw, size = 1, _Start("", "", ""), list[bytes](), 0
    for number, line in enumerate(lines, 1):
        line = line.rstrip(b"\r\n")
        if new := _start(line.decode(errors="replace"), style):
            yield from _message(file, first, start, raw, size)
            first, start, raw, size = number, new, [], 0
        if size <= file.limit:
            raw.append(line)
        size += len(line) + 1
    yield from _message(file, first, start, raw, size)


def _message(file: FileContext, line: int, start: _Start, raw: list[bytes], size: int) -> Iterator[Row]:
    data = b"\n".join(raw)
    if size > file.limit:
        yield file.too_long(line, data)
    elif data.strip():
        try:
            _, line_end, rest = data.decode().partition("\n")
        except UnicodeDecodeError:
            yield file.bad_encoding(line, data)
        else:
            row = start._replace(text=start.text + line_end + rest)._asdict()
            yield RawRow(file.name, line, {"service": "whatsapp", **row})
