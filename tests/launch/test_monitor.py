import logging
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from airflow_torch.errors import DataError, NodeLostError, serialize_error
from airflow_torch.hooks.state_store import MAX_REPORT_BYTES
from airflow_torch.launch import monitor
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.launcher import JobStatus, Launcher
from airflow_torch.launch.task import JobWatcher
from airflow_torch.node import events
from airflow_torch.node.events import EventWriter
from airflow_torch.reports.training import TrainingReport
from airflow_torch.storage.location import Location

SUCCESS = {"exit_code": 0, "stopped": None, "failures": [], "result": {"steps": 3}}


def job_record(nodes, orphan_timeout=None):
    return JobRecord("any", {}, "", 0, nodes, nodes, 0, orphan_timeout, None, "train.py", False, False, None)


def follow(folder, status, *states):
    """A job whose nodes have written these states, on a back end that always answers `status`."""

    class Fixed(Launcher):
        submit = None
        is_cancelled = False

        def cancel(self, *, force):
            self.is_cancelled = force

        def status(self):
            if self.is_cancelled and status.started:
                return JobStatus("ended", error=serialize_error(NodeLostError("cancelled")))
            if status is None:
                raise ConnectionError
            return status

    folder = Location.parse(folder)
    for node, (restart, outcome) in enumerate(states):
        writer = EventWriter(folder, node, [], pause=1)
        writer.update(restart=restart, restarts=restart, began=100)
        writer.close(outcome or {})
        if not outcome:  # as if its agent had been killed
            head = folder / f"{node}.json"
            head.write_json({**head.read_json(), "outcome": None})
    record = job_record(len(states))
    watcher = JobWatcher(1, None, logging.getLogger(), TrainingReport(), None, dict)
    job = monitor.JobMonitor(record, Fixed(None, {}), folder, folder, watcher)
    while not job.poll():
        time.sleep(0.02)
    job.close()
    return job.result()


def test_a_node_that_does_not_stop_hides_no_other_nodes_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_STOP_SECONDS", 0.1)
    monkeypatch.setattr(monitor, "_FORCE_SECONDS", 0.1)

    with pytest.raises(DataError, match="a bad row"):
        follow(
            tmp_path, JobStatus("running"), (0, {"error": serialize_error(DataError("a bad row"))}), (0, None)
        )


def test_the_outcomes_decide_whatever_the_back_end_says(tmp_path):
    lost = JobStatus("ended", error=serialize_error(NodeLostError("forgotten")))

    assert follow(tmp_path, lost, (2, SUCCESS), (2, SUCCESS)) == {"steps": 3, "job_id": None, "restarts": 2}


def test_a_nodes_success_before_a_restart_does_not_count_after_it(tmp_path):
    lost = JobStatus("ended", error=serialize_error(NodeLostError("the node failed")))

    with pytest.raises(NodeLostError, match="the node failed"):
        follow(tmp_path, lost, (1, SUCCESS), (0, SUCCESS))


def test_a_failure_is_told_though_the_back_end_can_no_longer_be_asked(tmp_path):
    with pytest.raises(DataError, match="a bad row"):
        follow(tmp_path, None, (0, {"error": serialize_error(DataError("a bad row"))}))


def test_a_job_that_is_listed_as_running_with_no_agent_left_is_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_SILENCE_SECONDS", 0.2)

    with pytest.raises(NodeLostError, match="cancelled"):
        follow(tmp_path, JobStatus("running", started=99), (0, None))


def test_a_restart_that_is_read_late_does_not_set_the_progress_back(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_SEGMENTS_PER_READ", 1)
    folder, report = Location.parse(tmp_path), TrainingReport()
    for _ in range(2):
        writer = EventWriter(folder, 0, [], pause=1)
        writer.send("output", rank=0, lines=["a segment's worth" * 2000])
        writer.close({})
    writer = EventWriter(folder, 0, [], pause=1)
    writer.send("job_restart", number=1, time=1, ranks=[{"rank": 0, "progress": {"step": 3}}])
    writer.update(ranks=[{"rank": 0, "progress": {"step": 5}}])
    writer.close(SUCCESS)
    watcher = JobWatcher(1, None, logging.getLogger(), report, None, dict)

    with closing(
        monitor.JobMonitor(job_record(1), SimpleNamespace(close=list), folder, folder, watcher)
    ) as job:
        job.end_with(DataError())

    assert report.document(MAX_REPORT_BYTES)["progress"] == {"step": 5}


def test_a_trigger_leaves_the_last_lines_to_its_task(tmp_path):
    folder, logged = Location.parse(tmp_path), []
    writer = EventWriter(folder / "job", 0, [], pause=1)
    writer.send("output", rank=0, lines=["last words"])
    writer.close({"error": serialize_error(error := DataError("a bad row"))})
    record = job_record(1, orphan_timeout=60)
    log = SimpleNamespace(info=lambda _, line: logged.append(line))

    for is_task in (False, True):
        watcher = JobWatcher(1, None, log, TrainingReport(), None, dict, logs_the_end=is_task)
        with closing(
            monitor.JobMonitor(record, SimpleNamespace(close=list), folder, folder / "job", watcher)
        ) as job:
            job.end_with(error)

        assert logged == ["[rank 0] last words"] * is_task
