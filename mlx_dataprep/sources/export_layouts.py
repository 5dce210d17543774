"""Picks the conversations out of a service's export, which also holds account details, settings and attachments."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from mlx_dataprep.sources.archives import open_file
from mlx_dataprep.sources.whatsapp import whatsapp_style

_HEAD_BYTES, _FILES_TRIED = 2**16, 3
_NOTES = rb'(?:"\w++"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]++)\s*,\s*)*'  # keys with simple values
_CHAT_TYPE = rb'"type"\s*:\s*"(?:(?:personal|bot)_chat|saved_messages|(?:private|public)_(?:(?:super)?group|channel))"'
_OPENINGS = {
    "telegram": re.compile(
        rb'\s*\{\s*%b(?:%b|"messages"\s*:\s*\[\s*\{[^{}]{0,400}"(?:date_unixtime|from_id|actor_id)"'
        rb'|"(?:personal_information|profile_pictures|frequent_contacts)"\s*:\s*[{\[](?s:.*?)"chats"'
        rb'|"(?:chats|left_chats|contacts)"\s*:\s*\{\s*%b"list"\s*:|"about"\s*:\s*"Here is the data you requested)'
        % (_NOTES, _CHAT_TYPE, _NOTES)
    ),
    "discord": re.compile(rb'\s*\{\s*"guild"\s*:\s*\{(?s:.{0,8000}?)"messages"\s*:\s*\['),
}


def chat_service(head: bytes) -> str | None:
    """`telegram` or `discord`, if the file starts as their exports do."""
    return next((name for name, opening in _OPENINGS.items() if opening.match(head)), None)


class _Layout(NamedTuple):
    names: str  # a pattern for the names of the files with conversations, in lower case
    fits: Callable[[bytes], object]  # whether such a file starts as the service's do
    before: str = ""  # a pattern for the files that describe them, which are read first
    fits_each: bool = False  # the names say too little, so every file is tried


_LAYOUTS = (
    _Layout(r"conversations(-\d+)?\.json", re.compile(rb'"(mapping|chat_messages)"\s*:').search),
    _Layout(r"result\.json", chat_service),
    _Layout(r"\d{4}-\d\d-\d\d\.json", re.compile(rb'"ts"\s*:\s*"\d{9,10}\.\d+"').search, r"(org_)?users\.json"),
    _Layout(r"(_chat|.*whatsapp.*)\.txt", whatsapp_style, fits_each=True),
    _Layout(r".*\[\d+\]( \[part \d+\])?\.json", chat_service),
    _Layout(
        r"(rollout-.*|agent-[\w-]+|[0-9a-f]{8}-[0-9a-f-]{27})\.jsonl",
        re.compile(rb'"(session_meta|response_item|record_type|parentUuid|leafUuid|isSidechain)"').search,
    ),
)


def export_files(names: list[str]) -> list[str]:
    """The files to read, if these are a service's export, and otherwise none."""

    def named(pattern: str) -> list[str]:
        return [name for name in names if re.fullmatch(pattern, os.path.basename(name).lower())]

    for layout in _LAYOUTS:
        found = named(layout.names)
        if layout.fits_each:
            found = [name for name in found if layout.fits(_head(name))]
        if any(layout.fits(_head(name)) for name in found[:_FILES_TRIED]):
            return named(layout.before) + found
    return []


def _head(name: str) -> bytes:
    try:
        with open_file(name) as stream:
            return stream.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return b""  # reading it as data will say why
