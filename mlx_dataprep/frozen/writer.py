"""Writes the frozen copy of a check that passed, and describes it for the manifest."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.engines import Tokenizers
from mlx_dataprep.checking.partition import METHOD
from mlx_dataprep.frozen.manifest import MANIFEST, is_sealed, is_side_file, parse, read_small, seal
from mlx_dataprep.frozen.reuse import fingerprint_of, is_same_model, stored_name
from mlx_dataprep.frozen.split_files import portable_names, write_splits
from mlx_dataprep.frozen.verify import Verification, verify
from mlx_dataprep.model.chat_template import TEMPLATE_FILE
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json, Manifest, ModelEntry, SourceEntry
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import Settings, names_with
from mlx_dataprep.settings.options import Options
from mlx_dataprep.storage.atomic import contents, draft_folder, occupied, publish, refuse_inputs
from mlx_dataprep.storage.hashing import json_sha256
from mlx_dataprep.storage.paths import expand_home

DEFAULT_HOME = Path("frozen")
SPLIT_POLICIES = ("valid_size", "test_size", "group_by")
_RECORD = ("sources", "model", "settings", "policies", "waivers", "demands")
_WAIVERS = ("allow", "drop", "fix", "deny")
# Every other setting is left out while it has its default, so that a new setting changes no id and no manifest.
_ALWAYS_RECORDED = {
    *("max_seq_length", "mask_prompt", "train_on", "prompt_feature", "completion_feature", "chat_feature"),
    *("text_feature", "overflow", "turns", "tool_arguments", "order", "data_seed", "near_duplicates", "allow", "drop"),
}


def token_settings(settings: Settings) -> Json:
    recorded = _recorded(settings, names_with(Role.TOKENS))
    # A template is stored in the copy, so the id follows its text and not the name that it was given by.
    return recorded | {"chat_template": TEMPLATE_FILE} if "chat_template" in recorded else recorded


def _recorded(settings: Settings, names: Iterable[str]) -> Json:
    """The settings as the manifest stores them."""
    defaults, values = Settings(), {name: settings.value(name) for name in names}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if name in _ALWAYS_RECORDED or value != defaults.value(name)
    }


def describe_policies(settings: Settings) -> Json:
    names = [name for name in names_with(Role.ROWS | Role.SELECTION) if name not in (*_WAIVERS, *SPLIT_POLICIES)]
    policies = _recorded(settings, names) | {"split": describe_split(settings)}
    if folder := settings.options.splits_from:  # named by its id, since a path would differ from machine to machine
        policies["splits_from"] = parse(read_small(Path(folder, MANIFEST)))["id"]
    return policies


def describe_model(tokenizers: Tokenizers | None) -> ModelEntry | None:
    if tokenizers is None:
        return None
    info, files = tokenizers.model_info, tokenizers.files
    return ModelEntry(
        id=stored_name(files), revision=info.revision, template_sha256=info.template_sha256, files=files.hashes
    )


def describe_sources(checked: Checked) -> list[SourceEntry]:
    names = iter(portable_names(checked.table))
    return [
        {
            "name": next(names),
            "sha256": file.sha256,
            "bytes": file.bytes,
            "split": each.spec.into,
            "type": each.staged.type if each.staged else None,
            "revision": each.staged.revision if each.staged else None,
            "weight": each.spec.weight,
        }
        for each in checked.table.inputs
        for file in each.files
    ]


def describe_split(settings: Settings) -> Json | None:
    options = settings.options
    if not (options.valid_size or options.test_size or options.splits_from):
        return None
    return {"method": METHOD} | {name: settings.value(name) for name in (*SPLIT_POLICIES, "data_seed")}


def describe_settings(checked: Checked, earlier: Manifest) -> Manifest:
    """The manifest's `model`, `settings`, `policies` and `waivers`.

    `earlier` is the manifest of the folder that the data came from, if any. Its record carries over.
    """
    settings, model = checked.settings, describe_model(checked.tokenizers)
    if model and checked.model and (fingerprint := fingerprint_of(checked.model)):
        model["fingerprint"] = fingerprint
    rules = {name: sorted(set(value)) for name, value in _recorded(settings, _WAIVERS).items()}
    policies, waivers = describe_policies(settings), {"strict": settings.options.strict, **rules}
    _carry_over(earlier, policies, waivers)
    return {"model": model, "settings": token_settings(settings), "policies": policies, "waivers": waivers}


def _body(checked: Checked, earlier: Manifest) -> Json:
    report, described = checked.report, describe_settings(checked, earlier)
    splits = {name: asdict(split) for name, split in report.splits.items()}
    for split in splits.values():
        split.pop("lengths")
    reading = {
        name: value for name in names_with(Role.READING) if name != "type" and (value := checked.settings.value(name))
    }
    return {
        "sources": describe_sources(checked),
        **({"reading": reading} if reading else {}),
        "model": described["model"],
        "settings": described["settings"],
        "splits": splits,
        "policies": described["policies"],
        "waivers": described["waivers"],
        **({"demands": checked.demands.record} if checked.demands.record else {}),
        "changes": dict(Counter(earlier.get("changes") or {}) + Counter(report.changes)),
        "dropped": dict(Counter(earlier.get("dropped") or {}) + Counter(report.dropped)),
    }


def _carry_over(earlier: Manifest, policies: Json, waivers: Json) -> None:
    """Add what was done to the rows before to the new record, since they still show it."""
    before, earlier_waivers = earlier.get("policies") or {}, earlier.get("waivers") or {}
    is_reordered = policies["order"] != "file"
    if not policies["near_duplicates"] and before.get("near_duplicates"):
        waivers["drop"] = sorted({*waivers["drop"], *{"near-duplicate"}.intersection(earlier_waivers.get("drop", ()))})
    for name, value in before.items():
        default = getattr(Options(), name, None)
        if name == "remove":
            policies[name] = [*value, *policies.get(name, ())]
        elif policies.get(name, default) == default and not (name == "data_seed" and is_reordered):
            policies[name] = value
    if fixes := earlier_waivers.get("fix"):
        waivers["fix"] = sorted({*fixes, *waivers.get("fix", ())})


def write_copy(
    checked: Checked, earlier: Manifest, progress: Progress, *, out: str | None, training: bool
) -> Verification:
    """Write the copy and verify it. If the same copy is there already, verify that one instead.

    For `training`, an older copy of preference data does not serve, since it lacks the token arrays.
    """
    body = _body(checked, earlier)
    record = json_sha256([body[key] for key in _RECORD if key in body])
    near = expand_home(out) if out else DEFAULT_HOME / record[:16]
    refuse_inputs(near, checked.table.files)
    with draft_folder(near) as draft:
        manifest = seal(draft, "frozen", {"files": write_splits(checked, draft, progress), **body})
        # Other sources, weights, policies or waivers can lead to the same id, but they need their own record.
        suffixes = ("", f"-{record[:6]}", f"-{json_sha256([record, _sides(manifest)])[:6]}")
        places = [near] if out else [DEFAULT_HOME / (manifest["id"] + suffix) for suffix in suffixes]
        for target in places:
            if not contents(target):
                publish(draft, target, read_only=True)
                return verify(target)
            if not is_sealed(target):
                continue
            found = verify(target)
            if not found.ok and (not out or found.id == manifest["id"]):
                return found
            if found.ok and _is_same(found.manifest, manifest):
                if not training or _sides(found.manifest) == _sides(manifest):
                    os.chmod(target, 0o555)  # a run may have been killed just before it did this
                    return found
                if out:
                    progress.note(f"{out} lacks the tokens to train on, so a copy that has them goes under frozen/.")
                    return write_copy(checked, earlier, progress, out=None, training=True)
    raise occupied(places[-1])


def _sides(manifest: Manifest) -> Json:
    return {name: entry for name, entry in manifest["files"].items() if is_side_file(name)}


def _is_same(stored: Manifest, new: Manifest) -> bool:
    """Whether two manifests describe one copy. Versions and the wording of rejected.jsonl may differ."""
    return is_same_model(stored.get("model"), new["model"]) and all(
        stored.get(key) == new.get(key)
        for key in ("kind", "id", "sources", "policies", "waivers", "demands", "dropped")
    )
