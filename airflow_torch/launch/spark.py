"""The Spark launcher: an agent in each task of a barrier stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from airflow_torch.launch.launcher import JobHandle, LaunchRequest


class SparkLauncher:
    runs_on_worker: ClassVar[bool] = False

    @contextmanager
    def launch(self, request: LaunchRequest) -> Iterator[JobHandle]:
        from airflow_torch.spark.settings import training_conf  # the light distribution has no `spark`

        hook = request.spark_hook()
        settings = hook.settings()
        hook.spark_conf = {**(hook.spark_conf or {}), **training_conf(settings, request.job)}
        with hook.session(short_job=True) as session:
            # Only now: the hook has checked that pyspark can be imported.
            from airflow_torch.spark.barrier import BarrierJob

            yield BarrierJob(
                session,
                request.job,
                request.bundle,
                conf=settings.conf,
                inputs=request.inputs,
                slot_timeout=request.slot_timeout,
                supervisor_pid=request.supervisor_pid,
                check_stop=request.check_stop,
            )
