"""A quick first search for many texts at once, in lines of JSON that are not parsed.

A line is reduced to a skeleton of its letters and digits, which one pass searches for a short anchor from each text.
"""

import re
import string
import unicodedata
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import msgspec
from ahocorasick_rs import BytesAhoCorasick, Implementation

_OTHER_SIGNS = re.compile(r"[^\x00-\x7f\w]+")
_ANCHOR_BYTES, _ANCHOR_CHOICES = 14, 4
_MOST_FOR_A_TABLE = 20_000  # anchors. The fastest automaton takes 2 KiB for each.
# The letters of JSON's escapes are left out too, so that `\n` leaves no trace.
_IN_SKELETON = set((string.ascii_letters + string.digits).encode()) - set(b"bfnrtBFNRT")
_NOT_IN_SKELETON = bytes(byte for byte in range(128) if byte not in _IN_SKELETON)
_LOWER = bytes(range(256)).lower()


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def anchors_of(words: str) -> list[bytes]:
    """A few pieces of the skeleton of some folded words, from their end to their start."""
    skeleton = words.encode().translate(None, _NOT_IN_SKELETON)
    room = max(len(skeleton) - _ANCHOR_BYTES, 0)
    starts = dict.fromkeys(room * step // (_ANCHOR_CHOICES - 1) for step in reversed(range(_ANCHOR_CHOICES)))
    return [skeleton[start : start + _ANCHOR_BYTES] for start in starts]


@dataclass
class AnchorScreen:
    """A task for the workers, each of which builds its automaton once."""

    anchors: list[bytes]

    def __call__(self, lines: list[bytes]) -> list[tuple[int, int]]:
        """Each line's number with the number of each anchor that it has."""
        skeletons = list(map(_skeleton, lines))
        ends = list(accumulate(map(len, skeletons)))
        hits = self._automaton.find_matches_as_indexes(b"".join(skeletons), overlapping=True)
        return sorted({(bisect_right(ends, start), anchor) for anchor, start, _ in hits})

    @cached_property
    def _automaton(self) -> BytesAhoCorasick:
        kind = Implementation.DFA if len(self.anchors) <= _MOST_FOR_A_TABLE else None
        return BytesAhoCorasick(self.anchors, implementation=kind)

    def __reduce__(self) -> tuple[type, tuple[list[bytes]]]:
        return AnchorScreen, (self.anchors,)


def _skeleton(line: bytes) -> bytes:
    if b"\\u" in line:
        line = msgspec.json.encode(msgspec.json.decode(line))
    if not line.isascii():
        line = _OTHER_SIGNS.sub("", folded(line.decode())).encode()
    return line.translate(_LOWER, _NOT_IN_SKELETON)
