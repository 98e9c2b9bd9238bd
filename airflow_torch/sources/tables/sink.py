"""The files that a Structured Streaming query has committed to its folder."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

from airflow_torch.errors import DataError
from airflow_torch.storage.location import ListedFile, Location


def committed_files(root: Location, location: Location) -> list[ListedFile]:
    """Those at `location`, which lies in the sink at `root`."""
    names = _committed_names(root)  # first, since the query may be running
    entries = [entry for entry in location.files() if entry.location.name in names]
    if location == root and (gone := names - {entry.location.name for entry in entries}):
        raise DataError(
            f"The log of the streaming sink {root} names the file {min(gone)}, which is gone. Restore it."
        )
    return entries


def _committed_names(root: Location) -> set[str]:
    """Names alone: each is unique, and the log has the path under which the query knew the folder."""
    found = (root / "_spark_metadata").children()
    batches = {
        int(number): file for file in found if (number := file.name.removesuffix(".compact")).isdigit()
    }
    first = max((number for number, file in batches.items() if file.name.endswith(".compact")), default=0)
    wanted = range(first, max(batches, default=-1) + 1)
    if missing := [number for number in wanted if number not in batches]:
        raise DataError(f"The log of the streaming sink {root} lacks batch {missing[0]}. Restore it.")
    with ThreadPoolExecutor(8) as pool:
        logs = list(pool.map(lambda number: batches[number].read_bytes().splitlines()[1:], wanted))
    return {unquote(json.loads(line)["path"].rpartition("/")[2]) for lines in logs for line in lines}
