"""The peak memory of this whole process. MLX's own figure counts only arrays, and not its compiled steps."""

import ctypes
import os
import re
import resource
from contextlib import suppress
from pathlib import Path

# macOS's rusage_info_v4 is 37 words of 64 bits, and ri_lifetime_max_phys_footprint is the 31st.
_RUSAGE_INFO_V4, _WORDS, _MAX_FOOTPRINT = 4, 37, 30


def process_peak_bytes() -> int:
    with suppress(OSError):  # Linux, whose ru_maxrss starts from the peak of the parent process
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text(errors="replace")):
            return int(found[1]) * 1024
    # On macOS the resident size leaves out Metal's buffers; the footprint, which Activity Monitor shows, has them.
    words = (ctypes.c_uint64 * _WORDS)()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V4, words)
    return max(words[_MAX_FOOTPRINT], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
