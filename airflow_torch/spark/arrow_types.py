"""Converts between Spark's types and Arrow's, with functions that pyspark does not document as public."""

import inspect
from typing import Any

import pyarrow as pa
from pyspark.sql import types as T
from pyspark.sql.pandas import types as private


def to_arrow_type(kind: T.DataType) -> pa.DataType:
    """With timestamps in UTC. Older Sparks take no zone, and always use that one."""
    takes_zone = "timezone" in inspect.signature(private.to_arrow_type).parameters
    settings: dict[str, Any] = {"timezone": "UTC"} if takes_zone else {}
    return private.to_arrow_type(kind, **settings)


def from_arrow_type(kind: pa.DataType) -> T.DataType:
    return private.from_arrow_type(kind, prefer_timestamp_ntz=True)


def from_arrow_schema(schema: pa.Schema) -> T.StructType:
    return private.from_arrow_schema(schema, prefer_timestamp_ntz=True)
