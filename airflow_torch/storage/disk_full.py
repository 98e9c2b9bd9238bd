"""Turns a full disk into an error that names the disk, and that Airflow retries."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_torch.errors import AirflowTorchError
from airflow_torch.storage.location import Location

_FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _FULL_DISK_ERRNOS


@contextmanager
def explain_disk_full(target: Location | None = None) -> Iterator[None]:
    """`target` is what the block writes to, where that is known."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        where = _describe_target(target, error)
        raise AirflowTorchError(
            f"There is no room to write to {where}: {os.strerror(error.errno or 0)}. "
            "Nothing was published, and earlier datasets are whole. Free some space or raise the limit, "
            "and run the task again."
        ) from error


def _describe_target(target: Location | None, error: OSError) -> str:
    temporary = f"the temporary folder {tempfile.gettempdir()}"
    if target is None:
        return error.filename or f"the workspace or {temporary}"
    return target.uri if target.is_local else f"{target}, or to {temporary} on the way there"
