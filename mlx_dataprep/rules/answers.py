"""The rules about answers that are no answers."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.dataset import Dataset, training_sample
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

# How Python, pandas, JavaScript, Go, databases and spreadsheets print a missing value. Case matters: "none" is a word.
_MISSING = (
    r"nan|NaN|NAN|NaT|<NA>|None|null|NULL|\(null\)|<null>|<nil>|\\N|undefined|N/A|n/a"
    r"|\[object Object\](?:,\[object Object\])*|#N/A|#NAME\?|#(?:REF|VALUE|NUM|NULL|DIV/0|ERROR|SPILL)!"
    # Stand-ins that were never filled in, and what a script stores when the call for an answer fails.
    "|TODO|TBD|\\.\\.\\.|…|[\u200b-\u200f\u2060\ufeff]+"
    r"|(?:Error code: [45]\d\d - |(?:ChatCompletion|AI)(?:Message)?\((?:id|content)=|<[\w.]+ object at 0x"
    r"|<(?:!DOCTYPE |!doctype )?html[^\x00]*?<title>(?:40[13] |429 |5\d\d |Just a moment|Access Denied))[^\x00]*"
)
_SPACE = "[ \t\r\n\xa0]*"
_PLACEHOLDER = re.compile(f"{_SPACE}(?:{_MISSING}){_SPACE}")
_FEWEST_ECHOES, _ECHO_SHARE = 4, 0.9


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model learns to give it as an answer.",
    hint="Fill in the answer, or use --drop placeholder-text. Ignore this if it is the right answer, such as a label.",
    example=chat("What is the capital of Peru?", "nan"),
    screen=rf"\x00{_PLACEHOLDER.pattern}\x00",
)
def placeholder_text(row: Row) -> Iterator[Fault]:
    """An answer that stands for a missing one, such as nan, None, TODO, [object Object] or an API's error."""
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


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns to repeat what it is asked.",
    hint="Check which column holds the answer, and name it with --map.",
    rows=False,
)
def echoed_prompts(data: Dataset) -> Iterator[Fault]:
    """Nearly every answer is a copy of its prompt. A few are normal, as in a set that corrects grammar."""
    sample = training_sample(data)
    endings = ([message.get("content") for message in example.messages[-2:]] for example in data.examples(sample))
    echoes = sum(len(texts) == 2 and bool(texts[0]) and texts[0] == texts[1] for texts in endings)
    if echoes >= max(_FEWEST_ECHOES, _ECHO_SHARE * len(sample)):
        yield Fault("echoed-prompts", "Nearly every answer is the same as its prompt.", file=data.place(sample[0])[0])


def visible_answer(content: str) -> str:
    return content.rpartition("</think>")[2].strip()
