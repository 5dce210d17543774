"""The whole job from Python: nothing is printed, progress is reported, and each result has JSON and a page."""

import json
from html import unescape

import pytest
from support import chat, chats, with_model

import mlx_dataprep


def test_a_report_shows_as_its_page_and_users_text_stays_text():
    report = mlx_dataprep.check([chat("Hi", "Hello") | {"<script>": 1}])
    frame = report._repr_html_()
    assert frame.startswith("<iframe sandbox") and "unknown-field" in frame and "<script>" not in unescape(frame)


@pytest.mark.slow
def test_check_train_evaluate_and_ship(model, capfd):
    rows, events = [chat(row["messages"][0]["content"], "tide.") for row in chats(24)], []
    settings = with_model(model, iters=30, train_on="assistant", valid_size=12, learning_rate=1e-3, trial=False)
    frozen = mlx_dataprep.freeze(rows, progress=events.append, **settings)
    run = mlx_dataprep.train(frozen.copy.path, progress=events.append, **settings)
    judged = mlx_dataprep.evaluate(run.adapter_path, samples=0, progress=events.append)
    shipped = mlx_dataprep.ship(run.adapter_path, format="peft", out="shipped", samples=2, progress=events.append)
    for result in (frozen, run, judged, shipped):
        assert result.ok and json.loads(json.dumps(result.to_json()))["ok"]
        assert result._repr_html_().startswith(("<iframe", "<pre>"))
    assert mlx_dataprep.verify("shipped").ok
    assert any(event.total and event.done == event.total for event in events)
    assert capfd.readouterr() == ("", "")
