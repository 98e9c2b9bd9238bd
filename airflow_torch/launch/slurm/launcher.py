"""Submits, finds and cancels a Slurm job, by its name. It uses neither sacct nor JSON output."""

import base64
import re
import sys
from pathlib import Path
from typing import Any

from airflow_torch.errors import (
    AirflowTorchError,
    ConfigurationError,
    NodeLostError,
    OutOfMemoryError,
    SignalError,
    serialize_error,
)
from airflow_torch.gpu.devices import Inventory
from airflow_torch.launch.launcher import (
    BackEndUnreachableError,
    Connections,
    Handle,
    JobStatus,
    Launcher,
    LaunchRequest,
)
from airflow_torch.launch.shell import LocalShell, Shell
from airflow_torch.launch.slurm import gpus, scripts
from airflow_torch.launch.slurm.settings import SlurmSettings, check_slurm, job_options
from airflow_torch.node import delivery
from airflow_torch.node.bootstrap import REFUSAL
from airflow_torch.settings.launchers import Slurm

_UNREACHABLE = re.compile(
    "Unable to contact slurm controller|Socket timed out|Connection (refused|reset|timed out)|standby mode"
    "|Zero Bytes were|temporarily|Communication (connection|send|receive) failure|Transport endpoint"
    "|Unexpected message received",
    re.IGNORECASE,
)
# Any other state, such as one of a later Slurm, is that of a job that is still there.
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT"),
}
_HOPELESS = {
    "PartitionTimeLimit": "Its time_limit is above the partition's. Lower it: the job is requeued each time.",
    "DependencyNeverSatisfied": "A job that it depends on has failed.",
}
_REASONS = {
    "Resources": "It is next, and waits for nodes to become free.",
    "Priority": "Other jobs are ahead of it.",
    "BeginTime": "It may not begin yet, as for a short while after a requeue.",
    "JobHeldUser": "It is held until scontrol releases it.",
    "JobHeldAdmin": "An administrator holds it.",
}
# Where the ranks take too long to save, or setup never ends.
_MOST_OVERRUNS = 3
_LAST_LINE = "airflow-torch done"


class SlurmLauncher(Launcher):
    name = "slurm"
    is_detached = True
    status_seconds = (2, 30)

    def __init__(self, connections: Connections, handle: Handle) -> None:
        super().__init__(connections, handle)
        self._shell: Shell = connections.ssh(handle["conn_id"]) if handle["conn_id"] else LocalShell()
        self._is_cancelled = False
        self._overruns = 0

    @classmethod
    def check_settings(cls, given: Any, dag_folder: Path) -> SlurmSettings:
        return check_slurm(given if isinstance(given, Slurm) else Slurm())

    @classmethod
    def new_handle(cls, job_name: str, settings: SlurmSettings) -> Handle:
        folder, clusters = settings.options.get("chdir") or ".", settings.options.get("clusters")
        return {"name": job_name, "conn_id": settings.conn_id, "folder": folder, "clusters": clusters}

    def submit(self, request: LaunchRequest) -> str:
        job, settings, handle = request.job, request.settings, self.handle
        # After a setup, the PATH is the user's choice.
        pythons = ["python3", sys.executable] if settings.setup else [sys.executable, "python3"]
        # The ranks' Python may be too old for the agent, which itself needs no torch.
        pythons, needs = (
            ([job.program.python, *pythons], "fsspec") if job.program.python else (pythons, "torch")
        )
        package = base64.encodebytes(delivery.pack_for_nodes()).decode()
        comment = " ".join(f"{name}={value}" for name, value in request.task_ids.items())
        options = job_options(job, settings, handle["name"], scripts.output_file(handle), comment)
        env = {delivery.VARIABLE: self._deliver(request), scripts.SETUP_VARIABLE: settings.setup}
        batch = scripts.batch_script(handle, pythons, needs, package)
        output = run_slurm(self._shell, scripts.submit_script(handle, options, env, batch), "refused the job")
        return re.split(r"[;\s]", output.partition(scripts.JOB_LINE)[2])[0]

    def status(self) -> JobStatus:
        answer = run_slurm(self._shell, scripts.status_script(self.handle), "cannot be asked about the job")
        listing, _, output = answer.partition(f"{scripts.OUTPUT_LINE}\n")
        lines = re.findall(f"{re.escape(scripts.JOB_LINE)}(.*)", listing)
        jobs = [line.split("|", 4) for line in lines]
        if not jobs:
            return self._ended(None, "is not known to Slurm any more", output)
        job_id, state, nodes, start, reason = next((job for job in jobs if job[1] not in _ENDED), jobs[0])
        if state == "COMPLETING":
            return JobStatus("running", job_id=job_id)
        if state == "RUNNING":
            started = float(start) if start.isdigit() else None
            return JobStatus(
                "running", f"Slurm job {job_id} runs on {nodes}.", job_id=job_id, started=started
            )
        if state not in _ENDED:
            note = f"Slurm job {job_id} is {state.lower()}" + ("." if reason == "None" else f": {reason}.")
            cure = _HOPELESS.get(reason)
            error = serialize_error(ConfigurationError(f"{note} {cure}")) if cure else None
            return JobStatus("waiting", f"{note} {_REASONS.get(reason, '')}".strip(), error, job_id)
        if self._requeue_if_cut_short(job_id, state):
            return JobStatus(
                "waiting", f"Slurm job {job_id} ended as {state}, and is requeued.", None, job_id
            )
        if state == "COMPLETED":
            return JobStatus("ended", job_id=job_id)
        return self._ended(job_id, f"ended as {state}" + (f" ({reason})" * (reason != "None")), output, state)

    def cancel(self, *, force: bool) -> None:
        self._is_cancelled = True
        run_slurm(self._shell, scripts.cancel_script(self.handle, force=force), "did not cancel the job")

    def inventories(self, settings: SlurmSettings) -> list[Inventory]:
        script = gpus.sinfo_script(settings.options.get("partition"))
        return gpus.parse_inventories(run_slurm(self._shell, script, "lists no nodes"))

    def _requeue_if_cut_short(self, job_id: str, state: str) -> bool:
        """Slurm does not, at a time limit or in a partition that preempts by cancelling."""
        self._overruns += state == "TIMEOUT"
        if self._is_cancelled or state not in ("PREEMPTED", "TIMEOUT") or self._overruns > _MOST_OVERRUNS:
            return False
        try:
            run_slurm(self._shell, scripts.requeue_script(self.handle, job_id), "did not requeue the job")
        except ConfigurationError:
            return False
        return True

    def _ended(self, job_id: str | None, how: str, output: str, state: str = "") -> JobStatus:
        what, output = f"Slurm job {job_id or self.handle['name']}", output.strip()
        error: AirflowTorchError
        if refusal := re.search(f"{re.escape(REFUSAL)} (.*)|execve\\(\\): (.*)", output):
            cause = refusal[1] or f"a node lacks the Python of the first, {refusal[2]}."
            rest = "\n".join(line for line in output.splitlines() if REFUSAL not in line)
            error = ConfigurationError(f"{what} cannot run: {cause}\n{rest}".strip())
        elif "JobLaunchFailure" in how and not output:
            error = ConfigurationError(
                f"{what} {how}. Most likely its node cannot write {scripts.output_file(self.handle)} in the "
                'home folder. Name a folder that nodes and login node share: options={"chdir": ...}.'
            )
        elif state == "OUT_OF_MEMORY":
            error = OutOfMemoryError(f"{what} {how}. Raise memory_per_node.\n{output}".strip())
        else:
            kind = (
                SignalError if state in ("CANCELLED", "DEADLINE", "PREEMPTED", "TIMEOUT") else NodeLostError
            )
            error = kind(f"{what} {how}.\n{output}".strip())
        return JobStatus("ended", error=serialize_error(error), job_id=job_id)


def run_slurm(shell: Shell, script: str, complaint: str) -> str:
    """Returns what the script printed."""
    code, output = shell.run(f"{script}\ncode=$?; echo {_LAST_LINE}; exit $code")
    answer, is_whole, _ = output.rpartition(_LAST_LINE)
    if code == 0 and is_whole:
        return answer
    output = answer or output
    words = "\n".join(output.strip().splitlines()[-10:])
    # With 0, the script never ran, as on a login node that shows a notice instead. The last two are signals.
    if _UNREACHABLE.search(words) or code == 0 or code < 0 or code > 128:
        raise BackEndUnreachableError(words or "the command was killed")
    if code == 127:
        raise ConfigurationError(
            f"Slurm's commands are not on the PATH of a login shell there ({words}). Run the task on a host "
            "that has them, or name an SSH connection to a login node: Slurm(conn_id=...)."
        )
    raise ConfigurationError(f"Slurm {complaint}: {words}")
