"""Damage is named by readers, and never served from reuse."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from airflow_torch import open_dataset
from airflow_torch.datasets import integrity
from airflow_torch.datasets.commit import begin_dataset, find_reusable
from airflow_torch.datasets.unfinished import remove_unfinished
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.location import Location
from tests.support.datasets import write_dataset

ROWS = pa.table({"n": range(1000)})


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def reusable(workspace):
    return find_reusable(Location.parse(workspace), "key")


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(integrity, "ALWAYS_READ_BYTES", 0)


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:99])])
def test_a_damaged_shard_is_named_and_not_reused(tmp_path, caplog, kind, damage):
    dataset = write_dataset(tmp_path, {"train": [ROWS, ROWS]}, kind=kind, key="key")
    assert reusable(tmp_path).uri == dataset.uri
    damage(shard := Path(dataset.files()[1]))

    assert reusable(tmp_path) is None
    assert shard.name in caplog.text
    with pytest.raises(DamagedDataError, match=shard.name):
        open_dataset(dataset.uri).to_arrow()


def test_a_large_dataset_is_read_only_once_after_it_was_touched(tmp_path, as_if_large, monkeypatch):
    dataset = write_dataset(tmp_path / "first", {"train": ROWS}, key="key")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    reads, check = [], integrity.check_content
    monkeypatch.setattr(integrity, "check_content", lambda *given: reads.append(check(*given)))

    assert reusable(tmp_path / "first")
    assert len(reads) == 0
    assert reusable(tmp_path / "copy")
    assert reusable(tmp_path / "copy")
    assert len(reads) == 1
    flip(Path(dataset.files()[0]))
    assert reusable(tmp_path / "first") is None


def test_rot_that_moves_no_file_time_ends_reuse_once_a_reader_has_met_it(tmp_path, as_if_large):
    dataset = write_dataset(tmp_path, {"train": ROWS}, key="key")
    flip(Path(dataset.files()[0]))
    pointer = tmp_path / "datasets/key/current.json"
    unmoved = {
        **json.loads(pointer.read_text()),
        "listing": integrity.check_listing(dataset.folder, dataset.manifest.splits),
    }
    pointer.write_text(json.dumps(unmoved))
    assert reusable(tmp_path)

    with pytest.raises(DamagedDataError):
        dataset.to_arrow()
    assert reusable(tmp_path) is None

    flip(Path(dataset.files()[0]))
    assert reusable(tmp_path).to_arrow() == ROWS


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1}'])
@pytest.mark.parametrize("name", ["current.json", "manifest.json"])
def test_a_damaged_pointer_or_manifest_leads_to_a_rebuild(tmp_path, name, content):
    write_dataset(tmp_path, {"train": ROWS}, key="key")
    next(tmp_path.rglob(name)).write_text(content)
    assert reusable(tmp_path) is None


def test_an_attempt_in_progress_is_not_cleared_away(tmp_path):
    with begin_dataset(Location.parse(tmp_path), "key") as attempt:
        remove_unfinished(Location.parse(tmp_path / "datasets"))
        assert attempt.folder.exists()
