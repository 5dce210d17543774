"""The texts of a row that people or a model wrote, for rules to read and fixes to change. A tool's result is data."""

from collections.abc import Callable, Iterator

from mlx_dataprep.records import REASONING_KEYS, Json, Kind, Message
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.rewriting import map_messages


def _prose_keys(message: Message) -> list[str]:
    keys = () if ROLES.get(message["role"]) == "tool" else ("content", *REASONING_KEYS)
    return [key for key in keys if isinstance(message.get(key), str)]


def prose_of(row: Row) -> Iterator[tuple[str, str]]:
    """Each text, after its name for a finding's message."""
    yield from (("The text", text) for text, _ in row.example.segments)
    for messages in row.conversations:
        for number, message in enumerate(messages, 1):
            yield from ((f"Message {number}", message[key]) for key in _prose_keys(message))


def map_prose(row: Row, change: Callable[[str], str]) -> Json:
    """The record with each of those texts changed."""
    example, record = row.example, row.example.record
    if example.kind is Kind.TEXT:
        return record | {row.settings.features.text: change(example.text)}
    if example.kind is Kind.SEGMENTS:
        return record | {"segments": [part | {"text": change(part["text"])} for part in record["segments"]]}

    def changed(messages: list[Message]) -> list[Message]:
        return [message | {key: change(message[key]) for key in _prose_keys(message)} for message in messages]

    return map_messages(example, row.settings, changed)
