"""Preference pairs and KTO rows, as mlx-lm-lora loads them: plain strings wherever those say everything."""

from mlx_dataprep.formats.conversations import (
    MESSAGES,
    QUESTION,
    REQUEST,
    SYSTEM,
    history,
    is_open_transcript,
    is_transcript,
    label_of,
    taking_turns,
    transcript,
    with_system,
)
from mlx_dataprep.formats.fields import Fields, Unconvertible
from mlx_dataprep.formats.instructions import formatted, request_text, side
from mlx_dataprep.formats.tools import tools_of
from mlx_dataprep.records import Json, Message

CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected", "non_preferred_output")
LABEL = ("label", "kto_tag")
_COMPLETION = ("completion", "output", "response", "answer")


def _answer(fields: Fields, *names: str) -> list[Message]:
    value, name = fields.need(*names), names[0]
    if isinstance(value, str):
        if is_transcript(value) and not fields.has(*MESSAGES, *QUESTION):
            return taking_turns(fields, transcript(value))
        value = formatted(fields, f"{name}_format", value, **{name: value})
    messages = side(fields, value, "assistant", name)
    if not messages or messages[-1]["role"] != "assistant":
        raise Unconvertible(f"{name!r} does not end with an answer by the assistant.", rule="no-final-answer")
    return messages


def _prompt(fields: Fields) -> list[Message]:
    """Messages say more than the `prompt` string that often stands beside them, unless that is the one mapped."""
    value = fields.get(*MESSAGES)
    if "prompt" in fields.reading.mapping or value is None or (not isinstance(value, list) and fields.has(*QUESTION)):
        value = fields.get(*REQUEST)
        value = value if isinstance(value, list | dict) else request_text(fields)
    if is_open_transcript(value) and "prompt_format" not in fields.reading.options:
        return history(fields) + taking_turns(fields, transcript(value)[:-1])
    if isinstance(value, str):
        value = formatted(fields, "prompt_format", value, prompt=value, system=fields.optional_text(*SYSTEM))
    return history(fields) + side(fields, value, "user", "prompt")


def _split(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """What is said up to the user's last turn, and the answer to it."""
    end = max((n for n, message in enumerate(messages, 1) if message["role"] == "user"), default=0)
    return messages[:end], messages[end:]


def _row(fields: Fields, prompt: list[Message], **answers: list[Message]) -> Json:
    in_prompt = "{system}" in fields.reading.options.get("prompt_format", "")
    prompt, tools = with_system(fields, prompt, "" if in_prompt else None), tools_of(fields)
    plain = all(len(message) == 2 for part in (prompt, *answers.values()) for message in part)
    roles = [message["role"] for message in prompt]
    if tools or not plain or roles not in (["user"], ["system", "user"]) or max(map(len, answers.values())) > 1:
        return {"prompt": prompt, **answers, **tools}
    system = {"system": prompt[0]["content"]} if len(prompt) == 2 else {}
    return {**system, "prompt": prompt[-1]["content"], **{name: part[0]["content"] for name, part in answers.items()}}


def preference(fields: Fields) -> Json:
    fields.lift("input")  # OpenAI's pairs keep their messages and tools there
    prompt, chosen = _split(_answer(fields, *CHOSEN))
    other_prompt, rejected = _split(_answer(fields, *REJECTED))
    if prompt and other_prompt and prompt != other_prompt:
        raise Unconvertible(
            "'chosen' and 'rejected' answer different prompts.", "A pair may differ only after the user's last turn."
        )
    prompt = prompt or other_prompt or _prompt(fields)
    if prompt[-len(chosen) :] == chosen:  # some sets repeat the chosen conversation as `messages`
        prompt = prompt[: -len(chosen)]
    return _row(fields, prompt, chosen=chosen, rejected=rejected)


def ranked(fields: Fields) -> Json:
    """Nectar's answers, of which rank 1 is the best. The best is chosen over the second best."""
    answers = [fields.child(item, "answers") for item in fields.items("answers")]
    if len(answers) < 2 or not all(isinstance(answer.get("rank"), int | float) for answer in answers):
        raise Unconvertible("'answers' needs at least two items, each with a number as its rank.")
    answers.sort(key=lambda answer: answer.get("rank"))
    chosen, rejected = (side(fields, answer.text("answer"), "assistant", "answer") for answer in answers[:2])
    return _row(fields, _prompt(fields), chosen=chosen, rejected=rejected)


def kto(fields: Fields) -> Json:
    whole = fields.has(*MESSAGES) and not fields.has(*_COMPLETION)
    prompt, completion = _split(_answer(fields, *(MESSAGES if whole else _COMPLETION)))
    return _row(fields, prompt or _prompt(fields), completion=completion) | {"label": label_of(fields, *LABEL)}


def preference_or_kto(fields: Fields) -> Json:
    """Axolotl gives both the same names, such as chatml.intel, and tells them apart by `rl:`."""
    rl = fields.reading.options.get("rl")
    labelled = rl == "kto" if rl else fields.has(*LABEL) and not fields.has(*CHOSEN, *REJECTED)
    return kto(fields) if labelled else preference(fields)
