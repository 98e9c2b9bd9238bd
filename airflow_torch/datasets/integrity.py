"""Checks a dataset's files against its manifest, and reads them only where there is cause to."""

from contextlib import suppress

from airflow_torch.datasets.attachments import attachments_of
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import SUSPECT_NAME, Shard
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.hashing import digest, stream_checksum

# Reading this much costs less than starting a task does.
ALWAYS_READ_BYTES = 64 << 20


def check_listing(dataset: Dataset) -> str:
    """Refuse a shard that is missing or has another size. The result changes when a shard is written to."""
    entries = {entry.location.relative_to(dataset.folder): entry for entry in dataset.folder.files()}
    for shard in _shards(dataset):
        entry = entries.get(shard.path)
        if entry is None or entry.size != shard.size:
            found = f"has {entry.size} bytes" if entry else "is missing"
            raise DamagedDataError(f"Shard {dataset.folder / shard.path} of {shard.size} bytes {found}.")
    return digest([entries[shard.path].revision for shard in _shards(dataset)])


def check_dataset(dataset: Dataset, known_listing: str | None) -> str:
    """As `check_listing`, and by checksum too if a shard was touched or a reader has met damage."""
    listing, suspect = check_listing(dataset), dataset.folder / SUSPECT_NAME
    for file in attachments_of(dataset.manifest.features).values():
        file.read()
    is_small = sum(shard.size for shard in _shards(dataset)) <= ALWAYS_READ_BYTES
    if is_small or listing != known_listing or suspect.exists():
        for shard in _shards(dataset):
            _check_content(dataset, shard)
        with suppress(OSError):
            suspect.remove()
    return listing


def _check_content(dataset: Dataset, shard: Shard) -> None:
    file = dataset.folder / shard.path
    with file.open() as stream:
        found = stream_checksum(stream, 8 << 20)  # each read of a remote file is a request
    if found != shard.checksum:
        raise DamagedDataError(f"Shard {file} does not match its checksum.")


def _shards(dataset: Dataset) -> list[Shard]:
    return [shard for shards in dataset.manifest.splits.values() for shard in shards]
