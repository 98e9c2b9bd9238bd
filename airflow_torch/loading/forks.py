"""Keeps a forked child, such as a DataLoader's worker, from collecting its parent's garbage.

That garbage may hold the DDP model of an earlier training, and so its process group. gloo's destructor waits
for threads that a child does not have, and hangs or crashes there.
"""

import gc
import os
import threading
from functools import cache

_forking = threading.RLock()  # or one thread would take another's pause for the script's choice
_was_enabled: list[bool] = []


@cache
def keep_garbage_from_children() -> None:
    """For every later fork. A child still collects what it makes itself."""
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_freeze_and_resume)


def _pause() -> None:
    """Other hooks run in the child before ours, and could set off a collection."""
    _forking.acquire()
    _was_enabled.append(gc.isenabled())
    gc.disable()


def _resume() -> None:
    if _was_enabled.pop():
        gc.enable()
    _forking.release()


def _freeze_and_resume() -> None:
    gc.freeze()
    _resume()
