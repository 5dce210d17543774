"""Rows of a JSON file that is not one row a line: an array, or objects one after another.

Streaming parsers stop at the first fault and know no lines. So this only finds where each row ends, and leaves
the parsing to `parse_json`.
"""

import json
import re
from collections.abc import Iterator

from mlx_dataprep.errors import SourceError
from mlx_dataprep.findings import Fault, quoted, size_text
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import MAX_DEPTH
from mlx_dataprep.sources.files import is_conversation
from mlx_dataprep.sources.raw import PATIENCE_BYTES, BadRow, Row, json_row, too_long

# A string that is not closed ends with its line, which keeps the damage to one row.
_STRING = rb'"(?:[^"\\\n]++|\\.?)*+"?'
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%s)*+' % _STRING)
_SCALAR = re.compile(rb'(?:%s|.)(?:[^"\[\]{,\n]++|%s)*+' % (_STRING, _STRING), re.DOTALL)
_BETWEEN = re.compile(rb"(?:[ \t\r\n,]++|\xef\xbb\xbf)*+")
# {"version": 1, "data": [...], "total": 2}: the rows, with notes about them on either side.
_NOTE = rb'"[^"\\]*+"\s*:\s*(?:%s|[\w.+-]++)' % _STRING
_WRAPPER = re.compile(rb'\{\s*((?:%s\s*,\s*)*+)"(?:data|rows|records|examples|items)"\s*:\s*(?=\[\s*\{)' % _NOTE)
_CLOSING_NOTE = re.compile(_NOTE)
_LOOKAHEAD = 2**16
_PATIENCE_DEPTH = 200_000  # how deep a row is followed, in order to find the rows after it


class JsonDocument:
    def __init__(self, name: str, chunks: Iterator[bytes], limit: int, encoding: str, progress: Progress) -> None:
        self._name, self._chunks, self._limit, self._encoding = name, chunks, limit, encoding
        self._progress = progress
        self._data, self._at, self._line = b"", 0, 1
        self._opening = b""  # how a row starts if it has a line of its own: a line end, its indent and a brace
        self._damaged = False  # a row's brackets did not pair up, so the layout is the better guide

    def __iter__(self) -> Iterator[Row]:
        closers = b""
        while self._skip_between():
            byte = self._data[self._at : self._at + 1]
            if closers.startswith(byte):
                closers = closers[1:]
                self._move(1)
            elif not closers and (opened := self._open_rows()):
                closers = opened
            elif closers == b"}" and (note := _CLOSING_NOTE.match(self._data, self._at)):
                self._leave_out(note[0])
                self._move(len(note[0]))
            else:
                row = self._row()
                yield row
                if isinstance(row, BadRow) and self._at == len(self._data) and row.fault.rule == "invalid-json":
                    closers = b""  # said already
        if closers:
            fault = Fault("invalid-json", "The file ends before its list of rows does.", "Get the whole file again.")
            yield BadRow(fault.at(self._name, self._line), b"")

    def _open_rows(self) -> bytes:
        """Step into a list of rows, bare or as in {"data": [...]}, if one starts here. Returns what will close it."""
        self._more(_LOOKAHEAD - (len(self._data) - self._at))
        wrapper = _WRAPPER.match(self._data, self._at)
        start = wrapper.end() if wrapper else self._at
        if self._data[start] != ord("["):
            return b""
        try:
            ahead = self._data[start + 1 : start + _LOOKAHEAD].decode(errors="replace").lstrip()
            if is_conversation([json.JSONDecoder().raw_decode(ahead)[0]]):
                return b""
        except (ValueError, RecursionError):
            pass
        self._leave_out(wrapper[1] if wrapper else b"")
        self._move(start + 1 - self._at)
        return b"]}" if wrapper else b"]"

    def _leave_out(self, notes: bytes) -> None:
        for note in _CLOSING_NOTE.findall(notes):
            key = note.split(b'"')[1].decode(errors="replace")
            self._progress.note(f"{self._name}: left out {quoted(key)}, which is outside the list of rows.")

    def _row(self) -> Row:
        length = self._length()
        row = self._parse(length)
        if isinstance(row, BadRow) and row.fault.rule == "invalid-json" and (cut := self._next_opening(length)):
            self._damaged, length = True, cut
            row = self._parse(length)
        self._move(length)
        return row

    def _parse(self, length: int) -> Row:
        raw = self._data[self._at : self._at + length].rstrip(b", \t\r\n")
        if len(raw) > self._limit:
            return too_long(self._name, self._line, raw, self._limit)
        return json_row(self._name, self._line, raw, self._encoding)

    def _next_opening(self, within: int) -> int:
        found = self._data.find(self._opening, self._at, self._at + within) if self._opening else -1
        return max(found - self._at, 0)

    def _length(self) -> int:
        while (length := self._scan()) is None:
            length = len(self._data) - self._at
            if length > self._limit + PATIENCE_BYTES:
                if cut := self._next_opening(length):
                    return cut
                raise SourceError(
                    f"{self._name}:{self._line}: line-too-long: the row is over {size_text(self._limit)}, or is never"
                    " closed. Mend it, or raise --max-line-bytes."
                )
            if not self._more(max(length, 1)):
                break
        return length

    def _scan(self) -> int | None:
        """The length of the value that starts here, or None if its end has not been read yet."""
        data, at = self._data, self._at
        if data[at] not in b"{[":
            end = _end(_SCALAR, data, at)
            return end - at if end < len(data) else None
        cut = self._next_opening(len(data)) if self._damaged else 0
        stop, depth = self._at + cut if cut else len(data), 0
        while at < stop:
            depth += 1 if data[at] in b"{[" else -1
            if not depth:
                return at + 1 - self._at
            if depth > _PATIENCE_DEPTH:
                raise SourceError(f"{self._name}:{self._line}: nesting-too-deep: a row may nest {MAX_DEPTH} deep.")
            at = _end(_TO_BRACKET, data, at + 1)
        return cut or None

    def _skip_between(self) -> bool:
        """Move to the next value or bracket, if there is one."""
        while True:
            gap = self._data[self._at : _end(_BETWEEN, self._data, self._at)]
            self._move(len(gap))
            if self._at < len(self._data) or not self._more(1):
                self._opening = gap[gap.rfind(b"\n") :] + b"{" if b"\n" in gap else b"\n{"
                return self._at < len(self._data)

    def _move(self, length: int) -> None:
        self._line += self._data.count(b"\n", self._at, self._at + length)
        self._at += length

    def _more(self, wanted: int) -> bool:
        parts = []
        while wanted > 0 and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            wanted -= len(chunk)
        if parts:
            self._data, self._at = b"".join([self._data[self._at :], *parts]), 0
        return any(parts)


def _end(pattern: re.Pattern[bytes], data: bytes, at: int) -> int:
    match = pattern.match(data, at)
    return match.end() if match else at
