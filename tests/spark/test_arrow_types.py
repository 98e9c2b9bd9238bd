"""These fail if pyspark moves or changes the undocumented functions that convert types."""

import pyarrow as pa
import pytest
from pyspark.sql import types as T

from airflow_torch.spark.arrow_types import from_arrow_schema, from_arrow_type, to_arrow_type


@pytest.mark.parametrize(
    ("arrow", "spark"),
    [
        (pa.int64(), T.LongType()),
        (pa.timestamp("us"), T.TimestampNTZType()),
        (pa.timestamp("us", "UTC"), T.TimestampType()),
        (pa.list_(pa.timestamp("us")), T.ArrayType(T.TimestampNTZType())),
    ],
)
def test_types_convert_both_ways(arrow, spark):
    assert to_arrow_type(spark) == arrow
    assert from_arrow_type(arrow) == spark
    assert from_arrow_schema(pa.schema({"a": arrow})) == T.StructType([T.StructField("a", spark)])
