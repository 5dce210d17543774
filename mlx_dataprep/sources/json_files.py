"""Reads the rows of a JSON file: one on each line, in an array, or one after another.

Streaming parsers stop at the first fault and know no line numbers. So `JsonDocument` only finds where each row ends,
and leaves the parsing to `json_text`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from mlx_dataprep.errors import SourceError
from mlx_dataprep.findings import Fault, plural, quoted, size_text
from mlx_dataprep.records import MAX_DEPTH
from mlx_dataprep.sources import pasted
from mlx_dataprep.sources.containers import is_conversation
from mlx_dataprep.sources.json_text import BLANK_LINE, JsonLine, read_line
from mlx_dataprep.sources.raw import OVERRUN_BYTES, BadRow, FileContext, RawRow, Row

# A string that is not closed ends with its line, which keeps the damage to one row.
_STRING = rb'"(?:[^"\\\n]++|\\.?)*+"?'
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%s)*+' % _STRING)
_ANY_STRING = rb"(?:%s|'(?:[^'\\\n]++|\\.?)*+'?)" % _STRING
_PYTHON_TO_BRACKET = re.compile(rb"(?:[^\"'\[\]{}]++|%s)*+" % _ANY_STRING)
_OPENS_AS_PYTHON = re.compile(rb"[\[{\s]++'")
_SCALAR = re.compile(rb'(?:%s|.)(?:[^"\[\]{,\n]++|%s)*+' % (_STRING, _STRING), re.DOTALL)
_BETWEEN = re.compile(rb"(?:[ \t\r\n,]++|\xef\xbb\xbf)*+")
# {"version": 1, "data": [...], "total": 2}: the rows, with notes about them on either side.
_NOTE = rb'"[^"\\]*+"\s*:\s*(?:%s|[\w.+-]++)' % _STRING
_WRAPPER = re.compile(
    rb"""\{\s*((?:%s\s*,\s*)*+)["'](?:data|rows|records|examples|items)["']\s*:\s*(?=\[\s*\{)""" % _NOTE
)
_CLOSING_NOTE = re.compile(_NOTE)
_CLOSING_PART = re.compile(rb'"([^"\\]*+)"\s*:\s*(?=[\[{])')
_PYTHON_HINT = (
    "Python's printed form is read only with whole strings, and with no value such as nan, a tuple or Timestamp(...)."
    " Fix the row, or leave it out with --drop invalid-json."
)
_LOOKAHEAD = 2**16
_OVERRUN_DEPTH = 200_000  # how deep a row is followed, in order to find the rows after it


def read_json_lines(file: FileContext, lines: Iterator[bytes], faults: list[Fault]) -> Iterator[Row]:
    """The rows of a JSONL file. `faults` gains one fault for all its blank lines."""
    blanks = first_blank = 0
    for number, line in enumerate(lines, 1):
        read = read_line(line, file.limit, file.max_depth, keep_spelling=True)
        if not read.faults:
            yield RawRow(file.name, number, read.value)
        elif read.faults[0] is BLANK_LINE:
            blanks, first_blank = blanks + 1, first_blank or number
        else:
            yield from _rows(file, number, read)
    if blanks:
        message = f"The file has {plural(blanks, 'blank line')}, starting here."
        faults.append(Fault("blank-line", message).at(file.name, first_blank))


def _rows(file: FileContext, line: int, read: JsonLine) -> list[Row]:
    """The row that was read. Pasted JSON can give several, or none if it is only a fence."""
    if not read.faults:
        return [RawRow(file.name, line, read.value)]
    fault = read.faults[0]
    if fault.rule == "line-too-long":
        return [file.too_long(line, read.body)]
    if fault.rule == "invalid-encoding":
        return [file.bad_encoding(line, read.body)]
    if fault.rule == "invalid-json" and file.reads_pasted and (repaired := pasted.repair(read.body)):
        file.saw_pasted(line, *repaired.forms)
        pieces = (read_line(row, 2 * len(row), file.max_depth, keep_spelling=True) for row in repaired.rows)
        return [row for piece in pieces for row in _rows(file, line, piece)]
    if fault.rule == "invalid-json" and file.reads_pasted and not fault.hint and _OPENS_AS_PYTHON.match(read.body):
        fault = fault._replace(hint=_PYTHON_HINT)
    return [BadRow(fault.at(file.name, line), read.body)]


class JsonDocument:
    """The rows of a JSON file that does not have one on each line."""

    def __init__(self, file: FileContext, chunks: Iterator[bytes]) -> None:
        self._file, self._chunks = file, chunks
        self._data, self._at, self._line = b"", 0, 1
        self._gap = b""  # what stands between the last value and the next
        self._opening = b""  # how a row starts if it has a line of its own: a line end, its indent and a brace
        self._damaged = False  # a row's brackets did not pair up, so rows are now found by their indentation

    def __iter__(self) -> Iterator[Row]:
        closers, after_row = b"", False
        while self._skip_between():
            byte = self._data[self._at : self._at + 1]
            if after_row and self._file.reads_pasted:
                self._note_gap(byte, in_list=bool(closers))
            after_row = False
            if closers.startswith(byte):
                closers = closers[1:]
                self._move(1)
            elif byte in b"`~" and self._file.reads_pasted and (fence := self._fence()):
                self._file.saw_pasted(self._line, pasted.FENCED)
                self._move(fence)
            elif not closers and (opened := self._open_rows()):
                closers = opened
            elif closers == b"}" and (note := _CLOSING_NOTE.match(self._data, self._at)):
                self._leave_out(note[0])
                self._move(len(note[0]))
            elif closers == b"}" and (part := _CLOSING_PART.match(self._data, self._at)):
                yield self._other_part(part)
            else:
                rows = self._next_rows()
                yield from rows
                after_row = not _is_broken(rows)
                if not after_row and self._at == len(self._data):
                    closers = b""  # the row's fault has reported the cut already
        if closers:
            fault = Fault("invalid-json", "The file ends before its list of rows does.", "Get the whole file again.")
            yield BadRow(fault.at(self._file.name, self._line), b"")

    def _note_gap(self, next_byte: bytes, *, in_list: bool) -> None:
        """Record what is not standard about the text after a row."""
        has_comma = b"," in self._gap
        if next_byte == b"]" and has_comma:
            self._file.saw_pasted(self._line, pasted.TRAILING_COMMA)
        elif next_byte in b"{[" and has_comma and not in_list:
            self._file.saw_pasted(self._line, pasted.COMMAS)
        elif next_byte in b"{[" and not has_comma and (in_list or b"\n" not in self._gap):
            self._file.saw_pasted(self._line, pasted.RUN_TOGETHER)

    def _fence(self) -> int:
        """The length of the Markdown fence that starts here, or 0."""
        self._look_ahead()
        return _end(pasted.FENCE, self._data, self._at) - self._at

    def _look_ahead(self, size: int = _LOOKAHEAD) -> None:
        self._more(size - (len(self._data) - self._at))

    def _open_rows(self) -> bytes:
        """Step into a list of rows, bare or as in {"data": [...]}, if one starts here. Returns what will close it."""
        self._look_ahead()
        wrapper = _WRAPPER.match(self._data, self._at)
        start = wrapper.end() if wrapper else self._at
        if self._data[start] != ord("[") or self._is_conversation(start):
            return b""
        self._leave_out(wrapper[1] if wrapper else b"")
        self._move(start + 1 - self._at)
        return b"]}" if wrapper else b"]"

    def _is_conversation(self, start: int) -> bool:
        """Whether the list at `start` holds the messages of one row."""
        ahead = self._data[start + 1 : start + _LOOKAHEAD].lstrip()
        if self._file.reads_pasted and ahead.startswith(b"{"):
            first = pasted.repair(ahead[: _end(_PYTHON_TO_BRACKET, ahead, 1) + 1])
            ahead = first.rows[0] if first else ahead
        with suppress(ValueError, RecursionError):
            return is_conversation([json.JSONDecoder().raw_decode(ahead.decode(errors="replace"))[0]])
        return False

    def _leave_out(self, notes: bytes) -> None:
        for note in _CLOSING_NOTE.findall(notes):
            key = note.split(b'"')[1].decode(errors="replace")
            self._file.progress.note(f"{self._file.name}: left out {quoted(key)}, which is outside the list of rows.")

    def _other_part(self, opening: re.Match[bytes]) -> BadRow:
        """Step over a list or an object that follows the list of rows. It may hold more rows, so it is a fault."""
        message = f"After its list of rows, the file goes on with {quoted(opening[1].decode(errors='replace'))}."
        hint = "If that holds rows too, give them a file of their own. Otherwise use --drop invalid-json."
        fault = Fault("invalid-json", message, hint).at(self._file.name, self._line)
        self._move(len(opening[0]))
        length = self._length()
        raw = opening[0] + self._data[self._at : self._at + length]
        self._move(length)
        return BadRow(fault, raw)

    def _next_rows(self) -> list[Row]:
        length = self._length()
        rows = self._parse(length)
        if _is_broken(rows) and (cut := self._next_opening(length)):
            self._damaged, length = True, cut
            rows = self._parse(length)
        self._move(length)
        return rows

    def _parse(self, length: int) -> list[Row]:
        file, raw = self._file, self._data[self._at : self._at + length].rstrip(b", \t\r\n")
        return _rows(file, self._line, read_line(raw, file.limit, file.max_depth, keep_spelling=True))

    def _next_opening(self, within: int) -> int:
        found = self._data.find(self._opening, self._at, self._at + within) if self._opening else -1
        return max(found - self._at, 0)

    def _length(self) -> int:
        while (length := self._scan()) is None:
            length = len(self._data) - self._at
            if length > self._file.limit + OVERRUN_BYTES:
                if cut := self._next_opening(length):
                    return cut
                raise SourceError(
                    f"{self._file.name}:{self._line}: line-too-long: the row is over {size_text(self._file.limit)},"
                    " or is never closed. Fix it, or raise --max-line-bytes."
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
        is_python = self._file.reads_pasted and _OPENS_AS_PYTHON.match(data, at)
        to_bracket = _PYTHON_TO_BRACKET if is_python else _TO_BRACKET
        while at < stop:
            depth += 1 if data[at] in b"{[" else -1
            if not depth:
                return at + 1 - self._at
            if depth > _OVERRUN_DEPTH:
                raise SourceError(f"{self._file.name}:{self._line}: nesting-too-deep: a row may nest {MAX_DEPTH} deep.")
            at = _end(to_bracket, data, at + 1)
        return cut or None

    def _skip_between(self) -> bool:
        """Move to the next value or bracket, if there is one."""
        self._gap = b""
        while True:
            gap = self._data[self._at : _end(_BETWEEN, self._data, self._at)]
            self._gap = self._gap[:_LOOKAHEAD] + gap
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


def _is_broken(rows: list[Row]) -> bool:
    return any(isinstance(row, BadRow) and row.fault.rule == "invalid-json" for row in rows)


def _end(pattern: re.Pattern[bytes], data: bytes, at: int) -> int:
    match = pattern.match(data, at)
    return match.end() if match else at
