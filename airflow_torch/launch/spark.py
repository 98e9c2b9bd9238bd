"""The Spark launcher: an agent in each task of a barrier stage, which ends with the task's session."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from airflow_torch.errors import serialize_error
from airflow_torch.launch.launcher import Connections, Handle, JobStatus, Launcher, LaunchRequest

if TYPE_CHECKING:
    from airflow_torch.spark.barrier import BarrierJob


class SparkLauncher(Launcher):
    name = "spark"

    def __init__(self, connections: Connections, handle: Handle) -> None:
        super().__init__(connections, handle)
        self._held = ExitStack()
        self._stage: BarrierJob | None = None

    def submit(self, request: LaunchRequest) -> None:
        from airflow_torch.spark.settings import training_conf  # the light distribution has no `spark`

        hook = self._connections.spark()
        settings = hook.settings()
        hook.spark_conf = {**(hook.spark_conf or {}), **training_conf(settings, request.job)}
        session = self._held.enter_context(hook.session(short_job=True))
        # Only now: the hook has checked that pyspark can be imported.
        from airflow_torch.spark.barrier import BarrierJob

        self._stage = BarrierJob(
            session,
            request.job,
            request.bundle,
            conf=settings.conf,
            inputs=request.inputs,
            slot_timeout=request.slot_timeout,
            check_stop=request.check_stop,
        )
        self._held.callback(self._stage.close)

    def status(self) -> JobStatus:
        stage = self._stage
        if stage and stage.is_running:
            overdue = stage.overdue_error()
            return JobStatus("waiting", error=serialize_error(overdue)) if overdue else JobStatus("running")
        return JobStatus("ended", error=serialize_error(stage.failure) if stage and stage.failure else None)

    def cancel(self, *, force: bool) -> None:
        if self._stage and force:
            self._stage.cancel()

    def close(self) -> None:
        self._held.close()
