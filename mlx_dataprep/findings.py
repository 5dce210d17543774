"""Faults, their remedies and findings, and the helpers that word them."""

import shlex
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

Severity = Literal["error", "warning"]
SettingValue = bool | int | float | str | tuple[str, ...]


@dataclass(frozen=True)
class Remedy:
    """Settings that cure a fault. As text it is their flags, ready for a hint: f"Add rows, or use {remedy}."

    A tuple adds its items to a setting that repeats, such as `map`. Any other value replaces the setting's.
    """

    settings: tuple[tuple[str, SettingValue], ...]
    keeps_meaning: bool

    @classmethod
    def safe(cls, **settings: SettingValue) -> "Remedy":
        """One that certainly keeps what every row means. Only these are suggested."""
        return cls(tuple(settings.items()), True)

    @classmethod
    def unsafe(cls, **settings: SettingValue) -> "Remedy":
        """One that rests on a guess, or can change what a row means. It is shown, and the user decides."""
        return cls(tuple(settings.items()), False)

    @property
    def changes(self) -> dict[str, SettingValue]:
        return dict(self.settings)

    @property
    def args(self) -> list[str]:
        words = []
        for name, value in self.settings:
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                items = value if isinstance(value, tuple) else (value,)
                words += [word for item in items for word in (f"--{flag}", str(item))]
        return words

    def __str__(self) -> str:
        return shlex.join(self.args)


class Fault(NamedTuple):
    """What a rule found, before the user's flags and the rule's own severity and hint make it a `Finding`.

    `message` never quotes a conversation. `soft` makes this one case a warning.

    `remedies` are alternatives, best first, and replace the rule's own. Where none of them is safe, the choice is the
    user's, and no command is suggested.
    """

    rule: str
    message: str
    hint: str = ""
    soft: bool = False
    file: str | None = None
    line: int | None = None
    remedies: tuple[Remedy, ...] = ()
    leaves_out: bool = False  # the user's settings take its row out without --drop, as the fix for a leak does

    def offering(self, *remedies: Remedy, hint: str = "Use {}.") -> "Fault":
        """The fault with these remedies, and a hint that has their flags in place of `{}`."""
        return self._replace(remedies=remedies, hint=hint.replace("{}", ", or ".join(map(str, remedies)), 1))

    def at(self, file: str | None, line: int | None = None) -> "Fault":
        return self._replace(file=file, line=line)


@dataclass(frozen=True)
class Finding:
    """A fault as it is reported. `line` is 1-based in the user's own file, or None for a file or a setting."""

    rule: str
    severity: Severity
    file: str | None
    line: int | None
    message: str
    hint: str
    left_out: ClassVar[bool] = False


class LeftOutFinding(Finding):
    """A finding on a row that is not in the frozen copy. Its fields, and so its JSON, are those of any other."""

    left_out = True


def place(file: str | None, line: int | None) -> str:
    return f"{file}:{line}" if line else file or ""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(name: object, limit: int = 40) -> str:
    """Quote a key or a role from the user's data, cut short and with control characters escaped."""
    text = str(name)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def type_name(value: object) -> str:
    """What a JSON value is, for a message."""
    names = {list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return "an object" if isinstance(value, dict) else names.get(type(value), "a number")


def size_text(count: float) -> str:
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= step:
            return f"{count / step:,.1f} {unit}".replace(".0 ", " ")
    return f"{count:,.0f} bytes"
