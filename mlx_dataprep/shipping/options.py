"""What a user may tell `ship`."""

from dataclasses import dataclass

PROOF_ROWS = 16

# The model, and how to read --data. Any other setting would ship something else than what was trained.
SETTINGS = (
    *("model", "revision", "trust_remote_code", "chat_template"),
    *("type", "map", "encoding", "sheet", "gap", "drop", "fix"),
)


@dataclass(frozen=True)
class FormatOptions:
    """The flags that only some formats take."""

    base: str | None = None
    bits: int | None = None
    base_gguf: str | None = None
    quantize: str | None = None
