import pytest

from airflow_torch.node.stalls import DEFAULT_TIMEOUT, StallDetector


def rank(uses_training_library=True):
    return {"rank": 0, "progress": 7, "slow_io": False, "uses_training_library": uses_training_library}


@pytest.mark.parametrize(
    ("uses_training_library", "timeout", "limit"), [(True, None, DEFAULT_TIMEOUT), (False, 60, 60)]
)
def test_a_stall_is_declared_at_the_timeout(uses_training_library, timeout, limit):
    detector, verdicts = StallDetector(timeout, now=0), []
    for now in range(int(limit) + 2):
        detector.on_rank_status([rank(uses_training_library)], now)
        verdicts.append(detector.is_stalled)

    assert verdicts.index(True) == limit + 1


def test_the_time_that_a_job_was_suspended_for_is_no_stall():
    detector = StallDetector(60, now=0)
    detector.on_rank_status([rank()], now=1)
    detector.on_rank_status([rank()], now=3600)

    assert not detector.is_stalled
