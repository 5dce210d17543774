"""Applies one source's type, mapping and options to its rows."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mlx_dataprep.errors import UsageError, closest, did_you_mean, first_line
from mlx_dataprep.findings import Fault, quoted, type_name
from mlx_dataprep.formats.detect import detect_type, kind_of, looks_like
from mlx_dataprep.formats.fields import (
    Fields,
    Reading,
    Unconvertible,
    as_json_text,
    as_switch,
    column_names,
    listed,
    unpacked,
)
from mlx_dataprep.formats.messages import MEDIA_FIELDS, MEDIA_HINT
from mlx_dataprep.formats.mismatches import (
    is_whole_table,
    no_such_column,
    transcript_advice,
    undetected,
    with_other_type,
)
from mlx_dataprep.formats.native import Features
from mlx_dataprep.formats.registry import SHAPES, TYPES, Shape, builtin_name, custom_type
from mlx_dataprep.formats.speakers import ROLES, SKIP, prepare_roles, skip_notes
from mlx_dataprep.formats.transcript_columns import is_stream
from mlx_dataprep.formats.unused import holds_content, unused_field
from mlx_dataprep.records import Json, Kind
from mlx_dataprep.settings.dataset import DatasetSpec, fold
from mlx_dataprep.sources.json_text import parse_json
from mlx_dataprep.sources.raw import Cells

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*["\'](role|content|from|value)["\']')
_TRAINER_KEYS = ("prompt", "completion", "messages", "text", "tools", "chosen", "rejected", "label", "system")
_FEATURES = Features()
_NO_MAPPING = Reading()
_ADVICE_ON_CHATS = {
    shape.name: shape.advice for shape in SHAPES if shape.advice and "messages" in shape.advice.instead_of
}


class Converter:
    """Converts one source's rows. Call `choose` with the first rows of each file, then the converter with each row.

    `keep` names source fields to carry along. `features` is mlx-lm's *_feature settings: {"messages": "log"}.
    """

    def __init__(self, spec: DatasetSpec, keep: tuple[str, ...] = (), features: dict[str, str] | None = None) -> None:
        self._spec, self._keep = spec, keep
        self._features = {name: key for name, key in (features or {}).items() if name != key}
        self.reading = Reading(dict(spec.mapping), spec.options)
        prepare_roles(self.reading)
        stated = None if spec.type in (None, "auto") else spec.type
        self.type = stated and (builtin_name(stated, rl="rl" in spec.options) or stated)
        self._custom = custom_type(self.type) if self.type and self.type not in TYPES else None
        self.kinds: list[Kind] = []  # of the last call's rows, before kept columns could make them look different
        self._converted = False
        self._kept: set[str] = set()
        self._unused: dict[str, Fault | None] = {}  # by column
        self.faults: list[Fault] = []  # warnings about the last call's row, for the caller to take
        self._advice: dict[str, str] = {}  # a better type -> the sentence that recommends it

    @property
    def shape(self) -> Shape | None:
        return TYPES.get(self.type or "")

    @property
    def left_out(self) -> list[str]:
        return list(self.reading.left_out)

    @property
    def never_kept(self) -> list[str]:
        return [name for name in self._keep if name not in self._kept]

    @property
    def notes(self) -> list[str]:
        """What to tell the user about the rows so far. Each note follows the source's name and a colon."""
        kinds = (+self.reading.omitted).most_common()
        counts = "; ".join(f"{count:,} {kind.format(s='s' * (count != 1))}" for kind, count in kinds)
        return [*([f"left out {counts}."] if counts else []), *skip_notes(self.reading), *self._advice.values()]

    def choose(self, file: str, sample: Sequence[Any]) -> None:
        """Detect the file's type, if that is `auto`."""
        if len(sample) == 1 and not self._custom and is_whole_table(sample[0]):
            raise UsageError(
                f"{file} holds a whole table as one object, as pandas saves it by default. Save it a row at a time:"
                " to_json(path, orient='records', lines=True)"
            )
        if self._spec.type == "auto" and sample:
            sample = [self._with_standard_names(row) for row in sample]
            self.type = self._detected(sample)
            if self.type is None:
                advice = transcript_advice(sample, self._spec.mapping)
                raise UsageError(f"{file}: {advice}" if advice else undetected(file, sample, self._spec.mapping))
        may_be_messages = self.type is None or (self._spec.type == "auto" and self.type == "text")
        if may_be_messages and (advice := transcript_advice(sample, self._spec.mapping)):
            self._advice["transcript"] = advice

    def _detected(self, sample: list[Any]) -> str | None:
        detected = detect_type(sample, self._spec.mapping)
        if detected not in (None, "text"):
            return detected
        if self.shape and self.shape.joins_rows:
            return self.type  # one file of an export may hold nothing that tells its type
        return "transcript" if self._spec.gap and is_stream(sample, self._spec.mapping) else detected

    def __call__(self, value: Any) -> list[Any]:
        """The rows that one source row becomes. Raises Unconvertible."""
        if self.type is None:
            self.kinds = [Kind.UNREADABLE]
            return [self._unconverted(value)]
        rows = self.convert(value)
        return [self.with_feature_names(row) for row in rows] if self._features else rows

    def convert(self, value: Any) -> list[Json]:
        """Convert a row, and leave its keys under mlx-lm's default names."""
        assert self.type is not None
        try:
            if self._custom:
                rows = self._run_custom(value)
            else:
                rows = self._convert(self._with_standard_names(value), self.type, self.reading)
        except RecursionError:
            raise Unconvertible("The row nests too deep to convert.", rule="nesting-too-deep") from None
        if not rows:
            raise Unconvertible("The row holds no example.")
        self._converted = True
        self.kinds = [kind_of(row, _FEATURES) for row in rows]
        if self.kinds[0] is Kind.CHAT:
            self._look_for_better_type(rows[0], value)
        return [self.with_kept(row, value) for row in rows]

    def with_kept(self, row: Json, source: Any) -> Json:
        """The row with the source's fields that are to be carried along."""
        if not (self._keep and isinstance(source, dict)):
            return row
        fields = Fields(source, self.reading)
        kept = {name: item for name in self._keep if (item := fields.column(name)) is not None}
        self._kept.update(kept)
        return row | {name: item for name, item in kept.items() if name not in row}

    def _look_for_better_type(self, row: Json, source: Any) -> None:
        """Note a type that would read this converted row better, such as hermes for calls written as tags."""
        fields = Fields(row, _NO_MAPPING)
        for name, advice in _ADVICE_ON_CHATS.items():
            if name != self.type and name not in self._advice and advice.applies(fields):
                detected = looks_like(source, self.reading.mapping, auto=True)
                is_readable = detected in (*advice.instead_of, "alpaca", "qa")
                flags = f"--type {name}" if is_readable else f"On the converted file, --type {name}"
                self._advice[name] = advice.sentence.format(flags=flags)

    def _convert(self, value: Any, name: str, reading: Reading) -> list[Json]:
        if isinstance(value, list | str):
            value = {"text" if isinstance(value, str) else reading.mapping.get("messages", "messages"): value}
        if not isinstance(value, dict):
            raise Unconvertible(f"The row is {type_name(value)}, not an object.")
        fields = Fields(_with_message_lists(value) if isinstance(value, Cells) else value, reading)
        try:
            result = TYPES[name].convert(fields)
        except Unconvertible as error:
            raise with_other_type(error, value, name, reading.mapping) from None
        if "text" not in result:
            for field in MEDIA_FIELDS:
                if fields.get(field) not in (None, "", [], "[]"):
                    hint = f"{MEDIA_HINT} If the text makes sense alone, add --map {field}="
                    raise Unconvertible(f"The row has media, under {field!r}.", hint, "unsupported-media")
        for kept in self._keep:
            fields.column(kept)
        fields.finish()
        rows = result if isinstance(result, list) else [result]
        if rows and not (TYPES[name].joins_rows or TYPES[name].export) and (unread := fields.unread()):
            self._report_unused(fields, unread, rows[0])
        if (rl := reading.options.get("rl")) and rows and ("label" if rl == "kto" else "chosen") not in rows[0]:
            raise UsageError(f"{self._spec.path}: rl asks for {rl} rows, which the type {name} does not give.")
        return rows

    def _report_unused(self, fields: Fields, columns: list[str], row: Json) -> None:
        """Warn once of each column that holds content."""
        kind = kind_of(row, _FEATURES)
        for column in columns:
            if column not in self._unused and holds_content(column, fields.row[column], kind, row):
                self._unused[column] = fault = unused_field(column, kind, fields.row, fields.reading.mapping)
                self.faults += [fault] if fault else []

    def _run_custom(self, value: Any) -> list[Json]:
        assert self._custom is not None
        if self._spec.mapping and isinstance(value, dict):
            fields = Fields(value, self.reading)
            value = value | {name: fields.get(name) for name in self._spec.mapping}
        try:
            result = parse_json(as_json_text(self._custom(value)), keep_spelling=True)
        except Exception as error:  # the user's own code
            raise Unconvertible(f"{self.type} failed: {type(error).__name__}: {first_line(error, 80)}") from None
        several = isinstance(result, list) and all(map(looks_like, result))
        reading = replace(self.reading, mapping={}, asked=set(), found=set())
        rows = []
        for row in result if several else [result]:
            if not (name := looks_like(row, auto=True)):
                raise Unconvertible(
                    f"{self.type} returned {type_name(row)} of no known type.", 'Return {"messages": [...]}.'
                )
            rows += self._convert(row, name, reading)
        return rows

    def _unconverted(self, row: Any) -> Any:
        if isinstance(row, Cells):
            row = _typed_cells(row)
        mapping = self._spec.mapping
        if not mapping or not isinstance(row, dict):
            return row
        # Only mlx-lm's hf_dataset maps columns without a type. This is its order of preference.
        for names in (("prompt", "completion"), ("messages",), ("text",)):
            if all(mapping.get(name, name) in row for name in names):
                others = [name for name in ("tools", *self._keep) if name in row and name not in names]
                picked = {name: row[mapping.get(name, name)] for name in (*names, *others)}
                for column in row.keys() - {mapping.get(name, name) for name in picked}:
                    self.reading.leave_out(column)
                return self.with_feature_names(picked)
        raise Unconvertible(f"The row lacks {listed(mapping.values())}.", f"Its fields are {listed(row)}.")

    def _with_standard_names(self, row: Any) -> Any:
        if not self._features or not isinstance(row, dict):
            return row
        names = {key: name for name, key in self._features.items() if key not in self._spec.mapping.values()}
        return {names.get(key, key): value for key, value in row.items()}

    def with_feature_names(self, row: Json) -> Json:
        return {self._features.get(key, key): value for key, value in row.items()}

    def require_columns(self, sample: Sequence[Any], fields: Collection[str]) -> None:
        """Refuse a mapping of one of these fields to a column that the sample lacks."""
        names = column_names(sample)
        for name, column in self.reading.mapping.items():
            if name in fields and column and (complaint := no_such_column(name, column, names)):
                parts = column.split("+") if name == "order" else [column]
                if any(no_such_column(name, part.strip(), names) for part in parts):
                    raise UsageError(f"{self._spec.path}: {complaint}")

    def verify_mapping(self, sample: Sequence[Any], *, complete: bool) -> None:
        """Refuse a mapping that did nothing. Until the source is `complete`, a later row may yet use it."""
        if self.type is None or not sample or (self._converted and not complete):
            return
        # A transcript's misspelt speaker shows as an unknown one.
        unused_is_fine = (SKIP, *ROLES) if self.shape and self.shape.joins_rows else (SKIP,)
        reading = self.reading
        for name, column in reading.mapping.items():
            if name in reading.found or column in ("", name) or name in unused_is_fine:
                continue
            # A role's name is a value, not a field.
            if name not in ROLES and (complaint := no_such_column(name, column, column_names(sample))):
                raise UsageError(f"{self._spec.path}: {complaint}")
            where = f"{self._spec.path}: {name}={column} is mapped, but"
            if name in reading.asked or name in ROLES:
                if self._converted:
                    raise UsageError(f"{where} no row has it where the type {self.type} looks. Check or remove it.")
            elif self._converted or closest(name, reading.asked):
                hint = did_you_mean(name, reading.asked) or " Remove it, or choose another --type."
                raise UsageError(f"{where} the type {self.type} has no field {quoted(name)}.{hint}")


def _with_message_lists(row: Json) -> Json:
    """Parse the cells that hold a prompt or a pair's answer as JSON messages. Other cells stay text."""
    sides = ("prompt", "chosen", "rejected", "messages", "conversation")
    keys = [key for key, cell in row.items() if _MESSAGES_AS_JSON.match(cell) and fold(key).startswith(sides)]
    return row | {key: unpacked(row[key], key) for key in keys}


def _typed_cells(row: Cells) -> Json:
    """Give a table's row the keys and types that it would have in a JSONL file."""
    result: Json = {fold(key) if fold(key) in _TRAINER_KEYS else key: cell for key, cell in row.items()}
    result = _with_message_lists(result)
    for key in ("messages", "tools"):
        with suppress(Unconvertible, KeyError):
            result[key] = unpacked(result[key], key)
    if str(result.get("label")).lower() in ("true", "false"):
        result["label"] = as_switch(result["label"])
    return result
