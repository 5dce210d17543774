"""The rules about text that the script which made the data left unfinished."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.dataset import Dataset, training_sample
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.rules.residue import outside_code

_SLOT = r"\{(?:[A-Za-z][A-Za-z_]{2,29}|\{ ?[A-Za-z][A-Za-z_. ]{2,40}\})\}"
_LONE_SLOT = re.compile(rf"(?<![^ \n]){_SLOT}(?![^\s.,!?:'])")
# A prompt may show the form of its answer with slots, but these names stand for the prompt's own content.
_INPUTS = {"question", "query", "input", "instruction", "prompt", "context", "text", "document", "passage", "article"}
_CODE_LINE = re.compile(r"""^(?: {4}|\t)|[=<>$\\]|\w\(|\b[fr]?["']\{|\bf["']|;\s*$|\b(?:import|export|return) \{""")
_ABOUT_SLOTS = re.compile(r"(?i)template|placeholder|variable|format|f-string|jinja|mustache|handlebars")

_SENTENCE_END = re.compile(r"[a-z\d][.!?]\s+[A-Z]")
_OPEN_PROSE = re.compile(r"[A-Z][^|=<>{}\\]{40,}[a-z,]")
_FEWEST_CUT, _CUT_SHARE, _NEAR_THE_LIMIT = 8, 0.4, 0.7


def _slots(text: str) -> Iterator[str]:
    for line in outside_code(text).splitlines():
        if "{" in line and not _CODE_LINE.search(line):
            yield from _LONE_SLOT.findall(line)


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model learns to write the slot, or to answer without the text that belongs in it.",
    hint="Fill it in where the rows are made, or use --drop unfilled-slot. Ignore this if your program fills it later.",
    example=chat("Where is my lamp?", "Dear {customer_name}, it is on its way."),
    screen=rf"[\x00 \n]{_SLOT}",
)
def unfilled_slot(row: Row) -> Iterator[Fault]:
    """A template's slot outside code: one such as {name} in an answer, or one such as {question} in a prompt."""
    if row.example.kind is Kind.KTO and not row.example.record["label"]:
        return
    messages = row.example.messages
    texts = [str(message.get("content") or "") for message in messages]
    found = [
        (number, slot)
        for number, (message, text) in enumerate(zip(messages, texts, strict=True))
        if "{" in text and message["role"] in ("user", "assistant") and message.get("weight") != 0
        for slot in _slots(text)
        if message["role"] == "assistant" or slot.strip("{ }").lower() in _INPUTS
    ]
    # A slot that the row talks about, or that another message has too, is the row's subject.
    if not found or any(_ABOUT_SLOTS.search(_LONE_SLOT.sub("", text)) for text in texts):
        return
    for number, slot in dict.fromkeys(found):
        if sum(slot in text for text in texts) == 1:
            yield Fault("unfilled-slot", f"Message {number + 1} has a template's slot that was never filled in.")
            return


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns to stop in the middle of a sentence.",
    hint="Export or generate the answers again, with a higher limit on their length.",
    example=[chat(f"Lamp {n}?", f"It is in stock. We can send lamp {n} to you on Monday, or if you") for n in range(9)],
    rows=False,
)
def cut_answers(data: Dataset) -> Iterator[Fault]:
    """Many answers are prose that stops in the middle of a sentence, as under a limit on characters or tokens."""
    sample, lengths = training_sample(data), {}
    for row, example in zip(sample.tolist(), data.examples(sample), strict=True):
        text = str(example.messages[-1].get("content") or "").rstrip() if example.messages else ""
        if _OPEN_PROSE.fullmatch(text.rpartition("\n")[2]) and _SENTENCE_END.search(text):
            lengths[row] = len(text)
    # People leave out a last full stop too, but their texts are not all about as long as the longest.
    longest = max(lengths.values(), default=0)
    cut = [row for row, length in lengths.items() if length > _NEAR_THE_LIMIT * longest]
    if len(cut) >= max(_FEWEST_CUT, _CUT_SHARE * len(sample)):
        message = f"{len(cut)} of {len(sample)} sampled answers stop in mid-sentence, at up to {longest:,} characters."
        yield Fault("cut-answers", message).at(*data.place(cut[0]))
