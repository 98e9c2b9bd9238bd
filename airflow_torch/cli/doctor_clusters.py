"""doctor's checks of Slurm and Kubernetes. They start no job."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.back_ends import BackEnds
from airflow_torch.hooks.internals import allow_database_access
from airflow_torch.launch.kubernetes.api import RefusedError, check_rights
from airflow_torch.launch.registry import choose_launcher, read_inventories
from airflow_torch.launch.shell import LocalShell, Shell
from airflow_torch.launch.slurm.launcher import run_slurm
from airflow_torch.settings.launchers import Kubernetes, Slurm
from airflow_torch.storage.location import Location

_ANSWER = "airflow-torch answer"


def slurm_checks(conn_id: str, workspace: Location | None) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each needs the one before it to pass. With no `conn_id`, Slurm's commands are on this host."""

    @cache
    def shell() -> Shell:
        with allow_database_access():
            return BackEnds().ssh(conn_id) if conn_id else LocalShell()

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
    yield "node gpus", lambda: _describe_gpus(Slurm(conn_id=conn_id))
    if workspace and workspace.is_local:
        yield "workspace", lambda: check_workspace(workspace)


def kubernetes_checks(conn_id: str) -> Iterator[tuple[str, Callable[[], str]]]:
    """With no `conn_id`, it is the cluster that this runs in, or that of ~/.kube/config."""

    def check_account() -> str:
        with allow_database_access():
            api = BackEnds().kubernetes(conn_id or None)
            check_rights(api, api.namespace)
        return f"its account has every right that it needs in {api.namespace}"

    def check_gpus() -> str:
        try:
            return _describe_gpus(Kubernetes(conn_id=conn_id))
        except RefusedError:
            return "are not shown to this account. Only GpuSensor needs that"

    yield "kubernetes", check_account
    yield "node gpus", check_gpus


def _describe_gpus(launcher: Slurm | Kubernetes) -> str:
    with allow_database_access():
        inventories = read_inventories(choose_launcher(launcher, Path.cwd()), BackEnds())
    gpus = [gpu for inventory in inventories for gpu in inventory.gpus]
    free = Counter(gpu.name for gpu in gpus if gpu.healthy and not gpu.taken)
    models = Counter(gpu.name for gpu in gpus)
    lines = (f"{name}: {free[name]} of {count} are free" for name, count in models.items())
    return "\n".join([f"{len(inventories)} nodes have {len(gpus) or 'none'}", *lines])
