"""The rule about conversations that were written out as text rows, for a model that has a chat template."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.model.values import shared_length
from mlx_dataprep.records import Json, Kind, Message
from mlx_dataprep.rules import template_probes as probes
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, rule
from mlx_dataprep.rules.template_probes import ANSWER, NEXT_ANSWER, NEXT_QUESTION, QUESTION, SYSTEM, per_engine, turn

_WORDS = {
    "system": "system",
    "user": "q|question|user|human|instruction|prompt|input|customer|problem|问|问题|用户",
    "assistant": "a|answer|assistant|model|ai|bot|chatbot|gpt|agent|response|output|completion|solution"
    "|答|回答|答案|助手",
}
_ANY_WORD = "|".join(_WORDS.values())
_SPEAKER = "system|user|human|assistant|model|chatbot"
# What looks like a control token, whether or not this model has it.
_TOKEN = r"<[|｜][\w▁]{1,24}[|｜]?>|<[\w▁]{1,24}\|>|</?s>|<[be]os>|<(?:start|end)_of_turn>"
_MARKED = re.compile(
    rf"(?i)(?:{_TOKEN}) ?({_SPEAKER})\b(?:<\|(?:end_header_id|header_end|im_sep|im_middle|end_of_role)\|>|:)?"
    rf"|<[|｜]({_SPEAKER})(?:_token)?[|｜]>|(\[/?INST\])"
)
_LABELLED = re.compile(
    rf"(?im)(?:^[ \t]*|(?<=\s)(?=###))(?:#{{2,4}} ?|\*\*)?({_ANY_WORD})(?:\*\*)? ?[:：](?:\*\*)?"
    r"|(?<=[.?!？。] )(?-i:(A|Answer|Assistant|ASSISTANT)):"
)
_ALPACA_PREAMBLE = re.compile(r"Below is an instruction[^\n]*completes the request\.")
_OPTIONS = re.compile(r"(?m)(?:^| )B[:.)] ")  # A: is then the first of several choices
_LONGEST_PREAMBLE = 2000
_UNCERTAIN = 'Write it as {"messages": [...]}, or use --drop untemplated-chat.'


class _Markup(NamedTuple):
    """The text with which a template always opens a question, leads over to the answer, and ends that."""

    question: str
    answer: str
    end: str


def _shared_start(texts: list[str]) -> str:
    return min((texts[0][: shared_length(texts[0], text)] for text in texts), key=len, default="")


@per_engine
def _markup(engine: Engine) -> _Markup | None:
    first = [turn("user", QUESTION), turn("assistant", ANSWER)]
    text = probes.rendered(engine, [*first, turn("user", NEXT_QUESTION), turn("assistant", NEXT_ANSWER)])
    parts = re.split(f"{QUESTION}|{ANSWER}|{NEXT_QUESTION}|{NEXT_ANSWER}", text)
    if len(parts) != 5:
        return None
    before = [parts[0], parts[2], probes.rendered(engine, [turn("system", SYSTEM), *first]).partition(QUESTION)[0]]
    question = _shared_start([each[::-1] for each in before if each and SYSTEM not in each[-12:]])[::-1]
    answer = engine.info.think_pattern.split(_shared_start([parts[1], parts[3]]))[0]
    return _Markup(question.lstrip(), answer, _shared_start([parts[2], parts[4]]).strip())


def _follows_template(text: str, engine: Engine) -> bool:
    """Whether the text was formatted with this model's own template. The trainer adds a missing end token itself."""
    if not (markup := _markup(engine)) or markup.question not in text or markup.answer not in text:
        return False
    _, *answers = text.split(markup.answer)
    ends_itself = engine.info.stops.get(markup.end) == engine.info.eos_id
    return all(
        markup.end in answer or engine.info.stop_pattern.search(answer)
        for answer in answers[: -1 if ends_itself else None]
    )


def _role_of(header: re.Match[str]) -> str:
    word = header[header.lastindex or 0].lower()
    found = (role for role, words in _WORDS.items() if word in words.split("|"))
    return next(found, "user" if word == "[inst]" else "assistant")


def _turns(text: str, headers: list[re.Match[str]]) -> list[Message]:
    """The turns that the headers mark. Alpaca's input joins its instruction.

    A preamble is the system message where the labels name speakers, and else the first question's context.
    """
    ends = [header.start() for header in headers[1:]] + [len(text)]
    turns: list[Message] = []
    for header, end in zip(headers, ends, strict=True):
        content = re.sub(rf"(?:\s*(?:{_TOKEN}))+\Z", "", text[header.end() : end].strip())
        if turns and turns[-1]["role"] == "user" and header[header.lastindex or 0].lower() == "input":
            turns[-1]["content"] = f"{turns[-1]['content']}\n\n{content}".strip()
        else:
            turns.append(turn(_role_of(header), content))
    preamble = re.sub(_TOKEN, "", text[: headers[0].start()]).strip()
    if system := re.match(r"(?s)<<SYS>>(.*?)<</SYS>>(.*)", turns[0]["content"]):
        turns[:1] = [turn("system", system[1].strip()), turn(turns[0]["role"], system[2].strip())]
    if not preamble or _ALPACA_PREAMBLE.fullmatch(preamble):
        return turns
    if headers[0].re is _MARKED or re.search(f"(?i){_SPEAKER}", headers[0][0]):
        return [turn("system", preamble), *turns]
    return [turn(turns[0]["role"], f"{preamble}\n{headers[0][0].strip()} {turns[0]['content']}"), *turns[1:]]


def _is_certain(turns: list[Message]) -> bool:
    """Whether the turns alternate from a question to an answer, and hold nothing but words."""
    roles = [each["role"] for each in turns[turns[0]["role"] == "system" :]]
    is_clean = all(each["content"] and not re.search(rf"{_TOKEN}|<</?SYS>>", each["content"]) for each in turns)
    return is_clean and bool(roles) and roles == ["user", "assistant"] * (len(roles) // 2)


def _written_chat(row: Row) -> tuple[str, list[Message] | None] | None:
    """What the text is, and its messages if they are certain."""
    assert row.engine
    text = row.example.text
    if row.example.kind is not Kind.TEXT or not row.engine.info.has_template or _follows_template(text, row.engine):
        return None
    if headers := list(_MARKED.finditer(text)):
        what = "a conversation in markup that differs from this model's template"
        if len(re.sub(_TOKEN, "", text[: headers[0].start()])) > _LONGEST_PREAMBLE or f"`{headers[0][0]}" in text:
            return None
    else:
        what, headers = "a question and its answer, without this model's template", list(_LABELLED.finditer(text))
        roles = " ".join(map(_role_of, headers))
        if "user assistant" not in roles or headers[0].start() > _LONGEST_PREAMBLE:
            return None
        if _role_of(headers[-1]) == "assistant" and _OPTIONS.search(text, headers[-1].end()):
            return None
    turns = _turns(text, headers)
    return what, turns if _is_certain(turns) else None


def _as_messages(row: Row) -> Iterator[Json]:
    if (found := _written_chat(row)) and found[1]:
        features = row.settings.features
        yield {features.chat: found[1]} | {
            key: value for key, value in row.example.record.items() if key != features.text
        }


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model is later prompted through its own template, which these rows never show it. It may not stop.",
    hint="Use --fix untemplated-chat to make messages of it. Ignore this if you will prompt in just this form.",
    example={"text": "Q: What is the capital of Peru?\nA: Lima."},
    needs_model=True,
    screen=rf"(?i:(?:\n[ \t]*|[.?!？。] |### ?)(?:#+ ?|\*\*)?(?:{_WORDS['assistant']})(?:\*\*)? ?[:：]"
    rf"|[>|｜] ?(?:{_SPEAKER})|\[/?INST\])",
    fix=_as_messages,
    fix_only_if_named=True,
)
def untemplated_chat(row: Row) -> Iterator[Fault]:
    """For a chat model, a text row that is a question and its answer, or a hand-made and wrong copy of a template."""
    if found := _written_chat(row):
        yield Fault("untemplated-chat", f"The text is {found[0]}.", "" if found[1] else _UNCERTAIN)
