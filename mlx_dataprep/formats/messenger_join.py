"""Joins a messenger's posts into conversations: the named speakers are the assistant, and everyone else is the user."""

import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from mlx_dataprep.errors import did_you_mean
from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.formats.converter import Converter
from mlx_dataprep.formats.fields import LeftOut, Unconvertible, as_json_text
from mlx_dataprep.formats.message_store import MessageStore
from mlx_dataprep.formats.messages import message_of
from mlx_dataprep.formats.services.messengers import Messenger
from mlx_dataprep.formats.speakers import (
    SKIP,
    count_skipped,
    everyone_else_is_user,
    role_of,
    unknown_speaker,
    with_weight,
)
from mlx_dataprep.formats.transcript_join import Joined, TranscriptJoiner
from mlx_dataprep.formats.transcript_order import StoredMessage
from mlx_dataprep.records import Json
from mlx_dataprep.sources.raw import BadRow, RawRow

DEFAULT_GAP = "6h"
_LISTED = 12


class MessengerJoiner(TranscriptJoiner):
    has_repeats_within_files = False

    def __init__(
        self, converter: Converter, adapter: type[Messenger], max_bytes: int, gap: str | None, fix: Collection[str]
    ) -> None:
        super().__init__(converter, max_bytes, gap or DEFAULT_GAP, fix)
        self._adapter, self.is_in_order = adapter(self._reading.omitted), adapter.is_in_order
        self._speakers: Counter[str] = Counter()
        self._first: RawRow | None = None
        self._has_assistant = False
        self._reading.roles = {}  # a person may be called Bard, or Ai
        everyone_else_is_user(self._reading)

    def prepare(self, file: str, sample: list[Any]) -> None:
        """The adapter knows the columns."""

    def _read(self, row: RawRow) -> tuple[str, StoredMessage | None]:
        try:
            post = self._adapter.post(row)
        except LeftOut as left_out:
            self._reading.omitted[left_out.kind] += 1
            return "", None
        if post is None:
            return "", None
        self._first = self._first or row
        names = [unicodedata.normalize("NFC", name) for name in post.names if name.strip()] or ["(no name)"]
        self._speakers[names[0]] += 1
        roles = [role_of(name, self._reading) for name in names]
        role = next((role for role in (SKIP, "assistant", "system", "user") if role in roles), None)
        if role == SKIP:
            count_skipped(names[0], self._reading)
            return post.chat, None
        self._has_assistant |= role == "assistant"
        if "assistant" not in self._reading.mapped_speakers:
            return "", None  # only the speakers are of use
        converted: Json | Fault
        if role:
            message = with_weight(message_of(role, post.text), self._reading)
            converted = self._converter.with_kept({"messages": [message]}, row.value)
        else:
            self._unknown.setdefault(names[0].lower(), names[0])
            converted = unknown_speaker(names[0], self._reading)
        if not post.time:
            raise Unconvertible("The message has no time.")
        self._sorter.dates.add(post.time)
        return post.chat, StoredMessage(row.file, row.line, row.value, post.time, names[0], converted, post.is_thread)

    def _load(self, store: MessageStore) -> Iterator[Joined]:
        if self._has_assistant or not self._first:
            yield from super()._load(store)
            return
        message = "Nothing says which speaker the model is to learn from."
        if named := self._reading.mapping.get("assistant"):
            names = {name.lower(): name for name in self._speakers}
            message = f"No speaker is called {quoted(named)}.{did_you_mean(named, names)}"
        fault = Fault("unknown-role", message).offering(
            *self.choices(), hint=f"Add --map assistant=NAME. {self.speakers}"
        )
        yield BadRow(fault.at(self._first.file, self._first.line), as_json_text(self._first.value).encode())

    def choices(self, **settings: str) -> list[Remedy]:
        return [
            Remedy.unsafe(**settings, map=(f"assistant={name}",)) for name, _ in self._speakers.most_common(_LISTED)
        ]

    @property
    def speakers(self) -> str:
        """A sentence that lists the speakers with their numbers of messages."""
        counts = [f"{quoted(name, 60)} ({count:,})" for name, count in self._speakers.most_common(_LISTED)]
        more = f" and {len(self._speakers) - _LISTED:,} more" if len(self._speakers) > _LISTED else ""
        return f"The speakers, with their messages: {', '.join(counts) or 'none'}{more}. The others become the user."

    def _gap_in(self, first: StoredMessage) -> float:
        return math.inf if first.is_in_thread else super()._gap_in(first)

    def _doubt(self, messages: list[StoredMessage]) -> Fault | None:
        """A messenger has neither staff notes nor conversations' ids."""
        return None
