"""Decides from the options and the first rows how to export: through a handler or the chat template, checked or not."""

from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.intake import Converted, Intake
from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.exports.encoding import EMPTY, Handler
from mlx_dataprep.exports.instructions import InstructionHandler
from mlx_dataprep.exports.options import BELLE, HANDLERS, INSTRUCTION, PRETRAIN, ExportOptions, Format
from mlx_dataprep.exports.pretraining import TextHandler, language_code
from mlx_dataprep.exports.vocabulary import model_name
from mlx_dataprep.formats.detect import kind_of, looks_like
from mlx_dataprep.formats.native import Features
from mlx_dataprep.formats.registry import builtin_name, custom_type
from mlx_dataprep.judging.policy import ALL, READING_RULES, RulePolicy, RuleSet
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import Reads, rules
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import Options

NO_LIMIT = 2**31 - 1
# Only warnings here: the first two harm a run on these very splits, and an export keeps a message's weight.
_HARMLESS = ("duplicate", "split-leak", "ignored-weight")
# Other warnings about content are left to `check`, unless a flag or a recipe names them.
_WARNINGS = {
    *("length-gap", "unknown-field", "mojibake", "untrained-turns", "prompt-mismatch", "template-date"),
    *("exceeds-context", "prompt-leak", "near-duplicate"),
}
_FOUND_WHILE_STREAMING = {*READING_RULES, EMPTY, "blank-line", "byte-order-mark"}


@dataclass(frozen=True)
class ExportPlan:
    resolved: ResolvedData
    handler: Handler | None  # None: the model's chat template makes the tokens
    needs_check: bool
    with_labels: bool
    rule_set: RuleSet


def export_settings(options: ExportOptions, settings: Settings, scratch: Path) -> Settings:
    """The settings, with the export's own flags for the model, the type and the length limit applied."""
    RulePolicy.of(settings.options)
    values: dict[str, Any] = {"max_seq_length": options.limit, "type": _handler_type(options, settings)}
    values["model"] = model_name(options.tokenizer, settings.trainer.model, scratch)
    values = {name: value for name, value in values.items() if value}
    settings = replace(settings.with_values(**values), given=settings.given | values.keys())
    if settings.options.overflow != "error" and "max_seq_length" not in settings.given:
        raise UsageError("An export has no limit of its own for --overflow to apply. Add --max-seq-length.")
    return settings


def _handler_type(options: ExportOptions, settings: Settings) -> str | None:
    if (name := options.custom_type) is None:
        return None
    if settings.options.type:
        raise UsageError(f"--handler-name {name} and --type both say how to read the rows. Keep one.")
    try:
        return name if builtin_name(name) or custom_type(name) is not None else None
    except UsageError:
        if ":" in name:
            raise
        raise UsageError(
            f"There is no handler {name!r}.{did_you_mean(name, HANDLERS)} There are {', '.join(HANDLERS)}, any --type"
            " such as sharegpt, and your own module:function."
        ) from None


def make_plan(options: ExportOptions, format: Format, resolved: ResolvedData) -> ExportPlan:
    settings, notes = resolved.settings, resolved.request.notes
    if resolved.model is None and (format != "parquet" or "train_on" in settings.given):
        way = notes[-1] if resolved.copy and notes else "Add --model, or --tokenizer-type with its files."
        raise UsageError(f"Token ids need a tokenizer. {way}")
    is_text = _is_text(options, format, resolved)
    train_on = settings.options.train_on or ("last" if options.handler or settings.trainer.mask_prompt else "assistant")
    handler: Handler | None = None
    keys, special = options.json_keys or (settings.trainer.text_feature,), options.tokenizer.special_tokens
    if is_text and format != "parquet":
        language = language_code(options.lang) if options.split_sentences else None
        handler = TextHandler(keys, language, options.keep_newlines, special)
    elif options.handler:
        handler = InstructionHandler(train_on, options.handler == BELLE, special)
        if not options.append_eod:
            notes.append("Without --append-eod no stop token is trained.")
    elif not special:
        raise UsageError(
            "--tokenizer-hf-no-include-special-tokens is for plain text in a bin or megatron export, or for"
            " --handler-name. These rows are tokenized as mlx-lm does it. Remove the flag."
        )
    if "template_arg" in settings.flags and (handler or is_text):
        raise UsageError("--template-arg is for the model's chat template, which these rows do not use. Remove it.")
    if options.split_sentences and not is_text:
        notes.append("--split-sentences splits only plain text, so each row stays whole.")

    reason = _reason_to_check(resolved)
    if reason and handler and (not is_text or len(keys) > 1):
        raise UsageError(
            f"{reason} cannot be combined with an instruction handler or several --json-keys. Apply it first, with"
            " 'mlx-dataprep freeze' or 'split', and export that folder."
        )
    values: dict[str, Any] = {"train_on": None if handler or not resolved.model else train_on, "mask_prompt": False}
    rule_set = _rule_set(settings.options, has_handler=handler is not None)
    if (is_text or handler) and EMPTY not in settings.options.allow:
        rule_set = rule_set.dropping(EMPTY)
    if "max_seq_length" not in settings.given:
        values["max_seq_length"] = NO_LIMIT
    if is_text:
        values["text_feature"] = keys[0]
    with_labels = not is_text and (format != "bin" or bool(settings.options.train_on))
    resolved = replace(resolved, settings=settings.with_values(**values))
    return ExportPlan(resolved, handler, handler is None or bool(reason), with_labels, rule_set)


def _rule_set(options: Options, *, has_handler: bool) -> RuleSet:
    """The rules of an export. A handler reads only its own keys, so the rest of a row may nest to any depth."""
    skipped = {name for name, rule in rules().items() if rule.warning and rule.reads is not Reads.BYTES} - _WARNINGS
    skipped |= {"foreign-container", "nesting-too-deep"} if has_handler else {"foreign-container"}
    named = rules() if ALL in options.deny else {*options.drop, *options.deny, *RulePolicy.of(options).fix}
    return RuleSet(RuleSet.about_data().names - skipped.difference(named)).with_warnings_for(*_HARMLESS)


def _is_text(options: ExportOptions, format: Format, resolved: ResolvedData) -> bool:
    if options.handler in (INSTRUCTION, BELLE):
        return False
    if options.handler == PRETRAIN or (options.json_keys and not options.custom_type):
        return True
    features = RowSettings.of(resolved.settings).features
    for spec in resolved.request.specs:
        intake = Intake(spec, max_line_bytes=resolved.settings.options.max_line_bytes, max_depth=None)
        rows = [row.row for row in islice(intake, 200) if isinstance(row, Converted)]
        if rows:
            return 2 * sum(_reads_as_text(row, features, format) for row in rows) > len(rows)
    return True


def _reads_as_text(row: Any, features: Features, format: Format) -> bool:
    """Whether a row is plain text. One of no known type counts as text: its finding then says how to name the field."""
    if isinstance(row, dict) and (kind := kind_of(row, features)):
        return kind is Kind.TEXT or (format == "megatron" and features.text in row)
    return looks_like(row, auto=True) in (None, "text")


def _reason_to_check(resolved: ResolvedData) -> str | None:
    """The flag, if any, that needs a full check of all rows before one is written."""
    settings, options = resolved.settings, resolved.settings.options
    reasons = {
        "--valid-size": options.valid_size,
        "--test-size": options.test_size,
        "--max-seq-length": "max_seq_length" in settings.given,
        "A recipe": settings.recipe,
        **{f"--drop {rule}": rule not in _FOUND_WHILE_STREAMING for rule in options.drop},
    }
    return next((name for name, applies in reasons.items() if applies), None)
