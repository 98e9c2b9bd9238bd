"""What executors ask of YARN and Kubernetes, as Spark's own classes read it; Kerberos; the ranks' threads."""

import base64
import json
import re
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from airflow_torch import SparkTorchHook
from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.internals import redact
from airflow_torch.spark.settings import SparkSettings, scoring_conf, training_conf
from tests.support.training import Task

KUBERNETES = "k8s://https://api:443"
KEYTAB = b"\x05\x02" + b"a dummy key " * 10
TYPED = base64.encodebytes(KEYTAB).decode()  # in lines, as the command `base64` prints it
PRINCIPAL = "ann@EXAMPLE.TEST"
CORES, CPUS, OVERHEAD = "spark.executor.cores", "spark.task.cpus", "spark.executor.memoryOverhead"
SCRIPT = "spark.executor.resource.gpu.discoveryScript"


def connection(host, **extra):
    return json.dumps({"conn_type": "spark", "host": host, "extra": extra})


def conf_for_training(master, conf=None, *, ranks=4, gpus=4):
    job = SimpleNamespace(nnodes=2, nproc_per_node=ranks, gpus_per_node=gpus)
    return training_conf(SparkSettings(master, conf or {}), job)


@pytest.fixture(scope="module")
def spark():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_CONN_SECURE", connection("local[2]", principal=PRINCIPAL, keytab=TYPED))
        with SparkTorchHook("secure").session(short_job=True) as session:
            keytab = session.conf.get("spark.kerberos.keytab")
            yield session
    assert not Path(keytab).exists()


@pytest.fixture
def in_jvm(spark):
    """Gives a SparkConf, and the resource profile that Spark makes of it. A JVM has one default profile."""
    package = spark._jvm.org.apache.spark
    profiles = getattr(getattr(package.resource, "ResourceProfile$"), "MODULE$")

    def make(settings):
        conf = package.SparkConf(False)
        for key, value in settings.items():
            conf.set(key, value)
        profiles.clearDefaultProfile()
        return conf, profiles.getOrCreateDefaultProfile(conf)

    yield make
    make(dict(spark.sparkContext.getConf().getAll()))


@pytest.mark.parametrize(("job", "tasks"), [("training", 1), ("scoring", 4)])
def test_spark_makes_a_pod_with_room_for_the_models(spark, in_jvm, job, tasks):
    settings = (
        conf_for_training(KUBERNETES) if job == "training" else scoring_conf(SparkSettings(KUBERNETES), 4)
    )
    more = {"spark.master": KUBERNETES, "spark.kubernetes.container.image": "image", "spark.driver.host": "a"}
    conf, profile = in_jvm(settings | more)
    package, nothing = spark._jvm.org.apache.spark, spark._jvm.scala.Option.empty()
    kubernetes = package.deploy.k8s

    executor = kubernetes.KubernetesConf.createExecutorConf(conf, "1", "application", nothing, profile.id())
    security = package.SecurityManager(
        conf, nothing, getattr(package.SecurityManager, "$lessinit$greater$default$3")()
    )
    step = kubernetes.features.BasicExecutorFeatureStep(executor, security, profile)
    resources = step.configurePod(kubernetes.SparkPod.initialPod()).container().getResources()

    asked = {name: str(size) for name, size in {**resources.getRequests(), **resources.getLimits()}.items()}
    assert asked == {"cpu": "8", "memory": f"{17 * 1024}Mi", "nvidia.com/gpu": "4"}
    assert profile.maxTasksPerExecutor(conf) == tasks
    assert profile.executorResources().apply("gpu").discoveryScript().endswith("/getGpusResources.sh")


def test_on_yarn_spark_finds_the_gpus_with_the_script_that_travels(spark, in_jvm, tmp_path):
    settings = conf_for_training("yarn", {"spark.yarn.dist.files": "/mine.txt"}, ranks=2, gpus=2)
    mine, ours = settings["spark.yarn.dist.files"].split(",")
    # As in a container's working directory, beside a driver that has two GPUs.
    shutil.copy(urlsplit(ours).path, tmp_path)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-aa\\nGPU-bb\\n'")
    (start := tmp_path / "start").write_text(f"#!/bin/sh\ncd {tmp_path}; PATH=.:$PATH {settings[SCRIPT]}")
    for file in tmp_path.iterdir():
        file.chmod(0o700)
    conf, profile = in_jvm(settings | {"spark.master": "yarn", SCRIPT: str(start)})

    found = spark._jvm.org.apache.spark.resource.ResourceUtils.getOrDiscoverAllResourcesForResourceProfile(
        spark._jvm.scala.Option.empty(), "spark.executor", profile, conf
    )

    assert list(found.apply("gpu").addresses()) == ["GPU-aa", "GPU-bb"]
    assert mine == "/mine.txt"
    assert profile.maxTasksPerExecutor(conf) == 1
    assert profile.executorResources().apply("memoryOverhead").amount() == 8192


@pytest.mark.parametrize(
    ("chosen", "sizes"),
    [
        ({}, ("8", "8", "16384m")),
        ({CORES: "3", OVERHEAD: "1g"}, ("3", "3", "1g")),
        ({CPUS: "12"}, ("12", "12", "16384m")),
        ({"spark.executor.memoryOverheadFactor": "2"}, ("8", "8", None)),
        ({"spark.executor.memory": "200g"}, ("8", "8", "20480m")),
    ],
)
def test_the_users_sizes_win(chosen, sizes):
    conf = conf_for_training("yarn", chosen, gpus=0)

    assert (conf[CORES], conf[CPUS], conf.get(OVERHEAD)) == sizes
    assert not [key for key in conf if "gpu" in key]


def test_spark_defaults_name_the_gpus_and_only_raise_the_sizes(tmp_path, monkeypatch):
    vendor = "spark.executor.resource.gpu.vendor"
    lines = [f"{SCRIPT} /default.sh", f"{vendor}=amd.com", f"#{CORES} 64", f"{CORES}  1", f"{OVERHEAD} = 32g"]
    (tmp_path / "spark-defaults.conf").write_text("\n".join(lines))
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))

    conf = conf_for_training(KUBERNETES)

    assert [conf[key] for key in (SCRIPT, vendor, CORES, OVERHEAD)] == [
        "/default.sh",
        "amd.com",
        "8",
        "32768m",
    ]
    assert SCRIPT not in conf_for_training("yarn")
    assert conf_for_training(KUBERNETES, {SCRIPT: "/mine.sh"})[SCRIPT] == "/mine.sh"


def test_spark_gets_the_keytab_in_a_private_file(spark):
    file = Path(spark.conf.get("spark.kerberos.keytab"))

    assert spark.conf.get("spark.kerberos.principal") == PRINCIPAL
    assert file.read_bytes() == KEYTAB
    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
    assert TYPED[:20] not in str(spark.sparkContext.getConf().getAll())
    assert redact(TYPED).strip() == "***"


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        ({"principal": PRINCIPAL}, "needs both a Kerberos principal and its keytab"),
        ({"keytab": TYPED}, "needs both a Kerberos principal and its keytab"),
        ({"principal": PRINCIPAL, "keytab": "/etc/ann.keytab"}, "must be the output of `base64"),
    ],
)
def test_half_a_login_is_refused(monkeypatch, extra, said):
    monkeypatch.setenv("AIRFLOW_CONN_HALF", connection("yarn", **extra))

    with pytest.raises(ConfigurationError, match=said):
        SparkTorchHook("half").settings()
    named = {"spark.kerberos.principal": PRINCIPAL, "spark.kerberos.keytab": "/etc/ann.keytab"}
    assert SparkTorchHook("half", spark_conf=named).settings() == SparkSettings("yarn", named)


def test_a_running_spark_does_not_stand_in_for_another_cluster(spark):
    hook = SparkTorchHook(spark_conf={"spark.master": "yarn"})

    with pytest.raises(ConfigurationError, match="already runs Spark on local"), hook.session():
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conf", "threads"), [({}, "None"), ({"spark.executorEnv.OMP_NUM_THREADS": "1"}, "1")], ids=["", "chosen"]
)
def test_a_rank_does_not_inherit_pysparks_one_thread(spark, tmp_path, conf, threads):
    source = "import os; print('threads', os.environ.get('OMP_NUM_THREADS'))"
    task = Task(tmp_path, source, launcher="spark", spark_conf=conf)

    task.run()

    assert re.findall(r"threads (\w+)", task.log) == [threads]
