"""Flags win over the recipe, the recipe over a frozen copy's settings, and those over the defaults."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import UsageError, closest, did_you_mean
from mlx_dataprep.findings import Fault, quoted
from mlx_dataprep.settings.fields import coerce
from mlx_dataprep.settings.options import Options
from mlx_dataprep.settings.trainer import Trainer

TRAINER_FIELDS = {declared.name: declared for declared in fields(Trainer)}
OPTION_FIELDS = {declared.name: declared for declared in fields(Options)}
_FIELDS = TRAINER_FIELDS | OPTION_FIELDS

# Top-level Axolotl keys that are one of our options, and those that describe the sources.
_AXOLOTL_OPTIONS = {"val_set_size": "valid_size", "dataset_processes": "workers", "dataset_prepared_path": "out"}
_MIX_KEYS = ("datasets", "test_datasets", "rl", "chat_template")
# What other trainers, and older mlx-lm releases, call a setting.
_OTHER_NAMES = {
    "lora_layers": "num_layers",
    "base_model": "model",
    "model_name_or_path": "model",
    "sequence_len": "max_seq_length",
    "max_length": "max_seq_length",
    "cutoff_len": "max_seq_length",
    "micro_batch_size": "batch_size",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accumulation_steps",
    "gradient_checkpointing": "grad_checkpoint",
    "max_steps": "iters",
    "lr": "learning_rate",
    "output_dir": "adapter_path",
    "use_dora": "fine_tune_type: dora",
    "wandb": "report_to: wandb",
    "num_epochs": "epochs, under dataprep:",
    "num_train_epochs": "epochs, under dataprep:",
    "lora_r": "rank, under lora_parameters:",
    "lora_rank": "rank, under lora_parameters:",
    "rank": "rank, under lora_parameters:",
    "alpha": "scale (alpha / rank), under lora_parameters:",
    "lora_alpha": "scale (alpha / rank), under lora_parameters:",
    "lora_dropout": "dropout, under lora_parameters:",
    "warmup_steps": "warmup, under lr_schedule:",
    "weight_decay": "weight_decay, under optimizer_config: adamw:",
}


@dataclass(frozen=True)
class Settings:
    trainer: Trainer = field(default_factory=Trainer)
    options: Options = field(default_factory=Options)
    given: frozenset[str] = frozenset()  # the names that the user set
    flags: frozenset[str] = frozenset()  # those of them set outside the recipe
    recipe: str | None = None
    mix: dict[str, Any] = field(default_factory=dict)  # the recipe's datasets, test_datasets, rl and chat_template
    faults: tuple[Fault, ...] = ()

    def with_values(self, **values: Any) -> "Settings":
        trainer = {name: value for name, value in values.items() if name in TRAINER_FIELDS}
        options = {name: value for name, value in values.items() if name not in trainer}
        return replace(self, trainer=replace(self.trainer, **trainer), options=replace(self.options, **options))

    def value(self, name: str) -> Any:
        return getattr(self.trainer if name in TRAINER_FIELDS else self.options, name)

    def origin(self, name: str) -> str | None:
        """The recipe, if that is where the setting came from."""
        return self.recipe if name in self.given - self.flags else None


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(flags: Mapping[str, Any], recipe: str | os.PathLike[str] | None = None) -> Settings:
    """A flag that is None is not set. A bad flag is a usage error; a bad recipe value is a fault."""
    values: dict[str, Any] = {}
    faults: list[Fault] = []
    mix: dict[str, Any] = {}
    if recipe is not None:
        from mlx_dataprep.settings.yaml_file import read_yaml

        content = read_yaml(Path(recipe))
        mix = {key: content.pop(key) for key in _MIX_KEYS if key in content}
        values = _recipe_values(content, faults)
    stated = {name: value for name, value in flags.items() if value is not None}
    for name, value in stated.items():
        if name not in _FIELDS:
            raise UsageError(f"There is no setting {name!r}.{did_you_mean(name, _FIELDS)}")
        try:
            values[name] = coerce(_FIELDS[name], value)
        except ValueError as error:
            raise UsageError(_sentence(flag_name(name), error)) from None
    file = None if recipe is None else str(recipe)
    located = tuple(fault.at(file) for fault in faults)
    settings = Settings(given=frozenset(values), flags=frozenset(stated), recipe=file, mix=mix, faults=located)
    return settings.with_values(**values)


def _sentence(name: str, error: ValueError) -> str:
    text = f"{name} {error}"
    return text if text.endswith((".", "?")) else text + "."


def _recipe_values(content: dict[str, Any], faults: list[Fault]) -> dict[str, Any]:
    own = content.pop("dataprep", None) or {}
    if not isinstance(own, dict):
        faults.append(Fault("invalid-setting", "dataprep must be a mapping of options."))
        own = {}
    own = {_AXOLOTL_OPTIONS[key]: content.pop(key) for key in _AXOLOTL_OPTIONS if key in content} | own
    content.pop("config", None)  # a saved adapter_config.json has it, and the trainer ignores it
    values = {}
    for section, known in ((content, TRAINER_FIELDS), (own, OPTION_FIELDS)):
        for name, value in section.items():
            if name not in known:
                faults.append(_unknown(str(name), ours=section is own))
            elif value is not None:
                try:
                    values[name] = coerce(known[name], value)
                except ValueError as error:
                    faults.append(Fault("invalid-setting", _sentence(name, error)))
    return values


def _unknown(name: str, *, ours: bool) -> Fault:
    here, there = (OPTION_FIELDS, TRAINER_FIELDS) if ours else (TRAINER_FIELDS, OPTION_FIELDS)
    if name == "strict" and not ours:
        hint = "Remove it. Axolotl's strict is not this product's, which goes under dataprep:"
    elif name in there:
        hint = f"Move {name} {'to the top level' if ours else 'under dataprep:'}"
    elif right := _OTHER_NAMES.get(name) or closest(name, [*here, "dataprep", *_MIX_KEYS]):
        hint = f"Use {right}"
    else:
        hint = "Remove it"
    where = "under dataprep:" if ours else "of mlx_lm.lora, which would ignore it"
    return Fault("unknown-setting", f"{quoted(name)} is no setting {where}.", hint.rstrip(":") + ".")
