"""Gathers the rows that make one conversation, where an adapter's key says which they are."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mlx_dataprep.findings import Fault, size_text, type_name
from mlx_dataprep.formats.fields import LeftOut, Unconvertible, as_json_text
from mlx_dataprep.formats.message_store import message_store
from mlx_dataprep.records import Json
from mlx_dataprep.sources.raw import BadRow, RawRow, Row


class Grouping(NamedTuple):
    key: Callable[[RawRow], tuple[str, Json]]  # a row's group, and what is needed of it. Raises LeftOut.
    join: Callable[[list[Json], Counter[str]], list[Json]]  # a group as rows for its type. Counts what it leaves out.


def grouped(rows: Iterable[Row], grouping: Grouping, omitted: Counter[str], max_bytes: int) -> Iterator[Row]:
    """The joined rows, each at the place of its group's first."""
    with message_store(max_bytes) as store:
        for row in rows:
            if isinstance(row, BadRow):
                yield row
                continue
            try:
                if not isinstance(row.value, dict):
                    raise Unconvertible(f"The row is {type_name(row.value)}, not an object.")
                key, value = grouping.key(row)
                store.add(key, row._replace(value=value))
            except LeftOut as left_out:
                omitted[left_out.kind] += 1
            except Unconvertible as error:
                yield BadRow(error.fault.at(row.file, row.line), as_json_text(row.value).encode())
        for key, _ in store.groups():
            group, is_whole = store.group(key)
            first, values = group[0], [row.value for row in group]
            try:
                if not is_whole:
                    text = f"The conversation is over {size_text(max_bytes)}, so dropping it lists only its first row."
                    raise Unconvertible.of(
                        Fault("line-too-long", text, "Raise --max-line-bytes, or use --drop line-too-long.")
                    )
                yield from (first._replace(value=value) for value in grouping.join(values, omitted))
            except Unconvertible as error:
                yield BadRow(
                    error.fault.at(first.file, first.line), as_json_text(values if is_whole else values[0]).encode()
                )
