import json
import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from airflow_torch.errors import UserCodeError
from airflow_torch.hooks.state_store import MAX_REPORT_BYTES
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.launcher import JobStatus
from airflow_torch.metrics.sink import Records
from airflow_torch.metrics.tab import TabSink
from airflow_torch.node.outcome import restart_cause, seconds_run
from airflow_torch.rank.status import rank_status
from airflow_torch.reports.training import TrainingReport
from airflow_torch.storage.location import Location
from airflow_torch.training.metrics import MetricsLogger

RECORD = JobRecord("slurm", {}, "", 1000, 2, 2, 30, None, None, "train.py", False, False, None)


def started(try_number=1, earlier=None, uri="/run/1", job=None, **record):
    report = TrainingReport(try_number)
    if earlier:
        report.carry_on(json.loads(json.dumps(earlier.document(MAX_REPORT_BYTES))))
    report.begin(Location.parse(uri) / f"try-{job or try_number}", replace(RECORD, **record))
    return report


def send(report, kind, **fields):
    updates = json.loads(json.dumps([{"kind": kind, **fields}], allow_nan=False))
    report.observe({"type": "updates", "node": 0, "updates": updates}, "host")


def log(report, sink, steps, columns):
    records = Records(list(steps), [], [], list(columns))
    # Far faster than a dict for each of a million steps.
    vars(records)["columns"] = {name: pa.array(column, pa.float64()) for name, column in columns.items()}
    sink.write(records)
    send(report, **rank_status.updates.pop())


def curves_of(report, most_bytes=MAX_REPORT_BYTES):
    document = report.document(most_bytes)
    assert len(json.dumps(document, allow_nan=False)) <= most_bytes
    return {c["name"]: {**c, "steps": document["axes"][c["axis"]]} for c in document["curves"]}


def test_a_million_steps_of_fifty_metrics_fit_with_their_spikes_and_gaps():
    report, sink, noise = started(), TabSink(1), np.random.default_rng(0).random(50_000) + 1
    for start in range(0, 1_000_000, 50_000):
        steps = np.arange(start + 1, start + 50_001)
        columns = {f"metric_{i}": np.where(steps == 777 + 19_997 * i, 1e3 + i, noise) for i in range(50)}
        columns["metric_0"][steps == 500_001] = math.nan
        columns["metric_1"][steps == 123_457] = -7
        log(report, sink, steps.tolist(), columns)

    curves = curves_of(started(2, earlier=report))

    assert [max(curve["high"]) for curve in curves.values()] == [1e3 + i for i in range(50)]
    assert min(curves["metric_1"]["low"]) == -7
    steps, means = curves["metric_0"]["steps"], curves["metric_0"]["mean"]
    assert len(steps) >= 40
    assert steps[-1] == 1_000_000
    assert means.count(None) == 1
    assert steps[means.index(None) - 1] < 500_001 <= steps[means.index(None)]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.floats(width=32), min_size=1, max_size=40), min_size=1, max_size=5),
    st.integers(1, 60),
)
@example([[9999995.0, -99999950045184.0, -99999950045184.0]], 56)  # long numbers, which leave little room
def test_any_curve_keeps_its_extremes(chunks, repeats):
    report, sink, logged = started(), TabSink(1), []
    for chunk in chunks:
        steps = range(len(logged) + 1, len(logged) + 1 + repeats * len(chunk))
        log(report, sink, steps, {"m": chunk * repeats})
        logged += chunk * repeats

    curve, finite = curves_of(report, 4000)["m"], list(filter(math.isfinite, logged))

    assert curve["steps"][-1] == len(logged)
    assert (None in curve["mean"] or "gaps" in curve) == (len(finite) < len(logged))
    for part, extreme in (("low", min), ("high", max)):
        kept = [number for number in curve.get(part, curve["mean"]) if number is not None]
        assert extreme(kept, default=0) == pytest.approx(extreme(finite, default=0), rel=1e-3, abs=0)


def test_a_retry_keeps_the_curve_up_to_its_checkpoint_and_a_fresh_start_drops_it():
    first = started()
    log(first, TabSink(1), range(1, 8), {"loss": [7, 6, 5, 4, 3, 2, math.nan]})
    send(first, "checkpoint", step=4)
    first.fail(UserCodeError("Rank 0 raised\nTraceback"))

    retry = started(2, earlier=first)
    log(retry, TabSink(1), [0], {"loss": [99]})  # before the script resumes
    send(retry, "resumed", step=4, fit=1)
    log(retry, TabSink(1), [5, 6], {"loss": [30, 20]})
    no_checkpoint, afresh = started(2, earlier=first), started(2, earlier=first, uri="/run/2")
    log(no_checkpoint, TabSink(1), [1], {"loss": [8]})

    assert curves_of(retry)["loss"]["mean"] == [7, 6, 5, 4, 30, 20]
    assert retry.document(MAX_REPORT_BYTES)["checkpoints"] == [4]
    assert [f["details"] for f in retry.document(MAX_REPORT_BYTES)["failures"]] == ["Traceback"]
    assert curves_of(no_checkpoint)["loss"]["mean"] == [8]
    assert (curves_of(afresh), afresh.document(MAX_REPORT_BYTES)["failures"]) == ({}, [])


def test_a_retry_takes_what_the_last_report_lacks_from_the_history(tmp_path):
    losses = {step: {4990: 50.0, 5002: 1e9, 5003: math.nan}.get(step, 1.0) for step in range(1, 5004)}
    metrics = MetricsLogger(Location.parse(tmp_path), 1)
    for step, loss in losses.items():
        metrics.record(step, {"loss": loss})
    metrics.close()

    # The last report was made well before the checkpoint, or after the run had diverged.
    for reported in (4000, 5003):
        first = started(uri=tmp_path)
        log(first, TabSink(1), range(1, reported + 1), {"loss": list(losses.values())[:reported]})
        retry = started(2, earlier=first, uri=tmp_path)
        send(retry, "resumed", step=5001, fit=1)

        loss = curves_of(retry)["loss"]
        assert (loss["steps"][-1], max(loss["high"]), None in loss["mean"]) == (5001, 50, False)


def test_a_retry_does_not_mix_the_curves_of_two_fits(tmp_path):
    for folder, loss in ((tmp_path, 1.0), (tmp_path / "fit-2", 2.0)):
        metrics = MetricsLogger(Location.parse(folder), 1)
        for step in range(1, 9):
            metrics.record(step, {"loss": loss})
        metrics.close()
    first = started(uri=tmp_path)
    send(first, "resumed", step=0, fit=2)
    log(first, TabSink(1), range(1, 9), {"loss": [2] * 8})
    send(first, "checkpoint", step=3)

    retry = started(2, earlier=first, uri=tmp_path)
    send(retry, "resumed", step=4, fit=1)
    assert (curves_of(retry)["loss"]["mean"], retry.document(MAX_REPORT_BYTES)["checkpoints"]) == (
        [1] * 4,
        [4],
    )
    log(retry, TabSink(1), range(5, 9), {"loss": [1] * 4})
    send(retry, "resumed", step=6, fit=2)
    assert (curves_of(retry)["loss"]["mean"], retry.document(MAX_REPORT_BYTES)["checkpoints"]) == (
        [2] * 6,
        [6],
    )
    assert retry.document(MAX_REPORT_BYTES)["starts"][-1] == {"try": 2, "restart": False, "step": 6, "fit": 2}


def test_frequent_overflows_are_marked_and_leave_the_line_whole():
    report = started()
    send(report, "checkpoint", step=5)
    log(report, TabSink(1), range(100_000), {"norm": np.where(np.arange(100_000) % 200, 2.0, math.inf)})

    curve = curves_of(report)["norm"]
    assert (set(curve["mean"]), len(curve["gaps"]) > 300) == ({2}, True)
    assert report.document(MAX_REPORT_BYTES)["checkpoints"] == [5]


def test_a_secret_is_masked_before_it_is_cut():
    report = started()
    report.fail(OSError("refused the key top\nsecret"), lambda text: text.replace("top\nsecret", "***"))

    [failure] = report.document(MAX_REPORT_BYTES)["failures"]
    assert (failure["summary"], failure["details"]) == ("refused the key ***", "OSError: refused the key ***")


@pytest.mark.parametrize("most_bytes", [MAX_REPORT_BYTES, 5000])
def test_the_largest_of_everything_still_fits(most_bytes):
    report = started(description={"settings": {f"{i}": "名" * 500 for i in range(500)}, "parent": "/model"})
    for number in range(100):
        restart(report, node("h" * 250, 0, 1, "名" * 1000, restarts=number))
    log(report, TabSink(1), range(1, 101), {f"{i}" + "名" * 500: range(100) for i in range(300)})
    ranks = [{"rank": rank, "memory": 2**34, "phases": {"compute": 100.0}} for rank in range(2048)]
    report.observe({"type": "ranks", "node": 0, "ranks": ranks}, "h" * 250)
    for step in range(1000):
        send(report, "checkpoint", step=step)
    for _ in range(3):
        report.fail(UserCodeError("名" * 100_000 + "\n" + "名" * 100_000 + "the last line"))

    assert curves_of(report, most_bytes)
    assert report.document(most_bytes)["failures"][0]["details"].endswith("the last line")
    summary = report.document(most_bytes)["summary"]
    assert (summary["parent"], summary["metrics"][0]["high"], "0" in summary["settings"]) == (
        "/model",
        99,
        True,
    )


def node(host, began, ended=None, reason=None, used=0, restarts=0, is_follower=False):
    outcome = {"time": ended, "stopped": reason, "interrupted": bool(reason), "is_follower": is_follower}
    times = {"began": began, "beat": (began + 100) // 10, "used": used, "outcome": ended and outcome}
    return {"host": host, "job_id": "7", "restarts": restarts, **times}


def restart(report, *before):
    for index, state in enumerate(before):
        cause, weight = restart_cause(state)
        event = {"number": state["restarts"] + 1, "time": 9000, "cause": cause, "weight": weight}
        report.observe({"type": "job_restart", "node": index, **event}, state["host"])


def test_gpu_time_counts_each_try_and_restart_once_and_no_wait():
    first = started(gpus_per_node=4)
    before = [node(host, 5000, 5600, "its time limit is near") for host in ("a", "b")]
    first.observe_nodes(dict(enumerate(before)))
    # It waits for an hour. Its nodes are then last heard of 100 s after they began.
    later = {n: node("c", 9200, used=seconds_run(state), restarts=1) for n, state in enumerate(before)}
    attached = started(2, earlier=first, job=1, gpus_per_node=4)
    attached.observe_nodes(later)
    retry = started(3, earlier=attached, gpus_per_node=1)
    retry.observe_nodes({0: node("a", 20_000, 20_050)})
    afresh = started(4, earlier=retry, uri="/run/2", gpus_per_node=1)
    afresh.observe_nodes(
        {0: {"host": "a", "job_id": None, "began": 0, "ready": 900, "outcome": {"time": 910}}}
    )

    summaries = [one.document(MAX_REPORT_BYTES)["summary"] for one in (first, attached, retry, afresh)]
    assert [one["seconds"] for one in summaries] == [600, 700, 750, 10]
    assert [one["gpu_seconds"] for one in summaries] == [4800, 5600, 5650, 5660]


def test_a_restart_is_listed_once_with_the_cause_that_came_first():
    report, follower = started(), node("a", 0, 9, "the pod of node 1 was replaced", is_follower=True)
    restart(report, follower, node("b", 0, 9, "its agent was sent SIGTERM"))
    restart(report, node("a", 10, 19, "its agent was sent SIGTERM", restarts=1), node("b", 10, restarts=1))
    report.observe_nodes({0: node("a", 20, restarts=2)})
    retry = started(2, earlier=report)
    for index, is_peer in enumerate((True, False)):
        failure = {"rank": index, "message": "raised KeyError", "time": 1, "lost_peer": is_peer}
        retry.observe({"type": "restart", "node": index, "number": 1, "time": 2, "failures": [failure]}, "h")

    listed = retry.document(MAX_REPORT_BYTES)["jobs"]["restarts"]
    assert [(one["number"], one["try"], one["by"], one["cause"]) for one in listed] == [
        (3, 2, "torchrun", "Rank 1 on h raised KeyError"),
        (2, 1, "slurm", "b ended without a report, as when a node fails or is killed."),
        (1, 1, "slurm", "Stopped on b: its agent was sent SIGTERM, as when a job is preempted or evicted."),
    ]


def test_a_job_whose_nodes_have_begun_no_longer_waits_though_its_scheduler_is_away():
    report, pending, away = started(), JobStatus("waiting", "pending", job_id="7"), ConnectionError("refused")

    def told():
        report.observe_status(pending, away)
        job = report.document(MAX_REPORT_BYTES)["jobs"]["current"]
        return job["id"], job["state"], job["why"], job["trouble"]

    assert told() == ("7", "waiting", "pending", "refused")
    report.observe_nodes({0: node("a", 2000)})
    assert told() == ("7", "running", None, "refused")


def test_progress_stays_while_restarted_ranks_have_not_resumed():
    report = started()
    for progress in ({"step": 0}, {"step": 61, "epoch": 2}, {"step": 0}):
        report.observe({"type": "ranks", "node": 0, "ranks": [{"rank": 0, "progress": progress}]}, "host")

    assert report.document(MAX_REPORT_BYTES)["progress"] == {"step": 61, "epoch": 2}


def test_the_newest_checkpoint_keeps_its_time_until_training_goes_back_before_it():
    first = started()
    send(first, "checkpoint", step=4, time=1000)
    retry, earlier = started(2, earlier=first), started(2, earlier=first)
    send(retry, "resumed", step=4, fit=1)
    send(earlier, "resumed", step=2, fit=1)

    assert retry.document(MAX_REPORT_BYTES)["saved"] == {"step": 4, "time": 1000}
    assert earlier.document(MAX_REPORT_BYTES)["saved"] == {"step": 2, "time": None}
    assert started(2, earlier=first, uri="/run/2").document(MAX_REPORT_BYTES)["saved"] is None
