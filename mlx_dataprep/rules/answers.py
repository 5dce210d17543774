"""The rule about answers that are no answers."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

# How Python, pandas, JavaScript, Go, databases and spreadsheets print a missing value. Case matters: "none" is a word.
_MISSING = (
    r"nan|NaN|NAN|NaT|<NA>|None|null|NULL|\(null\)|<null>|<nil>|\\N|undefined|N/A|n/a"
    r"|\[object Object\](?:,\[object Object\])*|#N/A|#NAME\?|#(?:REF|VALUE|NUM|NULL|DIV/0|ERROR|SPILL)!"
)
_SPACE = "[ \t\r\n\xa0]*"
_PLACEHOLDER = re.compile(f"{_SPACE}(?:{_MISSING}){_SPACE}")


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model learns to give it as an answer.",
    hint="Fill in the answer, or use --drop placeholder-text. Ignore this if it is the right answer, such as a label.",
    example=chat("What is the capital of Peru?", "nan"),
    screen=rf"\x00{_PLACEHOLDER.pattern}\x00",
)
def placeholder_text(row: Row) -> Iterator[Fault]:
    """An answer that is a missing value written as text, such as nan, None or [object Object]."""
    example = row.example
    if example.kind is Kind.TEXT and _PLACEHOLDER.fullmatch(example.text):
        yield Fault("placeholder-text", "The text is a missing value written as text.")
    # A rejected answer, or one of weight 0, is not learned.
    if example.kind is Kind.KTO and not example.record["label"]:
        return
    for number, message in enumerate(example.messages, 1):
        is_learned = message["role"] == "assistant" and message.get("weight") != 0
        if is_learned and _PLACEHOLDER.fullmatch(message.get("content") or ""):
            yield Fault("placeholder-text", f"Message {number} is a missing value written as text.")
            return


def visible_answer(content: str) -> str:
    return content.rpartition("</think>")[2].strip()
