"""Tells a person's stop of a task from the end of its worker or its triggerer, by the task's state."""

from typing import Any, NamedTuple

from airflow_torch.hooks.internals import get_task_states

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
