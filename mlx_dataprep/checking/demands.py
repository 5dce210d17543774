"""Loads the files of --answer-schema and --exclude, and holds rows against them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.workers import Pool
from mlx_dataprep.findings import plural
from mlx_dataprep.formats.native import Features, prompt_length
from mlx_dataprep.records import PAIRED, Example, Json, Kind
from mlx_dataprep.rules.answer_schema import AnswerSchema
from mlx_dataprep.settings.merge import flag_name
from mlx_dataprep.storage.paths import beside_recipe

if TYPE_CHECKING:
    from mlx_dataprep.checking import excluded_prompts

Found = Iterable[tuple[int, str]]  # a position among the rows asked about, and what was found there


class Demands:
    """One serves a check and all its trials. `record` is for the manifest, from which `eval` takes the schema."""

    def __init__(self, resolved: ResolvedData) -> None:
        options = resolved.settings.options
        self._progress = resolved.progress
        self.record: Json = dict(resolved.earlier.get("demands") or {})
        self.notes: list[str] = []
        self.schema: AnswerSchema | None = None
        self._excluded: excluded_prompts.ExcludedPrompts | None = None
        self._unfit, self._overlaps = _Memory(), _Memory()
        for path in self._paths(resolved, "answer_schema", filter(None, [options.answer_schema])):
            self.schema = AnswerSchema.read(path)
            self.record["answer_schema"] = self.schema.schema
        if not self.schema and "answer_schema" in self.record:
            self.schema = AnswerSchema(self.record["answer_schema"])
        if paths := self._paths(resolved, "exclude", options.exclude):
            from mlx_dataprep.checking.excluded_prompts import ExcludedPrompts
            from mlx_dataprep.checking.excluded_sources import read_prompts

            prompts, listed = [], list(self.record.get("exclude", ()))
            for path in paths:
                found, files = read_prompts(path, resolved.settings, resolved.progress)
                prompts += found
                known = {each.get("sha256") for each in listed}
                listed += [
                    {"name": Path(each.name).name, "sha256": each.sha256, "source": Path(path).name}
                    for each in files
                    if each.sha256 not in known
                ]
            self._excluded, self.record["exclude"] = ExcludedPrompts(prompts), listed
            self.notes.append(f"--exclude has read {plural(len(prompts), 'row')} of {', '.join(paths)}.")

    def _paths(self, resolved: ResolvedData, name: str, paths: Iterable[str]) -> list[str]:
        """A recipe's path may be relative to the recipe, and may be gone if the data is a copy that met the demand."""
        recipe, found = resolved.settings.origin(name), []
        for path in (os.path.expanduser(beside_recipe(each, recipe)) for each in paths):
            if recipe and not os.path.exists(path) and self._was_met(name, path):
                self.notes.append(f"{path} is not read again: the data was frozen with that {flag_name(name)}.")
            else:
                found.append(path)
        return found

    def _was_met(self, name: str, path: str) -> bool:
        if name == "exclude":
            return any(each.get("source") == Path(path).name for each in self.record.get(name, ()))
        return name in self.record

    def unfit_answers(
        self, table: RowTable, rows: Rows, examples: Callable[[Rows], Iterable[Example]]
    ) -> dict[str, Rows]:
        if not (schema := self.schema):
            return {}

        def search(new: Rows) -> Found:
            self._progress.count("Validating the answers", len(new))
            for position, example in enumerate(examples(new)):
                self._progress.advance(1)
                for number, text in _answers(example):
                    if reason := schema.fault(text):
                        yield position, f"{'The answer' if number is None else f'Message {number}'} {reason}."
                        break

        return self._unfit.find(table, rows, search)

    def excluded(self, table: RowTable, rows: Rows, features: Features, pool: Pool) -> dict[str, Rows]:
        if not (prompts := self._excluded):
            return {}
        return self._overlaps.find(table, rows, lambda new: prompts.search(table, new, features, pool, self._progress))


def _answers(example: Example) -> Iterator[tuple[int | None, str]]:
    """The answers that a row teaches, each with its message's number unless it is the last. A call is no answer."""
    if example.kind is Kind.KTO and not example.record["label"]:
        return
    start = prompt_length(example) if example.kind in PAIRED else 0
    for number, message in enumerate(example.messages[start:], start + 1):
        if message["role"] == "assistant" and message.get("weight") != 0 and not message.get("tool_calls"):
            yield None if number == len(example.messages) else number, message.get("content") or ""


class _Memory:
    """What a search found, by row hash, so that a trial searches only the rows that it has changed."""

    def __init__(self) -> None:
        self._searched = np.empty(0, np.uint64)
        self._found: dict[int, str] = {}

    def find(self, table: RowTable, rows: Rows, search: Callable[[Rows], Found]) -> dict[str, Rows]:
        hashes = table.index.column("high")[rows]
        is_new = ~_is_among(hashes, self._searched)
        new = hashes[is_new]
        self._found |= {int(new[position]): what for position, what in search(rows[is_new])}
        self._searched = np.concatenate([self._searched, new])
        is_found = _is_among(hashes, np.fromiter(self._found, np.uint64))
        by_finding = defaultdict(list)
        for row, key in zip(rows[is_found].tolist(), hashes[is_found].tolist(), strict=True):
            by_finding[self._found[key]].append(row)
        return {what: np.array(own) for what, own in by_finding.items()}


def _is_among(values: Rows, known: Rows) -> Rows:
    if not len(known):
        return np.zeros(len(values), bool)
    known = np.sort(known)
    return known[np.minimum(np.searchsorted(known, values), len(known) - 1)] == values
