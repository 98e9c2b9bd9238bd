"""The loader's position, as a few plain values that are the same on every rank."""

from collections.abc import Mapping
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.plan import EpochPlan, EpochSegment
from airflow_torch.loading.schedule import Schedule
from airflow_torch.storage.format_version import check_format_version

# A state is a position in an order. Any change to the order that a plan gives needs a new version.
STATE_VERSION = 2

_COUNTS = ("rows", "global_batch_size", "lanes", "steps", "window_steps")


def write_state(plan: EpochPlan, epoch: int, step: int, *, dataset: str, split: str) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "dataset": dataset,
        "split": split,
        "epoch": epoch,
        "step": step,
        "shuffle": plan.shuffle,
        "bucket_by": plan.bucket_by,
        "drop_last": plan.drop_last,
        "seed": plan.seed,
        "rows": plan.schedule.rows,
        "global_batch_size": plan.schedule.global_batch_size,
        "lanes": plan.schedule.lanes,
        "steps": plan.schedule.steps,
        "tail": list(plan.schedule.last_steps),
        "window_steps": plan.window_steps,
        "stretches": [int(number) for segment in plan.segments for number in segment],
    }


def read_state(state: Any, *, dataset: str, split: str, asked: EpochPlan) -> tuple[EpochPlan, int, int]:
    """The plan, the epoch and the step. A state of other data is refused."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise _invalid_state(f"a {type(state).__name__} with no version")
    check_format_version(dict(state), STATE_VERSION, "The loader's state")
    try:
        state = _from_version_1(state) if state["version"] == 1 else state
        _check_same_data(state, dataset, split, asked)
        return _parse(state)
    except KeyError as error:
        raise _invalid_state(f"one without {error}") from None


def _from_version_1(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """No schedule resized its last steps then, so a segment was two numbers."""
    segments = zip(state["stretches"][::2], state["stretches"][1::2], strict=True)
    numbers = [number for segment in segments for number in (*segment, 0)]
    return {"bucket_by": None, **state, "drop_last": False, "tail": [], "stretches": numbers}


def _check_same_data(state: Mapping[str, Any], dataset: str, split: str, asked: EpochPlan) -> None:
    if (state["dataset"], state["split"]) != (dataset, split):
        raise ConfigurationError(
            f"The state was saved for split {state['split']!r} of dataset {state['dataset']}, but this "
            f"loader reads split {split!r} of dataset {dataset}. A position means nothing in other data: "
            "open the data that it was saved for, or start without this state."
        )
    for name in ("shuffle", "bucket_by", "drop_last"):
        if (saved := state[name]) != (now := getattr(asked, name)):
            raise ConfigurationError(
                f"The state was saved with {name}={saved!r}, but this loader has {name}={now!r}. "
                "Set it as it was, or start without this state."
            )


def _parse(state: Mapping[str, Any]) -> tuple[EpochPlan, int, int]:
    for name in (*_COUNTS, "epoch", "step"):
        if not isinstance(state[name], int) or state[name] < (name in _COUNTS):
            raise _invalid_state(f"one whose {name} is {state[name]!r}")
    schedule = Schedule(
        state["rows"], state["global_batch_size"], state["lanes"], state["steps"], tuple(state["tail"])
    )
    triples = zip(*(state["stretches"][first::3] for first in range(3)), strict=True)
    plan = EpochPlan(
        state["shuffle"],
        state["seed"],
        schedule,
        state["window_steps"],
        tuple(EpochSegment(world_size, steps, bool(is_paired)) for world_size, steps, is_paired in triples),
        state["bucket_by"],
        state["drop_last"],
    )
    if not plan.first_step <= state["step"] <= plan.steps:
        raise _invalid_state(f"one at step {state['step']} of {plan.steps}")
    return plan, state["epoch"], state["step"]


def _invalid_state(found: str) -> ConfigurationError:
    return ConfigurationError(f"load_state_dict takes what Loader.state_dict returned, not {found}.")
