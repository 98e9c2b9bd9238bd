"""Runs a node of a job that no task is tied to. Its nodes find each other through the workspace."""

import os
import re
import socket
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

from airflow_torch.errors import SignalError
from airflow_torch.node.agent import Agent
from airflow_torch.node.control import is_listed
from airflow_torch.node.delivery import ReceivedJob
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.network import meet_peers
from airflow_torch.node.own_checkpoints import NOT_A_SAVE
from airflow_torch.node.processes import process_tag_variable
from airflow_torch.node.setup import bundle_file
from airflow_torch.settings.environment import CHECKPOINTS
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import (
    CHECKPOINT_PATTERN,
    FIT_PATTERN,
    JOB_FOLDER,
    RECEIPT_PATTERN,
    RESTARTS_NAME,
    WORK,
    meeting_name,
)

_VERSION = 1
# A script that writes files, and begins from nothing each time, looks like one that makes progress.
MOST_RESTARTS_OF_OTHER_SCRIPTS = 50
_LIBRARY_CHECKPOINT = re.compile(rf"(?:(?P<fit>{FIT_PATTERN})/)?{CHECKPOINT_PATTERN}/{RECEIPT_PATTERN}")


def run_node(
    received: ReceivedJob, node: NodeSpec, meeting: str, towards: str | None
) -> tuple[dict[str, Any], bool]:
    """Returns the agent's outcome, and whether it was signalled.

    :param meeting: digits and dashes that are the same on all nodes, and new at each start of the job
    :param towards: another host of the cluster
    """
    job = received.job
    os.environ.update(process_tag_variable(job.process_tag, job.settings.attempt))
    folder, agent, turns = locate(job.try_folder, job.storage) / JOB_FOLDER, Agent(job, node), count()

    def all_gather(text: str) -> list[str]:
        turn = next(turns)
        files = [folder / meeting_name(meeting, turn, index) for index in range(job.nnodes)]
        files[node.index].write_json({"version": _VERSION, "text": text}, durable=False)
        return [_wait_for(file, agent)["text"] for file in files]

    with ExitStack() as stack:

        def join() -> NodeSpec:
            agent.check_stop()
            ready = replace(node, bundle=stack.enter_context(bundle_file(received.fetch_code())))
            if job.nnodes > 1:
                ready = meet_peers(ready, all_gather, socket.gethostname(), towards)
            if node.index == 0:  # only now: a start in which the nodes never met has had no chance
                _check_progress(job, node, folder / RESTARTS_NAME)
            return ready

        return agent.run(join), agent.is_signalled


def _wait_for(file: Location, agent: Agent) -> dict[str, Any]:
    began = time.monotonic()
    while True:
        if is_listed(file):
            return file.read_json()
        agent.check_stop()
        time.sleep(min(0.02 + (time.monotonic() - began) / 10, 1))


def _check_progress(job: JobSpec, node: NodeSpec, file: Location) -> None:
    """A job that begins again and again from the same place would use up its allocation for nothing."""
    steps = _saved_steps(job)
    saved, before = digest(steps or _written_files(job)), file.read_json() if file.exists() else {}
    in_vain = before["in_vain"] + 1 if before.get("saved") == saved else 0
    if in_vain >= node.most_vain_restarts:
        raise SignalError(
            f"The job was stopped {in_vain} times in a row before it had saved anything new. Have the "
            f"script save more often, in {CHECKPOINTS}, and resume from there; or raise its time limit."
        )
    if node.restart > MOST_RESTARTS_OF_OTHER_SCRIPTS and not steps:
        raise SignalError(
            f"The job has been started again {node.restart} times. Check that the script resumes from what "
            "it saves, and give it a longer time limit."
        )
    file.write_json({"version": _VERSION, "saved": saved, "in_vain": in_vain})


def _saved_steps(job: JobSpec) -> dict[str, int]:
    """The last that the training library has saved, in each fit."""
    checkpoints = locate(job.settings.checkpoints, job.storage)
    paths = (file.location.relative_to(checkpoints) for file in checkpoints.files())
    names = filter(None, map(_LIBRARY_CHECKPOINT.fullmatch, paths))
    return dict(sorted((name["fit"] or "", int(name["step"])) for name in names))


def _written_files(job: JobSpec) -> list[tuple[str, str]]:
    folders = (job.settings.checkpoints, job.settings.output, f"{job.settings.folder}/{WORK}")
    files = (file for uri in folders for file in locate(uri, job.storage).files())
    return [(one.location.uri, one.revision) for one in files if not NOT_A_SAVE.search(one.location.name)]
