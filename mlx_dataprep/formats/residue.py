"""What chat services leave in exported text: citation markers, and stubs where an attachment was.

The readers of exports remove these, and a rule reports them in other data. The patterns suit both `re` and RE2.
"""

import re

# ChatGPT wraps its markers in private-use characters, which copying and pasting can lose.
_OPEN, _SEPARATOR, _CLOSE = "\ue200", "\ue202", "\ue201"
_SOURCE = r"turn\d+(?:search|news|view|fetch|file|image|academia|forum|product|finance|forecast|sports|time)\d+"
CITATION = "|".join(
    (
        f"{_OPEN}[a-z_]+{_SEPARATOR}[^{_OPEN}{_CLOSE}]*{_CLOSE}",
        rf"(?:file)?cite(?:{_SEPARATOR}?{_SOURCE})+",
        r"【\d+(?::\d+)?†[^【】\n]*】",
        r"(?:&#8203;)?:contentReference\[oaicite:\d+\]\{index=\d+\}",
        r"(?:&#8203;)?`{0,2}【oaicite:\d+】`{0,2}(?:&#8203;)?",
        r"\[oai_citation:[^\[\]\n]*\]\([^()\s]*\)",
        r"\[cite: ?\d+(?:[,-] ?\d+)*\]|\[cite_start\]",
    )
)
_OMITTED = (
    *("Media omitted", "Video note omitted", "Medien ausgeschlossen", "Multimedia omitido", "Médias omis"),
    *("Media omessi", "Mídia oculta", "Arquivo de mídia oculto", "Ficheiro não revelado", "Media weggelaten"),
    *("Pominięto multimedia", "Medya dahil edilmedi", "Media tidak disertakan", "Без медиафайлов"),
)
MEDIA_STUB = "|".join(
    (
        f"<(?:{'|'.join(_OMITTED)})>",
        r"<attached: [^<>\n]+>",
        "\u200e(?:image|video|audio|sticker|GIF|document|Contact card) omitted",
        r"(?m:^(?:image|video|audio|sticker|GIF|document|Contact card) omitted$)",
        r"(?m:^\S+\.\w{2,5} \(file attached\)$)",
    )
)

_CITATIONS = re.compile(f" ?(?:{CITATION})")
_ENTITY = re.compile(f'{_OPEN}[a-z_]*entity{_SEPARATOR}\\["[^"]*", ?"([^"]*)"[^{_OPEN}{_CLOSE}]*{_CLOSE}')
_LINK = re.compile(
    f"{_OPEN}(?:url|link_title|video){_SEPARATOR}([^{_OPEN}{_SEPARATOR}{_CLOSE}]*)[^{_OPEN}{_CLOSE}]*{_CLOSE}"
)
_CITED_SPAN = re.compile("[\ue203\ue204\ue206]")


def without_citations(text: str) -> str:
    """Remove citation markers. One that stands for words, such as a name or a link's title, becomes those words."""
    if _OPEN in text:
        text = _CITED_SPAN.sub("", _LINK.sub(r"\1", _ENTITY.sub(r"\1", text)))
    return _CITATIONS.sub(_space_if_between_words, text)


def _space_if_between_words(marker: re.Match[str]) -> str:
    return " " if marker[0].startswith(" ") and marker.string[marker.end() : marker.end() + 1].isalnum() else ""
