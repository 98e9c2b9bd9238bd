"""Makes a node ready for its ranks: code, folders, data and GPUs."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import airflow_torch
from airflow_torch.errors import ConfigurationError, SignalError
from airflow_torch.node.command import rank_environment, torchrun_command
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.mirror import MirrorFilter, mirror_folder
from airflow_torch.node.workdir import WorkingCopy
from airflow_torch.settings.environment import CHECKPOINTS, DATA_DIR, OUTPUT, START_FROM
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.scratch import scratch_folder
from airflow_torch.workspace.layout import WORK
from airflow_torch.workspace.runs import TrainingAttempt

# The rest is imported where it is needed, so that a plain local job starts at once.


@dataclass(frozen=True)
class TorchrunSpec:
    command: list[str]
    env: dict[str, str]
    directory: str
    descriptors: list[int]  # for torchrun to inherit
    code_root: str  # what stands before the user's own paths in the copy of their code


@contextmanager
def prepare_node(
    job: JobSpec, node: NodeSpec, scratch: Path, should_stop: Callable[[], bool], note: Callable[[str], None]
) -> Iterator[TorchrunSpec]:
    for name in ("status", "tmp"):
        (scratch / name).mkdir()
    python = _find_python(job.program.python)
    with ExitStack() as stack:
        # One path on every try, since checkpoints may name files by it.
        code_root = stack.enter_context(scratch_folder(digest(job.settings.folder)[:12]))
        copy = WorkingCopy(job.program, Path(node.bundle or ""), code_root)
        job = replace(job, program=copy.program)
        work, selection = (
            f"{job.settings.folder}/{WORK}",
            MirrorFilter(copy.is_saved, copy.is_restored, code_root),
        )
        stack.enter_context(_mirror(job, work, copy.directory, note, selection))
        env = rank_environment(job, node, scratch, _expose_package(scratch), os.environ)
        if (model := job.settings.start_from) and (job.script_reads_start_from or "://" not in model):
            env[START_FROM] = _fetch_model(job, model, scratch / "start")
        for name in (OUTPUT, CHECKPOINTS):
            if "://" in env[name]:
                env[name] = str(stack.enter_context(_mirror(job, env[name], scratch / name, note)))
        if job.stage:
            env[DATA_DIR] = str(scratch / "data")
            _stage(job, node, scratch / "data", should_stop, note)
        # Last taken and first given back, so that no GPU idles through a download or an upload.
        variables, descriptors = _take_gpus(job, node, stack, should_stop, note)
        env |= variables
        yield TorchrunSpec(
            torchrun_command(job, node, python, env), env, job.program.directory, descriptors, str(code_root)
        )


@contextmanager
def bundle_file(bundle: bytes) -> Iterator[str]:
    """For an agent's parent: the bundle in a private folder."""
    with scratch_folder() as scratch:
        (scratch / "code.zip").write_bytes(bundle)
        yield str(scratch / "code.zip")


def _fetch_model(job: JobSpec, uri: str, folder: Path) -> str:
    file = locate(uri, job.storage)
    if file.is_local:
        return file.uri
    file.download(folder / file.name)
    return str(folder / file.name)


def _find_python(name: str | None) -> str:
    if found := shutil.which(name or sys.executable):
        return str(Path(found).absolute())
    raise ConfigurationError(
        f"python must be an interpreter's path, or its name on the PATH; on {os.uname().nodename}, {name!r} "
        "is neither."
    )


def _expose_package(scratch: Path) -> Path:
    """The ranks' Python may have no install of this package, and must not see the rest of ours."""
    package = Path(airflow_torch.__file__).parent
    if not package.is_dir():
        return Path(shutil.copy(package.parent, scratch / "lib.zip"))
    (scratch / "lib").mkdir()
    (scratch / "lib" / package.name).symlink_to(package)
    return scratch / "lib"


def _mirror(
    job: JobSpec, uri: str, local: Path, note: Callable[[str], None], selection: MirrorFilter | None = None
) -> AbstractContextManager[Path]:
    def check_owner() -> None:
        if not TrainingAttempt(locate(job.settings.folder, job.storage), job.settings.attempt).is_owner():
            raise SignalError("A newer try of this task has taken over, so this one uploads nothing more.")

    return mirror_folder(locate(uri, job.storage), local, check_owner, note, selection)


def _stage(
    job: JobSpec, node: NodeSpec, target: Path, should_stop: Callable[[], bool], note: Callable[[str], None]
) -> None:
    from airflow_torch.node.staging import stage_share
    from airflow_torch.sources.open_dataset import open_location

    def check_stop() -> None:
        if should_stop():
            raise SignalError("Training was stopped while its data was being staged.")

    source = locate(job.dataset or "", job.storage)
    rows = stage_share(open_location(source, job.table_version), node.index, job.nnodes, target, check_stop)
    note(f"Staged this node's {rows:,} rows.")


def _take_gpus(
    job: JobSpec,
    node: NodeSpec,
    stack: ExitStack,
    should_stop: Callable[[], bool],
    note: Callable[[str], None],
) -> tuple[dict[str, str], list[int]]:
    if not job.gpus_per_node:
        return {}, []
    from airflow_torch.gpu.allocated import check_allocated_gpus
    from airflow_torch.gpu.lease import lease_gpus

    descriptors = []
    if node.allocated_gpus is None:
        lease = stack.enter_context(
            lease_gpus(
                job.gpus_per_node, job.min_gpu_memory, holder=job.name, should_stop=should_stop, on_wait=note
            )
        )
        variables, descriptors = lease.environment, lease.descriptors
    else:
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(check_allocated_gpus(node.allocated_gpus, job.min_gpu_memory))
        }
    note(f"Using the GPUs {variables['CUDA_VISIBLE_DEVICES']}.")
    return variables, descriptors
