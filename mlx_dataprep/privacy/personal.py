"""Finds email addresses, phone numbers, card numbers and IBANs in a text, in linear time.

Boundaries are ASCII, since Chinese and Japanese put no space around a number or an address.
"""

import re
from collections.abc import Iterator

from mlx_dataprep.privacy.scanner import Finders, Hit

# Other forms of the characters in numbers and addresses. Each maps to one character, so positions stay.
_VARIANTS = dict(zip("０１２３４５６７８９＋＠（）－‐‑‒–\xa0\u2009\u202f", "0123456789+@()-----   ", strict=True))
_VARIANT = re.compile(f"[{''.join(_VARIANTS)}]")

_LETTER = "A-Za-z0-9À-ÖØ-öø-ɏ"
_DOMAIN = re.compile(rf"@(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}([A-Za-z]{{2,24}})(?![A-Za-z0-9])")
_LOCAL_PART = re.compile(rf"[{_LETTER}_](?:[{_LETTER}_.%+-]|(?<=[A-Za-z])'(?=[A-Za-z]{{2}}))*+\Z")
_URL_BEFORE = re.compile(r"""(?:://[^\s/?#"',;]*|\b(?:ssh|scp|sftp|rsync) (?:-\S+ (?:\S+ )?)*)\Z""")
_NOBODY = re.compile("(?i)git|you|your[._-]?(?:name|e?mail|address|user|username)|example(?:[._-]?e?mail)?|recipient")
# Reserved for documentation and fiction: RFC 2606's domains, and North America's 555-0100 to 555-0199.
_RESERVED_DOMAIN = re.compile(r"(?i)[@.](?:example\.(?:com|org|net|edu)|example|test|invalid|localhost)\Z")
_RESERVED_PHONE = re.compile(r"(?:1?[2-9]\d\d)?55501\d\d")
_COMMON_ENDINGS = {"com", "org", "net", "edu", "gov", "mil", "int", "info", "biz", "io", "co"}
# What follows the dot in a file's name, or in a matrix product such as W@x.data.
_NO_ENDINGS = re.compile(
    "png|jpe?g|gif|svg|webp|js|css|json|txt|pdf|service|m?[TH]|weights?|bias|data|real|imag|grad|values|shape|params"
)
_CODE_DOMAIN = re.compile(r"@(?:self|this|cls|np|jnp|torch|tf|mx|model|[A-Za-z][0-9]?)\.")
_OPERATOR = re.compile(r"(?: [=+*-] |return )\(?\Z")

_CARD = re.compile(
    r"(?<![A-Za-z0-9_])(?<![0-9][.-])"
    r"(?=([2-6][0-9]{3}(?:[0-9]{10,15}|([ .-])(?:[0-9]{6}\2[0-9]{4,5}|[0-9]{4}\2[0-9]{4}\2[0-9]{3,4})))"
    r"(?![A-Za-z0-9_]|[.][0-9])([ -][0-9]{3}(?![0-9]))?)"
)
# An issuer's first digits, and the lengths of its numbers.
_ISSUERS = [
    (re.compile("4"), (16, 19)),  # Visa
    (re.compile("5[1-5]|222[1-9]|22[3-9]|2[3-6]|27[01]|2720|220[0-4]"), (16,)),  # Mastercard, Mir
    (re.compile("3[47]"), (15,)),  # American Express
    (re.compile("30[0-5]|3[689]"), (14, 16)),  # Diners Club
    (re.compile("352[89]|35[3-8]"), (16,)),  # JCB
    (re.compile("60|62|64[4-9]|65|5018|5020|5038|5893|6304|6759|676[1-3]"), (16, 17, 18, 19)),  # Discover and others
]

_IBAN_COUNTRIES = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN_LENGTHS = {country: length for length, countries in _IBAN_COUNTRIES.items() for country in countries.split()}
_IBAN_START = re.compile("(?<![A-Za-z0-9])([A-Za-z]{2})[0-9]{2}")

_LONG_RUN = re.compile(r"[0-9+(][0-9+() ./-]{6,}")
# Groups of digits with single separators, some of them in brackets.
_NUMBER = re.compile(r"(?:\(?\+|\((?=[0-9]{1,5}\)))?[0-9]++(?:(?:\)[ .-]?| ?\((?=[0-9]{1,5}\))|[ ./-])[0-9]++)*+")
_NORTH_AMERICAN = re.compile(
    r"(?:1[ .-]?)?(?:\([2-9]\d\d\)[ -]?\d{3}[ .-]?|[2-9]\d\d([ .-])(?:[2-9]\d\d|123)(?:\1|-))\d{4}"
)
_BRITISH = re.compile(r"0[1-9]\d \d{4} \d{4}|0[1-9]\d\d \d{3} \d{4}|0[1-9]\d{3} \d{6}")
_WITH_TRUNK_ZERO = re.compile(
    r"(?:\(0[1-9]\d{0,3}\) ?|0[1-9]\d{0,3}[ ./-]|00[1-9]\d{0,2}[ -]\d{1,4}[ -])\d{2,8}(?:[ .-]\d{2,8}){0,4}"
)
_OTHER_NATIONAL = re.compile(r"1[3-9]\d([ -])\d{4}\1\d{4}|\([1-9]\d\) ?9?\d{4}-\d{4}|8 ?\(\d{3}\) ?\d{3}-\d\d-\d\d")
# After another number, as in a table, only a phone number's own punctuation sets it apart.
_PHONE_START = re.compile(r"[+(]|0[0-9]+[./-]|(?:1[.-])?[0-9]{3}[.-][0-9]{3,4}[.-]")
_DATE = re.compile(
    r"(?:\d\d?([./-])\d\d?\1(?:19|20)\d\d|(?:19|20)\d\d([./-])\d\d?\2\d\d?|\d\d([./-])\d\d\3\d\d(?= ))(?!\d)"
)
_DECIMAL = re.compile(r"\+?\d+\.\d+")
# What makes a number part of a word, an amount or a sum. An x starts an extension.
_JOINED_BEFORE = re.compile(r"[A-Za-z0-9$€£¥]\Z")
_JOINED_AFTER = re.compile(r"[A-Za-wyz_%]|x(?![0-9])| ?=| ?[*×^] ?[0-9(]")
_IN_ID_OR_SUM = re.compile(r"(?:[A-Za-z0-9][_/.-]|[0-9)] ?[-+*×=] ?|#)\Z")
# With the country code. Other countries' numbers have 10 to 14 digits.
_INTERNATIONAL_LENGTHS = {"1": (11,), "7": (11,), "33": (11,), "34": (11,), "44": (11, 12), "86": (12, 13), "91": (12,)}
_PHONE_WORD = (
    "(?i:phone|tel|mobile?|cell|fax|whatsapp|hotline|call|dial|text|reach|contact|my number|telefon[eo]?|teléfono|handy"
    "|телефон)|电话|電話|手机|手機|热线|传真|致电|拨打|携帯|전화"
)
_VAGUE_WORDS = ("text", "reach", "contact", "cell", "call", "my number")
_PHONE_FILLER = r"""(?i:[\x00 _.:：#="'*-]|number|nummer|no|is|ist|at|on|me|us|号码|號碼|番号|번호|号|是|为|は|는)"""
_PHONE_CUE = re.compile(
    f"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?:[Tt]ele|[Cc]ell)?({_PHONE_WORD}){_PHONE_FILLER}{{0,10}}\\Z"
)
_ID_CUE = re.compile(
    r"(?i:(?<![a-z])(?:order|invoice|ticket|tracking|serial|part|model|ref|reference|id|sku|isbn|issn|imei|ean|upc|doi"
    r"|version|build|case|patent|timestamp)|订单|单号|编号)(?i:[ _.:：#=\"'-]|number|no|is|号|是){0,8}\Z"
)
_CJK = re.compile("[\u3000-\u9fff\uff00-\uffef]")
_CUE_REACH = 40


def _in_ascii_forms(text: str) -> str:
    return text if text.isascii() else _VARIANT.sub(lambda match: _VARIANTS[match[0]], text)


def _numbers(text: str) -> Iterator[Hit]:
    text = _in_ascii_forms(text)
    for run in _LONG_RUN.finditer(text):
        for number in _NUMBER.finditer(text, *run.span()):
            if number.end() - number.start() >= 7:
                yield from _cards(text, *number.span())
                yield from _phones(text, *number.span())


def _before(pattern: re.Pattern[str], text: str, position: int, reach: int = _CUE_REACH) -> re.Match[str] | None:
    """A match that ends at a position."""
    return pattern.search(text, max(position - reach, 0), position)


def _emails(text: str) -> Iterator[Hit]:
    text = _in_ascii_forms(text)
    for domain in _DOMAIN.finditer(text):
        local = _before(_LOCAL_PART, text, domain.start(), 64)
        if not local or _NOBODY.fullmatch(local[0]) or _RESERVED_DOMAIN.search(domain[0]):
            continue
        is_shell_prompt = text.startswith(":~", domain.end())
        if (
            not _is_code(text, local, domain)
            and not is_shell_prompt
            and not _before(_URL_BEFORE, text, local.start(), 100)
        ):
            yield Hit(local.start(), domain.end(), "an email address", "[EMAIL]")


def _is_code(text: str, local: re.Match[str], domain: re.Match[str]) -> bool:
    """Whether the @ multiplies matrices, or is part of a file's name."""
    ending = domain[1]
    if ending.lower() in _COMMON_ENDINGS:
        return False
    is_used = text.startswith(("(", "[", "_"), domain.end()) and (len(ending) > 2 or ending == "to")
    is_assigned = len(ending) > 2 and _before(_OPERATOR, text, local.start(), 8)
    return bool(is_used or is_assigned or _NO_ENDINGS.fullmatch(ending) or _CODE_DOMAIN.match(domain[0]))


def _ibans(text: str) -> Iterator[Hit]:
    text = _in_ascii_forms(text)
    for start in _IBAN_START.finditer(text):
        if not (length := _IBAN_LENGTHS.get(start[1].upper())):
            continue
        groups, rest = divmod(length - 4, 4)
        body = f"(?:[ -]?[A-Za-z0-9]{{4}}){{{groups}}}" + f"[ -]?[A-Za-z0-9]{{{rest}}}" * bool(rest)
        if match := re.compile(f"{body}(?![A-Za-z0-9])").match(text, start.end()):
            digits = "".join(str(int(character, 36)) for character in match[0] + start[0] if character.isalnum())
            if int(digits) % 97 == 1:
                yield Hit(start.start(), match.end(), "an IBAN", "[IBAN]")


def _cards(text: str, start: int, end: int) -> Iterator[Hit]:
    for match in _CARD.finditer(text, start, end + 1):
        for number in (match[1] + (match[3] or ""), match[1]):
            is_id = number.isdigit() and _before(_ID_CUE, text, match.start())
            if _is_card(re.sub("[ .-]", "", number)) and not is_id:
                yield Hit(match.start(), match.start() + len(number), "a card number", "[CARD]")
                break


def _is_card(digits: str) -> bool:
    if not any(len(digits) in lengths and prefix.match(digits) for prefix, lengths in _ISSUERS):
        return False
    luhn = sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return luhn % 10 == 0


def _phones(text: str, start: int, end: int) -> Iterator[Hit]:
    """The phone numbers in a run of digit groups. Several can stand in one run, and other numbers around them."""
    # Cut at spaces and slashes, a phone number has at most this many parts.
    most_parts = 7
    parts = [part.span() for part in re.compile("[^ /]+").finditer(text, start, end)]
    index, is_first = 0, True
    while index < len(parts):
        first = parts[index][0]
        reach = most_parts if is_first or _PHONE_START.match(text, first) else 0
        for last in reversed(range(index, min(index + reach, len(parts)))):
            is_alone = is_first and last == len(parts) - 1
            if 7 <= parts[last][1] - first <= 24 and _is_phone(text, first, parts[last][1], is_alone):
                is_bracketed = text[first] == "(" and ")" not in text[first : parts[last][1]]
                if not _RESERVED_PHONE.fullmatch(re.sub("[^0-9]", "", text[first : parts[last][1]])):
                    yield Hit(first + is_bracketed, parts[last][1], "a phone number", "[PHONE]")
                index, is_first = last + 1, True
                break
        else:
            index, is_first = index + 1, False


def _is_phone(text: str, start: int, end: int, is_alone: bool) -> bool:
    """`is_alone` says that no other number stands next to it, as in a table."""
    number = text[start:end]
    digits = re.sub("[^0-9]", "", number.replace("(0)", ""))
    before, after = text[max(start - 3, 0) : start], text[end : end + 4]
    if not 7 <= len(digits) <= 15 or digits.endswith("000000") or _DATE.match(number) or _DECIMAL.fullmatch(number):
        return False
    if _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(after):
        return False
    if number.lstrip("(").startswith("+"):
        lengths = _INTERNATIONAL_LENGTHS.get(digits[0]) or _INTERNATIONAL_LENGTHS.get(digits[:2]) or range(10, 15)
        is_signed_number = len(number) == 11 and digits[0] not in "3456"  # few countries have numbers this short
        return digits[0] != "0" and len(digits) in lengths and not is_signed_number
    if (is_alone or len(digits) <= 12) and _is_called_a_phone(text, start, number):
        return True
    if _IN_ID_OR_SUM.search(before) or re.match("-[A-Za-z]", after):
        return False
    return _is_national(number, digits, is_alone, before + after[:3]) and not _before(_ID_CUE, text, start)


def _is_called_a_phone(text: str, start: int, number: str) -> bool:
    """Whether a word such as "phone" stands before the number. After a vaguer one, the number must look the part."""
    if not (cue := _before(_PHONE_CUE, text, start)):
        return False
    if cue[1].lower() not in _VAGUE_WORDS:
        return True
    is_field = re.search('[:="]', cue[0])
    return not is_field and bool(re.fullmatch(r"\d{3}-\d{4}|[02-9]\d{9,10}", number))


def _is_national(number: str, digits: str, is_alone: bool, around: str) -> bool:
    if not (is_alone or re.search("[(.-]", number) or _BRITISH.fullmatch(number)):
        return False
    if _NORTH_AMERICAN.fullmatch(number) or _OTHER_NATIONAL.fullmatch(number):
        return True
    if re.fullmatch(r"1[3-9]\d{9}", number):  # a Chinese mobile number
        return bool(_CJK.search(around))
    if not _WITH_TRUNK_ZERO.fullmatch(number) or not 10 <= len(digits) <= (14 if digits.startswith("00") else 12):
        return False
    groups = list(map(int, re.findall("[0-9]+", number)))
    is_counting = set(digits) <= {"0", "1"} or groups == list(range(groups[0], groups[0] + len(groups)))
    is_hours = "." in number and re.search("[ -]", number)  # 08.30-17.00
    return not (is_counting or is_hours)


_DIGIT, _SEPARATOR = "[0-9０-９]", "[ ()./（）－‐‑‒–\xa0\u2009\u202f-]"
_NEXT_DIGIT, _IBAN_CHARACTER = f"(?:{_SEPARATOR}{{0,2}}{_DIGIT})", "[A-Za-z0-9０-９]"
_CUE_SCREEN = f"(?:{_PHONE_WORD})(?:{_PHONE_FILLER}|{_SEPARATOR}|[+＋])*"
FINDERS: Finders = {
    _emails: r"[^\x00\s][@＠][^\x00\s.]+\.",
    _ibans: f"[A-Za-z]{{2}}{_DIGIT}{{2}}(?:{_SEPARATOR}?{_IBAN_CHARACTER}{{4}}){{2}}",
    _numbers: f"{_DIGIT}{_NEXT_DIGIT}{{9}}|{_CUE_SCREEN}{_DIGIT}{_NEXT_DIGIT}{{6}}",
}
