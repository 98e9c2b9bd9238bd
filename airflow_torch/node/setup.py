"""Makes a node ready for its ranks: code, folders, data, GPUs, and torchrun's command and environment.

What only some jobs need is imported where it is used, so that a plain local job starts at once.
"""

import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import airflow_torch
from airflow_torch.errors import ConfigurationError, DamagedDataError, SignalError
from airflow_torch.inference.model_header import read_metadata
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.mirror import MirrorFilter, mirror_folder
from airflow_torch.node.processes import RANK_MODULE
from airflow_torch.node.workdir import WorkingCopy
from airflow_torch.packaging.imports import import_roots
from airflow_torch.settings.environment import (
    CHECKPOINTS,
    DATA_DIR,
    DATASETS,
    OUTPUT,
    SETTINGS,
    SNAPSHOT,
    START_FROM,
    STORAGE,
    UNNAMED,
    dataset_variable,
)
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.storage.scratch import scratch_folder
from airflow_torch.workspace.layout import MODEL_INDEX_NAME, MODEL_NAME, WORK
from airflow_torch.workspace.model_files import CONFIG_NAME, VERSION_KEY, files_of
from airflow_torch.workspace.runs import TrainingAttempt

_PLACEHOLDER = re.compile(r"\$\{(AIRFLOW_TORCH_(?:DATASET\w*|OUTPUT|CHECKPOINTS|DATA_DIR|START_FROM))\}")
# torchrun takes defaults from these, and the ranks must not believe that they belong to another job.
_FOREIGN = re.compile(r"PET_.*|TORCHELASTIC_.*|AIRFLOW_TORCH_(DATASET(S|_\w+)?|DATA_DIR|START_FROM)")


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
        work = f"{job.settings.folder}/{WORK}"
        selection: MirrorFilter | None = MirrorFilter(copy.is_saved, copy.is_restored, code_root)
        stack.enter_context(_mirror(job, work, copy.directory, note, selection))
        env = _rank_environment(job, node, scratch, _expose_package(scratch), os.environ)
        if (model := job.settings.start_from) and (job.script_reads_start_from or "://" not in model):
            env[START_FROM] = _fetch_model(job, model, scratch / "start")
        for name in (OUTPUT, CHECKPOINTS):
            if "://" in env[name]:
                selection = _all_but_library_models(job, scratch / name) if name == OUTPUT else None
                env[name] = str(stack.enter_context(_mirror(job, env[name], scratch / name, note, selection)))
        if job.stage:
            env[DATA_DIR] = str(scratch / "data")
            _stage(job, node, scratch / "data", should_stop, note)
        # Last taken and first given back, so that no GPU idles through a download or an upload.
        variables, descriptors = _take_gpus(job, node, stack, should_stop, note)
        env |= variables
        yield TorchrunSpec(
            _torchrun_command(job, node, python, env), env, job.program.directory, descriptors, str(code_root)
        )


@contextmanager
def bundle_file(bundle: bytes) -> Iterator[str]:
    """For an agent's parent: the bundle in a private folder."""
    with scratch_folder() as scratch:
        (scratch / "code.zip").write_bytes(bundle)
        yield str(scratch / "code.zip")


def _all_but_library_models(job: JobSpec, local: Path) -> MirrorFilter:
    """The library saves those straight to the store, so no script looks for them on the node."""
    output = locate(job.settings.output, job.storage)
    named = (one.location for one in output.files() if one.location.name in (MODEL_NAME, MODEL_INDEX_NAME))
    files: list[Location] = []
    for model in named:
        with suppress(DamagedDataError):  # a script's own file of that name
            files += files_of(model) if VERSION_KEY in read_metadata(model) else ()
    paths = {str(local / file.relative_to(output)) for file in files}
    return MirrorFilter(downloads=lambda path: path not in paths)


def _fetch_model(job: JobSpec, uri: str, folder: Path) -> str:
    file = locate(uri, job.storage)
    if file.is_local:
        return file.uri
    config = file.parent / CONFIG_NAME
    for one in [*files_of(file), *([config] if config.exists() else [])]:
        one.download(folder / one.name)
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

    rows = 0
    for name, uri in job.datasets.items():
        dataset = open_location(locate(uri, job.storage), job.table_versions.get(uri, {}))
        rows += stage_share(dataset, node.index, job.nnodes, target / name, check_stop)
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


def find_placeholders(args: list[str]) -> set[str]:
    """The names of the variables that the arguments ask for."""
    return {name for arg in args for name in _PLACEHOLDER.findall(arg)}


def _torchrun_command(job: JobSpec, node: NodeSpec, python: str, env: Mapping[str, str]) -> list[str]:
    options = {
        "nnodes": job.nnodes,
        "nproc-per-node": job.nproc_per_node,
        "max-restarts": job.max_restarts,
        "rdzv-backend": "airflow-torch",
        "rdzv-endpoint": node.rendezvous,
        "rdzv-id": f"{job.process_tag}-{job.settings.attempt}",
        "rdzv-conf": f"is_host={node.hosts_rendezvous}",
        # Otherwise torchrun advertises the host's name, which may not resolve.
        "local-addr": node.address,
    }
    return [
        *(python, "-m", "airflow_torch.node.torchrun"),
        *(f"--{name}={value}" for name, value in options.items()),
        # Without the "--", torchrun takes an argument such as --n for a short form of its own.
        *("--module", "--", RANK_MODULE, job.program.kind, job.program.target),
        *(_PLACEHOLDER.sub(lambda match: env.get(match[1], ""), arg) for arg in job.program.args),
    ]


def _rank_environment(
    job: JobSpec, node: NodeSpec, scratch: Path, package: Path, inherited: Mapping[str, str]
) -> dict[str, str]:
    interfaces = {"GLOO_SOCKET_IFNAME": node.interface, "NCCL_SOCKET_IFNAME": node.interface}
    defaults = dict(interfaces)
    if job.nproc_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"  # as torchrun would, but without its warning
    if job.world_size > 1:
        # Without these, each rank of a Lightning or Hugging Face Trainer may train a model of its own.
        defaults |= {"PL_TRAINER_DEVICES": str(job.nproc_per_node), "PL_TRAINER_NUM_NODES": str(job.nnodes)}
        if not job.gpus_per_node:
            defaults["ACCELERATE_USE_CPU"] = "true"
    env = {
        **defaults,
        **{name: value for name, value in inherited.items() if not _FOREIGN.fullmatch(name)},
        **(interfaces if job.nnodes == 1 else {}),  # the host's choice is meant for jobs that leave it
        **({} if job.gpus_per_node else {"CUDA_VISIBLE_DEVICES": ""}),  # other tasks may have leased them
        "TMPDIR": str(scratch / "tmp"),
        **job.program.env,
        "PYTHONUNBUFFERED": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(job.grace_period)),
        "AIRFLOW_TORCH_STATUS": str(scratch / "status"),
        "AIRFLOW_TORCH_GRACE_PERIOD": str(job.grace_period),
        SETTINGS: job.settings.to_json(),
        SNAPSHOT: json.dumps(job.table_versions),
        STORAGE: json.dumps(job.storage),
        OUTPUT: job.settings.output,
        CHECKPOINTS: job.settings.checkpoints,
        **{dataset_variable(name): uri for name, uri in job.datasets.items()},
        **({DATASETS: json.dumps(job.datasets)} if job.datasets.keys() - {UNNAMED} else {}),
    }
    code_roots = import_roots(Path(job.program.code)) if job.program.code else []
    roots = [str(package), *map(str, code_roots), *filter(None, [env.get("PYTHONPATH")])]
    return {**env, "PYTHONPATH": os.pathsep.join(roots)}
