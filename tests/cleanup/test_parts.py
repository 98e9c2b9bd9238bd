"""A part stays while a dataset or a task needs it, and no longer."""

import json
from contextlib import suppress
from pathlib import Path

from airflow_torch import open_dataset
from airflow_torch.cleanup import cleaner
from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.parts import find_parts
from tests.cleanup.workspaces import EVERYTHING, FunctionTask
from tests.support.datasets import FAMILY, day_key, write_days, write_part

LAST = {**EVERYTHING, "keep_last": 1}


def build(workspace, days, **arguments):
    def work(task):
        return {"uri": write_days(workspace.uri, days).uri}

    return workspace.run(FunctionTask, "build", work=work, **{"run": f"run{days}", **arguments})


def stored_days(workspace):
    files = Path(workspace.uri).glob("datasets/parts/*/*/part.json")
    return sorted(int(json.loads(file.read_text())["sources"][0]) for file in files)


def test_a_part_goes_with_the_last_dataset_that_has_it(workspace):
    build(workspace, [1, 2, 3])
    newest = build(workspace, [2, 3, 4])
    workspace.running = {"run[2, 3, 4]"}  # as when the cleanup is a task of the same DAG
    assert workspace.clean(**{**LAST, "keep_last": 2})["folders"] == 0
    assert workspace.clean(**LAST, dag_ids="another")["folders"] == 0

    planned = workspace.clean(**LAST, dry_run=True)
    assert stored_days(workspace) == [1, 2, 3, 4]
    assert workspace.clean(**LAST) == {**planned, "dry_run": False}
    assert stored_days(workspace) == [2, 3, 4]
    assert open_dataset(newest).to_arrow().num_rows == 30

    workspace.running = set()
    workspace.clean(**EVERYTHING)
    assert not workspace.files()


def test_a_failed_builds_parts_wait_for_its_retry_and_hold_no_others(workspace):
    build(workspace, [1])
    workspace.age(1)

    def fail(task):
        with begin_dataset(task._workspace(), None) as attempt:
            write_part(attempt, 2)
            raise InterruptedError

    with suppress(InterruptedError):
        workspace.run(FunctionTask, "build", work=fail)

    workspace.clean(**{**EVERYTHING, "keep_failed_days": 7})
    assert stored_days(workspace) == [2]
    workspace.clean(**EVERYTHING)
    assert stored_days(workspace) == []


def test_a_running_task_keeps_the_parts_that_it_has_found(workspace):
    build(workspace, [1])

    def work(task):
        assert find_parts(task._workspace(), FAMILY, [day_key(1)])
        assert workspace.clean(**EVERYTHING)["folders"] == 1
        assert stored_days(workspace) == [1]

    workspace.run(FunctionTask, "build", work=work)


def test_a_task_keeps_a_part_whose_file_is_in_its_arguments(workspace):
    files = open_dataset(build(workspace, [1])).files()

    workspace.run(FunctionTask, "read", work=lambda _: workspace.clean(**EVERYTHING), given=files)

    assert stored_days(workspace) == [1]


def test_a_build_that_comes_after_the_scan_keeps_its_parts(workspace, monkeypatch):
    build(workspace, [1])
    scan_parts, built = cleaner.scan_parts, []

    def overtaken(*arguments):
        found = scan_parts(*arguments)
        built.append(build(workspace, [1, 2]))
        return found

    monkeypatch.setattr(cleaner, "scan_parts", overtaken)

    assert workspace.clean(**EVERYTHING)["kept"]["in_use"] == 1
    assert open_dataset(built[0]).to_arrow().num_rows == 20


def test_a_dataset_of_a_newer_release_may_need_any_part(workspace):
    manifest = Path(build(workspace, [1])["uri"], "manifest.json")
    manifest.write_text(json.dumps({"version": 99}))

    assert workspace.clean(**EVERYTHING)["folders"] == 0


def test_a_pin_goes_after_three_months(workspace):
    (pin := Path(workspace.uri, "pins", f"{0:032}.json")).parent.mkdir(parents=True)
    pin.write_text("{}")
    for days, stays in (89, True), (2, False):
        workspace.age(days)
        workspace.clean(**EVERYTHING)
        assert pin.exists() == stays
