"""What a running task's arguments name is in use."""

import json
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest

from airflow_torch.workspace.path_references import paths_in
from tests.cleanup.workspaces import EVERYTHING, FunctionTask, Workspace, removed


@dataclass
class Settings:
    init: Path


FORMS = {
    "alone": lambda model: ["--init", model],
    "option": lambda model: [f"--init={model}"],
    "short option": lambda model: [f"-i{model}"],
    "uri": lambda model: {"INIT": f"file://{model}"},
    "list": lambda model: {"MODELS": f"/another:{model},/third"},
    "json": lambda model: [json.dumps({"lr": 0.1, "init": model})],
    "nested": lambda model: {"ensemble": ({"file": Path(model)},)},
    "dataclass": lambda model: Settings(Path(model)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_named_model_stays_while_the_task_runs(tmp_path, form):
    workspace = Workspace(tmp_path / "my team, v=2", tmp_path)
    named, other = workspace.train("a"), workspace.train("b")
    given = FORMS[form](f"{named}/try-1/output/model.safetensors")

    during = workspace.run(
        FunctionTask,
        "read",
        given=given,
        work=lambda _: workspace.clean(**EVERYTHING),
        workspace=tmp_path / "own",
    )

    assert removed(during) == {str(other)}
    assert removed(workspace.clean(**EVERYTHING)) == {str(named)}


def test_so_does_what_a_link_leads_to(workspace, tmp_path):
    (tmp_path / "latest").symlink_to(workspace.prepare(0)["uri"])
    given = [f"--rows={tmp_path}/latest"]

    during = workspace.run(FunctionTask, "read", given=given, work=lambda _: workspace.clean(**EVERYTHING))

    assert (during["folders"], during["kept"]["in_use"]) == (0, 1)


def test_other_paths_and_hosts_are_not_touched(workspace, tmp_path):
    (lookalike := tmp_path / "mine/runs/a/b/c/1").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/runs/a/b/c/1"
        workspace.run(FunctionTask, "read", given=[lookalike, url, "/a\0b", "/" * 5000], work=lambda _: None)

        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["runs"]


def test_of_remote_paths_only_those_in_the_workspaces_bucket_count():
    ours = ["s3://ml/fares/runs/a/b/c/1/model", "s3a://ml/another/runs/a/b/c/1"]
    starts = ["s3://ml-2", "s3://ml@other", "hdfs://ml", "s3://ml/fares::http://other"]

    found = paths_in([*ours, *(f"{start}/runs/a/b/c/1" for start in starts)], "s3://ml/fares")

    assert {path for path in found if "://" in path} == set(ours)
