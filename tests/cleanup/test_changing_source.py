"""Files come, change and go, with cleanups between. The rows are always those of a fresh build."""

import random
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch import PrepareOperator, RepartitionOperator, features, open_dataset
from airflow_torch.datasets import grouping
from airflow_torch.datasets.parts import read_parts
from tests.cleanup.workspaces import EVERYTHING, Workspace
from tests.support.spark import spark  # noqa: F401

SPLITS = {"train": 0.7, "valid": 0.3}
FEATURES = {"id": features.Column("id"), "x": features.Numeric(["x"]), "shop": features.Categorical(["shop"])}


class Lake:
    """Partitions of one or two files each."""

    def __init__(self, folder, chance):
        self.folder, self.ids, self._chance, self._next_id = folder, {}, chance, count()
        for _ in range(6):
            self.add()

    def add(self):
        names = (f"day={day}/{name}.parquet" for day in range(10, 22) for name in "ab")
        self._write(self._chance.choice([name for name in names if name not in self.ids]))

    def replace(self):
        self._write(self._chance.choice(list(self.ids)))

    def remove(self):
        del self.ids[name := self._chance.choice(list(self.ids))]
        (self.folder / name).unlink()

    def _write(self, name):
        ids = self.ids[name] = [next(self._next_id) for _ in range(self._chance.randint(20, 40))]
        shops = [f"shop {self._chance.randint(0, 3 + one // 100)}" for one in ids]  # new ones keep coming
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": ids, "x": [self._chance.random() for _ in ids], "shop": shops}), file)


def rows_of(uri):
    dataset = open_dataset(uri)
    return {split: dataset.to_arrow(split).sort_by("id").to_pylist() for split in dataset.rows}


def build(workspace, lake, run, earlier, **arguments):
    arguments["run"] = f"run{run}"
    rows = workspace.run(RepartitionOperator, "rows", source=str(lake.folder), splits=SPLITS, **arguments)
    prepare = {"dataset": rows, "features": FEATURES, "fitted_from": earlier}
    return rows, workspace.run(PrepareOperator, "prepare", **prepare, **arguments)


@pytest.mark.slow
@pytest.mark.usefixtures("spark")
def test_ten_runs_hold_the_rows_of_fresh_builds(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "FEW_PARTS", 5)
    monkeypatch.setattr(grouping, "_RUN_LENGTH", 2)
    chance = random.Random(0)
    lake, expected, earlier, built, merged = Lake(tmp_path / "lake", chance), {}, None, [], False
    for run in range(10):
        for change in chance.choices([lake.add, lake.replace, lake.remove], [3, 2, 2], k=2):
            change()
        fresh = build(Workspace(tmp_path / f"fresh{run}", tmp_path), lake, run, earlier, reuse=False)
        results = build(workspace, lake, run, earlier)
        expected |= {one["uri"]: rows_of(other) for one, other in zip(results, fresh, strict=True)}
        earlier = results[1]
        built.append([one["rows_built"] / sum(one["rows"].values()) for one in results])
        merged |= any(len(part.sources) > 1 for part in read_parts(open_dataset(results[0])))

        workspace.clean(**{**EVERYTHING, "keep_last": chance.randint(1, 3)})

        kept = {str(file.parent) for file in Path(workspace.uri).glob("datasets/*/*/manifest.json")}
        assert {one["uri"] for one in results} <= kept
        assert {uri: rows_of(uri) for uri in kept} == {uri: expected[uri] for uri in kept}
        ids = [row["id"] for rows in expected[results[0]["uri"]].values() for row in rows]
        assert sorted(ids) == sorted(one for file in lake.ids.values() for one in file)
        needed = {part.folder.uri for uri in kept for part in read_parts(open_dataset(uri))}
        assert set(map(str, Path(workspace.uri).glob("datasets/parts/*/*"))) == needed

    assert merged
    assert all(sum(shares) < 7 for shares in zip(*built, strict=True))  # of 10, were each built in full
