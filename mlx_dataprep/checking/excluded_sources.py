"""Reads the prompts of the sources that --exclude names. A benchmark needs no answers for that."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mlx_dataprep.checking.intake import Converted, Intake
from mlx_dataprep.errors import DataprepError, SourceError
from mlx_dataprep.findings import place
from mlx_dataprep.formats.native import Features, to_example
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Kind, SourceFile
from mlx_dataprep.settings.dataset import DatasetSpec, fold
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.mix import flag_spec
from mlx_dataprep.settings.options import Options
from mlx_dataprep.sources.hub import hub_specs, is_hub_name
from mlx_dataprep.sources.raw import RawRow
from mlx_dataprep.sources.rows import Source

_PROMPT_FIELDS = ("question", "problem", "prompt", "instruction", "query", "input", "text", "sentence", "turns")


class SourcePrompt(NamedTuple):
    place: str
    texts: list[str]  # the user's messages, or a text row's text
    is_plain: bool = False  # a text that may hold more than a prompt


def read_prompts(path: str, settings: Settings, progress: Progress) -> tuple[list[SourcePrompt], list[SourceFile]]:
    """Raises unless every row has a prompt, since a row that was passed over could be trained on unnoticed."""
    prompts: list[SourcePrompt] = []
    files: list[SourceFile] = []
    is_remote = not os.path.exists(path) and is_hub_name(path)
    for spec in hub_specs(path, Options(type="auto"), progress) if is_remote else [DatasetSpec(path, type="auto")]:
        found, read = _read(spec, flag_spec(path, "train", settings.options), progress)
        if not found:
            raise SourceError(f"--exclude {path} has no rows. Name another file, or remove it.")
        prompts += found
        files += read
    return prompts, files


def _read(spec: DatasetSpec, as_data: DatasetSpec, progress: Progress) -> tuple[list[SourcePrompt], list[SourceFile]]:
    """Read a source as whole rows, or else with the data's own --type and --map, or else by its prompts alone."""
    specs = [spec]
    if as_data.mapping or as_data.encoding or as_data.type not in (None, "auto"):
        own = replace(spec, type=as_data.type or "auto", mapping=as_data.mapping, encoding=as_data.encoding)
        specs.insert(0 if as_data.mapping else 1, own)
    # A pipe can be read only once, so it gets the way that asks least of it.
    is_pipe = os.path.exists(spec.path) and not (os.path.isfile(spec.path) or os.path.isdir(spec.path))
    for each in [] if is_pipe else specs:
        with suppress(DataprepError):
            intake = Intake(each, progress=progress)
            if (found := _whole_rows(intake)) is not None:
                return found, intake.source.files
    source = Source(spec, progress=progress)
    return list(_prompts_alone(source)), source.files


def _whole_rows(intake: Intake) -> list[SourcePrompt] | None:
    found = []
    for row in intake:
        if not isinstance(row, Converted) or row.kind is Kind.UNREADABLE:
            return None
        example = to_example(row.row, row.kind, Features())
        if not (texts := [example.text] if example.segments else _user_texts(example.messages)):
            return None
        found.append(SourcePrompt(place(row.file, row.line), texts, bool(example.segments)))
    return found


def _prompts_alone(source: Source) -> Iterator[SourcePrompt]:
    for row in source:
        if not isinstance(row, RawRow):
            fault = row.fault
            raise SourceError(f"--exclude cannot read {place(fault.file, fault.line)}: {fault.message} Correct it.")
        if not (texts := _prompt_of(row.value)):
            raise SourceError(
                f"--exclude finds no prompt in {place(row.file, row.line)}. Name its column question or prompt, or"
                " convert the file first with 'mlx-dataprep convert' and --map."
            )
        is_plain = not isinstance(row.value, dict) or texts == [row.value.get("text")]
        yield SourcePrompt(place(row.file, row.line), texts, is_plain)


def _prompt_of(row: Any) -> list[str]:
    if not isinstance(row, dict):
        return _user_texts(row)
    fields = {fold(str(name)): value for name, value in row.items()}
    if isinstance(task := fields.get("instruction"), str) and isinstance(given := fields.get("input"), str):
        return [f"{task}\n\n{given}"]
    values = [fields.get(name) for name in ("messages", "conversations", *_PROMPT_FIELDS)]
    only = list(fields.values()) if len(fields) == 1 else []
    return next(filter(None, map(_user_texts, [*values, *only])), [])


def _user_texts(value: Any) -> list[str]:
    """The user's part of a text, or of a list of texts or messages."""
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and item.get("role", item.get("from")) in ("user", "human"):
            item = item.get("content", item.get("value"))
        if isinstance(item, str) and item.strip():
            texts.append(item)
    return texts
