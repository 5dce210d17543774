"""Builds a command's flags from the declared settings, so that each is declared once."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from mlx_dataprep.findings import size_text
from mlx_dataprep.settings.fields import about, base_type
from mlx_dataprep.settings.merge import OPTION_FIELDS, TRAINER_FIELDS, flag_name, load_settings
from mlx_dataprep.settings.options import RUNNING
from mlx_dataprep.settings.trainer import TRAINER

Handler = Callable[..., None]
_FLAGS = {name: declared for name, declared in (TRAINER_FIELDS | OPTION_FIELDS).items() if about(declared).flag}

# The trainer's flags that change neither a check nor a frozen copy.
FOR_THE_RUN_ONLY = (
    *("seed", "steps_per_report", "steps_per_eval", "test_batches", "clear_cache_threshold"),
    *("report_to", "project_name", "resume_adapter_file"),
)


def with_settings(*only: str, hidden: Collection[str] = ()) -> Callable[[Handler], Handler]:
    """Replace a command's `settings` parameter by flags: those named, or all of them and `-c`.

    `hidden` names settings, or whole help panels, that work but are not listed.
    """

    def decorate(command: Handler) -> Handler:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            flags = {name: values.pop(name) for name in names}
            flags = {name: value for name, value in flags.items() if value != []}
            command(settings=load_settings(flags, values.pop("config", None)), **values)

        names = list(only or sorted(_FLAGS, key=lambda name: about(_FLAGS[name]).panel == TRAINER))
        unlisted = {*hidden, *(FOR_THE_RUN_ONLY if RUNNING in hidden else ())}
        own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        added = [_parameter(name, _annotation(_FLAGS[name], unlisted)) for name in names]
        if not only:
            option = typer.Option("--config", "-c", metavar="FILE", help="A recipe: mlx_lm.lora's YAML file.")
            added.insert(0, _parameter("config", Annotated[str | None, option]))
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own] + added
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _annotation(declared: Field[Any], hidden: Collection[str]) -> Any:
    kind, details, name = base_type(declared), about(declared), flag_name(declared.name)
    metavar, default = details.metavar, declared.default
    shown: str | bool = str(default) if default and default is not MISSING and kind is not bool else False
    if details.size:
        kind, metavar, shown = str, "SIZE", shown and size_text(default)  # type: ignore[arg-type]
    elif get_origin(kind) is Literal:
        kind, metavar = str, metavar or "|".join(get_args(kind))
    elif get_origin(kind) is tuple:
        kind = list[str]
    elif kind is bool and (default is not False or declared.name == "mask_prompt"):
        name = f"{name}/--no-{name[2:]}"
    option = typer.Option(
        name,
        help=details.help + (f" Default: {shown}." if shown else ""),
        metavar=metavar,
        show_default=False,
        rich_help_panel=details.panel,
        hidden=details.panel in hidden or declared.name in hidden,
    )
    return Annotated[kind | None, option]
