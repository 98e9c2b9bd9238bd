"""The stacks are made from the real files, so these fail if a move hides our frames."""

import inspect
import runpy

import pytest

from airflow_torch.launch.hangs import hang_error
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
