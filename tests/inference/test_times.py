"""New rows whose times have another type than in training."""

from datetime import date, datetime

import pyarrow as pa
import pytest
import torch

from airflow_torch import features, training
from airflow_torch.errors import DataError
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.storage.location import Location
from tests.inference.test_scoring import assert_same, batch_of
from tests.support.datasets import write_dataset
from tests.support.predict import saved
from tests.support.prepare import run_prepare

DATES = pa.array([date(1969, 12, 30), date(2024, 5, 1), date(2024, 5, 3)])
MIDNIGHTS = DATES.cast(pa.timestamp("us"))
FEATURES = {"x": features.Numeric("at"), "c": features.Categorical("at"), "raw": features.Column("at")}
WAYS = {"features": {"features": FEATURES}, "transform": {"transform": lambda rows: rows}, "plain": None}


def trained_on(values, arguments, folder):
    """The saved model's inputs, and the loader's batch."""
    dataset = write_dataset(folder, {"train": pa.table({"at": values})}, kind="parquet").uri
    dataset = run_prepare(folder, dataset, **arguments) if arguments else dataset
    [batch] = training.Loader(dataset, batch_size=3, shuffle=False)
    return ModelInputs.read_beside(Location.parse(saved(torch.nn.Linear(1, 1), dataset, folder))), batch


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("trained", [DATES, MIDNIGHTS.cast(pa.timestamp("ms"))], ids=["date", "timestamp"])
def test_dates_and_midnights_give_the_same_batch(tmp_path, trained, way):
    inputs, wanted = trained_on(trained, WAYS[way], tmp_path)

    for kind in (pa.date32(), pa.timestamp("s"), pa.timestamp("ns"), pa.timestamp("us", "America/Lima")):
        assert_same(batch_of(inputs, {"at": MIDNIGHTS.cast(kind)}), wanted)
    with pytest.raises(DataError, match=r"in training, and now holds int64\. Cast it in refine"):
        batch_of(inputs, {"at": [1, 2, 3]})


def test_lists_of_dates_and_nulls(tmp_path):
    dates = pa.array([DATES.to_pylist(), None, [None]])
    inputs, wanted = trained_on(dates, {"features": {"at": features.Column("at", fill=-1)}}, tmp_path)

    assert_same(batch_of(inputs, {"at": dates.cast(pa.list_(pa.timestamp("us")))}), wanted)


@pytest.mark.parametrize(
    ("trained", "new", "message"),
    [
        (DATES, [datetime(2024, 5, 1, 9)], "a date in training.*not at midnight"),
        (MIDNIGHTS, pa.array([1], pa.duration("us")), "a timestamp in training, and now holds duration"),
        ([1, 2, 3], DATES, "a number in training, and now holds date"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, trained, new, message):
    inputs, _ = trained_on(trained, WAYS["features"], tmp_path)

    with pytest.raises(DataError, match=message):
        batch_of(inputs, {"at": new})
