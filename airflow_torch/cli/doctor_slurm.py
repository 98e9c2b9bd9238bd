"""doctor's checks of a Slurm cluster. They start no job."""

import shlex
from collections.abc import Callable, Iterator
from functools import cache

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.internals import allow_database_access
from airflow_torch.hooks.ssh import SshShell
from airflow_torch.launch.shell import LocalShell, Shell
from airflow_torch.launch.slurm.launcher import run_slurm
from airflow_torch.storage.location import Location

_ANSWER = "airflow-torch answer"


def slurm_checks(conn_id: str, workspace: Location | None) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each needs the one before it to pass. With no `conn_id`, Slurm's commands are on this host."""

    @cache
    def shell() -> Shell:
        with allow_database_access():
            return SshShell(conn_id) if conn_id else LocalShell()

    def ask(script: str, complaint: str) -> str:
        output = run_slurm(shell(), f"echo {_ANSWER}\n{script}", complaint)
        return output.partition(_ANSWER)[2].strip()

    def check_workspace(workspace: Location) -> str:
        probe = workspace.write_probe()
        try:
            script = f"[ -e {shlex.quote(probe.uri)} ] && [ -w {shlex.quote(workspace.uri)} ]"
            if shell().run(script).exit_code:
                raise ConfigurationError(
                    f"Slurm's user cannot write to {workspace} there. Use a store that all hosts reach, such "
                    "as s3://, or a folder mounted at one path on all."
                )
        finally:
            probe.remove()
        return f"Slurm's user can write to {workspace} too"

    version = 'version=$(sbatch --version) && echo "$version, as $USER on $HOSTNAME"'
    yield "slurm", lambda: ask(version, "does not start")
    partitions = "sinfo --noheader --format='%P: %D nodes with %c CPUs and %G, up to %l'"
    yield "partition", lambda: ask(partitions, "lists no partitions").replace("(null)", "no GPUs")
    if workspace and workspace.is_local:
        yield "workspace", lambda: check_workspace(workspace)
