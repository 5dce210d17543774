"""Ascend's instruction handlers: conversations in the Alpaca prompt, with labels."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from mlx_dataprep.exports.documents import INPUT_IDS, Documents
from mlx_dataprep.exports.encoding import EMPTY, Tokenized, spot_checks
from mlx_dataprep.findings import Fault, type_name
from mlx_dataprep.formats.conversations import dialogue_turns, history
from mlx_dataprep.formats.detect import looks_like
from mlx_dataprep.formats.fields import Fields, Reading, Unconvertible
from mlx_dataprep.judging.parsing import read_example
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.model.exact_mask import is_trained
from mlx_dataprep.model.values import shared_length
from mlx_dataprep.records import REASONING_KEYS, Kind, Message
from mlx_dataprep.rules.row_settings import RowSettings

_SYSTEM = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request. "
    "Please note that you need to think through your response logically and step by step."
)
_HEADINGS = {"system": "\n", "user": "### Instruction:\n", "assistant": "### Response:\n"}
_OWN_TEMPLATE = "Remove --handler-name to use the model's own template."


@dataclass(frozen=True)
class InstructionPrompt:
    text: str
    trained: list[tuple[int, int]]  # ranges of characters


@dataclass(frozen=True)
class InstructionHandler:
    train_on: str
    is_belle: bool = False
    special: bool = True  # whether the tokenizer adds its special tokens, such as BOS

    def read(self, record: Any) -> tuple[InstructionPrompt, list[Fault]]:
        if not isinstance(record, dict):
            raise Unconvertible(f"The row is {type_name(record)}, not an object.")
        is_other = "instruction" not in record and looks_like(record, auto=True) not in (
            None,
            "text",
            "alpaca",
            "belle",
        )
        messages, faults = _chat(record) if is_other else self._alpaca(Fields(record, Reading()))
        return self._rendered(messages), faults

    def _alpaca(self, fields: Fields) -> tuple[list[Message], list[Fault]]:
        instruction, extra, output = fields.text("instruction"), fields.optional_text("input"), fields.text("output")
        if self.is_belle and instruction.lstrip().startswith("Human:"):
            is_open = instruction.rstrip().endswith("Assistant:")
            *texts, question, _ = dialogue_turns(instruction if is_open else f"{instruction}\nAssistant:")
            texts += [f"{question}\n{extra}" if extra.strip() else question, output.strip()]
        else:
            texts = [f"{instruction}\n{extra}", output]
        messages = [{"role": "system", "content": text} for text in [fields.optional_text("system")] if text]
        messages += history(fields)
        messages += [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        is_blank = not all(text.strip() for text in texts[-2:])
        return messages, [Fault(EMPTY, "The instruction or the output is empty.")] if is_blank else []

    def _rendered(self, messages: list[Message]) -> InstructionPrompt:
        """Build the prompt, recording the trained spans on the way, so that no message can pass for a heading."""
        text, spans = "" if messages[0]["role"] == "system" else f"\n{_SYSTEM}\n", []
        for index, message in enumerate(messages):
            if message["role"] not in _HEADINGS or not isinstance(message.get("content"), str):
                cause = f"The Alpaca prompt takes only text from system, user and assistant; see message {index + 1}."
                raise Unconvertible(cause, _OWN_TEMPLATE, "template-error")
            text += _HEADINGS[message["role"]]
            start = len(text)
            text += message["content"] + "\n"
            if is_trained(messages, index, self.train_on):
                spans.append((start, len(text)))
        return InstructionPrompt(text, [(0, len(text))] if self.train_on == "all" else spans)

    def tokenize(self, engine: Engine, rows: list[InstructionPrompt]) -> Tokenized:
        """Tokenize each text whole, and label it. A token that straddles the start of an answer is trained."""
        texts = [row.text for row in rows]
        whole = engine.encode_batch(texts, special=self.special)
        heads = [row.text[:edge] for row in rows for span in row.trained for edge in span if 0 < edge < len(row.text)]
        encoded = map(engine.encode_batch(heads, special=self.special).row, range(len(heads)))
        labelled = []
        for number, row in enumerate(rows):
            ids = whole.row(number)
            trained = np.zeros(len(ids), bool)
            for start, end in row.trained:
                first = shared_length(next(encoded), ids) if start else 0
                trained[first : shared_length(next(encoded), ids) if end < len(row.text) else None] = True
            labelled.append((np.frombuffer(ids, np.uint32), trained))
        checks = spot_checks(texts, whole if self.special else None)
        return Tokenized({INPUT_IDS: Documents.labelled(labelled)}, spot_checks=checks)


@cache
def _row_rules() -> RowRules:
    return RowRules(RowSettings(train_on="assistant"))


def _chat(record: dict[str, Any]) -> tuple[list[Message], list[Fault]]:
    example, faults = read_example(record, _row_rules())
    if example is None or not example.messages:
        fault = next((each for each in faults if each.rule != "unknown-field"), Fault("invalid-record", "No chat."))
        raise Unconvertible(fault.message, fault.hint, fault.rule)
    if example.kind not in (Kind.CHAT, Kind.COMPLETION):
        raise Unconvertible(f"A {example.kind.label} row has no single answer to learn.", "Use --format parquet.")
    extras = (message.get(key) for message in example.messages for key in ("tool_calls", *REASONING_KEYS))
    if example.tools or any(extras):
        faults.append(Fault("content-dropped", "The Alpaca prompt has no place for tools or reasoning.", _OWN_TEMPLATE))
    return example.messages, faults
