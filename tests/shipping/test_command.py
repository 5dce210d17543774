"""From a real run to a shipped folder, on the command line."""

import json
from pathlib import Path

import pytest
import yaml
from adapters import build_adapter
from runs import launched, run
from support import assistant, build_model, chat, cli, system, user, write_data

from mlx_dataprep.commands.ship import ship
from mlx_dataprep.commands.verify import verify
from mlx_dataprep.evaluation.summary import SUMMARY, adapter_hashes
from mlx_dataprep.reports.shipment import shipment_text


def test_the_report_and_the_card(adapter, gentle, capfd):
    result = ship(adapter, format="peft", out="My Model")
    assert capfd.readouterr() == ("", "")
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["proof"]["equal_prompts"] == 3
    text = shipment_text(result)
    assert "Judged by  MLX" in text and "may run on" in text and text.endswith(f"mlx-dataprep eval {adapter}")
    card = Path("My Model/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "peft" and "| `rank` | 4 |" in card
    assert str(adapter.parent) not in card + Path("My Model/manifest.json").read_text()
    Path("My Model/adapter_config.json").write_text("{}")
    assert [problem.rule for problem in verify("My Model").problems] == ["changed-file"]
    assert "error too-coarse" in shipment_text(ship(gentle, format="mlx", bits=4))


@pytest.mark.parametrize(
    ("verdict", "answers", "on_card", "last"),
    [
        ("better", 0, "by its loss alone: **better**", "hf upload my-model 'My Model' . --private"),
        ("broken", 3, "rows: **broken**", "eval adapter"),
    ],
)
def test_a_doubtful_evaluation_goes_along(original, verdict, answers, on_card, last):
    adapter, scores = build_adapter("adapter", original), {"loss": 1.0, "metrics": {}}
    summary = {"schema": 1, "verdict": verdict, "answers": answers, "base": scores, "adapter": scores}
    (adapter / SUMMARY).write_text(json.dumps(summary | {"data": {"rows": 3}, "sha256": adapter_hashes(adapter)}))
    result = ship(adapter, format="peft", out="My Model")
    assert len(result.warnings) == 1 and shipment_text(result).endswith(last)
    assert on_card in Path("My Model/README.md").read_text()


@pytest.mark.slow
def test_a_base_model_becomes_a_chat_model_that_stops():
    model = build_model(Path("model"), None, stops=(), hidden_size=64)
    rows = [{"messages": [system("Be terse."), *chat(f"amber {n}?", "yes")["messages"]]} for n in range(24)]
    write_data(Path("data"), train=rows[:16], valid=rows[16:])
    template = Path(__file__).parent.parent / "templates/plain.jinja"
    launched(model, chat_template=str(template), iters=80, batch_size=2, learning_rate=1e-3)
    cli("eval", "--max-tokens", 4)
    done = cli("ship", "--format", "mlx", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["proof"]["stopping"] == {"answers": 8, "adapter": 8, "shipped": 8}
    assert run([*result["next_commands"][0][:-1], "amber 3?", "--verbose", "False"]).stdout.strip() == "yes"
    card = Path("shipped/README.md").read_text()
    assert json.loads(Path("adapters/run.json").read_text())["frozen_id"] in card and "| `loss` |" in card
    assert "amber" not in card and "terse" not in card and "terse" in Path("shipped/chat_template.jinja").read_text()
    assert cli("ship", "--format", "mlx").returncode == 2


@pytest.mark.slow
def test_a_preference_run_without_held_out_rows(model):
    pair = {"chosen": [assistant("cedar delta")], "rejected": [assistant("zinc")]}
    write_data(Path("data"), train=[{"prompt": [user(f"amber {n}?")], **pair} for n in range(4)])
    launched(model, iters=4, batch_size=2, learning_rate=1e-3)
    result = ship(format="peft")
    assert result.ok and result.proof.prompts == 4 and "training rows" in result.notes[0]
    assert "| `objective` | dpo |" in Path("shipped/README.md").read_text()
