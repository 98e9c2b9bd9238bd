"""When a script last wrote in its checkpoint folder. The training library reports its own checkpoints."""

import re
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.layout import MIRROR_INDEX_NAME

NOT_A_SAVE = re.compile(rf"tfevents|\.(log|out|err)$|{re.escape(MIRROR_INDEX_NAME)}")
_LOOK_SECONDS = 10
_MOST_FILES = 10_000


def watch_own_checkpoints(
    folder: Path, is_needless: Callable[[], bool], on_save: Callable[[float], None]
) -> Heartbeat:
    """In a thread, since a shared disk may be slow. Files from before, which may be copies, do not count."""
    began = time.time()

    def look() -> None:
        if is_needless():
            return
        files = (one for one in islice(folder.rglob("*"), _MOST_FILES) if not NOT_A_SAVE.search(one.name))
        if (newest := max((one.stat().st_mtime for one in files if one.is_file()), default=0)) > began:
            on_save(newest)

    return Heartbeat(look, _LOOK_SECONDS, last_beat=look)
