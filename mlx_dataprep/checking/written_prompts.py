"""Finds the prompts in a plain text of --exclude, which may hold its answer too, or a whole list of questions."""

import re

_TEMPLATE_TOKEN = re.compile(r"<[|｜][^<>\n]{1,24}>|</?s>|<[be]os>|<(?:start|end)_of_turn>|\[INST\]|<</?SYS>>")
_ANSWERERS = "a|answer|response|output|solution|assistant|model|bot|ai|gpt"
_ANSWER_START = re.compile(
    rf"(?im)^[#*\s]{{0,8}}(?:{_ANSWERERS})\**[ \t]*(?:[:：]|$)|\s(?-i:A|Answer|Assistant|ASSISTANT):|\[/INST\]|答案?："
)
_LIST_MARKER = re.compile(r"\s*(?:\(?\d{1,5}[.)]|[-*+•]|#{1,6})\s+")
_ASKER = re.compile(r"(?i)\s*\**(?:q|question|problem|prompt|user|human|instruction) ?\d*\** ?[:：]\**\s*|问题?：")


def bare(text: str) -> str:
    """Without a list's number or bullet in front, and a word such as `Question:`."""
    for opening in (_LIST_MARKER, _ASKER):
        text = text[found.end() :] if (found := opening.match(text)) else text
    return text


def prompts_in(text: str) -> tuple[str, list[str]]:
    """What stands before the answer, and the lines that may be prompts of their own."""
    text = _TEMPLATE_TOKEN.sub("\n", text).strip()
    answer = _ANSWER_START.search(text, 1)
    head = text[: answer.start()] if answer else text
    lines = [line for line in head.splitlines() if line.strip()]
    items = [line for line in lines if _LIST_MARKER.match(line)]
    questions = [line for line in text.splitlines() if _ASKER.match(line) or line.rstrip().endswith(("?", "？"))]
    # A template's turn ends at a blank line here. Without any marker, the first line may be the prompt.
    last = head.strip().rpartition("\n\n")[2].removeprefix("user\n") if answer else "".join(lines[:1])
    own = [*questions, *(items if 2 * len(items) > len(lines) else ()), last]
    return head, list(dict.fromkeys(bare(_ANSWER_START.split(each)[0]).strip() for each in own))
