"""The rows that went in, and each reason, add up to the rows that came out."""

import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from airflow_torch import RepartitionOperator
from airflow_torch.spark.sources import written
from airflow_torch.storage.location import Location
from tests.sources.test_images import tar
from tests.support.spark import repartition, spark  # noqa: F401
from tests.support.tables import Delta, Iceberg

pytestmark = pytest.mark.usefixtures("spark")


def report_of(workspace, **arguments):
    operator = RepartitionOperator(task_id="rows", workspace=workspace, **arguments)
    result, report = operator.execute({}), operator._report.document(64_000)
    assert report["rows"]["out"] == sum(result["rows"].values())
    return report


def balance(report):
    rows = report["rows"]
    return rows["in"], {change["reason"]: change["rows"] for change in rows["changes"]}, rows["out"]


def land(lake, day):
    (folder := lake / f"day={day}").mkdir(parents=True)
    pq.write_table(pa.table({"id": range(10 * day)}), folder / "0.parquet")


def test_over_a_moving_window_with_reused_parts_and_then_a_reused_whole(tmp_path):
    for day in (1, 2, 3):
        land(tmp_path / "lake", day)
    splits = {"train": "id % 10 > 2", "valid": "id % 10 = 2"}
    arguments = {"source": tmp_path / "lake", "refine": lambda rows: rows.where("id > 0"), "splits": splits}

    def run(first, last):
        return report_of(tmp_path / "w", window={"day": (first, last)}, reuse=True, **arguments)

    assert balance(run(1, 2)) == (30, {"removed by refine": -2, "matched no split": -4}, 24)
    moved, again = run(2, 3), run(2, 9)

    assert balance(moved) == balance(again) == (50, {"removed by refine": -2, "matched no split": -8}, 40)
    assert [(one["rows_built"], one["rows_reused"]) for one in (moved, again)] == [(24, 16), (0, 40)]
    assert (again["source"]["files"], again["source"]["files_outside_window"]) == (2, 1)
    assert again["source"] == moved["source"] | {"window": "day from 2 to 9"}


def test_of_csv_whose_refine_adds_rows_and_counting_changes_no_fingerprint(tmp_path, monkeypatch):
    (file := tmp_path / "rows.csv").write_text("A title\n\nid,n\n1,2\n2,3\n3,4,5\n4,0\n")

    def repeated(rows):
        return rows.selectExpr("explode(array_repeat(id, int(n))) AS id")

    arguments = {"source": file, "max_bad_rows": 1, "refine": repeated}
    counted = report_of(tmp_path / "w", **arguments)
    monkeypatch.setattr(written, "count_rows_read", lambda *_: None)
    uncounted = report_of(tmp_path / "w", **arguments)

    left_out = {"left out as title": -1, "left out as bad": -1}
    assert balance(counted) == (5, left_out | {"added by refine": 2}, 5)
    assert balance(uncounted) == (None, left_out, 5)
    manifests = (Location.parse(one["uri"]) / "manifest.json" for one in (counted, uncounted))
    assert len({manifest.read_json()["fingerprint"] for manifest in manifests}) == 1


def test_of_each_format_in_one_source(tmp_path):
    rows = pa.table({"id": range(7)})
    pq.write_table(rows, tmp_path / "a.parquet")
    pyarrow.orc.write_table(rows[:5], tmp_path / "b.orc")
    pyarrow.csv.write_csv(rows[:3], tmp_path / "c.csv")
    (tmp_path / "d.jsonl").write_text("\n\n".join(json.dumps({"id": at}) for at in range(20_000)))
    (tmp_path / "e.json").write_text(json.dumps(rows[:2].to_pylist(), indent=1))
    earlier = repartition(tmp_path / "w", source=tmp_path / "a.parquet")
    source = [earlier, *sorted(tmp_path.glob("?.*"))]

    report = report_of(tmp_path / "w", source=source, refine=lambda rows: rows.where("id > 0"))

    assert balance(report) == (20_024, {"removed by refine": -6}, 20_018)


def test_of_json_with_a_bad_line_and_of_pictures_and_files(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n{"id": \n{"id": 2}\n{"id": 3}\n')
    (folder := tmp_path / "pictures/cats").mkdir(parents=True)
    for name in ("a.jpg", "notes.txt"):
        (folder / name).write_text("x")
    (folder.parent / "more.tar").write_bytes(tar({"dogs/b.jpg": b"x", "dogs/c.jpg": b"x"}))

    def one_of(**arguments):
        return balance(report_of(tmp_path / "w", refine=lambda rows: rows.limit(1), **arguments))

    lines = one_of(source=tmp_path / "a.jsonl", options={"mode": "dropMalformed"})
    assert lines == (4, {"left out as not JSON": -1, "removed by refine": -2}, 1)
    pictures = one_of(source=folder.parent, format="imagefolder")
    assert pictures == (4, {"left out as of another type": -1, "removed by refine": -2}, 1)
    assert one_of(source=folder, format="binaryFile") == (2, {"removed by refine": -1}, 1)


def test_of_tables_without_their_deleted_rows(tmp_path):
    delta = Delta.with_history(Location.parse(tmp_path / "delta"))
    iceberg = Iceberg(tmp_path, f"file://{tmp_path}/lake").with_history()

    for table, source, snapshot in (
        (delta, delta.root.uri, "version 5"),
        (iceberg, iceberg.table.metadata_location, f"id {iceberg.table.current_snapshot().snapshot_id}"),
    ):
        report = report_of(tmp_path / "w", source=source, refine=lambda rows: rows.where("id != 5"))
        assert balance(report) == (len(table.read()), {"removed by refine": -1}, len(table.read()) - 1)
        assert report["source"]["snapshot"] == snapshot


def test_a_query_is_counted_only_without_refine(tmp_path, capsys):
    arguments = {"sql": "SELECT id FROM range(9) WHERE 'hunter22' != ''", "source_version": "monday"}

    plain = report_of(tmp_path, **arguments)
    refined = report_of(tmp_path, refine=lambda rows: rows.where("id > 1"), **arguments)

    assert (balance(plain), balance(refined)) == ((9, {}, 9), (None, {}, 7))
    log = capsys.readouterr().out
    assert "Rows: 9 in, 9 out." in log
    assert "Rows: those before refine are not counted, 7 out." in log
    assert plain["source"]["snapshot"] == "monday"
    assert "hunter22" not in json.dumps(plain) + log
