"""Finds the rows that hold a prompt of --exclude.

Texts are compared as words and signs of arithmetic, so case, spacing and punctuation do not count. A prompt is found
anywhere in a row, but a short one only as a whole question. The wording that a source puts around its prompts is not
needed for a match. Splitting every row into words would be slow, so only those that `anchor_screen` lets through
are compared.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from mlx_dataprep.checking.anchor_screen import AnchorScreen, anchors_of, folded
from mlx_dataprep.checking.excluded_sources import SourcePrompt
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.workers import Pool
from mlx_dataprep.checking.written_prompts import bare, prompts_in
from mlx_dataprep.formats.native import Features, to_example
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.inputs import texts_of

_WORD = re.compile(r"[a-z0-9]+|[^\W_]|(?<=[\d)\s])[-+*/^=<>](?=\s*[\d(])")
_THOUSANDS = re.compile(r",(?<=\d,)(?=\d{3}\b)")
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|(?<=[\n。？：])")
_QUESTION_START = re.compile(r"[\n:：]")
_WIDE = re.compile("[\u2e80-\uffff]")
# A prompt with fewer letters than this turns up in other texts by chance. One of the wide scripts counts as two.
_LEAST_LETTERS = 20
_PASSAGE_LETTERS = 60
_SHARED = 0.2  # a sentence that opens or closes this share of the prompts is the source's own wording


def _words(text: str) -> str:
    """With a space at both ends, so that one is found in another only as whole words."""
    return f" {' '.join(_WORD.findall(_THOUSANDS.sub('', folded(text))))} "


def _letters(words: str) -> int:
    return len(words) - words.count(" ") + (0 if words.isascii() else len(_WIDE.findall(words)))


class ExcludedPrompts:
    def __init__(self, prompts: list[SourcePrompt]) -> None:
        places = _wanted(prompts)
        self._short = {words: place for words, place in places.items() if _letters(words) < _LEAST_LETTERS}
        choices = {words: anchors_of(words) for words in places}
        uses = Counter(anchor for own in choices.values() for anchor in own)
        by_anchor = defaultdict(list)
        for words, own in choices.items():
            by_anchor[min(own, key=uses.__getitem__)].append(words)
        self._reads_all = by_anchor.pop(b"", None) is not None
        self._places, self._by_anchor = places, list(by_anchor.values())
        self._screen = AnchorScreen(list(by_anchor))

    def search(
        self, table: RowTable, rows: Rows, features: Features, pool: Pool, progress: Progress
    ) -> Iterator[tuple[int, str]]:
        """The positions in `rows` of those that hold a prompt, each with that prompt's place."""
        progress.count("Looking for excluded prompts", len(rows))
        parts = [positions for _, positions in table.by_part(rows)]
        jobs = ([line for _, line in table.lines(rows[positions])] for positions in parts)
        for positions, hits in zip(parts, pool.map(self._screen, jobs), strict=True):
            candidates: dict[int, list[str]] = {each: [] for each in positions.tolist() if self._reads_all}
            for number, anchor in hits:
                candidates.setdefault(int(positions[number]), []).extend(self._by_anchor[anchor])
            chosen = list(candidates)
            for number, line in table.lines(rows[chosen]):
                position = chosen[number]
                example = to_example(json.loads(line), Kind(table["kind"][rows[position]]), features)
                if place := self._found_in(example, candidates[position]):
                    yield position, place
            progress.advance(len(positions))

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


def _wanted(prompts: list[SourcePrompt]) -> dict[str, str]:
    """The words to look for, and the place of the first prompt that has them."""
    # Of several user messages, the rarest and longest says most. The others may be greetings or worked examples.
    uses = Counter(text for prompt in prompts for text in prompt.texts)
    places: dict[str, str] = {}
    lines: list[tuple[str, str]] = []
    for prompt in prompts:
        text = max(prompt.texts, key=lambda text: (uses[text] == 1, len(text)))
        text, own_lines = prompts_in(text) if prompt.is_plain else (text, [])
        if bare(text) not in places:
            places[bare(text)] = prompt.place
            lines += [(_words(line), prompt.place) for line in own_lines]
    sentences = {text: [each.strip() for each in _SENTENCE_END.split(text) if each.strip()] for text in places}
    counts = Counter(each for own in sentences.values() for each in set(own))
    shared = {each for each, count in counts.items() if count >= max(_SHARED * len(places), 2)}
    line_counts = Counter(words for words, _ in lines)
    wanted = {words: place for words, place in lines if line_counts[words] == 1 and _letters(words) >= _LEAST_LETTERS}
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
