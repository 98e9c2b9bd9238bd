"""Who may write where. Stored predictions stand in for scoring, so Spark never starts."""

from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import PredictOperator
from airflow_torch.datasets import export
from airflow_torch.launch.resume import begin_attempt
from airflow_torch.sources.listing import Listing
from airflow_torch.storage.location import Location
from airflow_torch.workspace.runs import task_folder_for
from tests.support.datasets import write_dataset
from tests.support.predict import NEW


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a task that scores `rows`, and returns the rows in its destination."""
    (tmp_path / "in").mkdir()
    pq.write_table(NEW, tmp_path / "in/new.parquet")
    (model := tmp_path / "model.safetensors").write_bytes(b"weights")
    places = {"workspace": tmp_path / "w", "source": tmp_path / "in", "destination": tmp_path / "out"}
    stored = {}

    def run(rows, task_id="p", run_id="monday", map_index=0, **change):
        if rows not in stored:
            stored[rows] = write_dataset(tmp_path / rows, {"train": pa.table({"v": [rows]})}, kind="parquet")
            stored[rows].manifest.details["model"] = str(model)
        monkeypatch.setattr(PredictOperator, "_build_dataset", lambda *_: (stored[rows], 1))
        operator = PredictOperator(task_id=task_id, model=model, build=lambda _: None, **places | change)
        ti = SimpleNamespace(dag_id="d", run_id=run_id, map_index=map_index)
        return pq.read_table(operator.execute({"ti": ti})["destination"])["v"].to_pylist()

    return run


def test_only_another_task_of_the_same_run_may_not_replace_the_file(run, tmp_path):
    run("first")
    assert run("cleared") == ["cleared"]
    for other in ({"map_index": 1}, {"task_id": "q"}):
        with pytest.raises(AirflowFailException, match=r"'p', map index 0, of this DAG run.*of its own"):
            run("other", **other)
    assert pq.read_table(tmp_path / "out")["v"].to_pylist() == ["cleared"]

    run("cleared", run_id="tuesday")  # the same rows, which are now this run's
    with pytest.raises(AirflowFailException, match="of this DAG run"):
        run("other", run_id="tuesday", map_index=1)
    assert run("later", run_id="wednesday", map_index=1) == ["later"]


def test_a_task_that_ends_during_the_copy_keeps_its_file(run, tmp_path, monkeypatch):
    real = export.parquet_writer

    def overtaken(*arguments):
        monkeypatch.setattr(export, "parquet_writer", real)
        run("quick", map_index=1)
        return real(*arguments)

    monkeypatch.setattr(export, "parquet_writer", overtaken)
    with pytest.raises(AirflowFailException, match="map index 1, of this DAG run"):
        run("slow")
    assert [pq.read_table(file)["v"].to_pylist() for file in (tmp_path / "out").iterdir()] == [["quick"]]


def test_of_two_tasks_at_the_last_step_only_one_succeeds(run, tmp_path, monkeypatch):
    real, refused = Path.replace, []

    def overtaken(draft, target):
        if Path(target).name == "predictions.parquet":
            monkeypatch.setattr(Path, "replace", real)
            with pytest.raises(
                AirflowFailException, match="Another task of this DAG run is writing"
            ) as error:
                run("second", map_index=1)
            refused.append(error)
        return real(draft, target)

    monkeypatch.setattr(Path, "replace", overtaken)
    assert (run("first"), len(refused)) == (["first"], 1)
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["predictions.parquet"]


def test_a_link_does_not_hide_that_it_lies_in_the_source(run, tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "in")
    run("first")
    (tmp_path / "in/more").symlink_to(tmp_path / "out")

    for source, folder in (("in", link / "a"), ("link", "in/a"), ("link/*.parquet", "in"), ("in", "out")):
        with pytest.raises(AirflowFailException, match="lies in the source"):
            run("first", source=tmp_path / source, destination=tmp_path / folder)


@pytest.mark.parametrize("uri", ["s3a://lake/in", "s3a://lake/i*"])
def test_nor_does_another_scheme(uri):
    listing = Listing(Location(uri), Location(uri), "parquet", None)

    assert listing.would_include(Location("s3://lake/in/a/predictions.parquet"))
    assert not listing.would_include(Location("s3://lake/out/predictions.parquet"))
    assert not listing.would_include(Location("gs://lake/in/predictions.parquet"))


def test_a_destination_that_a_cleanup_may_delete(run, tmp_path):
    elsewhere = begin_attempt(task_folder_for(Location.parse(tmp_path / "w2"), "d", "r", "train", -1), {}, 1)
    (tmp_path / "link").symlink_to(tmp_path / "w")

    for folder in ("w/runs/a", "w/datasets", "link/runs/a", elsewhere.output.uri):
        with pytest.raises(AirflowFailException, match="a cleanup may delete it"):
            run("rows", destination=tmp_path / folder)
    assert run("rows", destination=tmp_path / "w/runs-scored") == ["rows"]
