"""The stacks are made from the real files, so these fail if a move hides our frames."""

import inspect
import runpy

import pytest

from airflow_torch.launch.hangs import DEFAULT_TIMEOUT, HangDetector, hang_error
from airflow_torch.rank import entry
from airflow_torch.training import Run


def frame(function):
    return f'  File "{inspect.getfile(inspect.unwrap(function))}", line 1 in {function.__name__}'


def report(rank, *frames):
    script = '  File "/dags/train.py", line 9 in <module>'
    stack = "\n".join(["Current thread:", *frames, script, frame(entry.main), frame(runpy.run_module)])
    return {"rank": rank, "host": "host", "stack": stack, "stopped": False, "collectives": 3}


@pytest.mark.parametrize("call", ["checkpoint", "evaluate", "gather"])
def test_a_rank_that_skips_a_call_of_all_ranks_is_blamed(call):
    message = str(hang_error(5, [report(0, frame(getattr(Run, call))), report(1)]))

    assert message.startswith("Rank 1 is stuck, and the others wait")
    assert "Every rank must call" in message
    assert "/dags/train.py" in message
    assert frame(entry.main) not in message
    assert "runpy" not in message


@pytest.mark.parametrize(
    ("uses_training_library", "timeout", "limit"), [(True, None, DEFAULT_TIMEOUT), (False, 60, 60)]
)
def test_a_hang_is_declared_at_the_timeout(uses_training_library, timeout, limit):
    detector = HangDetector(timeout, nodes=1, now=0)
    ranks = [{"rank": 0, "progress": 7, "slow_io": False, "uses_training_library": uses_training_library}]
    detector.on_rank_status(0, ranks, now=10)
    detector.on_rank_status(0, ranks, now=20)

    assert (detector.is_hung(10 + limit), detector.is_hung(11 + limit)) == (False, True)
    detector.on_finishing(0)
    assert not detector.is_hung(1e9)
