from queue import SimpleQueue

from airflow_torch.workspace.heartbeat import Heartbeat


def test_a_beat_that_fails_is_followed_by_the_next():
    beats = SimpleQueue()

    def beat():
        beats.put("tried")
        raise ConnectionError

    heartbeat = Heartbeat(beat, 0.01)

    assert [beats.get(timeout=30) for _ in range(3)] == ["tried"] * 3
    heartbeat.stop(30)


def test_it_beats_at_once_when_asked_and_ends_with_its_last_beat():
    beats = SimpleQueue()
    heartbeat = Heartbeat(lambda: beats.put("beat"), 3600, last_beat=lambda: beats.put("last"))

    heartbeat.beat_now()
    assert beats.get(timeout=30) == "beat"
    heartbeat.stop(30)

    assert (beats.get_nowait(), beats.empty()) == ("last", True)
