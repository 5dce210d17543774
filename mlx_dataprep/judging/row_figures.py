"""The numbers that each row leaves for the rules about the whole set, which never hold its text."""

from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from mlx_dataprep.model.exact_mask import is_trained
from mlx_dataprep.model.locate import function_of
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.answers import visible_answer
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.rules.tools import arguments_of


class RowFigures(NamedTuple):
    """A key is a 32-bit hash, and 0 where the row has no such part."""

    answer_key: int = 0
    closing_key: int = 0  # of the last line of an answer that has several, or of a single one with its outer space
    tools_key: int = 0
    calls: int = 0
    calls_trained: int = 0


def answer_keys(content: str) -> tuple[int, int]:
    """`answer_key` and `closing_key` for an answer without calls."""
    visible = visible_answer(content) if "<" in content else content.strip()
    text = visible.encode()
    if closing := text.rfind(b"\n") + 1:
        return _key(text), _key(text[closing:])
    return _key(text), 0 if len(visible) == len(content) or "<" in content else _key(content.encode())


def row_figures(example: Example | None, settings: RowSettings) -> RowFigures:
    if example is None or example.kind not in (Kind.CHAT, Kind.COMPLETION):
        return RowFigures()
    messages, last = example.messages, example.messages[-1]
    answer, closing = answer_keys(last.get("content") or "") if last["role"] == "assistant" else (0, 0)
    if answer and last.get("tool_calls"):
        called = [(function_of(call)["name"], arguments_of(call)) for call in last["tool_calls"]]
        answer = _key(msgspec.json.encode([answer, called], order="sorted"))
    tools = _key(msgspec.json.encode(example.tools, order="sorted")) if example.tools else 0
    mask = settings.train_on or ("last" if settings.mask_prompt else "all")
    calls = trained = 0
    # With a row for each turn, the earlier turns are counted in their own rows.
    for index in range(len(messages) - 1 if settings.turns_expanded else 0, len(messages)):
        if (own := messages[index].get("tool_calls")) and messages[index].get("weight") != 0:
            calls += len(own)
            trained += len(own) * is_trained(messages, index, mask)
    return RowFigures(answer, closing, tools, calls, trained)


def _key(data: bytes) -> int:
    return xxh3_64_intdigest(data) >> 32 or 1
