"""--overflow truncate and split: makes long rows fit the limit."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, takewhile

from mlx_dataprep.checking.edits import rewritten
from mlx_dataprep.checking.parsed_row import Flag, ParsedRow
from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.native import prompt_length, with_messages, with_prompt, with_text
from mlx_dataprep.judging.measure import measure
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.records import PAIRED, REASONING_KEYS, Example, Kind, Message
from mlx_dataprep.rules.conversation import ROLES, has_call

# Where a text may be cut, best first: paragraphs, sentences, words.
_BREAKS = [
    re.compile(pattern) for pattern in (r"\n\s*\n\s*", r"[.!?…]+[\"'”’)]*\s+|[。！？]+[”’」』）]*\s*|\n\s*", r"\s+")
]
_LEAST_PROMPT_TOKENS = 4
_MANY_EXCHANGES = 16
_NEAR_WORD, _NEAR_CHARACTER = 30, 64  # how many more characters a clean cut may cost
_REGIONAL_INDICATORS = ("\U0001f1e6", "\U0001f1ff")  # two make a flag
_JOINERS = "\u200d\ufe0e\ufe0f"


class Fitter:
    """Truncates or splits rows that are over the limit. A row that cannot be made to fit stays `too-long`."""

    def __init__(self, rules: RowRules) -> None:
        assert rules.engine
        self._rules, self._engine = rules, rules.engine
        self._settings, self._features = rules.settings, rules.settings.features

    def fit(self, source: ParsedRow) -> list[ParsedRow]:
        """The rows that replace `source`, or `source` itself if nothing of it fits."""
        example, splitting = source.example, self._settings.overflow == "split"
        if example is None or example.kind is Kind.SEGMENTS:
            return [source]
        cut = []
        if example.kind is Kind.TEXT:
            texts = self._text_parts(example, splitting)
            parts = [with_text(example, text, self._features) for text in texts]
        elif splitting:
            parts = self._split(example) if example.kind is Kind.CHAT else []
        else:
            parts = self._truncate(example)
            if parts and _last_question(parts[0]) != _last_question(example):
                cut = [Fault("prompt-cut", f"The last question loses its {self._settings.truncate}.")]
        if not any(map(self._fits, parts)):
            return [source]
        pieces = [
            rewritten(source, part.record, Flag.SPLIT if splitting else Flag.TRUNCATED, self._rules) for part in parts
        ]
        for new, part in zip(pieces, parts, strict=True):
            new.faults += cut
            if part.kind is Kind.TEXT and not part.text.strip():
                new.faults.append(Fault("too-long", "The text has a stretch of whitespace that is over the limit."))
            elif self._settings.train_on and not measure(self._rules, part).trained:
                new.faults.append(
                    Fault("too-long", "The row is over the limit, and a part of it has nothing to train.")
                )
        return pieces

    def _fits(self, example: Example) -> bool:
        limit = self._settings.limit
        if not example.segments:
            try:
                sides = filter(None, (example.messages, example.rejected))
                tokens = max(len(self._engine.tokenize(side, example.tools)) for side in sides)
            except RenderError:
                return False
            # An exact mask may add one stop token, which matters only for a row that is exactly at the limit.
            if tokens != limit or not (self._settings.train_on or example.kind in PAIRED):
                return tokens <= limit
        return 0 < measure(self._rules, example).tokens <= limit

    def _truncate(self, example: Example) -> list[Example]:
        """Remove the oldest exchanges, then the oldest calls, then a part of the question, until the row fits.

        Both sides of a pair keep one prompt, which is as short as the longer answer needs.
        """
        prompt = example.messages[: prompt_length(example)]
        starts = _exchange_starts(prompt)
        if not starts:
            return []
        opening, question = prompt[: starts[0]], prompt[starts[-1]]

        def row(turns: list[Message]) -> Example:
            return with_prompt(example, opening + turns, self._features)

        if found := self._first_fitting(starts, lambda start: row(prompt[start:])):
            return [found]
        # A call goes together with its results, and the last one stays.
        after = prompt[starts[-1] + 1 :]
        rounds = [index for index, message in enumerate(after) if message["role"] == "assistant"]
        if found := self._first_fitting(rounds[1:], lambda start: row([question, *after[start:]])):
            return [found]
        after, text = after[rounds[-1] if rounds else 0 :], question.get("content") or ""

        def asking(shorter: str) -> Example:
            return row([question | {"content": shorter}, *after])

        side = self._settings.truncate
        removed = bisect_left(range(len(text)), True, key=lambda count: self._fits(asking(_without(text, count, side))))
        for shorter in _clean_cuts(text, removed, side):
            if self._fits(asking(shorter)) and self._is_a_prompt(shorter.strip()):
                return [asking(shorter)]
        return []

    def _is_a_prompt(self, text: str) -> bool:
        """Whether enough is left of a question to be worth training on."""
        is_plainly_enough = len(text.split(None, 4 * _LEAST_PROMPT_TOKENS)) > 4 * _LEAST_PROMPT_TOKENS
        return is_plainly_enough or len(self._engine.encode(text)) >= _LEAST_PROMPT_TOKENS

    def _first_fitting(self, choices: Sequence[int], build: Callable[[int], Example]) -> Example | None:
        """The row of the first choice that fits. Later choices must make shorter rows."""
        index = bisect_left(choices, True, key=lambda choice: self._fits(build(choice)))
        return build(choices[index]) if index < len(choices) else None

    def _split(self, example: Example) -> list[Example]:
        """Cut a chat between exchanges. Each part has the system message, and as many exchanges as fit, or one."""
        messages = example.messages
        bounds = [*_exchange_starts(messages), len(messages)]

        def row(first: int, end: int) -> Example:
            return with_messages(example, messages[: bounds[0]] + messages[bounds[first] : bounds[end]], self._features)

        def fits(first: int, end: int) -> bool:
            return self._fits(row(first, end))

        # Templates drop the reasoning of earlier turns, so with reasoning a longer part can have fewer tokens.
        may_skip = len(bounds) > _MANY_EXCHANGES and not any(map(self._has_reasoning, messages))
        parts, first = [], 0
        while first < len(bounds) - 1:
            ends = range(first + 2, len(bounds))
            fitting = _count_leading(ends, partial(fits, first), may_skip)
            parts.append(row(first, first + 1 + fitting))
            first += 1 + fitting
        return parts

    def _has_reasoning(self, message: Message) -> bool:
        content = message.get("content")
        has_tag = isinstance(content, str) and self._engine.info.tag_pattern.search(content)
        return bool(has_tag) or any(map(message.get, REASONING_KEYS))

    def _text_parts(self, example: Example, everything: bool) -> list[str]:
        """Cut a text into pieces that fit. Unless `everything`, only the first piece that is not blank."""
        text, cuts = example.text, [0]
        while cuts[-1] < len(text):
            end = self._text_end(example, cuts[-1])
            if text[cuts[-1] : end].strip():
                if not everything:
                    return [text[cuts[-1] : end]]
            elif everything and len(cuts) > 1 and (word := _last_word_start(text, cuts[-2], cuts[-1])):
                # A blank piece is no row, so it takes the last word of the piece before it.
                cuts[-1], end = word, self._text_end(example, word)
            cuts.append(end)
        return [text[start:end] for start, end in pairwise(cuts)] if everything else []

    def _text_end(self, example: Example, start: int) -> int:
        """Where the longest piece from `start` that fits should end: at a paragraph, a sentence or a word."""
        text = example.text

        def is_over(end: int) -> bool:
            return not self._fits(with_text(example, text[start:end], self._features))

        reach = start + self._settings.limit
        while reach < len(text) and not is_over(reach):
            reach += reach - start
        reach = min(reach, len(text))
        if not is_over(reach):
            return reach
        reach = start + bisect_right(range(start + 1, reach), False, key=is_over)
        paragraph, sentence, word = _BREAKS
        half = (start + reach) // 2
        # An early cut costs `split` nothing, but would leave `truncate` with little more than a title.
        early = [(sentence, start)] if self._settings.overflow == "split" else []
        for pattern, floor in ((paragraph, half), (sentence, half), *early, (word, half)):
            matches = pattern.finditer(text, start, reach)
            ends = [match.end() for match in matches if match.end() > floor and text[start : match.start()].strip()]
            if end := next((end for end in reversed(ends) if not is_over(end)), None):
                return end
        ends = [end for end in range(reach, max(start, reach - _NEAR_CHARACTER), -1) if _is_character_start(text, end)]
        return next((end for end in ends if not is_over(end)), len(text))


def _last_question(example: Example) -> Message:
    prompt = example.messages[: prompt_length(example)]
    return prompt[_exchange_starts(prompt)[-1]]


def _gap(length: int, count: int, side: str) -> tuple[int, int]:
    """Where `count` characters at the start, middle or end of a text begin and end."""
    first = {"start": 0, "middle": (length - count) // 2, "end": length - count}[side]
    return first, first + count


def _without(text: str, count: int, side: str) -> str:
    first, end = _gap(len(text), count, side)
    return text[:first] + text[end:]


def _clean_cuts(text: str, count: int, side: str) -> Iterator[str]:
    """The text without at least `count` characters, best first: cut between words if near, else between characters."""
    first, end = _gap(len(text), count, side)
    spaces = _BREAKS[-1]
    heads, tails = [0], [len(text)]
    if side != "start":
        # Before a tail the space stays, to keep two words apart.
        near = spaces.finditer(text, max(first - _NEAR_WORD, 1), first + (side == "end"))
        heads = [space.start() if side == "end" else space.end() for space in near][::-1]
        heads += [at for at in range(first, max(first - _NEAR_CHARACTER, 0), -1) if _is_character_start(text, at)]
    if side != "end":
        near = takewhile(lambda space: space.end() <= end + _NEAR_WORD, spaces.finditer(text, max(end - 1, 0)))
        tails = [space.end() for space in near if space.end() < len(text)]
        tails += [at for at in range(end, min(end + _NEAR_CHARACTER, len(text))) if _is_character_start(text, at)]
    for attempt in range(max(len(heads), len(tails)) if heads and tails else 0):
        yield text[: heads[min(attempt, len(heads) - 1)]] + text[tails[min(attempt, len(tails) - 1)] :]


def _count_leading(items: range, holds: Callable[[int], bool], may_skip: bool) -> int:
    """For how many items `holds` is true before it first fails. With `may_skip`, it must not hold again after that."""
    if not may_skip:
        return sum(1 for _ in takewhile(holds, items))
    reach = 1
    while reach <= len(items) and holds(items[reach - 1]):
        reach *= 2
    return bisect_left(items, True, reach // 2, min(reach - 1, len(items)), key=lambda item: not holds(item))


def _last_word_start(text: str, start: int, end: int) -> int | None:
    """Where the last word of `text[start:end]` starts, or its last character if it has one word."""
    piece = text[start:end].rstrip()
    words = piece.rsplit(None, 1)
    at = len(piece) - (len(words[1]) if len(words) == 2 else 1)
    return start + at if at > 0 and piece[:at].strip() and _is_character_start(piece, at) else None


def _exchange_starts(messages: list[Message]) -> list[int]:
    """The indices of the user's questions. A user message that answers a tool call is a result, not a question."""
    questions = [index for index, message in enumerate(messages) if ROLES.get(message["role"]) == "user"]
    return questions[:1] + [index for index in questions[1:] if not _awaits_result(messages[index - 1])]


def _awaits_result(message: Message) -> bool:
    return message["role"] == "assistant" and has_call(message)


def _is_character_start(text: str, at: int) -> bool:
    """Whether a text can be cut here: not before an accent or a skin tone, nor inside a joined emoji or a flag."""
    character = text[at]
    if unicodedata.category(character) in ("Mn", "Mc", "Me") or character in _JOINERS or text[at - 1 : at] == "\u200d":
        return False
    first = at
    while first and _REGIONAL_INDICATORS[0] <= text[first - 1] <= _REGIONAL_INDICATORS[1]:
        first -= 1
    flags = at - first
    return not ("\U0001f3fb" <= character <= "\U0001f3ff" or "\U000e0020" <= character <= "\U000e007f" or flags % 2)
