"""A quick first search for many texts at once, in lines of JSON that are not parsed.

A line is reduced to a skeleton of its letters and digits, which is searched for an anchor from each text. Anchors of
full length are looked up by hash at every fourth byte, which is several times faster than an automaton of thousands.
The anchors of short texts get the automaton.
"""

import html
import json
import re
import string
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import msgspec
import numpy as np
from ahocorasick_rs import BytesAhoCorasick
from numpy.typing import NDArray

_ENTITY = re.compile(r"&#?\w{2,8};")
_OTHER_SIGNS = re.compile(r"[^\x00-\x7f\w]+")
_WINDOW, _STRIDE = 16, 4
_ANCHOR_BYTES, _ANCHOR_CHOICES = _WINDOW + _STRIDE - 1, 4
_SLOT_BITS = 22
_ODD = np.uint64(0x9E3779B97F4A7C15)
# The letters of JSON's escapes are left out too, so that `\n` leaves no trace.
_IN_SKELETON = set((string.ascii_letters + string.digits).encode()) - set(b"bfnrtBFNRT")
_NOT_IN_SKELETON = bytes(byte for byte in range(128) if byte not in _IN_SKELETON)
_LOWER = bytes(range(256)).lower()


def folded(text: str) -> str:
    if "&" in text:
        text = _ENTITY.sub(lambda found: html.unescape(found[0]), text)
    return unicodedata.normalize("NFKC", text).casefold()


def anchors_of(words: str) -> list[bytes]:
    """A few pieces of the skeleton of some folded words, from their end to their start."""
    skeleton = words.encode().translate(None, _NOT_IN_SKELETON)
    room = max(len(skeleton) - _ANCHOR_BYTES, 0)
    starts = dict.fromkeys(room * step // (_ANCHOR_CHOICES - 1) for step in reversed(range(_ANCHOR_CHOICES)))
    return [skeleton[start : start + _ANCHOR_BYTES] for start in starts]


@dataclass
class AnchorScreen:
    """A task for the workers, each of which builds its tables once."""

    anchors: list[bytes]

    def __call__(self, lines: list[bytes]) -> list[tuple[int, int]]:
        """Each line's number with the number of each anchor that it may have."""
        skeletons = list(map(_skeleton, lines))
        ends, text = list(accumulate(map(len, skeletons))), b"".join(skeletons)
        starts = (_STRIDE * np.flatnonzero(self._is_taken[_slots(text)])).tolist()
        hits = [(start, anchor) for start in starts for anchor in self._windows.get(text[start : start + _WINDOW], ())]
        if self._short:
            found = self._automaton.find_matches_as_indexes(text, overlapping=True)
            hits += [(start, self._short[index]) for index, start, _ in found]
        return sorted({(bisect_right(ends, start), anchor) for start, anchor in hits})

    def __reduce__(self) -> tuple[type, tuple[list[bytes]]]:
        return AnchorScreen, (self.anchors,)

    @cached_property
    def _windows(self) -> dict[bytes, list[int]]:
        """Wherever a whole anchor stands, one of these windows of it starts at a multiple of the stride."""
        windows = defaultdict(list)
        for number, anchor in enumerate(self.anchors):
            for start in range(_STRIDE) if len(anchor) == _ANCHOR_BYTES else ():
                windows[anchor[start : start + _WINDOW]].append(number)
        return windows

    @cached_property
    def _is_taken(self) -> NDArray[np.bool_]:
        taken = np.zeros(2**_SLOT_BITS, bool)
        taken[_slots(b"".join(self._windows))[:: _WINDOW // _STRIDE]] = True
        return taken

    @cached_property
    def _short(self) -> list[int]:
        return [number for number, anchor in enumerate(self.anchors) if len(anchor) < _ANCHOR_BYTES]

    @cached_property
    def _automaton(self) -> BytesAhoCorasick:
        return BytesAhoCorasick([self.anchors[number] for number in self._short])


def _slots(text: bytes) -> NDArray[np.uint64]:
    """A hash of the window at each multiple of the stride."""
    halves = np.ndarray((len(text) // _STRIDE + 2,), "<u8", text + bytes(_WINDOW), strides=(_STRIDE,))
    return (halves[:-2] * _ODD + halves[2:]) * _ODD >> np.uint64(64 - _SLOT_BITS)


def _skeleton(line: bytes) -> bytes:
    if b"\\u" in line:
        try:
            line = msgspec.json.encode(msgspec.json.decode(line))
        except msgspec.DecodeError:  # a NaN that --allow lets through
            line = json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace")
    if b"&" in line or not line.isascii():
        line = _OTHER_SIGNS.sub("", folded(line.decode())).encode()
    return line.translate(_LOWER, _NOT_IN_SKELETON)
