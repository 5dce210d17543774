"""Reads the file of `--answers`, and writes that of `--save-answers`, which the first can read again."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import SourceError
from mlx_dataprep.evaluation.answers import Reply
from mlx_dataprep.evaluation.results import Sample
from mlx_dataprep.findings import place, plural
from mlx_dataprep.formats.native import json_line
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.raw import BadRow
from mlx_dataprep.sources.rows import Source
from mlx_dataprep.storage.atomic import atomic_file

# By the line in the held-out split, from 0, and the number of messages before the answer; None for the last answer.
Replies = dict[tuple[int, int | None], Reply]

_SHAPE = 'Write one {"answer": TEXT} line for each held-out row.'


def read_answers(path: str, rows: int, used: list[int], data: str) -> Replies:
    """Unless each names its `row`, the answers follow the `rows` lines of `data`, or just those that are `used`."""
    if not os.path.exists(os.path.expanduser(path)):
        raise SourceError(f"There is no file {path}. Correct --answers.")
    replies: Replies = {}
    is_numbered = True
    for number, row in enumerate(Source(DatasetSpec(os.path.expanduser(path)))):
        if isinstance(row, BadRow):
            raise SourceError(f"{place(path, row.fault.line)}: {row.fault.message} {_SHAPE}")
        where, record = place(path, row.line), row.value
        if not isinstance(record, dict):
            raise SourceError(f"{where} is no JSON object. {_SHAPE}")
        is_numbered &= "row" in record
        line, turn = record.get("row", number + 1), record.get("turn")
        if "row" in record and (type(line) is not int or not 0 < line <= rows or not isinstance(turn, int | None)):
            raise SourceError(f"{where}: its row must be from 1 to {rows:,}, as in {data}. Were these other rows?")
        if (key := (line - 1, turn if "row" in record else None)) in replies:
            raise SourceError(f"{where}: row {line:,} has an answer already. Remove one.")
        replies[key] = _reply(record, where)
    if not is_numbered and replies.keys() == {(number, None) for number in range(len(used))}:
        return {(line, None): replies[number, None] for number, line in enumerate(used)}
    if not replies or (not is_numbered and len(replies) != rows):
        raise SourceError(
            f"{path} has {plural(len(replies), 'answer')}, and {data} has {plural(rows, 'row')}. {_SHAPE} "
            "--save-answers FILE --samples all writes the rows in their order."
        )
    return replies


def write_answers(samples: Iterable[Sample], path: Path) -> None:
    """`answer` is the adapter's, and `models` has every model's."""
    with atomic_file(path) as draft, draft.open("wb") as stream:
        for sample in samples:
            own = sample.answers.get("adapter") or sample.answers["given"]
            line = {"row": sample.row, "answer": own.text} | ({} if sample.turn is None else {"turn": sample.turn})
            line |= {"stopped": False} if own.stopped is False else {}
            line |= {"tool_calls": [call._asdict() for call in own.calls]} if own.calls else {}
            line |= {name: getattr(sample, name) for name in ("file", "line", "messages", "reference")}
            stream.write(json_line(line | {"models": {name: each.text for name, each in sample.answers.items()}}))


def _reply(record: dict[str, Any], where: str) -> Reply:
    answer, calls = record.get("answer"), record.get("tool_calls")
    if "answer" not in record and not calls:
        raise SourceError(f"{where} has no answer. {_SHAPE}")
    text = answer if isinstance(answer, str) else "" if answer is None else json.dumps(answer, ensure_ascii=False)
    return Reply(text, record.get("stopped") is not False, calls if isinstance(calls, list) else [])
