"""Finds the rows that hold a prompt of --exclude.

Texts are compared as words and signs of arithmetic, so case, spacing and punctuation do not count. A prompt is found
anywhere in a row, but a short one only as a whole question. The wording that a source puts around its prompts is not
needed for a match.

Splitting every row into words would be slow. So a row's bytes are first reduced to a skeleton of letters and digits,
which one pass searches for a short anchor from each prompt. Only the rows with an anchor are compared.
"""

import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

import msgspec
import numpy as np
from ahocorasick_rs import BytesAhoCorasick

from mlx_dataprep.checking.excluded_sources import SourcePrompt
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.formats.native import Features, to_example
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.inputs import texts_of

_WORD = re.compile(r"[a-z0-9]+|[^\W_]|(?<=[\d)\s])[-+*/^=<>](?=\s*[\d(])")
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|(?<=[\n。？：])")
_QUESTION_START = re.compile(r"[\n:：]")
_WIDE = re.compile("[\u2e80-\uffff]")
_OTHER_SIGNS = re.compile(r"[^\x00-\x7f\w]+")
# A prompt with fewer letters than this turns up in other texts by chance. One of the wide scripts counts as two.
_LEAST_LETTERS = 20
_PASSAGE_LETTERS = 60
_SHARED = 0.2  # a sentence that opens or closes this share of the prompts is the source's own wording
_ANCHOR_BYTES, _ANCHOR_CHOICES = 14, 4
# The letters of JSON's escapes are left out too, so that a line need not be parsed.
_IN_SKELETON = set((string.ascii_letters + string.digits).encode()) - set(b"bfnrtBFNRT")
_NOT_IN_SKELETON = bytes(byte for byte in range(128) if byte not in _IN_SKELETON)
_LOWER = bytes(range(256)).lower()


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _words(text: str) -> str:
    """With a space at both ends, so that one is found in another only as whole words."""
    return f" {' '.join(_WORD.findall(_folded(text)))} "


def _letters(words: str) -> int:
    return len(words) - words.count(" ") + (0 if words.isascii() else len(_WIDE.findall(words)))


def _skeleton(line: bytes) -> bytes:
    if b"\\u" in line:
        line = msgspec.json.encode(msgspec.json.decode(line))
    if not line.isascii():
        line = _OTHER_SIGNS.sub("", _folded(line.decode())).encode()
    return line.translate(_LOWER, _NOT_IN_SKELETON)


class ExcludedPrompts:
    def __init__(self, prompts: list[SourcePrompt]) -> None:
        places = _wanted(prompts)
        self._short = {words: place for words, place in places.items() if _letters(words) < _LEAST_LETTERS}
        choices = {words: _anchors(words) for words in places}
        uses = Counter(anchor for own in choices.values() for anchor in own)
        by_anchor = defaultdict(list)
        for words, own in choices.items():
            by_anchor[min(own, key=uses.__getitem__)].append(words)
        self._reads_all = by_anchor.pop(b"", None) is not None
        self._places, self._by_anchor = places, list(by_anchor.values())
        self._anchors = BytesAhoCorasick(list(by_anchor))

    def search(self, table: RowTable, rows: Rows, features: Features, progress: Progress) -> Iterator[tuple[int, str]]:
        """The positions in `rows` of those that hold a prompt, each with that prompt's place."""
        progress.count("Looking for excluded prompts", len(rows))
        for _, positions in table.by_part(rows):
            lines = [line for _, line in table.lines(rows[positions])]
            for number, candidates in self._screened(lines).items():
                kind = Kind(table["kind"][rows[positions[number]]])
                example = to_example(msgspec.json.decode(lines[number]), kind, features)
                if place := self._found_in(example, candidates):
                    yield int(positions[number]), place
            progress.advance(len(lines))

    def _screened(self, lines: list[bytes]) -> dict[int, list[str]]:
        """For each line that has anchors, the prompts that they belong to."""
        skeletons = list(map(_skeleton, lines))
        hits = self._anchors.find_matches_as_indexes(b"".join(skeletons), overlapping=True)
        numbers = np.searchsorted(list(accumulate(map(len, skeletons))), [start for _, start, _ in hits], side="right")
        found: dict[int, list[str]] = {number: [] for number in range(len(lines) * self._reads_all)}
        for number, anchor in sorted({*zip(numbers.tolist(), (hit[0] for hit in hits), strict=True)}):
            found.setdefault(number, []).extend(self._by_anchor[anchor])
        return found

    def _found_in(self, example: Example, candidates: list[str]) -> str | None:
        if long := [words for words in candidates if words not in self._short]:
            whole = _words("\n".join([example.text, *texts_of([example.messages, example.rejected])]))
            if words := max((words for words in long if words in whole), key=len, default=None):
                return self._places[words]
        questions = [each.get("content") or "" for each in example.messages if each["role"] == "user"]
        for text in (questions or [example.text]) if self._short else ():
            for part in (text, *_QUESTION_START.split(text.strip())[-1:]):
                if place := self._short.get(_words(part)):
                    return place
        return None


def _anchors(words: str) -> list[bytes]:
    """A few pieces of a prompt's skeleton, from its end to its start."""
    skeleton = words.encode().translate(None, _NOT_IN_SKELETON)
    room = max(len(skeleton) - _ANCHOR_BYTES, 0)
    starts = dict.fromkeys(room * step // (_ANCHOR_CHOICES - 1) for step in reversed(range(_ANCHOR_CHOICES)))
    return [skeleton[start : start + _ANCHOR_BYTES] for start in starts]


def _wanted(prompts: list[SourcePrompt]) -> dict[str, str]:
    """The words to look for, and the place of the first prompt that has them."""
    # Of several user messages, the rarest and longest says most. The others may be greetings or worked examples.
    uses = Counter(text for prompt in prompts for text in prompt.texts)
    places: dict[str, str] = {}
    for prompt in prompts:
        places.setdefault(max(prompt.texts, key=lambda text: (uses[text] == 1, len(text))), prompt.place)
    sentences = {text: [each.strip() for each in _SENTENCE_END.split(text) if each.strip()] for text in places}
    counts = Counter(each for own in sentences.values() for each in set(own))
    shared = {each for each, count in counts.items() if count >= max(_SHARED * len(places), 2)}
    wanted: dict[str, str] = {}
    for text, place in places.items():
        own = [number for number, each in enumerate(sentences[text]) if each not in shared]
        core = _words(" ".join(sentences[text][own[0] : own[-1] + 1])) if own else ""
        if len(own) < len(sentences[text]) and _letters(core) < _LEAST_LETTERS:
            core = _words(text)
        wanted.setdefault(core, place)
        if "\n" in text:
            # A line that is most of the prompt, and that no other prompt has, gives it away without the rest.
            line = max(text.splitlines(), key=len)
            is_own = all(counts[each.strip()] < 2 for each in _SENTENCE_END.split(line))
            if is_own and 2 * len(line) > len(text) and _letters(words := _words(line)) >= _PASSAGE_LETTERS:
                wanted.setdefault(words, place)
    return {words: place for words, place in wanted.items() if words.strip()}
