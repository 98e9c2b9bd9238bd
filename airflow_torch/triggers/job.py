"""The trigger of a deferred training. It runs a `JobFollower` in a thread."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from airflow_torch.storage.retries import ExpiredCredentialsError, is_transient

if TYPE_CHECKING:
    from airflow_torch.triggers.follower import JobFollower

T = TypeVar("T")

_RETRY_SECONDS = 10
_CLEANUP_SECONDS = 60


class JobTrigger(BaseTrigger):
    """Its event has the `job`, and its `error` or the `trouble` for which the task must follow it itself.

    :param job: a `DeferredJob`, as JSON
    :param task: a `TaskKey`, as a list
    """

    def __init__(
        self,
        job: dict[str, Any],
        task: list[Any],
        try_number: int,
        storage_conn_id: str | None,
        mlflow_conn_id: str | None = None,
    ) -> None:
        super().__init__()
        self._arguments: dict[str, Any] = {
            "job": job,
            "task": task,
            "try_number": try_number,
            "storage_conn_id": storage_conn_id,
            "mlflow_conn_id": mlflow_conn_id,
        }
        self._follower: JobFollower | None = None
        self._has_fired = False
        # Its own, since a store that is away must not hold up the triggerer's other triggers.
        self._thread = ThreadPoolExecutor(1)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", self._arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while (event := await self._in_thread(self._poll)) is None:
            # Twice a task's pause, since a triggerer follows many jobs.
            await asyncio.sleep(2 * self._follower.monitor.pause if self._follower else _RETRY_SECONDS)
        self._has_fired = True
        yield TriggerEvent({**event, "job": self._arguments["job"]})

    async def cleanup(self) -> None:
        """Unlike `on_kill`, this is called on every Airflow version, and also after a timeout."""
        try:
            await asyncio.wait_for(asyncio.shield(self._in_thread(self._close)), _CLEANUP_SECONDS)
        finally:
            self._thread.shutdown(wait=False)

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await sync_to_async(call, thread_sensitive=False, executor=self._thread)()

    def _open(self) -> JobFollower:
        from airflow_torch.triggers.follower import JobFollower  # slow, so not in the event loop

        self._follower = self._follower or JobFollower(self.log, **self._arguments)
        return self._follower

    def _close(self) -> None:
        try:
            if not self._has_fired:
                self._open().stop_if_a_person_asked(is_cancelled=True)
        finally:
            if self._follower:
                self._follower.close()

    def _poll(self) -> dict[str, Any] | None:
        try:
            return self._open().poll()
        except Exception as error:
            if is_transient(error) and not isinstance(error, ExpiredCredentialsError):
                self.log.warning("No news of the job just now, and it is waited for: %s", error)
                return None
            return {"trouble": f"{type(error).__name__}: {error}"}
