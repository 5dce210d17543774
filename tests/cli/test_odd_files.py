"""The starter recipes, on files as people save them."""

import re
from pathlib import Path

import pytest
from support import chats, write_data, write_jsonl

from mlx_dataprep import check
from mlx_dataprep.commands.init import write_starter
from mlx_dataprep.reports.outline import remarks
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.files import find_files


def checked_starter(job, data):
    write_starter(Path(), job, None, data)
    Path("recipe.yaml").write_text(re.sub("(?m)^model: .*", "", Path("recipe.yaml").read_text()))
    return check(config="recipe.yaml")


@pytest.mark.parametrize(
    ("name", "header", "hint"),
    [("a.txt", "Text\tLabel\n", None), ("a.txt", "Body\tQueue\n", "--map text="), ("a.tsv", "", "add a header line")],
)
def test_a_table_as_excel_saves_it_is_read_or_gets_a_way_forward(name, header, hint):
    Path(name).write_text(header + "".join(f"Review number {n}\t{n % 2}\n" for n in range(20)), "utf-16")
    report = checked_starter("classifier", name)
    if hint:
        assert not report.ok and any(hint in finding.hint for finding in report.findings)
    else:
        assert report.ok and "Labels in valid: 0: 2, 1: 1." in remarks(report)


def test_documents_that_are_not_read_are_counted():
    Path("notes").mkdir()
    for name in ("a.md", "b.txt", "c.mdx", "d.MDX", "e.pdf", "f.png"):
        Path("notes", name).write_text(f"This is {name}.")
    notes = []
    assert find_files(DatasetSpec("notes", type="documents"), notes) == ["notes/a.md", "notes/b.txt"]
    told = [note.partition(". To")[0] for note in notes]
    assert told == ["notes: left out 2 .mdx files", "notes: left out 1 .pdf file"]


def test_rows_of_two_types_can_all_be_kept():
    tasks = [{"instruction": f"Count to {n}.", "output": f"Up to {n}."} for n in range(3)]
    [finding, *_] = check(write_jsonl(Path("both.jsonl"), [*chats(9), *tasks]), type="auto").findings
    assert "each type as a file of one folder" in finding.hint
    report = check(write_data(Path("data"), chats=chats(9), tasks=tasks), type="auto")
    assert report.ok and report.splits["train"].rows == 12
