import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torch import PrepareOperator, open_dataset
from airflow_torch.features import Numeric
from airflow_torch.prepare.spread import MOST_BINS, Spread
from tests.support.prepare import land, run_prepare


def merged(parts):
    return Spread.total(Spread(*json.loads(json.dumps(Spread.of(np.array(part))))) for part in parts)


@given(st.lists(st.lists(st.floats())))
def test_every_finite_number_is_counted_once(parts):
    finite = [number for part in parts for number in part if np.isfinite(number)]
    low, high, counts = merged(parts)
    assert (low, high, sum(counts)) == (min(finite, default=0), max(finite, default=0), len(finite))
    assert len(counts) <= MOST_BINS


@given(st.lists(st.lists(st.floats(width=32), min_size=1), min_size=1))
def test_it_does_not_matter_how_the_numbers_are_divided(parts):
    whole = Spread.of(np.concatenate(parts).astype(np.float32))
    assert json.dumps(merged(parts).counts) == json.dumps(whole.counts)


def test_the_bins_are_those_of_numpy():
    numbers = np.random.default_rng(0).normal(1000, 30, 10_000)
    low, high, counts = Spread.of(numbers)
    edges = np.arange(low // 8, high // 8 + 2) * 8
    assert counts == tuple(np.histogram(numbers, edges)[0])
    assert len(counts) >= MOST_BINS / 2


def test_reused_parts_count_in_prepares_picture(tmp_path):
    (lake := tmp_path / "lake").mkdir()
    arguments = {"dataset": lake, "features": {"x": Numeric(["x"])}}
    land(lake, 0, x=[0.0, 1.0, None, 1.0])
    first = run_prepare(tmp_path / "w", **arguments)
    land(lake, 1, x=[1.0, 39.0])

    result = run_prepare(tmp_path / "w", fitted_from=first, max_drift=False, **arguments)

    assert result["rows_built"] == 2
    assert open_dataset(result).manifest.details["spreads"] == {"x": [0, 39, [1, 3, *[0] * 37, 1]]}


@pytest.mark.parametrize("room", [64_000, 4000])
def test_a_report_that_is_cut_short_keeps_each_picture_whole(tmp_path, room):
    land(tmp_path, 0, **{f"c{at}": range(40) for at in range(120)})
    features = {"x": Numeric([f"c{at}" for at in range(120)])}
    source = tmp_path / "day-000.parquet"
    operator = PrepareOperator(task_id="p", workspace=tmp_path / "w", dataset=source, features=features)
    operator.execute({})

    report = operator._report.document(room)

    pictures = [part["spread"]["bars"] for part in report["features"][0]["parts"] if "spread" in part]
    assert len(json.dumps(report)) <= room
    assert set(pictures) == {"z" * 40}
