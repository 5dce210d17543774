"""Preference pairs and KTO rows, as mlx-lm-lora loads them: strings for a single turn, and else message lists."""

from mlx_dataprep.formats.conversations import (
    alternating,
    dialogue_turns,
    history,
    is_dialogue,
    is_open_dialogue,
    label_of,
    with_system,
)
from mlx_dataprep.formats.fields import Fields, Unconvertible, as_switch
from mlx_dataprep.formats.instructions import as_messages, formatted, request_text
from mlx_dataprep.formats.names import MESSAGES, QUESTION, REQUEST, SYSTEM
from mlx_dataprep.formats.tools import tools_of
from mlx_dataprep.records import Json, Message

CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected", "non_preferred_output")
LABEL = ("label", "kto_tag")
_COMPLETION = ("completion", "output", "response", "answer")


def is_preference(fields: Fields) -> bool:
    return fields.has(*CHOSEN) and fields.has(*REJECTED)


def is_kto(fields: Fields) -> bool:
    # Many supervised sets have a 0 or 1 as `label`, which says nothing about the answer's quality.
    label = fields.get(*LABEL)
    stated = str(label).lower() in ("true", "false") or "label" in fields.reading.mapping or fields.has("kto_tag")
    return stated and as_switch(label) is not None and fields.has(*MESSAGES, "completion", "output", "response")


def is_ranked(fields: Fields) -> bool:
    return fields.has("prompt") and "'rank'" in str(fields.get("answers"))


def _answer(fields: Fields, *names: str) -> list[Message]:
    value, name = fields.need(*names), names[0]
    if isinstance(value, str):
        if is_dialogue(value) and not fields.has(*MESSAGES, *QUESTION):
            return alternating(fields, dialogue_turns(value))
        value = formatted(fields, f"{name}_format", value, **{name: value})
    messages = as_messages(fields, value, "assistant", name)
    if not messages or messages[-1]["role"] != "assistant":
        raise Unconvertible(f"{name!r} does not end with an answer by the assistant.", rule="no-final-answer")
    return messages


def _prompt(fields: Fields) -> list[Message]:
    """The prompt's messages. A message list wins over a `prompt` string, unless the user mapped `prompt`."""
    value = fields.get(*MESSAGES)
    if "prompt" in fields.reading.mapping or value is None or (not isinstance(value, list) and fields.has(*QUESTION)):
        value = fields.get(*REQUEST)
        value = value if isinstance(value, list | dict) else request_text(fields)
    if is_open_dialogue(value) and "prompt_format" not in fields.reading.options:
        return history(fields) + alternating(fields, dialogue_turns(value)[:-1])
    if isinstance(value, str):
        value = formatted(fields, "prompt_format", value, prompt=value, system=fields.optional_text(*SYSTEM))
    return history(fields) + as_messages(fields, value, "user", "prompt")


def _split(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split after the user's last turn, into prompt and answer."""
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
    """Nectar's ranked answers: rank 1 is chosen and rank 2 rejected."""
    answers = [fields.child(item, "answers") for item in fields.items("answers")]
    if len(answers) < 2 or not all(isinstance(answer.get("rank"), int | float) for answer in answers):
        raise Unconvertible("'answers' needs at least two items, each with a number as its rank.")
    answers.sort(key=lambda answer: answer.get("rank"))
    chosen, rejected = (as_messages(fields, answer.text("answer"), "assistant", "answer") for answer in answers[:2])
    return _row(fields, _prompt(fields), chosen=chosen, rejected=rejected)


def kto(fields: Fields) -> Json:
    whole = fields.has(*MESSAGES) and not fields.has(*_COMPLETION)
    prompt, completion = _split(_answer(fields, *(MESSAGES if whole else _COMPLETION)))
    return _row(fields, prompt or _prompt(fields), completion=completion) | {"label": label_of(fields, *LABEL)}


def preference_or_kto(fields: Fields) -> Json:
    """Axolotl uses names such as chatml.intel for both, and tells them apart by `rl:`."""
    rl = fields.reading.options.get("rl")
    labelled = rl == "kto" if rl else fields.has(*LABEL) and not fields.has(*CHOSEN, *REJECTED)
    return kto(fields) if labelled else preference(fields)
