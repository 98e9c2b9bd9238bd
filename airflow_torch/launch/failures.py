"""Picks the cause from what every node reported, and makes it a typed error."""

from typing import Any

from airflow_torch import errors
from airflow_torch.launch.hangs import hang_error
from airflow_torch.node.outcome import is_success

_MEMORY_ADVICE = "Lower the batch size, or run fewer ranks on each node."
_PEER_ADVICE = "It lost a rank that reported no error: that one left the loop early, or the network failed."


def first_failure(failures: list[dict[str, Any]]) -> dict[str, Any] | None:
    """A rank that only lost its peer is never the cause while another has failed by itself."""
    return min(failures, key=lambda failure: (failure.get("lost_peer", False), failure["time"]), default=None)


def describe(failure: dict[str, Any]) -> str:
    return f"Rank {failure['rank']} on {failure['host']} {failure['message']}"


def job_error(outcomes: list[dict[str, Any]]) -> errors.AirflowTorchError:
    """`outcomes` are those of all nodes, of which some have failed."""
    failed = sorted((outcome for outcome in outcomes if not is_success(outcome)), key=lambda one: one["time"])
    failure = first_failure([{**f, "host": o["host"]} for o in failed for f in o.get("failures", ())])
    if failure and not failure.get("lost_peer"):
        return _rank_error(failure)
    if hangs := [(outcome["hang"], outcome["host"]) for outcome in failed if outcome.get("hang")]:
        stacks = [{**rank, "host": host} for hang, host in hangs for rank in hang["ranks"]]
        return hang_error(hangs[0][0]["timeout"], stacks)
    leaders = [outcome for outcome in failed if not outcome.get("is_follower")] or failed
    if error := next((outcome["error"] for outcome in leaders if "error" in outcome), None):
        return errors.deserialize_error(error)
    first = leaders[0]
    if first["stopped"]:
        return errors.SignalError(f"Training on {first['host']} stopped before its end: {first['stopped']}.")
    return _rank_error(failure) if failure else _torchrun_error(first)


def _rank_error(failure: dict[str, Any]) -> errors.AirflowTorchError:
    advice = _MEMORY_ADVICE if failure["kind"] == errors.OutOfMemoryError.__name__ else None
    parts = [
        describe(failure),
        _PEER_ADVICE if failure.get("lost_peer") else advice,
        failure.get("traceback"),
    ]
    return errors.deserialize_error({**failure, "message": "\n".join(filter(None, parts))})


def _torchrun_error(outcome: dict[str, Any]) -> errors.AirflowTorchError:
    output = "\n".join(outcome["torchrun"])
    if "No module named 'torch" in output:
        return errors.ConfigurationError(
            f"The ranks' Python on {outcome['host']} has no torch. Install it there, or set python.\n{output}"
        )
    if "SignalException" in output:
        return errors.SignalError(f"torchrun on {outcome['host']} was told to stop by a signal.")
    return errors.NodeLostError(
        f"torchrun on {outcome['host']} exited with {outcome['exit_code']}:\n{output}"
    )
