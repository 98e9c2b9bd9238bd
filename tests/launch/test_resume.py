"""Which try carries on from which."""

from airflow_torch.launch.resume import TryCount, begin_attempt
from airflow_torch.storage.location import Location


def test_a_retry_after_training_had_ended_carries_on_and_a_clear_does_not(tmp_path):
    runs = []
    for tries in (TryCount(1, 2), TryCount(2, 2), TryCount(3, 4)):
        attempt = begin_attempt(Location.parse(tmp_path), {}, 0, tries)
        attempt.mark_succeeded()
        runs.append(attempt.run_folder.name)

    assert runs == ["1", "1", "3"]
