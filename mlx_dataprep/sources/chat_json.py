"""Reads the JSON of Telegram Desktop and DiscordChatExporter: one object, with lists of messages deep inside it."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.records import Json
from mlx_dataprep.sources.json_files import JsonDocument
from mlx_dataprep.sources.raw import BadRow, FileContext, RawRow, Row

_KEY = re.compile(rb'"((?:[^"\\]|\\.)*+)"\s*:\s*')
_LEADS_TO_CHATS, _DESCRIBES_CHAT = (b"chats", b"left_chats", b"list"), (b"id", b"name", b"type", b"channel")
_MOST_LEVELS = 5
_SCALAR = re.compile(rb'"(?:[^"\\\n]++|\\.?)*+"?|[\w.+-]++')


class ChatDocument(JsonDocument):
    """Each message is a row, with `service` and with the description of its `chat`."""

    def __init__(self, file: FileContext, chunks: Iterator[bytes], service: str) -> None:
        super().__init__(file, chunks)
        self._service = service

    def __iter__(self) -> Iterator[Row]:
        levels: list[tuple[bytes, Json]] = []  # for each open list or object, its key and what it says of a chat
        while self._skip_between():
            self._look_ahead(2**10)
            if self._data[self._at] in b"]}" and levels:
                levels.pop()
                self._move(1)
                continue
            if levels and levels[-1][0] == b"messages":
                about = {"service": self._service, "chat": levels[-2][1]}
                yield from (_described(row, about) for row in self._next_rows())
                continue
            key = b""
            if levels and (found := _KEY.match(self._data, self._at)):
                key = found[1]
                self._move(len(found[0]))
                if not self._skip_between():
                    break
            is_entered = (not key or key in (b"messages", *_LEADS_TO_CHATS)) and len(levels) < _MOST_LEVELS
            if is_entered and self._data[self._at] in b"[{":
                levels.append((key, {}))
                self._move(1)
            elif key in _DESCRIBES_CHAT:
                levels[-1][1].update((key.decode(), row.value) for row in self._next_rows() if isinstance(row, RawRow))
            else:
                self._move(self._length())
        if levels:
            fault = Fault("invalid-json", "The file ends before its chats do.", "Export it again, and let that finish.")
            yield BadRow(fault.at(self._file.name, self._line), b"")

    def _scan(self) -> int | None:
        """An object's last value ends at the brace, which a row's never does."""
        if self._data[self._at] not in b"{[" and (scalar := _SCALAR.match(self._data, self._at)):
            return scalar.end() - self._at if scalar.end() < len(self._data) else None
        return super()._scan()


def _described(row: Row, about: Json) -> Row:
    return row._replace(value=row.value | about) if isinstance(row, RawRow) and isinstance(row.value, dict) else row
