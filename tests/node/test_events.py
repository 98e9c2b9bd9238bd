import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch.node.events import EventReader, EventWriter
from airflow_torch.storage.location import Location
from tests.support.servers import eventually

NEVER = 3600  # the writers write only as they close


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.lists(st.sampled_from([1, 9000, 40_000]), max_size=4), st.booleans()), max_size=14)
)
def test_readers_that_take_turns_get_each_event_once_and_in_order(lives):
    """Each life of the job has a writer of its own, and some end with a new reader at the last offset."""
    with tempfile.TemporaryDirectory() as name:
        folder, sent, got, offset = Location.parse(name), 0, [], (0, 0)
        for sizes, is_read in [*lives, ([], True)]:
            writer = EventWriter(folder, 0, [], NEVER)
            for size in sizes:
                writer.send("note", number=sent, text="x" * size)
                sent += 1
            writer.close({})
            reader = EventReader(folder, [offset])
            while is_read and not reader.is_current:
                for event in reader.read():
                    got.append(event["number"])
                    offset = event["offset"]
            reader.close()

    assert got == list(range(sent))


def test_a_store_in_trouble_is_not_taken_for_the_end_of_the_events(tmp_path):
    writer = EventWriter(folder := Location.parse(tmp_path), 0, [], NEVER)
    writer.send("note", text="x" * 40_000)
    writer.close({})
    (tmp_path / "0-0.json").rename(tmp_path / "away")
    reader = EventReader(folder, [(0, 0)])

    assert (reader.read(), reader.is_current) == ([], False)
    (tmp_path / "away").rename(tmp_path / "0-0.json")
    assert (len(reader.read()), reader.is_current) == (1, True)


def test_a_disk_that_refuses_the_events_does_not_hold_the_ranks_up(tmp_path):
    (tmp_path / "events").symlink_to(tmp_path / "nowhere")
    writer = EventWriter(Location.parse(tmp_path / "events"), 0, [], pause=0.01)
    writer.send("output", lines=["x" * 40_000])

    eventually(lambda: not writer.is_behind, "the writer to give way", seconds=10)
    writer.send("output", lines=["lost"])
    (tmp_path / "events").unlink()
    writer.close({})
    assert len(EventReader(Location.parse(tmp_path / "events"), [(0, 0)]).read()) == 1
