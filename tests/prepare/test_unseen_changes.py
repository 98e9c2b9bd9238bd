"""What a transform reads as it runs is in no reuse key, so by default it runs every time."""

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.changes import unseen  # noqa: F401
from tests.support.prepare import run_prepare, stored


def test_by_default_a_transform_sees_the_change(tmp_path, unseen):  # noqa: F811
    read, change = unseen
    pq.write_table(pa.table({"id": [1]}), source := tmp_path / "source.parquet")

    for number in (1, 2):
        change(number)
        result = run_prepare(tmp_path / "w", source, transform=lambda batch: {"n": [read()]})
        assert stored(result) == {"n": [number]}
    change(3)  # what nobody vouched for is not kept for reuse
    result = run_prepare(tmp_path / "w", source, transform=lambda batch: {"n": [read()]}, reuse=True)
    assert stored(result) == {"n": [3]}
