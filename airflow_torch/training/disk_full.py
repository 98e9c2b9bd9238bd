"""Says which disk is full when a checkpoint or a model cannot be written, in an error that is retried."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from airflow_torch.errors import AirflowTorchError
from airflow_torch.storage.disk_full import is_disk_full
from airflow_torch.storage.location import Location

# safetensors gives the cause only as text, and torch's writer only says that the file came out short.
_DISK_FULL = re.compile(
    "No space left on device|Disk quota exceeded|File too large"
    "|PytorchStreamWriter failed writing|unexpected pos \\d+ vs|iostream error"
)


@contextmanager
def explain_disk_full_in_training(
    what: str, folder: Location, *, via_temporary: bool = False
) -> Iterator[None]:
    """Files pass through the temporary folder if `folder` is remote, or with `via_temporary`."""
    try:
        yield
    except Exception as error:
        if not _is_disk_full(error):
            raise
        places = [Path(folder.uri)] if folder.is_local else []
        places += [Path(tempfile.gettempdir())] if via_temporary or not places else []
        disks = {_mount_of(place): place for place in reversed(places)}
        described = [
            f"the disk at {mount}, with {place}, has {shutil.disk_usage(mount).free / 1e6:,.1f} MB free"
            for mount, place in disks.items()
        ]
        raise AirflowTorchError(
            f"There is no room to write {what} to {folder}: {' and '.join(described)}. No space is left for "
            "it there, or a quota is reached. Earlier checkpoints are whole. Free some space, and run the "
            "task again."
        ) from error


def _is_disk_full(error: BaseException | None) -> bool:
    while error is not None:
        if is_disk_full(error) or _DISK_FULL.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def _mount_of(place: Path) -> Path:
    place = place.resolve()
    return next(one for one in (place, *place.parents) if one.is_mount())
