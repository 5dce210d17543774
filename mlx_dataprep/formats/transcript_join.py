"""Joins a transcript's messages into conversations. Memory holds one conversation at a time."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from mlx_dataprep.findings import Fault, Remedy, plural, quoted, size_text, type_name
from mlx_dataprep.formats.chat_streams import as_turns, between_lost_turns, cut, is_lost, parse_gap
from mlx_dataprep.formats.conversations import whole_exchanges
from mlx_dataprep.formats.converter import Converter
from mlx_dataprep.formats.fields import Fields, LeftOut, Unconvertible, as_json_text, column_names
from mlx_dataprep.formats.message_store import MessageStore, message_store
from mlx_dataprep.formats.speaker_counts import SpeakerCounts
from mlx_dataprep.formats.speakers import (
    SKIP,
    count_skipped,
    everyone_else_is_user,
    is_mapped,
    map_flags,
    role_of,
    with_speaker_choices,
)
from mlx_dataprep.formats.transcript import cell_text, is_private, joined_chats, order_text
from mlx_dataprep.formats.transcript_columns import OrderColumns, default_columns, guess_order, with_other_half
from mlx_dataprep.formats.transcript_doubts import DamagedIds, NoteMarks, repeats
from mlx_dataprep.formats.transcript_notes import join_notes
from mlx_dataprep.formats.transcript_order import BadOrder, Sorter, StoredMessage, unclear_dates
from mlx_dataprep.formats.unused import UNUSED_FIELD
from mlx_dataprep.records import Json
from mlx_dataprep.sources.raw import BadRow, RawRow, Row

REPEATED, ROLE_ORDER = "repeated-message", "role-order"
_MAX_UNKNOWN = 12
_REVERSED = "reversed"  # as --map order=, for a file that has the newest message first


class JoinedConversation(NamedTuple):
    """`file` and `line` are those of its first message in the source."""

    file: str
    line: int
    row: Json
    originals: list[Any]  # the source rows, without the skipped ones


Joined = JoinedConversation | BadRow


class TranscriptJoiner:
    """Call `prepare` for each file, and `conversations` once. The other attributes are complete afterwards.

    `fix` holds the rules that the user fixes.
    """

    is_in_order = False  # see `chat_streams.cut`
    has_repeats_within_files = True

    def __init__(self, converter: Converter, max_bytes: int, gap: str | None, fix: Collection[str] = ()) -> None:
        self._converter, self._reading, self._limit, self._fix = converter, converter.reading, max_bytes, fix
        self._gap = parse_gap(gap) if gap else None
        self._sorter = Sorter(self._reading.mapping.get("dates"))
        self._reading.found.add("dates")
        self._unread_order: OrderColumns | None = None
        self._is_reversed = False
        self._marks, self._ids = NoteMarks(self._reading.mapping), DamagedIds()
        self._unknown: dict[str, str] = {}  # speakers without a role, by their name in lower case
        self._counts: Counter[str] = Counter()
        self._column_notes: list[str] = []
        self.speakers = SpeakerCounts()  # only of a stream without ids
        self.faults: list[Fault] = []
        self.fixed: Counter[str] = Counter()  # conversations, by the fix that changed them

    def prepare(self, file: str, sample: list[Any]) -> None:
        """Find the columns from a file's first rows."""
        mapping = self._reading.mapping
        if mapping.get("order") == _REVERSED and _REVERSED not in column_names(sample):
            mapping["order"], self._is_reversed = "", True
        guessed = default_columns(file, sample, mapping, has_gap=bool(self._gap))
        mapping |= guessed
        if (order := mapping.get("order")) and (both := with_other_half(order, sample, mapping)) != order:
            guessed["order"] = mapping["order"] = both
        if renamed := [(field, column) for field, column in guessed.items() if field != column.lower()]:
            self._column_notes.append(f"columns as with {map_flags(renamed)}.")
        self._converter.require_columns(sample, ("conversation", "role", "content", "order"))
        self._reading.found.add("order")
        if "order" not in mapping and (unread := self._unread_order or guess_order(sample, mapping)):
            self._unread_order = unread
        if not mapping.get("conversation"):
            everyone_else_is_user(self._reading)

    @property
    def is_in_doubt(self) -> bool:
        """Whether some conversation may be wrong in a way that no fix cures."""
        seen = self._sorter.counts
        is_order_unclear = seen["dotted"] or (seen["with ties"] and seen["moved"])
        is_asked = any(fault.rule != REPEATED for fault in self.faults)
        counts = self._counts
        return bool(is_asked or is_order_unclear or self._seems_reversed or counts["homeless"] or counts["bot"])

    @property
    def _seems_reversed(self) -> bool:
        return 2 * self._counts["backwards"] > self._counts["joined"]

    @property
    def notes(self) -> list[str]:
        notes = join_notes(self._counts + self._sorter.counts, seems_reversed=self._seems_reversed)
        return [*dict.fromkeys(self._column_notes), *notes]

    @property
    def remedies(self) -> list[Remedy]:
        """What would cure faults that the check is going to find, where only the join can."""
        is_ordered = bool(self._reading.mapping.get("order")) or self._is_reversed
        return [Remedy.safe(map=("greeting=",))] * (is_ordered and bool(self._counts["greeted"]))

    def conversations(self, rows: Iterable[Row]) -> Iterator[Joined]:
        """Yield the conversations in the order of their first messages. One bad message fails its conversation."""
        with message_store(self._limit) as store:
            yield from self._store(rows, store)
            yield from self._load(store)
        self.faults += self._marks.faults

    def _store(self, rows: Iterable[Row], store: MessageStore) -> Iterator[BadRow]:
        """Store each message, and yield the rows that belong to no conversation."""
        for row in rows:
            if isinstance(row, RawRow):
                try:
                    if not isinstance(row.value, dict):
                        raise Unconvertible(f"The row is {type_name(row.value)}, not an object.")
                    conversation, message = self._read(row)
                except Unconvertible as error:
                    row = BadRow(error.fault.at(row.file, row.line), as_json_text(row.value).encode())
                else:
                    if message or conversation:
                        store.add(conversation, message, message.order if message else None)
                    continue
            self._counts["homeless"] += 1
            yield row

    def _read(self, row: RawRow) -> tuple[str, StoredMessage | None]:
        """The row's conversation, and its message unless that is skipped."""
        mapping, fields = self._reading.mapping, Fields(row.value, self._reading)
        conversation = cell_text(fields, "conversation") if mapping.get("conversation") else ""
        self._ids.add(conversation)
        order, speaker = None, ""
        converted: Json | Fault
        try:
            if columns := mapping.get("order"):
                self._sorter.dates.add(order := order_text(fields, columns))
            elif self._unread_order:
                with suppress(Unconvertible):
                    self._sorter.dates.add(order := order_text(fields, self._unread_order.columns))
            speaker = cell_text(fields, "role")
            role = role_of(speaker, self._reading)
            if not mapping.get("conversation"):
                self.speakers.add(speaker, role, row)
            if role == SKIP:
                count_skipped(speaker, self._reading)
                return conversation, None
            if is_private(fields):
                self._counts["private"] += 1
                return conversation, None
            if role is None and speaker and len(self._unknown) < _MAX_UNKNOWN:
                self._unknown.setdefault(speaker.lower(), speaker)
            [converted] = self._converter.convert(row.value)
        except Unconvertible as error:
            converted = error.fault
        if not conversation and mapping.get("conversation"):
            column = quoted(mapping["conversation"])
            raise Unconvertible(f"The row has no value for {column}.", "Give every message its conversation's id.")
        message = StoredMessage(row.file, row.line, row.value, order, speaker, converted)
        self._reading.omitted["empty message{s}"] += bool(self._gap) and is_lost(message)
        return conversation, message

    def _load(self, store: MessageStore) -> Iterator[Joined]:
        if unanswered := self.speakers.without_assistant(self._reading.mapping.get("assistant")):
            yield unanswered
            return
        for key, has_messages in store.groups():
            if not has_messages:
                self._counts["all skipped"] += 1
            elif self._gap:
                yield from self._stream(store, key)
            else:
                yield from self._conversation(*store.group(key))

    def _gap_in(self, first: StoredMessage) -> float:
        """The pause that ends a conversation, in the stream that starts with this message."""
        return self._gap or math.inf

    def _stream(self, store: MessageStore, key: str) -> Iterator[Joined]:
        [first], _ = store.numbered([next(store.orders(key))[0]])
        cuts = cut(lambda: store.orders(key), self._gap_in(first), self._sorter, is_in_order=self.is_in_order)
        if cuts is None:
            text = "Day and month cannot be told apart in this chat's dates, and that changes its conversations."
            yield _bad([first], unclear_dates(text))
            return
        for number in cuts.untimed:
            hint = "Write it as a time such as 2026-03-01 09:10, or name another column with --map order="
            yield _bad(store.numbered([number])[0], Fault("invalid-record", "The message's time cannot be read.", hint))
        for numbers in cuts.conversations():
            messages, is_whole = store.numbered(numbers)
            for stretch in between_lost_turns(messages) if is_whole else [messages]:
                yield from self._conversation(stretch, is_whole)

    def _conversation(self, messages: list[StoredMessage], is_whole: bool) -> Iterator[Joined]:
        first = messages[0]
        if not is_whole:
            text = f"The conversation is over {size_text(self._limit)}, so dropping it lists only its first row."
            way = "Use a shorter --gap" if self._gap else "Check that --map conversation= names the conversation's id"
            yield _bad([first], Fault("line-too-long", text, f"{way}, or raise --max-line-bytes."))
            return
        try:
            ordered = self._checked(messages)
            rows = as_turns(ordered) if self._gap else [each.converted for each in ordered]
            row = joined_chats([row for row in rows if isinstance(row, dict)])
            if self._gap:
                row["messages"] = whole_exchanges(row["messages"], self._reading.omitted)
        except (Unconvertible, BadOrder) as error:
            yield _bad(messages, error.fault)
        except LeftOut as left_out:
            self._reading.omitted[left_out.kind] += 1
        else:
            self._counts.update(messages=len(ordered), joined=1, spanning=first.file != messages[-1].file)
            originals = [message.original for message in messages]
            yield JoinedConversation(first.file, first.line, self._converter.with_feature_names(row), originals)

    def _checked(self, messages: list[StoredMessage]) -> list[StoredMessage]:
        """The messages to join, in order. Raises if one is faulty, or if joining turns could hide a fault."""
        for each in messages:
            if isinstance(fault := each.converted, Fault):
                if fault.rule == "unknown-role" and each.speaker and len(self._unknown) > 1:
                    fault = with_speaker_choices(fault, list(self._unknown.values()))  # all have been seen by now
                raise Unconvertible.of(fault.at(each.file, each.line))
        messages = self._ordered(self._without_repeats(messages))
        doubt = self._doubt(messages)
        messages = messages if self._gap else self._without_greeting(messages)
        neighbours = [(one, other) for one, other in pairwise(messages) if one.role == other.role != "tool"]
        if doubt and neighbours and (self._gap or ROLE_ORDER in self._fix):
            raise Unconvertible.of(doubt)
        self._counts["bot"] += any(
            one.speaker.lower() != other.speaker.lower()
            and not (is_mapped(one.speaker, self._reading) and is_mapped(other.speaker, self._reading))
            for one, other in neighbours
            if one.role == "assistant"
        )
        return messages

    def _without_greeting(self, messages: list[StoredMessage]) -> list[StoredMessage]:
        """A live chat opens with the agent, and a template wants the user first. `--map greeting=` leaves that out."""
        start = next((at for at, each in enumerate(messages) if each.role == "user"), 0)
        greetings = sum(each.role == "assistant" for each in messages[:start])
        if "greeting" not in self._reading.mapping:
            self._counts["greeted"] += bool(greetings)
            return messages
        self._reading.omitted["greeting{s}"] += greetings
        return [each for each in messages[:start] if each.role != "assistant"] + messages[start:]

    def _without_repeats(self, messages: list[StoredMessage]) -> list[StoredMessage]:
        if not (found := repeats(messages, within_files=self.has_repeats_within_files)):
            return messages
        if REPEATED not in self._fix:
            fault = Fault(REPEATED, f"The conversation has {plural(len(found), 'message')} twice, starting here.")
            self.faults.append(
                fault._replace(remedies=(Remedy.safe(fix=(REPEATED,)),)).at(found[0].file, found[0].line)
            )
            return messages
        self.fixed[REPEATED] += 1
        self._reading.omitted["repeated message{s}"] += len(found)
        left_out = set(map(id, found))
        return [each for each in messages if id(each) not in left_out]

    def _ordered(self, messages: list[StoredMessage]) -> list[StoredMessage]:
        """The messages in the mapped order. Without one they keep the file's, with a warning if a column disagrees."""
        if self._gap:
            return messages
        if self._is_reversed:
            return messages[::-1]
        if "order" not in self._reading.mapping and not self._unread_order:
            self._counts["backwards"] += (messages[0].role, messages[-1].role) == ("assistant", "user")
        if not (unread := self._unread_order):
            return self._sorter.ordered(messages)
        with suppress(BadOrder):
            if self._counts["unsorted"] or self._sorter.ordered(messages) == messages:
                return messages
        self._counts["unsorted"] += 1
        remedy = (Remedy.safe if unread.is_certain else Remedy.unsafe)(map=(f"order={unread.columns}",))
        fault = Fault(UNUSED_FIELD, f"The file's order is kept, and {quoted(unread.columns)} does not confirm it.")
        fault = fault.offering(remedy, hint="To sort the messages, add {}. To keep their order, add --map order=")
        self.faults.append(fault.at(messages[0].file, messages[0].line))
        return messages

    def _doubt(self, messages: list[StoredMessage]) -> Fault | None:
        """Why this conversation's consecutive turns must not be joined, if there is a reason."""
        first, column = messages[0], self._marks.add(messages)
        if rounded := self._ids.fault(cell_text(Fields(first.original, self._reading), "conversation")):
            self.faults.append(rounded.at(first.file, first.line))
            hint = "Give each conversation its own id, or name another column with --map conversation="
            return Fault(ROLE_ORDER, "Consecutive turns are not joined, since the id may be that of several.", hint)
        if column:
            fault = Fault(ROLE_ORDER, f"Consecutive turns are not joined, since {quoted(column)} marks a staff note.")
            return fault.offering(self._marks.remedy(column), hint="Add {}, or --map private= to train the notes.")
        return None


def _bad(messages: list[StoredMessage], fault: Fault) -> BadRow:
    """A conversation that cannot be joined. A fault without a place is at its first message."""
    fault = fault if fault.file else fault.at(messages[0].file, messages[0].line)
    return BadRow(fault, as_json_text([message.original for message in messages]).encode())
