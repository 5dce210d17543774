"""Writes Ollama's Modelfile.

Ollama's templates are in Go's language, not Jinja. So the run's template is rendered around marks, and the text
between the marks becomes a Go template. That is kept only if it gives the run's prompts for other plain chats too.
"""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.records import Message
from mlx_dataprep.shipping.chat import ChatSetup

_MARK = "Zq7"


class _Frame(NamedTuple):
    """The template's own text around the messages of a plain chat."""

    start: str
    # One of these two goes before the first question, or before the last if `is_system_late`.
    around_system: tuple[str, str]
    without_system: str
    is_system_late: bool
    around_answer: tuple[str, str]
    prompt: str

    def render(self, messages: list[Message]) -> str:
        system = messages[0]["content"].join(self.around_system) if messages[0]["role"] == "system" else None
        turns = [
            message["content"].join(self.around_answer) if message["role"] == "assistant" else message["content"]
            for message in messages[bool(system) :]
        ]
        turns.insert(-1 if self.is_system_late else 0, system or self.without_system)
        return self.start + "".join(turns) + self.prompt

    def in_go(self) -> str:
        """The same as `render`."""
        system = "{{- if $.System }}" + "{{ $.System }}".join(map(_quoted, self.around_system))
        system += "\n{{- else }}" + _quoted(self.without_system) + "{{ end }}"
        late = "{{- if eq (len (slice $.Messages $index)) 1 }}" + system + "{{ end }}"
        lines = [
            _quoted(self.start) + ("" if self.is_system_late else system),
            "{{- range $index, $_ := .Messages }}",
            '{{- if eq .Role "user" }}' + (late if self.is_system_late else "") + "{{ .Content }}",
            '{{- else if eq .Role "assistant" }}' + "{{ .Content }}".join(map(_quoted, self.around_answer)),
            "{{- end }}",
            "{{- end }}" + _quoted(self.prompt),
        ]
        return "\n".join(lines)


def _quoted(text: str) -> str:
    """Quoting keeps a text's spaces and braces from meaning anything."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


def go_template(chat: ChatSetup, *, adds_start: bool) -> str | None:
    """The template for plain chats, or None if it has no such form. With `adds_start`, Ollama adds the start token."""
    start_token = (chat.engine.tokenizer.bos_token or "") if adds_start else ""

    def messages_of(*roles: str) -> list[Message]:
        return [{"role": role, "content": f"{_MARK}{role}{number}x"} for number, role in enumerate(roles)]

    def render(messages: list[Message]) -> str:
        return chat.engine.render(chat.as_trained(messages), None, prompt=True).removeprefix(start_token)

    def pieces(*roles: str) -> list[str]:
        return re.split(rf"{_MARK}[a-z]+\dx", render(messages_of(*roles)))

    with suppress(RenderError, ValueError):
        opening, prompt = pieces("user")
        first, before_answer, after_answer, _, _, _ = pieces("user", "assistant", "user", "assistant", "user")
        chats = [messages_of("user"), messages_of("user", "assistant", "user", "assistant", "user")]
        before_system, after_system = opening, "\n\n"  # for a template that takes no system message
        with suppress(RenderError):
            before_system, after_system, _ = pieces("system", "user")
            chats += [[*messages_of("system"), *each] for each in chats]
        answer = (before_answer, after_answer)
        for start, is_late in (("", False), (first, True)):
            system = (before_system.removeprefix(start), after_system)
            frame = _Frame(start, system, opening.removeprefix(start), is_late, answer, prompt)
            if all(frame.render(each) == render(each) for each in chats):
                return frame.in_go()
    return None


def modelfile(model: str, chat: ChatSetup, template: str | None, context: int) -> str:
    """`model` is the GGUF file's name, beside the Modelfile."""
    lines = [f"FROM ./{model}"]
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    # A Modelfile has no way to escape quotes. The template holds the system prompt too.
    if chat.system and '"""' not in chat.system and not chat.system.endswith('"'):
        lines.append(f'SYSTEM """{chat.system}"""')
    lines += [f'PARAMETER stop "{text}"' for text in chat.stops if not re.search(r'["\n]', text)]
    # Ollama's default context would cut longer prompts silently.
    lines += [f"PARAMETER num_ctx {context}"] if context > 4096 else []
    return "\n".join(lines) + "\n"
