"""Small datasets, written through the real commit path."""

import pyarrow as pa

from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.writer import write_shard
from airflow_torch.storage.location import Location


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
