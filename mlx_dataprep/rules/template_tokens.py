"""Rules about the template's control tokens: does the model know them, and does it stop at the end of a turn?"""

from collections.abc import Iterator

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.dataset import Dataset
from mlx_dataprep.rules.registry import Level, Reads, rule

# Which template a model is to speak with is the user's choice, so it is never suggested.
_PLAIN = Remedy.unsafe(chat_template="plain")
_PLAIN_HINT = "Use {}, which needs only ordinary words and the model's own end token."
_MOST_NAMED = 4


def _tokenizer_for_chats(data: Dataset) -> TokenizerInfo | None:
    """The tokenizer, if any row goes through its template."""
    kinds = {split.kind for split in data.splits().values()}
    return data.tokenizer if kinds - {Kind.UNREADABLE, Kind.TEXT, Kind.SEGMENTS} else None


def _listed(tokens: list[str]) -> str:
    return ", ".join(tokens[:_MOST_NAMED]) + ", ..." * (len(tokens) > _MOST_NAMED)


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns to print that marker as text after every answer, and may not stop there.",
    hint=_PLAIN_HINT,
    remedies=(_PLAIN,),
    rows=False,
    needs_model=True,
)
def turn_end_printed(data: Dataset) -> Iterator[Fault]:
    """A template that ends an answer with a marker which is no stop token of the model."""
    info = _tokenizer_for_chats(data)
    if info and (end := info.answer_end) and end not in info.stops:
        fault = Fault("turn-end-printed", f"The template ends an answer with {end}, which does not stop the model.")
        if end in info.template_tokens and not info.untrained_tokens:
            own = Remedy.unsafe(chat_template=str(data.settings.trainer.model))
            fault = fault.offering(own, hint="Add {}: it keeps this template, and makes that a stop token.")
        yield fault


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="Each is spelled out in several ordinary tokens, so none can stop the model, and any user can type one.",
    hint=_PLAIN_HINT,
    remedies=(_PLAIN,),
    rows=False,
    needs_model=True,
)
def control_token_missing(data: Dataset) -> Iterator[Fault]:
    """A --chat-template with control tokens that are not in the model's vocabulary."""
    if (info := _tokenizer_for_chats(data)) and info.missing_tokens:
        yield Fault("control-token-missing", f"The vocabulary lacks the template's {_listed(info.missing_tokens)}.")


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="LoRA does not train embeddings, so the model may never learn to stop, and print other unused tokens.",
    hint=_PLAIN_HINT,
    remedies=(_PLAIN,),
    rows=False,
    needs_model=True,
)
def control_token_untrained(data: Dataset) -> Iterator[Fault]:
    """A template with control tokens whose embeddings the model never trained."""
    if (info := _tokenizer_for_chats(data)) and info.untrained_tokens:
        fault = Fault("control-token-untrained", f"The model never learned {_listed(info.untrained_tokens)}.")
        if any(info.stops.get(token) == info.eos_id for token in info.untrained_tokens):
            fault = fault._replace(hint="Put the base model's original eos_token back in its tokenizer_config.json.")
        yield fault
