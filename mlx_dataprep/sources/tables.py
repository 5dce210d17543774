"""Reads CSV and TSV files as people save them, and finds the header of any table. Every cell stays text."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from mlx_dataprep.errors import SourceError
from mlx_dataprep.findings import Fault, plural, quoted, size_text
from mlx_dataprep.settings.dataset import fold
from mlx_dataprep.sources.pasted import FENCE
from mlx_dataprep.sources.raw import OVERRUN_BYTES, BadRow, Cells, FileContext, RawRow, Row

# These only help to tell a header from a title above it.
_USUAL_COLUMNS = {
    *("instruction", "input", "output", "system", "question", "answer", "response", "prompt", "completion"),
    *("text", "label", "messages", "conversations", "chosen", "rejected"),
}
_QUOTING_HINT = 'Put a cell that holds the separator or a quote between quotes, and write a quote inside it as "".'
_MARKDOWN_RULER = re.compile(r"\s*:?-+:?\s*")
HEADER_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Layout:
    """How a table is written in a text file."""

    separator: str
    padded: bool  # a space follows each separator
    above: int  # lines before the header
    width: int
    named: int  # how many of the header's names were expected
    fit: float  # the share of rows that are as wide as the header


def find_layout(head: bytes, expected: Collection[str], *, tabs: bool) -> Layout:
    """Find the separator and the header. `expected` holds the mapped columns. With `tabs`, a tab wins a tie."""
    text = head[: 2**17].decode(errors="replace")
    stated = re.match(r'"?sep=(.)"?[\r\n]', text)
    separators = stated[1] if stated and stated[1] not in '"\r\n' else "\t,;|" if tabs else ",;\t|"
    layouts = [_layout(text, separator, expected) for separator in separators]
    top = min(layout.above for layout in layouts)
    # Any separator fits a file as one column, so that wins only where no other gives a likely header.
    return max(
        layouts, key=lambda it: (it.named, it.width > 1 and (it.fit > 0.5 or it.above == top), it.fit, -it.above)
    )


def _layout(text: str, separator: str, expected: Collection[str]) -> Layout:
    csv.field_size_limit(2**31 - 1)  # rows have their own limit
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    records, above = [], 0
    for cells in islice(reader, HEADER_SAMPLE_ROWS):
        if any(cell.strip() for cell in cells) and not cells[0].startswith("sep="):
            records.append((above, cells))
        above = reader.line_num
    if not records:
        return Layout(separator, False, 0, 0, 0, 0)
    index, named = find_header([cells for _, cells in records], expected)
    above, header = records[index]
    fit = sum(len(cells) == len(header) for _, cells in records[index:]) / len(records[index:])
    padded = len(header) > 1 and not header[0].startswith(" ") and all(cell.startswith(" ") for cell in header[1:])
    return Layout(separator, padded, above, len(header), named, fit)


def find_header(rows: list[list[str]], expected: Collection[str]) -> tuple[int, int]:
    """Which of a table's first non-empty rows is its header, and how many of the header's names are known."""
    names = _USUAL_COLUMNS | {fold(name) for name in expected}
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    named = [len(names & {fold(cell.strip(' "')) for cell in cells}) for cells in rows[:20]]
    usual = max(Counter(filled).items(), key=lambda pair: (pair[1], pair[0]))[0]
    # A title has fewer cells than the header, or else the header is known by its names.
    index = next(index for index, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2)))
    best = named.index(max(named))
    if named[best] > 1 or (named[best] and filled[best] > max(filled[:best], default=0)):
        index = best
    return index, named[index]


class _TooLong(Exception):
    pass


class _Lines:
    """Feeds the csv module, remembers the lines of the current row, and can take some of them back."""

    def __init__(self, lines: Iterator[bytes], limit: int) -> None:
        self._lines, self._limit, self._size = lines, limit, 0
        self._again: deque[bytes] = deque()
        self.taken: list[bytes] = []
        self.first = 1
        self.line_end = "\n"

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines)
        self.taken.append(line)
        self._size += len(line)
        if self._size > self._limit:
            raise _TooLong
        text = line.decode(errors="surrogateescape")
        return text.removesuffix(self.line_end) + "\n" if text.endswith(self.line_end) else text

    def begin_row(self) -> None:
        self.first += len(self.taken)
        self.taken, self._size = [], 0

    def keep_first(self) -> None:
        """Put back all lines but the first: an unclosed quote took them, and they are rows of their own."""
        self._again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]

    @property
    def raw(self) -> bytes:
        return b"".join(self.taken).rstrip(b"\r\n")


def read_table(file: FileContext, source: Iterator[bytes], layout: Layout) -> Iterator[Row]:
    name = file.name
    titles = [line for line in islice(source, layout.above) if line.strip(b' ,;|"\t\r\n')]
    if titles:
        file.progress.note(
            f"{name}: the header is line {layout.above + 1}; left out {plural(len(titles), 'line')} above."
        )
    is_fenced = any(FENCE.fullmatch(line.strip()) for line in titles)
    lines = _Lines(source, file.limit + OVERRUN_BYTES)
    lines.first += layout.above
    header: list[str] = []
    columns: list[str] = []
    is_markdown = False
    for cells in _records(file, lines, layout):
        if isinstance(cells, BadRow):
            if not header:
                raise SourceError(
                    f"{name}:{lines.first}: cannot read the header. {cells.fault.message} {cells.fault.hint}"
                )
            yield cells
        elif not header:
            header, columns = cells, column_names(name, lines.first, cells)
            # A file that was saved with CRLF has it inside its cells too, where it is read as LF.
            lines.line_end = re.split("[^\r\n]", lines.taken[-1].decode(errors="replace"))[-1] or "\n"
        elif layout.separator == "|" and lines.first == layout.above + 2 and _is_ruler(cells):
            is_markdown = True
            file.progress.note(f"{name}:{lines.first}: left out the line under a Markdown table's header.")
        elif cells[-1] == header[-1] and len(cells) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            file.progress.note(f"{name}:{lines.first}: left out a repeat of the header.")
        elif is_fenced and FENCE.fullmatch(lines.raw.strip()):
            file.progress.note(f"{name}:{lines.first}: left out a Markdown fence.")
        elif any(cell.strip() for cell in cells[len(columns) :]):
            message = f"The row has {len(cells)} cells, and the header has {len(columns)}."
            yield BadRow(Fault("invalid-record", message, _QUOTING_HINT).at(name, lines.first), lines.raw)
        else:
            if len(lines.taken) > 1 and _joins_rows(lines.taken, layout):
                last = lines.first + len(lines.taken) - 1
                message = f"A quote joins lines {lines.first:,} to {last:,} into one row, though they look like rows."
                file.warn(lines.first, "stray-quote", message)
            texts = map(str.strip, cells) if is_markdown else cells
            yield RawRow(name, lines.first, Cells(zip(columns, texts, strict=False)))


def _is_ruler(cells: list[str]) -> bool:
    """Whether a row is like |---|:-:|, which stands under the header of a Markdown table."""
    return any("--" in cell for cell in cells) and all(
        _MARKDOWN_RULER.fullmatch(cell) for cell in cells if cell.strip()
    )


def _joins_rows(lines: list[bytes], layout: Layout) -> bool:
    """Whether nearly all lines of a multi-line row have as many cells as the header, as after a stray quote."""
    if layout.width < 2:
        return False
    separator = re.escape(layout.separator)
    whole_cell = rf'(?<![^{separator}])"(?:[^"]|"")*+"(?![^{separator}])'
    # In prose or code, a comma or semicolon comes before a space, a closing bracket or quote, or three more digits.
    not_in_text = "" if layout.padded or layout.separator == "\t" else r'(?![ })]|"$|(?<=\d,)\d{3}\b)'
    texts = [re.sub(whole_cell, "x", line.decode().rstrip("\r\n")) for line in lines if line.strip()]
    if any('""' in text for text in texts):
        return False  # a program wrote this cell, and escaped the quotes in it
    rows = [re.split(separator + not_in_text, text) for text in texts]
    alike = sum(len(cells) == layout.width and bool(cells[0].strip()) and any(cells[1:]) for cells in rows)
    return alike >= 0.8 * len(rows)


def _records(file: FileContext, lines: _Lines, layout: Layout) -> Iterator[list[str] | BadRow]:
    name, limit = file.name, file.limit
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.padded, strict=True)
    while True:
        lines.begin_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except _TooLong:
            if len(lines.taken) > 1:  # the end of such a cell, and so the next row, cannot be found
                raise SourceError(
                    f"{name}:{lines.first}: line-too-long: a quoted cell is over {size_text(limit)}, or is never"
                    " closed. Fix it, or raise --max-line-bytes."
                ) from None
            yield file.too_long(lines.first, lines.taken[0])
            continue
        except csv.Error:
            lines.keep_first()
            # Many TSV files quote nothing, so that a quote in them is only text.
            cells = lines.raw.decode(errors="replace").split("\t")
            if layout.separator != "\t" or len(cells) != layout.width:
                fault = Fault("invalid-record", "A quoted cell is not closed, or text follows it.", _QUOTING_HINT)
                yield BadRow(fault.at(name, lines.first), lines.raw)
                continue
        if len(raw := lines.raw) > limit:
            yield file.too_long(lines.first, raw)
            continue
        try:
            raw.decode()
        except UnicodeDecodeError:
            yield file.bad_encoding(lines.first, raw)
            continue
        if any(cell.strip() for cell in cells):
            yield cells


def column_names(name: str, line: int, header: list[str]) -> list[str]:
    columns = [cell.strip().strip("\ufeff") for cell in header]
    while len(columns) > 1 and not columns[-1]:
        columns.pop()
    columns = [column or f"column_{number}" for number, column in enumerate(columns, 1)]
    column, count = Counter(map(fold, columns)).most_common(1)[0]
    if count > 1:
        raise SourceError(f"{name}:{line}: {count} columns are named {quoted(column)}. Give each its own name.")
    return columns
