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

    before_system: str
    after_system: str
    without_system: str
    before_answer: str
    after_answer: str
    prompt: str

    def render(self, messages: list[Message]) -> str:
        text = self.without_system
        for message in messages:
            if message["role"] == "system":
                text = self.before_system + message["content"] + self.after_system
            elif message["role"] == "user":
                text += message["content"]
            else:
                text += self.before_answer + message["content"] + self.after_answer
        return text + self.prompt

    def in_go(self) -> str:
        """The same as `render`. Quoting the pieces keeps their spaces and braces from meaning anything."""
        quoted = _Frame(*(f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in self))
        return (
            f"{{{{- if .System }}}}{quoted.before_system}{{{{ .System }}}}{quoted.after_system}\n"
            f"{{{{- else }}}}{quoted.without_system}{{{{ end }}}}\n"
            "{{- range .Messages }}\n"
            '{{- if eq .Role "user" }}{{ .Content }}\n'
            f'{{{{- else if eq .Role "assistant" }}}}{quoted.before_answer}{{{{ .Content }}}}{quoted.after_answer}\n'
            "{{- end }}\n"
            f"{{{{- end }}}}{quoted.prompt}"
        )


def go_template(chat: ChatSetup, *, adds_start: bool) -> str | None:
    """The template for plain chats, or None if it has no such form. With `adds_start`, Ollama adds the start token."""
    start = (chat.engine.tokenizer.bos_token or "") if adds_start else ""

    def render(*roles: str) -> tuple[list[Message], str]:
        messages = [{"role": role, "content": f"{_MARK}{role}{number}x"} for number, role in enumerate(roles)]
        return messages, chat.engine.render(chat.as_trained(messages), None, prompt=True).removeprefix(start)

    def pieces(*roles: str) -> list[str]:
        return re.split(rf"{_MARK}[a-z]+\dx", render(*roles)[1])

    with suppress(RenderError, ValueError):
        without_system, before_answer, after_answer, prompt = pieces("user", "assistant", "user")
        chats = [("user",), ("user", "assistant", "user", "assistant", "user")]
        before_system, after_system = without_system, "\n\n"  # for a template that takes no system message
        with suppress(RenderError):
            before_system, after_system, _ = pieces("system", "user")
            chats += [("system", *roles) for roles in chats]
        frame = _Frame(before_system, after_system, without_system, before_answer, after_answer, prompt)
        if all(frame.render(messages) == text for messages, text in (render(*roles) for roles in chats)):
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
