"""An agent as a child of this process: of the task, or of one of Spark's barrier tasks.

The parent writes the job as one line on stdin. When stdin closes, the ranks are asked to save and stop.
"""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import airflow_torch
from airflow_torch.errors import NodeLostError, serialize_error
from airflow_torch.node.agent import Agent, open_events
from airflow_torch.node.control import Stop
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.processes import kill_leftovers, process_tag_variable
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.scratch import remove_abandoned_scratch

# The package may be here only on this process's path, as on a Spark executor.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import airflow_torch; del sys.path[0]; "
    "from airflow_torch.node.agent_process import main; main()"
)


class AgentProcess:
    def __init__(self, job: JobSpec, node: NodeSpec) -> None:
        self._job = job
        self._node = node
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(airflow_torch.__file__).parents[1])],
            env={**os.environ, **process_tag_variable(job.process_tag, job.settings.attempt)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Airflow waits for whoever holds the task's own stderr.
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps({"job": asdict(job), "node": asdict(node)}).encode() + b"\n")
            self._process.stdin.flush()

    def close(self) -> None:
        """An agent that still runs then stops its ranks."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def wait(self) -> NodeLostError | None:
        """If the agent is lost, this ends its ranks and the other nodes', and returns why."""
        assert self._process.stdout
        with self._process.stdout as stream:
            output = [line.decode(errors="replace").rstrip() for line in deque(stream, 30)]
        if (code := self._process.wait()) == 0:
            return None
        job, node = self._job, self._node
        kill_leftovers(job.process_tag, job.settings.attempt + 1, job.grace_period)
        remove_abandoned_scratch()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        lost = f"The agent of node {node.index} {how}"
        error = NodeLostError("\n".join([f"{lost}; its ranks were ended.", *output]))
        if not node.is_on_worker:
            open_events(job, node).close({"error": serialize_error(error)})
            Stop(lost, node.restart).write(locate(job.try_folder, job.storage))
        return error


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    agent = Agent(JobSpec.from_dict(request["job"]), NodeSpec(**request["node"]))

    def stop_with_parent() -> None:
        os.read(0, 1)
        agent.stop(Stop("the task asked it to, or its process ended"))

    threading.Thread(target=stop_with_parent, daemon=True).start()
    agent.run()
