"""The settings for a command whose data is a frozen copy.

The copy's model, token settings and allowed rules become the defaults. A setting that made the copy is not applied
again, so one recipe serves both the sources and the copy. Any other setting is applied, or refused if the copy's rows
no longer allow it.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.findings import quoted
from mlx_dataprep.frozen.manifest import MANIFEST, BadManifest, parse, read_small
from mlx_dataprep.frozen.reuse import local_folder
from mlx_dataprep.model.chat_template import TEMPLATE_FILE
from mlx_dataprep.records import Json, Manifest
from mlx_dataprep.settings.fields import Role, coerce
from mlx_dataprep.settings.merge import FIELDS, Settings, flag_name, names_with
from mlx_dataprep.settings.options import Options
from mlx_dataprep.sources.files import suffix

_DEFAULTS = Options()
_SIZES = ("valid_size", "test_size")
# These act on whatever rows they find, so they stay on: a row may be too long, or faulty, for another model.
_APPLIED_AGAIN = ("overflow", "truncate", "fix", "drop", "splits_from")
_APPLIED_ONCE = tuple(name for name in names_with(Role.ROWS | Role.SELECTION) if name not in _APPLIED_AGAIN)


def inherit(settings: Settings, manifest: Manifest, folder: Path) -> tuple[Settings, list[str]]:
    """The settings to check the copy in `folder` with, and notes for the user. A missing model's note comes last."""
    notes = []
    if settings.mask_derived_from and not (manifest.get("settings") or {}).get("train_on"):
        notes.append(_mask_note(settings, folder))
    settings = settings.without_derived_mask()
    done = {name: stored_value(recorded_policies(manifest), name, folder) for name in _APPLIED_ONCE}
    for reason in _refusals(settings, done, manifest):
        raise UsageError(f"{reason} Remove it, or name the sources of {folder} in its place.")
    values = _token_defaults(settings, manifest, folder, notes) | _without_repeats(settings, done, manifest)
    values |= _reading(settings, manifest, folder, notes) | model_defaults(settings, manifest, folder, notes)
    # Do not inherit --allow adapter-exists: it applied to one adapter folder.
    allowed = stored_value(manifest.get("waivers") or {}, "allow", folder)
    options = settings.options
    values["allow"] = (*options.allow, *(rule for rule in allowed if rule not in ("adapter-exists", *options.deny)))
    if "out" not in settings.flags:
        values["out"] = None
    return replace(settings.with_values(**values, hf_dataset=None), mix={}), notes


def keep_recorded_mask(settings: Settings) -> tuple[Settings, list[str]]:
    """Keep the mask of the copy that is in --out already, if it was frozen before Axolotl's keys selected one."""
    if settings.mask_derived_from and settings.options.out:
        folder = Path(os.path.expanduser(settings.options.out))
        with suppress(BadManifest):
            manifest = parse(read_small(folder / MANIFEST))
            if manifest["kind"] == "frozen" and not (manifest.get("settings") or {}).get("train_on"):
                return settings.without_derived_mask(), [_mask_note(settings, folder)]
    return settings, []


def settings_that_made(manifest: Manifest, folder: Path, given: Settings, paths: list[str]) -> Settings:
    """The settings to read `paths` as a copy's sources were, as far as the manifest records them. Those `given` win.

    A recipe is taken as complete but for the model, so that a key which was removed from it shows as a change.
    """
    values, stored = model_defaults(given, manifest, folder, []), manifest.get("model") or {}
    if stored and "model" not in given.given and not values["model"] and os.path.isdir(str(stored.get("id"))):
        values["model"] = str(stored["id"])  # it has other weights now
    if given.recipe:
        return given.with_values(**values)
    recorded = (manifest.get("settings") or {}) | recorded_policies(manifest) | (manifest.get("waivers") or {})
    recorded.setdefault("drop", list(manifest.get("dropped") or ()))
    sources = manifest.get("sources") or ()
    # An encoding or a sheet means nothing for another kind of file, and JSONL in a table's place is converted already.
    other_kinds = set(map(suffix, paths)) - {"", *(suffix(str(source.get("name"))) for source in sources)}
    recorded |= {} if other_kinds else manifest.get("reading") or {}
    types = set() if other_kinds == {".jsonl"} else _source_types(manifest)
    recorded["type"] = "auto" if len(types) > 1 else next(iter(types), None)
    recorded["chat_template"] = recorded.get("chat_template") and str(folder / TEMPLATE_FILE)
    recorded["splits_from"] = recorded.get("splits_from") and str(folder)
    # Where the sources had the split already, its size was carried over from the record of `split`.
    recorded |= {f"{source.get('split')}_size": None for source in sources}
    names = (recorded.keys() & FIELDS.keys()) - given.given
    values |= {name: stored_value(recorded, name, folder) for name in names}
    return given.with_values(**values)


def _mask_note(settings: Settings, folder: Path) -> str:
    return (
        f"{folder} keeps its recorded mask, so {settings.mask_derived_from} is not applied. "
        "For a new copy with the exact mask, add --train-on assistant and another --out."
    )


def recorded_policies(manifest: Manifest) -> Json:
    """The manifest's policies, with the sizes and --group-by of its split among them."""
    policies = manifest.get("policies") or {}
    split = policies.get("split")
    return (split if isinstance(split, dict) else {}) | policies


def stored_value(section: Json, name: str, folder: Path) -> Any:
    """A setting's value in a section of a manifest, validated. Its default if it is absent."""
    declared = FIELDS[name]
    try:
        return declared.default if section.get(name) is None else coerce(declared, section[name])
    except ValueError as error:
        raise SourceError(f"In the manifest of {folder}, {name} {error}. Freeze the data again.") from None


def model_defaults(settings: Settings, manifest: Manifest, folder: Path, notes: list[str]) -> Json:
    """The copy's model and commit, where the user names none."""
    stored, values = manifest.get("model") or {}, {}
    if "model" not in settings.given and stored:
        values["model"] = str(stored.get("id")) if stored.get("revision") else local_folder(stored)
        if values["model"] is None:
            why = ", but that folder now holds other weights" if os.path.isdir(str(stored.get("id"))) else ""
            notes.append(
                f"{folder} was frozen for the local model {stored.get('id')}{why}. Name its folder with --model."
            )
    if "revision" not in settings.given and stored.get("id") == values.get("model", settings.trainer.model):
        values["revision"] = stored.get("revision") and str(stored["revision"])
    return values


def _token_defaults(settings: Settings, manifest: Manifest, folder: Path, notes: list[str]) -> Json:
    stored = {name: stored_value(manifest.get("settings") or {}, name, folder) for name in names_with(Role.TOKENS)}
    stored["chat_template"] = stored["chat_template"] and str(folder / TEMPLATE_FILE)
    values = {name: value for name, value in stored.items() if name not in settings.given}
    # A flag for the stock mask replaces an inherited exact one, unless the copy was frozen with both.
    if "mask_prompt" in settings.flags and values.get("train_on"):
        masks = settings.trainer.mask_prompt
        if masks != stored["mask_prompt"] or not (masks or values["train_on"] == "all"):
            values["train_on"] = None
            values.pop("template_arg", None)
    del stored["chat_template"]  # compared by its text, once it is found
    for name in stored:
        if manifest.get("model") and (value := values.get(name, settings.value(name))) != stored[name]:
            was, now = setting_text(stored[name]), setting_text(value)
            notes.append(f"{folder} was frozen with {flag_name(name)} {was}; checking afresh for {now}.")
    return values


def setting_text(value: object) -> str:
    """A setting's value for a message."""
    if isinstance(value, list | tuple):
        return ", ".join(map(setting_text, value)) or "none"
    if isinstance(value, str):
        return value if len(value) <= 40 and value.split() == [value] else quoted(value)
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _splits_again(settings: Settings, done: Json) -> bool:
    return any(settings.value(name) and settings.value(name) != done[name] for name in _SIZES)


def _refusals(settings: Settings, done: Json, manifest: Manifest) -> Iterator[str]:
    """Why a setting cannot be applied to the copy's rows."""
    options = settings.options
    changed = {name for name in settings.given.intersection(done) if settings.value(name) != done[name]}

    def given(name: str) -> str:
        value = setting_text(settings.value(name))
        return f"{name}: {value} in {settings.recipe}" if settings.origin(name) else f"{flag_name(name)} {value}"

    if "max_rows" in changed and done["max_rows"] and (options.max_rows or 0) > done["max_rows"]:
        yield f"{given('max_rows')} cannot be applied: the copy was made with --max-rows {done['max_rows']}."
    for name in ("turns", "order", "system", *_SIZES):
        # A recipe may spell out a default that a flag overrode when the copy was made.
        is_undoing = name == "system" or (name in settings.flags and settings.value(name) in ("keep", "file", 0))
        if name in changed and is_undoing and done[name] not in (getattr(_DEFAULTS, name), 0):
            made_with = f"{flag_name(name)} {setting_text(done[name])}"
            yield f"{given(name)} cannot be applied: the copy was made with {made_with}."
    splits_again = _splits_again(settings, done) or options.splits_from
    repeats_split = any(settings.value(name) and name not in changed for name in _SIZES)
    is_split = any(done[name] for name in _SIZES)
    for name in ("group_by", "stratify"):
        if name in changed and is_split and not (splits_again or options.resplit):
            yield f"{given(name)} cannot be applied: the copy's splits are chosen already."
    if "data_seed" in changed and not _splits_again(settings, done):
        is_sampled = any(source.get("weight", 1) % 1 for source in manifest.get("sources") or ())
        if repeats_split or (options.order == done["order"] == "file" and (is_split or is_sampled)):
            yield f"{given('data_seed')} cannot be applied: the copy's rows were chosen with seed {done['data_seed']}."
        if options.order == done["order"] == "file" and "data_seed" in settings.flags:
            yield f"{given('data_seed')} has no effect on the copy without --order shuffle or a split size."
    is_repeated = (manifest.get("changes") or {}).get("repeated")
    if is_repeated and "drop" in settings.flags and "duplicate" in set(options.drop) - _dropped_rules(manifest):
        yield "--drop duplicate cannot be applied: the copy repeats rows on purpose, for a source's weight."


def _dropped_rules(manifest: Manifest) -> set[str]:
    return set((manifest.get("waivers") or {}).get("drop") or ())


def _without_repeats(settings: Settings, done: Json, manifest: Manifest) -> Json:
    """Reset the settings that made the copy."""
    options = settings.options
    repeated = {name for name in _APPLIED_ONCE if settings.value(name) == done[name]} - {"data_seed", "near_duplicates"}
    values = {name: getattr(_DEFAULTS, name) for name in repeated}
    values["remove"] = tuple(pattern for pattern in options.remove if pattern not in done["remove"])
    splits_again = _splits_again(settings, done)
    if splits_again or options.splits_from:
        values = {name: value for name, value in values.items() if name not in ("group_by", "stratify", "resplit")}
    is_reshaped = values["remove"] or any(
        name not in repeated and settings.value(name) != getattr(_DEFAULTS, name) for name in ("turns", "system")
    )
    is_reseeded = "data_seed" in settings.given and options.data_seed != done["data_seed"]
    if is_reshaped or is_reseeded:
        values.pop("order", None)
    if is_reseeded and not splits_again and "order" not in settings.given:
        values["order"] = done["order"]
    if not splits_again and values.get("order", options.order) == "file":
        values["data_seed"] = _DEFAULTS.data_seed  # unused, so the copy's own stays on record
    # The rows that --turns each made of one conversation would now pass for near-duplicates.
    if options.near_duplicates == done["near_duplicates"] and "near-duplicate" in _dropped_rules(manifest):
        values["near_duplicates"] = None
        for name in ("drop", "deny"):
            values[name] = tuple(rule for rule in settings.value(name) if rule != "near-duplicate")
    return values


def _source_types(manifest: Manifest) -> set[str]:
    """The types that the copy's sources were converted from."""
    return {name for source in manifest.get("sources") or () for name in (source.get("type") or "").split(", ") if name}


def _reading(settings: Settings, manifest: Manifest, folder: Path, notes: list[str]) -> Json:
    """Reset the settings that describe the sources' format. As flags, --type and --map convert a native copy."""
    values = {name: getattr(_DEFAULTS, name) for name in names_with(Role.READING)}
    if not (flags := [name for name in names_with(Role.READING) if name in settings.flags]):
        return values
    from mlx_dataprep.formats.registry import builtin_name

    options, sources = settings.options, manifest.get("sources") or ()
    types = _source_types(manifest)
    is_verbatim = {source.get("sha256") for source in sources} <= {
        each["sha256"] for each in manifest["files"].values()
    }
    for name in flags:
        if name in ("type", "map") and not types:
            del values[name]
            continue
        is_possible = {
            "type": (builtin_name(options.type or "auto") or options.type) in (*types, "auto"),
            "encoding": not is_verbatim or (options.encoding or "").lower().replace("-", "") == "utf8",
            "sheet": not is_verbatim,
        }
        if not is_possible.get(name, True):
            raise UsageError(
                f"{flag_name(name)} {settings.value(name)} cannot be applied: {folder} holds checked JSONL, and its "
                "sources were read another way. Remove it, or name the sources in its place."
            )
        if name != "type":
            notes.append(f"{flag_name(name)} describes the sources, and {folder} is converted already.")
    return values
