"""The rule about what a chat service leaves in exported or copied text."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.residue import CITATION, MEDIA_STUB, without_citations
from mlx_dataprep.records import Json
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.prose import map_prose, prose_of
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_CITATION, _MEDIA_STUB = re.compile(CITATION), re.compile(MEDIA_STUB)
_CODE = re.compile(r"((?<!`)`[^`\n]{1,200}`(?!`)|```(?s:.{0,20000}?)```)")


def outside_code(text: str) -> str:
    return "\n".join(_CODE.split(text)[::2])


def _cites_on_purpose(row: Row) -> bool:
    """Whether the system message or a tool's result has such markers, so that the answer has something to cite."""
    sources = (message for message in row.example.messages if ROLES.get(message["role"]) in ("system", "tool"))
    return any(_CITATION.search(str(message.get("content"))) for message in sources)


def _remove_citations(row: Row) -> Iterator[Json]:
    def cleaned(text: str) -> str:
        return "".join(part if number % 2 else without_citations(part) for number, part in enumerate(_CODE.split(text)))

    if not _cites_on_purpose(row):
        yield map_prose(row, cleaned)


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model learns to cite sources that it never saw, or to answer with a stub.",
    hint="Use --fix export-residue to take the markers out, or --drop export-residue.",
    example=chat("Is it safe?", "It is safe in small doses [cite: 12]."),
    screen=f"{CITATION}|{MEDIA_STUB.replace('(?m:^', '(?:').replace('$)', ')')}",
    fix=_remove_citations,
    fix_is_safe=True,
)
def export_residue(row: Row) -> Iterator[Fault]:
    """Citation markers from ChatGPT or Gemini, and stubs such as `<Media omitted>` where an attachment was."""
    texts = [(name, outside_code(text)) for name, text in prose_of(row)]
    if name := next((name for name, text in texts if _MEDIA_STUB.search(text)), None):
        hint = "The conversation is about something that the model cannot see. Use --drop export-residue."
        yield Fault("export-residue", f"{name} has a stub in place of an attachment.", hint)
    elif not _cites_on_purpose(row) and (name := next((name for name, text in texts if _CITATION.search(text)), None)):
        yield Fault("export-residue", f"{name} has a citation marker.")
