"""What `check`, `show`, `explain` and `init` print."""

import json
import os
import pty
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support import COMMAND, chat, chats, cli, read_jsonl, trainer_view, words, write_data, write_jsonl

from mlx_dataprep import __version__
from mlx_dataprep.rules.registry import rules

SECRET = "<script>\x1b[2J```秘密🙂"


def test_the_json_report_and_rows(model):
    data = write_data(Path("data"), train=[*chats(8), chat("a", words(99))], valid=chats(4, start=8))
    flags = ["--model", model, "--num-layers", 2, "--mask-prompt", "--max-seq-length", 64, "--json", "--rows", "rows"]
    done = cli("check", data, *flags)
    report, view = json.loads(done.stdout), trainer_view(model, data, mask_prompt=True)
    assert (done.returncode, report["schema"], report["ok"], report["counts"]["too-long"]) == (1, 1, False, 1)
    assert report["findings"][0].keys() == {"rule", "severity", "file", "line", "message", "hint"}
    assert report["model"].keys() == {"id", "revision", "template_sha256"}
    assert report["plan"].keys() >= {"real_tokens", "padded_tokens", "widest_batch", "peak_bytes"}
    train, lengths = report["splits"]["train"], sorted(len(ids) for ids, _ in view)
    trained = sum(min(len(ids), 64) - offset for ids, offset in view)
    ranks = {"min": lengths[0], "p50": lengths[4], "p90": lengths[8], "p99": lengths[8], "max": lengths[8]}
    assert (train["rows"], train["overflow"], train["tokens"]) == (
        9,
        1,
        {"total": sum(lengths), "trained": trained, **ranks},
    )
    assert (train["lengths"]["answers_partly_lost"], train["lengths"]["answers_wholly_lost"]) == (1, 0)
    assert sum(each["rows"] for each in train["lengths"]["histogram"]) == 9
    expected = [{"split": "train", "line": n, "tokens": len(ids), "offset": at} for n, (ids, at) in enumerate(view, 1)]
    assert read_jsonl(Path("rows"))[:9] == expected


def test_a_flood_of_findings_stays_readable():
    done = cli("check", write_jsonl(Path("t.jsonl"), [b"{"] * 20_000))
    assert done.stdout.splitlines()[-1].startswith("FAILED: 20,000 errors")
    assert len(done.stdout.splitlines()) < 20


def test_each_bad_setting_is_listed_with_its_own_hint():
    Path("r.yaml").write_text("".join(f"odd{n}: 1\n" for n in range(9)) + "base_model: x")
    lines = cli("check", write_jsonl(Path("t.jsonl"), chats(1)), "-c", "r.yaml").stdout.splitlines()
    at = next(number for number, line in enumerate(lines) if "base_model" in line)
    assert lines[at + 1] == "    hint: Use model."


def test_a_fault_of_the_template_is_said_once(model_with):
    done = cli("check", write_jsonl(Path("t.jsonl"), chats(8)), "--model", model_with("no-stop"), "--num-layers", 2)
    assert "error no-stop-token: every row, with this model's template" in done.stdout
    assert done.stdout.count("No trained stop token") == 1
    assert "limit 2,048" in done.stdout


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_reports_quote_rows_only_on_request_and_as_text(model):
    rows = [chat(SECRET, "b"), chat(SECRET, "b") | {"<img>\x1b": 1}, *chats(3)]
    command = ["check", write_jsonl(Path("<b>.jsonl"), rows), "--model", model, "--num-layers", 2, "--report"]
    done = cli(*command, "plain.html")
    assert "秘密" not in done.stdout + Path("plain.html").read_text()
    assert "\x1b" not in done.stdout
    cli(*command, "quoted.html", "--excerpts")
    page = Page(Path("quoted.html").read_text())
    assert "<script>\\x1b[2J```秘密🙂" in page.text
    assert "<b>.jsonl:2" in page.text
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    cli(*command, "quoted.md", "--excerpts")
    assert "````text\nuser: <script>" in Path("quoted.md").read_text()
    assert "&lt;b&gt;.jsonl:2" in Path("quoted.md").read_text()


@pytest.mark.slow
def test_show_marks_each_part_when_piped_and_colours_it_on_a_terminal(model):
    data = write_jsonl(Path("t.jsonl"), [b"", chat(SECRET, "汉字 " + words(40))])
    command = ["show", data, "--line", 2, "--model", model, "--mask-prompt", "--max-seq-length", 48]
    piped = cli(*command, "--tokens").stdout
    assert (
        "[masked]<|open|>user\n<script>\\x1b[2J```秘密🙂<|close|>\n<|open|>assistant\n[/masked][trained]汉字 " in piped
    )
    assert "<|close|>\n[/cut]" in piped
    assert piped.count("'<|close|>'") == 2
    assert not set(piped) & {"\x1b", "\ufffd"}

    terminal, child = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run([*COMMAND, *map(str, command)], stdout=child, env=environment, check=True)
    shown = os.read(terminal, 9999).decode()
    assert "\x1b[32m汉字" in shown
    assert "\x1b[2J" not in shown


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["check"], "Name the data"),
        (["check", "nowhere"], "no file or folder nowhere"),
        (["check", "."], "has no train.jsonl"),
        (["check", "t.jsonl", "--model", "./nowhere"], "no model folder"),
        (["check", "t.jsonl", "--overflow", "trunc"], "Did you mean 'truncate'"),
        (["check", "t.jsonl", "--report", "r.pdf"], ".md or .html"),
        (["check", "t.jsonl", "-c", "r.yaml"], "Cannot read the recipe"),
        (["show", "t.jsonl"], "needs a model"),
        (["train", "t.jsonl"], "--model"),
        (["verify", "."], "not a frozen copy"),
        (["explain", "too-lung"], "Did you mean 'too-long'"),
    ],
)
def test_what_cannot_run_exits_2_with_one_line(arguments, said):
    write_jsonl(Path("t.jsonl"), chats(2))
    done = cli(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert said in done.stderr


def test_explain_help_version_and_completion():
    listing = cli("explain").stdout
    assert all(name in listing for name in rules())
    assert rules()["too-long"].harm in cli("explain", "too-long").stdout
    assert cli("--version").stdout == f"mlx-dataprep {__version__}\n"
    assert "export" in cli("--help").stdout
    flags = cli("train", "--help-all").stdout
    assert flags.index("--overflow") < flags.index("--steps-per-eval")
    typed = {"_MLX_DATAPREP_COMPLETE": "complete_bash", "COMP_WORDS": "mlx-dataprep check --overf", "COMP_CWORD": "2"}
    assert cli(env=typed).stdout.split() == ["--overflow"]


def test_init_replaces_nothing():
    assert cli("init").returncode == cli("init").returncode == cli("check", "data", "--strict").returncode == 0
    Path("recipe.yaml").write_text("mine")
    assert cli("init").returncode == 2
    assert Path("recipe.yaml").read_text() == "mine"
