"""Rules about a conversation's structure: roles, order, empty messages, fields and training marks."""

import re
from collections.abc import Iterator
from itertools import pairwise

from mlx_dataprep.errors import did_you_mean
from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.model.engine import THINK_TAG
from mlx_dataprep.records import PAIRED, REASONING_KEYS, Json, Kind, Message
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.rules.rewriting import map_messages
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.rules.shape import unused_columns

# Each known role, and the standard role that it counts as.
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "ipython": "tool"}
_STRICT_ROLES = ("system", "user", "assistant")
_FOREIGN_ROLES = ("human", "gpt", "bot", "model", "function", "function_call", "observation")
_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "weight", *REASONING_KEYS}
_FOREIGN_MARKS = ("loss_weight", "train", "training", "loss")
_WRITTEN_CALL = re.compile(r'(?:tool|function)[_ ▁]?call|<function|"(?:arguments|parameters)"|^Action:', re.I | re.M)
_CALL_OR_REASONING = re.compile(f"{THINK_TAG}|<tool_call>|<function")
CONVERT = Remedy.safe(type="auto")
CONVERT_HINT = f"Add {CONVERT} to convert it on the way."
_STRICT_HINT = "Remove the field, or --strict."
_QUESTION, _ANSWER = chat("Hi", "Hello")["messages"]


def has_call(message: Message) -> bool:
    """Whether a message calls a tool, in `tool_calls` or written out in its text."""
    return bool(message.get("tool_calls")) or bool(_WRITTEN_CALL.search(message.get("content") or ""))


@rule(
    Reads.STRUCTURE,
    Level.ERROR,
    harm="Templates skip such a message, raise, or print the role as it is.",
    hint="Correct the role, or use --drop unknown-role.",
    example={"messages": [{"role": "visitor", "content": "Hi"}, _ANSWER]},
)
def unknown_role(row: Row) -> Iterator[Fault]:
    """A role other than system, developer, user, assistant, tool and ipython."""
    known = _STRICT_ROLES if row.settings.strict else ROLES
    for role in dict.fromkeys(message["role"] for messages in row.conversations for message in messages):
        if role in ROLES and role not in known:
            yield Fault("unknown-role", f"--strict allows no {role} message.", "Remove --strict.")
        elif role not in known:
            fault = Fault("unknown-role", f"The role {quoted(role, 20)} is unknown.{did_you_mean(role, known)}")
            is_foreign = role.lower() in (*_FOREIGN_ROLES, *ROLES)
            yield fault.offering(CONVERT, hint=CONVERT_HINT) if is_foreign else fault


def _join_turns(row: Row) -> Iterator[Json]:
    """Join one speaker's consecutive turns with a blank line."""

    def joined(messages: list[Message]) -> list[Message]:
        runs: list[list[Message]] = []
        for message in messages:
            if runs and _can_join(runs[-1][-1], message):
                runs[-1].append(message)
            else:
                runs.append([message])
        return [_as_one(run) if len(run) > 1 else run[0] for run in runs]

    yield map_messages(row.example, row.settings, joined)


def _can_join(first: Message, second: Message) -> bool:
    def speaker(message: Message) -> tuple[object, ...]:
        weight = message.get("weight")
        return message["role"], message.get("name"), message["role"] == "assistant" if weight is None else weight

    def is_prose(message: Message) -> bool:
        content, extras = message.get("content"), ("tool_calls", "function_call", *REASONING_KEYS)
        if ROLES.get(message["role"]) == "tool" or not isinstance(content, str) or any(map(message.get, extras)):
            return False
        return message["role"] != "assistant" or not _CALL_OR_REASONING.search(content)

    same_marks = all(first.get(key) == second.get(key) for key in _FOREIGN_MARKS)
    return speaker(first) == speaker(second) and same_marks and is_prose(first) and is_prose(second)


def _as_one(run: list[Message]) -> Message:
    """Of a field that several of the messages have, the first value stays."""
    merged: Message = {}
    for message in run:
        merged |= {key: value for key, value in message.items() if key not in merged}
    return merged | {"content": "\n\n".join(message["content"] for message in run if message["content"].strip())}


def _trim_after_last_answer(row: Row) -> Iterator[Json]:
    def trimmed(messages: list[Message]) -> list[Message]:
        answers = [end for end, message in enumerate(messages, 1) if message["role"] == "assistant"]
        return messages[: answers[-1]] if answers else messages

    record, features = row.example.record, row.settings.features
    keys = (features.chat,) if row.example.kind is Kind.CHAT else ("chosen", "rejected", "completion")
    yield record | {
        key: trimmed(record[key])
        for key in keys
        if isinstance(record.get(key), list) and key in features.keys_of(row.example.kind)
    }


def _with_known_roles(row: Row) -> list[list[Message]]:
    """The conversations whose order can be judged."""
    known = _STRICT_ROLES if row.settings.strict else ROLES
    return [messages for messages in row.conversations if all(message["role"] in known for message in messages)]


@rule(
    Reads.STRUCTURE,
    Level.ERROR,
    harm="Some templates raise. With the others the model learns conversations that it will never meet.",
    hint="Join one speaker's turns with --fix role-order, or use --drop role-order.",
    fix=_join_turns,
    fix_is_safe=True,
    example={"messages": [_QUESTION, _QUESTION, _ANSWER]},
)
def role_order(row: Row) -> Iterator[Fault]:
    """Turns out of order: one role twice running, a late system message, or a tool result without a call."""
    for messages in _with_known_roles(row):
        yield from _order_faults(messages, row.settings.strict)


def _order_faults(messages: list[Message], strict: bool) -> Iterator[Fault]:
    roles = [ROLES[message["role"]] for message in messages]
    for number, (before, role) in enumerate(pairwise([None, *roles]), 1):
        if (
            role == "system"
            and before
            and messages[number - 1]["role"] == "developer"
            and set(roles[:number]) == {role}
        ):
            continue
        if role == "system" and before:
            yield Fault("role-order", f"Message {number} is a system message, which belongs first.")
        elif role == "assistant" and before in (None, "system") and "user" not in roles[:number]:
            yield Fault("role-order", f"Message {number} is an answer with no question before it.")
        elif role == before != "tool":
            yield Fault("role-order", f"Messages {number - 1} and {number} are both the {role}'s.")
        elif role == "tool" and before != "tool" and (before != "assistant" or not has_call(messages[number - 2])):
            yield Fault("role-order", f"Message {number} is a tool result with no call before it.")
        elif role == "user" and before == "tool":
            yield Fault("role-order", f"Message {number} is the user's, straight after a tool result.", soft=not strict)


@rule(
    Reads.STRUCTURE,
    Level.ERROR,
    harm="With --mask-prompt the last message is the one trained, so the model learns to write questions.",
    hint="Trim what follows the last answer with --fix no-final-answer, or use --drop no-final-answer.",
    fix=_trim_after_last_answer,
    fix_is_safe=True,
    example=chat("Hi", "Hello", "Thanks!"),
)
def no_final_answer(row: Row) -> Iterator[Fault]:
    """A conversation that does not end with the assistant."""
    for messages in _with_known_roles(row):
        if (role := ROLES[messages[-1]["role"]]) != "assistant":
            yield Fault("no-final-answer", f"The last message is the {role}'s, not the assistant's.")


@rule(
    Reads.STRUCTURE,
    Level.ERROR,
    harm="Null can crash the template, and a blank answer teaches the model to say nothing.",
    hint="Fill it in, or use --drop empty-content.",
    example=chat("Hi", " "),
)
def empty_content(row: Row) -> Iterator[Fault]:
    """A message or text that is missing, null or blank."""
    if row.example.segments and not row.example.text.strip():
        yield Fault("empty-content", "The text is blank.")
    for messages in row.conversations:
        for number, message in enumerate(messages, 1):
            content = message.get("content")
            if message.get("tool_calls") and not row.settings.strict:
                continue
            if content is None:
                state = "null" if "content" in message else "no"
                yield Fault("empty-content", f"Message {number} has {state} content.")
            elif isinstance(content, str) and not content.strip() and ROLES.get(message["role"]) != "tool":
                yield Fault("empty-content", f"Message {number} is blank.")


@rule(
    Reads.STRUCTURE,
    Level.FATAL,
    harm="mlx_lm.lora trains on text alone.",
    hint="Train on it with mlx-vlm, or leave it out with --drop unsupported-media.",
    example=chat("What is in <image>?", "A cat.") | {"images": ["cat.png"]},
)
def unsupported_media(row: Row) -> Iterator[Fault]:
    """A row with an image, audio or video."""
    example = row.example
    media = next((key for key in ("images", "image", "audios", "audio", "videos") if example.record.get(key)), None)
    if media and example.kind is Kind.CHAT and f"<{media.rstrip('s')}>" in str(example.messages):
        yield Fault("unsupported-media", f"The messages refer to the row's {media!r}.")


@rule(
    Reads.STRUCTURE,
    Level.HARMLESS,
    harm="If it holds a system prompt or part of the answer, that text is never trained.",
    hint="Ignore this for metadata. Otherwise move the text into a message.",
    example=chat("Hi", "Hello") | {"note": "Be brief."},
)
def unknown_field(row: Row) -> Iterator[Fault]:
    """A field that mlx-lm does not read. It is kept."""
    settings, strict = row.settings, row.settings.strict
    known = (settings.features.chat,) if strict else (*settings.features.keys_of(row.example.kind), settings.group_by)
    unknown = [key for key in row.example.record if key not in known]
    if unknown and not (strict or settings.refuses_unknown_fields or "unused-field" in settings.skipped):
        reported = unused_columns(row)
        unknown = [key for key in unknown if key not in reported]
    if names := _listed(unknown):
        message = f"--strict allows no {names}." if strict else f"mlx-lm does not read {names}."
        yield Fault("unknown-field", message, _STRICT_HINT * strict)
    fields = {"role", "content"} if strict else _FIELDS
    for messages in row.conversations:
        if names := _listed([key for message in messages for key in message if key not in fields]):
            unread = f"A message has {names}, which templates do not usually read."
            yield Fault(
                "unknown-field",
                f"--strict allows no {names} in a message." if strict else unread,
                _STRICT_HINT * strict,
            )


def _listed(keys: list[str]) -> str:
    return ", ".join(map(quoted, list(dict.fromkeys(keys))[:6])) if keys else ""


@rule(
    Reads.STRUCTURE,
    Level.ERROR,
    harm="mlx_lm.lora ignores such marks, and trains on what was meant to be left out.",
    hint="Use {}, which honours the marks.",
    example={"messages": [_QUESTION, _ANSWER | {"weight": 0}, _QUESTION, _ANSWER]},
    remedies=(Remedy.safe(train_on="assistant"),),
)
def ignored_weight(row: Row) -> Iterator[Fault]:
    """A message weight or segment label under the stock mask."""
    if row.example.kind is Kind.SEGMENTS and not row.settings.train_on:
        yield Fault("ignored-weight", "The stock mask has no use for a segment's label.")
    for messages in row.conversations if row.example.kind not in PAIRED else ():  # pairs always have an exact mask
        yield from _mark_faults(messages, row.settings)


def _mark_faults(messages: list[Message], settings: RowSettings) -> Iterator[Fault]:
    for number, message in enumerate(messages, 1):
        is_answer = message["role"] == "assistant"
        if key := next((key for key in _FOREIGN_MARKS if is_answer and message.get(key) == 0), None):
            fault = Fault("ignored-weight", f"The {key!r} mark on message {number} would be ignored.")
            if key == "loss_weight":
                yield fault.offering(Remedy.safe(type="auto", train_on="assistant"), hint="Use {}, which honours it.")
            else:
                yield fault._replace(hint='Write the mark as "weight": 0, and use --train-on assistant.')
            return
        weight = message.get("weight")
        # With a row for each turn, an answer of weight 0 gets no row and is masked in the later ones.
        is_skipped = weight == 0 and settings.turns_expanded and settings.mask_prompt and number < len(messages)
        restates = is_skipped or (weight == is_answer and (is_answer or settings.mask_prompt))
        if weight is not None and not restates and not settings.train_on:
            yield Fault("ignored-weight", f"Message {number} has weight {weight:g}, which the stock mask ignores.")
            return
