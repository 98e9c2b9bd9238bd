import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from airflow_torch import open_dataset
from airflow_torch.datasets.commit import begin_dataset, dataset_result, find_reusable
from airflow_torch.datasets.writer import write_shard
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.storage.location import Location
from tests.support.datasets import write_dataset

TABLE = pa.table(
    {
        "id": np.arange(5000),
        "a.b": [f"row {n}" if n % 7 else None for n in range(5000)],
        "tokens": [[n] * (n % 4) for n in range(5000)],
    }
)
FORMS = [("arrow", None), ("arrow", "lz4"), ("parquet", None), ("parquet", "zstd")]


@pytest.mark.parametrize(("kind", "compression"), FORMS)
def test_rows_come_back_in_order(tmp_path, kind, compression):
    splits = {"train": [TABLE.slice(0, 4000), TABLE.slice(4000)], "valid": TABLE.slice(0, 1)}
    written = write_dataset(tmp_path, splits, kind=kind, compression=compression, block_bytes=20_000)

    dataset = open_dataset(dataset_result(written, reused=False))

    assert dataset.rows == {"train": 5000, "valid": 1}
    assert len(dataset.shards("train")[0].blocks) > 3
    assert dataset.to_arrow("train").equals(TABLE)
    assert dataset.readers("valid")[0].read(0, ["a.b", "id"]).to_pylist() == [{"a.b": None, "id": 0}]


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_a_damaged_shard_is_named(tmp_path, kind, damage):
    dataset = write_dataset(tmp_path, {"train": TABLE}, kind=kind, block_bytes=20_000)
    shard = Path(dataset.files("train")[0])
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content[:100] if damage == "truncate" else content)
    if damage == "delete":
        shard.unlink()

    with pytest.raises(DamagedDataError, match=shard.name):
        open_dataset(dataset.uri).to_arrow("train")


def test_an_unknown_split_is_answered_with_the_nearest(tmp_path):
    dataset = write_dataset(tmp_path, {"train": TABLE, "valid": TABLE})
    with pytest.raises(ConfigurationError, match="Did you mean 'valid'"):
        dataset.files("validation")


def test_an_edited_or_newer_manifest_is_refused(tmp_path):
    manifest = Path(write_dataset(tmp_path, {"train": TABLE}).uri, "manifest.json")
    document = json.loads(manifest.read_text())

    manifest.write_text(json.dumps({**document, "splits": {"train": []}}))
    with pytest.raises(DamagedDataError, match="has changed"):
        open_dataset(manifest.parent)
    manifest.write_text(json.dumps({**document, "version": 99}))
    with pytest.raises(ConfigurationError, match="Upgrade airflow-torch"):
        open_dataset(manifest.parent)


def test_an_unfinished_attempt_is_no_dataset_and_leaves_the_last_one(tmp_path):
    good = write_dataset(tmp_path, {"train": TABLE}, key="k")
    workspace = Location.parse(tmp_path)

    with begin_dataset(workspace, "k") as attempt:
        write_shard(attempt.folder, "train", 0, TABLE.to_batches(), kind="parquet")
        with pytest.raises(DamagedDataError, match="did not finish"):
            open_dataset(attempt.folder.uri)

    assert not attempt.folder.exists()
    assert find_reusable(workspace, "k").uri == good.uri


def test_commit_drops_what_a_failed_task_left(tmp_path):
    with begin_dataset(Location.parse(tmp_path), "k") as attempt:
        _, kept = (write_shard(attempt.folder, "train", 0, TABLE.to_batches(), kind="arrow") for _ in "ab")
        dataset = attempt.commit("arrow", TABLE.schema, {"train": [kept]})

    assert [str(path) for path in Path(dataset.uri, "train").iterdir()] == dataset.files("train")


def test_a_dataset_that_lost_a_shard_is_not_reused(tmp_path):
    Path(write_dataset(tmp_path, {"train": TABLE}, key="k").files("train")[0]).unlink()
    assert find_reusable(Location.parse(tmp_path), "k") is None
