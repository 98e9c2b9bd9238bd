import json
import math
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.features import Categorical, Column, Label, Numeric, Tokens
from airflow_torch.prepare.encoding.apply import apply_features
from airflow_torch.prepare.encoding.fitted import check_features, dump_features, load_features
from airflow_torch.prepare.encoding.fitting import FeatureFitter

INF, NAN = math.inf, math.nan


def fit(feature, train):
    """By way of JSON, as a manifest holds it."""
    batch = pa.record_batch({"c": train})
    fitter = FeatureFitter(check_features({"f": feature}), batch.schema)
    for row in range(0, batch.num_rows, 2):
        fitter.add(batch.slice(row, 2))
    return load_features(json.loads(json.dumps(dump_features(fitter.fit()), allow_nan=False)))["f"]


def encode(fitted, values):
    return apply_features({"f": fitted}, pa.record_batch({"c": values})).column("f").to_pylist()


def fit_and_encode(feature, values):
    return encode(fit(feature, values), values)


def test_numeric_leaves_missing_and_infinite_values_out_of_the_fit():
    values = [1.0, None, INF, NAN, -INF, 3.0]
    fitted = fit(Numeric("c"), values)
    assert (fitted.width, fitted.mean, fitted.std) == (1, [2.0], [1.0])
    assert encode(fitted, values) == [[-1], [0], [0], [0], [0], [1]]
    assert fit_and_encode(Numeric("c", standardize="False"), values) == [[1], [2], [2], [2], [2], [3]]


@pytest.mark.parametrize("train", [pa.nulls(3), pa.nulls(3, pa.int8()), [0.1] * 7, [INF], [1e308] * 4])
def test_numeric_on_an_all_null_or_constant_column_gives_zeros(train):
    assert fit(Numeric("c"), train).std == [1.0]
    assert fit_and_encode(Numeric("c"), train) == [[0.0]] * len(train)


@pytest.mark.parametrize(
    "train",
    [
        [0.3, 0.1 + 0.2] * 3,
        [[0.3], [0.1 + 0.2]],
        np.array([0.3, np.nextafter(np.float32(0.3), np.float32(0))], np.float32),
    ],
)
def test_rounding_noise_is_a_constant_column(train):
    fitted = fit(Numeric("c"), train)
    assert fitted.std == [1.0]
    assert encode(fitted, [0.31]) == [[pytest.approx(0.01, rel=1e-4)]]


@pytest.mark.parametrize(
    "train",
    [
        [1e-12, 3e-12],
        np.array([1e-12, 3e-12], np.float32),
        [1.7e9, 1.7e9 + 0.001],
        [1e6, 1e6 + 0.5],
        [2**52, 2**52 + 4],
        np.array([2**30, 2**30 + 256], np.float32),
        [datetime(2026, 1, 1, microsecond=n) for n in (0, 20)],
    ],
)
def test_a_small_spread_that_is_real_is_scaled(train):
    assert fit_and_encode(Numeric("c"), train) == [[pytest.approx(n, abs=0.02)] for n in (-1, 1)]


def test_numeric_is_accurate_far_from_zero():
    values = np.random.default_rng(0).normal(1e12, 1, 200)
    assert fit(Numeric("c"), values).std == pytest.approx([values.std()], rel=1e-3)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([True, False], [[1], [0]]),
        ([Decimal("1.50"), Decimal("2.25")], [[1.5], [2.25]]),
        ([date(1970, 1, 3)], [[2]]),
        (pa.array([60_000], pa.timestamp("ms", "Asia/Tokyo")), [[60]]),
        ([None, None, [1, 2], [3, None], []], [[2, 2], [2, 2], [1, 2], [3, 2], [2, 2]]),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), [[1, 2], [1, 2]]),
    ],
)
def test_numeric_takes(values, expected):
    assert fit_and_encode(Numeric("c", standardize=False), values) == expected


def test_categorical_reserves_ids_for_nulls_and_unseen_values():
    fitted = fit(Categorical("c"), ["b", "a", None, "b", ""])
    assert (fitted.vocabularies, fitted.cardinalities) == ([["", "a", "b"]], [5])
    assert encode(fitted, ["a", None, "new", "b", ""]) == [[3], [0], [1], [4], [2]]


@pytest.mark.parametrize(
    ("values", "ids"),
    [
        ([2**53 + 1, 2**53, None], [3, 2, 0]),
        ([True, False, None], [3, 2, 0]),
        ([0.0, -0.0, NAN, 0.1, INF], [2, 2, 0, 3, 0]),
        ([date(2020, 1, 2), date(2019, 5, 1)], [3, 2]),
        ([datetime(2020, 1, 1, tzinfo=UTC), None], [2, 0]),
        (pa.array(["z", "a", None]).dictionary_encode(), [3, 2, 0]),
        (pa.nulls(2), [0, 0]),
    ],
)
def test_categorical_takes(values, ids):
    assert fit_and_encode(Categorical("c"), values) == [[id_] for id_ in ids]


def test_categorical_keeps_the_frequent_values():
    values = list("dddccbbaz")
    assert fit(Categorical("c", min_count="2"), values).vocabularies == [["b", "c", "d"]]
    assert fit(Categorical("c", max_size=2), values).vocabularies == [["b", "d"]]


@pytest.mark.parametrize("size", [126, 127, 300])
def test_narrow_storage_holds_the_largest_id(size):
    assert fit_and_encode(Categorical("c"), list(range(size)))[-1] == [size + 1]


def test_label_numbers_classes_in_sorted_or_given_order():
    fitted = fit(Label("c"), [10, 9, 10])
    assert (fitted.classes, fitted.num_classes, encode(fitted, [10, 9])) == ([9, 10], 2, [1, 0])
    assert fit(Label("c", classes=["10", "3", "9"]), [9]).classes == [10, 3, 9]
    assert fit_and_encode(Label("c", classes=[True, False]), [False]) == [1]
    assert fit_and_encode(Label("c"), [["O", "B"], [], ["O"]]) == [[1, 0], [], [1]]


def test_an_unseen_label_is_shown():
    with pytest.raises(DataError, match=r"Feature 'f', column 'c': found 'emu'.*'cat', 'dog'"):
        encode(fit(Label("c"), ["dog", "cat"]), ["dog", "emu"])


def test_values_of_another_type_are_not_taken_for_unseen_ones():
    with pytest.raises(DataError, match="values like 1, and found 'one'"):
        encode(fit(Categorical("c"), [1]), ["one"])


def test_tokens_from_text():
    fitted = fit(Tokens("c", lowercase=True, max_length=3), [" The\tcat  sat down ", "", None, "the"])
    assert (fitted.vocabulary, fitted.vocab_size) == (["cat", "sat", "the"], 5)
    assert encode(fitted, ["THE dog", " ", None, "sat sat sat sat"]) == [[4, 1], [], [], [3, 3, 3]]


def test_tokens_from_lists():
    assert fit_and_encode(Tokens("c"), [["b a", None], None, ["a"]]) == [[3, 1], [], [2]]
    assert fit(Tokens("c"), [[7, 0], [500]]).vocab_size == 501
    assert fit_and_encode(Tokens("c", max_length=1), [[7, 0], None, [500]]) == [[7], [], [500]]


@pytest.mark.parametrize(
    ("feature", "values", "expected"),
    [
        (Column("c", fill="-1"), [1, None, 2**53 + 1], [1, -1, 2**53 + 1]),
        (Column("c", dtype="float32"), [True, None], [1.0, NAN]),
        (Column("c", dtype=np.float16, fill=0), [0.5, None, INF], [0.5, 0.0, INF]),
        (Column("c", fill=False), [True, None], [True, False]),
        (Column("c", dtype="torch.int8"), [1.0, -3.0], [1, -3]),
        (Column("c"), [[1], [2, 3], [], None], [[1], [2, 3], [], []]),
        (Column("c"), pa.array([None, [1, 2]], pa.list_(pa.float32(), 2)), [[NAN, NAN], [1.0, 2.0]]),
        (Column("c"), [b"ab", None], [[97, 98], []]),
        (Column("c"), [Decimal("0.1"), Decimal("99.7")], [0.1, 99.7]),
        (Column("c"), [Decimal(2**53 + 1)], [2**53 + 1]),
        (Column("c"), [date(1970, 1, 3)], [2]),
        (Column("c"), pa.array([2], pa.timestamp("s", "Asia/Tokyo")), [2_000_000]),
    ],
)
def test_column_keeps_values(feature, values, expected):
    assert repr(fit_and_encode(feature, values)) == repr(expected)


@pytest.mark.parametrize(
    ("feature", "values", "message"),
    [
        (Column("c"), [1, None, 2**53 + 1], "holds a null"),
        (Column("c", dtype="int8"), [300], "300"),
        (Column("c", dtype="int64"), [0.5], "0.5"),
        (Column("c", dtype="int64"), [NAN], "nan"),
        (Column("c", dtype="bool"), [2], "2 does not fit bool"),
        (Column("c", dtype="float32"), [1e300], "does not fit float32"),
        (Numeric("c"), [1e300, -1e300], "too large"),
        (Numeric("c", standardize=False), [1e100], "too large"),
        (Numeric("c"), [[1], [1], [1, 2]], "lengths 1 and 2"),
        (Label("c"), ["a", None], "null"),
        (Label("c"), [["a"], None], "null"),
        (Tokens("c"), [[-1]], "negative"),
    ],
)
def test_a_value_without_an_encoding_is_refused_by_name(feature, values, message):
    with pytest.raises(DataError, match=f"Feature 'f', column 'c': .*{message}"):
        fit_and_encode(feature, values)


@pytest.mark.parametrize(
    ("feature", "values", "message"),
    [
        (Numeric("c"), ["1"], "needs numbers"),
        (Numeric([]), [1], "at least one"),
        (Column("c"), ["a"], "cannot become a tensor"),
        (Column("c"), [{"a": 1}], "cannot become a tensor"),
        (Column("c", dtype="text"), [1], "dtype must be one of"),
        (Column("c", fill=0.5), [1], "fill must be"),
        (Categorical("c"), [[1]], "a category must be"),
        (Categorical("c", min_count=0), [1], "at least 1"),
        (Tokens("c"), [1.5], "needs text"),
        (Label("c", classes=["a", "a"]), ["a"], "differ"),
        (Label("c", classes=["a"]), [1], "column's type"),
        (Label("c", classes={"a", "b"}), ["a"], "in the order"),
        ("c", [1], "must be a Numeric"),
    ],
)
def test_bad_settings_are_refused_from_the_schema_alone(feature, values, message):
    with pytest.raises(ConfigurationError, match=f"Feature 'f'.*{message}"):
        FeatureFitter(check_features({"f": feature}), pa.table({"c": values}).schema)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_column_keeps_the_shape_of_arrow_tensors(axes):
    tensors = np.arange(12).reshape(2, 2, 3).transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    assert fit_and_encode(Column("c"), column) == tensors.tolist()


def test_a_newer_fitted_state_is_refused():
    with pytest.raises(ConfigurationError, match="Upgrade"):
        load_features({"f": {"version": 2, "kind": "label"}})
