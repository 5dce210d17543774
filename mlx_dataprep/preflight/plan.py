"""What a run will do and need, in values that go straight into a JSON report."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Plan:
    """Token counts cover one pass over train, or over test when nothing is trained."""

    batches: int
    real_tokens: int
    padded_tokens: int  # every position of every batch, the real tokens included
    widest_batch: list[int]  # rows on one host, and width
    distinct_widths: int
    rows_never_trained: int
    iters: int  # with --epochs and --fit applied; 0 when nothing is trained
    epochs: float
    peak_bytes: int | None
    breakdown: dict[str, int]  # of the peak
    least_bytes: int  # a lower bound on the peak
    budget_bytes: int
    budget_source: str
    not_modelled: str | None  # why there is no peak
    advice: str  # a sentence on how to need less memory, given even when the run seems to fit
    distinct_shapes: int = 0  # each is compiled separately
    trace_bytes: int = 0  # of the compiled steps, which the process keeps beside the arrays of `peak_bytes`
    objective: str = "sft"
    computed_tokens: int = 0  # the positions that go through the model, with what rows share counted once
    shared_start: int = 0  # the most tokens that run once for all rows of a batch
    shared_prompt: bool = False  # whether any batch runs a row's prompt once for two answers
    sharing_reason: str | None = None  # why the run does not share what it could
    recurrence: Literal["chunks", "token-by-token"] | None = None  # of gated-delta layers
    mean_step_share: float = 1.0  # the mean step's work, as a share of the heaviest step's
    loss: Literal["lean", "full"] = "full"
    loss_reason: str | None = None  # why --loss auto did not take the lean loss
    seconds: list[int] | None = None  # a low and a high guess
    seconds_source: str | None = None
    fitted: dict[str, int] = field(default_factory=dict)  # the settings that --fit changed, and any max_shapes chosen

    @property
    def needed_bytes(self) -> int | None:
        """What is held against the budget."""
        return None if self.peak_bytes is None else self.peak_bytes + self.trace_bytes
