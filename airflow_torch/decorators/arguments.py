"""The arguments of a decorated function: from Airflow's objects to what a node without Airflow can hold."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from airflow.sdk import Context

from airflow_torch.errors import ConfigurationError
from airflow_torch.masking import map_nested, mask_data

_PLAIN_CONTEXT = (
    *("params", "run_id", "try_number", "logical_date", "data_interval_start", "data_interval_end"),
    *("ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz", "partition_key", "partition_date"),
)
_BESIDE_A_FINGERPRINT = ("version", "uri", "rows", "reused")


def context_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], context: Mapping[str, Any]
) -> dict[str, Any]:
    """What the function's signature asks of the task's context, beyond the arguments that it was given."""
    signature = inspect.signature(function)
    given = {*signature.bind_partial(*args, **kwargs).arguments, *kwargs}
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    asked = Context.__annotations__.keys() & kinds.keys() - given
    if refused := sorted(asked.difference(_PLAIN_CONTEXT)):
        raise ConfigurationError(
            f"{function.__name__}() asks for {', '.join(refused)} of Airflow's context, but the ranks have "
            "no Airflow. Pass what it needs as an argument: another task's output, or a template such as "
            f'"{{{{ ti.map_index }}}}". Of the context, it may ask for {", ".join(_PLAIN_CONTEXT)}.'
        )
    if inspect.Parameter.VAR_KEYWORD in kinds.values():
        asked = set(_PLAIN_CONTEXT) - given
    known = {**context, "try_number": context["ti"].try_number} if "try_number" in asked else context
    found = {name: known[name] for name in _PLAIN_CONTEXT if name in asked and name in known}
    try:
        signature.bind(*args, **kwargs, **found)
    except TypeError as error:
        raise ConfigurationError(
            f"Cannot call {function.__name__}(): {error}. A run without a logical date has no ds, ts or "
            "data interval, so give such a parameter the default None."
        ) from None
    return found


def to_plain_values(value: Any) -> Any:
    """With a mapped task's outputs fetched, and pendulum's times made standard ones."""

    def convert(item: Any, _: str) -> Any:
        package = type(item).__module__.partition(".")[0]
        if package == "airflow" and isinstance(item, Mapping | Sequence):
            return to_plain_values(dict(item) if isinstance(item, Mapping) else list(item))
        if package == "pendulum" and isinstance(item, datetime):
            return datetime.fromisoformat(item.isoformat())
        return item

    return map_nested(value, convert)


def find_texts(arguments: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each text, after the names and keys that lead to it."""
    items: list[tuple[str, Any]] = []
    map_nested(dict(arguments), lambda item, name: items.append((name, item)))
    return [(name, item) for name, item in items if isinstance(item, str)]


def mask_known_secrets(value: Any) -> Any:
    """Without the secrets that Airflow knows. Names do not count: a tokenizer's is no secret."""
    from airflow_torch.hooks.secrets import redact_secrets

    return mask_data(value, redact_secrets, keys_under="")


def reduce_dataset_results(value: Any) -> Any:
    """With each dataset's result cut down to what tells its content: `reused` flips after a clear."""
    from airflow_torch.sources.listing import is_operator_result

    def reduced(mapping: dict[Any, Any], _: str) -> dict[Any, Any]:
        dropped = _BESIDE_A_FINGERPRINT if is_operator_result(mapping) else ()
        return {key: item for key, item in mapping.items() if key not in dropped}

    return map_nested(value, lambda item, _: item, reshape=reduced)
