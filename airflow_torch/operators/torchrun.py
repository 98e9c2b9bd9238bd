"""TorchrunOperator: runs a training script on several ranks."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk import Asset

from airflow_torch.errors import SignalError
from airflow_torch.hooks.compatibility import AirflowTaskTimeout, conf
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.reports.training import TrainingReport
from airflow_torch.settings.arguments import is_template, is_unset
from airflow_torch.settings.launchers import LauncherSetting, check_can_defer
from airflow_torch.settings.strategies import StrategySetting, as_strategy

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.launch.job_record import DeferredJob
    from airflow_torch.launch.program import PackagedProgram
    from airflow_torch.launch.request import TrainingInputs
    from airflow_torch.launch.task import AirflowTask
    from airflow_torch.metrics.mlflow.record import RunRecord
    from airflow_torch.storage.location import Location

_TIMEOUT_SLACK_SECONDS = 120


class TorchrunOperator(WorkspaceOperator):
    """Runs a script under torchrun. The task fails if any rank does, and a retry resumes.

    :param script: a Python file, relative to the DAG file or absolute
    :param module: in place of `script`, a module to run as `python -m` would
    :param args: the script's arguments, as a list that no shell sees; `${AIRFLOW_TORCH_OUTPUT}` and its
        like are filled in
    :param env: more environment variables for the ranks. Pass secrets here: `args` show in the process list
    :param python: the interpreter of torchrun and the ranks; by default the task's own. It needs torch, but
        not this package
    :param dataset: an operator's result, its `uri`, a path to plain Parquet, or a Delta or Iceberg table;
        or up to 256 of these as `{name: dataset}`, for `run.loader` to mix or to choose from
    :param start_from: an earlier training result, its `model_uri`, a Hugging Face folder of safetensors, or
        an `Asset` for its last published model, if it has one. The first `run.wrap` loads its weights; other
        scripts get the file in `AIRFLOW_TORCH_START_FROM`
    :param resume: "auto" goes on from checkpoints of the same code and inputs. "always" runs the current code
        on the last try's checkpoints, whatever has changed; "never" starts each try afresh
    :param stage: copy each node's share of the dataset to `AIRFLOW_TORCH_DATA_DIR`
    :param launcher: "local" runs on the Airflow worker, "spark" on the executors of `spark_conn_id`, and a
        `Slurm` or `Kubernetes` in a job that outlives the worker; "slurm" stands for `Slurm()`
    :param deferrable: hold no worker slot while such a job waits or runs; by default Airflow's
        `default_deferrable`
    :param orphan_timeout: such a job saves and ends once no task has watched it for so long; a `timedelta`,
        or seconds
    :param nnodes: the number of hosts, at most 1,024
    :param nproc_per_node: the ranks on each host, at most 256; by default `gpus_per_node`, else 1
    :param gpus_per_node: the GPUs to take on each host; with none, the ranks see no GPU
    :param min_gpu_memory: what each must have free, in bytes or like "20GiB"
    :param slot_timeout: seconds to wait for the nodes. By default 20 on a standalone Spark, 600 on one that
        can grow, 1800 for pods that cannot be scheduled, and no limit in Slurm's or Kueue's queue
    :param strategy: how `run.wrap` keeps the ranks in step: "ddp", "fsdp", "hsdp", "powersgd", "averaging",
        "sharing", a `ParameterAveraging` or a `ParameterSharing`; by default the script's choice, else "ddp"
    :param collect_stats: also write each rank's timeline, which Perfetto opens
    :param tensorboard: when the ranks end, also write the metrics in TensorBoard's format
    :param mlflow_conn_id: the connection of an MLflow server, which gets the arguments and metrics as one
        run over all tries. The result then has `mlflow_run_id`
    :param mlflow_experiment: the name of that run's experiment; by default the DAG's id
    :param max_restarts: how often torchrun may restart the ranks inside one try
    :param grace_period: seconds that the ranks get to save once they are asked to stop
    :param hang_timeout: seconds without progress that fail the task; 0 for never. By default 1800
        for scripts that call `training.start`, and never for others
    """

    template_fields: Sequence[str] = (
        *WorkspaceOperator.template_fields,
        *("script", "module", "args", "env", "python", "dataset", "start_from", "stage", "launcher"),
        *("gpus_per_node", "min_gpu_memory", "slot_timeout", "strategy", "collect_stats", "tensorboard"),
        *("nnodes", "nproc_per_node", "max_restarts", "grace_period", "hang_timeout", "resume"),
        *("deferrable", "orphan_timeout", "mlflow_conn_id", "mlflow_experiment"),
    )
    template_fields_renderers = {"args": "json", "env": "json"}  # noqa: RUF012
    ui_color = "#fbd9d0"
    _report: TrainingReport

    def __init__(
        self,
        *,
        script: str | os.PathLike[str] | None = None,
        module: str | None = None,
        args: Sequence[Any] | None = None,
        env: Mapping[str, Any] | None = None,
        python: str | os.PathLike[str] | None = None,
        dataset: Any = None,
        start_from: Any = None,
        resume: str = "auto",
        stage: bool | str = False,
        launcher: LauncherSetting = "local",
        deferrable: bool | str | None = None,
        orphan_timeout: timedelta | float | str = 7200,
        nnodes: int | str = 1,
        nproc_per_node: int | str | None = None,
        gpus_per_node: int | str | None = None,
        min_gpu_memory: int | str | None = None,
        slot_timeout: float | str | None = None,
        strategy: StrategySetting | None = None,
        collect_stats: bool | str = False,
        tensorboard: bool | str = False,
        mlflow_conn_id: str | None = None,
        mlflow_experiment: str | None = None,
        max_restarts: int | str = 0,
        grace_period: float | str = 30,
        hang_timeout: float | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.script = script
        self.module = module
        self.args = args
        self.env = env
        self.python = python
        self.dataset = dataset
        self.start_from = start_from
        self.resume = resume
        self.stage = stage
        self.launcher = launcher
        # A default, whether Airflow's or the DAG's, is meant for the tasks that can.
        self._asks_to_defer = deferrable not in (None, (kwargs.get("default_args") or {}).get("deferrable"))
        by_default = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = by_default if deferrable is None else deferrable
        self.orphan_timeout = orphan_timeout
        self.nnodes = nnodes
        self.nproc_per_node = nproc_per_node
        self.gpus_per_node = gpus_per_node
        self.min_gpu_memory = min_gpu_memory
        self.slot_timeout = slot_timeout
        self.strategy = strategy
        self.collect_stats = collect_stats
        self.tensorboard = tensorboard
        self.mlflow_conn_id = mlflow_conn_id
        self.mlflow_experiment = mlflow_experiment
        self.max_restarts = max_restarts
        self.grace_period = grace_period
        self.hang_timeout = hang_timeout
        self._templates: dict[str, Any] = {"args": args, "env": env}  # as written, before rendering
        self._event: dict[str, Any] | None = None  # of the trigger, once the task has been woken
        if self._asks_to_defer and deferrable is True:
            check_can_defer(launcher)
        if isinstance(strategy, str) and not is_template(strategy):
            as_strategy(strategy)  # a misspelt name fails when the DAG is parsed

    def _new_report(self, try_number: int) -> TrainingReport:
        return TrainingReport(try_number)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        """Airflow calls this once the trigger has seen the job end."""
        self._event = event
        return self._execute(context, was_deferred=True)

    def _run(self, context: Context) -> dict[str, Any]:
        if is_unset(self.mlflow_conn_id):
            return self._train(context, lambda *_: None)
        from airflow_torch.hooks.mlflow_tracking import TaskTracking

        tracking = TaskTracking(str(self.mlflow_conn_id), context["ti"], self.log, lambda: self._killed)
        if self._event is None:
            tracking.check_connection()
        try:
            result = self._train(context, partial(tracking.begin, partial(self._mlflow_record, context)))
        except BaseException as error:
            tracking.break_off(error)
            raise
        return {**result, "mlflow_run_id": tracking.succeed(result)}

    def _train(self, context: Context, on_job: Callable[[Location, bool], None]) -> dict[str, Any]:
        from airflow_torch.launch.config import LaunchConfig
        from airflow_torch.launch.job_record import DeferredJob
        from airflow_torch.launch.training import Training

        config, ti = LaunchConfig.of(self, self._dag_folder()), context["ti"]
        if config.deferrable and self._asks_to_defer:
            check_can_defer(self.launcher)
        if self._event is None:
            timeout = self.execution_timeout if config.launcher.kind.is_detached else None
            deadline = time.time() + timeout.total_seconds() if timeout else None
            outcome = Training(config, self._airflow_task(ti, deadline, on_job)).run(
                lambda: self._package(context)
            )
        else:
            job = DeferredJob.from_json(self._event["job"])
            try:
                outcome = Training(config, self._airflow_task(ti, job.deadline, on_job)).resume(
                    job, self._event
                )
            except SignalError as error:
                if job.deadline and time.time() > job.deadline:  # Airflow keeps no time for a deferred task
                    raise AirflowTaskTimeout(str(error)) from None
                raise
        if isinstance(outcome, DeferredJob):
            self._defer_to_trigger(outcome, ti)
        return outcome

    def _defer_to_trigger(self, job: DeferredJob, ti: Any) -> NoReturn:
        from airflow_torch.hooks.task_state import TaskKey
        from airflow_torch.triggers.job import JobTrigger

        conn_ids = (
            None if is_unset(one) else str(one) for one in (self.storage_conn_id, self.mlflow_conn_id)
        )
        trigger = JobTrigger(job.to_json(), list(TaskKey.of(ti)), ti.try_number, *conn_ids)
        # The trigger and the agents keep the deadline. This is for when no triggerer runs.
        left = job.deadline and job.deadline - time.time() + job.record.grace_period + _TIMEOUT_SLACK_SECONDS
        self.defer(
            trigger=trigger,
            method_name="execute_complete",
            timeout=timedelta(seconds=left) if left else None,
        )

    def _note_lineage(self, result: Mapping[str, Any]) -> None:
        from airflow_torch.launch.datasets import name_datasets

        super()._note_lineage(result)
        self._lineage.inputs.append(self.start_from)
        self._lineage.training = (result["uri"], name_datasets(self.dataset)) if result else None

    def _package(self, context: Context) -> tuple[PackagedProgram, TrainingInputs]:
        from airflow_torch.launch.datasets import name_datasets
        from airflow_torch.launch.request import TrainingInputs

        program, model = self._package_program(context), self.start_from
        if isinstance(model, Asset) and (model := self._last_published(model)) is None:
            self.log.info("%s has no model yet, so training starts from scratch.", self.start_from.name)
        datasets, parameters = name_datasets(self.dataset), self._parameters(context)
        return program, TrainingInputs(datasets, model, self._templates["env"], parameters)

    def _package_program(self, context: Context) -> PackagedProgram:
        from airflow_torch.hooks.secrets import redact_secrets
        from airflow_torch.launch.program import package_script, script_program

        folders = self._dag_folder(), self._code_folder()
        program = script_program(*folders, self.script, self.module, self.args, self.env, self.python)
        return package_script(program, self._templates["args"], redact_secrets)

    def _mlflow_record(self, context: Context) -> RunRecord:
        from airflow_torch.hooks.mlflow_tracking import describe_run
        from airflow_torch.hooks.task_state import TaskKey

        experiment = None if is_unset(self.mlflow_experiment) else str(self.mlflow_experiment)
        return describe_run(TaskKey.of(context["ti"]), experiment, self._parameters(context))

    def _parameters(self, context: Context) -> dict[str, str]:
        """What runs are compared by, in the tab and in MLflow."""
        from airflow_torch.hooks.run_parameters import as_parameters
        from airflow_torch.launch.config import LaunchConfig

        config = LaunchConfig.of(self, self._dag_folder())
        strategy = dict(config.strategy or {})
        layout = config.model_dump(include={"nnodes", "nproc_per_node", "gpus_per_node"})
        layout |= {"launcher": config.launcher.kind.name, "strategy": strategy.pop("name", None)}
        layout |= {f"strategy.{name}": value for name, value in strategy.items()}
        ours = {f"torchrun.{name}": value for name, value in layout.items() if value is not None}
        return as_parameters(ours | self._named_arguments(context), self.env or {})

    def _named_arguments(self, context: Context) -> dict[str, Any]:
        """Of the program. `env` is where secrets go, so it is left out."""
        from airflow_torch.settings.command_line import named_arguments

        program = self.module if is_unset(self.script) else self.script
        return {"torchrun.program": program, **named_arguments(self.args or ())}

    def _airflow_task(
        self, ti: Any, deadline: float | None, on_job: Callable[[Location, bool], None]
    ) -> AirflowTask:
        from airflow_torch.hooks.back_ends import BackEnds
        from airflow_torch.hooks.installation_key import installation_key
        from airflow_torch.hooks.secrets import redact_secrets, secret_values
        from airflow_torch.hooks.task_process import supervisor_pid
        from airflow_torch.hooks.task_state import TaskKey, is_stopped_by_person
        from airflow_torch.launch.resume import TryCount
        from airflow_torch.launch.task import AirflowTask, JobWatcher

        key, max_tries, supervisor = TaskKey.of(ti), getattr(ti, "max_tries", None), supervisor_pid()

        def has_supervisor() -> bool:
            return supervisor in (None, os.getppid())

        def check_stop() -> None:
            self._check_stop()
            if not has_supervisor():
                raise SignalError("The task's supervisor has ended.")

        try_number, back_ends = getattr(ti, "try_number", 0), BackEnds(self._spark_hook)
        return AirflowTask(
            *key,
            tries=None if max_tries is None else TryCount(try_number, max_tries),
            has_outlets=bool(self.outlets),
            supervisor_pid=supervisor,
            log=self.log,
            watcher=JobWatcher(
                try_number, deadline, self.log, self._report, back_ends, self._credentials, has_supervisor
            ),
            credentials=self._credentials,
            workspace=cache(self._workspace),
            installation_key=cache(installation_key),
            locate=self._locate,
            open_dataset=self._open_dataset,
            mask=redact_secrets,
            secrets_in_env_and_args=secret_values,
            check_stop=check_stop,
            is_stopped_by_person=lambda: self._killed and is_stopped_by_person(key),
            on_job=on_job,
            hidden_variables=list(os.environ.keys() & {f"AIRFLOW_CONN_{self.mlflow_conn_id}".upper()}),
        )

    def _stop_error(self) -> SignalError:
        return SignalError("Training stopped before its end: the task was killed.")
