"""Lists the models, templates and settings that differ between two manifests."""

from dataclasses import dataclass
from typing import Any

from mlx_dataprep.frozen.inherit import recorded_policies
from mlx_dataprep.frozen.reuse import is_same_model, model_label
from mlx_dataprep.frozen.writer import SPLIT_POLICIES
from mlx_dataprep.records import Json, Manifest, ModelEntry


@dataclass(frozen=True)
class SettingChange:
    """`name` is a setting's, or `model`, `template` or `tokenizer`."""

    name: str
    old: Any
    new: Any


def setting_changes(old: Manifest, new: Manifest) -> list[SettingChange]:
    before, after = _values(old), _values(new)
    # A folder made by `split` records nothing but how it was split.
    if "split" in (old.get("kind"), new.get("kind")):
        names, changes = list(SPLIT_POLICIES), []
    else:
        names, changes = list(before | after), _model_changes(old.get("model"), new.get("model"))
    differing = [name for name in names if (before.get(name) or None) != (after.get(name) or None)]
    return changes + [SettingChange(name, before.get(name), after.get(name)) for name in differing]


def _values(manifest: Manifest) -> Json:
    values = (manifest.get("settings") or {}) | recorded_policies(manifest) | (manifest.get("waivers") or {})
    values["allow"] = [rule for rule in values.get("allow") or () if rule != "adapter-exists"]
    # How the splits were chosen shows in the rows that moved.
    return {name: value for name, value in values.items() if name not in ("split", "method", "splits_from")}


def _model_changes(old: ModelEntry | None, new: ModelEntry | None) -> list[SettingChange]:
    if not old or not new:
        return [SettingChange("model", old and model_label(old), new and model_label(new))] if old or new else []
    changes = []
    if not is_same_model(old, new | {"files": old.get("files") or {}}):
        changes.append(SettingChange("model", model_label(old), model_label(new)))
    if old.get("template_sha256") != new.get("template_sha256"):
        changes.append(SettingChange("template", old.get("template_sha256"), new.get("template_sha256")))
    before, after = old.get("files") or {}, new.get("files") or {}
    if names := [name for name in before | after if before.get(name) != after.get(name)]:
        changes.append(
            SettingChange("tokenizer", *({name: each.get(name) for name in names} for each in (before, after)))
        )
    return changes
