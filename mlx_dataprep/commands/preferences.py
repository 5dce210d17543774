"""Hands a frozen copy of preference data to mlx-lm-lora, since `mlx_lm.lora` cannot train on it."""

import math
from dataclasses import dataclass

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.records import FrozenCopy, Json, Kind
from mlx_dataprep.settings.command_line import as_flags
from mlx_dataprep.training.commands import (
    download_command,
    program,
    stored_recipe,
)

# The settings that mlx-lm-lora shares with mlx_lm.lora, and those that it names differently.
_SHARED = (
    *("num_layers", "learning_rate", "optimizer", "grad_checkpoint", "val_batches", "test", "test_batches"),
    *("steps_per_report", "steps_per_eval", "save_every", "adapter_path", "resume_adapter_file", "seed"),
)
_RENAMED = {"fine_tune_type": "train_type", "grad_accumulation_steps": "gradient_accumulation_steps"}
_RECIPE_ONLY = ("lora_parameters", "lr_schedule", "optimizer_config")
_OPTIMIZERS = ("adam", "adamw", "muon")
_NO_KTO = (
    "Neither mlx_lm.lora nor mlx-lm-lora 5.10 has a KTO mode. The copy has the prompt, completion and label columns "
    "of TRL's KTOTrainer. To train on a Mac, pair each good answer with a bad one as preference data."
)


@dataclass(frozen=True)
class Handover:
    notes: list[str]
    command: list[str] | None = None
    download: list[str] | None = None  # to run first, where the pinned model's weights are not here yet


def handover(checked: Checked, copy: FrozenCopy) -> Handover:
    """How to train on a copy of preference or KTO rows."""
    settings, model = checked.settings, checked.model
    if checked.selection.kinds["train"] is Kind.KTO:
        return Handover([_NO_KTO])
    trainer, notes = settings.trainer, []
    # Its loop never ends on a split that is smaller than a batch.
    sizes = {name: len(rows) for name, rows in checked.selection.splits.items() if name != "test" or trainer.test}
    wanted = trainer.batch_size if "batch_size" in settings.given else 1
    if (batch_size := min(wanted, *sizes.values())) < wanted:
        notes.append(f"The batch size is lowered to {batch_size}, the size of the smallest split.")
    one_pass = sizes["train"] // batch_size
    epochs = settings.options.epochs or (None if "iters" in settings.given else 1)
    values: Json = {
        "model": str(model.folder) if model else "MODEL",
        "data": str(copy.path),
        "train": True,
        "train_mode": "dpo",
        "max_seq_length": trainer.max_seq_length,
        "batch_size": batch_size,
        "iters": math.ceil(epochs * one_pass) if epochs else trainer.iters,
    }
    values |= {
        _RENAMED.get(name, name): settings.value(name) for name in (*_SHARED, *_RENAMED) if name in settings.given
    }
    if trainer.optimizer not in _OPTIMIZERS:
        notes.append(f"mlx-lm-lora has no --optimizer {values.pop('optimizer')}, so it uses adam.")
    if recipe := {name: settings.value(name) for name in _RECIPE_ONLY if name in settings.given}:
        values["config"] = str(stored_recipe(recipe))
    if not model:
        notes.append("Replace MODEL with your model, or freeze with --model to check the rows' lengths too.")
    if "multi-turn-pair" in checked.report.counts and "multi-turn-pair" not in checked.policy.drop:
        notes.append("mlx-lm-lora misreads the multi-turn pairs. First freeze again with --drop multi-turn-pair.")
    command = [program("mlx_lm_lora.train"), *as_flags(values)]
    return Handover(notes, command, download_command(model) if model else None)
