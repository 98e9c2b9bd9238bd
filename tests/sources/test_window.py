"""`window`, which chooses partitions before Spark starts."""

import pytest

from airflow_torch import RepartitionOperator
from airflow_torch.errors import ConfigurationError, DataError

MONTHS = ["year=2025/month=12/day=31", "year=2026/month=1/day=02", "year=2026/month=1/day=10"]


def chosen(lake, folders, window, **arguments):
    for folder in folders:
        (lake / folder).mkdir(parents=True)
        (lake / folder / "x.csv").write_text("a\n1\n")
    operator = RepartitionOperator(task_id="t", window=window, **{"source": lake} | arguments)
    (listing,) = operator._config().source.all_listings
    return {entry.location.parent.relative_to(listing.folder) for entry in listing.files}


@pytest.mark.parametrize(
    ("inside", "outside", "window"),
    [
        (["day=9", "day=10"], ["day=8", "day=100", "day=__HIVE_DEFAULT_PARTITION__"], {"DAY": ("9", 10)}),
        (["at=2026-01-31 23%3A00"], ["at=2026-02-01 00%3A00"], {"at": ["None", "2026-01-31"]}),
        (MONTHS[:2], MONTHS[2:], {"year/month/day": ("2025-12-31", "2026-01-09")}),
        (["in=de/n=2"], ["in=de/n=1", "in=fr/n=2"], {"in": ("de", "de"), "n": (2, None)}),
    ],
)
def test_the_partitions_between_both_ends_are_chosen(tmp_path, inside, outside, window):
    assert chosen(tmp_path, inside + outside, window) == set(inside)


@pytest.mark.parametrize(("last", "is_late"), [("2026-01-10", False), ("2026-01-11", True), (None, False)])
def test_the_log_says_if_the_last_partition_has_not_come(tmp_path, caplog, last, is_late):
    chosen(tmp_path, MONTHS, {"year/month/day": ("2025-12-31", last)})
    assert ("its last partition is not there" in caplog.text) == is_late


@pytest.mark.parametrize(
    ("window", "arguments", "complaint"),
    [
        ({"dya": (1, 2)}, {}, "no partition column.*Did you mean 'day'"),
        ({"day": ("2026-01-01", None)}, {}, "day=20260101, which is a number, with '2026-01-01'"),
        ({"day": "2026-01-01"}, {}, "first and last value"),
        ({"day": (1, 2)}, {}, "has no partition with day from 1 to 2"),
        ({"day": (1, 2)}, {"source": None, "sql": "SELECT 1"}, "no effect on table or sql"),
        ({"day": (1, 2)}, {"key": "a", "stratify": "b", "splits": {"a": 0.5, "b": 0.5}}, "Leave stratify"),
    ],
)
def test_a_window_that_cannot_be_used(tmp_path, window, arguments, complaint):
    with pytest.raises((ConfigurationError, DataError), match=complaint):
        chosen(tmp_path, ["day=20260101"], window, **arguments)
