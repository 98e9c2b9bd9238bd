"""A training task's `dataset`: one, or several by name."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.task import AirflowTask
from airflow_torch.settings.environment import UNNAMED, dataset_variable

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset

MOST_DATASETS = 256  # their URIs share one environment variable
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def name_datasets(given: Any) -> dict[str, Any]:
    """The references by name, in their order. A single one is UNNAMED."""
    if given is None:
        return {}
    from airflow_torch.sources.listing import is_operator_result  # a task without data needs no readers

    # An operator's result is a dict too. So is what a task of the user's returns in its place.
    if not isinstance(given, Mapping) or (
        "uri" in given and not any(map(is_operator_result, given.values()))
    ):
        return {UNNAMED: given}
    if not 0 < len(given) <= MOST_DATASETS:
        raise ConfigurationError(f"dataset must name 1 to {MOST_DATASETS} datasets, not {len(given)}.")
    variables: dict[str, str] = {}
    for name in given:
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name == "uri":
            raise ConfigurationError(
                f"A dataset cannot be named {name!r:.100}. Use up to 64 letters, digits, '_', '-' and '.', "
                "with a letter or digit first, and not 'uri', which marks an operator's result."
            )
        if (other := variables.setdefault(dataset_variable(name), name)) != name:
            raise ConfigurationError(
                f"The datasets {other!r} and {name!r} would share {dataset_variable(name)}. Rename one."
            )
    return dict(given)


def open_datasets(references: Mapping[str, Any], task: AirflowTask) -> dict[str, "Dataset"]:
    opened = {}
    for name, reference in references.items():
        try:
            opened[name] = task.open_dataset(reference)
        except ConfigurationError as error:
            if name == UNNAMED:
                raise
            raise ConfigurationError(f"In dataset[{name!r}]: {error}") from None
    return opened
