"""Parts are found again, shared by datasets, and never reused once damaged."""

import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch import open_dataset, training
from airflow_torch.datasets import grouping, integrity
from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.copying import copy_dataset, fill_split_folders
from airflow_torch.datasets.parts import family_folder, find_parts, read_parts, record_part
from airflow_torch.errors import DamagedDataError
from airflow_torch.node.staging import stage_share
from airflow_torch.storage.location import Location
from tests.datasets.test_damage import flip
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


def test_a_folder_that_was_copied_without_its_parts_names_the_cure(tmp_path):
    dataset = write_days(tmp_path / "workspace", [1])
    (tmp_path / "latest").symlink_to(dataset.uri)
    assert days_of(open_dataset(tmp_path / "latest")) == [1]

    with pytest.raises(DamagedDataError, match="airflow-torch copy"):
        open_dataset(shutil.copytree(dataset.uri, tmp_path / "a/b/copy")).to_arrow()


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


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda file: flip(file.parents[1] / "part.json")])
def test_only_a_damaged_part_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(integrity, "ALWAYS_READ_BYTES", 0)
    first = write_days(tmp_path, [1, 2])
    damage(Path(first.files()[0]))

    second = write_days(tmp_path, [1, 2])

    assert [new == old for new, old in zip(second.files(), first.files(), strict=True)] == [False, True]
    assert days_of(second) == [1, 2]


def test_rot_that_moves_no_file_time_ends_a_parts_reuse_once_a_reader_has_met_it(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "ALWAYS_READ_BYTES", 0)
    first = write_days(tmp_path, [1])
    flip(Path(first.files()[0]))
    [part] = read_parts(first)
    replace(part, listing=integrity.check_listing(part.folder, part.splits)).write()
    assert write_days(tmp_path, [1]).files() == first.files()

    with pytest.raises(DamagedDataError):
        first.to_arrow()

    assert days_of(write_days(tmp_path, [1])) == [1]


def test_parts_that_were_merged_are_not_opened(tmp_path):
    workspace, keys = Location.parse(tmp_path), [day_key(day) for day in range(100)]
    for run, runs in ("20260101T000000", [[key] for key in keys]), ("20260102T000000", [keys]):
        for sources in runs:
            folder = family_folder(workspace, FAMILY) / f"{sources[0]}-{run}-00000000"
            record_part(folder, pa.schema([]), {}, sources=sources)
    opened = []

    [merged] = find_parts(workspace, FAMILY, keys, lambda part: not opened.append(part)).values()

    assert merged.sources == keys
    assert len(opened) <= integrity.REMOTE_THREADS


def test_the_loader_mixes_the_parts(tmp_path):
    loader = training.Loader(write_days(tmp_path, range(30), rows=20_000).uri, batch_size=256)

    days = [len(set(batch["day"].tolist())) for batch in loader]

    assert min(days[:-1]) >= 20


def test_parts_on_an_object_store(s3, tmp_path):
    workspace = f"{s3.uri}/parts"
    first, second = (write_days(workspace, days, options=s3.options) for days in ([1, 2], [2, 3]))
    rows = second.to_arrow()
    assert first.files()[1] == second.files()[0]
    assert stage_share(second, 0, 1, tmp_path / "staged", lambda: None) == 20
    assert copy_dataset(second, Location.parse(tmp_path / "copy")).to_arrow() == rows

    fill_split_folders(second)

    assert open_dataset(f"{second.uri}/train", s3.options).to_arrow() == rows


@settings(derandomize=True, deadline=None, max_examples=30)
@given(count=st.integers(0, 2000), size=st.integers(0, 2 * grouping.MERGED_BYTES))
def test_groups_hold_every_unit_in_order_and_only_small_ones_share(count, size):
    sizes = {f"day={day}": size >> day % 12 for day in range(count)}

    groups = grouping.group_units(sizes)

    assert [name for group in groups for name in group] == list(sizes)
    assert all(len(group) == 1 or sum(map(sizes.get, group)) <= grouping.MERGED_BYTES for group in groups)
    assert count > grouping.FEW_PARTS or len(groups) == count


def test_a_year_of_hours_has_few_parts_and_most_moves_build_one_hour():
    def parts(first):
        sizes = {f"hour={hour}": 100_000 for hour in range(first, first + 8760)}
        return set(map(tuple, grouping.group_units(sizes)))

    windows = [parts(first) for first in range(20)]
    built = [sum(map(len, new - old)) for old, new in pairwise(windows)]

    assert max(map(len, windows)) < 200
    assert built.count(1) >= 15
