from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch import open_dataset
from airflow_torch.errors import DamagedDataError
from airflow_torch.node.staging import stage_share
from tests.support.datasets import write_dataset, write_days


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 5), st.booleans())
def test_shares_are_disjoint_complete_and_even(tmp_path_factory, sizes, nodes, is_plain):
    folder, rows = tmp_path_factory.mktemp("stage"), sum(sizes)
    nodes = min(nodes, rows)
    whole = pa.table({"id": range(rows)})
    parts = [whole.slice(sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    if is_plain:
        for index, part in enumerate(parts):
            pq.write_table(part, folder / f"{index}.parquet", row_group_size=7)
    dataset = (
        open_dataset(folder)
        if is_plain
        else write_dataset(folder, {"train": parts}, kind="parquet", block_bytes=64)
    )

    shares = []
    for node in range(nodes):
        stage_share(dataset, node, nodes, folder / f"node-{node}", lambda: None)
        shares.append(pq.read_table(folder / f"node-{node}/train")["id"].to_pylist())

    assert [row for share in shares for row in share] == list(range(rows))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_each_node_gets_rows_of_every_part(tmp_path):
    dataset = write_days(tmp_path, range(1, 6), rows=10)
    shares = []
    for node in range(3):
        stage_share(dataset, node, 3, tmp_path / f"node-{node}", lambda: None)
        shares.append(pq.read_table(tmp_path / f"node-{node}/train"))

    assert [len(share) for share in shares] == [17, 17, 16]
    assert all(set(share["day"].to_pylist()) == {1, 2, 3, 4, 5} for share in shares)
    order = [(name, "ascending") for name in dataset.schema.names]
    assert pa.concat_tables(shares).sort_by(order) == dataset.to_arrow().sort_by(order)


def test_a_damaged_or_missing_shard_is_refused(tmp_path):
    dataset = write_dataset(tmp_path, {"train": pa.table({"id": range(9)})}, kind="parquet")
    [shard] = map(Path, dataset.files())

    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(DamagedDataError, match=f"{shard.name} does not match its checksum"):
        stage_share(dataset, 0, 1, tmp_path / "node", lambda: None)
    shard.unlink()
    with pytest.raises(DamagedDataError, match=f"{shard.name} is missing"):
        stage_share(dataset, 0, 1, tmp_path / "node", lambda: None)
