"""The session logs of Claude Code and Codex, which have one event on each line."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mlx_dataprep.formats.conversations import whole_exchanges
from mlx_dataprep.formats.fields import Fields, LeftOut
from mlx_dataprep.formats.services.api_calls import ITEMS, chat_of_items
from mlx_dataprep.formats.services.values import branch, dig, list_at, objects_at, text_at
from mlx_dataprep.records import Json
from mlx_dataprep.sources.raw import RawRow

_EVENT, _INJECTED = "event{s} of the program itself", "text{s} that the program added"
_CLAUDE_CODE_KEYS = ("sessionId", "parentUuid", "leafUuid", "isSidechain", "isSnapshotUpdate", "parent_tool_use_id")
_CODEX_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
# What the programs write in the user's name.
_NOT_TYPED = re.compile(
    r"\s*(<(command-(name|message)|local-command-\w+|bash-(input|stdout|stderr)|system-reminder|ide_\w+"
    r"|environment_context|user_instructions|permissions instructions|turn_aborted|user_shell_command"
    r"|skill|subagents|subagent_notification|task-notification)>"
    r"|\[Request interrupted by user|# AGENTS\.md instructions|Caveat: The messages below)"
)
_REMINDER = re.compile(r"<system-reminder>(?:[^<]++|<(?!/?system-reminder>))*+</system-reminder>\s*")
_INTERRUPTED = "[Request interrupted by user]"
_MEDIA = ("image", "input_image", "document")


def is_claude_code(fields: Fields) -> bool:
    row = fields.row
    is_turn = text_at(row, "type") in ("user", "assistant") and dig(row, "message", "role") == row["type"]
    is_other_event = "type" in row and "message" not in row and not fields.has("text", "messages", "input", "prompt")
    return is_turn or (is_other_event and any(key in row for key in _CLAUDE_CODE_KEYS))


def is_codex(fields: Fields) -> bool:
    return text_at(fields.row, "type") in _CODEX_LINES and isinstance(fields.row.get("payload"), dict)


def claude_code_event(row: RawRow) -> tuple[str, Json]:
    """An event's session, and what the join needs of it. Events without a message still link the others."""
    event = row.value
    if dig(event, "isSidechain") or dig(event, "parent_tool_use_id"):
        raise LeftOut("event{s} of a side chain")
    if not (dig(event, "uuid") or dig(event, "message")):
        raise LeftOut(_EVENT)
    kept = ("uuid", "parentUuid", "type", "message", "isMeta", "isApiErrorMessage")
    session = text_at(event, "sessionId") or text_at(event, "session_id") or row.file
    return session, {key: event[key] for key in kept if key in event}


def claude_code_sessions(events: list[Json], omitted: Counter[str]) -> list[Json]:
    """The branch that ends last, of each tree of events. Compacting a session starts a new tree."""
    by_id: dict[str, Json] = {}
    parents: dict[str, str] = {}
    roots: dict[str, str] = {}
    leaves: dict[str, str] = {}
    previous = ""
    for number, event in enumerate(events):
        if (id := text_at(event, "uuid") or f"line {number}") in by_id:
            continue  # a resumed session repeats its start
        parent = text_at(event, "parentUuid")
        parents[id] = parent if parent in by_id or (not parent and "parentUuid" in event) else previous
        by_id[id], roots[id], previous = event, roots.get(parents[id], id), id
        if dig(event, "message"):
            leaves[roots[id]] = id
    kept = [_with_siblings(branch(parents, leaf), by_id) for leaf in leaves.values()]
    total = sum(bool(dig(event, "message")) for event in by_id.values())
    omitted["message{s} on other branches"] += total - sum(map(len, kept))
    omitted[_EVENT] += len(by_id) - total
    return [{"items": list(_claude_code_messages(own, omitted))} for own in kept]


def _with_siblings(path: list[str], by_id: dict[str, Json]) -> list[Json]:
    """A branch's messages. Each block of a turn is an event, and the results of parallel calls hang off the branch."""
    on_path = set(path)
    turns = {text_at(by_id[id], "message", "id") for id in path} - {""}
    calls: set[str] = set()
    groups: dict[str, list[Json]] = {}
    for id, event in by_id.items():
        turn, blocks = text_at(event, "message", "id"), objects_at(event, "message", "content")
        answers_a_call = any(text_at(block, "tool_use_id") in calls for block in blocks)
        if dig(event, "message") and (id in on_path or turn in turns or answers_a_call):
            calls |= {text_at(block, "id") for block in blocks if block.get("type") == "tool_use"} - {""}
            calls -= {text_at(block, "tool_use_id") for block in blocks}
            groups.setdefault(turn or id, []).append(event)
    return [event for group in groups.values() for event in group]


def _claude_code_messages(events: list[Json], omitted: Counter[str]) -> Iterator[Json]:
    for event in events:
        message = event["message"]
        if event.get("isApiErrorMessage") or dig(message, "model") == "<synthetic>":
            omitted[_INJECTED] += 1
        elif text_at(message, "role") in ("user", "assistant"):
            yield {key: message.get(key) for key in ("role", "content", "stop_reason")} | {
                "isMeta": event.get("isMeta")
            }


def codex_event(row: RawRow) -> tuple[str, Json]:
    """A file is one session. Early versions wrote the items bare."""
    kind, payload = text_at(row.value, "type"), dig(row.value, "payload")
    item = payload if kind == "response_item" else row.value
    if text_at(item, "type") in (*ITEMS, "session_meta"):
        return row.file, {"type": kind} if kind == "session_meta" else item
    if text_at(payload, "type") == "thread_rolled_back":
        return row.file, payload
    raise LeftOut(_EVENT)


def codex_sessions(events: list[Json], omitted: Counter[str]) -> list[Json]:
    sessions: list[list[Json]] = [[]]
    for event in events:
        items = sessions[-1]
        if event["type"] == "session_meta":
            sessions.append([])
        elif event["type"] == "thread_rolled_back":
            asked = [at for at, item in enumerate(items) if item.get("role") == "user" and _typed(item, Counter())]
            if asked and isinstance(turns := event.get("num_turns"), int) and turns > 0:
                start = asked[-min(turns, len(asked))]
                omitted["message{s} on other branches"] += len(items) - start
                del items[start:]
        elif text_at(event, "role") in ("developer", "system"):
            omitted[_INJECTED] += 1
        else:
            items.append(event)
    return [{"items": items} for items in sessions if items]


def session(fields: Fields) -> Json:
    """The chat of one session's items."""
    omitted = fields.reading.omitted
    items = _trainable([fields.child(each, "items").row for each in fields.items("items")], omitted)
    row = chat_of_items(
        fields, [_without_marks(item) for item in _as_typed(_without_interrupted(items, omitted), omitted)]
    )
    messages = row["messages"]
    while messages and messages[-1]["role"] == "assistant" and not _says_something(messages[-1]):
        messages.pop()  # it was interrupted while it thought
    return row | {"messages": whole_exchanges(messages, omitted)}


def _says_something(answer: Json) -> bool:
    return bool(answer["content"].strip() or answer.get("tool_calls"))


def _without_marks(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in ("stop_reason", "isMeta")}


def _trainable(items: list[Json], omitted: Counter[str]) -> list[Json]:
    """The items before the first picture or cut-off answer."""
    for end, item in enumerate(items):
        blocks = [*objects_at(item, "content"), *objects_at(item, "output")]
        if any(text_at(each, "type") in _MEDIA for block in blocks for each in (block, *objects_at(block, "content"))):
            omitted["ending{s} of a session, from a picture or a document on"] += 1
            return items[:end]
        if item.get("stop_reason") in ("max_tokens", "refusal"):
            omitted["ending{s} of a session, from a cut-off or refused answer on"] += 1
            while end and items[end - 1].get("role") == "assistant":
                end -= 1
            return items[:end]
    return items


def _without_interrupted(items: list[Json], omitted: Counter[str]) -> list[Json]:
    """Leave out what the agent had written when the user stopped it."""
    kept: list[Json] = []
    for item in items:
        texts = [text_at(item, "content"), *(text_at(block, "text") for block in objects_at(item, "content"))]
        while _INTERRUPTED in texts and kept and kept[-1].get("role") == "assistant":
            if any(block.get("type") == "tool_use" for block in objects_at(kept[-1], "content")):
                break
            omitted["part{s} of an interrupted answer"] += 1
            kept.pop()
        kept.append(item)
    return kept


def _as_typed(items: list[Json], omitted: Counter[str]) -> Iterator[Json]:
    """The items without the program's own texts. One stays where nothing else asks for the answer, as in a command."""
    is_asked, prompt = False, None
    for item in items:
        if item.get("role") == "user" and not (content := _typed(item, omitted)):
            prompt = item if item.get("content") else prompt
        elif item.get("role") == "user":
            is_asked, prompt = True, None
            yield item | {"content": content}
        else:
            if prompt and not is_asked:
                omitted[_INJECTED] -= 1
                yield prompt
            is_asked, prompt = text_at(item, "type").endswith("_output"), None
            yield item


def _typed(message: Json, omitted: Counter[str]) -> list[Any]:
    """The blocks of a user's message, without what the program put there."""
    content = message.get("content")
    if message.get("isMeta"):
        omitted[_INJECTED] += 1
        return []
    blocks = []
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else list_at(message, "content"):
        if dig(block, "type") == "tool_result" and "<system-reminder>" in (result := text_at(block, "content")):
            blocks.append(block | {"content": _REMINDER.sub("", result).rstrip()})
        elif not isinstance(text := dig(block, "text"), str):
            blocks.append(block)
        elif (
            text := _REMINDER.sub("\n\n", text).strip() if "<system-reminder>" in text else text
        ) and not _NOT_TYPED.match(text):
            blocks.append(block | {"text": text})
        else:
            omitted[_INJECTED] += 1
    return blocks
