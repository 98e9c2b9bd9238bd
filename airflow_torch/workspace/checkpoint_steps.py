"""The step that a training would resume from, by the names of its checkpoints' files. It needs no torch."""

import re

from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import ANY_RECEIPT, CHECKPOINT_PATTERN, FRAMEWORK_CHECKPOINT_PATTERN

_CHECKPOINT = re.compile(f"{CHECKPOINT_PATTERN}|{FRAMEWORK_CHECKPOINT_PATTERN}")


def committed_step(folder: Location) -> int | None:
    """Of one fit. None if it has never begun to save, and 0 while its first checkpoint lacks a receipt."""
    names = filter(None, (_CHECKPOINT.fullmatch(child.name) for child in folder.children()))
    found = [([int(number) for number in name.groups() if number], name[0]) for name in names]
    for numbers, name in sorted(found, reverse=True):
        receipts = list(filter(None, (ANY_RECEIPT.fullmatch(one.name) for one in (folder / name).children())))
        if receipts and len(receipts) == int(receipts[0][2] or 1):
            return numbers[-1]
    return 0 if found else None
