"""The local launcher: one agent, as a child of the task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from airflow_torch.launch.launcher import JobHandle, LaunchRequest
from airflow_torch.node.agent_process import AgentProcess
from airflow_torch.node.job import NodeSpec
from airflow_torch.node.setup import bundle_file


class LocalLauncher:
    runs_on_worker: ClassVar[bool] = True

    @contextmanager
    def launch(self, request: LaunchRequest) -> Iterator[JobHandle]:
        with bundle_file(request.bundle) as file:
            yield AgentProcess(request.job, NodeSpec(supervisor_pid=request.supervisor_pid, bundle=file))
