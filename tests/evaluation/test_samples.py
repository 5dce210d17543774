"""How single answers and rows are read."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mlx_lm.tool_parsers import json_tools, mistral, qwen3_coder
from support import assistant, chat, system, user, words, write_data

from mlx_dataprep.evaluation.answers import loops
from mlx_dataprep.evaluation.calls import Call, judge_calls, read_calls
from mlx_dataprep.evaluation.held_out import HeldOut
from mlx_dataprep.evaluation.training_rows import TrainingFile, find_overlap
from mlx_dataprep.formats.native import Features
from mlx_dataprep.progress import SILENT
from mlx_dataprep.rules.row_settings import RowSettings

SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("tide", "wind")]
EXPECTED = [Call("tide", {"days": 2})]


def tokenizer(parser):
    if parser is None:
        return SimpleNamespace(has_tool_calling=False)
    start, end = parser.tool_call_start, parser.tool_call_end
    return SimpleNamespace(
        has_tool_calling=True, tool_parser=parser.parse_tool_call, tool_call_start=start, tool_call_end=end
    )


@pytest.mark.parametrize(
    ("parser", "reference"),
    [
        (json_tools, '<tool_call>\n{"name": "tide", "arguments": {"days": 2}}\n</tool_call>'),
        (mistral, '[TOOL_CALLS]tide[ARGS]{"days": 2}'),
        (qwen3_coder, "<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"),
        (None, '{"name": "tide", "parameters": {"days": 2}}'),
        (None, '<call>[{"name": "tide", "arguments": "{\\"days\\": 2}"}]</call>'),
        (None, ' to=functions.tide<|channel|>commentary json<|message|>{"days": 2}'),
    ],
)
def test_calls(parser, reference):
    def verdict(text):
        return judge_calls(read_calls(text, tokenizer(parser), TOOLS, reference), EXPECTED, TOOLS)

    assert verdict(reference) == verdict(reference.replace("2", "3")) == "valid"
    assert verdict(reference.replace("tide", "wind")) == "wrong-tool"
    assert verdict(reference.replace("days", "hours")) == "invalid-arguments"
    assert verdict(reference[:-3]) == verdict("High tide is at six.") == "unparsed"


def test_a_call_without_the_templates_markup_does_not_parse():
    call = '{"name": "tide", "arguments": {"days": 2}}'
    assert not read_calls(call, tokenizer(None), TOOLS, f"<call>{call}</call>")
    assert not read_calls(call, tokenizer(json_tools), TOOLS, f"<tool_call>{call}</tool_call>")


def test_loops():
    assert loops([7] * 24) and loops([1, 2, *range(10, 18), *range(10, 18), *range(10, 18), 3])
    assert not loops([7] * 23) and not loops([*range(40)] * 2) and not loops([])
    assert not loops([token for row in range(30) for token in (1, 2, 3, 100 + row)])  # a table


def overlap(trained, held):
    write_data(Path("rows"), train=trained, valid=held)
    rows = HeldOut(Path("rows"), "valid", np.arange(len(held)), RowSettings(), lambda line: ("valid", line + 1))
    return find_overlap(rows, [TrainingFile(Path("rows/train.jsonl"), Features())], SILENT).trained_on.tolist()


def test_trained_rows_are_found_in_another_shape():
    long = words(30)
    trained = [chat("a", "b", "c", "d"), chat("start", "x", "Tell me.", long), {"text": f"{words(12, 1)}. {long}."}]
    held = [
        {"messages": [system("Be brief."), user('"A,"'), assistant("b.")]},
        chat("Tell me.", long),
        {"text": f"{long}. New."},
        chat("a", "other"),
        chat("a", "b", "new", "answer"),
    ]
    assert overlap(trained, held) == [True, True, True, False, False]


def test_shared_boilerplate_is_no_overlap():
    def ticket(number):
        return {"messages": [system(f"Ticket {number}"), user("Classify it."), assistant("bug")]}

    assert overlap([ticket(1), ticket(2)], [ticket(2), ticket(3)]) == [True, False]
    texts = [{"text": f"{words(40)}.\nQ: {number}"} for number in range(5)]
    assert overlap(texts[:4], texts[3:]) == [True, False]
