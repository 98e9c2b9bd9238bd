"""What needs no Slurm: the arguments, the request, and the rules for deferring."""

import subprocess
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch import Slurm, TorchrunOperator
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.launch.shell import encode
from airflow_torch.launch.slurm import scripts
from airflow_torch.launch.slurm.settings import check_slurm, job_options
from airflow_torch.node import delivery
from airflow_torch.node.job import JobSpec, Program
from airflow_torch.node.slurm import training_seconds
from airflow_torch.settings.environment import RunSettings
from tests.support.training import Task


def request(gpus=0, **arguments):
    job = SimpleNamespace(nnodes=2, nproc_per_node=4, gpus_per_node=gpus)
    return set(job_options(job, check_slurm(Slurm(**arguments)), "name", "out", "comment"))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {"--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=4", "--requeue"}),
        ({"time_limit": timedelta(seconds=61), "memory_per_node": "2GB"}, {"--time=2", "--mem=1908M"}),
        ({"time_limit": "1-12:00:00", "memory_per_node": "64g"}, {"--time=1-12:00:00", "--mem=64G"}),
        ({"gpus": 4, "options": {"gres": "tmp:10G"}}, {"--gres=gpu:4,tmp:10G"}),
        ({"gpus": 4, "options": ["--gres=gpu:h100:4", "--exclusive"]}, {"--gres=gpu:h100:4", "--exclusive"}),
        (
            {"options": {"mail_type": "END", "dependency": "afterok:5"}},
            {"--mail-type=END", "--dependency=singleton,afterok:5"},
        ),
    ],
)
def test_the_arguments_become_the_request(arguments, options):
    assert options <= request(**arguments)


def test_empty_fields_of_the_trigger_form_ask_for_nothing():
    assert request(partition="None", account="", options={"qos": "None", "exclusive": "False"}) == request()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"time_limit": "4h"}, "time_limit must be a timedelta, minutes"),
        ({"memory_per_node": 4000}, "memory_per_node must be a size with its unit"),
        ({"options": {"nodes": 3}}, "Use the operator's nnodes"),
        ({"options": {"-p": "gpu"}}, "a long name of sbatch"),
        ({"options": "--qos=high"}, "options must be a dict"),
        ({"partition": "a", "options": {"partition": "b"}}, "partition, which another of its arguments sets"),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        request(**arguments)


@settings(max_examples=30)
@given(st.text(st.sampled_from("'\"$()`\\\n {}#!;&*a-é"), max_size=20))
def test_any_text_reaches_sbatch_as_it_is(tmp_path_factory, text):
    home, handle = tmp_path_factory.mktemp("home"), {"name": "job", "folder": ".", "clusters": None}
    commands = 'squeue() { :; }; sbatch() { printf "%s\\0" "$1" "$VALUE" > seen; cat >> seen; }\n'
    script = commands + scripts.submit_script(handle, [text], {"VALUE": text}, text)

    subprocess.run(["bash", "-c", 'eval "$(cat)"'], input=encode(script), cwd=home, check=True)

    assert (home / "seen").read_bytes().decode().split("\0") == [text] * 3


@pytest.mark.parametrize(
    ("left", "seconds"),
    [("1-00:00:00", 86_355), ("1:00:00", 3555), ("1:00", 30), ("UNLIMITED", None), ("", None)],
)
def test_the_ranks_get_their_grace_before_the_time_limit(left, seconds):
    assert training_seconds(left, grace_period=30) == seconds


def test_code_that_was_changed_in_the_workspace_is_not_run(tmp_path, monkeypatch):
    job = JobSpec("name", "tag", str(tmp_path), RunSettings("", "", ""), Program("script", "a.py", "."))
    monkeypatch.setenv(delivery.VARIABLE, delivery.send_job(job, b"\0the code"))
    received, file = delivery.ReceivedJob.take_from_environment(), tmp_path / "job/code.bin"

    assert (received.job, received.fetch_code()) == (job, b"\0the code")
    assert b"the code" not in file.read_bytes()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(DamagedDataError, match="not the code that the task stored"):
        received.fetch_code()


def test_asking_to_defer_where_jobs_cannot_detach_is_an_error(tmp_path):
    with pytest.raises(ConfigurationError, match="Those of the spark launcher end with their task"):
        TorchrunOperator(task_id="train", script="train.py", launcher="spark", deferrable=True)
    with pytest.raises(AirflowFailException, match="deferrable=True needs a launcher"):
        Task(tmp_path, "").run(deferrable="True")  # as from a template


def test_a_default_to_defer_leaves_the_other_launchers_alone(tmp_path, monkeypatch):
    with DAG("dag", default_args={"deferrable": True}):
        assert TorchrunOperator(task_id="train", script="train.py").deferrable
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "True")
    task = Task(tmp_path, "print('trained')")

    task.run()

    assert (task.operator.deferrable, task.lines[-1]) == (True, "[rank 0] trained")
