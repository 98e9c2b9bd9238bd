import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch import open_dataset
from airflow_torch.errors import ConfigurationError, DataError


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=2)


def test_a_folder_a_glob_and_a_file(tmp_path):
    write(tmp_path / "a.parquet", x=[1, 2, 3], y=["a", "b", "c"])
    write(tmp_path / "b.parquet", y=["d"], x=pa.array([4], pa.int32()))
    write(tmp_path / "empty.parquet", x=pa.array([], pa.int64()), y=pa.array([], pa.string()))
    write(tmp_path / "_temporary" / "c.parquet", x=[9], y=["z"])
    (tmp_path / "_SUCCESS").touch()

    expected = {"x": [1, 2, 3, 4], "y": list("abcd")}
    assert open_dataset(tmp_path).to_arrow("train").to_pydict() == expected
    assert open_dataset(f"file://{tmp_path}/*.parquet").to_arrow("train").to_pydict() == expected
    assert open_dataset(tmp_path / "a.parquet").rows == {"train": 3}


def test_partition_folders_become_columns(tmp_path):
    write(tmp_path / "year=2013" / "zip=00123" / "a.parquet", x=[1])
    write(tmp_path / "year=2014" / "zip=__HIVE_DEFAULT_PARTITION__" / "a.parquet", x=[2])

    assert open_dataset(tmp_path).to_arrow().to_pydict() == {
        "x": [1, 2],
        "year": [2013, 2014],
        "zip": ["00123", None],
    }


def test_links_to_files_and_folders_are_followed(tmp_path):
    write(tmp_path / "elsewhere" / "a.parquet", x=[1])
    write(tmp_path / "table" / "b.parquet", x=[2])
    (tmp_path / "table" / "folder").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "table" / "z.parquet").symlink_to(tmp_path / "elsewhere" / "a.parquet")

    assert open_dataset(tmp_path / "table").to_arrow().to_pydict() == {"x": [2, 1, 1]}


@pytest.mark.parametrize("columns", [{"x": ["text"]}, {"x": [1], "extra": [1]}])
def test_files_that_disagree_are_named(tmp_path, columns):
    write(tmp_path / "a.parquet", x=[1])
    write(tmp_path / "b.parquet", **columns)
    with pytest.raises(DataError, match=r"b\.parquet and .*a\.parquet differ"):
        open_dataset(tmp_path)


def test_other_files_and_missing_paths_are_named(tmp_path):
    (tmp_path / "rows.csv").write_text("x\n1\n")
    with pytest.raises(DataError, match=r"rows\.csv is not a whole Parquet file"):
        open_dataset(tmp_path)
    with pytest.raises(ConfigurationError, match="no dataset at"):
        open_dataset(tmp_path / "nothing")


def test_a_folder_that_may_not_be_read_is_not_passed_over(tmp_path, monkeypatch):
    for name in ("day=1", "day=2", "_temporary"):
        write(tmp_path / name / "a.parquet", x=[1])
    scandir, locked = os.scandir, {"_temporary"}

    def as_another_user(folder):  # the tests may run as root
        if str(folder).rpartition("/")[2] in locked:
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", as_another_user)
    assert open_dataset(tmp_path).rows == {"train": 2}
    locked.add("day=2")
    with pytest.raises(PermissionError, match="day=2 may not be read"):
        open_dataset(tmp_path)


def test_hives_timestamps_merge_with_those_in_utc(tmp_path):
    table = pa.table({"at": pa.array([86_400_000], pa.timestamp("ms", "UTC"))})
    for name, is_hives in (("a", True), ("b", False), ("c", True)):
        pq.write_table(
            table, tmp_path / f"{name}.parquet", use_deprecated_int96_timestamps=is_hives, store_schema=False
        )
    assert open_dataset(tmp_path).to_arrow().to_pylist() == table.to_pylist() * 3


@pytest.mark.parametrize("order", ["ten", "ent", "net"])
def test_an_empty_day_does_not_let_numbers_pass_for_text(tmp_path, order):
    days = {"t": pa.array(["a"]), "e": pa.array([None], pa.float64()), "n": pa.array([1.5])}
    for index, day in enumerate(order):
        pq.write_table(pa.table({"x": days[day]}), tmp_path / f"{index}.parquet")

    with pytest.raises(DataError, match="differ"):
        open_dataset(tmp_path)


def test_empty_days_of_any_types_leave_a_column_as_it_is(tmp_path):
    days = [pa.array([None], pa.float64()), pa.array([None], pa.string()), pa.array([{"km": 1}])]
    for index, day in enumerate(days):
        write(tmp_path / f"{index}.parquet", x=day)

    assert open_dataset(tmp_path).to_arrow().to_pydict() == {"x": [None, None, {"km": 1}]}
