"""Reads one row of a messenger's export as a `Post`: Telegram, Slack and Discord. `whatsapp` has the fourth."""

import os
import re
from collections import Counter
from typing import Any, NamedTuple

from mlx_dataprep.errors import UsageError
from mlx_dataprep.formats.fields import Fields, LeftOut, Reading, Unconvertible
from mlx_dataprep.formats.services.values import dig, objects_at, text_at
from mlx_dataprep.sources.raw import RawRow

NOTICE, ATTACHMENT, FORWARDED = "notice{s}", "attachment{s}", "forwarded message{s}"


class Post(NamedTuple):
    chat: str
    names: tuple[str, ...]  # the speaker's name, then others that --map may use, such as an id
    time: str
    text: str  # empty if the person sent something that is no text of theirs
    is_thread: bool = False  # one conversation, whatever its pauses


class Messenger:
    """An adapter, which is made anew for each source."""

    is_in_order = False  # the file's order is the true one, and its times are the phone's own

    def __init__(self, omitted: Counter[str]) -> None:
        self._omitted = omitted

    def post(self, row: RawRow) -> Post | None:
        """The row's message, or None for a row that only describes the others. Raises LeftOut or Unconvertible."""
        raise NotImplementedError

    def _caption(self, text: str, has_attachment: object) -> str:
        """The words of a message. An attachment beside them is counted."""
        self._omitted[ATTACHMENT] += bool(has_attachment)
        self._omitted["empty message{s}"] += not (has_attachment or text.strip())
        return text.strip()

    def _lost(self, kind: str) -> str:
        """Count a message whose words are not trained. It still has its place in the conversation."""
        self._omitted[kind] += 1
        return ""


def _require(value: Any, app: str) -> None:
    if not value:
        raise Unconvertible(f"The row is not a message of {app}'s export.", "Name only the export's own files.")


class Telegram(Messenger):
    _ATTACHMENTS = ("photo", "file", "media_type", "poll", "location_information", "contact_information")

    def __init__(self, omitted: Counter[str]) -> None:
        super().__init__(omitted)
        self._chat = ""
        self._topics: dict[str, str] = {}  # in a forum, the topic of each of the chat's messages

    def post(self, row: RawRow) -> Post:
        message = row.value
        _require(text_at(message, "date"), "Telegram")
        chat, id = (
            text_at(message, "chat", "id") or f"{row.file} {text_at(message, 'chat', 'name')}",
            text_at(message, "id"),
        )
        if chat != self._chat:
            self._chat, self._topics = chat, {}
        is_new_topic = message.get("action") == "topic_created"
        if topic := id if is_new_topic else self._topics.get(text_at(message, "reply_to_message_id"), ""):
            self._topics[id] = topic
        if message.get("type", "message") != "message":
            raise LeftOut(NOTICE)
        pieces = message["text"] if isinstance(message.get("text"), list) else [text_at(message, "text")]
        text = "".join(piece if isinstance(piece, str) else text_at(piece, "text") for piece in pieces)
        has_attachment = any(key in message for key in self._ATTACHMENTS)
        text = self._lost(FORWARDED) if "forwarded_from" in message else self._caption(text, has_attachment)
        self._omitted["URL{s} behind a link's words"] += sum(bool(text and dig(piece, "href")) for piece in pieces)
        time = text_at(message, "date_unixtime") or text_at(message, "date")
        return Post(f"{chat} {topic}", (text_at(message, "from"), text_at(message, "from_id")), time, text)


def is_slack(fields: Fields) -> bool:
    row = fields.row
    is_message = row.get("type") == "message" and re.fullmatch(r"\d{9,10}\.\d+", text_at(row, "ts"))
    return bool(is_message) or _is_slack_member(row)


def _is_slack_member(row: Any) -> bool:
    is_described = isinstance(dig(row, "profile"), dict) or bool(dig(row, "real_name") or dig(row, "team_id"))
    return is_described and bool(re.fullmatch("[UW][A-Z0-9]+", text_at(row, "id")))


class Slack(Messenger):
    _SPOKEN = ("", "thread_broadcast", "reply_broadcast", "file_share", "me_message", "bot_message")
    _MARKUP = re.compile(r"<((?:[@#!]|[a-z]+:)[^<>|]+)(?:\|([^<>]*))?>")

    def __init__(self, omitted: Counter[str]) -> None:
        super().__init__(omitted)
        self._members: dict[str, tuple[str, ...]] = {}

    def post(self, row: RawRow) -> Post | None:
        message = row.value
        if "ts" not in message and text_at(message, "id"):
            self._meet(text_at(message, "id"), message, dig(message, "profile"))
            return None
        _require(text_at(message, "ts"), "Slack")
        id = text_at(message, "user") or text_at(message, "bot_id")
        if id not in self._members and dig(message, "user_profile"):
            self._meet(id, message["user_profile"], message["user_profile"])
        if text_at(message, "subtype") not in self._SPOKEN or id == "USLACKBOT":
            raise LeftOut(NOTICE)
        text = self._MARKUP.sub(self._spelled_out, text_at(message, "text"))
        text = text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
        text = self._caption(text, message.get("files") or (not text and message.get("attachments")))
        names = self._members.get(id) or (text_at(message, "username") or text_at(message, "bot_profile", "name"),)
        thread = text_at(message, "thread_ts")
        return Post(f"{os.path.dirname(row.file)} {thread}", (*names, id), text_at(message, "ts"), text, bool(thread))

    def _meet(self, id: str, member: Any, profile: Any) -> None:
        real_name = text_at(profile, "real_name") or text_at(member, "real_name")
        self._members[id] = tuple(filter(None, (real_name, text_at(profile, "display_name"), text_at(member, "name"))))

    def _spelled_out(self, markup: re.Match[str]) -> str:
        """A mention or a link as a person would type it."""
        target, label = markup[1], markup[2] or ""
        if target.startswith("@"):
            return f"@{next(iter(self._members.get(target[1:], ())), label or 'someone')}"
        if target.startswith("#"):
            return f"#{label or 'channel'}"
        if target.startswith("!"):
            return label or f"@{target[1:].partition('^')[0]}"
        return (
            target if not label else label if target.rstrip("/").endswith(label.rstrip("/")) else f"{label} ({target})"
        )


def is_discord(fields: Fields) -> bool:
    """A table from DiscordChatExporter, or from Discord's own data package."""
    is_own = (
        all(map(fields.has, ("id", "timestamp", "contents"))) and len(fields.row) == 4 and fields.has("attachments")
    )
    has_id = fields.has("authorid") or (fields.has("author_id") and fields.has("reactions"))
    return is_own or (has_id and all(map(fields.has, ("author", "date", "content"))))


class Discord(Messenger):
    # A table has no column for a message's kind.
    _NOTICE = re.compile(
        r"(Added .+ to|Removed .+ from|Left) the group\.|(Added|Removed) a recipient\.|Pinned a message\."
        r"|Started a (thread|call that lasted [\d,]+ minutes)\.|Changed the channel (icon\.|name[.:].*)"
        r"|Joined the server\."
    )
    _MARKUP = re.compile(r"<(?:@[!&]?(\d+)|a?(:\w+:)\d+|#\d+)>")

    def post(self, row: RawRow) -> Post:
        message = row.value
        if isinstance(message.get("author"), dict):
            return self._from_json(row)
        cells = Fields(message, Reading())
        if cells.has("contents"):
            raise UsageError(
                f"{row.file} is from Discord's data package, which holds only your own messages, and so no"
                " conversation. Export the channel with DiscordChatExporter."
            )
        _require(cells.has("author") and cells.has("date"), "Discord")
        if self._NOTICE.fullmatch(text := cells.optional_text("content")):
            raise LeftOut(NOTICE)
        author = cells.text("author")
        names = (author, author.rpartition("#")[0], cells.optional_text("authorid", "author_id"))
        return Post(
            row.file, names, cells.text("date"), self._caption(self._spelled_out(text, []), cells.get("attachments"))
        )

    def _from_json(self, row: RawRow) -> Post:
        message, author = row.value, row.value["author"]
        if text_at(message, "type") not in ("", "Default", "Reply", "0", "19", "20", "ChatInputCommand"):
            raise LeftOut(NOTICE)
        text = self._spelled_out(text_at(message, "content"), objects_at(message, "mentions"))
        attached = message.get("attachments") or message.get("stickers") or (not text and message.get("embeds"))
        text = self._lost(FORWARDED) if message.get("forwardedMessage") else self._caption(text, attached)
        name = text_at(author, "name")
        names = (name, text_at(author, "nickname"), f"{name}#{text_at(author, 'discriminator')}", text_at(author, "id"))
        channel = dig(message, "chat", "channel")
        is_thread = text_at(channel, "type").endswith("Thread")
        return Post(
            text_at(channel, "id") or row.file,
            names,
            text_at(message, "timestamp"),
            text,
            is_thread,
        )

    def _spelled_out(self, text: str, mentioned: list[Any]) -> str:
        names = {text_at(each, "id"): text_at(each, "nickname") or text_at(each, "name") for each in mentioned}
        return self._MARKUP.sub(lambda it: f"@{names.get(it[1], 'someone')}" if it[1] else it[2] or "#channel", text)
