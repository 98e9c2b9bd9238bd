"""Spark ML vectors as Arrow has them, and a whole dataset as one batch."""

import pyarrow as pa

from airflow_torch.loading.loader import Loader

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, entries):
    return {"type": 0, "size": size, "indices": list(entries), "values": list(entries.values())}


def vectors(*rows):
    return pa.array(rows, VECTOR)


def loaded(dataset, **arguments):
    """As text, in which NaN equals NaN and 1 differs from 1.0."""
    [batch] = Loader(dataset, batch_size=1000, shuffle=False, rank=0, world_size=1, **arguments)
    return as_text({name: tensor.tolist() for name, tensor in batch.items()})


def as_text(columns):
    return {name: repr(values) for name, values in columns.items()}
