"""Finds the threads that could issue a collective while a process's main thread waits."""

import os
import threading
import traceback
from types import FrameType

from ..places import owner

DISTRIBUTED = os.path.join("torch", "distributed", "")


def helper_threads(frames: dict[int, FrameType]) -> tuple[bool, ...]:
    """Whether each such thread is busy. Libraries' daemons, such as a progress bar, are ignored."""
    busy = []
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and (frame := frames.get(thread.ident or 0)):
            files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
            if not thread.daemon or any(owner(f) == "user" or DISTRIBUTED in f for f in files):
                busy.append(not _waits_for_work(frame))
    return tuple(busy)


def _waits_for_work(frame: FrameType) -> bool:
    """Whether a thread is idle: it waits on a queue or an event, or is a pool's idle worker."""
    if owner(frame.f_code.co_filename) != "python":
        return False
    is_endless = frame.f_code.co_name == "wait" and frame.f_locals.get("timeout", 0) is None
    return is_endless or frame.f_code.co_name == "_worker"
