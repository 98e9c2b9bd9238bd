"""How each kind of column becomes a tensor."""

from datetime import date, datetime
from decimal import Decimal
from math import nan

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from airflow_torch.datasets.columns.to_numpy import to_numpy
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.column_groups import ColumnGroups
from airflow_torch.loading.loader import Loader
from tests.support.datasets import write_dataset

PAIRS = pa.list_(pa.float32(), 2)
NUMBERS = [
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]


@pytest.fixture(params=["arrow", "plain"])
def load(request, tmp_path):
    """One batch with all the values. The Arrow dataset has a block for each row."""

    def load(values, kind=None, dtype=None):
        array = values if isinstance(values, pa.Array) else pa.array(values, kind)
        table = pa.table(
            [array], schema=pa.schema([pa.field("v", array.type, metadata=dtype and {"dtype": dtype})])
        )
        if request.param == "plain":
            pq.write_table(table, dataset := tmp_path / "plain.parquet")
        else:
            dataset = write_dataset(tmp_path, {"train": table}, block_bytes=1)
        [batch] = Loader(dataset, batch_size=len(array), shuffle=False)
        return batch

    return load


def assert_same(tensor, values, dtype):
    assert tensor.is_contiguous()
    torch.testing.assert_close(tensor, torch.tensor(values, dtype=dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_keep_their_width(load, name):
    tensor = load(np.array([1, 2, 3], name))["v"]
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [1, 2, 3])


@pytest.mark.parametrize(
    ("values", "kind", "expected", "dtype"),
    [
        ([True, False, True], None, [True, False, True], torch.bool),
        ([1.5, None], pa.float32(), [1.5, nan], torch.float32),
        ([Decimal("1.25"), None], pa.decimal128(10, 2), [1.25, nan], torch.float64),
        ([date(1970, 1, 3), date(1969, 12, 31)], pa.date32(), [2, -1], torch.int32),
        ([date(1970, 1, 3)], pa.date64(), [2], torch.int32),
        ([datetime(1970, 1, 1, 0, 0, 2)], pa.timestamp("us", "UTC"), [2_000_000], torch.int64),
        ([[1, 2], None, [3, None]], PAIRS, [[1, 2], [nan, nan], [3, nan]], torch.float32),
        ([[[1, 2, 3], [4, 5, 6]]], pa.list_(pa.list_(pa.int8(), 3), 2), [[[1, 2, 3], [4, 5, 6]]], torch.int8),
    ],
)
def test_other_types(load, values, kind, expected, dtype):
    batch = load(values, kind)
    assert list(batch) == ["v"]
    assert_same(batch["v"], expected, dtype)


@pytest.mark.parametrize(
    ("values", "kind", "expected", "dtype"),
    [
        ([[1, 2], None, [], [3]], pa.list_(pa.int32()), [[1, 2], [0, 0], [0, 0], [3, 0]], torch.int32),
        ([[1], [nan, None]], pa.large_list(pa.float32()), [[1, 0], [nan, nan]], torch.float32),
        ([[True], [True, False]], None, [[True, False], [True, False]], torch.bool),
        ([[], None], pa.list_(pa.int64()), [[], []], torch.int64),
        ([[], [[1, 2], [3, 4]], []], None, [[[0, 0]] * 2, [[1, 2], [3, 4]], [[0, 0]] * 2], torch.int64),
        ([None, [[1, 2]]], pa.list_(PAIRS), [[[0, 0]], [[1, 2]]], torch.float32),
    ],
)
def test_lists_are_padded_with_zeros(load, values, kind, expected, dtype):
    batch = load(values, kind)
    assert_same(batch["v"], expected, dtype)
    assert_same(batch["v_lengths"], [len(row or []) for row in values], torch.int64)


def test_a_tensor_column_keeps_its_shape(load):
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    assert_same(load(pa.FixedShapeTensorArray.from_numpy_ndarray(images))["v"], images.tolist(), torch.uint8)


def test_a_dtype_in_the_metadata_is_handed_out(load):
    assert_same(load([[65535], [1]], pa.list_(pa.uint16()), "int64")["v"], [[65535], [1]], torch.int64)
    assert_same(load([1, None, 2], pa.int8(), "bfloat16")["v"], [1, nan, 2], torch.bfloat16)


@pytest.mark.parametrize("values", [[1, None], [True, None], [[1, None]], [date(2020, 1, 1), None]])
def test_a_null_that_is_no_float_is_refused(load, values):
    with pytest.raises(DataError, match=r"Column 'v' .* has a null"):
        load(values)


@pytest.mark.parametrize("values", [[[[1, 2], [3]]], [[[1, 2]], [[3]]]])
def test_lists_of_two_sizes_inside_a_fixed_size_list_are_refused(load, values):
    with pytest.raises(DataError, match="fixed-size lists of column 'v' need one size"):
        load(values, pa.list_(pa.list_(pa.int64()), len(values[0])))


def lists_of(items):
    """Often of one length, which takes another path."""
    return st.lists(items, min_size=2, max_size=2) | st.lists(items, max_size=3)


@given(rows=st.lists(lists_of(lists_of(lists_of(st.integers(1, 9)))), min_size=1, max_size=4))
@example(rows=[[[[1, 2]]], [[[3, 4]], [[5, 6]]], []])
@example(rows=[[[[1, 2]], []], [[[3, 4], [5, 6]]]])
@example(rows=[[[[]]], []])
def test_the_lengths_of_nested_lists_give_the_rows_back(rows):
    table = pa.table({"v": pa.array(rows, pa.list_(pa.list_(pa.list_(pa.int8()))))})
    buffer = WindowBuffer(ColumnGroups(list(table.schema)), {})
    buffer.fill([table[:1], table[1:]], len(rows))
    [batch] = buffer.gather(np.arange(len(rows))[None, ::-1], {})

    values, *levels = (batch[name] for name in ("v", "v_lengths", "v_lengths_2", "v_lengths_3"))

    def unpadded(*at):
        if len(at) > len(levels):
            return values[at].item()
        return [unpadded(*at, index) for index in range(levels[len(at) - 1][at])]

    assert [unpadded(row) for row in range(len(rows))] == rows[::-1]
    assert values.count_nonzero() == levels[-1].sum()
    assert [level.shape for level in levels] == [values.shape[:rank] for rank in (1, 2, 3)]


def test_a_struct_is_handed_out_field_by_field(load):
    batch = load([{"x": 1, "y": {"z": [0.5]}}, {"x": 2, "y": None}])
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "v.x": [1, 2],
        "v.y.z": [[0.5], [0]],
        "v.y.z_lengths": [1, 0],
    }


def test_a_field_is_not_lost_to_a_column_of_its_name(tmp_path):
    pq.write_table(pa.table({"v": [{"x": 1}], "v.x": [2]}), tmp_path / "clash.parquet")
    with pytest.raises(ConfigurationError, match=r"struct 'v' would be handed out as 'v\.x'"):
        Loader(tmp_path, batch_size=1)


def test_columns_that_cannot_become_tensors_are_named_with_the_advice(tmp_path):
    tags = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"n": [1], "city": ["Oslo"], "words": [["a"]], "point": [{"x": "a"}], "tags": tags})
    pq.write_table(table, tmp_path / "mixed.parquet")
    with pytest.raises(ConfigurationError, match=r"tensors: 'tags'.*columns=.*PrepareOperator"):
        Loader(tmp_path, batch_size=1)
    assert [list(batch) for batch in Loader(tmp_path, batch_size=1, columns=["n"])] == [["n"]]


def test_lengths_never_replace_a_column(tmp_path):
    pq.write_table(pa.table({"v": [[1]], "v_lengths": [7]}), tmp_path / "clash.parquet")
    with pytest.raises(ConfigurationError, match="'v_lengths'"):
        Loader(tmp_path, batch_size=1)


@given(
    rows=st.lists(st.none() | st.lists(st.booleans(), max_size=5), max_size=30),
    kind=st.sampled_from([pa.list_, pa.large_list, pa.list_view]),
    start=st.integers(0, 20),
)
def test_a_slice_is_read_from_its_offset(rows, kind, start):
    array = pa.array(rows, kind(pa.bool_()))[start:]
    values, lengths = to_numpy(pa.field("v", array.type), array)
    assert lengths.tolist() == [len(row or []) for row in rows[start:]]
    assert values.tolist() == [item for row in rows[start:] for item in row or []]


@pytest.mark.parametrize("rows", [40, 6000])  # a row group that is held in memory, and one that is not
def test_a_wide_table_keeps_its_columns_apart(tmp_path, rows):
    ids, numbers = np.arange(rows), range(70)
    columns = {"id": ids, "words": [[1] * (row % 3) for row in range(rows)]}
    for number in numbers:
        columns[f"n{number}"] = (ids + number).astype(np.int32)
        columns[f"x{number}"] = pa.array(ids / (number + 1), mask=ids == number)
    pq.write_table(pa.table(columns), tmp_path / "wide.parquet")

    batches = list(Loader(tmp_path / "wide.parquet", batch_size=1000))

    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == ids.tolist()
    for batch in batches:
        assert [name for name in batch if name in columns] == list(columns)
        for number in numbers:
            floats = torch.where(batch["id"] == number, torch.nan, batch["id"].double() / (number + 1))
            torch.testing.assert_close(batch[f"x{number}"], floats, equal_nan=True)
            torch.testing.assert_close(batch[f"n{number}"], batch["id"].int() + number)
            assert batch[f"n{number}"].is_contiguous()
