"""The local launcher: one agent, as a child of the task."""

import threading
from contextlib import ExitStack

from airflow_torch.errors import serialize_error
from airflow_torch.launch.launcher import Connections, Handle, JobStatus, Launcher, LaunchRequest
from airflow_torch.node.agent_process import AgentProcess
from airflow_torch.node.job import NodeSpec
from airflow_torch.node.setup import bundle_file


class LocalLauncher(Launcher):
    name = "local"
    runs_on_worker = True

    def __init__(self, connections: Connections, handle: Handle) -> None:
        super().__init__(connections, handle)
        self._held = ExitStack()
        self._agent: AgentProcess | None = None
        self._status = JobStatus("running")

    def submit(self, request: LaunchRequest) -> None:
        bundle = self._held.enter_context(bundle_file(request.bundle))
        node = NodeSpec(is_on_worker=True, supervisor_pid=request.supervisor_pid, bundle=bundle)
        self._agent = AgentProcess(request.job, node)
        self._held.callback(self._agent.close)
        threading.Thread(target=self._wait, args=(self._agent,), daemon=True).start()

    def status(self) -> JobStatus:
        return self._status if self._agent else JobStatus("ended")

    def cancel(self, *, force: bool) -> None:
        if self._agent:
            self._agent.close()

    def close(self) -> None:
        self._held.close()

    def _wait(self, agent: AgentProcess) -> None:
        error = agent.wait()
        self._status = JobStatus("ended", error=serialize_error(error) if error else None)
