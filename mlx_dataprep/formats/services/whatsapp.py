"""Tells a WhatsApp message's own words from the app's notices and stubs. `sources.whatsapp` has parsed its line."""

import re

from mlx_dataprep.formats.fields import LeftOut, Unconvertible
from mlx_dataprep.formats.residue import MEDIA_STUB
from mlx_dataprep.formats.services.messengers import ATTACHMENT, NOTICE, Messenger, Post
from mlx_dataprep.formats.services.values import text_at
from mlx_dataprep.records import Json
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
    r"|Live-Standort wird geteilt\."
)
_EDITED = re.compile(rf"{_BY_THE_APP}<[^<>\n]+>$| <[^<>\n]*(?:edit|bearbeitet|modifi|bewerkt|измен)[^<>\n]*>$")
_NOTICE = re.compile(
    r"(?:Missed (?:group )?(?:voice|video) call|Verpasster (?:Sprach|Video)anruf"
    r"|Messages (?:and calls|to this (?:group|chat)) are .*encrypt.*)\.?"
)
_DELETED = re.compile(
    r"(?:This message was deleted|You deleted this message|Message deleted|Waiting for this message"
    r"|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|Se eliminó este mensaje|Eliminaste este mensaje"
    r"|Mensagem apagada|Esta mensagem foi apagada|Você apagou esta mensagem|Ce message a été supprimé"
    r"|Vous avez supprimé ce message|Questo messaggio è stato eliminato|Hai eliminato questo messaggio"
    r"|Dit bericht is verwijderd|Pesan ini telah dihapus|Данное сообщение удалено)\.?"
)


class WhatsApp(Messenger):
    is_in_order = True

    def post(self, row: RawRow) -> Post:
        if text_at(row.value, "service") != "whatsapp":
            hint = "Its lines start with a date and a time, as in: 01/03/2026, 09:00 - Ann: Hello"
            raise Unconvertible("The row is not a message of WhatsApp's export.", hint)
        author, marked = text_at(row.value, "author"), _without_edit_mark(text_at(row.value, "text"))
        if not author:
            raise LeftOut(NOTICE)
        return Post(row.file, (author,), text_at(row.value, "sent"), self._words(marked, row.value))

    def _words(self, marked: str, line: Json) -> str:
        """What the person typed. `marked` is the message with its direction marks."""
        text = without_direction_marks(marked)
        if _NOTICE.fullmatch(text):
            raise LeftOut(NOTICE)
        if _DELETED.fullmatch(text):
            return self._lost("deleted message{s}")
        first, _, rest = text.partition("\n")
        before, mark, last = marked.rpartition(_BY_THE_APP)
        if first == "POLL:" and rest:
            return self._lost(ATTACHMENT)
        if _STUB.fullmatch(first.strip()):  # a document repeats its name
            return self._caption("" if rest.strip() and first.startswith(rest.strip()) else rest, True)
        if mark and _is_file_name(before):
            return self._lost(ATTACHMENT)
        if mark and (line.get("has_attachment") or _STUB.fullmatch(without_direction_marks(last))):
            return self._caption(without_direction_marks(before), True)
        if line.get("is_ios") and marked.lstrip("\u200f").startswith(_BY_THE_APP) and not text.startswith("@"):
            if len(text.split()) > 3:
                raise LeftOut(NOTICE)
            return self._lost(ATTACHMENT)
        return self._caption(text, False)


def _without_edit_mark(text: str) -> str:
    text = text.rstrip()
    return text[: mark.start()].rstrip() if (mark := _EDITED.search(text, max(len(text) - 100, 0))) else text


def _is_file_name(text: str) -> bool:
    """Whether this is how iOS describes a document: its name, and perhaps its number of pages."""
    return len(text) < 300 and bool(
        re.fullmatch(rf"[^\n]*(?:• {_BY_THE_APP}[^\n]*|\.(?:pdf|docx?|xlsx?|pptx?|txt|csv|zip|vcf) )", text)
    )
