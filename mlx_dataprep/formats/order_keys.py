"""Parses the column that orders a transcript's messages: numbers, or times in the usual spellings."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

DAY_FIRST, MONTH_FIRST, YEAR_FIRST = DATE_ORDERS = ("day-first", "month-first", "year-first")
NO_YEAR, TIME_OF_DAY = "a date without a year", "a time of day"
_BASE = datetime(1904, 1, 1)  # a leap year that stands in for a missing one, as its day does for a missing date
_MAX_CHARACTERS = 100

_NUMBER = re.compile(r"([^\W\d]*[_#]?|[^\W\d]+-)([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)")
_GROUPED = re.compile(r"\d{1,3}(?:(?:[, ']\d{3})+(?:\.\d+)?|(?:\.\d{3}){2,})")
_YEAR_DATE = re.compile(r"(?<![\d:.])(\d{4})(?:[-/.]|[年년]) ?(\d\d?)(?:[-/.]|[月월]) ?(\d\d?)(?:[日일.]|(?!\d))")
_SHORT_DATE = re.compile(r"(?<![\d:./-])(\d\d?)(?:([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)|/(\d\d?))(?![\d:/])")
_CLOCK = re.compile(r"(\d\d?)[:.h](\d\d)(?:[:.](\d\d)([.,]\d+)?)? ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_HALF_DAY = re.compile(r"(上午|午前|오전|(下午|午後|오후)) ?([\d:]+)")
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_WEEKDAY = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)", re.IGNORECASE)
_SERIAL = re.compile(r"[3-5][0-9]{4}(?:[.,][0-9]+)?")  # 1982 to 2064
_MINUTES_SECONDS = re.compile(r"\d\d?:\d\d")
# dateutil reads GMT+1 as POSIX does, with the opposite sign. JavaScript and Go name the zone after its offset.
_ZONE_NOISE = re.compile(r"\([^()]*\)|\[[^][]*\]|(?:GMT|UTC) ?(?=[-+]\d)|(?<=[-+]\d{4}) [A-Z]+$|\bUhr\b")
_ZONE_NAME = re.compile(r"\d:\d\d(?:[:.,]\d+)* ?(?:[AP]M )?([A-Z]{3,5})\b(?! ?[-+]\d)")
_ZONE_HOURS = {
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "EST": -5,
    "EDT": -4,
    "CST": -6,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
    "BST": 1,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "AEST": 10,
    "AEDT": 11,
    "JST": 9,
    "KST": 9,
}


class OrderKey(NamedTuple):
    kind: str  # only keys of one kind can be compared
    value: Decimal | timedelta


class DateEvidence:
    """Learns from a whole source whether a date such as 01/02/2026 starts with the day or the month."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._separators: set[str | None] = set()

    def add(self, text: str) -> None:
        if len(text) <= _MAX_CHARACTERS and not _YEAR_DATE.search(text) and (found := _SHORT_DATE.search(text)):
            first, second = int(found[1]), int(found[3] or found[5])
            self._separators.add(found[2])
            if first > 12 >= second:
                self._seen.add(DAY_FIRST)
            elif second > 12 >= first:
                self._seen.add(MONTH_FIRST)

    @property
    def orders(self) -> tuple[str, ...]:
        """The one way to read the dates, or both if nothing tells."""
        if not self._separators:
            return (DAY_FIRST,)
        return tuple(self._seen) if len(self._seen) == 1 else (DAY_FIRST, MONTH_FIRST)

    @property
    def is_dotted(self) -> bool:
        """Whether all dates are like 01.02.2026, which by convention starts with the day."""
        return self._separators == {"."} and not self._seen


def from_serial(text: str) -> str:
    """A spreadsheet's count of days, such as 46082.5, as a date with its time. Any other text stays as it is."""
    if not _SERIAL.fullmatch(text):
        return text
    return str(datetime(1899, 12, 30) + timedelta(seconds=round(float(text.replace(",", ".")) * 86400)))


def with_hours(texts: list[str]) -> list[str]:
    """Write a recording's 59:50 as 0:59:50, so that it comes before 1:00:05. No clock shows an hour over 24."""
    if not any(_MINUTES_SECONDS.fullmatch(text) and int(text[:-3]) > 24 for text in texts):
        return texts
    return [f"0:{text:0>5}" if _MINUTES_SECONDS.fullmatch(text) else text for text in texts]


def unknown_zone(text: str) -> str | None:
    """The name of a time's zone, if its offset is not known. Only times in that same zone compare with it."""
    name = found[1] if (found := _ZONE_NAME.search(text)) else None
    return None if not name or name in _ZONE_HOURS or _MONTH_NAME.match(name) or _WEEKDAY.match(name) else name


def mixes_units(keys: list[OrderKey]) -> bool:
    """Whether numbers look like Unix times in several units, such as seconds and milliseconds."""
    numbers = [key.value for key in keys if isinstance(key.value, Decimal)]
    return sum(any(unit <= number < 3 * unit for number in numbers) for unit in (10**9, 10**12, 10**15, 10**18)) > 1


def order_key(text: str, date_order: str) -> OrderKey | None:
    """Parse a number or a time, or return None. A time without a zone is taken as UTC."""
    if len(text) > _MAX_CHARACTERS:
        return None
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if _GROUPED.fullmatch(text):
        text = re.sub("[, ']" if text.count(".") < 2 else r"\.", "", text)
    if number := _NUMBER.fullmatch(text.replace(",", ".")):
        prefix = number[1].lower()
        return OrderKey(f"a number after {prefix!r}" if prefix else "a number", Decimal(number[2]))
    with suppress(ValueError, ArithmeticError):
        return _time_key(text, date_order)
    return None


def _time_key(text: str, date_order: str) -> OrderKey | None:
    with suppress(ValueError):
        return OrderKey("a date", _since_base(datetime.fromisoformat(text)))
    text = _ZONE_NOISE.sub("", _HALF_DAY.sub(lambda half: f"{half[3]} {'PM' if half[2] else 'AM'}", text)).strip()
    if found := _YEAR_DATE.search(text):
        day = date(*map(int, found.groups()))
    elif found := _SHORT_DATE.search(text):
        day = _short_date(found, date_order)
    elif _MONTH_NAME.search(text):
        moment = _parse(text)
        return OrderKey(NO_YEAR if moment.year == _BASE.year else "a date", _since_base(moment))
    else:
        # Weekdays do not say which week is meant, so only times of the same one can be compared.
        kind = f"a time on {weekday[0].title()}" if (weekday := _WEEKDAY.search(text)) else TIME_OF_DAY
        return OrderKey(kind, _time_of_day(text)) if ":" in text else None
    rest = f"{text[: found.start()]} {text[found.end() :].removeprefix('T')}".strip(" ,-_")
    return OrderKey(NO_YEAR if day.year == _BASE.year else "a date", day - _BASE.date() + _time_of_day(rest))


def _short_date(found: re.Match[str], date_order: str) -> date:
    first, second, last = int(found[1]), int(found[3] or found[5]), found[4]
    if date_order == YEAR_FIRST and last:
        return date(2000 + first, second, int(last))
    year = _BASE.year if not last else int(last) if len(last) == 4 else int(last) + (2000 if int(last) < 70 else 1900)
    day_first = first > 12 or (date_order == DAY_FIRST and second <= 12)
    return date(year, second, first) if day_first else date(year, first, second)


@lru_cache(maxsize=4096)
def _time_of_day(text: str) -> timedelta:
    if not text:
        return timedelta()
    if clock := _CLOCK.fullmatch(text):  # many times faster than dateutil
        hours = int(clock[1]) % 12 + 12 * (clock[5].lower() == "p") if clock[5] else int(clock[1])
        seconds = float((clock[3] or "0") + (clock[4] or "").replace(",", "."))
        return timedelta(hours=hours, minutes=int(clock[2]), seconds=seconds)
    moment = _parse(f"{_BASE:%Y-%m-%d} {text}")
    if moment.date() != _BASE.date():
        raise ValueError
    return _since_base(moment)


def _parse(text: str) -> datetime:
    from dateutil import parser

    def zone(name: str | None, offset: int | None) -> int:
        return offset if offset is not None else 3600 * _ZONE_HOURS.get(name or "", 0)

    return parser.parse(text, default=_BASE, tzinfos=zone)


def _since_base(moment: datetime) -> timedelta:
    return moment - (_BASE.replace(tzinfo=UTC) if moment.tzinfo else _BASE)
