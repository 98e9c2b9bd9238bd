"""Several datasets in one loader: the columns that they have in common, and features that hold for all."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.columns.fields import innermost
from airflow_torch.datasets.columns.to_numpy import tensor_dtype
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.errors import ConfigurationError
from airflow_torch.prepare.encoding.compatibility import changed_meanings
from airflow_torch.prepare.encoding.fitted import Fitted, load_features
from airflow_torch.settings.environment import UNNAMED
from airflow_torch.sources.open_dataset import open_dataset


def open_datasets(given: Any, storage_options: Mapping[str, Any] | None) -> dict[str, Dataset]:
    """In the order of their names. An operator's result is a dict too, but has a `uri`."""
    if not isinstance(given, Mapping) or not given or "uri" in given:
        return {UNNAMED: open_dataset(given, storage_options)}
    return {name: open_dataset(given[name], storage_options) for name in sorted(given)}


def common_schema(datasets: Mapping[str, Dataset], wanted: Sequence[Any] | None) -> pa.Schema:
    """Of the columns that are `wanted`, or of all."""
    (first, schema), *others = ((name, dataset.schema) for name, dataset in datasets.items())
    if others and wanted is not None:
        used = {name for one in wanted for name in accumulate(str(one).split("."), "{}.{}".format)}
        schema = pa.schema(field for field in schema if field.name in used)
    for name, other in others:
        theirs = {one for one in other.names if wanted is None or one in used}
        if odd := sorted(set(schema.names) ^ theirs):
            raise ConfigurationError(
                f"Only one of the datasets {first!r} and {name!r} has the column {odd[0]!r}. Prepare them "
                "alike, or name the columns that they share with columns=[...]."
            )
        schema = pa.schema(_common_field(one, other.field(one.name), first, name) for one in schema)
    return schema


def dataset_with_features(datasets: Mapping[str, Dataset], schema: pa.Schema) -> Dataset:
    """The first whose features also hold for the others, whose vocabularies may be shorter."""
    if len(datasets) == 1:
        return next(iter(datasets.values()))
    fitted = {name: load_features(dataset.manifest.features) for name, dataset in datasets.items()}
    features = {name: {n: own[n] for n in schema.names if n in own} for name, own in fitted.items()}
    for name, own in features.items():
        if not any(any(_differences(other, own)) for other in features.values()):
            return datasets[name]
    (first, own), *others = features.items()
    name, feature = next((name, one) for name, other in others for one in _differences(other, own))
    raise ConfigurationError(
        f"The datasets {first!r} and {name!r} encode the feature {feature!r} differently, so one number "
        "would have two meanings. Define it alike, and prepare each with fitted_from set to the last."
    )


def _differences(other: Mapping[str, Fitted], own: Mapping[str, Fitted]) -> Iterator[str]:
    for name in (name for name in other if name in own):
        scales = [[getattr(one[name], part, None) for part in ("mean", "std")] for one in (other, own)]
        if scales[0] != scales[1] or any(changed_meanings({name: other[name]}, own)):
            yield name


def _common_field(one: pa.Field, other: pa.Field, *names: str) -> pa.Field:
    """Prepare stores integers as narrow as each dataset allows."""
    one, other = (
        f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in (one, other)
    )
    dtypes = {tensor_dtype(field) or str(innermost(field.type)) for field in (one, other)}
    settings = [{**(field.metadata or {}), b"dtype": None} for field in (one, other)]
    try:
        [field] = pa.unify_schemas([pa.schema([one]), pa.schema([other])], promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        field = None
    is_alike = len(dtypes) == 1 or not (tensor_dtype(one) or tensor_dtype(other))
    sizes = {getattr(field.type, "list_size", None) for field in (one, other)}
    if field is None or not is_alike or len(sizes) > 1 or settings[0] != settings[1]:
        raise ConfigurationError(
            f"The column {one.name!r} is {_describe(one)} in dataset {names[0]!r} and {_describe(other)} in "
            f"{names[1]!r}, so they cannot share a batch. Prepare them alike."
        )
    return field.with_metadata({**(other.metadata or {}), **(one.metadata or {})})


def _describe(field: pa.Field) -> str:
    settings = (f", {key.decode()} {value.decode()}" for key, value in (field.metadata or {}).items())
    return f"{field.type}{''.join(settings)}"
