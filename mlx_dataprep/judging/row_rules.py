"""Applies the registry's rules to single rows. Every path through the checker judges rows with this class."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.records import Example
from mlx_dataprep.rules.inputs import Rendered, Row, Size
from mlx_dataprep.rules.registry import Reads, Rule, rules
from mlx_dataprep.rules.row_settings import RowSettings

_SCREEN_BYTES = 2**26
_NO_MATCH = [0]
_SEARCHED_TOGETHER = 8


class RowRules:
    def __init__(self, settings: RowSettings, engine: Engine | None = None) -> None:
        self.settings, self.engine = settings, engine
        applied = [
            rule
            for rule in rules().values()
            if rule.check and rule.name not in settings.skipped and (engine or not rule.needs_model)
        ]
        self._by_reads = {reads: [rule for rule in applied if rule.reads is reads] for reads in Reads}
        self._about_words = [*self._by_reads[Reads.TEXT], *self._by_reads[Reads.TOKENS]]
        self._candidates: dict[tuple[int, ...], list[Rule]] = {(): self._about_words}
        self._unscreened = [rule for rule in self._about_words if not rule.screen]
        self._longest = min(settings.limit, settings.context or settings.limit)

    def structure(self, example: Example) -> list[Fault]:
        return _apply(self._by_reads[Reads.STRUCTURE], Row(example, self.settings))

    def candidates(self, texts: Sequence[str]) -> list[Rule]:
        """The TEXT and TOKENS rules that could find something in these texts. One search serves all their screens."""
        subject = "\0".join(("", *texts, ""))
        matched = self._screens.Match(subject.encode("utf-8", "replace"))
        if matched == _NO_MATCH:
            return self._unscreened
        key = tuple(matched or ())
        if key not in self._candidates:
            self._candidates[key] = [
                rule for number, rule in enumerate(self._about_words, 1) if not rule.screen or number in key
            ]
        return self._candidates[key]

    def candidates_by_row(self, rows: Sequence[Sequence[str]]) -> dict[int, list[Rule]]:
        """`candidates` for the rows that have any, by index.

        Few rows do, and starting a search costs more than reading a row, so several rows are searched together first.
        """
        found = {}
        for start in range(0, len(rows), _SEARCHED_TOGETHER):
            group = rows[start : start + _SEARCHED_TOGETHER]
            if self.candidates([*chain.from_iterable(group)]):
                found.update(
                    {index: own for index, texts in enumerate(group, start) if (own := self.candidates(texts))}
                )
        return found

    def text(self, example: Example, candidates: Iterable[Rule]) -> list[Fault]:
        wanted = [rule for rule in candidates if rule.reads is Reads.TEXT]
        return _apply(wanted, Row(example, self.settings, self.engine))

    def rendered(self, rendered: Rendered) -> list[Fault]:
        return _apply(self._by_reads[Reads.TEMPLATE], rendered) + _apply(self._by_reads[Reads.TOKENS], rendered)

    def length(self, tokens: int, trained: int, is_paired: bool = False) -> list[Fault]:
        if trained and tokens <= self._longest:
            return []
        return _apply(self._by_reads[Reads.LENGTH], Size(tokens, trained, self.settings, is_paired))

    @cached_property
    def _screens(self) -> Any:
        patterns = []
        for rule in self._about_words:
            screen = rule.screen(self.engine.info) if callable(rule.screen) and self.engine else rule.screen
            patterns.append(screen if screen and isinstance(screen, str) else "^")
        return _compiled(tuple(patterns))


@lru_cache(2)
def _compiled(patterns: tuple[str, ...]) -> Any:
    """An RE2 set in which the patterns are numbered from 1. It gets faster with use, so it is kept between checks."""
    import re2

    options = re2.Options()
    options.max_mem = _SCREEN_BYTES
    screens = re2.Set.SearchSet(options)
    # The first one always matches. So no match at all means that the search failed, and then every rule runs.
    for pattern in ("^", *patterns):
        screens.Add(pattern)
    screens.Compile()
    return screens


def reads_tokens(candidates: Iterable[Rule]) -> bool:
    """Whether a row with these candidates must be rendered by itself, for a rule that reads its tokens."""
    return any(rule.reads is Reads.TOKENS for rule in candidates)


def _apply(wanted: Iterable[Rule], subject: object) -> list[Fault]:
    faults = [fault for rule in wanted for fault in rule.check(subject)]  # type: ignore[misc]
    return list(dict.fromkeys(faults)) if len(faults) > 1 else faults
