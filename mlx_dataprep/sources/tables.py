"""CSV and TSV as people save them. Every cell stays text."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from mlx_dataprep.errors import SourceError
from mlx_dataprep.findings import Fault, plural, quoted, size_text
from mlx_dataprep.progress import Progress
from mlx_dataprep.settings.dataset import fold
from mlx_dataprep.sources.raw import PATIENCE_BYTES, BadRow, Cells, RawRow, Row, bad_encoding, too_long

# These only help to tell a header from a title above it.
_USUAL_COLUMNS = {
    *("instruction", "input", "output", "system", "question", "answer", "response", "prompt", "completion"),
    *("text", "messages", "conversations", "chosen", "rejected"),
}
_QUOTING_HINT = 'Put a cell that holds the separator or a quote between quotes, and write a quote inside it as "".'


@dataclass(frozen=True)
class Layout:
    separator: str
    padded: bool  # a space follows each separator
    above: int  # lines before the header
    width: int
    named: int  # how many of the header's names were expected
    fit: float  # the share of rows that are as wide as the header


def find_layout(head: bytes, expected: Collection[str], *, tabs: bool) -> Layout:
    """`expected` holds the columns that the user named. With `tabs`, a tab wins where separators fit equally."""
    text = head[: 2**17].decode(errors="replace")
    names = _USUAL_COLUMNS | {fold(name) for name in expected}
    stated = re.match(r'"?sep=(.)"?[\r\n]', text)
    separators = stated[1] if stated and stated[1] not in '"\r\n' else "\t,;|" if tabs else ",;\t|"
    layouts = [_layout(text, separator, names) for separator in separators]
    top = min(layout.above for layout in layouts)
    # Any separator fits a file as one column, so that wins only where no other gives a likely header.
    return max(
        layouts, key=lambda it: (it.named, it.width > 1 and (it.fit > 0.5 or it.above == top), it.fit, -it.above)
    )


def _layout(text: str, separator: str, names: set[str]) -> Layout:
    csv.field_size_limit(2**31 - 1)  # rows have their own limit
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    records, above = [], 0
    for cells in islice(reader, 200):
        if any(cell.strip() for cell in cells) and not cells[0].startswith("sep="):
            records.append((above, cells))
        above = reader.line_num
    if not records:
        return Layout(separator, False, 0, 0, 0, 0)
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records]
    named = [len(names & {fold(cell.strip(' "')) for cell in cells}) for _, cells in records[:20]]
    usual = max(Counter(filled).items(), key=lambda pair: (pair[1], pair[0]))[0]
    # A title has fewer cells than the header, or else the header is known by its names.
    index = next(index for index, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2)))
    best = named.index(max(named))
    if named[best] > 1 or (named[best] and filled[best] > max(filled[:best], default=0)):
        index = best
    above, header = records[index]
    fit = sum(len(cells) == len(header) for _, cells in records[index:]) / len(records[index:])
    padded = len(header) > 1 and not header[0].startswith(" ") and all(cell.startswith(" ") for cell in header[1:])
    return Layout(separator, padded, above, len(header), named[index], fit)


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
        """A stray quote swallows the lines after it, which are rows of their own."""
        self._again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]

    @property
    def raw(self) -> bytes:
        return b"".join(self.taken).rstrip(b"\r\n")


def read_table(
    name: str, source: Iterator[bytes], layout: Layout, limit: int, encoding: str, progress: Progress
) -> Iterator[Row]:
    titles = [line for line in islice(source, layout.above) if line.strip(b' ,;|"\t\r\n')]
    if titles:
        progress.note(f"{name}: the header is line {layout.above + 1}; left out {plural(len(titles), 'line')} above.")
    lines = _Lines(source, limit + PATIENCE_BYTES)
    lines.first += layout.above
    header: list[str] = []
    columns: list[str] = []
    for cells in _records(name, lines, layout, limit, encoding):
        if isinstance(cells, BadRow):
            if not header:
                raise SourceError(
                    f"{name}:{lines.first}: cannot read the header. {cells.fault.message} {cells.fault.hint}"
                )
            yield cells
        elif not header:
            header, columns = cells, _columns(name, lines.first, cells)
            # Whatever gave the rows these line ends gave them to the lines inside cells too.
            lines.line_end = re.split("[^\r\n]", lines.taken[-1].decode(errors="replace"))[-1] or "\n"
        elif cells[-1] == header[-1] and len(cells) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            progress.note(f"{name}:{lines.first}: left out a repeat of the header.")
        elif any(cell.strip() for cell in cells[len(columns) :]):
            message = f"The row has {len(cells)} cells, and the header has {len(columns)}."
            yield BadRow(Fault("invalid-record", message, _QUOTING_HINT).at(name, lines.first), lines.raw)
        else:
            yield RawRow(name, lines.first, Cells(zip(columns, cells, strict=False)))


def _records(name: str, lines: _Lines, layout: Layout, limit: int, encoding: str) -> Iterator[list[str] | BadRow]:
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.padded, strict=True)
    while True:
        lines.begin_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except _TooLong:
            if len(lines.taken) > 1:  # nothing tells the rest of such a cell from the rows after it
                raise SourceError(
                    f"{name}:{lines.first}: line-too-long: a quoted cell is over {size_text(limit)}, or is never"
                    " closed. Mend it, or raise --max-line-bytes."
                ) from None
            yield too_long(name, lines.first, lines.taken[0], limit)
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
            yield too_long(name, lines.first, raw, limit)
            continue
        try:
            raw.decode()
        except UnicodeDecodeError:
            yield bad_encoding(name, lines.first, raw, encoding)
            continue
        if any(cell.strip() for cell in cells):
            yield cells


def _columns(name: str, line: int, header: list[str]) -> list[str]:
    columns = [cell.strip().strip("\ufeff") for cell in header]
    while len(columns) > 1 and not columns[-1]:
        columns.pop()
    columns = [column or f"column_{number}" for number, column in enumerate(columns, 1)]
    column, count = Counter(map(fold, columns)).most_common(1)[0]
    if count > 1:
        raise SourceError(f"{name}:{line}: {count} columns are named {quoted(column)}. Give each its own name.")
    return columns
