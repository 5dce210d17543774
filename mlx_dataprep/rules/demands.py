"""Rules that apply when the user makes a demand with a file: --answer-schema and --exclude."""

from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.rules.dataset import Dataset, RowsFault
from mlx_dataprep.rules.registry import Level, Reads, rule


@rule(
    Reads.DATASET,
    Level.ERROR,
    harm="The model learns to write answers that your program cannot read.",
    hint="Correct the answer, or use --drop answer-schema.",
    before_split=True,
)
def answer_schema(data: Dataset) -> Iterator[RowsFault]:
    """An answer that is not JSON, or breaks the JSON Schema of --answer-schema."""
    for reason, rows in data.unfit_answers(data.comparable().nonzero()[0]).items():
        yield RowsFault(rows, Fault("answer-schema", reason))


@rule(
    Reads.DATASET,
    Level.ERROR,
    harm="The model is trained on its test, so the score on that test means nothing.",
    hint="Leave the row out with --drop excluded-overlap.",
    before_split=True,
)
def excluded_overlap(data: Dataset) -> Iterator[RowsFault]:
    """A training row that holds a prompt of --exclude, whatever its case, punctuation, prefix or answer."""
    # --splits-from can move a row of any file to train.
    may_be_trained = (data.split_of == 0) | bool(data.settings.options.splits_from)
    for where, rows in data.excluded((data.comparable() & may_be_trained).nonzero()[0]).items():
        yield RowsFault(rows, Fault("excluded-overlap", f"It holds the prompt of {where}."))
