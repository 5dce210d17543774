"""Counts the speakers of a chat, so that the user can choose whom the model is to learn from."""

from collections import Counter
from collections.abc import Iterator

from mlx_dataprep.errors import did_you_mean
from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.formats.fields import as_json_text, listed
from mlx_dataprep.sources.raw import BadRow, RawRow

_LISTED, _MOST_COUNTED = 12, 100_000


class SpeakerCounts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: RawRow | None = None
        self._has_assistant = False
        self._assistants: dict[str, str] = {}  # their names, by id

    def add(self, name: str, role: str | None, row: RawRow, id: str = "") -> None:
        self._first = self._first or row
        if role == "assistant" and len(self._assistants) < _LISTED:
            self._assistants[id] = name
        self._has_assistant |= role == "assistant"
        if len(self._counts) < _MOST_COUNTED or name in self._counts:
            self._counts[name] += 1

    @property
    def namesakes(self) -> Iterator[str]:
        """A note for each name that makes several people the assistant."""
        for name in dict.fromkeys(self._assistants.values()):
            if len(ids := [id for id, own in self._assistants.items() if own == name]) > 1:
                yield f"{quoted(name)} is the name of {listed(ids)}. To learn from one of them, map that id."

    def choices(self, **settings: str) -> list[Remedy]:
        return [Remedy.unsafe(**settings, map=(f"assistant={name}",)) for name, _ in self._counts.most_common(_LISTED)]

    def __str__(self) -> str:
        counts = [f"{quoted(name, 60)} ({count:,})" for name, count in self._counts.most_common(_LISTED)]
        more = f" and {len(self._counts) - _LISTED:,} more" if len(self._counts) > _LISTED else ""
        return f"The speakers, with their messages: {', '.join(counts) or 'none'}{more}. The others become the user."

    def without_assistant(self, named: str | None) -> BadRow | None:
        """The fault of a chat in which no speaker is the assistant. `named` is whom the user mapped."""
        if self._has_assistant or not self._first:
            return None
        message = "Nothing says which speaker the model is to learn from."
        if named:
            message = f"No speaker is called {quoted(named)}.{did_you_mean(named, map(str.lower, self._counts))}"
        fault = Fault("unknown-role", message, f"Add --map assistant=NAME. {self}", remedies=tuple(self.choices()))
        return BadRow(fault.at(self._first.file, self._first.line), as_json_text(self._first.value).encode())
