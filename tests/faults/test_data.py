"""Kills and full disks during repartition and prepare."""

import gc
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch import PrepareOperator, RepartitionOperator, SparkTorchHook, open_dataset
from airflow_torch.errors import AirflowTorchError
from airflow_torch.features import Column
from airflow_torch.node.processes import is_alive, wait_until
from airflow_torch.prepare import chunks, pool
from tests.support.prepare import run_prepare, stored
from tests.support.shared_memory import shared_memory_left_by
from tests.support.spark import repartition

FEATURES = {"n": Column("n")}


def assert_ends_uncommitted(task, number, workspace):
    """Sends it the signal."""
    descendants = psutil.Process(task.pid).children(recursive=True)
    os.kill(task.pid, number)
    task.join()

    assert task.exitcode != 0
    assert wait_until(lambda: not any(map(is_alive, descendants)), 10)
    assert not list(workspace.rglob("manifest.json"))


@pytest.fixture
def source(tmp_path):
    rows = pa.table({"n": np.random.default_rng(0).random(20_000)})
    pq.write_table(rows, tmp_path / "in.parquet", row_group_size=10_000)
    return str(tmp_path / "in.parquet")


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(params=["in the task", "in workers"])
def either_pool(request, monkeypatch):
    monkeypatch.setattr(chunks, "MIN_CHUNK_BYTES", 1)
    if request.param == "in workers":
        monkeypatch.setattr(pool, "SMALL_BYTES", 0)
        monkeypatch.setattr(pool, "usable_cores", lambda: 2)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 1 MiB. It lives in a namespace of its own, so it needs no root."""
    (folder := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m none "$0" && echo mounted && read line'
    command = ["unshare", "-rm" if os.getuid() else "-m", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root{folder}")


def leave_free(disk, size):
    (disk / "ballast").unlink(missing_ok=True)
    (disk / "ballast").write_bytes(bytes(psutil.disk_usage(str(disk)).free - size))


def files(workspace):
    return {path for path in workspace.rglob("*") if path.is_file()}


def forked(function, *arguments):
    gc.collect()  # or the child would, and wait for ever on the threads of an earlier test's process group
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def as_task(operator):
    signal.signal(signal.SIGTERM, lambda *_: operator.on_kill())
    operator.execute({})


def assert_nothing_partial(workspace, expected):
    for pointer in workspace.glob("datasets/*/current.json"):
        [attempt] = [folder for folder in pointer.parent.iterdir() if folder.name in pointer.read_text()]
        assert stored(attempt) == expected
    for attempt in workspace.glob("datasets/*/2*"):
        with suppress(AirflowTorchError):
            assert stored(attempt) == expected


def test_sigkill_before_each_change_to_the_workspace(workspace, source):
    good = run_prepare(workspace, source, features=FEATURES)
    expected = stored(good)

    def die_at(change):
        changes = itertools.count()

        def on_event(event, arguments):
            is_change = event in ("os.rename", "os.remove", "os.mkdir") and str(workspace) in str(arguments)
            if is_change and next(changes) == change:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(on_event)
        run_prepare(workspace, source, features=FEATURES, reuse=False)

    for change in itertools.count():
        (task := forked(die_at, change)).join()
        assert stored(good) == expected
        assert_nothing_partial(workspace, expected)
        assert run_prepare(workspace, source, features=FEATURES)["reused"]
        assert all((file.parents[1] / "manifest.json").exists() for file in workspace.rglob("train/*"))
        if task.exitcode != -signal.SIGKILL:
            break
    assert task.exitcode == 0
    assert change > 15


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_prepare_publishes_nothing_and_leaves_nothing(
    tmp_path, workspace, source, temp, either_pool, number
):
    def transform(batch):
        (tmp_path / "busy").touch()
        time.sleep(0.3)
        return batch

    task = forked(
        as_task, PrepareOperator(task_id="t", workspace=workspace, dataset=source, transform=transform)
    )
    assert wait_until((tmp_path / "busy").exists, 60)
    assert_ends_uncommitted(task, number, workspace)
    result = run_prepare(workspace, Path(source), features=FEATURES)
    assert [str(folder) for folder in workspace.glob("datasets/*/*/")] == [result["uri"]]
    assert not list(temp.iterdir())


def test_a_disk_that_fills_at_any_point_of_prepare(small_disk, source):
    workspace = small_disk / "workspace"
    good = run_prepare(workspace, source, features=FEATURES)
    expected, before = stored(good), files(workspace)
    failures = []

    for pages in itertools.count():
        leave_free(small_disk, pages * 4096)
        try:
            result = run_prepare(workspace, source, features=FEATURES, reuse=False)
            break
        except AirflowTorchError as error:  # and so not Airflow's failure without retries
            failures.append(str(error))
        assert files(workspace) == before
        assert run_prepare(workspace, source, features=FEATURES) == {**good, "reused": True, "rows_built": 0}
        before = files(workspace)  # with that reuse's mark

    assert len(failures) > 40
    assert all(f"no room to write to {workspace}" in text and "No space left" in text for text in failures)
    assert stored(result) == stored(good) == expected


def test_a_limit_on_file_size_is_named(workspace, source, either_pool):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(AirflowTorchError, match=r"^There is no room.*too large"):
            run_prepare(workspace, source, features=FEATURES)

    (task := forked(limited)).join()
    assert task.exitcode == 0
    assert not files(workspace)


def test_a_damaged_input_is_named_and_its_task_then_builds_it_again(workspace, source):
    first = run_prepare(workspace, source, features=FEATURES)
    expected, shard = stored(first), Path(open_dataset(first).files()[0])
    with shard.open("r+b") as stream:
        stream.seek(5000)
        stream.write(b"rot")

    with pytest.raises(AirflowTorchError, match=shard.name):
        run_prepare(workspace, first, features=FEATURES)
    again = run_prepare(workspace, source, features=FEATURES)
    assert not again["reused"]
    assert stored(again) == expected


def test_a_repartition_stopped_before_it_began_starts_nothing(workspace, source):
    operator = RepartitionOperator(task_id="t", workspace=workspace, source=source)
    operator.on_kill()
    with pytest.raises(AirflowTorchError, match="stopped"):
        operator.execute({})


def test_a_jvm_that_is_still_starting_dies_with_its_task(workspace, source, temp):
    task = forked(as_task, RepartitionOperator(task_id="t", workspace=workspace, source=source))

    def family():
        return psutil.Process(task.pid).children(recursive=True)

    def has_jvm():
        with suppress(psutil.Error):
            return any(p.name() == "java" and "-version" not in p.cmdline() for p in family())

    assert wait_until(has_jvm, 60)
    descendants = family()
    task.kill()
    task.join()
    assert list(temp.iterdir())
    run_prepare(workspace, source, features=FEATURES)  # takes the JVM's folder from under it

    assert wait_until(lambda: not any(map(is_alive, descendants)), 10)
    assert not list(temp.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_repartition_killed_while_it_writes(workspace, source, temp, number):
    operator = RepartitionOperator(task_id="t", workspace=workspace, source=source, shard_size=1000)

    def kill_it_and_run_another():
        task = forked(as_task, operator)
        assert wait_until(lambda: any(workspace.glob("datasets/parts/*/*/train/part-*")), 180)
        assert_ends_uncommitted(task, number, workspace)
        run_prepare(workspace, source, features=FEATURES)

    assert shared_memory_left_by(kill_it_and_run_another) == []
    assert not list(workspace.rglob("*.parquet"))
    assert not list(temp.iterdir())


@pytest.mark.slow
def test_a_full_disk_under_repartition(small_disk, source):
    workspace = small_disk / "workspace"
    with SparkTorchHook().session(short_job=True):
        good = repartition(workspace, source=source)
        expected, before = stored(good), files(workspace)
        for free in (0, 50_000):
            leave_free(small_disk, free)
            with pytest.raises(AirflowTorchError, match=f"^There is no room to write to {workspace}"):
                repartition(workspace, source=source, reuse=False)
            assert files(workspace) - files(workspace / "usage") == before - files(workspace / "usage")
        assert repartition(workspace, source=source)["reused"]
        assert stored(good) == expected
