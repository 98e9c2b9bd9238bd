"""Which checkpoints a new try goes on from, and with which code."""

import json
import shutil
from pathlib import Path

import pytest
from airflow.sdk import Asset
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret

from airflow_torch.errors import UserCodeError
from airflow_torch.launch.training import Training
from tests.support.assets import FakeAsset
from tests.support.training import Task

COUNTS = """
    import json, os, pathlib
    import helper

    rows = "data/rows.jsonl"
    file = pathlib.Path(os.environ["AIRFLOW_TORCH_CHECKPOINTS"], "count")
    count = int(file.read_text()) + 1 if file.exists() else 1
    file.write_text(str(count))
    raise ValueError(f"count {count} of {helper.NAME} at {json.load(open('settings.json'))['rate']}")
"""


@pytest.fixture
def task(tmp_path):
    task = Task(tmp_path, COUNTS)
    (tmp_path / "helper.py").write_text("import deeper\nNAME = 'old'")
    (tmp_path / "deeper.py").touch()
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").touch()
    (tmp_path / "settings.json").write_text('{"rate": 1}')
    return task


class Launched(Exception):
    pass


@pytest.fixture
def job_of(monkeypatch):
    """Makes a try that saves something and fails, without ranks, and gives its job."""

    def train(self, attempt, request, *_):
        (attempt.checkpoints / f"of-try-{attempt.number}").write_bytes(b"")
        raise Launched(request.job)

    def job_of(next_try, **changes):
        with pytest.raises(Launched) as launched:
            next_try(**changes)
        return launched.value.args[0]

    monkeypatch.setattr(Training, "_run_job", train)
    return job_of


@pytest.fixture
def folder_of(job_of):
    return lambda next_try, **changes: Path(job_of(next_try, **changes).settings.folder).name


def test_a_retry_runs_the_snapshot_and_a_clear_the_current_code(task, tmp_path, caplog):
    with pytest.raises(UserCodeError, match="count 1 of old at 1"):
        task.retry()
    (tmp_path / "helper.py").write_text("NAME = 'new'")
    (tmp_path / "settings.json").write_text('{"rate": 2}')

    with pytest.raises(UserCodeError, match="count 2 of old at 1"):
        task.retry()
    assert "The DAG's copy of the code has changed (helper.py, settings.json)" in caplog.text
    with pytest.raises(UserCodeError, match="count 3 of new at 2"):
        task.clear(resume="always")


@pytest.mark.parametrize("file", ["train.py", "helper.py", "deeper.py", "settings.json", "data/rows.jsonl"])
def test_after_a_clear_an_edit_starts_afresh_and_undoing_it_goes_back(task, tmp_path, folder_of, file):
    first, before = folder_of(task.retry), (tmp_path / file).read_text()
    (tmp_path / file).write_text(f"{before}\n ")
    assert folder_of(task.retry) == first
    assert folder_of(task.clear) != first

    (tmp_path / file).write_text(before)
    assert folder_of(task.clear) == first


@pytest.mark.parametrize("file", ["unused.py", "other_team/report.sql", "other_team/settings.yaml"])
def test_a_file_that_the_script_does_not_name_is_no_change(task, tmp_path, folder_of, file):
    (tmp_path / "other_team").mkdir()
    (tmp_path / file).touch()
    first = folder_of(task.retry)
    (tmp_path / file).write_text("# edited")

    assert folder_of(task.clear) == first


def test_a_file_that_appears_and_grows_is_no_change(task, tmp_path, folder_of):
    folders = {folder_of(task.retry)}
    for text in ("one", "two"):
        (tmp_path / "scores.json").write_text(text)
        folders.add(folder_of(task.clear))

    assert folders == {"1"}


def test_named_data_that_no_snapshot_holds_is_an_input(task, tmp_path, folder_of, monkeypatch):
    monkeypatch.setattr("airflow_torch.launch.code_snapshot.MOST_SNAPSHOT_BYTES", 2000)
    (tmp_path / "data/rows.jsonl").write_text("a" * 3000)
    first = folder_of(task.retry)
    (tmp_path / "data/rows.jsonl").write_text("b" * 3000)

    assert folder_of(task.retry) != first


REACHES_OUT = """
    import pathlib, sys
    sys.path.insert(0, str(pathlib.Path(__file__).parent / "../lib"))
    import common, helper

    with open("tries", "a") as file:
        file.write("x")
    raise ValueError(open("tries").read(), common.NAME, helper.NAME, open(sys.argv[1]).read())
"""


def test_the_snapshot_holds_modules_and_settings_from_beyond_the_folder(tmp_path):
    files = [tmp_path / name for name in ("dags/common.py", "dags/lib/helper.py", "configs/a.yaml")]
    arguments = {"code": str(tmp_path / "dags/fares"), "args": [files[-1]], "workspace": str(tmp_path / "w")}
    task = Task(tmp_path / "dags/fares", REACHES_OUT, **arguments)

    for name, tries in (("old", "x"), ("new", "xx")):
        for file in files:
            file.parent.mkdir(exist_ok=True)
            file.write_text(name if file.suffix == ".yaml" else f"NAME = {name!r}")
        with pytest.raises(UserCodeError, match=f"'{tries}', 'old', 'old', 'old'"):
            task.retry()


def test_a_retry_with_nothing_saved_runs_the_current_code(task, tmp_path, folder_of):
    first = folder_of(task.retry)
    next(tmp_path.rglob("of-try-1")).unlink()
    (tmp_path / "helper.py").write_text("NAME = 'fixed'")

    assert folder_of(task.retry) != first


@pytest.mark.parametrize(
    ("name", "values", "resumes"),
    [
        ("TOKENIZER", ("bert-base-cased", "roberta-base"), False),
        ("MAX_TOKENS", ("128", "256"), False),
        ("EOS_TOKEN", ("<|endoftext|>", "<|im_end|>"), False),
        ("HF_TOKEN", ("hf_dummy_one_aaaa", "hf_dummy_two_bbbb"), True),
        ("DB_PASSWORD", ("dummy password one", "dummy password two"), True),
    ],
)
def test_a_setting_in_env_counts_and_a_secret_does_not(task, folder_of, name, values, resumes):
    folders = {folder_of(task.retry, env={name: value}) for value in values}
    assert len(folders) == (1 if resumes else 2)


def test_resume_never_starts_each_try_afresh(task, folder_of):
    assert [folder_of(task.retry, resume="never") for _ in range(2)] == ["1", "2"]


def test_a_misspelt_resume_is_refused(task):
    with pytest.raises(AirflowFailException, match=r"resume must be .*always"):
        task.run(resume="allways")


def test_every_try_has_the_model_that_an_asset_gave_the_first(task, tmp_path, job_of, monkeypatch):
    asset = FakeAsset(monkeypatch)
    task.arguments["start_from"] = Asset("ranker")

    def publish(name):
        (tmp_path / name).touch()
        asset.send({"model_uri": str(tmp_path / name)})

    publish("monday")
    first = job_of(task.retry).settings
    publish("tuesday")
    retried, cleared = job_of(task.retry).settings, job_of(task.clear).settings

    assert first.start_from == retried.start_from == cleared.start_from == str(tmp_path / "monday")
    assert first.folder == retried.folder == cleared.folder


def test_two_airflows_do_not_take_each_others_run(task, job_of, monkeypatch):
    folders = []
    for home in ("/staging", "/production", "/staging"):
        monkeypatch.setenv("AIRFLOW_HOME", home)
        folders.append(job_of(task.retry).settings.folder)

    assert folders[0] == folders[2] != folders[1]


def test_the_stored_snapshot_shows_no_secret_and_cannot_be_replaced(task, tmp_path, job_of):
    mask_secret("dummy-secret-in-a-file")
    (tmp_path / "settings.json").write_text('{"password": "dummy-secret-in-a-file"}')
    stored = Path(job_of(task.retry).settings.folder, "snapshot.json")
    assert "dummy-secret" not in stored.read_text()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_HOME", "/another")
        forged = Path(job_of(Task(tmp_path / "other", "print('forged')").retry).settings.folder)
    shutil.copy(forged / "snapshot.json", stored)

    with pytest.raises(AirflowFailException, match="is not the snapshot of the code that this task stored"):
        task.retry()


def test_a_try_that_the_first_release_began_is_carried_on(tmp_path, job_of):
    sample = Path(__file__).parents[1] / "formats/v1/retried"
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    arguments = json.loads((tmp_path / "arguments.json").read_text())
    task = Task(tmp_path, script=str(tmp_path / "code/train.py"), code=str(tmp_path / "code"), **arguments)
    task.context["ti"].try_number = 1

    checkpoints = Path(job_of(task.retry).settings.checkpoints)

    assert (checkpoints / "count").read_text() == "1"


def test_a_job_that_an_earlier_release_submitted_is_attached_to(task, job_of):
    folder = Path(job_of(task.retry).try_folder)
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/job/try-1", folder, dirs_exist_ok=True)

    result = task.retry()

    assert (result["job_id"], result["restarts"], result["steps"]) == ("7", 2, 12)
    assert [line for line in task.lines if line.startswith("[rank")] == ["[rank 0] second"]
