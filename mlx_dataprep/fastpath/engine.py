"""The fast engine. It needs neither transformers nor mlx, so a worker starts in a fraction of a second."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jinja2

from mlx_dataprep.errors import first_line
from mlx_dataprep.fastpath.encoders import ENCODERS
from mlx_dataprep.fastpath.shapes import Shaper
from mlx_dataprep.fastpath.skeletons import Skeletons
from mlx_dataprep.model.engine import Encoded, RenderError, TokenizerInfo
from mlx_dataprep.model.jinja import ChatEnvironment, variables
from mlx_dataprep.records import Message


@dataclass(frozen=True)
class FastSpec:
    """All that a process needs to build the engine."""

    encoder: str
    tokenizer_file: Path
    info: TokenizerInfo
    templates: dict[str, str]
    context: dict[str, Any]
    before: list[int]  # what the tokenizer adds around a plain text
    after: list[int]
    normalize: bool = True  # whether transformers normalizes messages

    def build(self) -> "FastEngine":
        return FastEngine(self)


class FastEngine:
    """Renders from a skeleton where there is one and with Jinja otherwise, and encodes with one of `ENCODERS`."""

    def __init__(self, spec: FastSpec) -> None:
        self.name = spec.encoder
        self.info = spec.info
        self._spec = spec
        self._encode = ENCODERS[spec.encoder](spec.tokenizer_file)
        self._compiled: dict[str, jinja2.Template] = {}
        self._skeletons = {
            name: Skeletons(source, spec.context, spec.normalize) for name, source in spec.templates.items()
        }
        self.shaper = Shaper(spec.info, cache(self._opens_arguments))

    def skeletons(self, has_tools: bool) -> Skeletons | None:
        """The skeletons of the template that renders a row with or without tools."""
        return self._skeletons.get(self._template_name(has_tools))

    def _opens_arguments(self) -> bool:
        """Whether a call cannot be traced while its arguments are one opaque value."""
        function = {"name": "find", "arguments": {"key": "value"}}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        shaped, skeletons = Shaper(self.info).of(messages, None), self.skeletons(has_tools=True)
        return bool(shaped and skeletons and not skeletons.get(shaped[0], False))

    def _template_name(self, has_tools: bool) -> str:
        return "tool_use" if has_tools and "tool_use" in self._spec.templates else "default"

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        name = self._template_name(tools is not None)
        if name in self._skeletons and (shaped := self.shaper.of(messages, tools)):
            shape, texts, values = shaped
            skeleton = self._skeletons[name].if_common(shape, prompt)
            if skeleton and (text := skeleton.fill(texts, values)) is not None:
                return text
        try:
            seen = variables(messages, tools, prompt, self._spec.normalize)
            if name not in self._compiled:
                self._compiled[name] = ChatEnvironment().from_string(self._spec.templates[name], self._spec.context)
            return self._compiled[name].render(seen)
        except Exception as error:  # a template can raise anything
            raise RenderError(first_line(error)) from None

    def tokenize(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> list[int]:
        return self.encode(self.render(messages, tools, prompt))

    def encode(self, text: str) -> list[int]:
        return self._encode([text]).ids.tolist()

    def encode_batch(self, texts: list[str], special: bool = False) -> Encoded:
        batch = self._encode(texts)
        if special and (self._spec.before or self._spec.after):
            before, after = array("I", self._spec.before), array("I", self._spec.after)
            return Encoded.of(before + batch.row(index) + after for index in range(len(texts)))
        return batch

    def decode(self, ids: Sequence[int]) -> str:
        return self._decoder.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def _decoder(self) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self._spec.tokenizer_file))
