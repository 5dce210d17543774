"""The work on one row grows in proportion to its length. Work is counted in characters rendered and encoded."""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from awkward_rows import long_chat
from support import assistant, chat, user, with_model, words, write_data

from mlx_dataprep import check
from mlx_dataprep.checking.block_checker import BlockChecker
from mlx_dataprep.checking.parsed_row import parse_row
from mlx_dataprep.fastpath.engine import FastEngine, FastSpec
from mlx_dataprep.model import values
from mlx_dataprep.model.exact_mask import exact_mask, segment_mask
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.model.token_positions import TokenPositions
from mlx_dataprep.model.values import shared_length
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.merge import load_settings

# It prints an id between a result and the next answer, and has no control token but the last.
WITH_IDS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content if m.content is string else m.content | tojson }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ m.tool_call_id }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt else '<|close|>' }}"
)
WITH_TOKENS = (
    WITH_IDS.replace("{{ m.role }}", "<|open|>{{ m.role }}")
    .replace("\n", "<|close|>")
    .replace("'assistant", "'<|open|>assistant")
)
ROWS = {
    "messages": lambda n: long_chat(n, calls=0),
    "rounds": long_chat,
    "rounds with objects": lambda n: long_chat(n, result=dict),
    "parallel calls with objects": lambda n: long_chat(1, calls=n, result=dict),
}


class CountingEngine(FastEngine):
    work = 0

    def render(self, *arguments, **options):
        text = super().render(*arguments, **options)
        self.work += len(text)
        return text

    def encode(self, text):
        self.work += len(text)
        return super().encode(text)


@cache
def engine_of(model):
    reference, path = ReferenceEngine(resolve_model(str(model)), False), model / "pipeline.json"
    path.write_text(reference.as_json())
    return CountingEngine(
        FastSpec("fastokens", path, reference.info, reference.templates, reference.template_context, [], [])
    )


def judged(engine, record, **settings):
    checker = BlockChecker(RowSettings.of(load_settings(settings), {}, False), engine)
    return checker.judge([parse_row(json.dumps(record).encode(), checker.rules)])


@pytest.mark.parametrize("settings", [{"mask_prompt": True}, {"train_on": "assistant", "overflow": "split"}], ids=str)
@pytest.mark.parametrize("template", [WITH_TOKENS, WITH_IDS], ids=["control tokens", "none"])
@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.slow
def test_four_times_the_row_takes_about_four_times_the_work(model_with, kind, template, settings):
    engine, work = engine_of(model_with(template)), []
    for size in (100, 400):
        engine.work = 0
        judged(engine, ROWS[kind](size), **settings)
        work.append(engine.work)
    assert work[1] < 6 * work[0]


@pytest.mark.parametrize("template", ["results-inline", "results-as-text", WITH_TOKENS, WITH_IDS], ids=len)
@pytest.mark.parametrize("kind", ROWS)
def test_excerpts_give_the_same_places_and_masks_as_the_whole_chat(model_with, monkeypatch, kind, template):
    engine, row, results = engine_of(model_with(template)), ROWS[kind](70 if "parallel" in kind else 35), []
    for most in (64, 10**6):
        monkeypatch.setattr(values, "_WHOLE_MESSAGES", most)
        rendering = Rendering(engine, row["messages"], row.get("tools"), False)
        results.append((rendering.pieces, exact_mask(rendering, "assistant")))
    assert results[0] == results[1]


def test_positions_far_from_any_control_token(model):
    engine, text = engine_of(model), "\n".join(f"{words(9, n)}  二🙂." for n in range(300))
    ids = engine.encode(text)
    positions = TokenPositions(engine, text, ids)
    for at in range(len(text), 0, -397):
        assert positions.boundary(at)[0] == shared_length(engine.encode(text[:at]), ids)
    engine.work = 0
    segment_mask(engine, [(line + "\n", True) for line in text.split("\n")] * 10, "assistant")
    assert engine.work < 40 * 10 * len(text)


def test_a_chat_with_more_texts_than_there_are_letters_for_marks(model):
    data = write_data(Path("data"), train=[chat(*(["Yes."] * 6000))])
    assert "content-dropped" not in check(data, **with_model(model, mask_prompt=True, overflow="drop")).counts


@pytest.mark.parametrize("letters", ["\U00017001", "\U00017001\U0002ceb1"])
def test_a_chat_that_holds_the_marks_themselves(model, letters):
    messages = [user(f"a {letters}"), assistant("user"), user("a"), assistant("a")] * 3
    rendering = Rendering(engine_of(model), messages, None, False)
    assert [piece.message for piece in rendering.placed] == list(range(12))
    assert all(rendering.text.startswith("<|close|>", piece.end) for piece in rendering.placed if len(letters) == 1)


@pytest.mark.parametrize("train_on", [None, "assistant"])
def test_each_part_of_a_long_chat_takes_as_many_exchanges_as_fit(model, train_on):
    engine, messages = engine_of(model), chat(*(words(1 + n * 7 % 23, n) for n in range(200)))["messages"]
    rows, measures = judged(engine, {"messages": messages}, overflow="split", max_seq_length=300, train_on=train_on)
    parts = [row.example.messages for row in rows]
    assert [message for part in parts for message in part] == messages
    assert all(each.tokens <= 300 for each in measures)
    assert all(len(engine.tokenize(part + after[:2], None)) > 300 for part, after in pairwise(parts))
