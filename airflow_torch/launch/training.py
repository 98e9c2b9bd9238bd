"""One try of a training task, from its checked arguments to its result. It submits a job, or attaches."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from airflow_torch.errors import ConfigurationError, deserialize_error
from airflow_torch.launch.attempt import prepare_attempt, snapshot_program
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.launch.datasets import open_datasets
from airflow_torch.launch.job_record import DeferredJob, JobRecord
from airflow_torch.launch.launcher import BackEndUnreachableError, JobStatus, LaunchRequest
from airflow_torch.launch.monitor import JobMonitor
from airflow_torch.launch.program import PackagedProgram, check_data
from airflow_torch.launch.registry import open_monitor
from airflow_torch.launch.request import TrainingInputs, add_inputs, build_request, request_digest
from airflow_torch.launch.result import build_result, write_metrics
from airflow_torch.launch.resume import find_task_folder, follows_by_retry, has_same_inputs
from airflow_torch.launch.task import AirflowTask
from airflow_torch.node.control import is_stopped_for_good
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.storage.scratch import scratch_folder
from airflow_torch.workspace.layout import CODE_NAME, JOB_FOLDER
from airflow_torch.workspace.runs import LatestAttempt, TrainingAttempt
from airflow_torch.workspace.usage import mark_in_use

_SUBMIT_SECONDS = 900
_SUBMIT_PAUSE_SECONDS = 5
_GOES_ON = (
    "The job goes on without this try. A retry or a clear attaches to it; after %g s with neither, it saves "
    "and ends."
)

Outcome = dict[str, Any] | DeferredJob  # the task's result, or what a trigger is to follow


class Training:
    def __init__(self, config: LaunchConfig, task: AirflowTask) -> None:
        self._config = config
        self._task = task
        self._defers = config.deferrable

    def run(self, package: Callable[[], tuple[PackagedProgram, TrainingInputs]]) -> Outcome:
        """A retry that attaches never calls `package`: what a deploy has changed since is no matter."""
        config, task = self._config, self._task
        if task.tries and task.tries.try_number > 1:
            last = LatestAttempt.read(folder := self._task_folder())
            if last and follows_by_retry(last, task.tries) and (outcome := self._attach(folder, last)):
                return outcome

        packaged, inputs = package()
        check_data(packaged.program, inputs.datasets, config.stage)
        if config.tensorboard:
            from airflow_torch.metrics.tensorboard import check_installed

            check_installed()
        datasets = open_datasets(inputs.datasets, task)
        packaged = add_inputs(packaged, inputs, datasets, config, task)
        folder = self._task_folder()
        snapshot = snapshot_program(packaged, config.launcher.kind.runs_on_worker, task.workspace())
        if last := LatestAttempt.read(folder):
            named = snapshot.inputs.not_in_snapshot | snapshot.inputs.in_snapshot
            is_same = config.resume != "never" and not last.succeeded and has_same_inputs(last, named)
            if is_same and (outcome := self._attach(folder, last, request_digest(config, task))):
                return outcome
            self._stop_last_job(last.attempt(folder))

        prepared = prepare_attempt(packaged, snapshot, config, folder, task.tries, task.installation_key())
        with ExitStack() as stack:
            # On the worker's own disk, the log goes on while the workspace is full or away.
            is_near = config.launcher.kind.runs_on_worker
            events = Location(str(stack.enter_context(scratch_folder()))) if is_near else None
            request, record = build_request(
                prepared, packaged, datasets, inputs.parameters, config, task, events
            )
            return self._run_job(prepared.attempt, request, record, events)

    def resume(self, job: DeferredJob, event: Mapping[str, Any]) -> Outcome:
        """After a trigger has followed the job. `event` has the job's `error`, or the trigger's `trouble`."""
        if trouble := event.get("trouble"):
            self._task.log.warning("The triggerer cannot follow the job, so this task does. %s", trouble)
        self._defers, attempt = False, job.attempt(self._task.credentials())
        with self._watching(attempt, job.record) as monitor:
            monitor.watch.marks.hold_in_task()
            if error := event.get("error"):
                monitor.end_with(deserialize_error(error))
            return self._follow_to_outcome(attempt, monitor)

    def _task_folder(self) -> Location:
        task = self._task
        ids = (task.dag_id, task.run_id, task.task_id, task.map_index)
        return find_task_folder(task.workspace(), ids, task.installation_key(), task.tries)

    def _attach(
        self, task_folder: Location, last: LatestAttempt, request: str | None = None
    ) -> Outcome | None:
        """None if the last try left no job to go on with. After a clear, `request` is this try's digest."""
        task, attempt = self._task, last.attempt(task_folder)
        record = JobRecord.read(attempt)
        if not record or record.is_closed or request not in (None, record.request):
            return None
        if is_stopped_for_good(attempt.folder):
            return None
        mark_in_use(task_folder)
        task.log.info(
            "Attaching to the job that an earlier try submitted. Its files go to %s", attempt.run_folder
        )
        with self._watching(attempt, record) as monitor:
            monitor.watch.marks.hold_in_task()
            self._wait_for_status(monitor)
            has_failed = monitor.status and monitor.status.state == "ended" and not monitor.has_succeeded
            # A person who clears a task wants more than to hear of its failure.
            if has_failed and (request or not monitor.has_begun) and not self._follow(monitor).has_succeeded:
                task.log.info("That job is over and has left no result, so another is submitted.")
                _close_job(attempt, monitor)
                return None
            replace(last, tries=task.tries).write(task_folder)
            return self._follow_to_outcome(attempt, monitor)

    def _wait_for_status(self, monitor: JobMonitor) -> None:
        """Of a job that is known to have been submitted, no longer than one question takes."""
        give_up_at = time.monotonic() + _SUBMIT_SECONDS

        def is_done() -> bool:
            if monitor.trouble and not monitor.has_begun:
                if isinstance(monitor.trouble, ConfigurationError) or time.monotonic() > give_up_at:
                    raise monitor.trouble
                return False
            return bool(monitor.status or monitor.trouble)

        self._follow(monitor, until=is_done)

    def _stop_last_job(self, attempt: TrainingAttempt) -> None:
        record = JobRecord.read(attempt)
        if not record or (record.is_closed and not record.job_id):
            return
        try:
            with self._watching(attempt, record) as monitor:
                # Also one that has seemed to end: its back end may have been away, or have lost its state.
                if not monitor.poll():
                    self._task.log.info("Making sure that the job of an earlier try has ended.")
                    monitor.stop("a newer try took over")
                # If its back end cannot be asked, it obeys the workspace whenever it runs.
                _close_job(attempt, self._follow(monitor, until=lambda: monitor.is_overdue))
        except ConfigurationError as error:  # its connection is gone
            self._task.log.warning("Cannot cancel the job of an earlier try: %s", error)

    def _run_job(
        self, attempt: TrainingAttempt, request: LaunchRequest, record: JobRecord, events: Location | None
    ) -> Outcome:
        job, is_detached = request.job, self._config.launcher.kind.is_detached
        has_gpus = job.gpus_per_node or "CUDA_VISIBLE_DEVICES" in job.program.env
        self._task.log.info(
            "Running %s on %d ranks%s. Its files go to %s",
            *(job.program.target, job.world_size),
            "" if has_gpus else ", which see no GPU unless gpus_per_node asks for some",
            attempt.run_folder,
        )
        self._task.check_stop()
        with self._watching(attempt, record, events) as monitor:
            if is_detached:
                record.write(attempt)
            monitor.record = replace(record, job_id=self._submit(monitor, request))
            if is_detached:
                self._task.log.info("Submitted job %s.", monitor.record.job_id)
                monitor.record.write(attempt)
                self._task.watcher.report.observe_status(JobStatus("waiting", job_id=monitor.record.job_id))
            return self._follow_to_outcome(attempt, monitor)

    def _submit(self, monitor: JobMonitor, request: LaunchRequest) -> str | None:
        give_up_at = time.monotonic() + _SUBMIT_SECONDS
        while True:
            try:
                return monitor.launcher.submit(request)
            except ConfigurationError as error:
                monitor.end_with(error)
                raise
            except BackEndUnreachableError as error:
                if time.monotonic() > give_up_at:
                    raise
                self._task.log.warning("Cannot submit the job just now, and will try again: %s", error)
            for _ in range(_SUBMIT_PAUSE_SECONDS):
                self._task.check_stop()
                time.sleep(1)

    def _follow_to_outcome(self, attempt: TrainingAttempt, monitor: JobMonitor) -> Outcome:
        task, record = self._task, monitor.record
        defers = self._defers and monitor.launcher.is_detached and not monitor.is_over
        task.on_job(attempt.run_folder, defers)
        if defers:
            return DeferredJob(attempt.run_folder.uri, attempt.number, record, task.watcher.deadline)
        self._follow(monitor)
        try:
            reported = monitor.result()
        except Exception:
            write_metrics(attempt, self._config, task, has_failed=True)
            raise
        write_metrics(attempt, self._config, task, has_failed=False)
        result = build_result(attempt, record, reported, self._config, task)
        _release_job(attempt, monitor)
        return result

    def _follow(self, monitor: JobMonitor, until: Callable[[], bool] = lambda: False) -> JobMonitor:
        while not monitor.poll() and not until():
            self._task.check_stop()
            time.sleep(monitor.pause)
        self._task.check_stop()
        return monitor

    @contextmanager
    def _watching(
        self, attempt: TrainingAttempt, record: JobRecord, events: Location | None = None
    ) -> Iterator[JobMonitor]:
        """If the block is broken off, the job is stopped, or left for the next try."""
        task = self._task
        with closing(open_monitor(record, attempt, task.watcher, events)) as monitor:
            try:
                yield monitor
            except BaseException as error:
                # Airflow's execution_timeout, which is raised at any line, is no Exception.
                is_timeout = not isinstance(error, Exception)
                if not monitor.is_over:
                    if monitor.launcher.is_detached and not (is_timeout or task.is_stopped_by_person()):
                        task.log.warning(_GOES_ON, record.orphan_timeout)
                        raise
                    monitor.stop_and_wait("its task was stopped")
                if monitor.is_over and not monitor.has_succeeded:
                    _close_job(attempt, monitor)
                raise


def _close_job(attempt: TrainingAttempt, monitor: JobMonitor) -> None:
    """No try attaches to it after this."""
    if monitor.launcher.is_detached:
        with suppress(OSError), stop_retrying_when(lambda: True):
            replace(monitor.record, is_closed=True).write(attempt)
    _release_job(attempt, monitor)


def _release_job(attempt: TrainingAttempt, monitor: JobMonitor) -> None:
    """The outcome of a detached job stays, since Airflow may yet fail to record the task's success."""
    monitor.watch.close()
    monitor.watch.marks.remove()
    with suppress(ConfigurationError, BackEndUnreachableError):  # the back end has a time to live for that
        monitor.launcher.clean_up()
    if not monitor.launcher.runs_on_worker:
        folder = attempt.folder / JOB_FOLDER
        with suppress(OSError), stop_retrying_when(lambda: True):
            (folder / CODE_NAME if monitor.launcher.is_detached else folder).remove()
