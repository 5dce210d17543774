"""The fix for a row that a template refuses or prints only in part: other ways to write the same conversation."""

from collections.abc import Iterator
from functools import cache, partial, reduce
from itertools import product

from mlx_dataprep.formats.detect import kind_of
from mlx_dataprep.formats.native import to_example
from mlx_dataprep.records import Example, Json, Message
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.rewriting import Change, map_messages
from mlx_dataprep.rules.tools import with_arguments


def other_spellings(row: Row) -> Iterator[Json]:
    """Every combination of the changes below that alters the row, those with the fewest changes first."""
    seen = [row.example.record]
    for changes in _combinations():
        example = row.example
        for change in changes:
            example = _changed(example, row, change)
        if example.record not in seen:
            seen.append(example.record)
            yield example.record


def respelled(messages: list[Message]) -> Iterator[list[Message]]:
    """What `other_spellings` makes of one conversation. A rule tries these before its hint offers the fix."""
    seen = [messages]
    for changes in _combinations():
        if (other := reduce(lambda own, change: change(own), changes, messages)) not in seen:
            seen.append(other)
            yield other


@cache
def _combinations() -> list[list[Change]]:
    choices: list[list[Change | None]] = [
        [None, _system_in_first_question],
        [None, partial(with_arguments, form="object"), partial(with_arguments, form="string")],
        [None, _without_empty_fields, _with_empty_content],
    ]
    return sorted((list(filter(None, each)) for each in product(*choices)), key=len)[1:]


def _changed(example: Example, row: Row, change: Change) -> Example:
    record, features = map_messages(example, row.settings, change), row.settings.features
    if change in (_without_empty_fields, _with_empty_content) and not record.get("tools", True):
        record = {key: value for key, value in record.items() if key != "tools"}
    return to_example(record, kind_of(record, features), features)


def _system_in_first_question(messages: list[Message]) -> list[Message]:
    """Put the system text in front of the first user message, joined by a blank line."""
    count = next((n for n, message in enumerate(messages) if ROLES.get(message["role"]) != "system"), 0)
    opening = messages[: count + 1]
    if not count or opening[-1]["role"] != "user" or not all(isinstance(each.get("content"), str) for each in opening):
        return messages
    text = "\n\n".join(each["content"] for each in opening if each["content"].strip())
    return [opening[-1] | {"content": text}, *messages[count + 1 :]]


def _without_empty_fields(messages: list[Message]) -> list[Message]:
    """Remove null and empty fields. A tool's empty result is its answer, and stays."""

    def stays(message: Message, key: str) -> bool:
        return message[key] not in (None, "", []) or (key == "content" and not message.get("tool_calls"))

    return [{key: value for key, value in message.items() if stays(message, key)} for message in messages]


def _with_empty_content(messages: list[Message]) -> list[Message]:
    """The same, for a template that needs a content in every message."""
    return [
        each if each.get("content") is not None else each | {"content": ""} for each in _without_empty_fields(messages)
    ]
