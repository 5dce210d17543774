"""The estimator's questions and answers, as plain values that can be cached."""

from typing import Any, NamedTuple

from mlx_dataprep.objectives.shapes import BatchShape


class Tuning(NamedTuple):
    """The settings that shape the model and its optimizer. `kind` is None when nothing is trained."""

    kind: str | None
    num_layers: int
    lora: dict[str, Any]
    optimizer: str = "adam"
    optimizer_config: dict[str, Any] | None = None


class Step(NamedTuple):
    """One batch on one host, and how it is run."""

    shape: BatchShape
    trains: bool
    objective: str = "stock"
    checkpoint: bool = False
    accumulates: bool = False
    clips: bool = False
    metal: bool = False
    in_chunks: bool = False  # gated-delta layers do not go token by token


class Cost(NamedTuple):
    """What one step needs."""

    parts: dict[str, int]  # the bytes of each part at the peak
    linear_flops: int  # these grow with the batch's positions
    attention_flops: int  # these grow with its positions times its width
    trace_bytes: int = 0  # what the process keeps of the step once it is compiled
    token_by_token: bool = False  # a recurrence runs many small operations, so arithmetic says little about time

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def flops(self) -> int:
        return self.linear_flops + self.attention_flops


class Blueprint(NamedTuple):
    """What is known about the tuned model without tracing a step."""

    unsupported: str | None = None  # why mlx-lm cannot load the architecture
    not_modelled: str | None = None  # why there is no estimate
    refusal: str | None = None  # why the model cannot be tuned with these settings
    gated_delta: bool = False  # whether it has such layers
    nan_update: str | None = None  # the trainable weights' type, if the optimizer's first updates give NaN in it
    layers: int | None = None
    embedding_rows: int = 0
    modules: list[list[str]] | None = None  # the names that LoRA keys can match: for each layer, then for the model
    trainable: dict[str, list[int]] | None = None  # each trainable tensor's shape
    # Lower bounds, true on any backend.
    weight_bytes: int = 0
    trainable_bytes: int = 0
    optimizer_bytes: int = 0
    logit_bytes: int = 0  # per token
    kept_bytes: int = 0  # per token, kept for the backward pass without checkpointing
