"""Asks Airflow for a task's state: whether a person has stopped it, and whether its claim still counts."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from airflow_torch.hooks.internals import get_task_states
from airflow_torch.hooks.task_process import supervisor_pid
from airflow_torch.workspace.claims import Claimant

_SET_BY_PERSON = {"failed", "success", "skipped", "restarting", "removed", "upstream_failed", None}
# The scheduler may be quicker than the triggerer to see a clear.
_AFTER_CLEAR = {"scheduled", "queued", "running"}


class TaskKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int

    @classmethod
    def of(cls, ti: Any) -> "TaskKey":
        return cls(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)


def is_stopped_by_person(task: TaskKey, *, is_cancelled_trigger: bool = False) -> bool:
    """False if Airflow cannot be asked."""
    try:
        states = get_task_states(task.dag_id, task.map_index, [task.task_id], run_ids=[task.run_id])
    except Exception:
        return False
    state = next(iter(states.get(task.run_id, {}).values()), None)
    return state in _SET_BY_PERSON or (is_cancelled_trigger and state in _AFTER_CLEAR)


def claimant_of(context: Mapping[str, Any]) -> Claimant:
    ti = context.get("ti")
    task = TaskKey("", "", "", -1) if ti is None else TaskKey.of(ti)
    return Claimant(*task, getattr(ti, "try_number", 0), bool(supervisor_pid()))


def is_running_in(context: Mapping[str, Any]) -> Callable[[Claimant], bool]:
    count = getattr(context.get("ti"), "get_ti_count", None)  # None outside Airflow

    def is_running(who: Claimant) -> bool:
        task = {"run_ids": [who.run_id], "task_ids": [who.task_id], "map_index": who.map_index}
        return bool(count and count(who.dag_id, states=["running"], **task))

    return is_running
