"""Joins a messenger's posts into conversations: the named speakers are the assistant, and everyone else is the user."""

import math
import unicodedata
from collections.abc import Collection
from typing import Any

from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.converter import Converter
from mlx_dataprep.formats.fields import LeftOut, Unconvertible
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
from mlx_dataprep.formats.transcript_join import TranscriptJoiner
from mlx_dataprep.formats.transcript_order import StoredMessage
from mlx_dataprep.records import Json
from mlx_dataprep.sources.raw import RawRow

DEFAULT_GAP = "6h"


class MessengerJoiner(TranscriptJoiner):
    has_repeats_within_files = False

    def __init__(
        self, converter: Converter, adapter: type[Messenger], max_bytes: int, gap: str | None, fix: Collection[str]
    ) -> None:
        super().__init__(converter, max_bytes, gap or DEFAULT_GAP, fix)
        self._adapter, self.is_in_order = adapter(self._reading.omitted), adapter.is_in_order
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
        names = [unicodedata.normalize("NFC", name) for name in post.names if name.strip()] or ["(no name)"]
        roles = [role_of(name, self._reading) for name in names]
        role = next((role for role in (SKIP, "assistant", "system", "user") if role in roles), None)
        text = "" if role == SKIP else post.text
        if post.text:
            self.speakers.add(names[0], role, row, id=names[-1])
            if role == SKIP:
                count_skipped(names[0], self._reading)
        if not text and role != "assistant":
            role = "user"
        if "assistant" not in self._reading.mapped_speakers:
            return "", None  # only the speakers are of use
        converted: Json | Fault
        if role:
            message = with_weight(message_of(role, text), self._reading)
            converted = self._converter.with_kept({"messages": [message]}, row.value)
        else:
            self._unknown.setdefault(names[0].lower(), names[0])
            converted = unknown_speaker(names[0], self._reading)
        if not post.time:
            raise Unconvertible("The message has no time.")
        self._sorter.dates.add(post.time)
        return post.chat, StoredMessage(row.file, row.line, row.value, post.time, names[0], converted, post.is_thread)

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *self.speakers.namesakes]

    def _gap_in(self, first: StoredMessage) -> float:
        return math.inf if first.is_in_thread else super()._gap_in(first)

    def _doubt(self, messages: list[StoredMessage]) -> Fault | None:
        """A messenger has neither staff notes nor conversations' ids."""
        return None
