"""How an agent says that its node's training ended.

An outcome has an error; or exit_code, stopped, failures, torchrun (its last lines), result and hang. And:
time
interrupted  by a signal or a time limit, so that the job may go on
is_follower  it was stopped by another node, where the cause lies
"""

from typing import Any


def is_success(outcome: dict[str, Any]) -> bool:
    if "error" in outcome:
        return False
    return outcome["exit_code"] == 0 and not outcome["stopped"] and not outcome["failures"]
