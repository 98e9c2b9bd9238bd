"""TorchrunOperator: runs a training script on several ranks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_torch.contracts.arguments import as_choice, as_float, as_int, is_unset
from airflow_torch.contracts.job import DATASET, MODEL_NAME, Job, Node, Program, RunSettings
from airflow_torch.errors import ConfigurationError, SignalError
from airflow_torch.operators.base import WorkspaceOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.launch.folders import Try
    from airflow_torch.launch.monitor import Monitor

RESULT_VERSION = 1
MOST_RANKS_PER_NODE = 256


class TorchrunOperator(WorkspaceOperator):
    """Runs a script under torchrun. The task fails if any rank does, and a retry resumes.

    :param script: a Python file, relative to the DAG file or absolute
    :param module: in place of `script`, a module to run as `python -m` would
    :param args: the script's arguments; `${AIRFLOW_TORCH_OUTPUT}` and its like are filled in
    :param env: more environment variables for the ranks
    :param python: the interpreter of torchrun and the ranks; by default the task's own
    :param dataset: an operator's result, its `uri`, or a path to plain Parquet
    :param start_from: an earlier training result, or its `model_uri`, whose weights `run.wrap` loads
    :param launcher: "local" runs on the Airflow worker
    :param nnodes: the number of hosts
    :param nproc_per_node: the ranks on each host
    :param max_restarts: how often torchrun may restart the ranks inside one try
    :param grace_period: seconds that the ranks get to save once they are asked to stop
    :param hang_timeout: seconds without progress that fail the task; 0 for never. By default 1800
        for scripts that call `training.start`, and never for others
    """

    template_fields: Sequence[str] = (
        *WorkspaceOperator.template_fields,
        *("script", "module", "args", "env", "python", "dataset", "start_from", "launcher"),
        *("nnodes", "nproc_per_node", "max_restarts", "grace_period", "hang_timeout"),
    )
    template_fields_renderers = {"args": "json", "env": "json"}  # noqa: RUF012
    ui_color = "#fbd9d0"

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
        launcher: str = "local",
        nnodes: int | str = 1,
        nproc_per_node: int | str | None = None,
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
        self.launcher = launcher
        self.nnodes = nnodes
        self.nproc_per_node = nproc_per_node
        self.max_restarts = max_restarts
        self.grace_period = grace_period
        self.hang_timeout = hang_timeout
        self._per_try = _mentioning_try_number(args) | _mentioning_try_number(env)
        self._monitor: Monitor | None = None
        self._killed = False

    def on_kill(self) -> None:
        self._killed = True
        if self._monitor:
            self._monitor.cancel()

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.hooks.task_process import supervisor_pid
        from airflow_torch.launch.folders import begin_try, task_folder
        from airflow_torch.launch.local import LocalAgent
        from airflow_torch.launch.monitor import Monitor

        program, shape = self._program(), self._shape()
        hang_timeout = (
            None if is_unset(self.hang_timeout) else as_float("hang_timeout", self.hang_timeout, minimum=0)
        )
        dataset = None if self.dataset is None else self._open_dataset(self.dataset)
        start_from = self._first_model()
        inputs = {
            "dataset": dataset and dataset.manifest.fingerprint,
            "start_from": start_from,
            **self._program_inputs(program),
        }
        ti = context["ti"]
        map_index = -1 if ti.map_index is None else ti.map_index
        task = task_folder(self._workspace(), ti.dag_id, ti.run_id, ti.task_id, map_index)
        this = begin_try(task, inputs, shape["grace_period"])
        settings = RunSettings(
            this.run.uri, this.output.uri, this.checkpoints.uri, this.attempt, False, start_from
        )
        job = Job(this.token, this.folder.uri, settings, program, dataset.uri if dataset else None, **shape)

        self.log.info("Running %s on %d ranks. Its files go to %s", program.target, job.world_size, this.run)
        self._monitor = Monitor(job, hang_timeout, self.log)
        if self._killed:
            raise SignalError("The task was killed before training began.")
        reported = self._monitor.follow(LocalAgent(job, Node(supervisor=supervisor_pid())))
        result = _result(this, job, reported)
        this.mark_succeeded()
        return result

    def _program(self) -> Program:
        from airflow_torch.launch.command import placeholders
        from airflow_torch.launch.program import check_program

        program = check_program(
            self._dag_folder(),
            self._code_folder(),
            self.script,
            self.module,
            self.args,
            self.env,
            self.python,
        )
        if DATASET in placeholders(program.args) and self.dataset is None:
            raise ConfigurationError(f"args use ${{{DATASET}}}, and the task has no dataset. Pass dataset=.")
        return program

    def _shape(self) -> dict[str, Any]:
        as_choice("launcher", self.launcher, ("local",))
        if as_int("nnodes", self.nnodes, minimum=1) > 1:
            raise ConfigurationError("The local launcher has one node. Set nnodes=1.")
        ranks = 1 if is_unset(self.nproc_per_node) else self.nproc_per_node
        return {
            "nproc_per_node": as_int("nproc_per_node", ranks, minimum=1, maximum=MOST_RANKS_PER_NODE),
            "max_restarts": as_int("max_restarts", self.max_restarts, minimum=0),
            "grace_period": as_float("grace_period", self.grace_period, minimum=0),
        }

    def _program_inputs(self, program: Program) -> dict[str, Any]:
        """What a checkpoint belongs to. A new secret, or the try's number, must not discard it."""
        from airflow_torch.hooks.task_process import without_secrets
        from airflow_torch.launch.program import source_digests

        args = [arg for index, arg in enumerate(program.args) if index not in self._per_try]
        env = {name: value for name, value in sorted(program.env.items()) if name not in self._per_try}
        return {**source_digests(program), "args": without_secrets(args), "env": without_secrets(env)}

    def _first_model(self) -> str | None:
        if not isinstance(self.start_from, Mapping) and is_unset(self.start_from):
            return None
        uri = self.start_from.get("model_uri") if isinstance(self.start_from, Mapping) else self.start_from
        if not uri or not (file := self._locate(uri)).exists() or file.is_folder():
            raise ConfigurationError(
                f"start_from must be a training result that has a model, or its model_uri; {uri!r} is no "
                "file."
            )
        return file.uri


def _result(this: Try, job: Job, reported: Mapping[str, Any]) -> dict[str, Any]:
    model = this.output / MODEL_NAME
    return {
        "version": RESULT_VERSION,
        "uri": this.run.uri,
        "output_uri": this.output.uri,
        "model_uri": model.uri if model.exists() else None,
        "metrics": reported.get("metrics", {}),
        "steps": reported.get("steps", 0),
        "world_size": job.world_size,
        "resumed_from": reported.get("resumed_from"),
        "stats": reported.get("stats", {}),
    }


def _mentioning_try_number(templates: Any) -> set[Any]:
    """The positions or names whose templates differ from try to try by design."""
    if not isinstance(templates, list | tuple | dict):
        return set()
    items = templates.items() if isinstance(templates, dict) else enumerate(templates)
    return {key for key, template in items if isinstance(template, str) and "try_number" in template}
