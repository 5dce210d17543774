"""Says what the join of a transcript did and noticed."""

from collections import Counter

from mlx_dataprep.findings import plural

_ABOUT_CONVERSATIONS = {
    "spanning": "{} had messages in several files.",
    "all skipped": "{} had only skipped messages.",
    "tied": "{} had equal times for different speakers, and keep the file's order there.",
    "bot": "{} had a bot's message beside another answer. To leave the bot out, add --map skip=NAME.",
    "dotted": "dates such as 01.02.2026 are read as day, then month, which decides the order of {}."
    " Otherwise add --map dates=month-first.",
    "greeted": "in {} the assistant speaks first. To leave that out, add --map greeting=",
}
_SEEMS_REVERSED = (
    "most conversations start with an answer and end with the user. If the newest message comes first, add"
    " --map order=reversed; if not, add --map order="
)


def join_notes(counts: Counter[str], *, seems_reversed: bool) -> list[str]:
    joined = f"joined {plural(counts['messages'], 'message')} into {plural(counts['joined'], 'conversation')}."
    notes = [joined] if counts["joined"] else []
    if counts["private"]:
        notes.append(f"skipped {plural(counts['private'], 'private message')}.")
    for key, sentence in _ABOUT_CONVERSATIONS.items():
        notes += [sentence.format(plural(counts[key], "conversation"))] if counts[key] else []
    if counts["homeless"]:
        rows = plural(counts["homeless"], "row")
        notes.append(f"{rows} could not be assigned to a conversation, so some conversations may lack a message.")
    return notes + [_SEEMS_REVERSED] * seems_reversed
