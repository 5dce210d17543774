"""The settings that apply to a single row. Workers receive them, and cached results are keyed by them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlx_dataprep.formats.native import Features
from mlx_dataprep.records import MAX_LINE_BYTES
from mlx_dataprep.settings.merge import Settings

STRICT_LINE_BYTES = 256 * 2**10
_ONLY_WHEN_NAMED = frozenset({"multi-turn-pair"})  # rules that run only for a --drop or --deny of their own
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length", "n_ctx")


@dataclass(frozen=True)
class RowSettings:
    features: Features = Features()
    strict: bool = False
    refuses_unknown_fields: bool = False  # --deny or --drop applies to unknown-field
    max_line_bytes: int = MAX_LINE_BYTES
    group_by: str | None = None
    mask_prompt: bool = False  # the stock mask's; never together with `train_on`
    train_on: str | None = None
    limit: int = 2048
    context: int | None = None
    overflow: str = "error"
    truncate: str = "start"
    turns: str = "keep"
    turns_expanded: bool = False  # by this run, or by the one that froze the data
    tool_arguments: str | None = None
    skipped: tuple[str, ...] = tuple(_ONLY_WHEN_NAMED)  # the rules that the command does not apply
    embedding_rows: int | None = None
    fix: tuple[str, ...] = ()  # the rules whose fixes are on, in the order in which they are tried
    system: str | None = None
    remove: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        settings: Settings,
        config: dict[str, Any] | None = None,
        turns_expanded: bool = False,
        skipped: Iterable[str] = (),
        fix: Iterable[str] = (),
    ) -> "RowSettings":
        """`config` is the model's config.json."""
        config = config or {}
        config = config | inner if isinstance(inner := config.get("text_config"), dict) else config
        trainer, options = settings.trainer, settings.options
        return cls(
            features=Features(
                trainer.prompt_feature, trainer.completion_feature, trainer.chat_feature, trainer.text_feature
            ),
            strict=options.strict,
            refuses_unknown_fields=not {"unknown-field", "all"}.isdisjoint((*options.deny, *options.drop)),
            max_line_bytes=options.max_line_bytes,
            group_by=options.group_by,
            mask_prompt=trainer.mask_prompt and not options.train_on,
            train_on=options.train_on,
            limit=trainer.max_seq_length,
            context=_context_length(config),
            overflow=options.overflow,
            truncate=options.truncate,
            turns=options.turns,
            turns_expanded=turns_expanded or options.turns == "each",
            tool_arguments=options.tool_arguments,
            skipped=tuple(sorted({*skipped, *_ONLY_WHEN_NAMED.difference(options.drop, options.deny)})),
            fix=tuple(fix),
            system=options.system,
            remove=options.remove,
            embedding_rows=size if type(size := config.get("vocab_size")) is int else None,
        )

    @property
    def longest_line(self) -> int:
        return min(self.max_line_bytes, STRICT_LINE_BYTES) if self.strict else self.max_line_bytes


def _context_length(config: dict[str, Any]) -> int | None:
    length = next((config[key] for key in _CONTEXT_KEYS if type(config.get(key)) is int and config[key] > 0), None)
    match config.get("rope_scaling") or config.get("rope_parameters"):
        case {"factor": int(factor) | float(factor), "original_max_position_embeddings": int(original)} if length:
            return max(length, int(original * factor))
    return length
