"""A column gives the same values through `Column` as straight from plain Parquet."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from math import nan

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException
from hypothesis import given
from hypothesis import strategies as st

from airflow_torch import open_dataset
from airflow_torch.datasets import limits
from airflow_torch.datasets.columns.scalars import from_decimals
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.features import Categorical, Column, Label, Numeric, Tokens
from airflow_torch.loading.loader import Loader
from airflow_torch.prepare import bad_rows
from airflow_torch.prepare.encoding import counts
from tests.support.columns import as_text, dense, loaded, sparse, vectors
from tests.support.prepare import run_prepare, stored

BIG = 2**53 + 1
ADDRESSES = [{"zip": 7, "geo": {"lat": 0.5}, "city": "b c"}, {"zip": 8, "geo": None, "city": "a"}]


@pytest.fixture
def plain(tmp_path):
    def write(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet", row_group_size=2, **options)
        return tmp_path / "in.parquet"

    return write


@pytest.fixture(params=["prepared", "plain"])
def load(request, workspace):
    def load(source, *names):
        if request.param == "plain":
            return loaded(source, columns=names)
        return loaded(run_prepare(workspace, source, features={name: Column(name) for name in names}))

    return load


def test_scalars(plain, load):
    instant = datetime(1970, 1, 1, 0, 0, 2, tzinfo=UTC)
    cases = {
        **{f"{n}": (np.array([np.iinfo(n).max], n), np.iinfo(n).max) for n in ("int8", "int64", "uint64")},
        **{n: (np.array([0.5], n), 0.5) for n in ("float16", "float32")},
        **{
            u: (pa.array([instant], pa.timestamp(u, "Asia/Tokyo")), 2_000_000)
            for u in ("s", "ms", "us", "ns")
        },
        "no zone": ([instant.replace(tzinfo=None)], 2_000_000),
        "time": (pa.array([time(0, 0, 2)], pa.time32("ms")), 2_000_000),
        "duration": (pa.array([timedelta(seconds=-2)], pa.duration("ns")), -2_000_000),
        "date": ([date(1969, 12, 31)], -1),
        "price": ([Decimal("99.70")], 99.7),
        "wide": (pa.array([Decimal("0.1")], pa.decimal128(38, 18)), 0.1),
        "whole": (pa.array([Decimal(BIG)], pa.decimal128(38, 0)), BIG),
        "a.b \"c\" 'd' `e` 名前": ([True], True),
    }
    source = plain({name: values for name, (values, _) in cases.items()})
    assert load(source, *cases) == as_text({name: [value] for name, (_, value) in cases.items()})


def test_sparks_old_timestamps_do_not_wrap_around(plain, load):
    source = plain({"t": [datetime(9999, 12, 31)]}, use_deprecated_int96_timestamps=True)
    assert load(source, "t") == as_text({"t": [253_402_214_400_000_000]})


def test_lists(plain, load):
    grid = np.arange(24.0).reshape(4, 2, 3).tolist()
    source = plain({"r": [[1], [2, 3], [], None], "grid": grid, "n": [[[1], [2, 3]], [None], [], [[4]]]})
    assert load(source, "r", "grid", "n") == as_text(
        {
            "r": [[1, 0], [2, 3], [0, 0], [0, 0]],
            "r_lengths": [1, 2, 0, 0],
            "grid": grid,
            "grid_lengths": [2] * 4,
            "grid_lengths_2": [[3, 3]] * 4,
            "n": [[[1, 0], [2, 3]], [[0, 0], [0, 0]], [[0, 0], [0, 0]], [[4, 0], [0, 0]]],
            "n_lengths": [2, 1, 0, 1],
            "n_lengths_2": [[1, 2], [0, 0], [0, 0], [1, 0]],
        }
    )


def test_vectors(plain, load):
    source = plain({"v": vectors(None, None, dense(1, 2, 3), sparse(3, {2: 5}), sparse(3, {}))})
    assert load(source, "v") == as_text(
        {"v": [[nan] * 3, [nan] * 3, [1.0, 2.0, 3.0], [0.0, 0.0, 5.0], [0.0] * 3]}
    )


def test_fields_of_structs_and_a_real_column_of_that_name_wins(plain, load):
    stops = [None, [{"x": 1, "at": "a"}, {"x": 2, "at": "b"}]]
    source = plain({"address": ADDRESSES, "address.zip": [1, 2], "a.b": [{"c.d": 3}] * 2, "stops": stops})
    assert load(source, "address.geo.lat", "address.zip", "a.b.c.d", "stops.x") == as_text(
        {
            "address.geo.lat": [0.5, nan],
            "address.zip": [1, 2],
            "a.b.c.d": [3, 3],
            "stops.x": [[0, 0], [1, 2]],
            "stops.x_lengths": [0, 2],
        }
    )


def test_partition_columns_alone(tmp_path, load):
    for folder in ("day=1970-01-03/my%20n=5", "day=1970-01-04/my%20n=6"):
        (tmp_path / "in" / folder).mkdir(parents=True)
        pq.write_table(pa.table({"x": [1, 2]}), tmp_path / "in" / folder / "a.parquet")
    assert load(tmp_path / "in", "day", "my n") == as_text({"day": [2, 2, 3, 3], "my n": [5, 5, 6, 6]})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, None, BIG], "a null"),
        ([Decimal("12345678901234567.89")], "12345678901234567.89 has more digits"),
        ([Decimal(2**63)], f"{2**63} does not fit int64"),
        (pa.array([1], pa.timestamp("ns")), "microseconds"),
        (vectors(dense(1), dense(1), sparse(2, {})), "sizes 1 and 2"),
        (vectors(sparse(2, {2: 1})), "index"),
        (vectors(sparse(2, {1: 1, 0: 1})), "rising"),
        (vectors(None), "null"),
        (vectors(sparse(2**31 - 1, {})), "a row may take at most"),
    ],
)
def test_a_value_that_would_change_is_refused_by_name(plain, load, values, message):
    with pytest.raises(DataError, match=f"olumn 'c'.*{message}"):
        load(plain({"c": values}), "c")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adress.zip", "Did you mean 'address.zip'"),
        ("tags", "cannot become"),
        ("vectors", "cannot become"),
    ],
)
def test_a_wrong_column_is_refused_from_the_schema(plain, load, monkeypatch, name, message):
    monkeypatch.delattr("airflow_torch.datasets.reader.ShardReader._read")
    monkeypatch.delattr("airflow_torch.datasets.reader.ShardReader.stream")
    tags = pa.array([[("k", 1)]] * 2, pa.map_(pa.string(), pa.int8()))
    lists = pa.FixedSizeListArray.from_arrays(vectors(dense(1), dense(2)), 1)
    with pytest.raises((ConfigurationError, AirflowFailException), match=message) as raised:
        load(plain({"address": ADDRESSES, "tags": tags, "vectors": lists}), name)
    assert name in str(raised.value)


@pytest.mark.parametrize("name", ["address", "address.city"])
def test_text_in_a_struct_is_a_list_in_the_loader_and_no_column_to_prepare(plain, workspace, name):
    source = plain({"address": ADDRESSES})
    [batch] = Loader(source, batch_size=2, shuffle=False, columns=[name])

    assert batch["address.city"] == pa.table({"a": ADDRESSES}).flatten()["a.city"].to_pylist()
    with pytest.raises((ConfigurationError, AirflowFailException), match=r"address\.city"):
        run_prepare(workspace, source, features={name: Column(name)})


def test_a_dtype_decides_what_has_no_exact_form(plain, workspace):
    source = plain({"id": [1, None, BIG], "u": [Decimal(2**64 - 1)] * 3, "d": [Decimal(1) / 3] * 3})
    features = {
        "id": Column("id", fill=-1),
        "u": Column("u", dtype="uint64"),
        "d": Column("d", dtype="double"),
    }
    assert loaded(run_prepare(workspace, source, features=features)) == as_text(
        {"id": [1, -1, BIG], "u": [2**64 - 1] * 3, "d": [1 / 3] * 3}
    )
    with pytest.raises(DataError, match=f"column 'id': the integer {BIG} is beyond"):
        run_prepare(workspace, source, features={"id": Column("id", dtype="float64")})


@given(digits=st.integers(-(10**17), 10**17), scale=st.integers(1, 18), precision=st.sampled_from([18, 38]))
def test_a_decimal_becomes_the_nearest_float_that_prints_as_it(digits, scale, precision):
    value = Decimal(digits).scaleb(-scale)
    values = pa.array([0, value, None], pa.decimal128(precision, scale))[1:]
    assert from_decimals(values, "float64").to_pylist() == [float(value), None]
    if Decimal(repr(float(value))) == value:
        assert from_decimals(values).to_pylist() == [float(value), None]
    else:
        with pytest.raises(DataError, match="more digits"):
            from_decimals(values)


@pytest.mark.parametrize("transform", [None, lambda batch: batch])
def test_every_feature_reads_fields_and_numeric_reads_vectors(plain, workspace, transform):
    source = plain(
        {"a": ADDRESSES, "m": pa.table({"v": vectors(dense(1, 4), sparse(2, {0: 3}))}).to_struct_array()}
    )
    features = {
        "x": Numeric(["a.zip", "m.v"]),
        "c": Categorical("a.city"),
        "y": Label("a.zip"),
        "t": Tokens("a.city"),
        "v": Column("m.v", dtype="int8"),
    }
    assert stored(run_prepare(workspace, source, features=features, transform=transform)) == {
        "x": [[-1, -1, 1], [1, 1, -1]],
        "c": [[3], [2]],
        "y": [0, 1],
        "t": [[3, 4], [2]],
        "v": [[1, 4], [3, 0]],
    }


def test_a_transform_may_hand_vectors_on(plain, workspace):
    result = run_prepare(workspace, plain({"v": vectors(sparse(2, {1: 3}), None)}), transform=lambda b: b)
    assert loaded(result) == as_text({"v": [[0.0, 3.0], [nan, nan]]})


def test_long_sparse_vectors_are_written_out_a_few_at_a_time(source, workspace, monkeypatch):
    size, seen, apply = 1 << 20, [], bad_rows.apply_features
    monkeypatch.setattr(
        bad_rows, "apply_features", lambda f, b, *rest: seen.append(len(b)) or apply(f, b, *rest)
    )
    rows = pa.table({"v": vectors(*(sparse(size, {row: 1}) for row in range(20_000)))})  # 168 GB in full

    batch = next(iter(Loader(source(train=rows), batch_size=2, shuffle=False, prefetch=0)))
    result = run_prepare(workspace, source(train=rows[:5]), features={"v": Column("v", dtype="int8")})

    assert (batch["v"].shape, batch["v"].nonzero().tolist()) == ((2, size), [[0, 0], [1, 1]])
    assert (seen, result["rows"]) == ([2, 2, 1], {"train": 5})


def test_too_many_columns_or_levels_are_refused_from_the_footer(plain, monkeypatch):
    def nested(levels):
        return {"x": nested(levels - 1)} if levels else 1

    assert list(loaded(plain({"c": [nested(32)]})).values()) == ["[1]"]
    with pytest.raises(DataError, match=r"in\.parquet has over 32 levels .* column 'c'"):
        open_dataset(plain({"c": [nested(33)]}))
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    with pytest.raises(DataError, match=r"in\.parquet has 3 columns, and at most 2"):
        open_dataset(plain({name: [1] for name in "abc"}))


@pytest.mark.parametrize("large", [list(range(200)), [[1] * 200]])
def test_a_row_over_the_limit_is_refused(plain, load, monkeypatch, large):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 150)
    with pytest.raises(DataError, match=r"column (is )?'c' takes .* at most 150"):
        load(plain({"c": [[], large]}), "c")


def test_a_vocabulary_of_long_texts_is_refused(plain, workspace, monkeypatch):
    monkeypatch.setattr(counts, "MAX_VOCABULARY_BYTES", 1000)
    run_prepare(workspace, plain({"c": ["a" * 400] * 9}), features={"c": Categorical("c")})
    with pytest.raises(DataError, match="column 'c': its distinct values take over 1,000 bytes"):
        run_prepare(workspace, plain({"c": [c * 400 for c in "abc"]}), features={"c": Categorical("c")})
