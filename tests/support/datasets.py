"""Small datasets, written through the real commit path."""

import pyarrow as pa

from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.parts import find_parts, record_part
from airflow_torch.datasets.writer import write_shard
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location

FAMILY = digest("days")


def write_dataset(workspace, splits, *, kind="arrow", key=None, options=None, **writer_settings):
    """`splits` maps a name to a table, or to a list of tables with one for each shard."""
    splits = {name: [part] if isinstance(part, pa.Table) else part for name, part in splits.items()}
    with begin_dataset(Location.parse(workspace, options), key) as attempt:
        shards = {
            name: [
                write_shard(attempt.folder, name, number, table.to_batches(), kind=kind, **writer_settings)
                for number, table in enumerate(tables)
            ]
            for name, tables in splits.items()
        }
        return attempt.commit(kind, next(iter(splits.values()))[0].schema, shards)


def day_key(day):
    return digest(day)


def write_part(attempt, day, rows=10):
    table = pa.table({"day": [day] * rows, "id": range(day * rows, (day + 1) * rows)})
    folder = attempt.part_folder(FAMILY, day_key(day))
    shard = write_shard(folder, "train", 0, table.to_batches(), kind="parquet")
    return record_part(folder, table.schema, {"train": [shard]}, sources=[str(day)], attachment=b"counts")


def write_days(workspace, days, *, key=None, options=None, rows=10):
    """A dataset with a part for each day. It writes only those that it does not find."""
    workspace = Location.parse(workspace, options)
    found = find_parts(workspace, FAMILY, map(day_key, days))
    with begin_dataset(workspace, key) as attempt:
        parts = [found.get(day_key(day)) or write_part(attempt, day, rows) for day in days]
        return attempt.commit_parts("parquet", parts[0].schema, ["train"], parts)
