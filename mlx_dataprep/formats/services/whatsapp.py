"""Tells a WhatsApp message's own words from the app's notices and stubs. `sources.whatsapp` has parsed its line."""

import re

from mlx_dataprep.formats.fields import LeftOut, Unconvertible
from mlx_dataprep.formats.residue import MEDIA_STUB
from mlx_dataprep.formats.services.messengers import ATTACHMENT, NOTICE, Messenger, Post
from mlx_dataprep.formats.services.values import text_at
from mlx_dataprep.sources.raw import RawRow
from mlx_dataprep.sources.whatsapp import without_direction_marks

# On iOS this mark precedes whatever the app wrote, in every language. Android has only its wording to go by.
_BY_THE_APP = "\u200e"
_IN_BRACKETS = r"<(?=[^<>]*[ \u0080-\U0010ffff])[^\W\d_][^<>=/\"\n]{2,60}>"
_STUB = re.compile(
    rf"{MEDIA_STUB}|{_IN_BRACKETS}|< ?[^\W\d_]+ ?: [^<>\n]+\.\w{{2,5}} ?>|[A-Z]{{3}}-\d{{8}}-WA\d+\.\w+ \([^()\n]+\)"
    r"|[^\n]{1,200}\.\w{2,5} \((?:file attached|Datei angehängt|archivo adjunto"
    r"|arquivo anexado|fichier joint|file allegato)\)"
    r"|[^\n:]{1,20}: https://maps\.google\.com/\?q=[-\d.,]+|live location shared|null"
)
_EDITED = re.compile(rf"{_BY_THE_APP}<[^<>\n]+>$| <[^<>\n]*(?:edit|bearbeitet|modifi|bewerkt|измен)[^<>\n]*>$")
_NOTICE = re.compile(
    r"(?:This message was deleted|You deleted this message|Message deleted|Waiting for this message"
    r"|Missed (?:group )?(?:voice|video) call|Messages (?:and calls|to this (?:group|chat)) are .*encrypt.*"
    r"|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|Verpasster (?:Sprach|Video)anruf"
    r"|Live-Standort wird geteilt|Se eliminó este mensaje|Eliminaste este mensaje|Mensagem apagada"
    r"|Esta mensagem foi apagada|Você apagou esta mensagem|Ce message a été supprimé|Vous avez supprimé ce message"
    r"|Questo messaggio è stato eliminato|Hai eliminato questo messaggio|Dit bericht is verwijderd"
    r"|Pesan ini telah dihapus|Данное сообщение удалено)\.?|POLL:\n(?s:.*)"
)


class WhatsApp(Messenger):
    is_in_order = True

    def post(self, row: RawRow) -> Post:
        if text_at(row.value, "service") != "whatsapp":
            hint = "Its lines start with a date and a time, as in: 01/03/2026, 09:00 - Ann: Hello"
            raise Unconvertible("The row is not a message of WhatsApp's export.", hint)
        author, marked = text_at(row.value, "author"), _without_edit_mark(text_at(row.value, "text"))
        text = without_direction_marks(marked)
        if not author or _NOTICE.fullmatch(text):
            raise LeftOut(NOTICE)
        first, _, rest = text.partition("\n")
        before, mark, last = marked.rpartition(_BY_THE_APP)
        has_stub = True
        if _STUB.fullmatch(first.strip()):
            text = "" if rest.strip() and first.startswith(rest.strip()) else rest  # a document repeats its name
        elif mark and _STUB.fullmatch(without_direction_marks(last)):
            text = "" if _is_file_name(before) else without_direction_marks(before)
        elif row.value.get("is_ios") and marked.lstrip("\u200f").startswith(_BY_THE_APP) and not text.startswith("@"):
            raise LeftOut(NOTICE if len(text.split()) > 3 else ATTACHMENT)
        elif mark and _is_file_name(before):
            text = ""
        else:
            has_stub = False
        return Post(row.file, (author,), text_at(row.value, "sent"), self._caption(text, has_stub))


def _without_edit_mark(text: str) -> str:
    text = text.rstrip()
    return text[: mark.start()].rstrip() if (mark := _EDITED.search(text, max(len(text) - 100, 0))) else text


def _is_file_name(text: str) -> bool:
    """Whether this is how iOS describes a document: its name, and perhaps its number of pages."""
    return len(text) < 300 and bool(
        re.fullmatch(rf"[^\n]*(?:• {_BY_THE_APP}[^\n]*|\.(?:pdf|docx?|xlsx?|pptx?|txt|csv|zip|vcf) )", text)
    )
