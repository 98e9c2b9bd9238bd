import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset
from airflow_torch.errors import DataError, UserCodeError
from airflow_torch.features import Categorical, Column, Numeric
from tests.support.prepare import files_under, run_prepare, stored


def numbers(*values):
    return pa.table({"n": values})


def test_every_kind_of_array_is_packed(workspace, source):
    def transform(batch):
        import torch

        n = batch["n"].to_numpy()
        return {
            "grid": np.ones((len(n), 3, 2), "float32").transpose(0, 2, 1),
            "tensor": torch.tensor(n, dtype=torch.bfloat16, requires_grad=True),
            "ragged": [list(range(size)) for size in n],
            "frames": [np.ones((size, 2), "uint8") for size in n],
            "arrow": pc.greater(batch["n"], 0),
            "series": batch.to_pandas()["n"],
        }

    result = run_prepare(workspace, source(train=numbers(0, 2)), transform=transform, compression="none")
    assert open_dataset(result).schema.types == [
        pa.list_(pa.list_(pa.float32(), 3), 2),
        pa.float32(),
        pa.list_(pa.int64()),
        pa.list_(pa.list_(pa.uint8(), 2)),
        pa.bool_(),
        pa.int64(),
    ]
    assert stored(result)["ragged"] == [[], [0, 1]]
    assert stored(result)["frames"] == [[], [[1, 1], [1, 1]]]


def test_rows_are_filtered_and_multiplied_in_order(workspace, source):
    def repeat_odd(batch, times):
        return {"n": [n for n in batch["n"].to_pylist() if n % 2 for _ in range(times)]}

    dataset = source(train=[numbers(2, 4), numbers(*range(2000))])
    result = run_prepare(workspace, dataset, transform=repeat_odd, transform_kwargs={"times": 3})
    assert stored(result)["n"] == np.repeat(np.arange(1, 2000, 2), 3).tolist()


def test_a_buffer_that_is_filled_again_keeps_its_earlier_values(workspace, source):
    buffer = np.zeros(1, "int64")

    def transform(batch):
        buffer[:] = batch["n"]
        return {"n": buffer}

    result = run_prepare(workspace, source(train=[numbers(1), numbers(2)]), transform=transform)
    assert stored(result) == {"n": [1, 2]}


@pytest.mark.parametrize("features", [None, {"ids": Column("ids"), "half": Column("half")}])
@pytest.mark.parametrize("one_task", [False, True])
def test_types_guessed_from_lists_end_as_one_schema(workspace, source, features, one_task, request):
    def transform(batch):
        n = batch["n"][0].as_py()
        return {"ids": [list(range(n))], "half": [[None, 1, 0.5][n]]}

    if not one_task:
        request.getfixturevalue("chunk_per_block")
    dataset = source(train=[numbers(0), numbers(1), numbers(2)], valid=numbers(0))
    result = run_prepare(workspace, dataset, transform=transform, features=features)
    assert repr(stored(result)) == "{'ids': [[], [0], [0, 1]], 'half': [nan, 1.0, 0.5]}"
    files = [file for split in result["rows"] for file in open_dataset(result).files(split)]
    assert {pa.ipc.open_file(file).schema for file in files} == {open_dataset(result).schema}


def test_features_read_the_transforms_output_and_it_sees_each_row_once(workspace, source, tmp_path):
    seen = tmp_path / "seen"

    def transform(batch):
        with seen.open("a") as file:
            file.write("x" * batch.num_rows)
        kept = [n for n in batch["n"].to_pylist() if n < 100]
        return {"name": [f"n{n}" for n in kept], "n": kept, "unused": ["text"] * len(kept)}

    features = {"name": Categorical("name"), "x": Numeric("n")}
    result = run_prepare(workspace, source(train=numbers(3, 1, 500)), transform=transform, features=features)
    assert stored(result) == {"name": [[3], [2]], "x": [[1], [-1]]}
    assert seen.read_text() == "xxx"
    assert len([file for file in files_under(workspace) if file.suffix == ".arrow"]) == 1


def test_a_misspelt_output_fails_on_the_first_batch(workspace, source):
    def transform(batch):
        assert batch["n"][0].as_py() == 0, "a second batch"
        return {"number": batch["n"]}

    with pytest.raises(AirflowFailException, match="Did you mean 'number'"):
        run_prepare(
            workspace,
            source(train=numbers(*range(999))),
            transform=transform,
            features={"x": Numeric("numbr")},
        )


def test_narrow_ids_reach_a_later_transform_as_int64(workspace, source):
    first = run_prepare(workspace, source(train=numbers(5)), features={"id": Categorical("n")})
    second = run_prepare(workspace, first, transform=lambda b: {"big": b["id"].flatten().to_numpy() * 100})
    assert stored(second) == {"big": [200]}


def test_an_exception_carries_the_users_traceback(workspace, source):
    def transform(batch):
        return {"n": 1 / 0}

    with pytest.raises(UserCodeError, match=r'(?s)ZeroDivisionError.*test_transform.py.*"n": 1 / 0'):
        run_prepare(workspace, source(train=numbers(1)), transform=transform)
    assert not files_under(workspace)


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda b: sys.exit(0), UserCodeError, "SystemExit"),
        (lambda b: None, AirflowFailException, "must return a dict"),
        (lambda b: {"a": 1}, AirflowFailException, "output 'a'.*one entry a row"),
        (lambda b: {"a": ["text"]}, AirflowFailException, "output 'a'.*cannot become a tensor"),
        (lambda b: {"a": [[1]], "a_lengths": [1]}, AirflowFailException, "clashes"),
        (lambda b: {"a": [1], "b": [1, 2]}, DataError, "equally many rows"),
        (lambda b: {"a": [1, "x"]}, DataError, "output 'a'.*cannot become an array"),
        (lambda b: {"a": [1, None]}, DataError, "output 'a'.*null"),
        (lambda b: {f"k{len(b)}": [1]}, DataError, "some batches only"),
        (lambda b: {"a": np.ones((1, len(b)))}, DataError, "1 values in one batch and 2 in another"),
        (lambda b: {"a": [2**53 + 1 if len(b) == 1 else 0.5]}, DataError, "output 'a'.*one dtype"),
        (lambda b: {"a": [1]} if len(b) == 1 else {}, DataError, "left split 'valid' empty"),
    ],
)
def test_bad_results_are_named(workspace, source, transform, error, message):
    with pytest.raises(error, match=message):
        run_prepare(workspace, source(train=numbers(1), valid=numbers(1, 2)), transform=transform)
