"""Groups messages by conversation in a SQLite file, since those of one conversation can be anywhere in a source."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from mlx_dataprep.errors import OutputError
from mlx_dataprep.sources.raw import OVERRUN_BYTES
from mlx_dataprep.storage.scratch import scratch_folder


class MessageStore:
    """Add every message, then read the groups. A message's number is its place in the order of adding."""

    def __init__(self, database: sqlite3.Connection, max_bytes: int) -> None:
        self._database, self._limit = database, max_bytes + OVERRUN_BYTES
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -8000;"
            " CREATE TABLE messages (conversation TEXT, position TEXT, message BLOB);"
        )

    def add(self, key: str, message: Any, order: str | None = None) -> None:
        """Without a message, this only records that the conversation exists."""
        data = None if message is None else pickle.dumps(message)
        self._database.execute("INSERT INTO messages VALUES (?, ?, ?)", (ascii(key), order, data))

    def groups(self) -> Iterator[tuple[str, bool]]:
        """Each group's key and whether it has messages, in the order of their first messages."""
        self._database.execute("CREATE INDEX by_conversation ON messages (conversation)")
        for key, first in self._database.execute(
            "SELECT conversation, MIN(CASE WHEN message IS NOT NULL THEN rowid END) AS first FROM messages"
            " GROUP BY conversation ORDER BY first"
        ):
            yield key, first is not None

    def orders(self, key: str) -> Iterator[tuple[int, str]]:
        """The number of each message of a group, and the text that orders it."""
        return self._database.execute(f"SELECT rowid, position {_OF_GROUP}", (key,))

    def group(self, key: str) -> tuple[list[Any], bool]:
        """A group's messages, and whether that is all of them: one far over a row's limit is cut short."""
        return self._loaded(self._database.execute(f"SELECT message {_OF_GROUP}", (key,)))

    def numbered(self, numbers: Iterable[int]) -> tuple[list[Any], bool]:
        """As `group`, for the messages with these numbers."""
        query = "SELECT message FROM messages WHERE rowid = ?"
        return self._loaded(self._database.execute(query, (int(number),)).fetchone() for number in numbers)

    def _loaded(self, rows: Iterable[tuple[bytes]]) -> tuple[list[Any], bool]:
        messages, size = [], 0
        for (data,) in rows:
            messages.append(pickle.loads(data))
            if (size := size + len(data)) > self._limit:
                return messages, False
        return messages, True


_OF_GROUP = "FROM messages WHERE conversation = ? AND message IS NOT NULL ORDER BY rowid"


@contextmanager
def message_store(max_bytes: int) -> Iterator[MessageStore]:
    with scratch_folder() as folder:
        try:
            with closing(sqlite3.connect(folder / "messages.db", check_same_thread=False)) as database:
                yield MessageStore(database, max_bytes)
        except sqlite3.Error as error:
            advice = "Free some space, or set TMPDIR to a folder on a larger disk."
            raise OutputError(f"Cannot sort the messages in {folder.parent}: {error}. {advice}") from None
