"""Tunes glibc's malloc to keep freed memory, so that each CPU step avoids page faults.

The setting cannot be undone, so only the command line and spawned ranks apply it. It does nothing
on other systems.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
