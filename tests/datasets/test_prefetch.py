import threading
from contextlib import closing
from functools import partial

import pytest

from airflow_torch.datasets.prefetch import Prefetcher, prefetch


@pytest.mark.parametrize(("threads", "depth", "taken"), [(0, 3, 1), (2, 3, 4), (2, lambda: 1, 2)])
def test_results_come_in_order_and_only_depth_calls_are_taken_early(threads, depth, taken):
    numbers = iter(range(10))
    with closing(Prefetcher(threads, "test")) as prefetcher:
        results = prefetcher.results((partial(int, number) for number in numbers), depth)
        assert next(results) == 0
        assert next(numbers) == taken
        assert list(results) == [number for number in range(1, 10) if number != taken]


def test_an_error_comes_at_its_place():
    def items():
        yield 1
        raise KeyError

    results = prefetch(items(), "test")
    assert next(results) == 1
    with pytest.raises(KeyError):
        next(results)


def test_closing_interrupts_the_item_under_way_and_closes_the_source():
    interrupted, closed = threading.Event(), []

    def items():
        try:
            yield 1
            yield interrupted.wait(30)
        finally:
            closed.append(interrupted.is_set())

    with closing(prefetch(items(), "test", interrupted.set)) as results:
        assert next(results) == 1
    assert closed == [True]


def test_one_of_its_own_threads_may_close_it():
    prefetcher = Prefetcher(1, "test")
    assert list(prefetcher.results([prefetcher.close], 0)) == [None]
