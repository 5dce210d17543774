"""One declaration serves a setting's flag, recipe key, keyword argument, help text and validation."""

import math
import os
import re
import types
from dataclasses import Field, dataclass, field
from enum import Flag, auto
from typing import Any, Literal, get_args, get_origin

from mlx_dataprep.errors import did_you_mean

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Role(Flag):
    """What a setting does. Every list of settings that is stored, inherited or compared follows from these."""

    NONE = 0
    READING = auto()  # says how a source becomes rows
    ROWS = auto()  # shapes rows: changes what one holds
    SELECTION = auto()  # chooses the rows, their splits or their order
    TOKENS = auto()  # changes a row's tokens or mask, and so the frozen copy's id
    LOOP = auto()  # needs our training loop; plain mlx_lm.lora cannot do it
    RESUME = auto()  # must match on resume
    SWEEP = auto()  # may differ between a sweep's candidates, since it changes neither the rows nor the batches


@dataclass(frozen=True)
class About:
    help: str
    panel: str
    metavar: str | None = None
    least: float | None = None
    most: float | None = None
    size: bool = False  # a byte count, which may be written as 512MB or 16GiB
    commas: bool = True  # whether a comma separates the items of a list
    flag: bool = True  # False for what only a recipe can say
    role: Role = Role.NONE


def setting(default: Any, help: str, panel: str, **about: Any) -> Any:
    metadata = {"about": About(help, panel, **about)}
    if isinstance(default, dict):
        return field(default_factory=lambda: dict(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def about(declared: Field[Any]) -> About:
    return declared.metadata["about"]


def base_type(declared: Field[Any]) -> Any:
    """The field's type without its `| None`."""
    options = get_args(declared.type)
    return options[0] if types.NoneType in options and len(options) == 2 else declared.type


def parse_size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("must be a size such as 512MB or 16GiB")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def coerce(declared: Field[Any], value: Any) -> Any:
    """Convert and validate a value. A ValueError's text completes a sentence that starts with the setting's name."""
    kind, limits = base_type(declared), about(declared)
    origin = get_origin(kind)
    if limits.size:
        value = parse_size(value)
    elif origin is Literal:
        if value not in get_args(kind):
            raise ValueError(f"must be one of {', '.join(get_args(kind))}.{did_you_mean(str(value), get_args(kind))}")
    elif origin is tuple:
        value = [value] if isinstance(value, str) else value
        if isinstance(value, dict):
            value = [f"{key}={name}" for key, name in value.items()]
        if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
            raise ValueError("must be a list of names")
        if not limits.commas:
            return tuple(value)
        return tuple(part.strip() for item in value for part in item.split(",") if part.strip())
    elif kind is float:
        if type(value) not in (int, float) or not abs(value) < math.inf:
            raise ValueError("must be a number")
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is not Any and type(value) is not (origin or kind):
        names = {int: "a whole number", bool: "true or false", str: "text", dict: "a mapping"}
        raise ValueError(f"must be {names[origin or kind]}")
    if limits.least is not None and value < limits.least:
        raise ValueError(f"must be at least {limits.least:g}")
    if limits.most is not None and value > limits.most:
        raise ValueError(f"must be at most {limits.most:,}")
    return value
