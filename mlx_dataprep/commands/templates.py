"""Applies --chat-template, or the template that an Axolotl recipe names, to a command's model and settings."""

from mlx_dataprep.errors import UsageError
from mlx_dataprep.model.chat_template import stored_template
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.templates import MissingTemplate, find_template, recipe_template
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import FrozenCopy, Json
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.paths import beside_recipe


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
        recipe = settings.origin("chat_template")
        try:
            template = find_template(beside_recipe(name, recipe), progress)
        except MissingTemplate:
            if not (stored and recipe):
                raise
            template = stored  # the copy has moved without the recipe's file
            notes.append(f"There is no {name} here, so the copy's own template is used: {stored.name}.")
        if copy and template != stored:
            notes.append(f"{copy.path} was frozen with another template; checking afresh for {template.name}.")
    elif name := _axolotl_name(settings.mix):
        name = beside_recipe(name, settings.recipe)
        template, note = recipe_template(name, model, progress)
        notes.append(note)
    if template is None:
        return settings, model, notes
    train_on = settings.options.train_on or ("last" if settings.trainer.mask_prompt else "assistant")
    return settings.with_values(chat_template=name, train_on=train_on), model.with_template(template), notes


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
