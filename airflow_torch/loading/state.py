"""The loader's position, as a few plain values that are the same on every rank."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.plan import EpochPlan, EpochSegment, Sampling, Width
from airflow_torch.loading.schedule import Schedule
from airflow_torch.storage.format_version import check_format_version

# A state is a position in an order. Any change to the order that a plan gives needs a new version.
STATE_VERSION = 2

_COUNTS = ("rows", "global_batch_size", "steps", "least_rows", "window_steps")


def write_state(plan: EpochPlan, epoch: int, step: int, *, dataset: str, split: str) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "dataset": dataset,
        "split": split,
        "epoch": epoch,
        "step": step,
        **_as_plain(plan.sampling),
        "seed": plan.seed,
        **asdict(plan.schedule),
        "lanes": [width.lanes for width in plan.widths],
        "streams": [width.streams for width in plan.widths],
        "window_steps": plan.window_steps,
        "segments": [number for segment in plan.segments for number in segment],
        "joins": list(plan.joins),
        "has_version_1_order": plan.has_version_1_order,
    }


def read_state(state: Any, *, dataset: str, split: str, asked: Sampling) -> tuple[EpochPlan, int, int]:
    """The plan, the epoch and the step. A state of other data is refused."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise _invalid_state(f"a {type(state).__name__} with no version")
    check_format_version(dict(state), STATE_VERSION, "The loader's state")
    try:
        state = _from_version_1(state) if state["version"] == 1 else state
        _check_same_data(state, dataset, split, asked)
        return _parse(state, asked)
    except KeyError as error:
        raise _invalid_state(f"one without {error}") from None


def _as_plain(sampling: Sampling) -> dict[str, Any]:
    return {**asdict(sampling), "mix": list(sampling.mix)}


def _from_version_1(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A last step had a row of each lane then, and a lane was one stream."""
    segments = zip(state["stretches"][::2], state["stretches"][1::2], strict=True)
    return {
        **_as_plain(Sampling()),
        **state,
        "least_rows": state["lanes"],
        "lanes": [state["lanes"]],
        "streams": [1],
        "segments": [number for ranks, steps in segments for number in (ranks, steps, ranks)],
        "joins": [],
        "has_version_1_order": True,
    }


def _check_same_data(state: Mapping[str, Any], dataset: str, split: str, asked: Sampling) -> None:
    if (state["dataset"], state["split"]) != (dataset, split):
        raise ConfigurationError(
            f"The state was saved for split {state['split']!r} of dataset {state['dataset']}, but this "
            f"loader reads split {split!r} of dataset {dataset}. A position means nothing in other data: "
            "open the data that it was saved for, or start without this state."
        )
    for name, now in _as_plain(asked).items():
        if (saved := state[name]) != now:
            raise ConfigurationError(
                f"The state was saved with {name}={saved!r}, but this loader has {name}={now!r}. "
                "Set it as it was, or start without this state."
            )


def _parse(state: Mapping[str, Any], sampling: Sampling) -> tuple[EpochPlan, int, int]:
    for name in (*_COUNTS, "epoch", "step"):
        if not isinstance(state[name], int) or state[name] < (name in _COUNTS):
            raise _invalid_state(f"one whose {name} is {state[name]!r}")
    for name in ("lanes", "streams"):
        if not isinstance(state[name], list) or min(state[name], default=0) < 1:
            raise _invalid_state(f"one whose {name} is {state[name]!r}")
    plan = EpochPlan(
        sampling,
        state["seed"],
        Schedule(state["rows"], state["global_batch_size"], state["steps"], state["least_rows"]),
        tuple(map(Width, state["lanes"], state["streams"])),
        state["window_steps"],
        tuple(map(EpochSegment, *(state["segments"][first::3] for first in range(3)))),
        tuple(state["joins"]),
        state["has_version_1_order"],
    )
    if not plan.first_step <= state["step"] <= plan.steps:
        raise _invalid_state(f"one at step {state['step']} of {plan.steps}")
    return plan, state["epoch"], state["step"]


def _invalid_state(found: str) -> ConfigurationError:
    return ConfigurationError(f"load_state_dict takes what Loader.state_dict returned, not {found}.")
