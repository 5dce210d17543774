"""Maps the speakers' names in a dataset to the roles that chat templates know."""

import re
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase

from mlx_dataprep.errors import UsageError, closest, did_you_mean
from mlx_dataprep.findings import Fault, Remedy, plural, quoted
from mlx_dataprep.formats.fields import Reading, listed
from mlx_dataprep.records import Message
from mlx_dataprep.settings.dataset import SPEAKER_KEYS

ROLES = ("system", "user", "assistant", "tool")
CALL = "function_call"  # an assistant turn whose text is a tool call
SKIP = "skip"  # a speaker whose messages are left out
_ROLE_NAMES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
}
_OLD_AXOLOTL_ROLES = {"input": "user", "output": "assistant"}
# What help desks call their speakers. A role is certain only if the whole name is one of these.
_STAFF = "(customer|client|tech|technical|user|human|live)? ?(support|service|services|care|success|help ?desk)"
_CERTAIN = {
    SKIP: re.compile("((internal|private|staff|agent|team) )?(notes?)|(internal|private)( comment)?"),
    "assistant": re.compile(
        f"{_STAFF}( (agent|team|rep|representative|staff))?|((human|live) )?agent|staff|operator|admin|advis[eo]r"
        "|teammate|representative|outbound|outgoing"
    ),
    "user": re.compile("customer|client|end ?user|requester|visitor|contact|caller|guest|inbound|incoming"),
}
# These words only hint at a role. The first role with one wins, so Customer Support is not the customer.
_LIKELY = {
    SKIP: re.compile(r"\b(notes?|internal|private|auto|automation|automated|trigger|event|activity)\b"),
    "assistant": re.compile(r"\b(agent|support|staff|operator|admin|advis[eo]r|service|care|success|team|rep|desk)\b"),
    "user": re.compile(r"^(customer|client|user|visitor|caller|guest) ?\d+$|\((customer|client|user|visitor)\)"),
}
_MAX_REMEMBERED = 10_000


def prepare_roles(reading: Reading) -> None:
    """Validate the `roles` and `roles_to_train` options and the mapped speakers, and store them in `reading`."""
    reading.roles = dict(_ROLE_NAMES)
    reading.mapped_speakers = {
        key: _names(names) for key, names in reading.mapping.items() if names and key in SPEAKER_KEYS
    }
    for key, value in reading.options.get("roles", {}).items():
        role = _OLD_AXOLOTL_ROLES.get(key, key)
        if role in (*ROLES, CALL):
            reading.roles |= dict.fromkeys(map(str.lower, [value] if isinstance(value, str) else value), role)
        elif value in ROLES:
            reading.roles[key.lower()] = value
        else:
            raise UsageError(f"roles: {quoted(key)} is none of {', '.join(ROLES)}.{did_you_mean(key, ROLES)}")
    trained = reading.options.get("roles_to_train", ["assistant"])
    for name in [trained] if isinstance(trained, str) else trained:
        role, _ = _look_up(name, reading)
        if role is None:
            raise UsageError(f"roles_to_train: {quoted(name)} is not a role.{did_you_mean(name, reading.roles)}")
        reading.trained.add(role.replace(CALL, "assistant"))


def role_of(speaker: str, reading: Reading) -> str | None:
    """The speaker's role, which may be CALL or SKIP, or None if the speaker is unknown."""
    if speaker in reading.speakers:
        return reading.speakers[speaker]
    role, is_mapped = _look_up(speaker, reading)
    if role and is_mapped:
        reading.found.add(role)
        reading.asked.add(role)
    if len(reading.speakers) < _MAX_REMEMBERED:
        reading.speakers[speaker] = role
    return role


def is_mapped(speaker: str, reading: Reading) -> bool:
    return _look_up(speaker, reading)[1]


def everyone_else_is_user(reading: Reading) -> None:
    """In a stream of chat, naming the assistant is enough."""
    if "assistant" in reading.mapped_speakers and not any("*" in names for names in reading.mapped_speakers.values()):
        reading.mapped_speakers.setdefault("user", ["*"])


def _look_up(speaker: str, reading: Reading) -> tuple[str | None, bool]:
    """The role, and whether --map gave it. Mapped names win over patterns, then come the usual names, and last `*`."""
    name = ",".join(_names(speaker))
    mapped = reading.mapped_speakers
    spellings = (name, name.replace("-", "_"))
    # The lists are compared as text, so that a name with a comma in it matches too.
    roles = [role for role, names in mapped.items() if any(f",{each}," in f",{','.join(names)}," for each in spellings)]
    roles = roles or [
        role
        for role, names in mapped.items()
        if any("*" in each and each != "*" and fnmatchcase(name, each.replace("[", "[[]")) for each in names)
    ]
    if not roles:
        plain = speaker.strip().lower()
        if usual := reading.roles.get(plain) or reading.roles.get(plain.replace("-", "_")):
            return usual, False
        roles = [role for role, names in mapped.items() if "*" in names]
    if len(roles) > 1:
        raise UsageError(f"--map makes the speaker {quoted(speaker)} both {roles[0]} and {roles[1]}. Keep one.")
    return (roles[0], True) if roles else (None, False)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.lower().split(",")]


def with_weight(message: Message, reading: Reading, trained: bool | None = None) -> Message:
    """Add a `weight` where training differs from the default, which trains only the assistant."""
    if trained is None:
        trained = message["role"] in reading.trained
    if trained != (message["role"] == "assistant"):
        message["weight"] = int(trained)
    return message


def count_skipped(speaker: str, reading: Reading) -> None:
    name = speaker.strip().lower()
    reading.skipped[name if name in reading.skipped or len(reading.skipped) < 20 else "others"] += 1


def skip_notes(reading: Reading) -> list[str]:
    """Say how many messages `skip=` left out."""
    if not (names := reading.mapping.get(SKIP)):
        return []
    if not reading.skipped:
        return [f"skip={names} matched no message."]
    counts = ", ".join(f"{quoted(name)} {count:,}" for name, count in reading.skipped.most_common())
    return [f"skipped {plural(reading.skipped.total(), 'message')} ({counts})."]


def map_flags(pairs: Iterable[tuple[str, str]]) -> str:
    """--map flags that can be pasted into a shell."""
    return " ".join(f"--map {key}={shlex.quote(value)}" for key, value in pairs)


def _words(speaker: str) -> str:
    return " ".join(re.split(r"[\s_-]+", speaker.strip().lower()))


def is_certain(speaker: str) -> bool:
    """Whether the name leaves no doubt about the role that `likely_roles` gives it."""
    return any(names.fullmatch(_words(speaker)) for names in _CERTAIN.values())


def likely_roles(speakers: Iterable[str]) -> list[tuple[str, str]]:
    """(role, speaker) for each speaker whose name suggests a role."""
    pairs = []
    for speaker in (each for each in speakers if len(each) <= 40):
        roles = [role for role, names in _CERTAIN.items() if names.fullmatch(_words(speaker))]
        roles += [role for role, words in _LIKELY.items() if words.search(_words(speaker))]
        pairs += [(roles[0], speaker)] if roles else []
    return sorted(pairs, key=lambda pair: SPEAKER_KEYS.index(pair[0]))


def unknown_speaker(speaker: str, reading: Reading, subject: str = "The message") -> Fault:
    name = speaker.strip()
    fault = Fault("unknown-role", f"{subject} has the unknown role {quoted(speaker)}.")
    if len(name) > 40 or likely_roles([name]) or not (near := closest(name, reading.roles)):
        return with_speaker_choices(fault, [name])
    meant, skip = (
        Remedy.unsafe(map=(f"{role}={name}",)) for role in (reading.roles[near].replace(CALL, "assistant"), SKIP)
    )
    hint = f"Correct it, or add {meant}. To leave its messages out, add {skip}."
    return fault._replace(message=f"{fault.message} Did you mean {near!r}?", hint=hint, remedies=(meant, skip))


def with_speaker_choices(fault: Fault, speakers: list[str]) -> Fault:
    """Say how to give roles to unknown speakers. Leaving them out is always offered, since they may be staff notes."""
    likely = likely_roles(speakers)
    others = [speaker for speaker in speakers if speaker not in {name for _, name in likely}]
    name = others[0] if len(speakers) == 1 and others and 0 < len(others[0]) <= 40 else "NAME"
    user, assistant, skip = (Remedy.unsafe(map=(f"{role}={name}",)) for role in ("user", "assistant", SKIP))
    hint = f"{user} or {assistant} gives a speaker a role, and {skip} leaves the speaker's messages out."
    if others and name == "NAME":
        hint = f"No role is known for {listed(others, 8)}: {hint} --map 'user=*' takes every other speaker."
    if not likely:
        return fault._replace(hint=hint, remedies=(user, assistant, skip))
    pairs = tuple(f"{role}={speaker}" for role, speaker in likely)
    guess = Remedy.safe(map=pairs) if all(map(is_certain, speakers)) else Remedy.unsafe(map=pairs)
    return fault._replace(hint=f"Try adding {guess}. {hint}", remedies=(guess,))
