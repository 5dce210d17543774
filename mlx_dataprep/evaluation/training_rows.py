"""Reads the rows that an adapter was trained on: to find them among the held-out rows, and to take a sample."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.evaluation.held_out import HeldOut, is_good, lines_of
from mlx_dataprep.evaluation.row_content import Content, content_of
from mlx_dataprep.formats.detect import kind_of
from mlx_dataprep.formats.native import Features, to_example
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Example

_SAMPLE_ROWS = 1000
_BOILERPLATE = 3  # a passage in this many training rows says nothing about any one of them


class TrainingFile(NamedTuple):
    path: Path
    features: Features


class Overlap(NamedTuple):
    trained_on: NDArray[np.bool_]  # for each held-out row
    same_prompt: NDArray[np.bool_]  # a training row has its prompt, perhaps with another answer
    samples: dict[Path, list[Example]]  # some rows of each training file, in a seeded random order


def find_overlap(held_out: HeldOut, files: Sequence[TrainingFile], progress: Progress) -> Overlap:
    """A row was trained on if its whole conversation was, or half of its answers' text.

    The system prompt and the tools are ignored, unless training has the same turns under several: then they are input.
    """
    rows = list(map(content_of, held_out.examples()))
    # For each hash of a held-out row, the settings under which training has it.
    found: dict[int, set[int]] = {key: set() for row in rows for key in (row.prompt, row.stages[-1])}
    uses = dict.fromkeys((key for row in rows for key in row.passages), 0)
    samples = {}
    for file in dict.fromkeys(files):
        sample: list[Example] = []
        choice = random.Random(0)
        for count, (example, sides) in enumerate(_rows_of(file, progress)):
            for side in sides:
                for key in found.keys() & {side.prompt, *side.stages}:
                    found[key].add(side.setting)
            for key in uses.keys() & {key for side in sides for key in side.passages}:
                uses[key] += 1
            if is_good(example) and (place := choice.randrange(count + 1)) < _SAMPLE_ROWS:
                sample[place : place + (len(sample) == _SAMPLE_ROWS)] = [example]
        samples[file.path] = sample

    def is_in_training(key: int, row: Content) -> bool:
        return row.setting in found[key] or len(found[key]) == 1

    def was_trained_on(row: Content) -> bool:
        known = sum(length for key, length in row.passages.items() if 0 < uses[key] < _BOILERPLATE)
        return is_in_training(row.stages[-1], row) or 2 * known > row.length

    trained_on, same_prompt = list(map(was_trained_on, rows)), [is_in_training(row.prompt, row) for row in rows]
    return Overlap(np.array(trained_on), np.array(same_prompt), samples)


def _rows_of(file: TrainingFile, progress: Progress) -> Iterator[tuple[Example, list[Content]]]:
    """The data of plain mlx_lm.lora was never checked, so a line that is no row is skipped."""
    progress.start("Looking for the rows in the training data", file.path.stat().st_size)
    for line in lines_of(file.path):
        progress.advance(len(line))
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            record = json.loads(line)
            if kind := kind_of(record, file.features):
                example = to_example(record, kind, file.features)
                rejected = [content_of(example, example.rejected)] if example.rejected else []
                yield example, [content_of(example), *rejected]
    progress.finish()
