"""States that a cluster of one healthy node does not reach."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_torch.errors import ConfigurationError, NodeLostError
from airflow_torch.launch.kubernetes import diagnosis


def pod(state, conditions=(), **metadata):
    status = {"containerStatuses": [{"name": "torch", "state": state}], "conditions": list(conditions)}
    return {"metadata": {"name": "p", **metadata}, "spec": {"nodeName": "gpu-7"}, "status": status}


def event(kind, reason, message=""):
    return {"type": kind, "reason": reason, "message": message}


@pytest.mark.parametrize(("minutes", "is_lost"), [(-1, False), (2, True)])
def test_a_pod_that_outlasts_its_grace_has_lost_its_node(minutes, is_lost):
    stuck = pod(
        {"running": {}}, deletionTimestamp=(datetime.now(UTC) - timedelta(minutes=minutes)).isoformat()
    )

    assert ("gpu-7 has stopped answering" in str(diagnosis.pod_failure(stuck, str))) == is_lost
    assert diagnosis.is_running(stuck) != is_lost
    stuck["status"]["phase"] = "Failed"
    assert diagnosis.pod_failure(stuck, str) is None


def test_an_exit_code_in_a_drain_is_no_failure():
    ended, drained = {"terminated": {"exitCode": 1}}, {"type": "DisruptionTarget", "status": "True"}

    assert diagnosis.pod_failure(pod(ended, [drained]), lambda *_: "") is None
    assert isinstance(diagnosis.pod_failure(pod(ended), lambda *_: ""), NodeLostError)


def test_a_mount_warning_that_is_over_does_not_end_a_long_pull():
    creating = pod({"waiting": {"reason": "ContainerCreating"}})
    missing = event(
        "Warning", "FailedMount", 'MountVolume.SetUp failed for volume "v" : secret "s" not found'
    )

    assert diagnosis.pod_obstacle(creating, lambda _: [missing]).error is ConfigurationError
    pulling = diagnosis.pod_obstacle(creating, lambda _: [missing, event("Normal", "Pulling")])
    assert (pulling.text, pulling.error) == ("Pod p is pulling its image.", None)


@pytest.mark.parametrize(
    ("words", "error"), [("not found", ConfigurationError), ("429 Too Many", NodeLostError)]
)
def test_only_a_pull_that_may_succeed_later_gets_a_retry(words, error):
    backing_off = pod({"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}})
    events = [event("Warning", "Failed", f"Failed to pull image: {words}"), event("Normal", "BackOff")]

    assert diagnosis.pod_obstacle(backing_off, lambda _: events).error is error
