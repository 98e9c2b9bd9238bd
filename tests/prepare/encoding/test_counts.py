import copy
from collections import Counter

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from airflow_torch.prepare.encoding.counts import Counts
from airflow_torch.storage.location import Location


def count_in_parts(empty, values, part_size, folder):
    merged = copy.deepcopy(empty)
    for start in range(0, len(values), part_size):
        part = copy.deepcopy(empty)
        part.add(pa.array(values[start : start + part_size]))
        part.spill(Location.parse(folder))
        merged.merge(part)
    return merged


@given(
    values=st.lists(st.integers(0, 3) | st.integers(0, 40), min_size=1, max_size=60),
    limit=st.integers(1, 12),
    part_size=st.integers(3, 60),
)
def test_the_vocabulary_depends_on_the_values_alone(tmp_path_factory, values, limit, part_size):
    folder = tmp_path_factory.getbasetemp()
    counts = count_in_parts(Counts(limit), values, part_size, folder)
    if again := counts.recount():
        counts = count_in_parts(again, values, part_size, folder)

    exact = Counter(values)
    threshold = len(values) / (limit + 1) if len(exact) > limit else 0
    assert counts.vocabulary() == sorted(value for value, count in exact.items() if count > threshold)


def test_unique_ids_take_bounded_memory():
    counts, before = Counts(1000), pa.total_allocated_bytes()
    for start in range(0, 300_000, 1000):
        counts.add(pa.array(range(start, start + 1000)))
        assert pa.total_allocated_bytes() - before < 200_000  # all 300,000 counts take 4.8 MB


def test_large_counts_travel_by_file(tmp_path):
    counts = count_in_parts(Counts(100_000), list(range(20_000)), 10_000, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert counts.vocabulary() == list(range(20_000))
