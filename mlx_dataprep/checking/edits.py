"""Rewrites rows as the user asks: --remove, --system, --tool-arguments, --fix and --turns each.

Only the frozen copy gets the result. Every rewritten row is judged again.
"""

import json
import re
from collections.abc import Sequence

from mlx_dataprep.checking.parsed_row import Flag, ParsedRow, judge_record
from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.native import json_line
from mlx_dataprep.judging.measure import UNMEASURED, Measure, measure
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.model.locate import function_of, with_function
from mlx_dataprep.records import NO_GROUP, PAIRED, REASONING_KEYS, Example, Json, Kind, Message
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Reads, Rule, edit_names, rules
from mlx_dataprep.rules.rewriting import map_messages, map_prompt, map_strings
from mlx_dataprep.rules.tools import arguments_of, with_arguments


def rewritten(row: ParsedRow, record: Json, flag: Flag, row_rules: RowRules) -> ParsedRow:
    """Judge `record` as a new version of `row`. It keeps that row's place and the faults in its bytes."""
    new = judge_record(record, row_rules)
    new.faults[:0] = [fault for fault in row.faults if rules()[fault.rule].reads is Reads.BYTES]
    if new.example and row.example:
        # The row stays in its group, even if a marker has replaced the value that it is grouped by.
        new.hashes = new.hashes[: -len(NO_GROUP)] + row.hashes[-len(NO_GROUP) :]
    new.data = json_line(record)[:-1]
    new.flags, new.fixes = row.flags | flag, row.fixes
    new.line, new.start, new.size = row.line, row.start, row.size
    return new


def one_row_per_turn(row: ParsedRow, row_rules: RowRules) -> list[ParsedRow]:
    """--turns each: one row for each answer of a chat, with all that precedes it."""
    if not row.example or row.kind != Kind.CHAT:
        return [row]
    record, messages, key = row.example.record, row.example.messages, row_rules.settings.features.chat
    ends = [end for end, message in enumerate(messages, 1) if message["role"] == "assistant"]
    if len(ends) < 2 or ends[-1] != len(messages):
        return [row]
    wanted = [end for end in ends if messages[end - 1].get("weight") != 0]
    return [rewritten(row, record | {key: messages[:end]}, Flag.TURN, row_rules) for end in wanted] or [row]


class Editor:
    def __init__(self, row_rules: RowRules) -> None:
        self._rules, self._settings = row_rules, row_rules.settings
        self._patterns = list(map(re.compile, self._settings.remove))
        self._fixes = [rules()[name] for name in self._settings.fix]
        self._bits = {name: 1 << number for number, name in enumerate(edit_names())}

    def edited(self, row: ParsedRow) -> ParsedRow:
        """Apply every edit, and the fixes for faults that show without rendering the row."""
        if row.example and self._patterns:
            row = self._changed(row, self._without_patterns(row.example), "remove")
        if row.example and self._settings.system:
            row = self._changed(row, self._with_system(row.example, self._settings.system), "system")
        if row.example and row.kind == Kind.CHAT and (form := self._settings.tool_arguments):
            record = map_messages(row.example, self._settings, lambda messages: with_arguments(messages, form))
            row = row if record == row.example.record else rewritten(row, record, Flag.ARGUMENTS, self._rules)
        while row.faults and (step := self._next_fix(row, None)):
            row = step[0]
        return row

    def fixed_for_template(self, row: ParsedRow, result: Measure) -> tuple[ParsedRow, Measure]:
        """Apply the fixes for faults that rendering showed."""
        while (result.faults or row.fixes) and (step := self._next_fix(row, result)):
            row, result = step
        return row, result

    def _changed(self, row: ParsedRow, record: Json, edit: str) -> ParsedRow:
        assert row.example
        if record == row.example.record:
            return row
        new = rewritten(row, record, Flag.FIXED, self._rules)
        new.fixes |= self._bits[edit]
        return new

    def _next_fix(self, row: ParsedRow, result: Measure | None) -> tuple[ParsedRow, Measure] | None:
        """Apply the first fix that cures its fault. Each is applied to a row once at most, so fixing ends."""
        faults = [*row.faults, *(result.faults if result else ())]
        for rule in self._fixes:
            is_open = row.example and not row.fixes & self._bits[rule.name] and _gravity(faults, rule.name)
            if is_open and (step := self._cured(row, result, rule)):
                return step
        return None

    def _cured(self, row: ParsedRow, result: Measure | None, rule: Rule) -> tuple[ParsedRow, Measure] | None:
        """Of the rule's proposals that cure the row, the first with the fewest errors left to fix."""
        assert row.example and rule.fix
        if result is None and rule.needs_model:
            result = measure(self._rules, row.example)
        before = [*row.faults, *(result.faults if result else ())]
        best: tuple[int, ParsedRow, Measure] | None = None
        for record in rule.fix(Row(row.example, self._settings, self._rules.engine)):
            new = self._changed(row, record, rule.name)
            if new is row or new.example is None:
                continue
            measured = measure(self._rules, new.example) if result else UNMEASURED
            after = [*new.faults, *measured.faults]
            if _gravity(after, rule.name) < _gravity(before, rule.name) and not self._does_harm(new, before, after):
                left = sum(not f.soft and not rules()[f.rule].warning and bool(rules()[f.rule].fix) for f in after)
                best = best if best and best[0] <= left else (left, new, measured)
                if not left:
                    break
        return best[1:] if best else None

    def _does_harm(self, new: ParsedRow, before: Sequence[Fault], after: Sequence[Fault]) -> bool:
        """Whether a fix brings a fault that crashes the trainer, or undoes an earlier fix."""
        return any(
            (rules()[name].fatal or new.fixes & self._bits.get(name, 0))
            and _gravity(after, name) > _gravity(before, name)
            for name in {fault.rule for fault in after}
        )

    def _without_patterns(self, example: Example) -> Json:
        def cleaned(text: str) -> str:
            for pattern in self._patterns:
                text = pattern.sub("", text)
            return text

        def call(own: Json) -> Json:
            """Only the values are searched, so that arguments in JSON text stay valid."""
            arguments = arguments_of(own)
            if (left := map_strings(arguments, cleaned)) == arguments:
                return own
            is_text = isinstance(function_of(own)["arguments"], str)
            return with_function(own, arguments=json.dumps(left, ensure_ascii=False) if is_text else left)

        def message(own: Message) -> Message:
            # A tool's result is data, which a cut could make invalid.
            keys = () if ROLES.get(own["role"]) == "tool" else ("content", *REASONING_KEYS)
            own = own | {key: cleaned(own[key]) for key in keys if isinstance(own.get(key), str)}
            return own | {"tool_calls": list(map(call, own["tool_calls"]))} if own.get("tool_calls") else own

        record = example.record
        if example.kind is Kind.TEXT:
            return record | {self._settings.features.text: cleaned(example.text)}
        if example.kind is Kind.SEGMENTS:
            return record | {"segments": [part | {"text": cleaned(part["text"])} for part in record["segments"]]}
        return map_messages(example, self._settings, lambda messages: list(map(message, messages)))

    def _with_system(self, example: Example, text: str) -> Json:
        if not example.messages or any(ROLES.get(message["role"]) == "system" for message in example.messages):
            return example.record
        # A fix may have put it there already, for a template without a system role.
        if str(example.messages[0].get("content")).startswith(f"{text}\n\n"):
            return example.record
        if example.kind in PAIRED and isinstance(example.record["prompt"], str):
            return example.record | {"system": text}
        return map_prompt(example, self._settings, lambda prompt: [{"role": "system", "content": text}, *prompt])


def _gravity(faults: Sequence[Fault], rule: str) -> int:
    """0 if the rule finds nothing, 1 if it finds only cases that it lets pass as warnings, and otherwise 2."""
    return max((2 - fault.soft for fault in faults if fault.rule == rule), default=0)
