import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch import open_dataset
from airflow_torch.features import Column, Tokens
from airflow_torch.prepare.narrowing import Narrower, narrow_schema
from airflow_torch.training import Loader
from tests.support.prepare import run_prepare

EDGES = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 62) for sign in (1, -1) for step in (-1, 0)]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(EDGES), max_size=2), min_size=1, max_size=3))
def test_the_common_type_holds_every_shard(shards):
    schema = pa.schema({"n": pa.int64()})
    narrowed = [Narrower()(pa.record_batch({"n": values}, schema)) for values in shards]
    common = narrow_schema(schema, [batch.schema for batch in narrowed])
    assert [batch.cast(common)["n"].to_pylist() for batch in narrowed] == shards


@pytest.mark.parametrize("by_transform", [False, True])
def test_integers_are_stored_narrow_and_handed_out_wide(workspace, source, chunk_per_block, by_transform):
    def rows(n, ids, big):
        return pa.table({"n": [n], "ids": pa.array([ids], pa.list_(pa.int32())), "big": [big]})

    dataset = source(train=[rows(200, [], 1), rows(-1, [1, 50_000], 2**40)], valid=rows(3, [3], 3))
    features = {name: Column(name) for name in ("n", "ids", "big")}
    how = {"transform": lambda batch: batch} if by_transform else {"features": features}
    result = open_dataset(run_prepare(workspace, dataset, **how))

    assert result.schema.types == [pa.int16(), pa.list_(pa.uint16()), pa.int64()]
    for file in result.files("train") + result.files("valid"):
        assert pa.ipc.open_file(file).schema.equals(result.schema, check_metadata=True)
    (batch,) = Loader(result, batch_size=2, shuffle=False)
    assert {name: (str(batch[name].dtype), batch[name].tolist()) for name in features} == {
        "n": ("torch.int64", [200, -1]),
        "ids": ("torch.int32", [[0, 0], [1, 50_000]]),
        "big": ("torch.int64", [1, 2**40]),
    }


def test_each_compression_gives_the_same_batches(workspace, source):
    dataset = source(train=pa.table({"ids": [[300] * 100] * 100}))
    sizes = {}
    for codec in ("none", "auto", "lz4", "zstd"):
        result = run_prepare(workspace, dataset, features={"ids": Tokens("ids")}, compression=codec)
        (batch,) = Loader(result, batch_size=100)
        assert batch["ids"].numpy().tobytes() == np.full(10_000, 300).tobytes()
        sizes[codec] = open_dataset(result).shards("train")[0].size
    assert sizes["none"] > 80_000 > 25_000 > sizes["auto"] > 20_000 > 5000 > max(sizes["lz4"], sizes["zstd"])
