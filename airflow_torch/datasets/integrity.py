"""Checks the shards of a dataset or a part, and reads them only where there is cause to."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from airflow_torch.datasets.attachments import attachments_of
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import SUSPECT_NAME, Shard, all_shards, mark_suspect
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.hashing import digest, file_checksum, stream_checksum
from airflow_torch.storage.location import ListedFile, Location

# Reading this much costs less than starting a task does.
ALWAYS_READ_BYTES = 64 << 20
REMOTE_THREADS = 16
_CURE = "Run the task that wrote it again."


def list_shards(folder: Location, splits: dict[str, list[Shard]]) -> list[ListedFile]:
    """Each shard's file. Refuses one that is missing or has another size."""
    return _list(folder, splits)[0]


def check_listing(folder: Location, splits: dict[str, list[Shard]]) -> str:
    """As `list_shards`. The result changes when a shard is written to."""
    return digest([entry.revision for entry in list_shards(folder, splits)])


def check_shards(folder: Location, splits: dict[str, list[Shard]], known_listing: str | None) -> str:
    """As `check_listing`, and by checksum too if a shard was touched or a reader has met damage."""
    entries, suspects = _list(folder, splits)
    listing = digest([entry.revision for entry in entries])
    if listing != known_listing or suspects:
        for shard in all_shards(splits):
            with shard.file(folder).open() as stream:  # each read of a remote file is a request
                check_content(folder, shard, stream_checksum(stream, 8 << 20))
        for suspect in suspects:
            with suppress(OSError):
                suspect.remove()
    return listing


def check_dataset(dataset: Dataset, known_listing: str | None) -> str:
    for file in attachments_of(dataset.manifest.features).values():
        file.read()
    splits = dataset.manifest.splits
    return check_shards(dataset.folder, splits, None if is_small(splits) else known_listing)


def download_shard(folder: Location, shard: Shard, target: Path) -> None:
    """Refuses one that is missing or does not match its checksum."""
    try:
        shard.file(folder).download(target)
    except FileNotFoundError:
        raise DamagedDataError(f"Shard {shard.file(folder)} {shard.missing}. {_CURE}") from None
    check_content(folder, shard, file_checksum(target))


def check_content(folder: Location, shard: Shard, found_checksum: str) -> None:
    if found_checksum != shard.checksum:
        mark_suspect(shard.home(folder))  # for the other datasets that have this part
        raise DamagedDataError(f"Shard {shard.file(folder)} does not match its checksum. {_CURE}")


def is_small(*several: dict[str, list[Shard]]) -> bool:
    return sum(shard.size for splits in several for shard in all_shards(splits)) <= ALWAYS_READ_BYTES


def _list(folder: Location, splits: dict[str, list[Shard]]) -> tuple[list[ListedFile], list[Location]]:
    """Also gives the files in which readers have reported damage."""
    shards = all_shards(splits)
    homes = list({shard.home(folder) for shard in shards})
    with ThreadPoolExecutor(1 if folder.is_local else REMOTE_THREADS) as pool:
        entries = {entry.location: entry for files in pool.map(Location.files, homes) for entry in files}
    for shard in shards:
        entry = entries.get(shard.file(folder))
        if entry is None or entry.size != shard.size:
            found = f"has {entry.size} bytes" if entry else shard.missing
            raise DamagedDataError(f"Shard {shard.file(folder)} of {shard.size} bytes {found}.")
    suspects = [home / SUSPECT_NAME for home in homes if home / SUSPECT_NAME in entries]
    return [entries[shard.file(folder)] for shard in shards], suspects
