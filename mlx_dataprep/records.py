"""Plain data that every stage shares."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NotRequired, TypedDict

SPLITS = ("train", "valid", "test")
NO_GROUP = bytes(8)  # the group hash of a row without a --group-by value
MAX_DEPTH = 100
MAX_LINE_BYTES = 16 * 2**20
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

Json = dict[str, Any]
# Messages stay dictionaries, in the user's key order, because that is what a template sees.
Message = dict[str, Any]


class Kind(IntEnum):
    """The row formats that can be checked and frozen."""

    UNREADABLE = 0
    CHAT = 1  # {"messages": [...], "tools"?: [...]}
    COMPLETION = 2  # {"prompt", "completion"}
    TEXT = 3  # {"text"}
    PREFERENCE = 4  # {"prompt", "chosen", "rejected"}: three strings or three message lists
    KTO = 5  # {"prompt", "completion", "label": bool}: two strings or two message lists
    SEGMENTS = 6  # {"segments": [{"label": bool, "text"}]}

    @property
    def label(self) -> str:
        return "prompt/completion" if self is Kind.COMPLETION else self.name.lower()


# Preference data, which needs another trainer than mlx_lm.lora.
PAIRED = (Kind.PREFERENCE, Kind.KTO)


@dataclass(slots=True)
class Example:
    """One row, whatever its format. A conversation has `messages`; text and segment rows have `segments`."""

    kind: Kind
    record: Json
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    rejected: list[Message] | None = None  # a preference pair's other whole conversation
    segments: list[tuple[str, bool]] = field(default_factory=list)  # text, and whether it is trained

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.segments)


@dataclass(frozen=True)
class SourceFile:
    """An input as it was read. `name` is the path as the user gave it."""

    name: str
    sha256: str
    bytes: int


class FileEntry(TypedDict):
    sha256: str
    bytes: int
    rows: NotRequired[int]


class SourceEntry(TypedDict, total=False):
    name: str
    sha256: str
    bytes: int
    split: str
    type: str | None  # what it was converted from
    revision: str | None  # a Hub dataset's commit
    weight: float


class ModelEntry(TypedDict, total=False):
    id: str
    revision: str | None
    template_sha256: str | None
    files: dict[str, str]  # the hashes of the tokenizer's files
    fingerprint: str | None  # of a local model's weights
    vocab_size: int  # in an export, as is the next
    eos_id: int | None


class Manifest(TypedDict, total=False):
    """`manifest.json`. It is a dictionary, as the library has always returned it; an empty one stands for none."""

    generator: str
    schema: int
    kind: str
    id: str
    files: dict[str, FileEntry]
    sources: list[SourceEntry]
    model: ModelEntry | None
    # These four hold settings by name. Each value is validated as its flag is, when it is read.
    reading: Json
    settings: Json
    policies: Json
    waivers: Json
    demands: Json  # what --answer-schema and --exclude asked of the rows
    splits: dict[str, Json]
    changes: dict[str, int]
    dropped: dict[str, int]
    versions: dict[str, str | None]
    # Exports and shipped models.
    format: str
    dtype: str | None
    json_fields: list[str]
    shipped: Json


@dataclass(frozen=True)
class FrozenCopy:
    """A frozen copy that passed verification."""

    path: Path
    id: str
    manifest_sha256: str
    manifest: Manifest = field(repr=False)
