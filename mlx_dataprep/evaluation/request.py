"""What the user asked of an evaluation, beyond the settings that other commands share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mlx_dataprep.errors import UsageError
from mlx_dataprep.evaluation.samples import Prompt
from mlx_dataprep.evaluation.tasks import Task

_TASK_SAMPLES, _TEXT_SAMPLES = 500, 20
_USUAL_TOKENS, _MOST_TOKENS, _SPARE_LABEL_TOKENS = 256, 2048, 16


@dataclass(frozen=True)
class EvalRequest:
    """Each field is the flag of that name."""

    task: Task | Literal["auto"] = "auto"
    samples: int | Literal["all"] | None = None
    max_tokens: int | None = None
    fused: str | None = None
    require: Sequence[str] = ()
    scorer: Sequence[str | Callable[..., Any]] = ()
    answers: str | None = None
    save_answers: str | None = None
    endpoint: str | None = None
    endpoint_model: str | None = None
    endpoint_timeout: float = 120
    few_shot: int = 0
    general: str | None = None
    general_tolerance: float = 0.1

    def __post_init__(self) -> None:
        if self.task not in ("auto", *get_args(Task)):
            raise UsageError(f"--task takes auto, {', '.join(get_args(Task))}, not {self.task!r}.")
        if self.samples not in (None, "all") and not _is_count(self.samples):
            raise UsageError(f"--samples takes a number of rows, 0 or more, or all, not {self.samples!r}.")
        if self.max_tokens is not None and not (_is_count(self.max_tokens) and self.max_tokens):
            raise UsageError("--max-tokens must be 1 or more.")
        if not _is_count(self.few_shot):
            raise UsageError("--few-shot must be 0 or more.")
        if not 0 < self.endpoint_timeout < 1e6 or not 0 <= self.general_tolerance < 1e6:
            raise UsageError("--endpoint-timeout must be above 0, and --general-tolerance a share such as 0.1.")
        if self.answers and self.endpoint:
            raise UsageError("--answers and --endpoint both name the model 'given'. Use one of them.")
        if self.endpoint_model and not self.endpoint:
            raise UsageError("--endpoint-model needs --endpoint URL.")
        needs_answers = ["endpoint", "few_shot", *([] if self.answers else ["save_answers", "scorer"])]
        if self.samples == 0 and (name := next((name for name in needs_answers if getattr(self, name)), None)):
            raise UsageError(f"--{name.replace('_', '-')} needs answers, and --samples 0 asks for none. Raise it.")

    def sample_count(self, task: Task, rows: int) -> int:
        if self.samples is None:
            return _TEXT_SAMPLES if task == "text" else _TASK_SAMPLES
        return rows if self.samples == "all" else self.samples

    def token_limit(self, task: Task, prompts: Sequence[Prompt], may_reason: bool) -> int:
        """By default twice the longest reference. A label needs few tokens, unless the model reasons first."""
        room = 2 * max((len(each.reference_ids) for each in prompts if not each.open_ended), default=0)
        is_short = task == "label" and prompts and not may_reason
        return self.max_tokens or min(
            room + _SPARE_LABEL_TOKENS if is_short else max(room, _USUAL_TOKENS), _MOST_TOKENS
        )


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
