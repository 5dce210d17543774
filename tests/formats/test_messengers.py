"""Exports of WhatsApp, Telegram, Slack and Discord, and streams that are cut at their pauses."""

import random
import re
import shlex
from pathlib import Path

import pytest
from source_rows import SAVED, converted, texts, write_json, write_table, write_zip
from support import chat, cli, read_jsonl, words

from mlx_dataprep import DataprepError, check, freeze

ANN = "assistant=Ann"
LAMP = [["Dark.", "Try the fuse."], ["Still dark.", "We will replace it."]]
SAID = list(zip(["Bo", "Ann"] * 2, [*LAMP[0], *LAMP[1]], strict=True))
TIMES = ["2026-03-01T11:58:00", "2026-03-01T12:02:00", "2026-03-14T23:59:00", "2026-03-15T00:01:00"]
UNIX = [1772366280, 1772366520, 1773532740, 1773532860]


def whatsapp(*lines, name="chat.txt"):
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")
    return name


@pytest.mark.parametrize(
    "starts",
    [
        "3/1/26, 11:58\u202fAM - |3/1/26, 12:02\u202fPM - |3/14/26, 11:59\u202fPM - |3/15/26, 12:01\u202fAM - ",
        "01/03/2026, 11:58 - |01/03/2026, 12:02 - |14/03/2026, 23:59 - |15/03/2026, 00:01 - ",
        "[01.03.26, 11:58:00] |[01.03.26, 12:02:00] |\u200e[14.03.26, 23:59:00] |[15.03.26, 00:01:00] ",
        "1/3/26 11:58 a.\xa0m. - |1/3/26 12:02 p.\xa0m. - |14/3/26 11:59 p.\xa0m. - |15/3/26 12:01 a.\xa0m. - ",
        "1.3.2026 klo 11.58 - |1.3.2026 klo 12.02 - |14.3.2026 klo 23.59 - |15.3.2026 klo 0.01 - ",
        "01-03-2026 11:58 - |01-03-2026 12:02 - |14-03-2026 23:59 - |15-03-2026 00:01 - ",
        "2026/3/1 上午11:58 - |2026/3/1 中午12:02 - |2026/3/14 晚上11:59 - |2026/3/15 凌晨12:01 - ",
        "[2026. 3. 1. 오전 11:58] |[2026. 3. 1. 오후 12:02] |[2026. 3. 14. 오후 11:59] |[2026. 3. 15. 오전 12:01] ",
        "١\u200f/٣\u200f/٢٠٢٦، ١١:٥٨ ص - |١/٣/٢٠٢٦، ١٢:٠٢ م - |١٤/٣/٢٠٢٦، ١١:٥٩ م - |١٥/٣/٢٠٢٦، ١٢:٠١ ص - ",
        "01.03.26, 11:58 vorm. - |01.03.26, 12:02 mittags - |14.03.26, 11:59 nachts - |15.03.26, 12:01 nachts - ",
        "1.3.26, 11:58 vormittags - |1.3.26, 12:02 mittags - |14.3.26, 11:59 abends - |15.3.26, 12:01 nachts - ",
        "01/03/2026 11:58:00: |01/03/2026 12:02:00: |14/03/2026 23:59:00: |15/03/2026 00:01:00: ",
        "[11:58, 01/03/2026] |[12:02, 01/03/2026] |[23:59, 14/03/2026] |[00:01, 15/03/2026] ",
        "26/02/28 11:58 - |26/02/28 12:02 - |26/03/31 23:59 - |26/04/01 00:01 - ",
        "1 Mar 2026, 11:58 - |1 Mar 2026, 12:02 - |31 Mar 2026, 23:59 - |1 Apr 2026, 00:01 - ",
        "Jun 1, 2026, 11:58 AM - |Jun 1, 2026, 12:02 PM - |Jun 30, 2026, 11:59 PM - |Jul 1, 2026, 12:01 AM - ",
        "[01-Dec-25, 11:58:00] |[01-Dec-25, 12:02:00] |[31-Dec-25, 23:59:00] |[01-Jan-26, 00:01:00] ",
        "1. März 2026 um 11:58 - |1. März 2026 um 12:02 - |31. März 2026 um 23:59 - |1. April 2026 um 00:01 - ",
        "1 de abr. de 2026 11:58 - |1 de abr. de 2026 12:02 - |30 de abr. de 2026 23:59 - |1 de mai. de 2026 0:01 - ",
        "[11:58, 1 juin 2026] |[12:02, 1 juin 2026] |[23:59, 30 juin 2026] |[00:01, 1 juil. 2026] ",
    ],
)
def test_whatsapp_in_each_locale(starts):
    lines = [f"{start}{who}: {text}" for start, (who, text) in zip(starts.split("|"), SAID, strict=True)]
    assert texts(converted(whatsapp(*lines), ANN, gap="10m")) == LAMP


ANDROID = [
    "13/03/2026, 09:00 - Messages and calls are end-to-end encrypted.",
    '13/03/2026, 09:00 - Bo changed the subject from "Lamps" to "Re: lamps"',
    "13/03/2026, 09:00 - Ann: Morning!",
    "13/03/2026, 09:01 - Bo: Two things:",
    "",
    "[13/03/2026, 08:00:00] Cy: pasted",
    "13/03/2026, 09:01 - Bo: <Medien ausgeschlossen>",
    "13/03/2026, 09:01 - Bo: IMG-20260313-WA0001.jpg (файл добавлен)",
    "This lamp.",
    "13/03/2026, 09:02 - \u202a+44\xa07700\xa0900123\u202c: <div>",
    "13/03/2026, 09:03 - Ann: This message was deleted",
    "13/03/2026, 09:03 - Ann: See main.py (line 3) <This message was edited>",
    "13/03/2026, 09:04 - Bo: Thanks",
]


@pytest.mark.parametrize("saved", SAVED)
def test_whatsapp_keeps_only_what_people_typed(saved):
    Path("chat.txt").write_bytes(SAVED[saved]("\n".join(ANDROID) + "\n"))
    staged = converted("chat.txt", ANN)
    asked = "Two things:\n\n[13/03/2026, 08:00:00] Cy: pasted\nThis lamp.\n\n<div>"
    assert (texts(staged), list(staged.lines)) == ([[asked, "See main.py (line 3)"]], [3])
    left_out = (
        "2 notices; 2 attachments; 1 deleted message; 1 turn before the first question; 1 turn after the last answer"
    )
    assert staged.notes[-1] == f"chat.txt: left out {left_out}."


def test_a_chat_without_a_named_speaker_is_not_called_too_small():
    assert check(whatsapp(*ANDROID), type="auto", batch_size=4).errors == {"unknown-role": 1}


def test_whatsapp_on_ios_marks_what_the_app_wrote():
    said = [
        "Lamps: \u200eNachrichten und Anrufe sind Ende-zu-Ende-verschlüsselt.",
        "~\u202fBo: \u200eBild weggelassen",
        "~\u202fBo: Dark. \u200e<Anhang: 00000012-PHOTO.jpg>",
        "Ann: Manual.pdf • \u200e3 Seiten \u200eDokument weggelassen",
        "Ann: Try the fuse. \u200e<Diese Nachricht wurde bearbeitet.>",
    ]
    name = whatsapp(*(f"[13.03.26, 09:00:00] {each}" for each in said))
    assert texts(converted(name, ANN, "user=Bo")) == LAMP[:1]
    name = whatsapp("[13.03.26, 09:00:00] Bo: Wo?", "\u200e[13.03.26, 09:00:00] Ann: Hier \u200eBild weggelassen")
    assert texts(converted(name, ANN)) == [["Wo?", "Hier"]]


def test_a_turn_that_is_lost_ends_the_conversation():
    said = ["Bo: Dark.", "Ann: Try the fuse.", "Bo: Two and two?", "Ann: You deleted this message"]
    said += ["Bo: <Media omitted>", "Ann: A nice dog!", "Cy: Private.", "Ann: Sorry, Cy.", "Bo: Still dark."]
    name = whatsapp(*(f"13/03/2026, 09:00 - {each}" for each in (*said, "Ann: We will replace it.")))
    assert texts(converted(name, ANN, "skip=Cy")) == LAMP


def test_a_line_with_another_kind_of_time_is_part_of_its_message():
    plan = "Here:\n3/16/26, 12:00 - Lunch: pizza"
    name = whatsapp("3/13/26, 9:00 AM - Bo: When?", f"3/13/26, 9:01 AM - Ann: {plan}")
    assert texts(converted(name, ANN)) == [["When?", plan]]


def test_day_and_month_are_asked_for_only_where_they_matter():
    def lines(*stamps):
        return whatsapp(*(f"{stamp} - {who}: {text}" for stamp, (who, text) in zip(stamps, SAID, strict=True)))

    assert texts(converted(lines("1/2/26, 09:00", "1/2/26, 09:01", "2/2/26, 09:00", "2/2/26, 09:01"), ANN)) == LAMP
    # Read with the month first, this chat would go back from December to January.
    assert texts(converted(lines("11/2/26, 23:59", "12/2/26, 00:01", "1/3/26, 09:00", "1/3/26, 09:01"), ANN)) == LAMP
    unclear = lines("1/2/26, 23:59", "2/2/26, 00:01", "3/2/26, 09:00", "3/2/26, 09:01")
    [bad] = converted(unclear, ANN).bad
    assert [str(each) for each in bad.fault.remedies] == ["--map dates=day-first", "--map dates=month-first"]
    assert texts(converted(unclear, ANN, "dates=day-first")) == LAMP
    assert check(unclear, map=[ANN]).suggestion is None


@pytest.mark.parametrize("given", [{}, {"type": "auto"}, {"map": ["assistant=Anne"]}])
def test_without_an_assistant_the_speakers_are_listed_and_nothing_is_suggested(given):
    report = check(whatsapp(*ANDROID), **given)
    assert not report.ok and report.suggestion is None
    assert "'Bo' (3), 'Ann' (2), '+44 7700 900123' (1)" in report.findings[0].hint


def test_a_log_is_no_chat_and_a_named_type_still_reads_lines():
    log = whatsapp("[2026-03-01 09:00:00] INFO: started", "[2026-03-01 09:00:01] app.ERROR: failed", name="log.txt")
    assert converted(log).type == "text"
    assert ([fault.rule for fault in converted(log).faults], converted(log, type="text").faults) == (
        ["log-by-line"],
        [],
    )
    assert converted(whatsapp(*ANDROID), type="text").rows == len(ANDROID) - 1


PIECES = [
    *ANDROID,
    "99/99/9999, 09:00 - Bo: x",
    "1/1/1, 1:11 - ",
    "٣/٣/٣ ٣:٣٣ م - :",
    "\u200e",
    "\r",
    "\n",
    ": ",
    "<",
    "²",
]


def test_a_damaged_chat_gives_whole_exchanges_or_findings():
    chance = random.Random(0)
    for _ in range(60):
        pieces = [piece[chance.choice([0, 0, 1, 5]) :] for piece in chance.choices(PIECES, k=12)]
        for row in read_jsonl(converted(whatsapp(*ANDROID[:4], chance.choice(["\n", ""]).join(pieces)), ANN).path):
            roles = [message["role"] for message in row["messages"]]
            assert roles == ["user", "assistant"] * (len(roles) // 2)


def telegram(id=1, **more):
    messages = [
        {"id": n, "type": "message", "date": TIMES[n], "from": who, "from_id": f"user{len(who)}", "text": text}
        for n, (who, text) in enumerate(SAID)
    ]
    messages[1]["text"] = ["Try the ", {"type": "bold", "text": "fuse"}, "."]
    messages[2]["photo"] = "photos/1.jpg"
    extra = {"id": 9, "type": "message", "date": TIMES[1], "from": "Ann", "text": "Not mine."}
    messages[2:2] = [extra | {"forwarded_from": None}, extra | {"type": "service"}, extra | {"text": "", "file": "x"}]
    return {"name": "Bo", "type": "personal_chat", "id": id, "messages": messages} | more


@pytest.mark.parametrize("options", [{}, {"indent": 1}, {"indent": 1, "sort_keys": True}])
def test_telegram_chat_and_account(options):
    staged = converted(write_json("result.json", telegram(), **options), "assistant=user3")
    assert texts(staged) == LAMP
    assert staged.notes[-1] == "result.json: left out 2 attachments; 1 forwarded message; 1 notice."
    account = {"about": "Here is the data you requested.", "contacts": {"about": "", "list": [{"first_name": "Bo"}]}}
    account |= {"chats": {"about": "", "list": [telegram(1), telegram(2, messages=[])]}}
    account |= {"left_chats": {"list": [telegram(3)]}, "last": 1}
    assert texts(converted(write_json("result.json", account, **options), ANN)) == LAMP * 2


def test_telegram_topics_stay_apart_and_a_cut_file_is_reported():
    def message(id, reply, who, text):
        return {"id": id, "type": "message", "date": TIMES[0], "from": who, "text": text, "reply_to_message_id": reply}

    topics = [{"id": id, "type": "service", "date": TIMES[0], "action": "topic_created"} for id in (1, 2)]
    said = [message(3, 1, *SAID[0]), message(4, 2, *SAID[2]), message(5, 3, *SAID[1]), message(6, 2, *SAID[3])]
    name = write_json("result.json", telegram(messages=topics + said), indent=1)
    assert texts(converted(name, ANN)) == LAMP
    whole = Path(name).read_bytes()
    for size in range(80, len(whole), 37):
        Path(name).write_bytes(whole[:size])
        assert not check(name, map=[ANN]).ok


def slack():
    def message(n, user, text, **more):
        return {"type": "message", "user": user, "text": text, "ts": f"{1772366280 + n}.000100", **more}

    thread = {"thread_ts": "1772366281.000100"}
    first = [
        message(0, "U1", "<@U1> has joined the channel", subtype="channel_join"),
        message(1, "U1", "Is 1 &lt; 2 &amp;amp; so on, <@U2>?", **thread),
        message(2, "U1", "Docs for <#C1|dev>, <!here>?"),
        message(3, "U2", "<https://a.test/b|Here> or <http://a.test|a.test>."),
    ]
    return {
        "users.json": [{"id": "U1", "name": "bo", "profile": {}}, {"id": "U2", "name": "a", "real_name": "Ann"}],
        "channels.json": [{"id": "C1", "name": "dev"}],
        "dev/2026-03-01.json": first,
        "dev/2026-03-03.json": [message(200000, "U2", "Yes.", **thread)],
        "test/2026-03-01.json": [message(5, "U2", "Alone.")],
    }


@pytest.mark.parametrize("speaker", ["Ann", "U2"])
@pytest.mark.parametrize("as_zip", [True, False])
def test_slack_threads_names_and_channels_named_like_splits(speaker, as_zip):
    for name, value in slack().items():
        write_json(f"export/{name}", value)
    source = write_zip("export.zip", slack()) if as_zip else "export"
    assert "export of Slack" in check(source).findings[0].message
    assert list(freeze(source, "copy", map=[f"assistant={speaker}"]).report.splits) == ["train"]
    assert read_jsonl(Path("copy/train.jsonl")) == [
        chat("Is 1 < 2 &amp; so on, @Ann?", "Yes."),
        chat("Docs for #dev, @here?", "Here (https://a.test/b) or a.test."),
    ]


def test_discord_table_newest_first():
    rows = [
        [len(who), f"{who}#0001", f"{time}.0000000+01:00", text, "", ""]
        for time, (who, text) in zip(TIMES, SAID, strict=True)
    ]
    rows += [[3, "Ann#0001", TIMES[1], "Pinned a message.", "", ""], [3, "Ann#0001", TIMES[1], "", "a.png", ""]]
    header = ["AuthorID", "Author", "Date", "Content", "Attachments", "Reactions"]
    assert texts(converted(write_table("general.csv", header, *reversed(rows)), ANN)) == LAMP
    own = write_table("messages.csv", ["ID", "Timestamp", "Contents", "Attachments"], [1, TIMES[0], "Hi", ""])
    with pytest.raises(DataprepError, match="only your own messages"):
        converted(own, ANN)


def test_discord_json_and_exports_that_overlap():
    messages = [
        {"type": "Reply", "timestamp": time, "content": text, "author": {"name": who * 2, "nickname": who}}
        for time, (who, text) in zip(TIMES, SAID, strict=True)
    ]
    messages[0] |= {"content": "<@7> <:sad:12>", "mentions": [{"id": "7", "name": "Ann"}]}
    messages.append(messages[3] | {"type": "ChannelPinnedMessage"})
    export = {"guild": {"id": "1"}, "channel": {"id": "2", "type": "GuildTextChat"}, "messages": messages, "count": 5}
    wanted = [["@Ann :sad:", "Try the fuse."], LAMP[1]]
    assert texts(converted(write_json("all/a.json", export, indent=2), ANN)) == wanted
    write_json("all/b.json", export)
    assert check("all", map=[ANN]).counts["repeated-message"] == 2
    assert texts(converted("all", ANN, fix=["repeated-message"])) == wanted


@pytest.mark.parametrize("times", [TIMES, UNIX, [1000 * time for time in UNIX]])
def test_a_gap_cuts_a_table_without_ids(times):
    rows = [[who, time, text] for time, (who, text) in zip(times, SAID, strict=True)]
    name = write_table("channel.csv", ["Author", "Timestamp", "Content"], *reversed(rows))
    assert texts(converted(name, ANN, type="transcript", gap="1h 30m")) == LAMP
    assert texts(converted(name, ANN, gap="30d")) == [[*LAMP[0], *LAMP[1]]]
    assert "'Ann' (2), 'Bo' (2)" in converted(name, gap="1h").bad[0].fault.hint
    with pytest.raises(DataprepError, match="--gap 6h"):
        converted(name)
    with pytest.raises(DataprepError, match="with its unit"):
        converted(name, ANN, gap="6")


@pytest.mark.slow
def test_the_guide_takes_a_chat_to_an_evaluated_adapter(model):
    lines = [
        f"{1 + n // 2:02}/03/2026, {9 + 12 * (n % 2)}:0{turn} - {who}: {words(8, n + 99 * turn)}"
        for n in range(60)
        for turn, who in enumerate(("Bo", "Ann Lee"))
    ]
    write_zip("chat.zip", {"WhatsApp Chat with Bo.txt": "\n".join(lines), "notes.txt": "An attachment."})
    page = (Path(__file__).parents[2] / "docs/chat-exports.md").read_text().replace("\\\n", "")
    look, train, evaluate = map(shlex.split, re.findall("^mlx-dataprep (.*)", page, re.M))
    assert "'Ann Lee' (60)" in cli(*look).stdout
    done = cli(*train, "--model", model, "--num-layers", 2, "--learning-rate", 1e-3)
    assert done.returncode == 0, done.stdout + done.stderr
    done = cli(*evaluate, "--max-tokens", 4)
    assert done.returncode in (0, 1) and "Loss per token" in done.stdout, done.stdout + done.stderr
