"""What a task does once its job has ended. All of it may be done twice."""

from collections.abc import Mapping
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_inputs import record_features
from airflow_torch.inference.model_record import add_final_metrics
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.task import AirflowTask
from airflow_torch.metrics.metrics_file import read_metrics
from airflow_torch.settings.environment import START_FROM
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.runs import TrainingAttempt, mark_published

RESULT_VERSION = 1


def write_metrics(
    attempt: TrainingAttempt, config: LaunchConfig, task: AirflowTask, *, has_failed: bool
) -> None:
    from airflow_torch.metrics import history, tensorboard  # Arrow would delay the launch

    try:
        with stop_retrying_when(lambda: has_failed):
            if has_failed:  # rank 0 may have died without writing it
                for fit in history.fit_folders(attempt.run_folder):
                    history.write_history(fit)
            if config.tensorboard and (
                folder := tensorboard.write_events(attempt.run_folder, task.check_stop)
            ):
                task.log.info("For TensorBoard, run: tensorboard --logdir %s", folder)
    except Exception as error:  # the model, or the failure, matters more
        task.log.warning("Cannot write the metric history: %s", error)


def build_result(
    attempt: TrainingAttempt,
    record: JobRecord,
    reported: Mapping[str, Any],
    config: LaunchConfig,
    task: AirflowTask,
) -> dict[str, Any]:
    """Completes the output of a job that has succeeded. `reported` is `JobMonitor.result`."""
    if record.must_load_start_from and not reported.get("loaded_start_from"):
        raise ConfigurationError(
            f"{record.program} never took up start_from, so it trained from scratch. Call run.wrap, "
            f"add our callback, or load the file that args can name as ${{{START_FROM}}}."
        )
    attempt.collect_work()
    model = attempt.find_model()
    if model and record.prepared_dataset:
        record_features(model, task.open_dataset(record.prepared_dataset).manifest)
    result = {
        "version": RESULT_VERSION,
        "uri": attempt.run_folder.uri,
        "output_uri": attempt.output.uri,
        "model_uri": model and model.uri,
        "metrics": _written_metrics(attempt, task) | reported.get("metrics", {}),
        "steps": reported.get("steps", 0),
        "world_size": record.world_size,
        "resumed_from": reported.get("resumed_from"),
        "stats": reported.get("stats", {}),
        "job_id": reported["job_id"],
        "restarts": reported["restarts"],
        **({"value": reported.get("value")} if record.is_function else {}),
    }
    if model:
        add_final_metrics(model, result["metrics"], result["steps"])
    if config.needs_training_library and not result["stats"]:
        task.log.warning("strategy and collect_stats had no effect: the script never called training.start.")
    if task.has_outlets:
        mark_published(attempt.run_folder)
    attempt.mark_succeeded()
    return result


def _written_metrics(attempt: TrainingAttempt, task: AirflowTask) -> dict[str, float | None]:
    """Some tools use the file's name for something else. So only a task that needs a metric fails for it."""
    try:
        return read_metrics(attempt.output)
    except ConfigurationError as error:
        task.log.warning("The result has no metrics from the script's file. %s", error)
        return {}
