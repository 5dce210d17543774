"""Turns flags and a recipe into `DatasetSpec`s. A recipe lists sources in `datasets:` or mlx-lm's `hf_dataset:`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mlx_dataprep.errors import closest
from mlx_dataprep.findings import Fault, quoted
from mlx_dataprep.settings.dataset import DatasetSpec, joined_names, parse_mapping
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import Options
from mlx_dataprep.storage.paths import beside_recipe


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _are_names(value: Any) -> bool:
    return all(map(_is_text, value if isinstance(value, list) else [value]))


def _is_map_value(value: Any) -> bool:
    return all(isinstance(item, str | int) for item in (value if isinstance(value, list) else [value]))


def _mapping_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(_is_text(key) and test(item) for key, item in value.items())


_Validator = tuple[Callable[[Any], bool], str]
_TEXT: _Validator = (_is_text, "text")
_NAMES: _Validator = (_are_names, "a name or a list of names")
_SWITCH: _Validator = (lambda value: isinstance(value, bool), "true or false")
_COLUMNS: _Validator = (_mapping_of(lambda value: isinstance(value, str)), "a mapping such as {role: from}")
_EACH_TURN: _Validator = (lambda value: value == "turn", "'turn': the stop token of each trained turn is trained")

# Axolotl's keys that name a column, and the field that each one fills.
_FIELD_KEYS = {
    **{f"field_{name}": name for name in ("messages", "tools", "system", "instruction", "input", "output")},
    **{f"field_{name}": name for name in ("prompt", "chosen", "rejected", "completion", "label")},
    "field": "text",
    "text_column": "text",
    "field_thinking": "reasoning_content",
    "message_field_role": "role",
    "message_field_content": "content",
    "message_field_training": "weight",
    "field_human": "user",
    "field_model": "assistant",
}
_FORMAT_KEYS = (
    *("system_prompt", "format"),
    *(f"{name}_format" for name in ("no_input", "system", "prompt", "chosen", "rejected", "completion")),
)
_CUSTOM_TYPE_KEYS = {key: _TEXT for key in _FIELD_KEYS if key.startswith("field")}
_CUSTOM_TYPE_KEYS |= dict.fromkeys(_FORMAT_KEYS, (lambda value: isinstance(value, str), "text"))
_TYPE_OPTIONS = {
    "roles": (_mapping_of(_are_names), "a mapping such as {user: [human]}"),
    "roles_to_train": _NAMES,
    "drop_system_message": _SWITCH,
    "split_thinking": _SWITCH,
}
_ENTRY_KEYS: dict[str, _Validator] = {
    **dict.fromkeys(("path", "split", "train_on_split", "name", "revision", "encoding", "ds_type", "gap"), _TEXT),
    **dict.fromkeys(("chat_template", "chat_template_jinja", "conversation", *_FIELD_KEYS), _TEXT),
    **_TYPE_OPTIONS,
    "type": (lambda value: _is_text(value) or isinstance(value, dict), "a name or a mapping"),
    "weight": (lambda value: type(value) in (int, float) and 0 < value < math.inf, "a number above 0"),
    "sheet": (lambda value: _is_text(value) or type(value) is int, "a sheet's name"),
    "data_files": _NAMES,
    "map": (_mapping_of(_is_map_value), "a mapping such as {question: Customer}"),
    "message_property_mappings": _COLUMNS,
    "train_on_eos": _EACH_TURN,
    "train_on_eot": _EACH_TURN,
    "trust_remote_code": (lambda value: value is False, "false: a dataset's own code is never run"),
}
_FEATURES = {"prompt": "prompt", "completion": "completion", "chat": "messages", "text": "text"}
_HF_KEYS: dict[str, _Validator] = {
    **dict.fromkeys(("path", "train_split", "valid_split", "test_split"), _TEXT),
    **{f"{name}_feature": _TEXT for name in _FEATURES},
    "config": (_mapping_of(lambda _: True), "a mapping of load_dataset's arguments"),
}
_INSTEAD = {
    "name": "path",  # in older mlx-lm releases
    "shards": "a slice, such as split: train[:10%]",
    "message_field_training_detail": "type: input_output",
}
_RL_TYPES = {"dpo": "preference", "ipo": "preference", "simpo": "preference", "orpo": "preference", "kto": "kto"}


def flag_spec(path: str, into: str, options: Options) -> DatasetSpec:
    """The spec for a source named on the command line. --map or --gap without --type implies --type auto."""
    mapping = parse_mapping(options.map)
    row_type = options.type or ("auto" if mapping or options.gap else None)
    return DatasetSpec(path, into, row_type, mapping, encoding=options.encoding, sheet=options.sheet, gap=options.gap)


def recipe_datasets(settings: Settings) -> tuple[list[DatasetSpec], list[Fault], list[str]]:
    """The recipe's sources, the faults in their entries, and notes for the user."""
    reader = _RecipeReader(settings)
    specs = reader.axolotl() + reader.mlx_lm()
    return specs, [fault.at(settings.recipe) for fault in reader.faults], list(dict.fromkeys(reader.notes))


class _RecipeReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.faults: list[Fault] = []
        self.notes: list[str] = []

    def axolotl(self) -> list[DatasetSpec]:
        mix = self._settings.mix
        rl = _RL_TYPES.get(str(mix.get("rl")))
        if mix.get("rl") and not rl:
            self._invalid(f"rl must be one of {', '.join(_RL_TYPES)}.")
        if key := self._settings.mask_derived_from:
            self.notes.append(f"{key} selects the exact mask, as --train-on assistant does.")
        if mix.get("datasets") and self._settings.trainer.hf_dataset:
            self._invalid("datasets and hf_dataset both name the data.", "Keep one of them.")
        specs = []
        # Axolotl evaluates on test_datasets during training, which is what mlx-lm's valid split is for.
        for key, into in (("datasets", "train"), ("test_datasets", "valid")):
            for where, entry in self._entries(key, mix.get(key), _ENTRY_KEYS):
                if into != "train" and entry.get("weight", 1) != 1:
                    self._invalid(f"{where}: only training data can have a weight.", "Remove it.")
                specs.append(self._spec(where, entry, into, rl))
        return specs

    def mlx_lm(self) -> list[DatasetSpec]:
        trainer, specs = self._settings.trainer, []
        for where, entry in self._entries("hf_dataset", trainer.hf_dataset or None, _HF_KEYS):
            splits = {"train": "train[:80%]", "valid": "train[-10%:]"} if trainer.trains else {}
            if "test_split" in entry:
                splits["test"] = entry["test_split"]
            elif trainer.test:
                self._invalid(f"{where} has no test_split, which --test needs.", "Add one, such as test_split: test.")
            spec = flag_spec(beside_recipe(entry["path"], self._settings.recipe), "train", self._settings.options)
            features = {field: entry.get(f"{name}_feature") for name, field in _FEATURES.items()}
            config = dict(entry.get("config", {}))
            spec = replace(
                spec,
                mapping={field: column for field, column in features.items() if column} | spec.mapping,
                hub=True,
                hub_config=config.pop("name", None),
                revision=config.pop("revision", None),
                load_options=config,
            )
            specs += [replace(spec, into=into, hub_split=entry.get(f"{into}_split", splits[into])) for into in splits]
        return specs

    def _entries(self, key: str, value: Any, known: dict[str, _Validator]) -> list[tuple[str, dict[str, Any]]]:
        entries = []
        for number, entry in enumerate([] if value is None else value if isinstance(value, list) else [value], 1):
            where = f"{key} entry {number}"
            if not isinstance(entry, dict):
                self._invalid(f"{where} must be a mapping.", "Write it as: - path: data.jsonl")
                continue
            if entry.get("path") is None:
                self._invalid(f"{where} has no path.", "Add path: with a file, a folder or a Hub name.")
            if "path" in (checked := self._checked(where, entry, known)):
                entries.append((where, checked))
        if value == []:
            self._invalid(f"{key} is empty.", "List a source, or remove it.")
        return entries

    def _checked(self, where: str, entry: dict[Any, Any], known: dict[str, _Validator]) -> dict[str, Any]:
        """Validate an entry and return its valid keys. Empty keys are skipped: Axolotl's examples have many."""
        valid = {}
        for key, value in entry.items():
            if value is None:
                continue
            if key not in known:
                right = _INSTEAD.get(key) or closest(str(key), known)
                message = f"{where}: {quoted(key)} is not supported here."
                hint = f"Remove {quoted(key)}{f', or use {right}' if right else ''}."
                self.faults.append(Fault("unknown-setting", message, hint))
            elif known[key][0](value):
                valid[key] = value
            else:
                self._invalid(f"{where}: {key} must be {known[key][1]}.")
        return valid

    def _spec(self, where: str, entry: dict[str, Any], into: str, rl: str | None) -> DatasetSpec:
        flags = flag_spec(entry["path"], into, self._settings.options)
        row_type = entry.get("type")
        if isinstance(row_type, dict):
            entry, row_type = entry | self._checked(f"{where}: type", row_type, _CUSTOM_TYPE_KEYS), "user_defined"
        mapping = {field: entry[key] for key, field in _FIELD_KEYS.items() if key in entry}
        for field, column in (entry.get("message_property_mappings", {}) | entry.get("map", {})).items():
            if mapping.setdefault(field, joined_names(column)) != joined_names(column):
                self._invalid(f"{where} gives {quoted(field)} two columns.", "Keep one.")
        options = {key: entry[key] for key in (*_TYPE_OPTIONS, *_FORMAT_KEYS) if key in entry}
        has_options = bool(options)
        if self._settings.mix.get("train_on_inputs") is True and options.pop("roles_to_train", None) is not None:
            self.notes.append("train_on_inputs: true trains every role, so roles_to_train is not applied.")
        if rl:
            options["rl"] = rl
        files = entry.get("data_files", [])
        files = files if isinstance(files, list) else [files]
        path = beside_recipe(entry["path"], self._settings.recipe)
        if files and path in ("json", "csv", "parquet", "arrow", "text"):
            path, files = ".", [beside_recipe(name, self._settings.recipe) for name in files]
        return DatasetSpec(
            path=path,
            into=into,
            type=row_type or flags.type or rl or ("auto" if mapping or has_options or "gap" in entry else None),
            mapping=mapping if row_type else flags.mapping | mapping,
            options=options,
            weight=float(entry.get("weight", 1)),
            encoding=entry.get("encoding", flags.encoding),
            hub_split=entry.get("split", entry.get("train_on_split", "train")),
            hub_config=entry.get("name"),
            revision=entry.get("revision"),
            data_files=tuple(files),
            sheet=str(entry["sheet"]) if "sheet" in entry else flags.sheet,
            gap=entry.get("gap", flags.gap),
        )

    def _invalid(self, message: str, hint: str = "") -> None:
        self.faults.append(Fault("invalid-setting", message, hint))
