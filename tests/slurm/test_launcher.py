"""The Slurm launcher on a real Slurm with two hosts. The task runs in this process, or one of its own."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred
from airflow.sdk.log import mask_secret
from safetensors.numpy import load_file

from airflow_torch import CleanupOperator, GpuSensor, Slurm, SparkTorchHook
from airflow_torch.cli.main import main
from airflow_torch.errors import AirflowTorchError, NodeLostError, SignalError
from airflow_torch.hooks.back_ends import BackEnds
from airflow_torch.launch.launcher import BackEndUnreachableError
from airflow_torch.launch.slurm.launcher import SlurmLauncher
from airflow_torch.launch.slurm.settings import check_slurm
from tests.launch.contract import SECRET, LauncherContract, stored_bytes
from tests.launch.detached import WAITS, kill_worker, wait_for_line
from tests.support import nvml, stores
from tests.support.airflow_cli import CHECKOUT, new_home, run_dag
from tests.support.cluster import python_with
from tests.support.mlflow import NEVER_THE_SAME, held_at, points_in, running_mlflow
from tests.support.quick_start import quick_slurm_settings
from tests.support.servers import eventually
from tests.support.slurm import slurm_cluster
from tests.support.training import (
    StateStore,
    Task,
    assert_same_training,
    fetched,
    history,
    plant,
    regression_dataset,
    resumable_task,
    steps_done,
)
from tests.support.unbroken import FIXTURES

pytestmark = pytest.mark.slow

dataset, unbroken = FIXTURES


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with (
        slurm_cluster(folder, **quick_slurm_settings(folder)) as running,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in running.env.items():
            patch.setenv(name, value)
        patch.setenv("AIRFLOW_CONN_LOGIN", running.connection())
        yield running


@pytest.fixture(autouse=True)
def submitted(cluster):
    """Gives the ids of the jobs that this test has submitted. It must leave none in the queue."""
    before = len(cluster.submitted())
    yield lambda: cluster.submitted()[before:]
    cluster.run("scancel", "--name=wrap")
    try:
        eventually(lambda: not cluster.jobs(), lambda: f"an empty queue: {cluster.jobs()}", seconds=30)
    finally:
        cluster.cancel_all()


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    """Puts a Python on the PATH that has neither Airflow nor this package."""
    libraries = ["torch", "numpy", "pyarrow", "safetensors", "xxhash", "s3fs"]
    python = python_with(tmp_path_factory.mktemp("python"), libraries)
    return f"export PATH={python.parent}:$PATH AWS_EC2_METADATA_DISABLED=true"


@pytest.fixture
def two_nodes(setup):
    return lambda **more: {
        "launcher": Slurm(conn_id="login", setup=setup, **more),
        "nnodes": 2,
        "nproc_per_node": 1,
    }


class TestContract(LauncherContract):
    @pytest.fixture
    def on_two_ranks(self, two_nodes):
        return two_nodes()


def occupy(cluster, *options):
    """Takes both nodes."""
    return cluster.run("sbatch", "--parsable", "-N2", "--exclusive", *options, "--wrap", "sleep 600").strip()


def test_two_nodes_of_two_ranks_on_s3_end_on_the_local_weights(
    cluster, two_nodes, submitted, tmp_path, monkeypatch
):
    rows = regression_dataset(tmp_path / "data")
    expected = resumable_task(tmp_path / "local", rows, nproc_per_node=4).run()
    with stores.minio(tmp_path, cluster.gateway) as store:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", store.connection)
        on_s3 = {"workspace": f"{store.uri}/workspace", "storage_conn_id": "store"}
        task = resumable_task(tmp_path / "slurm", rows, **two_nodes() | {"nproc_per_node": 2}, **on_s3)

        result = task.run()

        assert_same_training(fetched(task.operator, result, tmp_path / "copy"), expected)
    assert [result["job_id"]] == submitted()
    assert stores.SECRET_CORE.encode() not in stored_bytes(tmp_path / "copy")


def test_text_stays_text_and_slurm_shows_no_secret(cluster, tmp_path):
    """With sbatch on the worker, whose own environment must stay there."""
    mask_secret(SECRET)
    hostile = "a'b\"c $(touch made) `touch made`\n#SBATCH --hold\ntouch made; %j"
    launcher = Slurm(options={"comment": hostile, "wckey": None}, setup=f"export FROM_SETUP={SECRET}")
    source = (
        "import os; print('has', sorted({'FROM_SETUP', 'KEY', 'AIRFLOW_CONN_LOGIN'} & set(os.environ)))\n"
    )
    task = Task(tmp_path, WAITS + f"    {source}", run_id=hostile, launcher=launcher, env={"KEY": SECRET})
    task.context["ti"].dag_id = task.context["ti"].task_id = hostile

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(task.run, args=[SECRET[:3], hostile])
        eventually(lambda: "waiting" in task.log or running.done(), "the rank")
        [job] = cluster.jobs()
        shown = cluster.run("scontrol", "show", "job", "--details", job["id"])
        script = cluster.run("scontrol", "write", "batch_script", job["id"], "-")
        commands = [" ".join(process.cmdline()) for process in cluster.processes()]
        (tmp_path / "go").touch()
        running.result()

    assert f"Comment={hostile}" in shown
    assert SECRET not in "".join([shown, script, *commands])
    assert "[rank 0] has ['FROM_SETUP', 'KEY']" in task.lines
    assert not [*cluster.home.rglob("made"), *tmp_path.rglob("made")]
    eventually(lambda: not list(cluster.home.glob(f".airflow-torch/{job['name']}*")), "its output to go")


def test_nodes_need_only_torch_and_get_what_was_asked_for(cluster, tmp_path):
    python = python_with(tmp_path / "python", ["torch"])
    gpus = nvml.pretend_gpus(tmp_path / "nvml", 2)
    launcher = Slurm(
        partition="short",
        time_limit=timedelta(minutes=2),
        cpus_per_node=3,
        memory_per_node="1GiB",
        setup=[
            f"export PATH={python.parent}:$PATH",
            *(f"export {name}={value}" for name, value in gpus.items()),
        ],
    )
    source = (
        "import os, sys; print('on', os.uname().nodename, os.environ['CUDA_VISIBLE_DEVICES'], sys.prefix)"
    )
    task = Task(tmp_path, source, launcher=launcher, nnodes=2, gpus_per_node=1)

    job = cluster.run("scontrol", "show", "job", task.run()["job_id"])

    assert sorted(re.findall(r"\] on (.*)", task.log)) == [f"n{n} 0 {python.parents[1]}" for n in (1, 2)]
    for asked in ("Partition=short", "TimeLimit=00:02:00", "CPUs/Task=3", "MinMemoryNode=1G", "gres:gpu:1"):
        assert asked in job
    task.write("from airflow_torch import training")
    with pytest.raises(AirflowFailException, match=r"has no module \w+\. .* pip install numpy pyarrow"):
        task.run(nnodes=1)


def test_what_cannot_work_fails_at_once_with_its_cause_and_no_retry(cluster, tmp_path, monkeypatch):
    task = Task(tmp_path, "", launcher=Slurm(conn_id="login"))
    other_key = " ".join((cluster.folder / "user_key.pub").read_text().split()[:2])
    monkeypatch.setenv("AIRFLOW_CONN_IMPOSTOR", cluster.connection(host_key=other_key))
    monkeypatch.setenv("AIRFLOW_CONN_UNKNOWN", cluster.connection(host_key=None))
    monkeypatch.setenv("AIRFLOW_CONN_STRANGER", cluster.connection(key_file=str(cluster.folder / "host_key")))
    hidden_python = python_with(cluster.hidden / "python", [])
    cases = [
        ({"launcher": Slurm(partition="gone")}, "Slurm refused the job: .*invalid partition specified: gone"),
        (
            {"launcher": Slurm(memory_per_node="9T")},
            "(?s)refused.*Requested node configuration is not available",
        ),
        (
            {"launcher": Slurm(partition="short", time_limit=60)},
            "PartitionTimeLimit. Its time_limit is above",
        ),
        (
            {"launcher": Slurm(setup="module load cuda")},
            "(?s)its setup failed on n.*module: command not found",
        ),
        ({"launcher": Slurm(options={"chdir": cluster.hidden})}, "its node cannot write .airflow-torch/"),
        ({"workspace": str(cluster.hidden / "workspace")}, r"The node n\d cannot reach the workspace"),
        ({"dataset": regression_dataset(cluster.hidden)}, r"The node n\d cannot reach the dataset"),
        ({"python": str(hidden_python)}, r"python must be an interpreter's path.*on n\d"),
        ({"launcher": Slurm(conn_id="impostor")}, "host key .* is not the known one"),
        ({"launcher": Slurm(conn_id="unknown")}, "host key .* is not the known one"),
        ({"launcher": Slurm(conn_id="stranger")}, "Cannot log in to"),
        ({"launcher": Slurm(conn_id="missing")}, "There is no connection 'missing'"),
    ]
    for changes, words in cases:
        with pytest.raises(AirflowFailException, match=words):
            task.run(**changes)


def test_a_retry_goes_on_with_the_log_and_returns_the_result_of_a_job_that_has_ended(
    cluster, two_nodes, submitted, tmp_path, dataset, unbroken
):
    task = resumable_task(tmp_path, dataset, **two_nodes())
    plant(tmp_path, 0, 4, f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.1)")
    process = task.start(as_retry=True)
    wait_for_line(task, "[rank 0] step done [4,")
    time.sleep(6)  # the lines of the last moments before a kill come twice
    process.kill()
    process.wait()
    (tmp_path / "go").touch()
    eventually(lambda: not cluster.jobs(), "the job to end")
    (tmp_path / "train.py").unlink()  # as a deploy may

    result = task.retry()

    assert steps_done((tmp_path / "task.log").read_text() + task.log) == list(range(1, 16))
    assert_same_training(result, unbroken)
    assert task.retry() == result  # Airflow may fail to record a success
    assert submitted() == [result["job_id"]]


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_during_the_submit_gives_no_second_job(cluster, submitted, tmp_path, moment):
    """The sbatch of the killed task lives on, and is slow."""
    (tmp_path / "go").touch()
    mark, real = f"touch {tmp_path}/in-sbatch; sleep 4", '/usr/bin/sbatch "$@"'
    (cluster.home / ".bash_profile").write_text(
        f"sbatch() {{ {mark}; {real}; }}" if moment == "before" else f"sbatch() {{ {real}; {mark}; }}"
    )
    task = Task(tmp_path, WAITS, launcher="slurm")
    process = task.start(as_retry=True)
    eventually((tmp_path / "in-sbatch").exists, "sbatch")
    process.kill()
    process.wait()
    (cluster.home / ".bash_profile").unlink()

    assert [task.retry()["job_id"]] == submitted()


def test_a_clear_attaches_unless_an_input_has_changed(cluster, submitted, tmp_path):
    task = Task(tmp_path, WAITS, launcher=Slurm(conn_id="login"))
    kill_worker(task, "waiting")
    task.context["ti"].max_tries += 1
    assert "Submitted" not in kill_worker(task, "runs on")
    task.write("print('changed')")

    result = task.clear()

    old, new = submitted()
    assert result["job_id"] == new
    assert (Path(result["uri"]).with_name("1") / "checkpoints/saved").exists()
    time_of = lambda job, what: cluster.run("squeue", "-h", "-t", "all", "-j", job, "-O", what)  # noqa: E731
    assert time_of(old, "EndTime") <= time_of(new, "SubmitTime")


def test_a_job_that_nobody_watches_saves_and_ends_and_the_retry_resumes(cluster, submitted, tmp_path):
    task = Task(tmp_path, WAITS, launcher="slurm", orphan_timeout=timedelta(seconds=6))
    kill_worker(task, "waiting")

    eventually(lambda: not cluster.jobs(), "the job to end", seconds=40)
    (tmp_path / "go").touch()
    result = task.retry()

    assert Path(result["uri"], "checkpoints/saved").exists()
    assert len(submitted()) == 2


def test_a_queued_job_shows_its_reason_hangs_not_and_is_safe_from_cleanup(cluster, tmp_path):
    blocker, workspace = occupy(cluster), tmp_path / "workspace"
    (tmp_path / "go").touch()
    rows = regression_dataset(workspace)
    task = Task(tmp_path, WAITS, dataset=rows, launcher="slurm", hang_timeout=3)
    task.context["task_state_store"] = tab = StateStore()
    with pytest.raises(AirflowTorchError, match=r"no nodes in its slot_timeout of 3 s.*pending: Resources"):
        task.retry(slot_timeout=3)
    job, [failure] = tab["airflow_torch"]["jobs"]["current"], tab["airflow_torch"]["failures"]
    assert f"Slurm job {job['id']} is pending: Resources." in failure["summary"]
    del task.context["task_state_store"]

    kill_worker(task, "is pending: Resources")
    for file in workspace.rglob("*"):
        os.utime(file, (time.time() - 7000,) * 2)
    nothing = {"keep_last": 0, "keep_days": 0, "keep_failed_days": 0, "grace_hours": 0}
    CleanupOperator(task_id="cleanup", workspace=str(workspace), **nothing).execute({})
    cluster.run("scancel", blocker)

    assert task.retry()["restarts"] == 0
    assert "Attaching" in task.log
    assert Path(rows, "manifest.json").exists()


@pytest.mark.parametrize("partition", ["main", "graceful", "cancelled"])
def test_a_preempted_job_saves_and_ends_as_an_unbroken_one(
    cluster, two_nodes, submitted, tmp_path, dataset, unbroken, partition
):
    """Slurm requeues it at once, or warns it and leaves the rest to the job, or cancels it."""
    task = resumable_task(tmp_path, dataset, args=["--every", 1000], **two_nodes(partition=partition))
    (tmp_path / "control/pause").write_text("1")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(task.run)
        eventually(lambda: steps_done(task.log) or running.done(), "a step")
        urgent = occupy(cluster, "--partition=urgent")
        eventually(lambda: "saved a last checkpoint" in task.log or running.done(), lambda: task.log)
        (tmp_path / "control/pause").unlink()
        cluster.run("scancel", urgent)
        result = running.result()

    assert_same_training(result, unbroken)
    assert (result["restarts"], submitted()) == (1, [result["job_id"], urgent])
    assert len(steps_done(task.log)) == len(set(steps_done(task.log)))


def test_a_job_that_saves_nothing_between_restarts_stops(cluster, tmp_path):
    """Its agent takes a SIGTERM for the warning of a preemption."""
    source = "import os, signal, time, psutil\npsutil.Process().parents()[1].terminate()\ntime.sleep(60)"
    task = Task(tmp_path, source, launcher="slurm")

    with pytest.raises(SignalError, match="stopped 3 times in a row before it had saved anything new"):
        task.run()


def test_a_controller_and_a_login_node_that_are_away_end_nothing(cluster, submitted, tmp_path):
    blocker = occupy(cluster)
    task = Task(tmp_path, WAITS, launcher=Slurm(conn_id="login"))
    cluster.kill("sshd")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(task.run)
        eventually(lambda: "Cannot submit the job just now" in task.log or running.done(), lambda: task.log)
        cluster.start("sshd")
        eventually(lambda: "is pending" in task.log or running.done(), lambda: task.log)
        time.sleep(6)  # for the controller to save the job
        cluster.kill("controller")
        try:
            eventually(lambda: "Unable to contact slurm" in task.log or running.done(), lambda: task.log)
        finally:
            cluster.start("controller")
        cluster.run("scancel", blocker)
        (tmp_path / "go").touch()

        assert [blocker, running.result()["job_id"]] == submitted()


def test_a_bastion_is_passed_each_time_and_a_notice_is_no_answer(cluster, tmp_path):
    relay = (
        f"{sys.executable} {Path(__file__).with_name('relay.py')} {json.loads(cluster.connection())['host']}"
    )
    (cluster.home / ".ssh").mkdir()
    (cluster.home / ".ssh/config").write_text(f"Host *\n  ProxyCommand {relay}\n")
    try:
        launcher = SlurmLauncher(
            BackEnds(), SlurmLauncher.new_handle("none", check_slurm(Slurm(conn_id="login")))
        )
        assert [launcher.status().state for _ in range(2)] == ["ended"] * 2

        (cluster.home / ".bash_profile").write_text("echo Down for maintenance; exit 0")
        with pytest.raises(BackEndUnreachableError, match="Down for maintenance"):
            launcher.status()
    finally:
        shutil.rmtree(cluster.home / ".ssh")
        (cluster.home / ".bash_profile").unlink(missing_ok=True)


def test_a_job_that_ends_with_no_outcome_is_explained_by_slurm(cluster, tmp_path):
    task = Task(tmp_path, WAITS, launcher="slurm")

    def kill_agent(_):
        [agent] = [one for one in cluster.processes() if one.cmdline()[1:2] == ["-c"]]
        for process in [agent, *agent.children(recursive=True)]:
            process.send_signal(signal.SIGKILL)

    cases = [
        (lambda job: cluster.run("scancel", job), SignalError, r"Slurm job \d+ ended as CANCELLED"),
        (kill_agent, NodeLostError, r"(?s)Slurm job \d+ ended as FAILED.*Killed"),
    ]
    for end, error, words in cases:
        with ThreadPoolExecutor(1) as pool:
            task.lines.clear()
            running = pool.submit(task.run)
            eventually(lambda: "waiting" in task.log or running.done(), "the rank")  # noqa: B023
            end(cluster.jobs()[0]["id"])
            with pytest.raises(error, match=words):
                running.result()


def test_the_sensor_sees_the_gpus_that_slurm_has_free(cluster):
    sensor = GpuSensor(task_id="free", gpus_per_node=2, nnodes=2, launcher=Slurm(conn_id="login"))
    assert sensor.poke({})

    cluster.run("sbatch", "--gres=gpu:1", "--wrap", "sleep 600")
    eventually(lambda: [job["state"] for job in cluster.jobs()] == ["RUNNING"], "the job")

    assert not sensor.poke({})
    assert sorted(gpu.taken for gpu in SparkTorchHook().gpus(launcher="slurm")) == [False] * 3 + [True]


def test_the_example_dag_learns_the_tariff(cluster, tmp_path, tmp_path_factory):
    home = new_home(tmp_path_factory, CHECKOUT / "dags", env={"AIRFLOW_CONN_LOGIN": cluster.connection()})

    run = run_dag(home, "on_slurm", {"folder": str(tmp_path), "login": "login", "nodes": 1})

    assert run.succeeded, run.log
    tariff = load_file(run.results["train"]["model_uri"])
    assert [*tariff["weight"][0], *tariff["bias"]] == pytest.approx([2.5, 0.5, 3], abs=0.05)


def test_doctor_checks_the_connection_the_controller_and_the_workspace(
    cluster, tmp_path, capsys, monkeypatch
):
    doctor = ["doctor", "--workspace", str(tmp_path), "--slurm-conn-id"]
    monkeypatch.setenv("AIRFLOW_CONN_UNKNOWN", cluster.connection(host_key=None))

    assert (main([*doctor, "login"]), main(doctor)) == (0, 0)
    assert re.search(
        r"(?s)ok +slurm +slurm.* on login.*main\*: 2 nodes with 4 CPUs and gpu:2", capsys.readouterr().out
    )
    assert main([*doctor, "unknown"]) == 1
    assert re.search("FAIL +slurm +The host key", capsys.readouterr().out)


def test_mlflow_gets_a_deferred_jobs_metrics_from_the_trigger(tmp_path):
    async def fire(trigger):
        try:
            return (await anext(trigger.run())).payload
        finally:
            await trigger.cleanup()

    (tmp_path / "mlflow").mkdir()
    task = Task(tmp_path / "task", NEVER_THE_SAME, launcher="slurm", deferrable=True, mlflow_conn_id="mlflow")
    (hold := task.folder / "hold-25").touch()
    with running_mlflow(tmp_path / "mlflow") as mlflow, ThreadPoolExecutor(1) as pool:
        with pytest.raises(TaskDeferred) as deferred:
            task.retry()
        event = pool.submit(asyncio.run, fire(deferred.value.trigger))
        try:
            held_at(task.folder, 25)
            eventually(lambda: mlflow.last_step("dag") == 19, "the steps before the checkpoint")
        finally:
            hold.unlink()
        result = task.operator.execute_complete(task.context, event.result())

        [run] = mlflow.runs("dag", "ALL")
        assert run["status"] == "FINISHED"
        assert mlflow.history(result["mlflow_run_id"]) == points_in(history(result))
