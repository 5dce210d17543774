"""Merges flags and a recipe into one `Settings`.

Flags win over the recipe, the recipe over a frozen copy's settings, and those over the defaults.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import UsageError, closest, did_you_mean
from mlx_dataprep.findings import Fault, quoted
from mlx_dataprep.settings.dataset import joined_names
from mlx_dataprep.settings.fields import Role, about, coerce
from mlx_dataprep.settings.options import Options
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.storage.paths import beside_recipe

TRAINER_FIELDS = {declared.name: declared for declared in fields(Trainer)}
OPTION_FIELDS = {declared.name: declared for declared in fields(Options)}
FIELDS = TRAINER_FIELDS | OPTION_FIELDS

# Top-level Axolotl keys that are one of our options, and those that describe the sources.
_AXOLOTL_OPTIONS = {"val_set_size": "valid_size", "dataset_processes": "workers", "dataset_prepared_path": "out"}
# Options that set one of `lora_parameters`, which mlx-lm takes from a YAML file only.
_LORA_OPTIONS = {"rank": "rank", "lora_scale": "scale"}
_MIX_KEYS = ("datasets", "test_datasets", "rl", "chat_template", "chat_template_jinja", "train_on_inputs")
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
    **dict.fromkeys(("target_modules", "lora_target_modules", "lora_target"), "keys, under lora_parameters:"),
    **dict.fromkeys(("layers_to_transform", "lora_target_linear"), "num_layers; every linear layer in those is tuned"),
    "peft_use_dora": "fine_tune_type: dora",
    "max_grad_norm": "grad_clip, under dataprep:",
    "r": "rank, under lora_parameters:",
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
    mix: dict[str, Any] = field(default_factory=dict)  # the recipe's Axolotl keys, such as datasets
    faults: tuple[Fault, ...] = ()
    # The Axolotl key that selected `train_on`, when no mask is named. `train_on` is then not in `given`.
    mask_derived_from: str | None = None

    def without_derived_mask(self) -> "Settings":
        """Undo the mask that Axolotl's keys selected, for a frozen copy or run that recorded no exact mask."""
        return replace(self.with_values(train_on=None), mask_derived_from=None) if self.mask_derived_from else self

    def with_values(self, **values: Any) -> "Settings":
        if lora := {key: values[name] for name, key in _LORA_OPTIONS.items() if values.get(name) is not None}:
            values["lora_parameters"] = values.get("lora_parameters", self.trainer.lora_parameters) | lora
        trainer = {name: value for name, value in values.items() if name in TRAINER_FIELDS}
        options = {name: value for name, value in values.items() if name not in trainer}
        return replace(self, trainer=replace(self.trainer, **trainer), options=replace(self.options, **options))

    def value(self, name: str) -> Any:
        return getattr(self.trainer if name in TRAINER_FIELDS else self.options, name)

    def origin(self, name: str) -> str | None:
        """The recipe's path, if the setting came from the recipe."""
        return self.recipe if name in self.given - self.flags else None


def names_with(role: Role) -> tuple[str, ...]:
    """The settings that have one of these roles, in the order of their declarations."""
    return tuple(name for name, declared in FIELDS.items() if about(declared).role & role)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(flags: Mapping[str, Any], recipe: str | os.PathLike[str] | None = None) -> Settings:
    """Read and validate the settings. A flag of None is unset. A bad flag raises; a bad recipe value is a fault."""
    values: dict[str, Any] = {}
    faults: list[Fault] = []
    mix: dict[str, Any] = {}
    if recipe is not None:
        from mlx_dataprep.settings.yaml_file import read_yaml

        content = read_yaml(Path(recipe))
        mix = {key: content.pop(key) for key in _MIX_KEYS if key in content}
        values = _recipe_values(content, faults)
        if (model := values.get("model")) and not os.path.isdir(os.path.expanduser(model)):
            values["model"] = found if os.path.isdir(found := beside_recipe(model, str(recipe))) else model
    stated = {name: value for name, value in flags.items() if value is not None}
    for name, value in stated.items():
        if name not in FIELDS:
            raise UsageError(f"There is no setting {name!r}.{did_you_mean(name, FIELDS)}")
        try:
            values[name] = coerce(FIELDS[name], value)
        except ValueError as error:
            raise UsageError(_sentence(flag_name(name), error)) from None
    derived_from = _mask_key(mix, values, faults)
    file = None if recipe is None else str(recipe)
    located = tuple(fault.at(file) for fault in faults)
    settings = Settings(given=frozenset(values), flags=frozenset(stated), recipe=file, mix=mix, faults=located)
    if derived_from:
        return replace(settings.with_values(**values, train_on="assistant"), mask_derived_from=derived_from)
    return settings.with_values(**values)


def _mask_key(mix: dict[str, Any], values: dict[str, Any], faults: list[Fault]) -> str | None:
    """The Axolotl key that selects the exact mask, if the user names no mask. Adds the faults of `train_on_inputs`."""
    on_inputs = mix.get("train_on_inputs")
    if not isinstance(on_inputs, bool | None):
        faults.append(Fault("invalid-setting", "train_on_inputs must be true or false."))
        return None
    if named := next((name for name in ("train_on", "mask_prompt") if name in values), None):
        if on_inputs is not None and on_inputs != (values[named] in ("all", False)):
            message = f"train_on_inputs: {str(on_inputs).lower()} contradicts {named}, which is used."
            faults.append(Fault("ignored-setting", message, "Remove one of them."))
        return None
    if on_inputs or mix.get("rl"):  # everything is trained without a mask, and pairs need none
        return None
    lists = (mix.get(key) for key in ("datasets", "test_datasets"))
    entries = [entry for listed in lists for entry in (listed if isinstance(listed, list) else [listed])]
    if any(isinstance(entry, dict) and entry.get("roles_to_train") is not None for entry in entries):
        return "roles_to_train"
    return "train_on_inputs: false" if on_inputs is False else None


def _sentence(name: str, error: ValueError) -> str:
    text = f"{name} {error}"
    return text if text.endswith((".", "?")) else text + "."


def _recipe_values(content: dict[str, Any], faults: list[Fault]) -> dict[str, Any]:
    own = content.pop("dataprep", None) or {}
    if not isinstance(own, dict):
        faults.append(Fault("invalid-setting", "dataprep must be a mapping of options."))
        own = {}
    own = {_AXOLOTL_OPTIONS[key]: content.pop(key) for key in _AXOLOTL_OPTIONS if key in content} | own
    if isinstance(mapping := own.get("map"), dict):
        own["map"] = {name: joined_names(column) for name, column in mapping.items()}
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
        hint = "Remove Axolotl's strict. For --strict, put strict under dataprep:"
    elif name in there and name not in _OTHER_NAMES:
        hint = f"Move {name} {'to the top level' if ours else 'under dataprep:'}"
    elif right := _OTHER_NAMES.get(name) or closest(name, [*here, "dataprep", *_MIX_KEYS]):
        hint = f"Use {right}"
    else:
        hint = "Remove it"
    where = "under dataprep:" if ours else "of mlx_lm.lora, which would ignore it"
    return Fault("unknown-setting", f"{quoted(name)} is not a setting {where}.", hint.rstrip(":") + ".")
