import logging
import time
from types import SimpleNamespace

import pytest

from airflow_torch.errors import DataError, serialize_error
from airflow_torch.launch import monitor


@pytest.mark.parametrize("hang_timeout", [0, 0.01])
def test_a_node_that_does_not_stop_hides_no_other_nodes_failure(monkeypatch, hang_timeout):
    monkeypatch.setattr(monitor, "_STOP_SECONDS", 0.1)
    rank = {"uses_training_library": True, "slow_io": False}
    events = [
        *({"type": "rank_status", "node": node, "ranks": [rank]} for node in range(2)),
        {"type": "ended", "node": 0, "error": serialize_error(DataError("a bad row"))},
    ]
    batches = iter([events])
    handle = SimpleNamespace(send=len, close=list, poll=lambda _: time.sleep(0.02) or next(batches, []))
    job = SimpleNamespace(nnodes=2, grace_period=0)

    with pytest.raises(DataError, match="a bad row"):
        monitor.JobMonitor(job, hang_timeout, logging.getLogger(), lambda *_: None).follow(handle)
