"""Zip archives, which are read in place."""

import gzip
import json
import zipfile
from pathlib import Path

import pytest
from source_rows import read, values, write_zip
from support import chats

from mlx_dataprep import DataprepError, check
from mlx_dataprep.commands.convert import convert_sources
from mlx_dataprep.settings.dataset import DatasetSpec


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_an_archive_is_a_folder_with_its_splits():
    files = {"set/train.jsonl": lines(chats(3)), "set/test.jsonl": lines(chats(1, 3)) + "{bad\n", "set/README.md": "x"}
    report = check(write_zip("set.zip", files | {"__MACOSX/set/._train.jsonl": "\0"}))
    assert list(report.splits) == ["train", "test"]
    assert [(each.file, each.line) for each in report.findings] == [("set.zip/set/test.jsonl", 2)]
    assert values("set.zip/set/train.jsonl") == chats(3)
    assert len(read("set.zip/set")) == len(read("*.zip")) == 5


def test_the_archive_is_never_the_output():
    name = write_zip("a.zip", {"a.jsonl": lines(chats(1))})
    with pytest.raises(DataprepError, match="would replace"):
        convert_sources([DatasetSpec(name, type="auto")], Path(name))


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a.jsonl": b"\n" * 2**21}, "decompression bomb"),
        ({f"{n}.jsonl": b"\n" * 2**19 for n in range(4)}, "decompression bomb"),
        ({"a.jsonl.gz": gzip.compress(b"\n" * 2**16, compresslevel=0)}, "twice over"),
        ({"a.parquet": b"PAR1\0"}, "Unpack it"),
        ({"a.jpg": b"x"}, "no data files"),
        ({"a.jsonl": "{}", "./a.jsonl": "{}"}, "two files named"),
    ],
)
def test_what_cannot_be_read_in_place_is_refused(files, said, monkeypatch):
    monkeypatch.setattr("mlx_dataprep.sources.archives.EXPANSION_ALLOWANCE", 2**20)
    with pytest.raises(DataprepError, match=said):
        read(write_zip("a.zip", files))


def test_a_damaged_archive_is_refused_wherever_the_damage_is():
    whole = Path(write_zip("whole.zip", {"a.jsonl": lines(chats(20))})).read_bytes()
    for at in range(0, len(whole), 5):
        try:
            assert values(f"{at}.zip", whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]) == chats(20)
        except DataprepError as error:
            assert f"{at}.zip" in str(error)
        except AssertionError:
            assert at < 4  # no longer a zip file at all
    with zipfile.ZipFile("b.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.jsonl", "{}")
    with pytest.raises(DataprepError, match="Unpack the archive"):
        read("b.zip")
