"""The conversations.json of ChatGPT's and Claude's apps: what the user saw, along the branch that they kept.

A conversation ends before the first turn that cannot be trained as text: a question about an attachment that the export
lacks, or an answer that was cut off or is a picture.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from mlx_dataprep.formats.conversations import chat_row, joined, whole_exchanges
from mlx_dataprep.formats.fields import Fields, LeftOut, MissingField
from mlx_dataprep.formats.messages import message_of
from mlx_dataprep.formats.residue import without_citations
from mlx_dataprep.formats.services.values import branch, dig, list_at, objects_at, text_at
from mlx_dataprep.formats.speakers import with_weight
from mlx_dataprep.records import Json, Message

_OTHER_BRANCH = "message{s} on other branches"
_TOOL_STEP, _THOUGHT, _HIDDEN = "tool step{s}", "reasoning step{s}", "hidden message{s}"
_NO_ATTACHMENT = "ending{s} of a conversation, from a missing attachment on (--map attachments= keeps the text)"
_NOT_TEXT = "ending{s} of a conversation, from an answer that is a picture or a document on"
_CUT_OFF = "ending{s} of a conversation, from a cut-off answer on"
_MAKES_THE_ANSWER = re.compile(r"canmore\.|dalle\.|image_gen|t2uay3k\.")  # ChatGPT's canvas and image tools
_CLAUDE_MARKUP = re.compile(
    r"<antThinking>[^<]*</antThinking>\s*|</?antArtifact\b[^<>]*>"
    r"|```\n(?:This block is not supported on your current device yet\.|Viewing artifacts created via[^`]*)\n?```\s*"
)


def is_chatgpt(fields: Fields) -> bool:
    nodes = fields.row.get("mapping")
    return isinstance(nodes, dict) and any(isinstance(node, dict) and "message" in node for node in nodes.values())


def is_claude(fields: Fields) -> bool:
    messages = fields.row.get("chat_messages")
    return isinstance(messages, list) and (bool(dig(messages[0], "sender")) if messages else "uuid" in fields.row)


def _conversation(fields: Fields, said: Iterable[Message]) -> Json:
    """Join each speaker's consecutive messages. Where `said` raises LeftOut, the conversation ends."""
    turns: list[Message] = []
    omitted = fields.reading.omitted
    try:
        for message in said:
            if not message["content"].strip():
                continue
            if turns and turns[-1]["role"] == message["role"]:
                turns[-1]["content"] = joined(turns[-1]["content"].rstrip(), message["content"])
            else:
                turns.append(message)
    except LeftOut as ending:
        omitted[ending.kind] += 1
        if ending.kind != _NO_ATTACHMENT and turns and turns[-1]["role"] == "assistant":
            turns.pop()  # the start of the same answer
    return chat_row(fields, [with_weight(turn, fields.reading) for turn in whole_exchanges(turns, omitted)])


def _lacks_attachment(fields: Fields) -> None:
    if "attachments" not in fields.reading.mapping:
        raise LeftOut(_NO_ATTACHMENT)
    fields.reading.omitted["attachment{s}"] += 1


def chatgpt(fields: Fields) -> Json:
    if not isinstance(nodes := fields.need("mapping"), dict):
        raise MissingField("'mapping' does not hold a conversation's messages.")
    leaf = fields.get("current_node")
    if not isinstance(leaf, str) or leaf not in nodes:
        leaf = max(reversed(nodes), key=lambda key: _created(nodes[key]), default="")
    path = branch({key: text_at(node, "parent") for key, node in nodes.items()}, leaf)
    messages = [message for key in path if isinstance(message := dig(nodes[key], "message"), dict)]
    fields.reading.omitted[_OTHER_BRANCH] += sum(bool(dig(node, "message")) for node in nodes.values()) - len(messages)
    return _conversation(fields, _chatgpt_messages(fields, messages))


def _created(node: object) -> float:
    return time if isinstance(time := dig(node, "message", "create_time"), int | float) else 0


def _chatgpt_messages(fields: Fields, messages: list[Json]) -> Iterator[Message]:
    for message in messages:
        role, parts = text_at(message, "author", "role"), list_at(message, "content", "parts")
        if _MAKES_THE_ANSWER.match(text_at(message, "recipient")):
            raise LeftOut(_NOT_TEXT)
        if kind := _unseen(message, role):
            fields.reading.omitted[kind] += 1
            continue
        # A spoken message has its transcript beside the recording.
        texts = [part if isinstance(part, str) else text_at(part, "text") for part in parts]
        has_image = any("image" in text_at(part, "content_type") for part in parts)
        if role == "user" and (has_image or list_at(message, "metadata", "attachments")):
            _lacks_attachment(fields)
        elif role == "assistant":
            if has_image or any("](sandbox:" in text for text in texts):
                raise LeftOut(_NOT_TEXT)
            is_unfinished = text_at(message, "status") in ("in_progress", "finished_partial_completion")
            ending = text_at(message, "metadata", "finish_details", "type")
            if any(texts) and (ending in ("interrupted", "max_tokens") or (is_unfinished and ending != "stop")):
                raise LeftOut(_CUT_OFF)
            texts = [without_citations(text).rstrip() for text in texts]
        if role == "user" and (quote := text_at(message, "metadata", "targeted_reply")):
            texts.insert(0, textwrap.indent(quote, "> ") + "\n")
        yield message_of(role, "\n".join(filter(None, texts)))


def _unseen(message: Json, role: str) -> str | None:
    """What kind of message this is, if it is none that the user wrote or read."""
    content_type = text_at(message, "content", "content_type")
    if role == "tool" or (text_at(message, "recipient") not in ("all", "") and role == "assistant"):
        return _TOOL_STEP
    if content_type in ("thoughts", "reasoning_recap") or text_at(message, "channel") in ("analysis", "commentary"):
        return _THOUGHT
    is_hidden = dig(message, "metadata", "is_visually_hidden_from_conversation")
    is_known = role in ("system", "user", "assistant") and content_type in ("text", "multimodal_text", "")
    return _HIDDEN if is_hidden or not is_known else None


def claude(fields: Fields) -> Json:
    messages = [fields.child(item, "chat_messages").row for item in fields.items("chat_messages")]
    by_id = {text_at(message, "uuid"): message for message in messages}
    parents = {key: text_at(message, "parent_message_uuid") for key, message in by_id.items()}
    # Older exports name no parents. None names the kept branch, so that is the one with the latest message.
    if len(by_id) == len(messages) and any(parent in by_id for parent in parents.values() if parent):
        leaf = fields.get("current_leaf_message_uuid")
        if not isinstance(leaf, str) or leaf not in by_id:
            answered = set(parents.values())
            leaves = [key for key in reversed(by_id) if key not in answered] or list(by_id)
            leaf = max(leaves, key=lambda key: text_at(by_id[key], "created_at"))
        messages = [by_id[key] for key in branch(parents, leaf)]
        fields.reading.omitted[_OTHER_BRANCH] += len(by_id) - len(messages)
    return _conversation(fields, _claude_messages(fields, messages))


def _claude_messages(fields: Fields, messages: list[Json]) -> Iterator[Message]:
    for at, message in enumerate(messages):
        blocks = objects_at(message, "content") or [{"type": "text", "text": text_at(message, "text")}]
        if text_at(message, "sender") != "assistant":
            texts = [text_at(block, "text") for block in blocks]
            yield message_of("user", joined(*_attached_texts(fields, message), *texts))
        elif text_at(message, "stop_reason") in ("max_tokens", "user_canceled", "error"):
            raise LeftOut(_CUT_OFF)
        elif at + 1 < len(messages) and text_at(messages[at + 1], "sender") == "assistant":
            fields.reading.omitted[_OTHER_BRANCH] += 1  # it was tried again
        else:
            yield message_of("assistant", _claude_answer(blocks, fields.reading.omitted))


def _attached_texts(fields: Fields, message: Json) -> list[str]:
    """The export has the text of what was pasted or attached as text, and only the name of any other file."""
    texts = {
        text_at(each, "file_name"): text_at(each, "extracted_content") for each in objects_at(message, "attachments")
    }
    files = [*objects_at(message, "attachments"), *objects_at(message, "files"), *objects_at(message, "files_v2")]
    if not all(texts.get(text_at(file, "file_name")) for file in files):
        _lacks_attachment(fields)
    return [text_at(each, "extracted_content") for each in objects_at(message, "attachments")]


def _claude_answer(blocks: list[Json], omitted: Counter[str]) -> str:
    """The answer's text, with each new artifact in its place."""
    paragraphs = [""]
    for block in blocks:
        kind, tool = text_at(block, "type"), text_at(block, "name")
        if kind == "text":
            paragraphs[-1] += _CLAUDE_MARKUP.sub("", text_at(block, "text"))
        elif kind == "tool_use" and tool in ("artifacts", "create_file"):
            if not (content := text_at(block, "input", "content") or text_at(block, "input", "file_text")):
                raise LeftOut(_NOT_TEXT)  # only an edit of an earlier one
            paragraphs += [content, ""]
        else:
            omitted[_THOUGHT if kind == "thinking" else _TOOL_STEP] += kind != "token_budget"
            paragraphs.append("")
    return without_citations(joined(*map(str.strip, paragraphs)))
