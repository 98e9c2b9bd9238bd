"""Which files share a part, and which are built again."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch.spark.repartition.parts import SourceFile, Unit, plan_parts
from airflow_torch.storage.hashing import digest

PLAIN = [SourceFile(SimpleNamespace(snapshot=None), SimpleNamespace(size=1000, partition={}))]


def unit(number, per_folder=1):
    return Unit(digest(number), digest([number]), None, PLAIN, f"{number // per_folder:05}")


def stored(plan):
    return [SimpleNamespace(key=part.key, sources=[one.id for one in part.units]) for part in plan]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sets(st.integers(0, 99), max_size=30), max_size=5), st.integers(1, 5), st.booleans())
def test_every_unit_is_in_one_part_whatever_is_stored(absent_by_run, per_folder, ordered):
    parts = []
    for absent in absent_by_run:
        units = [unit(number, per_folder) for number in range(100) if number not in absent]
        ids = [one.id for one in units]
        plan = plan_parts(units, [one for one in parts if {*one.sources} <= {*ids}], ordered=ordered)
        found = [one.id for part in plan for one in part.units]
        assert found == ids if ordered else sorted(found) == sorted(ids)
        assert all(part.stored.sources == [one.id for one in part.units] for part in plan if part.stored)
        parts += stored(plan)


def test_a_long_window_of_small_files_keeps_few_parts_and_mostly_builds_one_file():
    units, plan, built = list(map(unit, range(1200))), [], []
    for first in range(200):
        window = units[first : first + 1000]
        ids = {one.id for one in window}
        plan = plan_parts(window, [one for one in stored(plan) if {*one.sources} <= ids], ordered=False)
        built.append(sum(len(part.units) for part in plan if not part.stored))
        assert len(plan) < 120
    assert built.count(1) > 150
