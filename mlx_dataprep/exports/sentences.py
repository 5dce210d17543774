"""Cuts text into sentences by rule, so that nothing is downloaded."""

import re
from itertools import pairwise

from mlx_dataprep.errors import UsageError, did_you_mean

# Megatron's --lang takes the names of NLTK's models. The English rules know Chinese punctuation too, and unlike the
# Chinese ones they leave the abbreviations in mixed text whole.
_NAMES = {
    "english": "en",
    "chinese": "en",
    "zh": "en",
    "czech": "cs",
    "danish": "da",
    "dutch": "nl",
    "estonian": "et",
    "finnish": "fi",
    "french": "fr",
    "german": "de",
    "greek": "el",
    "italian": "it",
    "japanese": "ja",
    "malayalam": "ml",
    "norwegian": "no",
    "polish": "pl",
    "portuguese": "pt",
    "russian": "ru",
    "slovene": "sl",
    "spanish": "es",
    "swedish": "sv",
    "turkish": "tr",
}


def language_code(name: str) -> str:
    code = _NAMES.get(name.lower(), name.lower())
    if not re.fullmatch("[a-z]{2,3}", code):
        raise UsageError(f"--lang takes a name such as german, or a code such as de.{did_you_mean(name, _NAMES)}")
    return code


def sentences(text: str, language: str, *, keep_space: bool) -> list[str]:
    """The pieces are cut from `text` itself, so none of it can be lost. Space goes with the sentence before it."""
    from sentencex import segment

    starts, position = [], 0
    for piece in filter(None, map(str.strip, segment(language, text))):
        if (start := text.find(piece, position)) >= 0:
            starts.append(start)
            position = start + len(piece)
    pieces = [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]
    return pieces if keep_space else [piece.strip() for piece in pieces]
