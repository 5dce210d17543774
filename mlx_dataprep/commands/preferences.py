"""The `train` command that `freeze` prints for a copy of preference data."""

from dataclasses import dataclass

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.records import FrozenCopy, Json
from mlx_dataprep.settings.command_line import as_flags
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.training.commands import download_command, own_command


@dataclass(frozen=True)
class TrainingCommand:
    notes: list[str]
    command: list[str]
    download: list[str] | None  # fetches the pinned model's weights, where they are not here yet


def training_command(checked: Checked, copy: FrozenCopy) -> TrainingCommand:
    """It keeps the settings that were given, and is otherwise one epoch that this data and model can do."""
    settings, model, notes = checked.settings, checked.model, []
    trainer, options = settings.trainer, settings.options
    values: Json = {"data": str(copy.path), "hf_dataset": None}
    sizes = [len(rows) for name, rows in checked.selection.splits.items() if name != "test" or trainer.test]
    if not options.batch_tokens and (size := min(trainer.batch_size, *sizes)) < trainer.batch_size:
        values["batch_size"] = size
        notes.append(f"The batch size is lowered to {size}, the size of the smallest split.")
    layers = model.config.get("num_hidden_layers") if model else None
    if "num_layers" not in settings.given and isinstance(layers, int) and layers < trainer.num_layers:
        values["num_layers"] = layers
    epochs = None if "iters" in settings.given and not options.epochs else options.epochs or 1
    if epochs:
        values["iters"] = Trainer().iters  # the default, which is not printed
    if not model:
        notes.append("Replace MODEL with your model, or freeze with --model to check the rows' lengths too.")
    settings = settings.with_values(**values)
    name, revision, download = (model.id, model.revision, download_command(model)) if model else ("MODEL", None, None)
    command = own_command(settings.trainer, options, name, revision)
    return TrainingCommand(notes, [*command, *as_flags({"epochs": epochs})], download)
