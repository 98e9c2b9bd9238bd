"""Cleanup beside tasks, beside itself, and broken off."""

import errno
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from airflow_torch import open_dataset
from airflow_torch.cleanup import cleaner
from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.errors import AirflowTorchError
from airflow_torch.storage.location import Location
from airflow_torch.workspace import usage as usage_module
from airflow_torch.workspace import usage_marks
from tests.cleanup.workspaces import EVERYTHING, FunctionTask, Workspace, files_in, removed
from tests.support.servers import eventually


def test_a_long_task_keeps_what_it_reads_and_writes(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(usage_marks, "BEAT_SECONDS", 0.05)
    dataset, model = workspace.prepare(0), workspace.train("run") / "try-1/output/model.safetensors"
    (tmp_path / "latest").symlink_to(dataset["uri"])
    listing = files_in(Path(dataset["uri"]))

    def work(task):
        task._open_dataset(tmp_path / "latest")
        task._locate(model)
        with begin_dataset(Location.parse(workspace.uri), None):
            workspace.age(30)
            eventually(
                lambda: workspace.clean(**EVERYTHING, dry_run=True)["kept"]["in_use"] == 3, "a beat", 60
            )
            assert workspace.clean(**EVERYTHING)["folders"] == 0
            assert files_in(Path(dataset["uri"])) == listing

    workspace.run(FunctionTask, "long", work=work, workspace=str(tmp_path / "another"))
    assert workspace.clean(**EVERYTHING)["folders"] == 2


def test_a_killed_tasks_mark_counts_until_it_has_been_silent(workspace):
    dataset = workspace.prepare(0)
    [mark] = workspace.marks_of(dataset["uri"])
    mark.write_text(json.dumps({**json.loads(mark.read_text()), "state": "running"}))

    assert workspace.clean(**EVERYTHING)["kept"]["in_use"] == 1
    workspace.age(0.02)
    assert removed(workspace.clean(**EVERYTHING)) == {dataset["uri"]}


def test_no_mark_goes_beside_plain_parquet_and_none_fails_a_task(workspace, tmp_path, caplog):
    dataset = workspace.prepare(0)
    assert {path.name for path in tmp_path.iterdir()} == {"source-0.parquet", "workspace"}
    shutil.rmtree(usage := Path(workspace.uri, "usage"))
    usage.touch()  # even root can write nothing below it

    assert workspace.prepare(0) == {**dataset, "reused": True, "rows_built": 0}
    assert "Cannot mark" in caplog.text


@pytest.mark.parametrize("fails", [False, True])
def test_a_silent_store_does_not_keep_a_task_from_ending(workspace, monkeypatch, caplog, fails):
    dataset, answers, written = workspace.prepare(0), threading.Event(), []
    monkeypatch.setattr(usage_module, "_FAILURE_SECONDS" if fails else "_SUCCESS_SECONDS", 0.05)

    def work(task):
        task._open_dataset(dataset)
        monkeypatch.setattr(
            usage_marks.Usage, "write", lambda use, _: (answers.wait(20), written.append(use.state))
        )
        if fails:
            raise InterruptedError

    with suppress(InterruptedError):
        workspace.run(FunctionTask, "ending", work=work)

    assert not written
    assert "has not taken the task's last marks" in caplog.text
    answers.set()
    eventually(lambda: written == ["failed" if fails else "succeeded"], "the last mark", 60)


def test_a_task_that_comes_after_the_scan_wins(workspace, monkeypatch):
    dataset, list_removable = workspace.prepare(0), cleaner.list_removable

    def overtaken(item):
        assert workspace.prepare(0)["reused"]
        return list_removable(item)

    monkeypatch.setattr(cleaner, "list_removable", overtaken)

    assert workspace.clean(**EVERYTHING)["kept"]["in_use"] == 1
    assert open_dataset(dataset).to_arrow()


def test_a_task_that_comes_after_the_last_look_waits_and_builds_anew(workspace, monkeypatch):
    old, may_delete, waiting = (
        workspace.prepare(0),
        usage_marks.DeletionNotice.may_delete,
        threading.Event(),
    )
    monkeypatch.setattr(usage_marks.log, "info", lambda *_: waiting.set())
    tasks = []

    def then_a_task_starts(notice):
        answer = may_delete(notice)
        tasks.append(pool.submit(workspace.prepare, 0))
        assert waiting.wait(60)
        return answer

    monkeypatch.setattr(usage_marks.DeletionNotice, "may_delete", then_a_task_starts)
    with ThreadPoolExecutor(1) as pool:
        assert removed(workspace.clean(**EVERYTHING)) == {old["uri"]}

    new = tasks[0].result()
    assert not new["reused"]
    assert open_dataset(new).to_arrow()


def test_two_cleanups_at_once(workspace):
    for number in range(6):
        workspace.train(str(number), dataset=(last := workspace.prepare(number)))

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: workspace.clean(keep_last=1, grace_hours=0), range(2)))
    # Where both gave way, a task's pointer is left. It looks like a task that has only begun.
    workspace.clean(keep_last=1, grace_hours=0, keep_failed_days=0)

    assert len(removed(results[0]) | removed(results[1])) == 10
    assert [str(path) for path in Path(workspace.uri).glob("datasets/*/2*")] == [last["uri"]]
    assert [path.name for path in Path(workspace.uri).glob("runs/dag/*")] == ["5"]


class Killed(BaseException):
    pass


def test_a_cleanup_killed_before_each_change(workspace, tmp_path, monkeypatch):
    dataset = Path(workspace.prepare(0)["uri"]).relative_to(workspace.uri)
    run = workspace.train("run").relative_to(workspace.uri)
    whole_run = files_in(workspace.uri / run)

    def clean_until(copy, last_change):
        changes = itertools.count()

        def dying(change):
            def call(*arguments):
                # Nor can it tidy up afterwards.
                if next(changes) >= last_change:
                    raise Killed
                return change(*arguments)

            return call

        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("replace", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            return copy.clean(**EVERYTHING)

    for change in itertools.count():
        copy = Workspace(root := shutil.copytree(workspace.uri, tmp_path / f"copy-{change}"), tmp_path)
        if clean_until(copy, change):
            break
        copy.age(2)
        if (root / dataset / "manifest.json").exists():
            assert open_dataset(root / dataset).to_arrow().num_rows == 8
        else:
            with pytest.raises(AirflowTorchError):
                open_dataset(root / dataset)
        left = files_in(root / run)
        is_whole = whole_run <= left and "removed.json" not in left
        assert is_whole or "removed.json" in left or not left
        assert whole_run <= left or "try-1/output/model.safetensors" not in left or len(whole_run - left) == 1
        if change % 2:
            assert open_dataset(copy.prepare(0)).to_arrow().num_rows == 8
            assert (copy.train("run") / "metrics.jsonl").exists()
        copy.clean(**EVERYTHING)
        assert not copy.files()
    assert change > 30


def test_a_full_disk_does_not_stop_it(workspace, monkeypatch):
    workspace.train("run", dataset=workspace.prepare(0))
    write = Path.write_bytes

    def only_empty_files(path, content):
        if content:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", only_empty_files)

    assert workspace.clean(**EVERYTHING)["folders"] == 2
    assert not workspace.files()


def test_a_folder_that_cannot_be_removed_fails_the_task_after_the_others(workspace, monkeypatch):
    stuck, run, unlink = workspace.prepare(0)["uri"], workspace.train("run"), os.unlink

    def refusing(path):
        if str(path) == f"{stuck}/manifest.json":
            raise PermissionError(errno.EACCES, "Permission denied")
        unlink(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refusing)
        with pytest.raises(AirflowTorchError, match=f"{stuck} .*Permission denied"):
            workspace.clean(**EVERYTHING)

    assert not run.exists()
    assert usage_module.is_removed(Location.parse(stuck))
    assert [line["reason"] for line in workspace.clean()["removed"]] == ["half removed"]
