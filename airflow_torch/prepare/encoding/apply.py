"""Encodes a batch: a pure function of the fitted features and the rows."""

from collections.abc import Iterable, Mapping
from itertools import islice

import pyarrow as pa

from airflow_torch.datasets.columns.fields import (
    field_of,
    has_field,
    nearest_fields,
    struct_members,
)
from airflow_torch.errors import ConfigurationError
from airflow_torch.prepare.encoding.fitted import Fitted


def apply_features(
    features: Mapping[str, Fitted], batch: pa.RecordBatch, ready: Mapping[str, pa.Array] | None = None
) -> pa.RecordBatch:
    """One packed column for each feature. `ready` has those that are encoded already."""
    check_columns({name: fitted.columns for name, fitted in features.items()}, batch.schema)
    fields, columns = [], []
    for name, fitted in features.items():
        columns.append(ready[name] if ready and name in ready else fitted.encode(name, batch))
        fields.append(pa.field(name, columns[-1].type, metadata=fitted.field_metadata))
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def check_columns(wanted: Mapping[str, Iterable[str]], schema: pa.Schema) -> None:
    """`wanted` holds the columns of each feature."""
    problems = (
        f"Feature {name!r} needs the column {column!r}, {problem}"
        for name, columns in wanted.items()
        for column in columns
        if (problem := _problem(column, schema))
    )
    if message := " ".join(islice(problems, 10)):
        raise ConfigurationError(message)


def _problem(column: str, schema: pa.Schema) -> str | None:
    if not has_field(schema, column):
        return f"which is not there. {nearest_fields(column, schema)}"
    if members := struct_members(field_of(schema, column)):
        names = ", ".join(repr(member.name) for member in members[:20])
        return f"a struct, which cannot become a tensor as a whole. Name its fields: {names}."
    return None
