"""How the ranks keep their copies of a model in step. These are settings only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_bool, as_choice, as_float, as_int, is_template, is_unset

_NAMES = ("ddp", "averaging", "sharing", "fsdp", "hsdp", "powersgd")


def _as_positive(name: str, value: Any, maximum: float | None = None) -> float:
    number = as_float(name, value, maximum=maximum)
    if number <= 0:
        raise ConfigurationError(f"{name} must be above 0, not {number}.")
    return number


def _as_density(name: str, value: Any) -> float | None:
    return None if is_unset(value) else _as_positive(f"{name}, a fraction of the weights,", value, maximum=1)


# Ranks check a script's strategy too, so this is no pydantic model.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "averaging_frequency": partial(as_int, minimum=1),
    "average_optimizer_state": as_bool,
    "update_threshold": _as_positive,
    "min_threshold": _as_positive,
    "threshold_step": partial(as_float, minimum=0),
    "step_trigger": partial(as_float, minimum=0, maximum=100),
    "step_delay": partial(as_int, minimum=0),
    "shake_frequency": partial(as_int, minimum=0),
    "reduce": partial(as_choice, choices=("mean", "sum")),
    "target_density": _as_density,
}


@dataclass(kw_only=True)
class _Settings:
    _name: ClassVar[str]

    def __post_init__(self) -> None:
        self._check(rendered=False)

    def _check(self, *, rendered: bool) -> dict[str, Any]:
        """Until the settings are rendered, templates are left out."""
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        known = {n: _CHECKS[n](n, value) for n, value in given.items() if rendered or not is_template(value)}
        first, least = known.get("update_threshold"), known.get("min_threshold")
        if first and least and first < least:
            raise ConfigurationError(
                f"update_threshold ({first}) is below min_threshold ({least}). Lower min_threshold too."
            )
        return known


@dataclass(kw_only=True)
class ParameterAveraging(_Settings):
    """Each rank takes some steps alone. Then the weights and buffers are averaged, by the ranks' rows.

    :param averaging_frequency: the steps between two averages
    :param average_optimizer_state: also average momentum and its like, which Adam makes three times the bytes
    """

    _name: ClassVar[str] = "averaging"
    template_fields: ClassVar[Sequence[str]] = ("averaging_frequency", "average_optimizer_state")

    averaging_frequency: int | str = 5
    average_optimizer_state: bool | str = False


@dataclass(kw_only=True)
class ParameterSharing(_Settings):
    """Each rank sends only the signs of the updates that have added up to a threshold, and keeps the rest.

    The residual takes as much memory as the weights.

    :param update_threshold: the first threshold, in the units of the weights. Start near the size of an
        update: for Adam, the learning rate
    :param min_threshold: the threshold never falls below this
    :param threshold_step: what a decrease takes off the threshold
    :param step_trigger: a percent; the threshold decreases when fewer of the weights were sent
    :param step_delay: the steps between two decreases, and before the first
    :param shake_frequency: every so many steps, send at a third of the threshold; 0 for never
    :param reduce: "mean" or "sum" of the ranks' messages; "sum" multiplies the learning rate by the ranks
    :param target_density: a fraction, such as 0.005; steers the threshold up and down to send that many of
        the weights in a step, in place of `threshold_step`, `step_trigger` and `step_delay`
    """

    _name: ClassVar[str] = "sharing"
    template_fields: ClassVar[Sequence[str]] = (
        *("update_threshold", "min_threshold", "threshold_step", "step_trigger", "step_delay"),
        *("shake_frequency", "reduce", "target_density"),
    )

    update_threshold: float | str = 1e-3
    min_threshold: float | str = 1e-5
    threshold_step: float | str = 1e-5
    step_trigger: float | str = 0.05
    step_delay: int | str = 50
    shake_frequency: int | str = 0
    reduce: str = "mean"
    target_density: float | str | None = None


StrategySetting = str | ParameterAveraging | ParameterSharing
_DEFAULTS: dict[str, type[_Settings]] = {"averaging": ParameterAveraging, "sharing": ParameterSharing}


def as_strategy(value: Any) -> dict[str, Any] | None:
    """A rendered `strategy` as plain data: its `name` and its settings."""
    if is_unset(value):
        return None
    if not isinstance(value, _Settings):
        name = as_choice("strategy", value, _NAMES)
        if name not in _DEFAULTS:
            return {"name": name}
        value = _DEFAULTS[name]()
    return {"name": value._name, **value._check(rendered=True)}
