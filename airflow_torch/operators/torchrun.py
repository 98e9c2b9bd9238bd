"""TorchrunOperator: runs a training script on several ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset

from airflow_torch.errors import ConfigurationError, SignalError
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.reports.training import TrainingReport
from airflow_torch.settings.arguments import is_template, is_unset
from airflow_torch.settings.environment import START_FROM
from airflow_torch.settings.strategies import StrategySetting, as_strategy
from airflow_torch.workspace.layout import MODEL_NAME

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.launch.attempt import PreparedAttempt
    from airflow_torch.launch.config import LaunchConfig
    from airflow_torch.launch.monitor import JobHandle, Monitor
    from airflow_torch.launch.program import PackagedProgram
    from airflow_torch.launch.run_folders import TrainingAttempt
    from airflow_torch.storage.location import Location


class TorchrunOperator(WorkspaceOperator):
    """Runs a script under torchrun. The task fails if any rank does, and a retry resumes.

    :param script: a Python file, relative to the DAG file or absolute
    :param module: in place of `script`, a module to run as `python -m` would
    :param args: the script's arguments, as a list that no shell sees; `${AIRFLOW_TORCH_OUTPUT}` and its
        like are filled in
    :param env: more environment variables for the ranks. Pass secrets here: `args` show in the process list
    :param python: the interpreter of torchrun and the ranks; by default the task's own. It needs torch, but
        not this package
    :param dataset: an operator's result, its `uri`, a path to plain Parquet, or a Delta or Iceberg table
    :param start_from: an earlier training result, its `model_uri`, or an `Asset` for its last model, if it
        has one. The first `run.wrap` loads its weights; other scripts get the file in
        `AIRFLOW_TORCH_START_FROM`
    :param resume: "auto" goes on from checkpoints of the same code and inputs. "always" runs the current code
        on the last try's checkpoints, whatever has changed; "never" starts each try afresh
    :param stage: copy each node's share of the dataset to `AIRFLOW_TORCH_DATA_DIR`
    :param launcher: "local" runs on the Airflow worker, "spark" on the executors of `spark_conn_id`
    :param nnodes: the number of hosts, at most 1,024
    :param nproc_per_node: the ranks on each host, at most 256; by default `gpus_per_node`, else 1
    :param gpus_per_node: the GPUs to take on each host; with none, the ranks see no GPU
    :param min_gpu_memory: what each must have free, in bytes or like "20GiB"
    :param slot_timeout: seconds to wait for Spark to have a slot for each node; by default 20 on a
        standalone cluster, and 600 on one that can grow
    :param strategy: how `run.wrap` keeps the ranks in step: "ddp", "fsdp", "powersgd", "averaging",
        "sharing", a `ParameterAveraging` or a `ParameterSharing`; by default the script's choice, else "ddp"
    :param collect_stats: also write each rank's timeline, which Perfetto opens
    :param tensorboard: when the ranks end, also write the metrics in TensorBoard's format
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
        launcher: str = "local",
        nnodes: int | str = 1,
        nproc_per_node: int | str | None = None,
        gpus_per_node: int | str | None = None,
        min_gpu_memory: int | str | None = None,
        slot_timeout: float | str | None = None,
        strategy: StrategySetting | None = None,
        collect_stats: bool | str = False,
        tensorboard: bool | str = False,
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
        self.nnodes = nnodes
        self.nproc_per_node = nproc_per_node
        self.gpus_per_node = gpus_per_node
        self.min_gpu_memory = min_gpu_memory
        self.slot_timeout = slot_timeout
        self.strategy = strategy
        self.collect_stats = collect_stats
        self.tensorboard = tensorboard
        self.max_restarts = max_restarts
        self.grace_period = grace_period
        self.hang_timeout = hang_timeout
        self._templates: dict[str, Any] = {"args": args, "env": env}  # as written, before rendering
        self._monitor: Monitor | None = None
        if isinstance(strategy, str) and not is_template(strategy):
            as_strategy(strategy)  # a misspelt name fails when the DAG is parsed

    def on_kill(self) -> None:
        super().on_kill()
        if self._monitor:
            self._monitor.cancel()

    def _new_report(self, try_number: int) -> TrainingReport:
        return TrainingReport(try_number)

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.hooks.task_process import secret_values, without_secrets
        from airflow_torch.inference.model_inputs import check_warm_start, record_features
        from airflow_torch.launch.config import LaunchConfig
        from airflow_torch.launch.inputs import env_inputs
        from airflow_torch.launch.program import check_data, check_reads_tables
        from airflow_torch.launch.run_folders import mark_published
        from airflow_torch.metrics import tensorboard
        from airflow_torch.storage.access import secrets_in

        config, work = LaunchConfig.checked(vars(self)), self._work(context)
        check_data(work.program, self.dataset is not None, config.stage)
        if config.tensorboard:
            tensorboard.check_installed()
        dataset = None if self.dataset is None else self._open_dataset(self.dataset)
        work = self._with_start_from(work)
        work = self._with_dataset(work, dataset)
        inputs = {"strategy": config.strategy, **work.inputs}
        inputs |= env_inputs(self._templates["env"], work.program.env, without_secrets)
        ti, storage = context["ti"], self._credentials()
        this, program, bundle, text = self._begin_try(ti, replace(work, inputs=inputs), config)
        if dataset and (pinned := this.pins["dataset"]) != work.pins["dataset"]:
            dataset = self._open_dataset(*pinned)
        if dataset and dataset.pin:
            check_reads_tables(text)
        if start_from := this.pins["start_from"]:
            model = self._model_file("start_from", start_from)
            if dataset:
                check_warm_start(model, dataset.manifest)
        job = config.job(
            this,
            start_from,
            name=f"{ti.dag_id}.{ti.task_id}",
            program=program,
            dataset=dataset.uri if dataset else None,
            snapshot=dataset.pin if dataset else {},
            names_start_from=START_FROM in text,
            storage=storage,
            secrets=[*secret_values(program.env, program.args), *work.secrets, *secrets_in(storage)],
        )
        reported = self._train(config, this, job, bundle, [dataset.folder] if dataset else [])
        if start_from and not (job.names_start_from or reported.get("warm")):
            raise ConfigurationError(
                f"{program.target} never took up start_from, so it trained from scratch. Call run.wrap, add "
                f"our callback, or load the file that args can name as ${{{START_FROM}}}."
            )
        this.collect_work()
        if dataset:
            record_features(this.output / MODEL_NAME, dataset.manifest)
        result = self._result(this, job, reported)
        if config.needs_library and not result["stats"]:
            self.log.warning(
                "strategy and collect_stats had no effect: the script never called training.start."
            )
        if self.outlets:
            mark_published(this.run)
        this.mark_succeeded()
        return result

    def _with_start_from(self, work: PackagedProgram) -> PackagedProgram:
        from airflow_torch.hooks.published import last_published

        is_asset = isinstance(self.start_from, Asset)
        earlier = last_published(self.start_from) if is_asset else self.start_from
        uri = None if is_unset(earlier) else self._model_file("start_from", earlier).uri
        return work.with_input("start_from", uri, pin=uri, may_move=is_asset)

    def _with_dataset(self, work: PackagedProgram, dataset: Dataset | None) -> PackagedProgram:
        if dataset is None or not dataset.pin:
            return work.with_input("dataset", dataset and dataset.manifest.fingerprint)
        pin = [dataset.uri, dataset.pin]
        work = work.with_input("the table", str(self.dataset))
        return work.with_input("dataset", dataset.manifest.fingerprint, pin=pin, may_move=True)

    def _work(self, context: Context) -> PackagedProgram:
        from airflow_torch.hooks.task_process import without_secrets
        from airflow_torch.launch.code_files import imports_of
        from airflow_torch.launch.inputs import masked_settings, without_try_number
        from airflow_torch.launch.program import PackagedProgram, check_program

        folders = self._dag_folder(), self._code_folder()
        program = check_program(*folders, self.script, self.module, self.args, self.env, self.python)
        inputs = {
            "the program": os.path.relpath(program.script, program.directory)
            if program.script
            else program.target,
            "args": without_secrets(without_try_number(self._templates["args"], program.args)),
            "Variables in args": masked_settings(self._templates["args"], program.args),
        }
        imports = imports_of(program.script) if program.script else [f"{program.target}.__main__"]
        return PackagedProgram(program, inputs, list(imports))

    def _begin_try(self, ti: Any, work: PackagedProgram, config: LaunchConfig) -> PreparedAttempt:
        from airflow_torch.hooks.installation import installation_key
        from airflow_torch.launch.attempt import prepare_attempt
        from airflow_torch.launch.run_folders import TryCount, find_task_folder

        workspace, key, most_tries = self._workspace(), installation_key(), getattr(ti, "max_tries", None)
        tries = None if most_tries is None else TryCount(ti.try_number, most_tries)
        names = ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index
        return prepare_attempt(
            work, config, workspace, find_task_folder(workspace, names, key, tries), tries, key
        )

    def _train(
        self, config: LaunchConfig, this: TrainingAttempt, job: JobSpec, bundle: bytes, inputs: list[Location]
    ) -> dict[str, Any]:
        """Returns what rank 0 reported. `inputs` are the folders that every node must see."""
        from airflow_torch.launch.monitor import Monitor

        has_gpus = job.gpus_per_node or "CUDA_VISIBLE_DEVICES" in job.program.env
        self.log.info(
            "Running %s on %d ranks%s. Its files go to %s",
            *(job.program.target, job.world_size),
            "" if has_gpus else ", which see no GPU unless gpus_per_node asks for some",
            this.run,
        )
        self._report.begin(this.run, job.world_size)
        self._monitor = Monitor(job, config.hang_timeout, self.log, self._report.observe)
        self._check_stop()
        if config.on_spark:
            launcher = self._on_spark(job, bundle, inputs, config.slot_timeout)
        else:
            launcher = self._locally(job, bundle)
        try:
            with launcher as agents:
                reported = self._monitor.follow(agents)
        except Exception:  # but not after a timeout, which leaves no time
            self._write_metrics(this.run, config.tensorboard, has_failed=True)
            raise
        self._write_metrics(this.run, config.tensorboard, has_failed=False)
        return reported

    def _result(self, this: TrainingAttempt, job: JobSpec, reported: Mapping[str, Any]) -> dict[str, Any]:
        from airflow_torch.launch.result import training_result

        return training_result(this, job, reported)

    def _write_metrics(self, run: Location, for_tensorboard: bool, *, has_failed: bool) -> None:
        from airflow_torch.metrics.tensorboard import write_events
        from airflow_torch.storage.failures import giving_up

        try:
            with giving_up(lambda: has_failed):
                if has_failed and not self._killed:  # rank 0 may have died without writing it
                    from airflow_torch.metrics.history import fit_folders, write_history

                    for fit in fit_folders(run):
                        write_history(fit)
                if for_tensorboard and (folder := write_events(run, self._check_stop)):
                    self.log.info("For TensorBoard, run: tensorboard --logdir %s", folder)
        except Exception as error:  # the model, or the failure, matters more
            self.log.warning("Cannot write the metric history: %s", error)

    @contextmanager
    def _locally(self, job: JobSpec, bundle: bytes) -> Iterator[JobHandle]:
        from airflow_torch.hooks.task_process import supervisor_pid
        from airflow_torch.node.agent_process import LocalAgent
        from airflow_torch.node.setup import bundle_file

        with bundle_file(bundle) as file:
            yield LocalAgent(job, NodeSpec(supervisor=supervisor_pid(), bundle=file))

    @contextmanager
    def _on_spark(
        self, job: JobSpec, bundle: bytes, inputs: list[Location], slot_timeout: float | None
    ) -> Iterator[JobHandle]:
        from airflow_torch.hooks.task_process import supervisor_pid
        from airflow_torch.spark.settings import training_conf

        hook = self._hook()
        chosen = hook.settings()
        hook.spark_conf = {**(self.spark_conf or {}), **training_conf(chosen, job)}
        with hook.session(short_job=True) as session:
            # Only now: the hook has checked that pyspark can be imported.
            from airflow_torch.spark.barrier import BarrierJob

            yield BarrierJob(
                session,
                job,
                bundle,
                conf=chosen.conf,
                inputs=inputs,
                slot_timeout=slot_timeout,
                supervisor=supervisor_pid(),
                check_stop=self._check_stop,
            )

    def _stop_error(self) -> SignalError:
        return SignalError("The task was killed.")
