"""Parts are found again, shared by datasets, and never reused once damaged."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch import open_dataset
from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.parts import find_parts, read_parts
from airflow_torch.storage.location import Location
from tests.support.datasets import FAMILY, day_key, write_days, write_part


def days_of(dataset):
    return sorted(set(dataset.to_arrow()["day"].to_pylist()))


def test_a_moved_window_shares_its_old_parts(tmp_path):
    first, second = write_days(tmp_path, [1, 2, 3]), write_days(tmp_path, [2, 3, 4])
    assert first.files()[1:] == second.files()[:2]
    opened = open_dataset(second.uri)
    assert days_of(opened) == [2, 3, 4]
    assert pq.read_table(Path(second.uri, "train")) == opened.to_arrow()
    assert [part.sources for part in read_parts(opened)] == [["2"], ["3"], ["4"]]
    assert opened.manifest.fingerprint == write_days(tmp_path / "fresh", [2, 3, 4]).manifest.fingerprint


def test_a_failed_build_leaves_only_its_finished_parts(tmp_path):
    workspace = Location.parse(tmp_path)

    def build():
        with begin_dataset(workspace, None) as attempt:
            write_part(attempt, 1)
            (attempt.part_folder(FAMILY, day_key(2)) / "train/part-00000-00000000.parquet").write_bytes(
                b"half"
            )
            raise pa.ArrowInvalid

    with pytest.raises(pa.ArrowInvalid):
        build()
    (part,) = find_parts(workspace, FAMILY, [day_key(1), day_key(2)]).values()
    assert part.folder.parent.children() == [part.folder]
    assert part.attachment.read() == b"counts"
    assert not find_parts(workspace, FAMILY, [day_key(1)], accept=lambda _: False)
