"""Evidence that a rank is at work, for scripts that report nothing. torch has no public way to tell.

Should these private names move, both functions go quiet, and tests/rank/test_torch_internals.py fails.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType


def count_collectives() -> int:
    """How many collective operations this rank has entered."""
    try:
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (KeyError, AttributeError, RuntimeError):
        return 0


def running_modules() -> tuple[int, ...]:
    """An id for each call of a torch module that the main thread is in. Any loop over a model changes it."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    calls = []
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            calls.append(id(frame))
        frame = frame.f_back
    return tuple(calls)
