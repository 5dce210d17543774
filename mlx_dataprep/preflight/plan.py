"""What a run will do and need, in values that go straight into a JSON report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """Token counts cover one pass over train, or over test when nothing is trained."""

    batches: int
    real_tokens: int
    padded_tokens: int  # every position of every batch, the real tokens included
    widest_batch: list[int]  # rows on one host, and width
    distinct_widths: int
    rows_never_trained: int
    iters: int  # with --epochs applied; 0 when nothing is trained
    epochs: float
    peak_bytes: int | None
    breakdown: dict[str, int]  # of the peak
    least_bytes: int  # what the run certainly needs
    budget_bytes: int
    budget_source: str
    not_modelled: str | None  # why there is no peak
    advice: str  # a sentence on how to need less memory, there even when the run seems to fit
