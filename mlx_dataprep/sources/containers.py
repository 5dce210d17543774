"""Tells from a file's name and first bytes which container it is."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from mlx_dataprep.errors import SourceError
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.files import MARKDOWN_SUFFIXES, suffix
from mlx_dataprep.sources.pasted import FENCE, runs_together
from mlx_dataprep.sources.streams import CHUNK, find_encoding, is_compressed

Container = Literal["jsonl", "json", "table", "text", "parquet", "arrow", "workbook"]

_UNREADABLE = {
    b"\xfd7zXZ": "is compressed with xz. Decompress it; gzip and zstd are read directly.",
    b"BZh91AY": "is compressed with bzip2. Decompress it; gzip and zstd are read directly.",
    b"%PDF-": "is a PDF. Extract its text first.",
    b"{\\rtf": "is rich text. Save it as plain text.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch it with: git lfs pull",
}
_MARKUP = re.compile(
    rb"(?:\s++|<!--.*?-->|<\?xml[^>]*+>)*+<(?:!doctype\s+html|html|head|body|meta|table)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_PREAMBLE = re.compile(rb"\A(?:\s++|(?:```|//|#)[^\r\n]*+)*+")  # fences and comments say nothing of what follows
_UP_TO_FENCE = re.compile(rb"\A(?:(?![\[{])[^\r\n]*+[\r\n]++){0,20}?[ \t]*+%s" % FENCE.pattern)
_OPENS_AS_PASTED = re.compile(rb"\s*+(?:%s\s*+)?(?:\[\s*){0,2}\{\s*(?:[\"']|\xe2\x80\x9c)" % FENCE.pattern)
_JSON_LINE_STARTS = tuple(char.encode() for char in "{}[],\"'“ \t")
_OPENS_AS_JSON = re.compile(rb'(?:\[\s*){0,2}\{\s*"')
_STARTS_WITH_TIME = re.compile(rb"[\[(]?(?:\d{1,4}[-./]\w{1,3}[-./]\d{1,4}[,T ]{1,2})?\d\d?:\d\d\b")
_ARRAY_OF_ROWS = re.compile(rb"\[\s*[{\[]")


def binary_container(head: bytes) -> Container | None:
    if head.startswith(b"PAR1") and b"\0" in head:
        return "parquet"
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return "workbook"
    return "arrow" if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")) else None


def unreadable(name: str, head: bytes) -> str | None:
    """Why a file holds no rows, as the end of a sentence that begins with its name. `head` is its start, as UTF-8."""
    if reason := next((reason for magic, reason in _UNREADABLE.items() if head.startswith(magic)), None):
        return reason
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        return "is a tar archive. Unpack it and name the folder."
    if suffix(name) not in (".txt", *MARKDOWN_SUFFIXES) and _MARKUP.match(head, 0, 2**14):
        if suffix(name) == ".xls":
            return "is a web page with a workbook's name. Open it in a spreadsheet program, and save it as xlsx or CSV."
        return "is a web page, not the data. Download the file itself, from the page's raw or download link."
    if head.count(0, 0, 256) > 4 and not head.lstrip().startswith((b"{", b"[")):
        return "is not text, parquet or Arrow. If it is UTF-16, add --encoding utf-16."
    return None


def text_container(name: str, head: bytes, *, pasted: bool = False) -> Container:
    """The container of a text file. With `pasted`, its JSON may be in any form that `pasted.repair` reads."""
    ending = suffix(name)
    if ending in (".csv", ".tsv"):
        return "table"
    if ending in (".txt", *MARKDOWN_SUFFIXES):
        opens_as_json = bool(_OPENS_AS_JSON.match(head.lstrip()))
        if not ((opens_as_json and ending == ".txt") or ((opens_as_json or pasted) and _is_all_json(head))):
            return "text"
    head = _UP_TO_FENCE.sub(b"", head[:CHUNK], count=1) if pasted else head[:CHUNK]
    head = _PREAMBLE.sub(b"", head, count=1)
    lines = [line for line in head.splitlines()[:200] if line.strip()]
    first = _value(lines[0]) if lines else None
    if ending == ".json" and len(lines) == 1:
        return "json"
    if not lines or isinstance(first, dict):
        return "jsonl"
    if pasted and len(lines) == 1 and runs_together(head):
        return "json"  # the line may be endless, and only this reader streams one
    if pasted and lines[0].strip() == b"[" and _ARRAY_OF_ROWS.match(head):
        return "json"  # even with no commas between its rows
    if first is not None and (len(lines) > 1 or is_conversation(first)):
        return "jsonl"
    # Either the first row is broken, or a value runs over many lines. Whole rows further down tell which.
    whole = sum(_value(line) is not None for line in lines[1:] if line.startswith((b"{", b"[")))
    if whole and whole >= sum(line.startswith((b" ", b"\t", b"]")) or line.endswith(b",") for line in lines[1:]) + 1:
        return "jsonl"
    if lines[0].startswith(b"["):
        return "json" if ending == ".json" or _ARRAY_OF_ROWS.match(head) else "jsonl"
    spread = len(lines) > 1 and lines[1].startswith((b" ", b"\t", b'"', b"'"))
    return "json" if lines[0].startswith(b"{") and (spread or ending == ".json") else "jsonl"


def is_timed_log(head: bytes) -> bool:
    """Whether at least a quarter of a text file's first lines start with a time."""
    lines = [line for line in head[: 2**16].splitlines() if line.strip()]
    return 4 * sum(bool(_STARTS_WITH_TIME.match(line)) for line in lines) >= max(len(lines), 8)


def _is_all_json(head: bytes) -> bool:
    """Whether a text file is JSON from start to end. A document may begin with front matter, or an example."""
    if not _OPENS_AS_PASTED.match(head):
        return False
    lines = head.splitlines()[: -1 if len(head) >= CHUNK else None]
    return all(not line or line.startswith(_JSON_LINE_STARTS) or FENCE.match(line) for line in lines)


def _value(line: bytes) -> Any:
    try:
        value = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def is_conversation(items: list[Any]) -> bool:
    """Whether a list is the messages of one row, and not the rows of a file."""
    first = items[0] if items and isinstance(items[0], dict) else {}
    role = first.get("role", first.get("from"))
    return role in ("system", "developer", "user", "human", "assistant", "gpt") and len(first) <= 4


def needs_no_staging(spec: DatasetSpec) -> bool:
    """Whether the source is one JSONL file that is read whole, with no conversion."""
    is_read_otherwise = (
        spec.rows or spec.type or spec.mapping or spec.hub or spec.hub_config or "[" in (spec.hub_split or "")
    )
    return not is_read_otherwise and is_plain_jsonl(Path(spec.path), spec.encoding)


def is_plain_jsonl(path: Path, encoding: str | None) -> bool:
    """Whether the file can be read line by line as it is. Bad lines and a UTF-8 byte-order mark do not count."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            head = stream.read(CHUNK)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None
    codec, mark = find_encoding(head, encoding)
    head = head.removeprefix(mark)
    if codec != "utf-8" or is_compressed(head) or binary_container(head) or unreadable(path.name, head):
        return False
    return (b"\n" in head or b"\r" not in head[:-1]) and text_container(path.name, head) == "jsonl"
