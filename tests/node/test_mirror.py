import uuid

import pytest

from airflow_torch.errors import SignalError
from airflow_torch.node.mirror import mirror_folder
from airflow_torch.storage.location import Location
from tests.support.servers import eventually


def content(folder):
    return {entry.location.relative_to(folder): entry.location.read_bytes() for entry in folder.files()}


def test_a_mirror_uploads_as_the_script_goes_and_fills_the_next_try(tmp_path):
    remote, errors = Location.parse(f"memory://{uuid.uuid4().hex}"), []
    saved = {
        f"{fit}try-0001-00000001-step-5/shared.pt": b"the library's" for fit in ("", "fit-2/", "frozen-")
    }
    for name, state in saved.items():
        (remote / name).write_bytes(state)

    with mirror_folder(remote, tmp_path / "first", lambda: None, errors.append) as local:
        assert not list(local.iterdir())
        (local / "old.pt").write_bytes(b"1")
        eventually(lambda: (remote / "old.pt").exists(), "an upload while the script runs")
        (local / "deep").mkdir()
        (local / "deep/new.pt").write_bytes(b"2")
        (local / "old.pt").unlink()
    with mirror_folder(remote, tmp_path / "second", lambda: None, errors.append) as local:
        assert content(Location.parse(local)) == {"deep/new.pt": b"2"}

    assert content(remote) == {"deep/new.pt": b"2", **saved}
    assert not errors


def test_a_try_that_has_been_replaced_changes_nothing_on_the_store(tmp_path):
    remote = Location.parse(f"memory://{uuid.uuid4().hex}")
    (remote / "last.pt").write_bytes(b"the new try's")

    def replaced():
        raise SignalError

    with pytest.raises(SignalError), mirror_folder(remote, tmp_path / "old", replaced, print) as local:
        (local / "last.pt").write_bytes(b"stale")

    assert content(remote) == {"last.pt": b"the new try's"}
