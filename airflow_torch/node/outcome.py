"""How an agent says that its node's training ended, and for how long it ran.

An outcome has an error; or exit_code, stopped, failures, torchrun (its last lines), result and hang. And:
time
interrupted  by a signal or a time limit, so that the job may go on
is_follower  it was stopped by another node, where the cause lies
"""

from collections.abc import Mapping
from typing import Any

BEAT_SECONDS = 10  # the unit of the beat in a node's state


def is_success(outcome: dict[str, Any]) -> bool:
    if "error" in outcome:
        return False
    return outcome["exit_code"] == 0 and not outcome["stopped"] and not outcome["failures"]


def last_seen(state: Mapping[str, Any]) -> float:
    """When the agent of a node's state ended, or was last known to run."""
    if outcome := state.get("outcome"):
        return outcome["time"]
    return max(state.get("began", 0), state.get("reported", 0), state.get("beat", 0) * BEAT_SECONDS)


def seconds_run(state: Mapping[str, Any]) -> float:
    """Over all starts of the job, without the waits between them.

    A scheduler's GPUs are the job's from its start. Other agents may wait for theirs, or find none.
    """
    began = state.get("began" if state.get("job_id") else "ready")
    return state.get("used", 0) + max(last_seen(state) - began, 0) if began else 0.0


def restart_cause(state: Mapping[str, Any]) -> tuple[str, int]:
    """From a node's state before a restart. Of the nodes' causes, the one with most weight is the first."""
    if "began" not in state:
        return "It was stopped before all its nodes had begun.", 0
    host, outcome = state["host"], state["outcome"]
    if not outcome:
        return f"{host} ended without a report, as when a node fails or is killed.", 3
    weight = 2 if outcome["interrupted"] and not outcome["is_follower"] else 1
    if "error" in outcome:
        return f"On {host}: {outcome['error']['message']}", weight
    if not (reason := outcome["stopped"]):
        return f"The ranks on {host} had ended.", weight
    hint = ", as when a job is preempted or evicted" if reason.endswith("SIGTERM") else ""
    return f"Stopped on {host}: {reason}{hint}.", weight
