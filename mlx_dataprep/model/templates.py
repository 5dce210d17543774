"""Finds the template that --chat-template names: a built-in one, a Jinja file, or another model's."""

import json
import os
import re
from pathlib import Path

from mlx_dataprep.errors import ModelError, UsageError, did_you_mean
from mlx_dataprep.findings import quoted
from mlx_dataprep.model.chat_template import TEMPLATE_FILE, ChatTemplate
from mlx_dataprep.model.files import ModelFiles, resolve_model
from mlx_dataprep.progress import SILENT, Progress

_ROLES = "{'system': 'system', 'user': 'user', 'assistant': 'assistant', 'tool': '%s'}"
# Each is built_in.jinja after these variables. The ids of frozen copies depend on that text, so never edit it.
_BUILT_IN = {
    "chatml": {
        "start": "''",
        "names": _ROLES % "tool",
        "header_start": "'<|im_start|>'",
        "header_end": r"'\n'",
        "turn_end": r"'<|im_end|>\n'",
        "answer_end": "turn_end",
    },
    "llama3": {
        "start": "bos_token or ''",
        "names": _ROLES % "ipython",
        "header_start": "'<|start_header_id|>'",
        "header_end": r"'<|end_header_id|>\n\n'",
        "turn_end": "'<|eot_id|>'",
        "answer_end": "turn_end",
    },
    # Ordinary words and the model's own start and end tokens, which every base model has learned.
    "plain": {
        "start": "bos_token if bos_token and bos_token != eos_token else ''",
        "names": "{'system': 'System', 'user': 'User', 'assistant': 'Assistant', 'tool': 'Tool'}",
        "header_start": "'### '",
        "header_end": r"':\n'",
        "turn_end": r"'\n\n'",
        "answer_end": r"eos_token + '\n\n'",
    },
}
TEMPLATE_NAMES = tuple(_BUILT_IN)
_CHOICES = f"Name a Jinja file, a model that has a template, or one of {', '.join(TEMPLATE_NAMES)}."
_JINJA = re.compile(r"\{[%{]")
_MOST_BYTES = 2**20


class MissingTemplate(UsageError):
    """A name is no built-in template, no file and no model."""


def find_template(name: str, progress: Progress = SILENT) -> ChatTemplate:
    """`name` may also be a template's own text, as a recipe can hold it."""
    if _JINJA.search(name):
        return _validated(name, "the recipe's template")
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path) and (key := re.sub("[-_]", "", name.lower())) in _BUILT_IN:
        return ChatTemplate(_built_in(key), key)
    if os.path.isfile(path):
        return _validated(_file_source(path), name)
    if not os.path.isdir(path) and not _is_hub_name(name):
        close = did_you_mean(name, TEMPLATE_NAMES)
        raise MissingTemplate(f"There is no template {quoted(name, 200)}.{close} {_CHOICES}")
    if (source := own_template(resolve_model(name, None, progress))) is None:
        raise UsageError(f"{name} has no Jinja chat template for --chat-template to take. {_CHOICES}")
    return _validated(source, name)


def recipe_template(name: str, model: ModelFiles, progress: Progress = SILENT) -> tuple[ChatTemplate | None, str]:
    """Axolotl's `chat_template` applies only to a model that has none. Returns the template to use, and a note."""
    is_text = bool(_JINJA.search(name))
    label = "chat_template_jinja" if is_text else f"chat_template: {name}"
    if not (own_template(model) or model.read_json("tokenizer_config.json").get("chat_template_type")):
        return find_template(name, progress), f"{model.id} has no chat template, so the recipe's {label} is used."
    try:
        find_template(name, progress)
        way = "save it as a file, and add --chat-template FILE" if is_text else f"add --chat-template {name}"
    except (UsageError, ModelError) as error:
        return None, f"The model's own template is used, and not the recipe's {label}. For --chat-template: {error}"
    return None, f"The model's own template is used, and not the recipe's {label}. To replace it, {way}."


def own_template(model: ModelFiles) -> str | None:
    """A model's Jinja template, read from its files as transformers finds it."""
    if (path := model.folder / TEMPLATE_FILE).is_file():
        for_tools = model.folder / "additional_chat_templates" / "tool_use.jinja"
        return _joined(_read(path), _read(for_tools) if for_tools.is_file() else None)
    described = (model.read_json(name) for name in ("tokenizer_config.json", "chat_template.json"))
    return next(filter(None, map(_from_config, described)), None)


def _built_in(name: str) -> str:
    values = "".join(f"{{%- set {key} = {value} %}}\n" for key, value in _BUILT_IN[name].items())
    return values + "{{- start }}\n" + _read(Path(__file__).with_name("built_in.jinja"))


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not name.endswith((".jinja", ".jinja2", ".j2", ".json"))


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise UsageError(f"{path} is over 1 MiB, which no chat template is. {_CHOICES}")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the template as UTF-8.") from None


def _file_source(path: Path) -> str:
    """A Jinja file's text, or the template in a tokenizer_config.json."""
    text = _read(path)
    try:
        described = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not (source := _from_config(described)):
        raise UsageError(f"{path} is JSON with no chat_template in it. {_CHOICES}")
    return source


def _from_config(config: object) -> str | None:
    match config:
        case {"chat_template": str(source)}:
            return source
        case {"chat_template": list(entries)}:
            named = {each.get("name"): each.get("template") for each in entries if isinstance(each, dict)}
            if isinstance(default := named.get("default"), str):
                return _joined(default, named.get("tool_use"))
    return None


def _joined(default: str, for_tools: str | None) -> str:
    """One template in place of a model's two, of which transformers takes the second for rows with tools."""
    if not for_tools:
        return default
    first, second = (source.removesuffix("\n") for source in (for_tools, default))
    return f"{{% if tools is defined and tools is not none %}}\n{first}{{%+ else %}}\n{second}{{%+ endif %}}"


def _validated(source: str, name: str) -> ChatTemplate:
    import jinja2

    from mlx_dataprep.model.jinja import ChatEnvironment, variable_names

    try:
        ChatEnvironment().from_string(source)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        place = f"{name}:{error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else name
        go = " Ollama's templates are in Go's syntax." * bool(re.search(r"\{\{-? *(if |range )?\.[A-Z]", source))
        raise UsageError(f"{place}: not a Jinja template: {str(error).splitlines()[0].rstrip('.')}.{go}") from None
    if "messages" not in variable_names(source):
        raise UsageError(f"{name} never reads `messages`, so it is not a chat template. {_CHOICES}")
    return ChatTemplate(re.sub("\r\n?", "\n", source), name)  # as Jinja reads line ends
