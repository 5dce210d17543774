"""The handler for plain text: each row gives one document for each key, whole or cut into sentences."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from mlx_dataprep.errors import UsageError, did_you_mean, import_extra
from mlx_dataprep.exports.documents import Documents, Numbers
from mlx_dataprep.exports.encoding import EMPTY, Tokenized, spot_checks
from mlx_dataprep.findings import Fault, quoted, type_name
from mlx_dataprep.formats.fields import Unconvertible, listed
from mlx_dataprep.model.engine import Engine

Texts = list[list[str]]  # a row's sequences, for each key
_NO_TOKENS = Fault(EMPTY, "The tokenizer makes no token of the text.")
_END_INSIDE = Fault(
    "special-token-in-content",
    "The text holds the end token, so a trainer will take it for two documents.",
    "If that is not meant, remove the token, or use --drop special-token-in-content.",
    soft=True,
)
# Megatron's --lang takes the names of NLTK's models. The English rules know Chinese punctuation too, and unlike the
# Chinese ones they leave the abbreviations in mixed text whole.
_LANGUAGES = {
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


@dataclass(frozen=True)
class TextHandler:
    keys: tuple[str, ...]
    language: str | None = None  # None: a document is one sequence
    keep_space: bool = False
    special: bool = True  # whether the tokenizer adds its special tokens, such as BOS

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the fast path applies: one key, and no sentences."""
        return len(self.keys) == 1 and not self.language

    def read(self, record: Any) -> tuple[Texts, list[Fault]]:
        if self._is_plain and type(record) is dict:
            text = record.get(self.keys[0])
            if type(text) is str and text and not text.isspace():
                return [[text]], []
        record = {"text": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise Unconvertible(f"The row is {type_name(record)}, not an object.")
        texts = [self._sequences(record, key) for key in self.keys]
        blank = [key for key, own in zip(self.keys, texts, strict=True) if all(map(str.isspace, own))]
        if not blank:
            return texts, []
        if len(blank) == len(self.keys):
            return texts, [Fault(EMPTY, "The document is empty.")]
        hint = "It is written as an empty document, so that the keys' documents stay in step."
        return texts, [Fault(EMPTY, f"{listed(blank)} is empty.", hint, soft=True)]

    def _sequences(self, record: dict[str, Any], key: str) -> list[str]:
        if key not in record:
            hint = f"Its fields are {listed(record)}. Name the text's with --json-keys, or use --drop invalid-record."
            raise Unconvertible(f"The row has no {quoted(key)}.", hint)
        value = record[key]
        if isinstance(value, str):
            value = sentences(value, self.language, keep_space=self.keep_space) if self.language else [value]
        elif value is None:
            value = []
        elif not (self.language and isinstance(value, list) and all(isinstance(item, str) for item in value)):
            hint = "Write a string, or use --drop invalid-record. A list of sentences needs --split-sentences."
            raise Unconvertible(f"{quoted(key)} is {type_name(value)}, not text.", hint)
        return list(filter(None, value))

    def tokenize(self, engine: Engine, rows: list[Texts]) -> Tokenized:
        result = Tokenized({})
        for column, key in enumerate(self.keys):
            texts = [text for row in rows for text in row[column]]
            batch = engine.encode_batch(texts, special=self.special)
            result.spot_checks += spot_checks(texts, batch if self.special else None)
            lengths = np.diff(np.array(batch.bounds, np.int64))
            owners = np.repeat(np.arange(len(rows)), np.array([len(row[column]) for row in rows], np.int64))
            counts = np.bincount(owners[lengths > 0], minlength=len(rows))
            documents = result.batch[key] = Documents(np.frombuffer(batch.ids, np.uint32), lengths[lengths > 0], counts)
            result.faults += [(row, _END_INSIDE) for row in _holding_end(documents, engine).tolist()]
        for row in np.flatnonzero(sum(each.counts for each in result.batch.values()) == 0).tolist():
            if any(text.strip() for own in rows[row] for text in own):
                result.faults.append((row, _NO_TOKENS))
        return result


def _holding_end(documents: Documents, engine: Engine) -> Numbers:
    """The documents with an end token inside a sequence. At a sequence's edges the tokenizer may have put it."""
    if engine.info.eos_id is None:
        return np.empty(0, int)
    places, ends = np.flatnonzero(documents.ids == engine.info.eos_id), np.cumsum(documents.lengths)
    inside = np.setdiff1d(places, np.concatenate([ends - 1, ends - documents.lengths])) if len(places) else places
    return np.unique(np.searchsorted(documents.ends, inside, side="right"))


def language_code(name: str) -> str:
    code = _LANGUAGES.get(name.lower(), name.lower())
    if not re.fullmatch("[a-z]{2,3}", code):
        raise UsageError(f"--lang takes a name such as german, or a code such as de.{did_you_mean(name, _LANGUAGES)}")
    return code


def sentences(text: str, language: str, *, keep_space: bool) -> list[str]:
    """Split by rule, so that nothing is downloaded. Each piece is a slice of `text`, with the space that follows it."""
    segment = import_extra("sentencex", "sentences", "--split-sentences").segment
    starts, position = [], 0
    for piece in filter(None, map(str.strip, segment(language, text))):
        if (start := text.find(piece, position)) >= 0:
            starts.append(start)
            position = start + len(piece)
    pieces = [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]
    return pieces if keep_space else [piece.strip() for piece in pieces]
