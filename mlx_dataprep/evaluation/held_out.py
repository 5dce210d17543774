"""The rows to evaluate on: one split in the frozen layout, read a row at a time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mlx_dataprep.errors import SourceError
from mlx_dataprep.formats.detect import kind_of
from mlx_dataprep.formats.native import to_example
from mlx_dataprep.frozen.manifest import ORIGINS
from mlx_dataprep.frozen.sequences import MaskedSequence, Numbers, Sequences, has_sequences
from mlx_dataprep.model.engine import Engine, RenderError
from mlx_dataprep.model.exact_mask import exact_mask, segment_mask
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.records import PAIRED, Example, FrozenCopy, Kind
from mlx_dataprep.rules.row_settings import RowSettings

Place = tuple[str, int]  # a file and a line


@dataclass(frozen=True)
class HeldOut:
    """Some or all rows of a split. A row's number, from 0, counts only those."""

    folder: Path
    split: str
    lines: Numbers  # each row's line in the split, from 0 and in rising order
    settings: RowSettings
    origin: Callable[[int], Place]  # where such a line is in the user's own files

    @property
    def rows(self) -> int:
        return len(self.lines)

    @property
    def kind(self) -> Kind:
        return next(self.examples()).kind

    def place(self, row: int) -> Place:
        return self.origin(int(self.lines[row]))

    def take(self, rows: ArrayLike) -> "HeldOut":
        return replace(self, lines=self.lines[np.asarray(rows, np.int64)])

    def examples(self) -> Iterator[Example]:
        features, wanted = self.settings.features, set(self.lines.tolist())
        for number, line in enumerate(lines_of(self.folder / f"{self.split}.jsonl")):
            if number in wanted:
                record = json.loads(line)
                yield to_example(record, kind_of(record, features), features)

    def sequences(self, engine: Engine, *, stored: bool = True) -> Sequences:
        """The rows as the trainer sees them. Without `stored`, the copy's tokens are another model's, and unused."""
        if stored and has_sequences(self.folder, self.split):
            return Sequences.open(self.folder, self.split, self.settings.limit).take(self.lines)
        rows = []
        for row, example in enumerate(self.examples()):
            try:
                rows.append(sequences_of(example, engine, self.settings))
            except RenderError as error:
                file, line = self.place(row)
                raise SourceError(
                    f"{file}:{line}: the template refuses this row ({error}). Add --drop template-error."
                ) from None
        return Sequences.of(rows, self.settings.limit)


def sequences_of(example: Example, engine: Engine, settings: RowSettings) -> list[MaskedSequence]:
    """Make a row's tokens and mask, where no frozen copy holds them. Raises RenderError."""
    if example.kind is Kind.TEXT:
        ids = list(engine.encode_batch([example.text], special=True).row(0))
        ids += [engine.info.eos_id or 0] * (ids[-1:] != [engine.info.eos_id])
        return [MaskedSequence(np.array(ids), np.ones(len(ids), bool))]
    train_on = "last" if example.kind in PAIRED else settings.train_on
    if example.segments:
        masks = [segment_mask(engine, example.segments, train_on or "assistant")]
    elif train_on:
        sides = filter(None, [example.messages, example.rejected])
        masks = [exact_mask(Rendering(engine, side, example.tools, mask_prompt=False), train_on) for side in sides]
    else:
        rendering = Rendering(engine, example.messages, example.tools, settings.mask_prompt)
        return [MaskedSequence(np.array(rendering.ids), np.arange(len(rendering.ids)) >= rendering.offset)]
    return [
        MaskedSequence(np.array(each.ids), np.array(each.trained, bool), side == 0 and is_good(example))
        for side, each in enumerate(masks)
    ]


def is_good(example: Example) -> bool:
    """Whether a row's answer is one to imitate. Only a KTO row's may not be."""
    return example.kind is not Kind.KTO or bool(example.record["label"])


def spread(total: int, count: int) -> list[int]:
    """Up to `count` numbers below `total`: one from each of as many even stretches, the same every time.

    A sorted file is covered, and one whose labels take turns is not sampled in step with them.
    """
    bounds = np.arange(min(count, total) + 1) * total // max(min(count, total), 1)
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:]).tolist()


def frozen_split(copy: FrozenCopy, split: str, settings: RowSettings) -> HeldOut:
    """Open a split of a verified copy. Rows are named by their source line where the copy records it."""
    entry, name = copy.manifest["files"][f"{split}.jsonl"], str(copy.path / f"{split}.jsonl")
    lines = np.arange(entry["rows"])
    if ORIGINS not in copy.manifest["files"]:
        same = (each["name"] for each in copy.manifest.get("sources", ()) if each["sha256"] == entry["sha256"])
        name = next(same, name)
        return HeldOut(copy.path, split, lines, settings, lambda line: (name, line + 1))

    sources: dict[str, int] = {}
    origins = np.zeros((len(lines), 2), np.int64)
    for origin in map(json.loads, lines_of(copy.path / ORIGINS)):
        if origin["split"] == split:
            origins[origin["line"] - 1] = sources.setdefault(origin["source"], len(sources)), origin["source_line"]
    names = list(sources)
    return HeldOut(copy.path, split, lines, settings, lambda line: (names[origins[line, 0]], int(origins[line, 1])))


def lines_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from stream
