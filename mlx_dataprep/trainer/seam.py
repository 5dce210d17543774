"""Starts `mlx_lm.lora`'s own entry point, and takes over where it would train.

Two of its names are replaced. `train` hands us the model and the optimizer. `load_dataset` hands us the tokenizer, and
keeps mlx-lm from reading rows that it has no use for, or no format for.
"""

import json
import sys
from pathlib import Path
from typing import Any

import mlx_lm
import yaml
from mlx_lm import lora

from mlx_dataprep.preflight.adapter_files import ADAPTER_CONFIG
from mlx_dataprep.settings.command_line import recipe_only, trainer_flags
from mlx_dataprep.trainer.guard import Guard, UnknownTrainer
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.trainer.reporter import Reporter
from mlx_dataprep.trainer.session import run_session

_REPLACED = ("load_dataset", "train")


class _NoRows:
    """Stands in for each split. Only a loop that is not ours would read it."""

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Any:
        raise UnknownTrainer("it trains without calling mlx_lm.lora.train")


class _Finished(Exception):
    """Leaves `mlx_lm.lora` once the session, which includes the test, is over."""


def run_trainer(job: Job, guard: Guard | None, scratch: Path) -> None:
    """Train or test as the job says. Only rank 0 has a guard; the other ranks write nothing."""
    trainer, tokenizers = job.trainer, []
    if not trainer.train:
        trust = {"trust_remote_code": trainer.trust_remote_code}
        loaded = mlx_lm.load(trainer.model, tokenizer_config=trust, adapter_path=trainer.adapter_path or None, **trust)
        run_session(job, loaded[0].freeze(), loaded[1], None, Reporter(job, guard))
        return

    def load_dataset(args: Any, tokenizer: Any) -> tuple[_NoRows, ...]:
        tokenizers.append(tokenizer)
        args.adapter_path = str(scratch)  # it writes its config at once; the guard's copy waits for sound weights
        if job.options.batch_tokens:
            args.batch_size = f"{job.options.batch_tokens:,} tokens"  # for the panel that it prints
        return _NoRows(), _NoRows(), _NoRows()

    def train(*, model: Any, optimizer: Any, training_callback: Any = None, **_: Any) -> None:
        if not (tokenizers and (scratch / ADAPTER_CONFIG).exists()):
            raise UnknownTrainer(f"it does not load the data and write {ADAPTER_CONFIG} before it trains")
        if guard:
            as_given = {"adapter_path": trainer.adapter_path, "batch_size": trainer.batch_size, "config": None}
            guard.adapter_config = json.loads((scratch / ADAPTER_CONFIG).read_bytes()) | as_given
        run_session(job, model, tokenizers[0], optimizer, Reporter(job, guard, training_callback))
        raise _Finished

    if missing := [name for name in _REPLACED if not hasattr(lora, name)]:
        raise UnknownTrainer(f"mlx_lm.lora has no {missing[0]}")
    lora.load_dataset, lora.train = load_dataset, train
    sys.argv = ["mlx_lm.lora", *trainer_flags(trainer)]
    if recipe := recipe_only(trainer):
        (scratch / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        sys.argv += ["-c", str(scratch / "recipe.yaml")]
    try:
        lora.main()
    except _Finished:
        return
    raise UnknownTrainer("it ends without calling mlx_lm.lora.train")
