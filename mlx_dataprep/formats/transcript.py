"""Tables with one message per row, as help desks and chat apps export them: the cells of one row, and its message.

`transcript_columns` finds the columns, and `transcript_join` joins the messages into conversations.
"""

import re
from functools import lru_cache
from typing import Any

from mlx_dataprep.findings import quoted
from mlx_dataprep.formats.conversations import with_system
from mlx_dataprep.formats.fields import Fields, Reading, Unconvertible, as_switch, as_text
from mlx_dataprep.formats.messages import read_message
from mlx_dataprep.formats.order_keys import from_serial
from mlx_dataprep.formats.speakers import role_of, unknown_speaker
from mlx_dataprep.formats.tools import link_calls, tools_of
from mlx_dataprep.records import Json

SYSTEM_KEY = ""  # holds a row's system message until the join; no kept column has this name
PRIVACY_FIELDS = ("private", "public")
# Other columns of a message. A help desk's `name` or `weight` means something else, so those are read only if mapped.
_MESSAGE_COLUMNS = ("tool_calls", "tool_call_id", "reasoning_content", "thinking")
_MAPPED_ONLY = ("name", "weight", "reasoning")
_SWITCHES = {"yes": True, "no": False, "y": True, "n": False, "t": True, "f": False, "1.0": True, "0.0": False}
_PRIVATE = re.compile(
    r"(private|internal|intern|hidden|whisper|confidential|restricted)(note|comment|message|reply|only)?"
    r"|(staff|agent|team|admin|work)s?(notes?|only)|notes?|notpublic|nonpublic"
)
_PUBLIC = re.compile(
    r"(public|external|extern|customer|visible)(note|comment|message|reply|visible|facing)?|everyone|all|normal|regular"
    r"|reply|message|comment|question|answer|response|e?mail|chat|sms|(in|out)(bound|going|coming)"
)
_MIDNIGHT = re.compile(r"[ T]00:00:00$")


def plain(name: str) -> str:
    """A name without case or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def cell_text(fields: Fields, name: str) -> str:
    """An id or a speaker as text, so that 7 and "7" are equal and "007" is not."""
    return _text(fields.get(name), name)


def _text(value: Any, name: str) -> str:
    return "" if value is None else as_text(value, name).strip()


def order_text(fields: Fields, columns: str) -> str:
    """The cell that orders a message. `columns` names one column, or a date's and a time's as Date+Time."""
    if "+" not in columns or fields.column(columns) is not None:
        return _text(fields.column(columns), "order")
    date, *times = (_text(fields.column(column.strip()), "order") for column in columns.split("+"))
    return " ".join([_MIDNIGHT.sub("", from_serial(date)), *times]).strip()


@lru_cache(maxsize=4096)
def marks_note(text: str, field: str | None) -> bool | None:
    """Whether a cell marks a staff note, or None if it cannot tell. `field` says what true and false mean there."""
    if field and (switch := _SWITCHES.get(text.lower(), as_switch(text))) is not None:
        return switch == (field == "private")
    return True if _PRIVATE.fullmatch(plain(text)) else False if not text or _PUBLIC.fullmatch(plain(text)) else None


def is_private(fields: Fields) -> bool:
    """Whether a mapped `private` or `public` column marks a staff note. COLUMN:VALUE or COLUMN:START* says how."""
    marks = []
    for field in PRIVACY_FIELDS:
        if not (column := fields.reading.mapping.get(field)):
            continue
        if (value := fields.get(field)) is None and ":" in column:
            column, _, wanted = column.partition(":")
            if (value := fields.column(column)) is not None:
                fields.reading.found.add(field)
            cell = _text(value, field).lower()
            fits = (
                cell.startswith(each[:-1]) if each.endswith("*") else cell == each for each in wanted.lower().split("|")
            )
            marks.append(any(fits) == (field == "private"))
        elif (mark := marks_note(_text(value, field)[:80], field)) is not None:
            marks.append(mark)
        else:
            hint = f"Name the value that marks a note, as in --map {quoted(f'private={column}:VALUE', 80)}."
            raise Unconvertible(f"{quoted(column)} does not say whether the message is private.", hint)
    return any(marks)


def message_row(fields: Fields) -> Json:
    """Convert one row to a chat that holds its one message."""
    reading = fields.reading
    # The join reads these, so they are not left out.
    if "conversation" in reading.mapping:
        fields.get("conversation")
    if columns := reading.mapping.get("order"):
        order_text(fields, columns)
    is_private(fields)
    speaker = cell_text(fields, "role")
    if not speaker and role_of(speaker, reading) is None:
        raise Unconvertible("The message has no speaker.", "Fill it in, or map another column.", "unknown-role")
    if (role := role_of(speaker, reading)) is None:
        raise Unconvertible.of(unknown_speaker(speaker, reading))
    extras = (*_MESSAGE_COLUMNS, *(name for name in _MAPPED_ONLY if name in reading.mapping))
    item = {name: value for name in extras if (value := fields.get(name)) not in (None, "")}
    item |= {"role": role, "content": fields.get("content")}
    messages = [read_message(Fields(item, Reading(options=reading.options, trained=reading.trained)), role, 1)]
    row = {"messages": messages}
    if "system" in reading.mapping and (system := fields.optional_text("system")):
        row[SYSTEM_KEY] = with_system(fields, [], system)
    return row | (tools_of(fields) if fields.has("tools") else {})


def joined_chats(rows: list[Json]) -> Json:
    """Join one-message chats. Each other field takes its first value that is not empty."""
    joined: Json = {"messages": [message for row in rows for message in row["messages"]]}
    for row in rows:
        joined |= {name: value for name, value in row.items() if joined.get(name, "") == ""}
    if (system := joined.pop(SYSTEM_KEY, None)) and joined["messages"][0]["role"] != "system":
        joined["messages"][:0] = system
    link_calls(joined["messages"])
    return joined
