"""Prepare builds only the parts that it lacks, and the result is that of a full build."""

import logging
import shutil
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable, write_deltalake

from airflow_torch import open_dataset
from airflow_torch.datasets import grouping
from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.parts import record_part
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.datasets.writer import write_shard
from airflow_torch.errors import DataError, UserCodeError
from airflow_torch.features import Categorical, Column, Image, Numeric, Text, Tokens
from airflow_torch.prepare import output
from airflow_torch.prepare.encoding import counts
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from tests.prepare.test_images import CUT, GOOD, bad_rows
from tests.support.prepare import land, run_prepare, stored
from tests.support.text import save_tokenizer

FEATURES = {"x": Numeric("n"), "c": Categorical("c"), "n": Column("n")}


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO)


def checked_prepare(workspace, dataset, **arguments):
    """Also builds in full, elsewhere, and compares."""
    result = run_prepare(workspace, dataset, max_drift=False, **arguments)
    full = run_prepare(elsewhere := workspace.with_name("fresh"), dataset, max_drift=False, **arguments)
    ours, theirs = open_dataset(result), open_dataset(full)
    assert (ours.rows, ours.manifest.features) == (theirs.rows, theirs.manifest.features)
    assert (ours.manifest.details, result["drift"]) == (theirs.manifest.details, full["drift"])
    for split in ours.rows:
        assert ours.to_arrow(split).equals(theirs.to_arrow(split), check_metadata=True)
    shutil.rmtree(elsewhere)
    return result


def dataset_of_parts(folder, days):
    """As repartition writes it. Each day has its values for `train` and for `valid`."""
    with begin_dataset(Location.parse(folder), None) as attempt:
        parts = []
        for day, splits in enumerate(days):
            place, shards = attempt.part_folder(digest("days"), digest(day)), {}
            for split, values in zip(("train", "valid"), splits, strict=True):
                rows = pa.record_batch({"n": values, "c": [f"v{value}" for value in values]})
                shards[split] = [write_shard(place, split, 0, [rows], kind="parquet")]
            parts.append(record_part(place, rows.schema, shards, sources=[digest(splits)]))
        return attempt.commit_parts("parquet", rows.schema, shards, parts).uri


def without_ones(batch):
    return batch.filter(pc.not_equal(batch["n"], 1))


@pytest.mark.parametrize("seed", range(4))
def test_a_moving_window_always_has_the_rows_of_a_full_build(workspace, tmp_path, seed):
    random, days, model, last = Random(seed), [], None, None
    limits, transform = [{"min_count": 2}, {"max_size": 3}, {}][seed % 3], [None, without_ones][seed % 2]
    features = {"c": Categorical("c", **limits), "words": Tokens("c", **limits), "n": Column("n")}
    for _ in range(4):
        day = [random.choices([0, 1, 2, 3, 4, 300, -1], k=random.randint(1, 3)) for _ in ("train", "valid")]
        days, model = [*days[random.randint(0, 1) :], day], random.choice([None, last, model])
        source = dataset_of_parts(tmp_path / "input", [([2], [2]), *days])
        arguments = {"features": features, "fitted_from": model, "transform": transform, "reuse": True}
        last = checked_prepare(workspace, source, **arguments)


def test_each_day_after_a_cold_start_reads_and_builds_only_itself(workspace, lake, monkeypatch):
    for day in range(3):
        land(lake, day, n=[day, 9], c=["b", "c"])
    model = run_prepare(workspace, lake, features=FEATURES)
    assert model["rows_built"] == 6
    stream, read = ShardReader.stream, []
    monkeypatch.setattr(
        ShardReader, "stream", lambda *given: read.append(given[0].shard.path) or stream(*given)
    )
    for day in (3, 4):
        (lake / f"day-{day - 3:03}.parquet").unlink()
        land(lake, day, n=[day, 1, 2], c=["b", "c", f"a{day}"])  # the vocabulary grows
        read.clear()
        model = run_prepare(workspace, lake, features=FEATURES, fitted_from=model)
        assert (model["rows_built"], model["reused"], set(read)) == (3, False, {f"day-{day:03}.parquet"})
    assert stored(model)["c"] == [[2], [3], [2], [3], [4], [2], [3], [5]]


def test_only_parts_whose_ids_change_are_encoded_again(workspace, lake, caplog):
    features = {"c": Categorical("c", min_count=2)}
    land(lake, 0, c=["a", "a"])
    land(lake, 1, c=["a", "rare", "a"])
    model = checked_prepare(workspace, lake, features=features)
    land(lake, 2, c=["rare"])
    assert checked_prepare(workspace, lake, features=features, fitted_from=model)["rows_built"] == 4
    assert "1 of 3 parts are encoded again, as the scales or ids of ['c']" in caplog.text


def test_a_fresh_scale_or_reuse_false_builds_in_full(workspace, lake, caplog):
    land(lake, 0, n=[1, 2], c=["a", "b"])
    run_prepare(workspace, lake, features=FEATURES)
    land(lake, 1, n=[5], c=["a"])
    model = checked_prepare(workspace, lake, features=FEATURES)
    assert model["rows_built"] == 3
    assert "of ['x'] have changed for their rows. fitted_from would hold them still" in caplog.text
    assert run_prepare(workspace, lake, features=FEATURES, fitted_from=model, reuse=False)["rows_built"] == 3


@pytest.mark.parametrize("rewritten_here", [0, 1 << 20])
def test_a_wider_day_copies_the_stored_parts_once(workspace, lake, monkeypatch, rewritten_here):
    monkeypatch.setattr(output, "_REWRITTEN_HERE_BYTES", rewritten_here)
    built = []
    for day, number in enumerate([1, 2, 70_000, 3]):
        land(lake, day, n=[number])
        built.append(checked_prepare(workspace, lake, features={"n": Column("n")})["rows_built"])
    assert built == [1, 1, 3, 1]


@pytest.mark.parametrize("features", [None, {"n": Column("n")}])
def test_a_transform_runs_on_new_files_and_may_drop_them_or_widen_a_type(workspace, lake, features):
    def halve(batch):
        return {"n": [n // 2 if n % 2 == 0 else n / 2 for n in batch["n"].to_pylist() if n]}

    built, how = [], {"transform": halve, "features": features}
    for day, number in enumerate([2, 0, 4, 5, 6]):
        land(lake, day, n=[number])
        built.append((result := checked_prepare(workspace, lake, reuse=True, **how))["rows_built"])
    assert stored(result)["n"] == [1, 2, 2.5, 3]
    assert built[:3] + built[4:] == [1, 1, 1, 1]
    assert run_prepare(workspace, lake, **how)["rows_built"] == 5  # nobody vouches for it


def test_a_failed_build_goes_on_from_its_finished_parts(workspace, lake, tmp_path):
    def fragile(batch):
        assert batch["n"][0].as_py() < 3 or Path(repaired).exists()
        return batch

    repaired = str(tmp_path / "repaired")
    for day in range(4):
        land(lake, day, n=[day])
    with pytest.raises(UserCodeError):
        run_prepare(workspace, lake, transform=fragile, reuse=True)
    Path(repaired).touch()
    assert checked_prepare(workspace, lake, transform=fragile, reuse=True)["rows_built"] == 1


def test_too_many_values_are_counted_again_in_the_stored_parts(workspace, lake, monkeypatch):
    monkeypatch.setattr(counts, "MAX_VOCABULARY", 8)
    for day in range(3):
        land(lake, day, c=[f"once-{day}-{n}" for n in range(12)] + [f"hot-{day % 2}"] * 12)
        result = checked_prepare(workspace, lake, features={"c": Categorical("c", max_size=2)})
    assert open_dataset(result).manifest.features["c"]["vocabularies"] == [["hot-0", "hot-1"]]


def test_bad_rows_of_stored_parts_are_counted_and_numbered_anew(workspace, lake):
    how = {"features": {"pixels": Image("content", size=8)}, "max_bad_rows": 2}
    land(lake, 1, content=[GOOD[0], CUT])
    run_prepare(workspace, lake, **how)
    land(lake, 0, content=[CUT, GOOD[0], GOOD[1]])
    result = checked_prepare(workspace, lake, **how)
    assert (result["rows_built"], [bad["row"] for bad in bad_rows(result)]) == (3, [0, 4])
    land(lake, 2, content=[GOOD[0], CUT])
    with pytest.raises(DataError, match="Row 6 of 'train' is a bad row, one more than the 2 allowed"):
        run_prepare(workspace, lake, **how)


def test_a_changed_file_rebuilds_the_part_that_points_to_it(workspace, lake, tmp_path):
    how = {"features": {"file": Column("file")}, "prefetch_files": "file"}
    for day in range(3):
        (file := tmp_path / f"{day}.bin").write_bytes(b"old")
        land(lake, day, file=[str(file)])
    run_prepare(workspace, lake, **how)
    file.write_bytes(b"newer")
    result = run_prepare(workspace, lake, **how)
    assert (result["rows_built"], [*map(bytes, stored(result)["file"])]) == (1, [b"old", b"old", b"newer"])


def test_text_is_tokenized_by_day_unless_it_is_packed(workspace, lake, tmp_path, caplog):
    tokenizer, built = save_tokenizer(tmp_path / "tokenizer"), []
    for day in range(2):
        land(lake, day, body=["1 2 3", "4"])
        for pack in (None, 4):
            features = {"ids": Text("body", tokenizer=tokenizer, pack=pack)}
            built.append(checked_prepare(workspace, lake, features=features)["rows_built"])
    assert built == [2, 2, 2, 4]
    assert "Building in full: 'ids' is packed" in caplog.text


def test_a_table_is_followed_through_an_append_and_a_delete(workspace, lake):
    model, built = None, []
    for day in range(3):
        write_deltalake(lake, pa.table({"n": [day, day + 10], "c": ["a", "b"]}), mode="append")
        model = checked_prepare(workspace, lake, features=FEATURES, fitted_from=model)
        built.append(model["rows_built"])
    DeltaTable(lake).delete("n = 11")
    model = checked_prepare(workspace, lake, features=FEATURES, fitted_from=model)
    assert ([*built, model["rows_built"]], sorted(stored(model)["n"])) == ([2, 2, 2, 1], [0, 1, 2, 10, 12])


def test_many_small_files_share_parts_and_keep_their_order(workspace, lake):
    for day in range(files := 2 * grouping.FEW_PARTS):
        land(lake, day, n=[day])
    run_prepare(workspace, lake, features={"n": Column("n")})
    land(lake, files, n=[files])
    result = run_prepare(workspace, lake, features={"n": Column("n")})
    assert stored(result)["n"] == list(range(files + 1))
    assert max(result["rows_built"], len(open_dataset(result).files())) <= grouping.FEW_PARTS
