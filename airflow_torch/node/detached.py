"""Runs a node of a job that no task is tied to. Its nodes find each other through the workspace."""

import os
import re
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from airflow_torch.errors import SignalError
from airflow_torch.node.agent import Agent
from airflow_torch.node.delivery import ReceivedJob
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.network import meet_peers
from airflow_torch.node.processes import process_tag_variable
from airflow_torch.node.setup import bundle_file
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import (
    FIT_PATTERN,
    JOB_FOLDER,
    MIRROR_INDEX_NAME,
    RESTARTS_NAME,
    WORK,
    meeting_name,
)

_VERSION = 1
MOST_RESTARTS_WITHOUT_PROGRESS = 3
_LIBRARY_CHECKPOINT = re.compile(rf"(?:({FIT_PATTERN})/)?try-\d+-\d+-step-(\d+)/rank-.*\.json")
_NO_PROGRESS = re.compile(rf"tfevents|\.(log|out|err)$|{re.escape(MIRROR_INDEX_NAME)}")


def run_node(received: ReceivedJob, node: NodeSpec, towards: str | None) -> dict[str, Any]:
    """Returns the agent's outcome. `towards` is another host of the cluster."""
    job = received.job
    os.environ.update(process_tag_variable(job.process_tag, job.settings.attempt))
    folder, agent, turns = locate(job.try_folder, job.storage) / JOB_FOLDER, Agent(job, node), count()

    def all_gather(text: str) -> list[str]:
        turn = next(turns)
        files = [folder / meeting_name(node.restart, turn, index) for index in range(job.nnodes)]
        files[node.index].write_json({"version": _VERSION, "text": text}, durable=False)
        return [_wait_for(file, agent)["text"] for file in files]

    with ExitStack() as stack:

        def join() -> NodeSpec:
            agent.check_stop()
            if node.index == 0:
                _check_progress(job, folder / RESTARTS_NAME)
            ready = replace(node, bundle=stack.enter_context(bundle_file(received.fetch_code())))
            return meet_peers(ready, all_gather, socket.gethostname(), towards) if job.nnodes > 1 else ready

        return agent.run(join)


def _wait_for(file: Location, agent: Agent) -> dict[str, Any]:
    began = time.monotonic()
    while True:
        with suppress(FileNotFoundError):
            return file.read_json()
        agent.check_stop()
        time.sleep(min(0.02 + (time.monotonic() - began) / 10, 1))


def _check_progress(job: JobSpec, file: Location) -> None:
    """A job that begins again and again from the same place would use up its allocation for nothing."""
    saved, before = digest(_saved_state(job)), file.read_json() if file.exists() else {}
    in_vain = before["in_vain"] + 1 if before.get("saved") == saved else 0
    if in_vain >= MOST_RESTARTS_WITHOUT_PROGRESS:
        raise SignalError(
            f"The job was stopped {in_vain} times in a row before it had saved anything new. Give it a "
            "longer time limit, or have the script save checkpoints and resume from them."
        )
    file.write_json({"version": _VERSION, "saved": saved, "in_vain": in_vain})


def _saved_state(job: JobSpec) -> list[Any]:
    """The last step that the training library has saved in each fit; else what the script has written."""
    settings = job.settings
    checkpoints = locate(settings.checkpoints, job.storage)
    files = checkpoints.files()
    names = (_LIBRARY_CHECKPOINT.fullmatch(file.location.relative_to(checkpoints)) for file in files)
    if steps := sorted((name[1] or "", int(name[2])) for name in names if name):
        return list(dict(steps).items())
    for uri in (settings.output, f"{settings.folder}/{WORK}"):
        files += locate(uri, job.storage).files()
    return [(one.location.uri, one.revision) for one in files if not _NO_PROGRESS.search(one.location.name)]
