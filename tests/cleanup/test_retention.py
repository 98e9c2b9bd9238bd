"""What goes, and what stays."""

import json
import time
from pathlib import Path

import pytest
from airflow.sdk import DAG, Asset
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import CleanupOperator, open_dataset
from airflow_torch.cleanup import cleaner
from airflow_torch.errors import DamagedDataError
from tests.cleanup.workspaces import EVERYTHING, FunctionTask, files_in, removed


def test_keep_last_counts_for_each_task_and_a_reuse_is_a_use(workspace):
    other = workspace.prepare(9, dag="other")
    other_run = workspace.train("only", dag="other")
    first, second, third, _ = (workspace.prepare(number)["uri"] for number in range(4))
    assert workspace.prepare(0)["reused"]
    oldest, *runs = (workspace.train(name) for name in "cba")
    workspace.age(2)

    assert workspace.clean()["folders"] == 0
    assert workspace.clean(keep_last=1, dag_ids="other")["folders"] == 0
    result = workspace.clean(keep_last="2")

    assert removed(result) == {second, third, str(oldest)}
    assert not any(path.exists() for path in (Path(second).parent, Path(third).parent, oldest.parents[1]))
    assert result["kept"]["retention"] == 6
    assert all(open_dataset(uri).to_arrow() for uri in (first, other))
    assert all((run / "try-1/output/model.safetensors").exists() for run in runs)
    assert not workspace.prepare(1)["reused"]
    assert removed(workspace.clean(**EVERYTHING, dag_ids=["other"])) == {other["uri"], str(other_run)}


def test_keep_last_tells_apart_tasks_that_began_in_one_second(workspace, monkeypatch):
    second = int(time.time())
    monkeypatch.setattr("airflow_torch.workspace.usage.modified_time", lambda _: second)  # as S3 tells it
    *older, _ = (workspace.prepare(number)["uri"] for number in range(6))
    assert removed(workspace.clean(keep_last=1, grace_hours=0)) == set(older)


def test_keep_days_counts_from_the_last_use_by_the_stores_clock(workspace, monkeypatch):
    unused, read, latest = (workspace.prepare(number)["uri"] for number in range(3))
    workspace.age(20)
    workspace.train("run", dataset=read)
    workspace.age(5)
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 400 * 86400)

    assert removed(workspace.clean(keep_days=10, dry_run=True)) == {unused, latest}
    assert removed(workspace.clean(keep_days=10, keep_last=1, dry_run=True)) == {unused}
    # What a task read last is kept, however many datasets have been made since.
    assert removed(workspace.clean(keep_last=1)) == {unused}


def test_a_dry_run_lists_the_same_and_changes_nothing(workspace, monkeypatch):
    monkeypatch.setattr(cleaner, "MOST_LISTED", 3)
    for number in range(2):
        workspace.train(str(number), dataset=workspace.prepare(number), fail=bool(number))

    def state():
        return {name: Path(workspace.uri, name).stat()[6:9:2] for name in workspace.files()}

    before = state()
    listed = workspace.clean(**EVERYTHING, dry_run="True")
    assert state() == before

    assert workspace.clean(**EVERYTHING) == {**listed, "dry_run": False}
    assert (listed["folders"], len(listed["removed"])) == (4, 3)
    assert 0 < listed["bytes"] <= sum(size for size, _ in before.values())
    assert json.loads(json.dumps(listed)) == listed
    assert [path.name for path in Path(workspace.uri).glob("*/*")] == [".unfinished"]


def test_a_dag_run_keeps_its_things_between_two_tasks(workspace):
    dataset = workspace.prepare(0, run="slow")
    assert workspace.prepare(0, run="later")["reused"]
    failed = workspace.train("slow", fail=True)
    settings = {"keep_last": 0, "keep_failed_days": 0}

    workspace.age(0.9)
    assert workspace.clean(**settings)["kept"]["grace"] == 2
    workspace.age(30)
    workspace.running = {"slow"}
    for _ in range(2):  # the first must not have pruned the slow run's mark
        assert workspace.clean(**settings)["kept"]["in_use"] == 2
    workspace.running = set()
    assert removed(workspace.clean(**settings)) == {dataset["uri"], str(failed)}


def test_abandoned_attempts_go_without_a_retention(workspace):
    unfinished, needed = Path(workspace.prepare(0)["uri"]), workspace.prepare(1)
    (unfinished / "manifest.json").unlink()
    replaced = workspace.train("changed", inputs={"lr": 1}, fail=True)
    replacement = workspace.train("changed", inputs={"lr": 2})
    failed = workspace.train("failed", dataset=needed, fail=True)
    assert workspace.clean()["folders"] == 0

    workspace.age(2)
    assert removed(workspace.clean()) == {str(unfinished)}
    assert removed(workspace.clean(keep_days=1, dry_run=True)) == {str(replacement)}
    workspace.age(6)
    assert workspace.clean(keep_days=30)["folders"] == 0
    result = workspace.clean()

    assert removed(result) == {str(replaced), str(failed)}
    assert {line["reason"] for line in result["removed"]} == {"abandoned"}
    assert replacement.exists()
    assert open_dataset(needed).rows == {"train": 8}


def test_what_was_published_stays(workspace):
    older, _ = (workspace.prepare(number, outlets=[Asset("rows")]) for number in range(2))
    published, linked = workspace.train("a", publish=True), workspace.train("b", publish=True)
    (linked / "try-1/output/best").symlink_to(linked / "checkpoints")
    cleared, whole = workspace.train("a"), files_in(linked)

    result = workspace.clean(**EVERYTHING)

    kinds = {line["uri"]: line["kind"] for line in result["removed"]}
    assert kinds == {older["uri"]: "dataset", str(published): "checkpoints", str(cleared): "run"}
    assert result["kept"]["published"] == 3
    assert files_in(linked) == whole
    output = {f"try-1/output/{name}" for name in ("features.json", "model.safetensors", "plots/loss.png")}
    assert files_in(published) == {
        "metrics.jsonl",
        "fit-2/metrics.jsonl",
        "owner.json",
        "published.json",
        "try-1/stop.json",
        *output,
    }
    assert workspace.clean(**EVERYTHING)["folders"] == 0
    assert workspace.train("a").name == "3"


def test_a_model_in_several_files_stands_for_its_checkpoints_too(workspace):
    run = workspace.train("a", publish=True)
    shard, index = (
        f"try-1/output/model{end}" for end in ("-00001-of-00001.safetensors", ".safetensors.index.json")
    )
    (run / "try-1/output/model.safetensors").rename(run / shard)
    assert workspace.clean(**EVERYTHING)["folders"] == 0

    (run / index).write_text("{}")
    assert [line["kind"] for line in workspace.clean(**EVERYTHING)["removed"]] == ["checkpoints"]
    assert {shard, index} < files_in(run)


def test_a_published_run_without_our_model_keeps_its_checkpoints(workspace):
    run = workspace.train("a", publish=True)
    (run / "try-1/output/model.safetensors").rename(run / "checkpoints/weights")
    whole = files_in(run)

    assert workspace.clean(**EVERYTHING)["folders"] == 0
    assert files_in(run) == whole


def test_what_we_did_not_write_stays(workspace, tmp_path):
    root, elsewhere = Path(workspace.uri), tmp_path / "elsewhere"
    dataset, run = Path(workspace.prepare(0)["uri"]), workspace.train("run")
    moved = Path(workspace.prepare(1)["uri"]).parent
    moved.rename(elsewhere)
    moved.symlink_to(elsewhere)
    foreign = [
        *(dataset / name for name in ("notes.txt", "train/part-00007-0123abcd.arrow", "mine/a.parquet")),
        *(run / name for name in ("notes.txt", "metric-parts/mine.csv", "try-1/nodes/mine")),
        *(root / name for name in ("a.txt", "runs/a/b/c/1/metrics.jsonl", "usage/mine/a.json")),
        root / "datasets/mine/20200101T000000-0123abcd/train/part-00000-0123abcd.parquet",
    ]
    for file in foreign:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    for link in (dataset / "link", run / "link", run / "try-1/output/link"):
        link.symlink_to(elsewhere)
    outside = files_in(elsewhere)
    workspace.age(100)

    assert removed(workspace.clean(**EVERYTHING)) == {str(dataset), str(run)}
    assert workspace.clean(**EVERYTHING)["folders"] == 0

    assert all(file.read_text() == "mine" for file in foreign)
    assert files_in(elsewhere) == outside
    left = {"notes.txt", "link", "removed.json"}
    assert files_in(run) == {*left, "owner.json", "metric-parts/mine.csv", "try-1/nodes/mine"}
    assert files_in(dataset) == {*left, "attempt.json", "train/part-00007-0123abcd.arrow", "mine/a.parquet"}
    with pytest.raises(DamagedDataError, match="a cleanup has removed it"):
        open_dataset(dataset)
    with pytest.raises(AirflowFailException, match="A cleanup has removed"):
        workspace.run(
            FunctionTask, "read", work=lambda task: task._locate(run / "try-1/output/model.safetensors")
        )
    assert workspace.train("run").name == "2"


@pytest.mark.parametrize(
    "pattern",
    [
        *("datasets/*/current.json", "datasets/*/*/attempt.json", "datasets/*/*/manifest.json"),
        *("runs/*/*/*/current.json", "runs/*/*/*/*/owner.json", "usage/*/*.json"),
    ],
)
def test_a_newer_format_is_left_alone(workspace, pattern):
    workspace.train("run") if pattern.startswith("runs") else workspace.prepare(0)
    [file] = Path(workspace.uri).glob(pattern)
    file.write_text(json.dumps({**json.loads(file.read_text()), "version": 99}))
    before = workspace.files()

    assert workspace.clean(**EVERYTHING)["kept"]["unreadable"] == 1
    assert workspace.files() == before


def test_marks_do_not_pile_up(workspace):
    for number in range(5):
        workspace.prepare(0, run=str(number))
    workspace.age(8)
    workspace.clean()

    [mark] = Path(workspace.uri).glob("usage/*/*")
    assert json.loads(mark.read_text())["run_id"] == "4"


@pytest.mark.parametrize(
    "wrong",
    [{"keep_last": -1}, {"keep_days": "a week"}, {"grace_hours": None}, {"dry_run": ""}],
)
def test_a_wrong_argument_is_named(workspace, wrong):
    with pytest.raises(AirflowFailException, match=f"^{next(iter(wrong))} must be"):
        workspace.clean(**wrong)


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("empty", ["", " ", None, [], [""], [None]], ids=repr)
def test_an_empty_template_in_dag_ids_cleans_nothing(workspace, empty, is_native):
    dataset = workspace.prepare(0)
    with DAG("tidy", render_template_as_native_obj=is_native):
        task = CleanupOperator(task_id="clean", workspace=workspace.uri, dag_ids="{{ dags }}", **EVERYTHING)
    task.render_template_fields({"dags": empty})

    with pytest.raises(AirflowFailException, match=r"^dag_ids must be"):
        CleanupOperator.execute.__wrapped__(task, {})
    assert Path(dataset["uri"]).exists()
