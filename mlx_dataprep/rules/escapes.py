"""The rule about text that was escaped twice, so that it holds a backslash and an n where a line should end."""

import json
import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.records import Json
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.prose import map_prose, prose_of
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_ESCAPE = re.compile(r"""(?:\\u[0-9A-Fa-f]{4})+|\\[nrt"'/\\]""")
# Where backslashes are meant: LaTeX, Windows paths, a CSV file on one line, shell commands, diagrams, and a mention.
_MEANT = re.compile(
    r"\\(?:n(?:u|eq?|eg|abla|ot|otin|ewline|ewcommand|oindent)|t(?:imes|ext[a-z]*|heta|anh?|au|o|op|ilde|frac|riangle)"
    r"|r(?:ight[a-z]*|ho|angle|ef|floor|ceil|m))(?![a-z])|\b[C-Z]:\\[nrt][a-z]|\w,\w{1,40}\\n\w{1,40},\w"
    r"|\b(?:echo -e|printf|sed|awk|tr) \S|^(?:export )?[A-Z_]{2,}=| --> | (?:\\[nrt])+(?: [a-z]|[.,]?\Z)"
)
# A string literal or inline code, in which an escape is meant.
_LITERAL = re.compile(
    r"""((?<![\\`])`[^`]{1,400}`(?!`)|(?<!\\)"(?:[^"\\]|\\.){0,2000}+"|(?<![\w\\])[rfb]?'(?:[^'\\]|\\.){0,400}+'(?!\w))"""
)
# An escape where prose would have the character itself. One between spaces is being talked about.
_SIGN = re.compile(
    r"(?<=[^\s\\/^(\[|])[ ]?(?:\\r)?\\n(?=\\[nrt]|[A-Z0-9#•`]|[*-] |\*\*|  |[^\x00-\x7f])"
    r"|(?<=[a-z][.!?:])(?:\\r)?\\n(?=[a-z]| [A-Z]|\Z)"
    r"|(?<=[^\W\d])\\u(?!00[0-7])[0-9A-Fa-f]{4}|(?<!\\)\\u(?!00[0-7])[0-9A-Fa-f]{4}(?=[^\W\d]|\\u)"
)


def _decoded(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        plain: str = "'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"')
        return escape[0] if re.search("[\ud800-\udfff\0]", plain) else plain

    return _ESCAPE.sub(character, text)


def _unescaped_line(line: str) -> str:
    parts = _LITERAL.split(line)
    outside = " ".join(parts[::2]).replace("\\\\", "//")
    # A backslash that no serializer would write belongs to a path, a pattern or a formula.
    if not _SIGN.search(outside) or "\\" in _ESCAPE.sub("", outside) or _MEANT.search(outside):
        return line
    # Quotes around a sentence are a quotation. Those after a bracket, a comma or an operator are code.
    return "".join(
        part if number % 2 and (part[0] != '"' or re.search(r"[(\[{=,+]\s?\Z", parts[number - 1])) else _decoded(part)
        for number, part in enumerate(parts)
    )


def unescaped(text: str) -> str:
    """The text with one layer of escapes decoded, in the lines that plainly have one too many."""
    if "\\" not in text:
        return text
    lines, is_code = text.split("\n"), False
    for number, line in enumerate(lines):
        if re.fullmatch(r"\s*(?:```|~~~)[\w+#-]*\s*", line) or (line.count('"""') + line.count("'''")) % 2:
            is_code = not is_code
        elif "\\" in line and not is_code and not line.startswith(("    ", "\t")):
            lines[number] = _unescaped_line(line)
    return "\n".join(lines)


def _unescape(row: Row) -> Iterator[Json]:
    yield map_prose(row, unescaped)


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model learns to write the escapes, in place of line breaks and accented letters.",
    hint="Use --fix escaped-text to decode them, or --drop escaped-text.",
    example=chat("How do I make tea?", "Like this:\\n\\n- Boil water.\\n- Pour it."),
    screen=r"\\n|\\u[0-9A-Fa-f]{4}",
    fix=_unescape,
    fix_is_safe=True,
)
def escaped_text(row: Row) -> Iterator[Fault]:
    r"""Text that was escaped twice, and holds `\n` or `\u00e9` as written. Not code, JSON, paths or LaTeX."""
    if name := next((name for name, text in prose_of(row) if unescaped(text) != text), None):
        yield Fault("escaped-text", f"{name} has escapes in place of line breaks or characters.")
