"""Finds the secrets that only a name gives away, such as `api_key` or "password".

No syntax is parsed. Between a name and its value, every language, flag, header and markup puts only punctuation, tags
and a few words. So the search steps over those, and judges each value that it meets. In a table the name is the header.
"""

import re
from collections.abc import Callable, Iterator

from mlx_dataprep.privacy.generated import PLACEHOLDER_PASSWORD, RANDOM_SIGN, is_random, is_token, with_later_parts
from mlx_dataprep.privacy.scanner import Finders, Hit

_PASSWORD_WORDS = (
    "pass(?:word|wd|phrase|wort|code)|pwd|[_.-]pass|[_.-]pw|identified by|kennwort|contraseña|mot de passe|senha|пароль"
    "|密码|密碼|パスワード|비밀번호"
)
# Short names that count only in their place: before a colon, or as a flag of curl, mysql or sshpass.
_SHORT_NAME = (
    r"(?i:\b(?:pw|pass))(?= ?[:=])| (?:-u|--user)[ =]['\"]?[A-Za-z0-9_.@-]+:"
    r"|(?:mysql|mariadb|sshpass)[^\n]{0,80}? -p"
)
_KEY_WORDS = (
    "key|token|secret|credential|auth(?:orization)?|bearer|cookie|session(?:id)?|[?&]sig|schlüssel|clave|clé|ключ|токен"
    "|密钥|秘钥|密鑰|令牌|キー|トークン"
)
# A name may go on, as in API_KEY_PROD, but not as in "keyboard".
_NAME_END = (
    r"s?(?![a-z])(?P<rest>(?:[_-]?(?:[A-Z][a-z]{1,11}|[A-Z]{1,12}|(?<=_)[a-z]{1,12}|[0-9]{1,2})(?![a-z0-9])){0,3})"
)
_PASSWORD_NAME = re.compile(rf"(?i:{_PASSWORD_WORDS}){_NAME_END}|{_SHORT_NAME}")
_KEY_NAME = re.compile(rf"(?i:{_KEY_WORDS}|{_PASSWORD_WORDS}){_NAME_END}|{_SHORT_NAME}| -p")
# Names of things that are public, or that only stand for a secret.
_OPEN_BEFORE = re.compile(
    r"(?i)(?:pub(?:lic|lishable)?|primary|foreign|cache|idempotency|sort|partition|row|object|s3|site|host|gpg|page|next"
    r"|continuation|pagination|sync|cursor|(?<![a-z])(?:mon|tur|don|hoc|whis|joc))[ _-]?\Z"
)
_OPEN_WORD = re.compile(
    r"(?i)(?<![a-z])(?:ids?|uuid|hash(?:ed)?|sha\d*|md5|digest|checksum|fingerprint|commit|address|contract|file|path|dir"
    r"|ur[il]|name|length|public|ssh-\w+|encoded?|salt|iv|nonce|request|trace|order|transaction)(?![a-z])"
)

_PUNCTUATION = r"""[\s"'`*_:=>|,()\[\]{}&@?!→–—：，是为は“”‘’「」\\-]"""
_GAP = re.compile(
    rf"(?:</?[A-Za-z][^<>\n]{{0,80}}>|<-|%(?:2[027]|3[AaDd])|{_PUNCTUATION}|[^\x00-\x7f]|\.(?=[\s(\w])){{0,48}}+"
)
_QUOTED = re.compile(r"""(?<=(["'`]))(?:(?!\1)[ -~]){1,8192}+(?=\1)""")
_SENTENCE = re.compile(
    r"(?i) (?:the|an?|is|are|must|your|to|of|be|or|and|for|in|at|not) |^(?:bearer|token|basic|enter) "
)
_EMAIL = re.compile(r"[\w.+-]+@[\w-]+(?:\.[a-z]{2,})+")
# In a query or a connection string, the next field ends a value.
_BARE = re.compile(r"""(?:(?![&;,] ?[A-Za-z_][A-Za-z_ -]{0,24}=|\|(?:\s|\Z)|</|<br)[!#-&(-_a-~])++""")
_SHORT_WORD = re.compile(r"[A-Za-z][A-Za-z.]{0,14}+(?=[\s\"'`:=>(\[\]*,)])(?!://)")
_CODE = re.compile(r"[A-Za-z_$][\w$]*+(?:(?:\.|::|->)\w++)*+[(\[]|[A-Za-z_]\w*+(?:\.[A-Za-z_]\w*+)+\Z")
_LINKING_WORDS = re.compile(r"(?i)[:=]|is|was|ist|lautet|est|es|to|now|be|as|value|str|string|let|below|here")
_MOST_WORDS = 6
_SHORTEST_KEY, _SHORTEST_FAR_KEY, _SHORTEST_PASSWORD = 16, 20, 8
_LONGEST_PHRASE = 80  # a quoted value with spaces
_MOST_COLUMNS = 64
_CELL_END = re.compile(r"""["'`*]{0,3}(?: ?[|\t;\r\n]|,\S|  )""")

# Takes a value, and the words between it and its name.
Judge = Callable[[str, list[str]], bool]


def _is_key(value: str, words: list[str]) -> bool:
    """The further a value is from its name, the more it must look the part."""
    if all(map(_LINKING_WORDS.fullmatch, words)) or words[-1].lower() in ("bearer", "token", "basic"):
        is_base32 = re.fullmatch("[A-Z2-7]+", value) and re.search(RANDOM_SIGN, value)
        return len(value) >= _SHORTEST_KEY and (is_random(value) or bool(is_base32 and is_token(value)))
    return len(value) >= _SHORTEST_FAR_KEY and bool(re.fullmatch("[A-Za-z0-9+/_=.-]+", value)) and is_random(value)


def _is_password(value: str, words: list[str]) -> bool:
    """People choose passwords, so one need not be random. It mixes kinds of character, or is a word and a number."""
    kinds = [bool(re.search(kind, value)) for kind in ("[0-9]", "[a-z]", "[A-Z]", "[^A-Za-z0-9_./:-]")]
    is_mixed = kinds[0] and (sum(kinds) >= 3 or is_random(value) or bool(re.fullmatch("[a-z]{5,}[0-9]{2,}", value)))
    is_linked = not words or bool(_LINKING_WORDS.fullmatch(words[-1]))
    return is_linked and len(value) >= _SHORTEST_PASSWORD and is_mixed and is_token(value)


def _value_at(text: str, start: int, gap_start: int) -> tuple[int, int] | None:
    """The value that follows a gap: all that is within its quotes, or else up to the next space or field."""
    opening = max(text.rfind(quote, gap_start, start) for quote in "\"'`")
    is_opening = opening >= 0 and not re.search(r"[\s:=,]|\*\*", text[opening + 1 : start])
    quoted = _QUOTED.match(text, opening + 1) if is_opening else None
    if quoted and (" " not in quoted[0] or (len(quoted[0]) <= _LONGEST_PHRASE and not _SENTENCE.search(quoted[0]))):
        return quoted.span()
    if not (bare := _BARE.match(text, start)):
        return None
    while start > gap_start + 1 and text[start - 1] in "!@&?-":  # these were the value's own first characters
        start -= 1
    value = bare[0].rstrip(".,;:*_\\>")
    while value[-1:] in (")", "]", "}") and value.count(value[-1]) > value.count("([{"[")]}".index(value[-1])]):
        value = value[:-1].rstrip(".,;:*_")
    return start, bare.start() + len(value)


def _is_literal(value: str) -> bool:
    """Whether it is a value itself, and not code or a link that leads to one."""
    code = _CODE.match(value)
    is_code = code and not any(is_random(part) or len(part) > 40 for part in re.findall(r"\w+", code[0]))
    is_code = is_code and (value[-1] in ")]" or not is_random(value))
    is_address = "://" in value or _EMAIL.fullmatch(value)
    return not (is_code or is_address or "[SECRET]" in value or PLACEHOLDER_PASSWORD.fullmatch(value))


def _names(text: str, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    for name in pattern.finditer(text):
        rest = re.sub("(?<=[a-z])(?=[A-Z])", " ", name["rest"] or "")
        if not _OPEN_BEFORE.search(text, max(name.start() - 14, 0), name.start()) and not _OPEN_WORD.search(rest):
            yield name


def _after_names(text: str, names: list[re.Match[str]], judge: Judge) -> Iterator[tuple[int, int]]:
    judged = 0  # a long run is judged once, however many names it holds
    for name in names:
        position, words = name.end(), list[str]()
        while position >= judged and len(words) <= _MOST_WORDS:
            gap = _GAP.match(text, position)
            assert gap
            if not (span := _value_at(text, gap.end(), position)):
                break
            value = text[slice(*span)]
            judged = span[1] if len(value) > 256 else judged
            word = _SHORT_WORD.match(text, gap.end())
            is_apart = gap[0] or not name[0][-1].isalnum() or name[0].endswith(" -p")
            is_field = word and text[word.end()] in "=:>"  # as in value=...
            if is_apart and not is_field and _is_literal(value) and judge(value, [*words, *re.findall("[:=]", gap[0])]):
                yield from with_later_parts(text, *span)
                break
            # A sentence or a statement has ended, or the next value is something else.
            if not word or word[0].endswith(".") or _OPEN_WORD.fullmatch(word[0]) or ("\n" in gap[0] and words[2:]):
                break
            position, words = word.end(), [*words, word[0]]


def _in_columns(text: str, pattern: re.Pattern[str], judge: Judge) -> Iterator[tuple[int, int]]:
    """The values under a header cell that is a name, in a Markdown table, CSV or a program's aligned output."""
    for separator in (r"\|", "\t", ",", ";", " {2,}"):
        width, columns = 0, list[int]()
        for line in re.finditer("[^\r\n]+", text) if "\n" in text and re.search(separator, text) else ():
            edges = [0, *(edge for match in re.finditer(separator, line[0]) for edge in match.span()), len(line[0])]
            cells = list(zip(edges[::2], edges[1::2], strict=True))
            if len(cells) != width and not re.fullmatch("[-+=|: ]+", line[0]):
                width, columns = len(cells), []
                if 1 < width <= _MOST_COLUMNS:
                    columns = [n for n, cell in enumerate(cells) if _is_header(line[0][slice(*cell)], pattern)]
                continue
            for start, end in (cells[number] for number in columns if number < len(cells)):
                cell = re.fullmatch(r"""[\s"'`*]*+(\S+?)[\s"'`*]*+""", line[0][start : min(end, start + 512)])
                if cell and _is_literal(cell[1]) and judge(cell[1], []):
                    yield line.start() + start + cell.start(1), line.start() + start + cell.end(1)


def _is_header(cell: str, pattern: re.Pattern[str]) -> bool:
    cell = cell.strip(" \"'`*")
    return (
        len(cell) <= 32
        and not _OPEN_WORD.search(cell)
        and any(name.end() == len(cell) for name in _names(cell, pattern))
    )


def _values(text: str, pattern: re.Pattern[str], judge: Judge) -> Iterator[tuple[int, int]]:
    names = list(_names(text, pattern))
    yield from _after_names(text, names, judge)
    if any(_CELL_END.match(text, name.end()) for name in names):
        yield from _in_columns(text, pattern, judge)


def _keys(text: str) -> Iterator[Hit]:
    return (Hit(*span, "a key or token") for span in _values(text, _KEY_NAME, _is_key))


def _passwords(text: str) -> Iterator[Hit]:
    return (Hit(*span, "a password") for span in _values(text, _PASSWORD_NAME, _is_password))


_PASSWORD_SCREEN = f"(?i:{_PASSWORD_WORDS}|(?:pw|pass) ?[:=])| (?:-u|--user)[ =]|mysql|mariadb|sshpass"
KEY_FINDERS: Finders = {_keys: f"(?:(?i:{_KEY_WORDS})|{_PASSWORD_SCREEN}| -p)(?s:.*)(?:{RANDOM_SIGN})"}
PASSWORD_FINDERS: Finders = {_passwords: rf"(?:{_PASSWORD_SCREEN})(?s:.*)(?:[0-9][!-~]*[A-Za-z]|[A-Za-z][!-~]*[0-9])"}
