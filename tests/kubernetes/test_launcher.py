"""The Kubernetes launcher on real pods. One cluster serves the tests with and without Airflow."""

import copy
import json
import re
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret
from playwright.sync_api import expect

from airflow_torch import GpuSensor, Kubernetes, SparkTorchHook
from airflow_torch.cli.main import main
from airflow_torch.errors import AirflowTorchError, NodeLostError, OutOfMemoryError
from airflow_torch.launch.kubernetes.launcher import KubernetesLauncher
from tests.kubernetes.team import DAGS, ROLE, running_team
from tests.launch.contract import SECRET, LauncherContract
from tests.launch.detached import WAITS
from tests.support import nvml, stores
from tests.support.airflow_cli import CHECKOUT, new_home, run_dag
from tests.support.browser import look, stat
from tests.support.scheduler import running_airflow
from tests.support.servers import eventually
from tests.support.training import StateStore, Task, assert_same_training, resumable_task, steps_done
from tests.support.unbroken import FIXTURES
from tests.support.viewer import viewer_of

pytestmark = pytest.mark.slow

dataset, unbroken = FIXTURES


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with (
        running_team(tmp_path_factory.mktemp("kubernetes"), tmp_path_factory.getbasetemp()) as running,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in running.env.items():
            patch.setenv(name, value)
        yield running


@pytest.fixture(autouse=True)
def _nothing_is_left(team):
    yield
    try:
        assert team.left() == []
    finally:
        team.cluster.kubectl("delete", "jobs", "--all", "--all-namespaces", "--cascade=foreground")


@pytest.fixture
def on_pods(team):
    """The operator's arguments. `spec` and `container` are added to the pod template."""

    def on_pods(nnodes=1, spec=None, container=None, conn_id="cluster", **settings):
        pod = copy.deepcopy(team.pod)
        for part, more in ((pod["spec"], spec), (pod["spec"]["containers"][0], container)):
            for key, value in (more or {}).items():
                part[key] = [*part.get(key, []), *value] if isinstance(value, list) else value
        launcher = Kubernetes(conn_id=conn_id, pod_template=pod, **settings)
        workspace = {"workspace": f"{team.store.uri}/{uuid.uuid4().hex}", "storage_conn_id": "store"}
        return {"launcher": launcher, "nnodes": nnodes, "nproc_per_node": 1, **workspace}

    return on_pods


class TestContract(LauncherContract):
    @pytest.fixture
    def on_two_ranks(self, on_pods):
        return on_pods(2)


def pod_of(team, index):
    selector = f"--selector=batch.kubernetes.io/job-completion-index={index}"
    [pod] = team.get("pods", selector, "--field-selector=status.phase=Running")
    return pod["metadata"]["name"]


def test_after_an_eviction_and_a_killed_pod_the_nodes_restart_together(
    team, on_pods, tmp_path, dataset, unbroken
):
    task = resumable_task(tmp_path, dataset, args=["--every", 4], **on_pods(2))
    (tmp_path / "control/pause").write_text("1")
    task.context["task_state_store"] = tab = StateStore()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(task.retry)
        eventually(lambda: steps_done(task.log) or running.done(), lambda: task.log)
        survivor = pod_of(team, 0)
        team.cluster.evict(team.name, pod_of(team, 1))
        resumed = lambda: steps_done(task.log.partition("Resumed from")[2])  # noqa: E731
        eventually(lambda: resumed() or running.done(), lambda: task.log)
        assert pod_of(team, 0) == survivor
        next(one for one in team.cluster.processes() if one.cmdline()[1:2] == ["-c"]).kill()
        (tmp_path / "control/pause").unlink()
        result = running.result()

    assert "saved a last checkpoint" in task.log
    assert result["restarts"] == 2
    killed, evicted = (restart["cause"] for restart in tab["airflow_torch"]["jobs"]["restarts"])
    assert re.search(r"-1: its agent was sent SIGTERM, as when a job is preempted or evicted", evicted)
    assert "ended without a report" in killed
    assert_same_training(team.fetch(result, tmp_path), unbroken)


def test_the_pod_is_what_was_asked_for_and_shows_no_secret(team, on_pods, tmp_path):
    mask_secret(SECRET)
    team.cluster.set_gpus(2)
    gpus = [{"name": name, "value": value} for name, value in nvml.pretend_gpus(tmp_path / "nvml", 1).items()]
    sidecar = {
        "name": "shipper",
        "image": team.cluster.image,
        "command": ["sh", "-c", "trap exit TERM; sleep 600 & wait"],
    }
    arguments = on_pods(
        spec={"containers": [sidecar]},
        container={"env": gpus, "resources": {"limits": {"nvidia.com/gpu": 2}}},
        cpus_per_node=2,
        memory_per_node="2GiB",
        queue="research",
    )
    source = (
        "import shutil; print('has', os.environ['CUDA_VISIBLE_DEVICES'], shutil.disk_usage('/dev/shm').total)"
    )
    hostile = "it's $(HOME)/\n" + "é" * 70
    task = Task(
        tmp_path, f"{WAITS}    {source}", run_id=hostile, env={"KEY": SECRET}, gpus_per_node=1, **arguments
    )
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(task.run, grace_period=100)
        eventually(lambda: "is suspended" in task.log or running.done(), lambda: task.log)
        [job] = team.get("jobs")
        assert not team.get("pods")
        admit = ["patch", "job", job["metadata"]["name"], "--patch", '{"spec": {"suspend": false}}']
        team.cluster.kubectl("--namespace", team.name, *admit)  # as Kueue would
        eventually(lambda: "waiting" in task.log or running.done(), lambda: task.log)
        [pod], owned = team.get("pods"), team.get("services,secrets")
        shown = json.dumps(team.get("jobs,pods,events")) + team.cluster.kubectl(
            "logs", "-n", team.name, pod_of(team, 0)
        )
        with pytest.raises(AirflowFailException, match="forbidden"):
            GpuSensor(task_id="free", launcher=arguments["launcher"]).poke({})
        team.cluster.kubectl("create", "clusterrole", "gpus", "--verb=list", "--resource=nodes,pods")
        team.cluster.kubectl(
            "create", "clusterrolebinding", "gpus", "--clusterrole=gpus", "--serviceaccount=team:airflow"
        )
        taken = eventually(lambda: _gpus_taken(arguments["launcher"]), "the right to list nodes")
        (tmp_path / "go").touch()
        running.result()

    [container] = pod["spec"]["containers"]
    asked = {"cpu": "2", "memory": "2Gi", "nvidia.com/gpu": "1"}
    assert container["resources"] == {"limits": asked, "requests": asked}
    assert int(re.search(r"\[rank 0\] has 0 (\d+)", task.log)[1]) >= 2 << 30
    assert pod["spec"]["terminationGracePeriodSeconds"] > 100
    assert not [mount for mount in container["volumeMounts"] if "serviceaccount" in mount["mountPath"]]
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert job["metadata"]["annotations"]["airflow-torch/run"] == hostile
    assert [one["metadata"]["ownerReferences"][0]["uid"] for one in owned] == [job["metadata"]["uid"]] * 2
    assert not [secret for secret in (SECRET, stores.SECRET_CORE) if secret in shown + task.log]
    assert taken == [True, False]


def _gpus_taken(launcher):
    try:
        return [gpu.taken for gpu in SparkTorchHook().gpus(launcher=launcher)]
    except AirflowTorchError:
        return None


@pytest.fixture
def unshared():
    with tempfile.TemporaryDirectory() as folder:
        yield folder


def test_each_failure_is_named_with_the_clusters_reason(team, on_pods, tmp_path, unshared, monkeypatch):
    cluster = team.cluster
    cluster.new_namespace("stranger")
    cluster.new_namespace("restricted", pod_security="restricted", rbac=ROLE)
    cluster.new_namespace("small", rbac=ROLE)
    cluster.kubectl("create", "quota", "cpus", "--namespace=small", "--hard=requests.cpu=1")
    for name in ("stranger", "restricted", "small"):
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", cluster.connection(name))
    as_user = {"securityContext": {"runAsUser": 1000}}
    bare = Kubernetes(conn_id="restricted", image=cluster.image, pod_template=as_user)
    mount = {"volumeMounts": [{"name": "v", "mountPath": "/v"}]}
    volume = lambda **source: on_pods(spec={"volumes": [{"name": "v", **source}]}, container=mount)  # noqa: E731
    step = {"name": "fetch", "image": cluster.image, "command": ["sh", "-c", "echo no such bucket; exit 3"]}
    final, hog = AirflowFailException, "hog = b'x' * (2 << 30)"
    cases = [
        (on_pods(image="localhost:1/missing:1"), final, "cannot pull its image: .*localhost:1/missing"),
        (on_pods(image="UPPER CASE"), final, r"cannot start \(InvalidImageName\)"),
        (
            on_pods(2, cpus_per_node=5) | {"slot_timeout": 15},
            AirflowTorchError,
            "slot_timeout.*Insufficient cpu",
        ),
        (on_pods(2, conn_id="small", cpus_per_node=1), final, "cannot create its pods: exceeded quota: cpus"),
        (on_pods(conn_id="stranger"), final, "forbids the connection's account to create jobs, .*role.yaml"),
        (on_pods(conn_id="restricted"), final, "violates PodSecurity.*hostPath"),
        (on_pods(spec={"serviceAccountName": "gone"}), final, 'serviceaccount "gone" not found'),
        (on_pods(spec={"tolerate": True}), final, 'unknown field "spec.template.spec.tolerate"'),
        (on_pods(container={"envFrom": [{"secretRef": {"name": "gone"}}]}), final, 'secret "gone" not found'),
        (volume(secret={"secretName": "gone"}), final, 'MountVolume.*secret "gone" not found'),
        (
            volume(persistentVolumeClaim={"claimName": "gone"}),
            final,
            'persistentvolumeclaim "gone" not found',
        ),
        (
            on_pods(spec={"initContainers": [step]}),
            NodeLostError,
            "fetch exited with 3. Its log:\nno such bucket",
        ),
        # It has got past Pod Security, and has no Python.
        (on_pods() | {"launcher": bare}, final, "cannot start its container: .*python3"),
        (on_pods() | {"workspace": unshared}, final, "cannot reach the workspace"),
        (on_pods(memory_per_node="8Mi"), OutOfMemoryError, "was OOMKilled"),
        (on_pods(memory_per_node="1Gi") | {"source": hog}, OutOfMemoryError, "ran out of memory|OOMKilled"),
    ]

    def run(number):
        arguments, error, words = cases[number]
        task = Task(tmp_path / str(number), **{"source": "", **arguments})
        task.context["task_state_store"] = tab = StateStore()
        with pytest.raises(error, match=f"(?s){words}"):
            task.retry()
        failure = tab["airflow_torch"]["failures"][-1]
        assert re.search(f"(?s){words}", f"{failure['summary']}\n{failure['details']}")

    with ThreadPoolExecutor(len(cases)) as pool:
        failures = [
            future.exception() for future in [pool.submit(run, number) for number in range(len(cases))]
        ]

    assert failures == [None] * len(cases)
    assert not cluster.get("jobs,pods,secrets", None, "--all-namespaces")


def test_a_kill_in_the_submit_and_an_expired_token_cost_nothing(team, on_pods, tmp_path, monkeypatch):
    task, create = Task(tmp_path, WAITS, **on_pods()), KubernetesLauncher._create

    def die_before_the_secret(launcher, path, manifest):
        return create(launcher, path, manifest) if manifest["kind"] == "Job" else 1 / 0

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(KubernetesLauncher, "_create", die_before_the_secret)
        task.retry()
    assert (len(team.get("jobs")), team.get("pods")) == (1, [])

    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", team.cluster.connection(team.name, seconds=10))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(task.retry)
        eventually(lambda: "(401)" in task.log or running.done(), lambda: task.log)
        monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", team.env["AIRFLOW_CONN_CLUSTER"])
        (tmp_path / "go").touch()

        assert running.result()["restarts"] == 0


def test_doctor_checks_the_rights(team, tmp_path, capsys, monkeypatch):
    team.cluster.new_namespace("nobody")
    monkeypatch.setenv("AIRFLOW_CONN_NOBODY", team.cluster.connection("nobody"))
    doctor = ["doctor", "--workspace", str(tmp_path), "--kubernetes-conn-id"]

    assert (main([*doctor, "cluster"]), main([*doctor, "nobody"])) == (0, 1)
    assert re.search(
        "(?s)ok +kubernetes .*ok +node gpus.*FAIL +kubernetes .*create jobs", capsys.readouterr().out
    )


def test_the_example_dag_trains(team, tmp_path, tmp_path_factory):
    (tmp_path / "pod.yaml").write_text(json.dumps(team.pod))
    home = new_home(tmp_path_factory, CHECKOUT / "dags", env=team.env)
    form = {"workspace": f"{team.store.uri}/example", "storage": "store", "cluster": "cluster", "nodes": 1}

    run = run_dag(
        home, "on_kubernetes", form | {"image": team.cluster.image, "pod": str(tmp_path / "pod.yaml")}
    )

    assert run.succeeded, run.log
    assert run.results["train"]["value"] == pytest.approx(3, abs=0.01)


@pytest.fixture(scope="module")
def airflow(team, tmp_path_factory):
    with running_airflow(tmp_path_factory, DAGS, triggerer=True, **team.env) as running:
        yield running


def test_jobs_outlive_the_worker_the_triggerer_and_the_api_server(team, airflow, tmp_path, dataset, unbroken):
    folder = resumable_task(tmp_path, dataset).folder
    (folder / "control/pause").write_text("15")  # 15 steps then outlast what follows
    settings = {"script": str(folder / "train.py"), "env": {"CONTROL": str(folder / "control")}}
    held, deferred = tasks = [
        airflow.trigger("training", "train", dataset=dataset, nodes=2, defer=defer, **settings)
        for defer in (False, True)
    ]
    eventually(lambda: all(steps_done(task.log()) for task in tasks), deferred.log, pause=1)

    with viewer_of(airflow) as viewer, viewer.tab(deferred) as tab:
        [machine] = team.cluster.get("nodes", None)
        expect(stat(tab, "Nodes")).to_have_text(machine["metadata"]["name"])
        expect(stat(tab, "Newest checkpoint")).to_have_text(re.compile(r"^Step \d+, .* ago"))
        title = tab.locator(".job h2").inner_text()
        compared = airflow.api.get(f"{viewer.url}/airflow-torch/api/dags/training/trainings").json()
        assert sorted(one["is_deferred"] for one in compared["trainings"]) == [False, True]
        assert deferred.stored_report()["is_deferred"]  # so that the tab stays on the XCom as the task wakes
        team.cluster.kill("api")
        expect(tab.locator(".job .alert.warning")).to_contain_text("No news from Kubernetes")
        look(viewer.page, "kubernetes-away")

    for process in airflow.task_processes(held):
        process.kill()
    airflow.kill("triggerer")
    airflow.start("triggerer")
    time.sleep(30)
    team.cluster.start("api")
    eventually(lambda: "Attaching" in held.log(), held.log, pause=1)
    (folder / "control/pause").unlink()

    for task in tasks:
        task.wait_for("success", "failed")
        assert_same_training(team.fetch(task.result(), tmp_path), unbroken)
        assert (task.result()["resumed_from"], team.jobs_of(task.run_id)) == (
            None,
            {task.result()["job_id"]},
        )
        assert set(steps_done(task.log())) == set(range(1, 16))
        assert task.stored_report()["jobs"]["current"]["id"] == task.result()["job_id"]
    assert title == f"Kubernetes job {deferred.result()['job_id']}"


def test_a_clear_and_a_timeout_leave_nothing(team, airflow, tmp_path):
    script = Task(tmp_path, WAITS).arguments["script"]
    cleared, timed = (
        [airflow.trigger(dag_id, "train", script=script, defer=defer) for defer in (False, True)]
        for dag_id in ("training", "timed")
    )
    eventually(lambda: all("waiting" in task.log() for task in cleared), cleared[0].log, pause=1)
    airflow.pause("training")  # or a clear would submit the next Job

    for task in cleared:
        task.clear()
    for task in timed:
        task.wait_for("failed")
        assert task.stored_report()["failures"][-1]["type"] == "AirflowTaskTimeout"

    eventually(lambda: not team.left(), team.left, seconds=40, pause=1)
    for task in cleared:
        assert team.stored(f"airflow/runs/*/{task.run_id}*/*/*/checkpoints/saved")
