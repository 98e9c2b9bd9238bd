import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import PrepareOperator, open_dataset
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import DataError
from airflow_torch.features import Categorical, Column, Label, Numeric, Tokens
from airflow_torch.prepare import pool, tasks
from airflow_torch.prepare.chunks import plan_chunks
from airflow_torch.prepare.encoding import counts
from airflow_torch.prepare.encoding.fitted import load_features
from tests.support.prepare import files_under, run_prepare, stored

TRAIN = pa.table({"age": [10, 30], "city": ["b", "a"], "text": ["x y", "y"], "kind": ["no", "yes"]})
VALID = pa.table({"age": [1020], "city": ["c"], "text": ["z x"], "kind": ["yes"]})
FEATURES = {
    "x": Numeric(["age"]),
    "city": Categorical(["city", "age"]),
    "words": Tokens("text"),
    "y": Label("kind"),
    "age": Column("age"),
}


def fitted(result):
    return load_features(open_dataset(result).manifest.features)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_features_are_fitted_on_train_alone(workspace, source, compression, monkeypatch):
    monkeypatch.delattr(pool, "Worker")  # a small job starts none
    dataset = source(train=TRAIN, valid=VALID)
    result = run_prepare(workspace, dataset, features=FEATURES, compression=compression)

    assert (result["rows"], result["reused"]) == ({"train": 2, "valid": 1}, False)
    assert stored(result, "valid") == {
        "x": [[100]],
        "city": [[1, 1]],
        "words": [[1, 2]],
        "y": [1],
        "age": [1020],
    }
    assert fitted(result)["city"].vocabularies == [["a", "b"], [10, 30]]
    assert open_dataset(result).schema.field("y").metadata == {b"dtype": b"int64"}


def test_the_loader_hands_out_the_stated_tensors(workspace, tmp_path):
    from airflow_torch.training import Loader

    grid = np.arange(24, dtype="float32").reshape(4, 2, 3)
    table = pa.table({"ragged": [[1], [2, 3], [], None], "grid": grid.tolist(), "kind": list("abab")})
    pq.write_table(table, tmp_path / "in.parquet")
    features = {"r": Column("ragged"), "g": Column("grid", dtype="float32"), "y": Label("kind")}
    loader = Loader(
        run_prepare(workspace, tmp_path / "in.parquet", features=features),
        "train",
        batch_size=4,
        shuffle=False,
    )

    (batch,) = loader
    assert batch["r"].tolist() == [[1, 0], [2, 3], [0, 0], [0, 0]]
    assert batch["r_lengths"].tolist() == [1, 2, 0, 0]
    assert batch["g"].tolist() == grid.tolist()
    assert (str(batch["y"].dtype), loader.features["y"].classes) == ("torch.int64", ["a", "b"])


def test_a_label_first_seen_outside_train_publishes_nothing(workspace, source):
    dataset = source(train=TRAIN, valid=VALID)
    with pytest.raises(DataError, match=r"Split 'valid'.*column 'city': found 'c'"):
        run_prepare(workspace, dataset, features={"y": Label("city")})
    assert not files_under(workspace)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": {"x": Numeric(["agee"])}}, "'agee'.*Did you mean 'age'"),
        ({"features": {"x": Numeric(["city"])}}, "column 'city'.*needs numbers"),
        ({"features": {"w": Tokens("text"), "w_lengths": Column("age")}}, "'w_lengths' clashes"),
        ({"features": [Numeric("age")]}, "must map names"),
        ({}, "nothing to prepare"),
        ({"features": FEATURES, "compression": "rar"}, "compression must be one of"),
        ({"features": FEATURES, "transform_kwargs": {"a": 1}}, "transform is not"),
        ({"transform": "module.name"}, "must be a function"),
        ({"transform": lambda batch: {}, "transform_kwargs": {"a": 1}}, "unexpected keyword argument 'a'"),
    ],
)
def test_bad_arguments_fail_without_retries_before_spark_is_asked(workspace, source, arguments, message):
    with pytest.raises(AirflowFailException, match=message):
        run_prepare(workspace, source(train=TRAIN), spark_conn_id="never_looked_up", **arguments)


def test_numeric_names_the_first_cell_that_is_no_number(workspace, source):
    rows = pa.table({"fare": ["1.5", None, "NA", "-2", "ca. 5", "<3"]})
    with pytest.raises(AirflowFailException, match=r"column 'fare'.*needs numbers.*'ca\. 5'.*nullValue"):
        run_prepare(workspace, source(train=rows), features={"x": Numeric("fare")})


def test_fitting_needs_a_train_split(workspace, source):
    with pytest.raises(AirflowFailException, match=r"only \['test'\]"):
        run_prepare(workspace, source(test=TRAIN), features=FEATURES)


def test_an_empty_input_is_a_clear_error(workspace, tmp_path):
    pq.write_table(TRAIN.slice(0, 0), tmp_path / "empty.parquet")
    with pytest.raises(DataError, match=r"'train'.*has no rows"):
        run_prepare(workspace, tmp_path / "empty.parquet", features=FEATURES)


def test_one_giant_row_group_becomes_bounded_shards_in_order(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "SHARD_BYTES", 1 << 20)
    pq.write_table(pa.table({"id": np.arange(400_000)}), tmp_path / "giant.parquet")
    dataset = open_dataset(
        run_prepare(workspace, tmp_path / "giant.parquet", features={"id": Column("id")}, compression="none")
    )
    assert len(dataset.files()) == 4
    assert np.array_equal(dataset.to_arrow()["id"], np.arange(400_000))


def test_the_next_input_is_fetched_during_the_work(source, monkeypatch):
    read, fetched = ShardReader.read, threading.Semaphore(0)

    def announcing_read(*arguments):
        fetched.release()
        return read(*arguments)

    dataset = open_dataset(source(train=[TRAIN, TRAIN]))
    monkeypatch.setattr(ShardReader, "read", announcing_read)
    (chunk,) = plan_chunks({"train": dataset.readers("train")})
    batches = chunk.batches(None)
    next(batches)
    assert fetched.acquire(timeout=30)
    assert fetched.acquire(timeout=30)


@pytest.mark.usefixtures("chunk_per_block")
def test_a_column_with_too_many_values(workspace, source, monkeypatch):
    monkeypatch.setattr(counts, "MAX_VOCABULARY", 50)
    table = pa.table({"id": [f"u{n}" if n % 4 else f"hot{n % 12}" for n in range(1200)]})
    results = [
        run_prepare(workspace, source(train=shards), features={"id": Categorical("id", max_size=10)})
        for shards in ([table], [table.slice(start, 40) for start in range(0, 1200, 40)])
    ]
    assert [fitted(result)["id"].vocabularies for result in results] == [[["hot0", "hot4", "hot8"]]] * 2
    with pytest.raises(DataError, match=r"column 'id'.*over 50 distinct values.*max_size"):
        run_prepare(workspace, source(train=table), features={"id": Categorical("id")})


def test_features_and_kwargs_are_templates(workspace, source):
    with DAG("templates"):
        operator = PrepareOperator(
            task_id="prepare",
            workspace=workspace,
            dataset=source(train=TRAIN),
            transform=lambda batch, name: {name: batch["text"]},
            transform_kwargs={"name": "{{ column }}"},
            features={"words": Tokens("{{ column }}", max_length="{{ length }}")},
        )
    operator.render_template_fields({"column": "renamed", "length": 1})
    assert stored(operator.execute({})) == {"words": [[2], [3]]}
