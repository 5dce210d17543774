"""Applies --chat-template, or the template that an Axolotl recipe names, to a command's model and settings."""

import os
from pathlib import Path

from mlx_dataprep.errors import UsageError
from mlx_dataprep.model.chat_template import ChatTemplate, stored_template
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.templates import TEMPLATE_NAMES, find_template, recipe_template
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import FrozenCopy, Json
from mlx_dataprep.settings.merge import Settings


def with_chat_template(
    settings: Settings, model: ModelFiles | None, copy: FrozenCopy | None, progress: Progress
) -> tuple[Settings, ModelFiles | None, list[str]]:
    """The settings and model to check with, and notes for the user. Another template implies an exact mask."""
    name, notes, template = settings.options.chat_template, [], None
    if model is None:
        if "chat_template" in settings.flags:
            raise UsageError("--chat-template needs a model, whose tokenizer it is used with. Add --model.")
        return settings.with_values(chat_template=None), None, []
    if name:
        stored = stored_template(copy.path) if copy else None
        template = _named(settings, name, stored, progress)
        if copy and template != stored:
            notes.append(f"{copy.path} was frozen with another template; checking afresh for {template.name}.")
    elif name := _axolotl_name(settings.mix):
        name = _beside_recipe(name, settings.recipe)
        template, note = recipe_template(name, model, progress)
        notes.append(note)
    if template is None:
        return settings, model, notes
    train_on = settings.options.train_on or ("last" if settings.trainer.mask_prompt else "assistant")
    return settings.with_values(chat_template=name, train_on=train_on), model.with_template(template), notes


def _named(settings: Settings, name: str, stored: ChatTemplate | None, progress: Progress) -> ChatTemplate:
    recipe = settings.origin("chat_template")
    name = _beside_recipe(name, recipe)
    if stored and recipe and name not in TEMPLATE_NAMES and not os.path.exists(os.path.expanduser(name)):
        return stored  # the copy has moved without the recipe's file
    return find_template(name, progress)


def _beside_recipe(name: str, recipe: str | None) -> str:
    beside = os.path.join(Path(recipe).parent, name) if recipe else name
    return beside if not os.path.exists(name) and os.path.exists(beside) else name


def _axolotl_name(mix: Json) -> str | None:
    """The first template that a recipe names, at its top level or for a dataset."""
    datasets = mix.get("datasets")
    for section in (mix, *(datasets if isinstance(datasets, list) else ())):
        if not isinstance(section, dict):
            continue
        name = section.get("chat_template")
        if name in (None, "jinja"):
            name = section.get("chat_template_jinja")
        if isinstance(name, str) and name != "tokenizer_default":
            return name.removeprefix("tokenizer_default_fallback_")
    return None
