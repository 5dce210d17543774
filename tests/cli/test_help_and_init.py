"""The first things that a newcomer meets: the help pages and the starter recipes."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
from support import chats, write_jsonl
from typer.testing import CliRunner

from mlx_dataprep import check
from mlx_dataprep.cli.app import build_app
from mlx_dataprep.cli.help import SHORT_HELP
from mlx_dataprep.commands.init import JOBS, write_starter
from mlx_dataprep.errors import OutputError, UsageError
from mlx_dataprep.settings.merge import load_settings

APP = build_app()
COMMANDS = typer.main.get_command(APP).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_one_screen_and_help_all_has_every_flag(name):
    short, whole = (
        CliRunner().invoke(APP, [name, flag], env={"COLUMNS": "80"}).output for flag in ("--help", "--help-all")
    )
    assert len(short.splitlines()) <= 30 and max(map(len, short.splitlines())) <= 80
    assert all(f"--{flag}" in short for flag in SHORT_HELP[name].flags.split())
    listed = {flag for each in COMMANDS[name].params if not each.hidden for flag in each.opts if flag[0] == "-"}
    assert listed <= set(re.findall(r"-[\w-]+", whole))
    COMMANDS[name].make_context(name, shlex.split(SHORT_HELP[name].example.replace("\\\n", "")))


def test_the_overview_has_a_line_for_each_command():
    lines = CliRunner().invoke(APP, ["--help"]).output.splitlines()
    assert CliRunner().invoke(APP, []).output.splitlines() == lines
    assert [line.split()[0] for line in lines if line.startswith("  ")] == list(COMMANDS)
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("job", JOBS)
def test_a_jobs_recipe_passes_on_its_sample(job, model):
    write_starter(Path(), job, str(model), None)
    report = check(config="recipe.yaml")
    assert report.ok and set(report.splits) == {"train", "valid"}, report.findings
    assert report.counts.keys().isdisjoint({"ignored-setting", "padding"})


def test_keep_best_validates_several_times_in_a_pass_unless_the_interval_is_set(model):
    settings = {"model": model, "valid_size": 4, "batch_size": 2, "num_layers": 2, "epochs": 1, "keep_best": True}
    assert "ignored-setting" not in check(chats(20), **settings).counts
    assert "ignored-setting" in check(chats(20), steps_per_eval=200, **settings).counts


def test_the_classifier_recipe_refuses_a_table_without_labels():
    Path("reviews.csv").write_text("Text,Score\n" + "".join(f"Review number {n},{n % 2}\n" for n in range(20)))
    write_starter(Path(), "classifier", None, "reviews.csv")
    Path("recipe.yaml").write_text(re.sub("(?m)^model: .*", "", Path("recipe.yaml").read_text()))
    assert any("--map label=" in finding.hint for finding in check(config="recipe.yaml").findings)
    assert check(config="recipe.yaml", map=["label=Score"]).splits["train"].labels.keys() == {"0", "1"}
    write_starter(Path("json"), "classifier", None, "chats.jsonl")
    assert load_settings({}, "json/recipe.yaml").options.type == "auto"


def test_the_preferences_recipe_refuses_plain_chats(model):
    write_starter(Path(), "preferences", str(model), str(write_jsonl(Path("chats.jsonl"), chats(30))))
    errors = [each for each in check(config="recipe.yaml").findings if each.severity == "error"]
    assert [each.rule for each in errors] == ["invalid-setting"] and "dpo" in errors[0].message


def test_the_users_data_takes_the_samples_place():
    data = write_jsonl(Path("my: data #1.jsonl"), chats(4))
    assert write_starter(Path("job"), "chat", None, str(data)) == [Path("job/recipe.yaml")]
    assert load_settings({}, "job/recipe.yaml").trainer.data == f"../{data}"


def test_nothing_is_replaced_and_a_wrong_job_is_named():
    write_starter(Path(), "chat", None, None)
    with pytest.raises(OutputError, match="exists already"):
        write_starter(Path(), "classifier", None, None)
    assert not Path("sample.csv").exists()
    with pytest.raises(UsageError, match="Did you mean 'tools'"):
        write_starter(Path(), "tool", None, None)
