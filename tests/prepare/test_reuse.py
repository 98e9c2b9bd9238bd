import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset
from airflow_torch.features import Categorical, Column
from airflow_torch.prepare import pool
from tests.support.prepare import run_prepare, stored


@pytest.fixture
def file(tmp_path):
    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


def scaled_by(factor):
    return lambda batch, shift=0: {"n": batch["n"].to_numpy() * factor + shift}


def test_reuse_starts_neither_a_pool_nor_spark(workspace, file, monkeypatch):
    first = run_prepare(workspace, file, transform=scaled_by(2), reuse=True)
    monkeypatch.delattr(pool, "LocalPool")
    for conn_id in (None, "never_looked_up"):
        again = run_prepare(workspace, file, transform=scaled_by(2), reuse=True, spark_conn_id=conn_id)
        assert again == {**first, "reused": True, "rows_built": 0}


def test_no_change_is_served_from_reuse(workspace, file):
    variants = [
        {"transform": scaled_by(2)},
        {"transform": scaled_by(2), "reuse": "False"},
        {"transform": scaled_by(3)},
        {"transform": lambda batch, shift=0: {"n": batch["n"].to_numpy() * 2 - shift}},
        {"transform": scaled_by(2), "transform_kwargs": {"shift": 1}},
        {"transform": scaled_by(2), "compression": "lz4"},
        {"transform": scaled_by(2), "features": {"n": Column("n")}},
        {"features": {"n": Column("n")}},
        {"features": {"m": Column("n")}},
        {"features": {"n": Column("n", dtype="int8")}},
        {"features": {"n": Categorical("n")}},
        {"features": {"n": Categorical("n", max_size=1)}},
    ]
    assert [one for one in variants if run_prepare(workspace, file, **{"reuse": True, **one})["reused"]] == []


def test_a_transform_runs_again_and_only_other_rows_change_the_fingerprint(workspace, file, monkeypatch):
    def transform(batch):
        return {"n": batch["n"].to_numpy() + int(os.environ["SHIFT"])}

    results = []
    for shift in "112":
        monkeypatch.setenv("SHIFT", shift)
        results.append(run_prepare(workspace, file, transform=transform, features={"n": Categorical("n")}))
    first, same, other = results
    assert not any(result["reused"] for result in results)
    assert open_dataset(other).manifest.features["n"]["vocabularies"] == [[3, 4]]
    assert first["fingerprint"] == same["fingerprint"] != other["fingerprint"]
    after = [run_prepare(workspace, result, features={"n": Column("n")}) for result in (first, same)]
    assert [result["reused"] for result in after] == [False, True]


def test_a_changed_file_of_the_same_size_is_read_again(workspace, file):
    run_prepare(workspace, file, transform=scaled_by(1), reuse=True)
    size = file.stat().st_size
    pq.write_table(pa.table({"n": [1, 3]}), file)
    assert file.stat().st_size == size
    assert stored(run_prepare(workspace, file, transform=scaled_by(1), reuse=True)) == {"n": [1, 3]}


def test_a_changed_code_folder_is_not_reused(workspace, file, tmp_path):
    table = tmp_path / "code" / "factor.txt"
    table.parent.mkdir()

    def transform(batch):
        return {"n": batch["n"].to_numpy() * int(table.read_text())}

    for factor in (2, 3):
        table.write_text(str(factor))
        result = run_prepare(workspace, file, transform=transform, code=table.parent, reuse=True)
        assert stored(result)["n"][0] == factor


def test_a_value_that_cannot_travel_is_named_even_on_small_data(workspace, file):
    lock = threading.Lock()
    with pytest.raises(AirflowFailException, match=r"Cannot send your code.*'lock'"):
        run_prepare(workspace, file, transform=lambda batch: {"n": [lock.locked()]})
