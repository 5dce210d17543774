"""How the run turned a chat into a prompt, in a form that other runtimes follow without being told.

Runtimes agree on the chat template alone: few let a model's files set a template argument or a system prompt. So those
are written into the template, as a few lines in front of it.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_dataprep.model.chat_template import TEMPLATE_FILE, stop_tokens, turn_ends
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.records import Example, Json, Message
from mlx_dataprep.shipping.checkpoint import write_json

_QUESTION = [{"role": "user", "content": "a"}]
_OTHER_FILES = ("*processor*.json", "LICEN[CS]E*", "NOTICE*")
_NOT_COPIED = ("config.json", "chat_template.json", TEMPLATE_FILE)


@dataclass(frozen=True)
class ChatSetup:
    engine: ReferenceEngine  # the run's own tokenizer, template and arguments
    templates: dict[str, str]  # to ship, by name; empty if the model has none in Jinja
    system: str | None  # for a chat that brings none
    stops: dict[str, int]  # the one that ends an answer first
    is_chat: bool  # False if the run trained on plain text

    @classmethod
    def of(cls, engine: ReferenceEngine, system: str | None, *, is_chat: bool) -> "ChatSetup":
        lines = "".join(line + "\n" for line in _opening_lines(engine, system))
        templates = {name: lines + source for name, source in engine.templates.items()}
        stops = (turn_ends(engine.tokenizer) if is_chat else {}) | stop_tokens(engine.tokenizer)
        return cls(engine, templates, system, stops, is_chat)

    def as_sent(self, messages: list[Message]) -> list[Message]:
        """A row's messages as a user would send them: without the system prompt that the template now supplies."""
        return messages[1:] if messages[:1] == [{"role": "system", "content": self.system}] else messages

    def as_trained(self, messages: list[Message]) -> list[Message]:
        lacks_one = self.system and messages[0]["role"] != "system"
        return [{"role": "system", "content": self.system}, *messages] if lacks_one else messages

    @property
    def opening(self) -> list[int]:
        """The tokens of a short prompt. Empty if the template refuses it."""
        with suppress(RenderError):
            return self.engine.tokenize(self.as_trained(_QUESTION), None, prompt=True)
        return []

    def reads(self, variable: str) -> bool:
        return variable in (self.engine.info.variables or ())

    def write(self, folder: Path, *sources: ModelFiles) -> None:
        """Copy the tokenizer's files, a later source's over an earlier one's, and set the template and stop tokens."""
        for source in sources:
            others = (path.name for pattern in _OTHER_FILES for path in source.folder.glob(pattern) if path.is_file())
            for name in {*source.hashes, *others}.difference(_NOT_COPIED):
                # The folder may be uploaded, so a file such as token.txt stays behind.
                if "/" not in name and name.startswith("token") == name.startswith("tokeniz"):
                    shutil.copyfile(source.folder / name, folder / name)
        written = ModelFiles(str(folder), None, folder)
        write_json(folder / "generation_config.json", self.with_stops(written.read_json("generation_config.json")))
        end = self._end_token()
        if end and (special := written.read_json("special_tokens_map.json")):
            write_json(folder / "special_tokens_map.json", special | end)
        config = written.read_json("tokenizer_config.json") | end
        if self.templates.keys() == {"default"}:
            config["chat_template"] = self.templates["default"]  # older runtimes look only here
            (folder / TEMPLATE_FILE).write_bytes(self.templates["default"].encode())
        elif self.templates:
            config["chat_template"] = [{"name": name, "template": text} for name, text in self.templates.items()]
        if self.templates:
            config.pop("chat_template_type", None)  # mlx-lm would prefer that template in Python
        write_json(folder / "tokenizer_config.json", config)

    def with_stops(self, config: Json) -> Json:
        """`config.json` or `generation_config.json` with the run's stop tokens."""
        ids = list(self.stops.values())
        return config | {"eos_token_id": ids[0] if len(ids) == 1 else ids} if ids else config

    def _end_token(self) -> Json:
        """Some runtimes stop only at the tokenizer's end token. It must stay if the template prints it."""
        if self.is_chat and self.stops and not self.reads("eos_token"):
            text, id = next(iter(self.stops.items()))
            if id != self.engine.info.eos_id:
                return {"eos_token": text}
        return {}


def shared_system(examples: Iterable[Example]) -> str | None:
    """The system prompt with which all of several rows begin, if there is one."""
    shared, count = None, 0
    for count, example in enumerate(examples, 1):
        match example.messages:
            case [{"role": "system", "content": str(text)}, *_] if count == 1 or text == shared:
                shared = text
            case _:
                return None
    return shared if count > 1 else None


def _opening_lines(engine: ReferenceEngine, system: str | None) -> Iterator[str]:
    # These are set whatever the caller passes, since mlx-lm and llama.cpp pass enable_thinking on their own.
    for name, value in engine.template_arguments.items():
        yield f"{{%- set {name} = {_literal(value)} %}}"
    if "enable_thinking" not in engine.template_arguments and _thinking_default_matters(engine):
        if engine.tokenizer.has_thinking:
            yield "{%- if enable_thinking is not defined %}{%- set enable_thinking = true %}{%- endif %}"
        else:
            yield "{%- set enable_thinking = false %}"
    if system:
        yield "{%- if messages[0]['role'] != 'system' %}"
        yield f"{{%- set messages = {_literal([{'role': 'system', 'content': system}])} + messages %}}"
        yield "{%- endif %}"


def _thinking_default_matters(engine: ReferenceEngine) -> bool:
    """mlx-lm sets enable_thinking by the vocabulary, transformers leaves it unset, and llama.cpp sets it to true."""
    options = {"tokenize": False, "add_generation_prompt": True, **engine.template_arguments}
    plain = engine.tokenizer._tokenizer.apply_chat_template
    with suppress(RenderError):
        trained = engine.render(_QUESTION, None, prompt=True)
        return any(plain(_QUESTION, **options, **more) != trained for more in ({}, {"enable_thinking": True}))
    return False


def _literal(value: Any) -> str:
    """A JSON value in Jinja's spelling."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
