"""The reference engine: mlx-lm's own tokenizer, which every faster engine is compared with."""

import gc
import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from mlx_dataprep.errors import ModelError, UsageError, first_line
from mlx_dataprep.model.alphabet import lossy_pattern
from mlx_dataprep.model.chat_template import TemplateMarkup, use_template
from mlx_dataprep.model.engine import REFERENCE, Encoded, RenderError, TokenizerInfo
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.jinja import date_format, needles, variable_names
from mlx_dataprep.records import Message
from mlx_dataprep.version import NEWEST_TESTED_MLX_LM

_EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing and loading make many objects and no garbage, so collecting would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def load_tokenizer(model: ModelFiles, trust_remote_code: bool) -> Any:
    """The tokenizer as `mlx_lm.lora` loads it, stop tokens included, and with the template that `model` names."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        from mlx_lm import utils
    except ImportError as error:
        raise ModelError(f"mlx-lm does not load: {first_line(error)}. Run 'mlx-dataprep doctor'.") from None

    arguments = str(model.folder), {"trust_remote_code": trust_remote_code}, model.stop_ids or None
    with _known_interface():
        inspect.signature(utils.load_tokenizer).bind(*arguments)
    try:
        tokenizer = utils.load_tokenizer(*arguments)
    except Exception as error:  # transformers raises whatever the broken file leads to
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{model.id} needs its own Python code. If you trust it, add --trust-remote-code."
            ) from None
        raise ModelError(
            f"Cannot load the tokenizer of {model.id}: {first_line(error, 160).rstrip('.')}. "
            "Name a model that has tokenizer files."
        ) from None
    # Without its files, transformers can build an empty tokenizer from the model type alone.
    with _known_interface():
        if not tokenizer.encode("a", add_special_tokens=False) or len(_wrapped(tokenizer)) < 16:
            raise ModelError(f"{model.id} has no tokenizer files. Name a model that has them.")
        use_template(tokenizer, model.chat_template)
    return tokenizer


@contextmanager
def _known_interface() -> Iterator[None]:
    """Report a name or a signature that a newer mlx-lm has changed. No check can run without its tokenizer."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise ModelError(
            f"This mlx-lm loads tokenizers in a way that mlx-dataprep does not know ({first_line(error, 120)}). "
            f"Install mlx-lm {NEWEST_TESTED_MLX_LM}, or a newer mlx-dataprep."
        ) from None


def _wrapped(tokenizer: Any) -> Any:
    """transformers' tokenizer within mlx-lm's, which passes its methods on."""
    return tokenizer.get_vocab.__self__


def _validate_template_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse the names that `apply_chat_template` takes for itself, since they would never reach the template."""
    from transformers import PreTrainedTokenizerBase

    taken = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}
    if names := sorted(arguments.keys() & (taken - {"documents", "kwargs"})):
        raise UsageError(
            f"--template-arg cannot set {names[0]}: it is an option of the tokenizer, not a template variable. "
            "Name a variable that the template reads, such as enable_thinking=false."
        )


class ReferenceEngine:
    """The `Engine` that renders and tokenizes exactly as the trainer does, by calling the same code."""

    name = REFERENCE

    def __init__(
        self, model: ModelFiles, trust_remote_code: bool, template_arguments: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = load_tokenizer(model, trust_remote_code)
        self.template_arguments = dict(template_arguments or {})
        _validate_template_arguments(self.template_arguments)
        with _known_interface():
            self._inner = _wrapped(self.tokenizer)
            # If mlx-lm renames this, a fast engine's probes still show that the Jinja template is not the one in use.
            self._python_template = getattr(self.tokenizer, "_chat_template", None)
            self.info = self._tokenizer_info(is_replaced=model.chat_template is not None)

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        return self._apply(messages, tools, prompt, tokenize=False)

    def tokenize(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> list[int]:
        return list(self._apply(messages, tools, prompt, return_dict=False))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_batch(self, texts: list[str], special: bool = False) -> Encoded:
        return Encoded.of(map(self.tokenizer.encode if special else self.encode, texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _apply(self, messages: list[Message], tools: list[Any] | None, prompt: bool, **options: Any) -> Any:
        options |= self.template_arguments
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=prompt, **options)
        except Exception as error:  # a template can raise anything
            raise RenderError(first_line(error)) from None

    @cached_property
    def templates(self) -> dict[str, str]:
        """The Jinja templates by name. Empty if the model renders through Python."""
        if self._python_template is not None:
            return {}
        source = self.tokenizer.chat_template
        return {"default": source} if isinstance(source, str) else dict(source or {})

    @property
    def template_context(self) -> dict[str, Any]:
        """The variables that mlx-lm and transformers give the template for every row."""
        defaults = {"documents": None, "enable_thinking": bool(self.info.think_tags)}
        return self.tokenizer.special_tokens_map | defaults | self.template_arguments

    @cached_property
    def normalizes_messages(self) -> bool:
        """Whether transformers takes null fields out of a message before rendering it. It does from 5.23 on."""
        messages, template = [_EXCHANGE[0] | {"name": None}], "{{ 'name' in messages[0] }}"
        return self._inner.apply_chat_template(messages, chat_template=template, tokenize=False) != "True"

    @property
    def additions(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a plain text."""
        bare, whole = self.encode("a"), self.tokenizer.encode("a")
        start = whole.index(bare[0]) if bare[0] in whole else 0
        return whole[:start], whole[start + len(bare) :]

    def as_json(self) -> str:
        """The pipeline that transformers runs, which may differ from the one in tokenizer.json."""
        self.encode("a")  # turns off the padding and truncation that the file may ask for
        return self.tokenizer.backend_tokenizer.to_str()

    @property
    def is_ordinary(self) -> bool:
        """Whether this is a `tokenizers` tokenizer and a Jinja template, with no Python code of its own."""
        inner = self._inner
        methods = [getattr(type(inner), name, None) for name in ("apply_chat_template", "encode", "_encode_plus")]
        return (
            hasattr(inner, "backend_tokenizer")
            and all(getattr(method, "__module__", "").startswith("transformers.tokenization_") for method in methods)
            and not getattr(inner, "sanitize_control_tokens", False)
            and not getattr(inner, "split_special_tokens", False)
            and (bool(self.templates) or not self.info.has_template)
        )

    def _tokenizer_info(self, *, is_replaced: bool) -> TokenizerInfo:
        tokenizer, markup = self.tokenizer, TemplateMarkup(self.tokenizer)
        added = dict(tokenizer.added_tokens_decoder)
        stops = {self.decode([id]): id for id in sorted(tokenizer.eos_token_ids) if 0 <= id < len(self._inner)}
        source = "\n".join(self.templates.values())
        python = self._python_template or type(self._inner).apply_chat_template
        identity = source or (inspect.getsource(inspect.getmodule(python) or python))
        structural = self._structural_ids()
        controls = {id: token for id, token in added.items() if token.special or id in structural}
        # Whitespace and plain words can be tokens of their own, and are ordinary text all the same.
        controls = {id: t for id, t in controls.items() if t.content.strip() and (t.special or not t.content.isalnum())}
        is_sanitized = getattr(self._inner, "sanitize_control_tokens", False)
        return TokenizerInfo(
            has_template=bool(tokenizer.has_chat_template),
            template_sha256=hashlib.sha256(identity.encode()).hexdigest() if tokenizer.has_chat_template else None,
            vocab_size=max(tokenizer.get_vocab().values()) + 1,
            bos_id=tokenizer.bos_token_id,
            eos_id=tokenizer.eos_token_id,
            stops={text: id for text, id in stops.items() if text},
            controls=[] if is_sanitized else sorted(token.content for token in controls.values()),
            cuts={token.content: id for id, token in sorted(controls.items()) if self._is_cut(token, id)},
            think_tags=[tag for name in ("think_start", "think_end") if (tag := getattr(tokenizer, name, None))],
            needles=sorted({needle for template in self.templates.values() for needle in needles(template)}),
            date_format=date_format(source),
            unknown_id=(unknown := self._unknown_id()),
            lossy=lossy_pattern(self, unknown),
            variables=sorted(set().union(*map(variable_names, self.templates.values()))) if self.templates else None,
            answer_end=markup.answer_end,
            template_tokens={text: markup.ids[text] for text in markup.used if text in markup.ids},
            missing_tokens=[text for text in markup.used if is_replaced and text not in markup.ids],
        )

    def _unknown_id(self) -> int | None:
        """The model's own unknown token comes first. Configs often name the end token, which is never used so."""
        backend = getattr(self._inner, "backend_tokenizer", None)
        if backend and (token := getattr(backend.model, "unk_token", None)):
            return backend.token_to_id(token)
        if backend and type(backend.model).__name__ == "Unigram":
            return json.loads(backend.to_str())["model"].get("unk_id")
        return self.tokenizer.unk_token_id

    def _structural_ids(self) -> set[int]:
        """The stop tokens and the ids of a plain chat. Some tokenizers do not mark their role tokens as special."""
        ids = set(self.tokenizer.eos_token_ids)
        for opening in ([], [{"role": "system", "content": "c"}]):
            with suppress(RenderError):
                ids.update(self.tokenize(opening + _EXCHANGE * 2, None) if self.tokenizer.has_chat_template else ())
        return ids

    def _is_cut(self, token: Any, id: int) -> bool:
        """Whether a text can be cut before this token without changing any id."""
        if token.lstrip or token.single_word:
            return False
        # Only a normalizer could make a token depend on what stands before it.
        return not token.normalized or self.encode(f"a {token.content}") == [*self.encode("a "), id]
