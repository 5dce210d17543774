"""The registry of every `--type`: how each shape is detected and converted, and how a user's own is loaded.

To add a shape, add one entry to `SHAPES`.
"""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata, util
from typing import Any

from mlx_dataprep.errors import UsageError, did_you_mean, first_line
from mlx_dataprep.findings import Remedy
from mlx_dataprep.formats import api_messages, conversations, instructions, preferences, tagged_calls, transcript, xlam
from mlx_dataprep.formats.fields import Fields
from mlx_dataprep.formats.grouped_join import Grouping
from mlx_dataprep.formats.instructions import INPUT, has_fields, pair
from mlx_dataprep.formats.services import agent_logs, api_calls, assistant_apps, batches, messengers, traces, whatsapp
from mlx_dataprep.formats.transcript_columns import is_message_row, transcript_flags
from mlx_dataprep.records import Json

ENTRY_POINTS = "mlx_dataprep.types"
Detector = Callable[[Fields], bool]


@dataclass(frozen=True)
class Advice:
    """When to recommend a shape that `--type auto` does not choose, because it would be a guess or rewrite text."""

    applies: Detector
    instead_of: tuple[str | None, ...]  # what such rows are detected as
    sentence: str  # for a source that was read otherwise; {flags} is what to add
    remedy: Callable[[list[Any], dict[str, str]], Remedy] | None = None  # its flags, from sample rows and the mapping


@dataclass(frozen=True)
class Shape:
    name: str
    convert: Callable[[Fields], Json | list[Json]]
    detect: Detector | None = None
    aliases: tuple[str, ...] = ()  # Axolotl's names, and what people try
    also_reads: str | None = None  # a type whose rows count for this one, in a file that has both
    advice: Advice | None = None
    export: str | None = None  # what a file is called that only a service writes
    # How several rows become one conversation, where they do.
    messenger: type[messengers.Messenger] | None = None
    grouping: Grouping | None = None

    @property
    def joins_rows(self) -> bool:
        return bool(self.messenger or self.grouping) or self.name == "transcript"


def _spelled(name: str) -> Detector:
    return lambda fields: conversations.messages_spelling(fields) == name


def _has_mapped(*names: str) -> Detector:
    return lambda fields: all(name in fields.reading.mapping and fields.has(name) for name in names)


def _messenger(app: str, adapter: type[messengers.Messenger], detect: Detector | None = None) -> Shape:
    def applies(fields: Fields) -> bool:
        """The readers of the apps' own files mark their rows."""
        is_marked = fields.row.get("service") == app.lower() and ("chat" in fields.row or "sent" in fields.row)
        return is_marked or bool(detect and detect(fields))

    return Shape(app.lower(), transcript.message_row, applies, export=f"an export of {app}", messenger=adapter)


def _pair(name: str, request: str, answer: str, *inputs: str) -> Shape:
    return Shape(name, pair(request, answer, *inputs), has_fields(request, answer))


_RL_NAMES = ("default", "intel", "icr", "prompt_pairs", "ultra", "argilla", "argilla_chat")
# Detection takes the first entry that fits. A shape with a strong and a weak sign is listed for each.
SHAPES = (
    Shape("chatgpt", assistant_apps.chatgpt, assistant_apps.is_chatgpt, export="an export of ChatGPT"),
    Shape("claude", assistant_apps.claude, assistant_apps.is_claude, export="an export of Claude"),
    _messenger("WhatsApp", whatsapp.WhatsApp),
    _messenger("Telegram", messengers.Telegram),
    _messenger("Slack", messengers.Slack, messengers.is_slack),
    _messenger("Discord", messengers.Discord, messengers.is_discord),
    Shape(
        "batch",
        batches.batch,
        batches.is_batch,
        export="one of a batch's files",
        grouping=Grouping(batches.request_id, batches.with_results),
    ),
    Shape(
        "claude_code",
        agent_logs.session,
        agent_logs.is_claude_code,
        export="a log of Claude Code",
        grouping=Grouping(agent_logs.claude_code_event, agent_logs.claude_code_sessions),
    ),
    Shape(
        "codex",
        agent_logs.session,
        agent_logs.is_codex,
        export="a log of Codex",
        grouping=Grouping(agent_logs.codex_event, agent_logs.codex_sessions),
    ),
    Shape(
        "preference",
        preferences.preference,
        preferences.is_preference,
        (
            *("dpo", "orpo", "ultra.argilla", "orpo.chat_template", "bradley_terry.chat_template"),
            *("chat_template.default", "chat_template.argilla", "chat_template.argilla_chat", "passthrough.default"),
        ),
    ),
    Shape("kto", preferences.kto, preferences.is_kto),
    Shape("classification", instructions.classification, _has_mapped("text", "label")),
    Shape("text", conversations.plain_text, _has_mapped("text")),
    Shape("traces", traces.trace, traces.is_trace, ("langfuse", "langsmith"), also_reads="qa"),
    Shape(
        "anthropic",
        api_messages.anthropic,
        api_messages.is_anthropic,
        also_reads="messages",
        advice=Advice(
            api_messages.has_anthropic_calls,
            ("messages",),
            "its calls keep Anthropic's ids, which some templates refuse. {flags} replaces them.",
        ),
    ),
    Shape("gemini", api_messages.gemini, api_messages.has_parts),
    Shape("sharegpt", conversations.conversation, _spelled("sharegpt")),
    Shape("exchanges", conversations.exchanges, _spelled("exchanges")),
    Shape(
        "messages",
        conversations.conversation,
        _spelled("messages"),
        ("chat_template", "messages.chat", "llama2_chat", "pygmalion", "chat", "openai"),
    ),
    Shape("responses", api_calls.responses, api_calls.is_responses, also_reads="qa"),
    Shape("belle", instructions.belle, instructions.is_belle, ("belle_multi_turn",), also_reads="alpaca"),
    Shape("input_output", conversations.segments, has_fields("segments"), ("segments",)),
    Shape("self_instruct", instructions.self_instruct, has_fields("instruction", "instances")),
    Shape("reflection", instructions.reflection, has_fields("instruction", "output", "reflection", "corrected")),
    Shape(
        "alpaca",
        instructions.alpaca,
        has_fields("instruction", "output"),
        (
            *("alpaca_instruct", "alpaca_instruct.load_no_prompt"),
            *("alpaca_chat", "alpaca_chat.load_concise", "alpaca_chat.load_no_prompt"),
            *("alpaca_w_system", "alpaca_w_system.load_instruct", "alpaca_w_system.load_chat"),
        ),
    ),
    _pair("gpteacher", "instruction", "response", *INPUT),
    Shape("context_qa", instructions.article_question, has_fields("article", "question", "answer")),
    Shape("explainchoice", instructions.choice, has_fields("question", "choices", "solution"), ("concisechoice",)),
    Shape("explainchoice", instructions.choice, has_fields("question", "choices", "explanation")),
    _pair("alpaca_chat.load_camel_ai", "message_1", "message_2"),
    _pair("summarizetldr", "article", "summary"),
    _pair("metharme", "prompt", "generation"),
    _pair("creative_acr.load_answer", "instruction", "revision"),
    Shape(
        "qa",
        instructions.question_answer,
        instructions.is_question_answer,
        (
            *("question_answer", "prompt_completion", "completions", "alpaca_chat.load_qa", "orcamini"),
            *("alpaca_w_system.load_open_orca", "alpaca_w_system.load_open_orca_chatml"),
        ),
    ),
    Shape(
        "classification",
        instructions.classification,
        lambda fields: instructions.is_classification(fields) and not is_message_row(fields),
    ),
    Shape("zephyr.nectar", preferences.ranked, preferences.is_ranked),
    Shape("text", conversations.plain_text, lambda fields: isinstance(fields.get("text"), str), ("pretrain",)),
    Shape("gemini", api_messages.gemini, api_messages.has_contents),
    Shape("xlam", xlam.xlam, xlam.is_xlam),
    Shape("glaive", tagged_calls.glaive, tagged_calls.is_glaive),
    # These are read only when named.
    Shape(
        "hermes",
        tagged_calls.hermes,
        advice=Advice(
            tagged_calls.has_tagged_calls,
            ("messages", "sharegpt"),
            "it has tool calls written as tags in the text. {flags} makes them calls that any template can print.",
        ),
    ),
    Shape(
        "transcript",
        transcript.message_row,
        advice=Advice(
            is_message_row,
            (None, "text"),
            "it seems to hold one message per row. To join them into conversations, try: {flags}",
            transcript_flags,
        ),
    ),
    Shape("turns", conversations.turns),
    Shape("documents", conversations.plain_text),
    Shape("completion", instructions.completion),
    Shape("oasst", pair("instruction", "response")),
    Shape("jeopardy", instructions.jeopardy),
    Shape("context_qa.load_v2", instructions.context_question),
    Shape("context_qa.load_404", instructions.unanswerable),
    Shape("creative_acr.load_critique", instructions.critique),
    Shape("creative_acr.load_revise", instructions.revision),
    Shape("user_defined", instructions.user_defined),
    Shape(
        "user_defined.default",
        preferences.preference_or_kto,
        aliases=tuple(f"{family}.{name}" for family in ("chatml", "llama3") for name in _RL_NAMES),
    ),
)
TYPES = {name: shape for shape in SHAPES for name in (shape.name, *shape.aliases)}
_PROMPT_STYLES = ("instruct", "chat", "chatml", "phi")  # as in alpaca:chatml; the model's template replaces them


def builtin_name(name: str, *, rl: bool = False) -> str | None:
    """The key of `TYPES` that a name stands for. With `rl`, as in Axolotl, chat_template means its .default."""
    base, colon, style = name.partition(":")
    if colon and style not in _PROMPT_STYLES:
        return None
    base = base.lower().replace("-", "_").replace("/", "_")
    spellings = (f"{base}.default", base) if rl else (base, f"{base}.default")
    return next((spelling for spelling in spellings if spelling in TYPES), None)


def custom_type(name: str) -> Callable[[Any], Any]:
    """Load `module:function`, `file.py:function`, or a name that an installed package has registered."""
    registered = metadata.entry_points(group=ENTRY_POINTS)
    module, _, function = name.rpartition(":")
    if name not in registered.names and not module:
        raise UsageError(
            f"There is no type {name!r}.{did_you_mean(name, ['auto', *TYPES, *registered.names])} The main ones are"
            " auto, alpaca, sharegpt, messages, qa, transcript, hermes, preference, kto, classification, text and"
            " documents; module:function names your own."
        )
    try:
        loaded = registered[name].load() if name in registered.names else getattr(_import(module), function)
    except Exception as error:  # the user's own code
        raise UsageError(f"Cannot load the type {name}: {type(error).__name__}: {first_line(error)}.") from None
    if not callable(loaded):
        raise UsageError(f"The type {name} is not a function.")
    return loaded


def _import(module: str) -> Any:
    if module.endswith(".py") and (spec := util.spec_from_file_location("mlx_dataprep_type", module)) and spec.loader:
        loaded = sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        return loaded
    # A console script does not search the working folder. It goes last, so that it shadows no package.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(module)
