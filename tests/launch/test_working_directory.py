"""A script works in a copy of its folder, which lasts across its tries and ends in its output."""

from pathlib import Path

import pytest

from airflow_torch.errors import UserCodeError
from tests.support.training import Task

SNAPSHOTS = """
    import pathlib, sys

    file = pathlib.Path("snapshot.pt")
    epoch = int(file.read_text()) if file.exists() else 0
    print("from epoch", epoch, "with", open("data/words.txt").read(), open("../shared.txt").read())
    file.write_text(str(epoch + 1))
    pathlib.Path(__file__).with_name("beside.txt").write_text("kept")
    pathlib.Path("data/words.txt").write_text("edited")
    if not epoch:
        sys.exit(1)
"""


def test_an_unchanged_script_resumes_and_no_other_training_sees_its_files(tmp_path):
    (tmp_path / "shared.txt").write_text("above")
    (tmp_path / "dags/data").mkdir(parents=True)
    (tmp_path / "dags/data/words.txt").write_text("beside")
    task = Task(tmp_path / "dags", SNAPSHOTS, workspace=str(tmp_path / "workspace"))
    before = {path: path.is_file() and path.read_bytes() for path in task.folder.rglob("*")}

    with pytest.raises(UserCodeError):
        task.retry()
    assert "from epoch 0 with beside above" in task.log
    output = Path(task.retry()["output_uri"])

    assert "from epoch 1 with edited above" in task.log
    files = {str(file.relative_to(output)): file.read_text() for file in output.rglob("*.*")}
    assert files == {"snapshot.pt": "2", "beside.txt": "kept", "data/words.txt": "edited"}
    assert {path: path.is_file() and path.read_bytes() for path in task.folder.rglob("*")} == before

    task.context["ti"].run_id = "the next day"
    with pytest.raises(UserCodeError):
        task.run()
    assert "from epoch 0 with beside above" in task.log


FINDS_ITS_NEWEST = """
    import glob, os, pathlib, sys

    if not os.path.exists("latest"):
        for epoch in range(1, 13):
            pathlib.Path(f"epoch_{epoch}.pt").touch()
            os.utime(f"epoch_{epoch}.pt", (epoch, epoch))
        for folder in ("step12", "../checkpoints"):
            os.mkdir(folder)
            pathlib.Path(folder, "last.pt").write_text(folder)
        os.symlink("step12", "latest")
        pathlib.Path(__file__).with_name("beside.pt").touch()
        sys.exit(1)
    newest = max(glob.glob("epoch_*"), key=os.path.getmtime)
    print("found", newest, open("latest/last.pt").read(), open("../checkpoints/last.pt").read())
"""


def test_a_retry_finds_times_links_and_folders_above_as_they_were(tmp_path):
    (tmp_path / "dags/lib").mkdir(parents=True)
    task = Task(
        tmp_path / "dags", FINDS_ITS_NEWEST, code=str(tmp_path / "dags/lib"), workspace=str(tmp_path / "w")
    )
    with pytest.raises(UserCodeError):
        task.retry()

    output = Path(task.retry()["output_uri"])

    assert "found epoch_12.pt step12 ../checkpoints" in task.log
    others = {path.name for path in output.iterdir() if not path.name.startswith("epoch_")}
    assert others == {"step12", "checkpoints", "beside.pt"}
    assert {path.name for path in task.folder.iterdir()} == {"lib", "train.py"}


def test_a_module_that_turns_up_in_the_workspace_is_not_imported(tmp_path):
    task = Task(tmp_path / "dags", "import helper\nopen('state', 'w').close()\nraise ValueError(helper.NAME)")
    (task.folder / "helper.py").write_text("NAME = 'ours'")
    with pytest.raises(UserCodeError, match="ours"):
        task.retry()
    next(tmp_path.rglob("work/state")).with_name("helper.py").write_text("NAME = 'planted'")

    with pytest.raises(UserCodeError, match="ValueError: ours"):
        task.retry()
