"""One attempt of a training task, from its checked arguments to its result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_inputs import check_warm_start, record_features
from airflow_torch.launch.attempt import PreparedAttempt, prepare_attempt
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.launch.launcher import LaunchRequest, SparkHook
from airflow_torch.launch.monitor import JobMonitor
from airflow_torch.launch.program import PackagedProgram, check_data, check_reads_tables, env_inputs
from airflow_torch.launch.resume import TryCount, find_task_folder
from airflow_torch.masking import secrets_in_options
from airflow_torch.node.job import JobSpec
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.environment import START_FROM, RunSettings
from airflow_torch.storage.credentials import Credentials
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.runs import TrainingAttempt, find_model, mark_published

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset

RESULT_VERSION = 1


class JobObserver(Protocol):
    def begin(self, folder: Location, world_size: int) -> None: ...

    def observe(self, event: Mapping[str, Any], host: str) -> None: ...


@dataclass(frozen=True)
class AirflowTask:
    """All that a training needs from Airflow, which this layer does not import."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    tries: TryCount | None
    has_outlets: bool
    supervisor_pid: int | None
    log: Any
    report: JobObserver
    credentials: Callable[[], Credentials]
    workspace: Callable[[], Location]
    installation_key: Callable[[], str]
    locate: Callable[[Any], Location]  # and keeps cleanup off it, as does the next
    open_dataset: Callable[..., "Dataset"]  # by a reference and, for a table, its version
    spark_hook: Callable[[], SparkHook]
    mask: Callable[[Any], Any]
    secrets_in_env_and_args: Callable[[Mapping[str, str], list[str]], list[str]]
    check_stop: Callable[[], None]


@dataclass(frozen=True)
class TrainingInputs:
    """The operator's arguments beside the program and the `LaunchConfig`."""

    dataset: Any
    start_from: Any
    start_from_may_change: bool  # it is an asset's last model, which may be another by the next attempt
    env_template: Any = field(repr=False)  # `env` as it was written


class Training:
    def __init__(self, config: LaunchConfig, task: AirflowTask) -> None:
        self._config = config
        self._task = task
        self._monitor: JobMonitor | None = None
        self._is_cancelled = False

    def run(self, packaged: PackagedProgram, inputs: TrainingInputs) -> dict[str, Any]:
        config, task = self._config, self._task
        check_data(packaged.program, inputs.dataset is not None, config.stage)
        if config.tensorboard:
            from airflow_torch.metrics.tensorboard import check_installed

            check_installed()
        dataset = None if inputs.dataset is None else task.open_dataset(inputs.dataset)
        packaged = self._add_inputs(packaged, inputs, dataset)

        prepared = self._prepare_attempt(packaged)
        attempt = prepared.attempt
        # A retry keeps the version of a table, and the model, that its first attempt had.
        if dataset and (kept := attempt.input_versions["dataset"]) != packaged.input_versions["dataset"]:
            dataset = task.open_dataset(*kept)
        if dataset and dataset.table_version:
            check_reads_tables(prepared.program_source)
        if start_from := attempt.input_versions["start_from"]:
            model = find_model("start_from", start_from, task.locate)
            if dataset:
                check_warm_start(model, dataset.manifest)

        job = self._build_job(prepared, dataset, packaged.secrets)
        reported = self._run_job(attempt, job, prepared.bundle, [dataset.folder] if dataset else [])
        if start_from and not (job.script_reads_start_from or reported.get("loaded_start_from")):
            raise ConfigurationError(
                f"{job.program.target} never took up start_from, so it trained from scratch. Call run.wrap, "
                f"add our callback, or load the file that args can name as ${{{START_FROM}}}."
            )

        attempt.collect_work()
        if dataset:
            record_features(attempt.model, dataset.manifest)
        result = _build_result(attempt, job, reported)
        if config.needs_training_library and not result["stats"]:
            task.log.warning(
                "strategy and collect_stats had no effect: the script never called training.start."
            )
        if task.has_outlets:
            mark_published(attempt.run_folder)
        attempt.mark_succeeded()
        return result

    def cancel(self) -> None:
        """Safe in a signal handler."""
        self._is_cancelled = True
        if self._monitor:
            self._monitor.cancel()

    def _add_inputs(
        self, packaged: PackagedProgram, inputs: TrainingInputs, dataset: "Dataset | None"
    ) -> PackagedProgram:
        """Beside the program's own, the other things that a checkpoint belongs to."""
        task, model = self._task, inputs.start_from
        uri = None if is_unset(model) else find_model("start_from", model, task.locate).uri
        packaged = packaged.with_input(
            "start_from", uri, version=uri, may_change=inputs.start_from_may_change
        )
        if dataset and dataset.table_version:
            packaged = packaged.with_input("the table", str(inputs.dataset)).with_input(
                "dataset",
                dataset.manifest.fingerprint,
                version=[dataset.uri, dataset.table_version],
                may_change=True,
            )
        else:
            packaged = packaged.with_input("dataset", dataset and dataset.manifest.fingerprint)
        env = env_inputs(inputs.env_template, packaged.program.env, task.mask)
        return replace(packaged, inputs={"strategy": self._config.strategy, **packaged.inputs, **env})

    def _prepare_attempt(self, packaged: PackagedProgram) -> PreparedAttempt:
        task = self._task
        workspace, key = task.workspace(), task.installation_key()
        folder = find_task_folder(
            workspace, (task.dag_id, task.run_id, task.task_id, task.map_index), key, task.tries
        )
        return prepare_attempt(packaged, self._config, workspace, folder, task.tries, key)

    def _build_job(self, prepared: PreparedAttempt, dataset: "Dataset | None", secrets: list[str]) -> JobSpec:
        config, task, attempt, program = self._config, self._task, prepared.attempt, prepared.program
        storage = task.credentials()
        settings = RunSettings(
            folder=attempt.run_folder.uri,
            output=attempt.output.uri,
            checkpoints=attempt.checkpoints.uri,
            attempt=attempt.number,
            use_gpus=config.gpus_per_node > 0,
            start_from=attempt.input_versions["start_from"],
            strategy=config.strategy,
            collect_stats=config.collect_stats,
        )
        return JobSpec(
            name=f"{task.dag_id}.{task.task_id}",
            process_tag=attempt.process_tag,
            try_folder=attempt.folder.uri,
            settings=settings,
            program=program,
            dataset=dataset.uri if dataset else None,
            table_version=dataset.table_version if dataset else {},
            stage=config.stage,
            script_reads_start_from=START_FROM in prepared.program_source,
            storage=storage,
            secrets=[
                *task.secrets_in_env_and_args(program.env, program.args),
                *secrets,
                *secrets_in_options(storage),
            ],
            nnodes=config.nnodes,
            nproc_per_node=config.nproc_per_node,
            gpus_per_node=config.gpus_per_node,
            min_gpu_memory=config.min_gpu_memory,
            max_restarts=config.max_restarts,
            grace_period=config.grace_period,
        )

    def _run_job(
        self, attempt: TrainingAttempt, job: JobSpec, bundle: bytes, inputs: list[Location]
    ) -> dict[str, Any]:
        """Returns what rank 0 reported."""
        config, task = self._config, self._task
        has_gpus = job.gpus_per_node or "CUDA_VISIBLE_DEVICES" in job.program.env
        task.log.info(
            "Running %s on %d ranks%s. Its files go to %s",
            *(job.program.target, job.world_size),
            "" if has_gpus else ", which see no GPU unless gpus_per_node asks for some",
            attempt.run_folder,
        )
        task.report.begin(attempt.run_folder, job.world_size)
        self._monitor = JobMonitor(job, config.hang_timeout, task.log, task.report.observe)
        task.check_stop()  # a kill before this line found no monitor
        request = LaunchRequest(
            job, bundle, inputs, config.slot_timeout, task.supervisor_pid, task.check_stop, task.spark_hook
        )
        try:
            with config.launcher.launch(request) as handle:
                reported = self._monitor.follow(handle)
        except Exception:  # but not after a timeout, which leaves no time
            self._write_metrics(attempt.run_folder, has_failed=True)
            raise
        self._write_metrics(attempt.run_folder, has_failed=False)
        return reported

    def _write_metrics(self, run_folder: Location, *, has_failed: bool) -> None:
        from airflow_torch.metrics import history, tensorboard  # Arrow would delay the launch

        task = self._task
        try:
            with stop_retrying_when(lambda: has_failed):
                if has_failed and not self._is_cancelled:  # rank 0 may have died without writing it
                    for fit in history.fit_folders(run_folder):
                        history.write_history(fit)
                if self._config.tensorboard and (
                    folder := tensorboard.write_events(run_folder, task.check_stop)
                ):
                    task.log.info("For TensorBoard, run: tensorboard --logdir %s", folder)
        except Exception as error:  # the model, or the failure, matters more
            task.log.warning("Cannot write the metric history: %s", error)


def _build_result(attempt: TrainingAttempt, job: JobSpec, reported: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": RESULT_VERSION,
        "uri": attempt.run_folder.uri,
        "output_uri": attempt.output.uri,
        "model_uri": attempt.model.uri if attempt.model.exists() else None,
        "metrics": reported.get("metrics", {}),
        "steps": reported.get("steps", 0),
        "world_size": job.world_size,
        "resumed_from": reported.get("resumed_from"),
        "stats": reported.get("stats", {}),
        **({"value": reported.get("value")} if job.program.kind == "function" else {}),
    }
