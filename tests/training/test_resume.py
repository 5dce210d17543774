from pathlib import Path

import mlx.core as mx
import pytest
from runs import make_record

from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.progress import SILENT
from mlx_dataprep.training.folder import RunFolder
from mlx_dataprep.training.resume import resume_point


@pytest.fixture
def folder():
    folder = RunFolder(Path("adapters"))
    folder.begin(make_record(saved_iteration=25))
    for name in ("0000010_adapters", "0000020_adapters", "adapters"):
        save(name, 1.0)
    return folder


def save(name, value):
    mx.save_safetensors(f"adapters/{name}.safetensors", {"a": mx.array([value], mx.bfloat16)})


def test_the_newest_sound_weights_are_chosen(folder):
    longer = make_record(settings={"iters": 500, "learning_rate": 1e-6})
    assert resume_point(folder, longer, SILENT) == (25, Path("adapters/adapters.safetensors"))
    save("adapters", float("nan"))
    save("0000020_adapters", float("inf"))
    assert resume_point(folder, longer, SILENT) == (10, Path("adapters/0000010_adapters.safetensors"))
    Path("adapters/0000010_adapters.safetensors").write_bytes(b"")
    with pytest.raises(UsageError, match="no sound checkpoint"):
        resume_point(folder, longer, SILENT)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"frozen_id": "other"}, "id was abc, and is now other"),
        ({"model": {"id": "org/name", "revision": "beef"}}, "commit"),
        ({"settings": {"num_layers": 1}}, "num_layers"),
        ({"settings": {"fine_tune_type": "dora"}}, "fine_tune_type"),
        ({"settings": {"lora_parameters": {"rank": 4, "scale": 20.0}}}, "rank"),
    ],
)
def test_another_runs_weights_are_refused(folder, change, words):
    with pytest.raises(UsageError, match=words):
        resume_point(folder, make_record(**change), SILENT)


def test_other_data_is_refused_with_the_place_of_the_first(folder):
    Path("first").mkdir()
    folder.end(make_record(saved_iteration=25, settings={"data": "first"}))
    with pytest.raises(UsageError, match="name its frozen copy as the data: first"):
        resume_point(folder, make_record(frozen_id="other"), SILENT)


def test_a_failed_attempt_to_replace_an_adapter_does_not_vouch_for_it(folder):
    folder.begin(make_record(frozen_id="other"))
    with pytest.raises(UsageError, match="id was abc"):
        resume_point(folder, make_record(frozen_id="other"), SILENT)


def test_weights_of_unknown_origin_are_refused(folder):
    with pytest.raises(UsageError, match="no checkpoint"):
        resume_point(RunFolder(Path("nowhere")), make_record(), SILENT)
    edited = Path("adapters/run.json").read_text().replace('"iters"', '"steps"')
    for text, words in (('{"schema": 2}', "newer"), ("{", "no record"), ("[]", "no record"), (edited, "iters")):
        Path("adapters/run.json").write_text(text)
        with pytest.raises(SourceError, match=words):
            resume_point(folder, make_record(), SILENT)
    Path("adapters/run.json").unlink()
    with pytest.raises(UsageError, match="--resume-adapter-file"):
        resume_point(folder, make_record(), SILENT)
