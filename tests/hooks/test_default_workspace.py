"""The default workspace is refused where a task's disk ends with the task."""

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import CleanupOperator

AWS = "airflow.providers.amazon.aws.executors"
ECS = f"{AWS}.ecs.ecs_executor.AwsEcsExecutor"


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(executors, **arguments):
        monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
        monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executors)
        return CleanupOperator.execute.__wrapped__(CleanupOperator(task_id="any", **arguments), {})

    return run


@pytest.mark.parametrize(
    ("executors", "own"),
    [
        ("KubernetesExecutor", None),
        (f"{AWS}.batch.AwsBatchExecutor, LocalExecutor", None),
        (f"short:{AWS}.aws_lambda.AwsLambdaExecutor", None),
        ("CeleryExecutor,KubernetesExecutor", "KubernetesExecutor"),
        (f"LocalExecutor, big:{ECS}", "big"),
        (f"LocalExecutor;ml=big:{ECS}", "big"),
        (f"LocalExecutor,{ECS}", ECS),
    ],
)
def test_it_is_refused_with_the_fix(run, tmp_path, monkeypatch, executors, own):
    with pytest.raises(AirflowFailException, match=r"disk ends with the task.* Set workspace"):
        run(executors, executor=own)
    assert not (tmp_path / "airflow-torch").exists()

    run(executors, executor=own, workspace=tmp_path / "airflow-torch")
    monkeypatch.setenv("AIRFLOW__AIRFLOW_TORCH__WORKSPACE", str(tmp_path / "volume"))
    run(executors, executor=own)
    assert (tmp_path / "volume").is_dir()


@pytest.mark.parametrize(
    "variable", ["AIRFLOW_IS_K8S_EXECUTOR_POD", "AIRFLOW_IS_EXECUTOR_CONTAINER", "AWS_LAMBDA_FUNCTION_NAME"]
)
def test_a_worker_that_is_told_it_has_the_local_executor_refuses_it_too(run, monkeypatch, variable):
    monkeypatch.setenv(variable, "True")

    with pytest.raises(AirflowFailException, match="disk ends with the task"):
        run("LocalExecutor")


@pytest.mark.parametrize(
    ("executors", "own"),
    [
        ("CeleryExecutor,KubernetesExecutor", None),
        ("KubernetesExecutor,here:LocalExecutor", "here"),
        ("KubernetesExecutor;ml=CeleryExecutor", None),
    ],
)
def test_a_disk_that_lasts_is_used(run, tmp_path, executors, own):
    run(executors, executor=own)

    assert (tmp_path / "airflow-torch").is_dir()
