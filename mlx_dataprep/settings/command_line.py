"""Writes settings as the words of a command line."""

from collections.abc import Sequence
from typing import Any

from mlx_dataprep.settings.fields import about
from mlx_dataprep.settings.merge import FIELDS, OPTION_FIELDS, TRAINER_FIELDS, flag_name
from mlx_dataprep.settings.trainer import Trainer


def _changed(trainer: Trainer, *, flags: bool) -> dict[str, Any]:
    defaults = Trainer()
    names = [name for name, declared in TRAINER_FIELDS.items() if about(declared).flag == flags]
    return {name: getattr(trainer, name) for name in names if getattr(trainer, name) != getattr(defaults, name)}


def as_flags(values: dict[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if isinstance(value, tuple):
            words += [word for item in value for word in as_flags({name: item})]
        elif value is True:
            words.append(flag_name(name))
        elif value is False and name in OPTION_FIELDS and OPTION_FIELDS[name].default is not False:
            words.append(flag_name(f"no_{name}"))
        elif isinstance(value, str) and value.startswith("-"):
            words.append(f"{flag_name(name)}={value}")
        elif value is not None and value is not False:
            words += [flag_name(name), str(value)]
    return words


def with_flags(command: Sequence[str], flags: Sequence[str]) -> list[str]:
    """The command with these flags added, and without the earlier ones that they override."""
    overridden: dict[str, int] = {}  # each spelling, and how many words it takes
    for name, declared in FIELDS.items():
        own, opposite = flag_name(name), flag_name(f"no_{name}")
        if (own in flags or opposite in flags) and not isinstance(declared.default, tuple):
            overridden |= {own: 1 if "bool" in str(declared.type) else 2, opposite: 1}
    end = command.index("--") if "--" in command else len(command)
    kept, at = [], 0
    while at < end:
        flag, equals, _ = command[at].partition("=")
        if flag not in overridden:
            kept.append(command[at])
        at += 1 if equals else overridden.get(flag, 1)
    return [*kept, *flags, *command[end:]]


def trainer_flags(trainer: Trainer) -> list[str]:
    return as_flags(_changed(trainer, flags=True))


def recipe_only(trainer: Trainer) -> dict[str, Any]:
    """The changed settings that have no flag."""
    return _changed(trainer, flags=False)
