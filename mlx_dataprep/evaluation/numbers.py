"""Reads the final number of an answer, however it is written."""

import re
import unicodedata
from contextlib import suppress
from fractions import Fraction

_SMALL = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_WORD_VALUES = {word: value for value, word in enumerate(_SMALL)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_WORD = "|".join([*_WORD_VALUES, *_SCALES])
_IN_WORDS = re.compile(rf"\b(?:(minus|negative) )?((?:{_WORD})\b(?:(?:[ -]| and )(?:{_WORD})\b)*)")

_GROUPED = r"[1-9]\d{0,2}(?P<mark>[, '_])(?:\d{2}(?P=mark))*\d{3}(?:(?P=mark)\d{3})*(?!\d)(?:\.\d+|,\d{1,2}(?!\d))?"
_DOTTED = r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}(?!\d))"  # 1.000,50 and 1.000.000
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])-)?[$€£¥]?(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?:(?P<grouped>{_GROUPED})|(?P<dotted>{_DOTTED})|(?P<plain>\d+(?:[.,]\d+)?|(?<![\w.])\.\d+))"
    rf"(?P<power>e[+-]?\d{{1,3}}(?!\d))?(?: ?/ ?(?P<under>[1-9]\d*)(?![.,]?\d))?(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
# What announces the final number. The first kind that an answer has decides.
_MARKERS = [re.compile(each) for each in (r"#### *(?=[^\w\n]*\d)", r"\\boxed\s*\{", r"\banswer\W{0,3}(?:is\b|[:=])")]
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{\s*(-?\d+)\s*\}\s*\{\s*(\d+)\s*\}")
_BEFORE_FRACTION_SIGN = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_LONGEST_BARE = 16  # characters around a number that stands alone, for a unit


def final_number(text: str) -> Fraction | None:
    """The number after `####`, in `\\boxed{}` or after "the answer is", and else the last one."""
    text = _plain(text)
    for marker in _MARKERS:
        if (found := list(marker.finditer(text))) and (numbers := _numbers(_result(text[found[-1].end() :]))):
            return numbers[0]
    return next(reversed(_numbers(text)), None)


def announces_number(text: str) -> bool:
    """Whether an answer marks its final number as such, as GSM8K's do."""
    text = _plain(text)
    ends = (text[found.end() :] for marker in _MARKERS for found in marker.finditer(text))
    return any(_stands_alone(end) for end in ends)


def is_bare_number(text: str) -> bool:
    """Whether an answer is one number, perhaps with a unit."""
    return bool(_NUMBER.match(plain := _plain(text).strip())) and _stands_alone(plain)


def same_number(one: Fraction | None, other: Fraction | None) -> bool:
    """A decimal that goes on for ever, such as that of 1/3, need agree only to six places."""
    if one is None or other is None:
        return False
    is_endless = any(10**30 % each.denominator for each in (one, other))
    return one == other or (is_endless and abs(one - other) < Fraction(1, 10**6))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", _BEFORE_FRACTION_SIGN.sub(" ", text.replace("²", "").replace("³", "")))
    for old, new in (("−", "-"), ("–", "-"), ("⁄", "/"), ("’", "'"), ("{,}", ","), ("\\,", ","), ("\\$", "$")):
        text = text.replace(old, new)
    return _LATEX_FRACTION.sub(r"\1/\2", text.casefold())


def _result(text: str) -> str:
    """The line that follows a marker; of "3 + 4 = 7", what follows the sign."""
    return text.lstrip(" :*\n").partition("\n")[0].rpartition("=")[2]


def _stands_alone(text: str) -> bool:
    rest, count = _NUMBER.subn("", text)
    return count == 1 and len(rest.strip()) <= _LONGEST_BARE


def _numbers(text: str) -> list[Fraction]:
    """The numbers in digits, or if there are none, those in English words."""
    found = []
    for match in _NUMBER.finditer(text):
        with suppress(ValueError):  # Python refuses thousands of digits
            found.append(_of_digits(match))
    return found or [_of_words(words) * (-1 if minus else 1) for minus, words in _IN_WORDS.findall(text)]


def _of_digits(match: re.Match[str]) -> Fraction:
    digits = match["plain"] or (match["grouped"] or match["dotted"]).replace(match["mark"] or ".", "")
    value = Fraction(digits.replace(",", ".") + (match["power"] or "")) / int(match["under"] or 1)
    return (value + int(match["whole"] or 0)) * _SCALES.get(match["scale"], 1) * (-1 if match["minus"] else 1)


def _of_words(words: str) -> Fraction:
    total = current = 0
    for word in re.split("[ -]", words):
        if word == "hundred":
            current = (current or 1) * 100
        elif word in _SCALES:
            total, current = total + (current or 1) * _SCALES[word], 0
        else:
            current += _WORD_VALUES.get(word, 0)
    return Fraction(total + current)
