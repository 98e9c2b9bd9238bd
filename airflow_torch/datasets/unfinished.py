"""Gives back the room that killed tasks took in a workspace on disk.

A task holds a lock on a claim, datasets/.unfinished/<boot>~<key>~<attempt>, while it writes. Some shared
file systems keep locks to one host, so a claim is only tested by the kernel under which it was made.
"""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from airflow_torch.datasets.manifest import MANIFEST_NAME
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.directories import subfolders
from airflow_torch.storage.host_locks import boot_id
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import PART_NAME, PARTS, UNFINISHED, UNFINISHED_MARKER


@contextmanager
def lock_while_writing(attempt: Location) -> Iterator[None]:
    """If this process is killed inside the block, `remove_unfinished` will remove the attempt's folder."""
    with ExitStack() as stack:
        with suppress(OSError):  # without locks, the folder stays
            if attempt.is_local:
                claims = _claims(attempt.parent.parent)
                claims.mkdir(parents=True, exist_ok=True)
                claim = claims / f"{boot_id()}~{attempt.parent.name}~{attempt.name}"
                # It gets its name once it is locked, or it could be taken for a dead task's.
                draft = claim.with_name(f".{claim.name}")
                stream = stack.enter_context(draft.open("wb"))
                stack.callback(draft.unlink, missing_ok=True)
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(draft.replace(claim).unlink, missing_ok=True)
        yield


def remove_unfinished(datasets: Location) -> None:
    claims = []
    with suppress(FileNotFoundError):  # a host without a boot id makes no claims
        claims = list(_claims(datasets).glob(f"{boot_id()}~*~*")) if datasets.is_local else []
    for claim in claims:
        # An error means that its task lives, or that another is clearing it.
        with suppress(OSError), claim.open("r+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            attempt = datasets / "/".join(claim.name.split("~")[1:])
            if not (attempt / MANIFEST_NAME).exists():
                discard(attempt)
            claim.unlink()


def discard(attempt: Location) -> None:
    """The manifest goes first and attempt.json last, so that no half-removed folder opens as a dataset."""
    (attempt / MANIFEST_NAME).remove()
    discard_unfinished_parts(attempt)
    for child in attempt.children():
        if child.name != UNFINISHED_MARKER:
            child.remove()
    attempt.remove()


def discard_unfinished_parts(attempt: Location) -> None:
    """Those that this attempt began. No other task can have come to use them."""
    families = []
    with suppress(FileNotFoundError, DamagedDataError):
        families = (attempt / UNFINISHED_MARKER).read_json().get("families", [])
    for family in families:
        for part in subfolders(attempt.parent.parent / PARTS / family):
            if part.name.endswith(attempt.name) and not (part / PART_NAME).exists():
                part.remove()


def _claims(datasets: Location) -> Path:
    return Path(datasets.uri, UNFINISHED)
