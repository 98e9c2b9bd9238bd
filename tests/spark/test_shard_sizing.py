import random

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch.spark.repartition.shard_sizing import COMPRESSION, split_into_shards

# Runs of rows: how many, how long each is, and whether it compresses.
RUNS = st.lists(st.tuples(st.integers(0, 400), st.integers(0, 1000), st.booleans()), min_size=1, max_size=5)


def stored_size(batches):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_batches(batches), sink, compression=COMPRESSION)
    return sink.getvalue().size


@settings(max_examples=60)
@given(RUNS, st.integers(10_000, 200_000), st.integers(1, 2000))
def test_shards_hold_every_row_in_order_and_stay_under_twice_the_target(runs, target, batch_rows):
    noise = random.Random(0)
    values = [
        bytes(length) if compresses else noise.randbytes(length)
        for rows, length, compresses in runs
        for _ in range(rows)
    ]
    batches = pa.table({"x": pa.array(values, pa.binary())}).to_batches(batch_rows)

    shards = [list(shard) for shard in split_into_shards(batches, target, uniform=False)]

    assert [value for shard in shards for batch in shard for value in batch["x"].to_pylist()] == values
    assert all(stored_size(shard) <= 2 * target for shard in shards)
