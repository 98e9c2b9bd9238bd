"""Turns a task's arguments into the inputs that a checkpoint belongs to, and into a job for its launcher."""

import re
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from airflow_torch.datasets.copying import fill_split_folders
from airflow_torch.inference.model_inputs import check_warm_start
from airflow_torch.launch.attempt import PreparedAttempt
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.launcher import LaunchRequest
from airflow_torch.launch.program import PackagedProgram, check_reads_tables, env_inputs
from airflow_torch.launch.provenance import describe_job, known_secrets, task_provenance
from airflow_torch.launch.task import AirflowTask
from airflow_torch.masking import secrets_in_options
from airflow_torch.node.job import JobSpec
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.environment import DATASET, START_FROM, UNNAMED, RunSettings
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import JOB_FOLDER
from airflow_torch.workspace.model_files import find_model
from airflow_torch.workspace.usage import describe_for_job

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset

# For a job on other hosts that is to end with its task: without a heartbeat for so long, that is dead.
_ATTACHED_ORPHAN_SECONDS = 20.0


@dataclass(frozen=True)
class TrainingInputs:
    """The operator's arguments beside the program and the `LaunchConfig`."""

    datasets: dict[str, Any]  # from `name_datasets`
    start_from: Any
    env_template: Any = field(repr=False)  # `env` as it was written
    parameters: dict[str, str]  # its settings and arguments by name, without secrets


def add_inputs(
    packaged: PackagedProgram,
    inputs: TrainingInputs,
    datasets: dict[str, "Dataset"],
    config: LaunchConfig,
    task: AirflowTask,
) -> PackagedProgram:
    """Beside the program's own, the other things that a checkpoint belongs to."""
    model = inputs.start_from
    uri = None if is_unset(model) else find_model("start_from", model, task.locate).uri
    packaged = packaged.with_input("start_from", uri, version=uri)
    if UNNAMED not in datasets:  # so that one more dataset is a change too
        packaged = packaged.with_input("dataset", list(datasets) or None)
    for name, dataset in datasets.items():
        version = [dataset.uri, dataset.table_version] if dataset.table_version else None
        if version:
            packaged = packaged.with_input(_input_name("the table", name), str(inputs.datasets[name]))
        packaged = packaged.with_input(
            _input_name("dataset", name),
            dataset.manifest.fingerprint,
            version=version,
            may_change=bool(version),
        )
    env = env_inputs(inputs.env_template, packaged.program.env, task.mask)
    return replace(packaged, inputs={"strategy": config.strategy, **packaged.inputs, **env})


def _input_name(kind: str, dataset: str) -> str:
    return kind if dataset == UNNAMED else f"{kind} {dataset}"


def request_digest(config: LaunchConfig, task: AirflowTask) -> str:
    """Of all that a running job cannot take up any more."""
    kind, settings = config.launcher
    fixed = config.model_dump(exclude={"launcher", "deferrable", "tensorboard", "resume"})
    return digest([kind.name, repr(task.mask(getattr(settings, "__dict__", None))), fixed])


def build_request(
    prepared: PreparedAttempt,
    packaged: PackagedProgram,
    datasets: dict[str, "Dataset"],
    parameters: dict[str, str],
    config: LaunchConfig,
    task: AirflowTask,
    events: Location | None,
) -> tuple[LaunchRequest, JobRecord]:
    """`events` is a folder for them, if not the job's own in the workspace."""
    attempt, (kind, settings) = prepared.attempt, config.launcher
    # A retry keeps the version of a table that its first attempt had.
    datasets = dict(datasets)
    for name in datasets:
        key = _input_name("dataset", name)
        if (kept := attempt.input_versions[key]) != packaged.input_versions[key]:
            datasets[name] = task.open_dataset(*kept)
        if datasets[name].table_version:
            check_reads_tables(prepared.program_source, name)
        elif DATASET in prepared.program_source:  # it may read a split's folder itself
            fill_split_folders(datasets[name])
    if start_from := attempt.input_versions["start_from"]:
        model = find_model("start_from", start_from, task.locate)
        for dataset in datasets.values():
            check_warm_start(model, dataset.manifest)

    job = _build_job(prepared, datasets, packaged.secrets, config, task)
    job = replace(job, events=(events or attempt.folder / JOB_FOLDER).uri)
    ids = {"dag": task.dag_id, "run": task.run_id, "task": task.task_id, "map_index": task.map_index}
    inputs = [dataset.folder for dataset in datasets.values()]
    first = next(iter(datasets.values()), None)
    request = LaunchRequest(
        job, prepared.bundle, settings, ids, inputs, config.slot_timeout, task.supervisor_pid, task.check_stop
    )
    record = JobRecord(
        launcher=kind.name,
        handle=kind.new_handle(_new_job_name(task.task_id), settings),
        request=request_digest(config, task),
        submitted=time.time(),
        nnodes=job.nnodes,
        world_size=job.world_size,
        grace_period=job.grace_period,
        orphan_timeout=job.orphan_timeout,
        slot_timeout=config.slot_timeout,
        program=job.program.target,
        is_function=job.program.kind == "function",
        must_load_start_from=bool(start_from) and not job.script_reads_start_from,
        prepared_dataset=first.uri if first and first.manifest.features else None,
        marks=describe_for_job(config.orphan_timeout + job.grace_period) if kind.is_detached else [],
        gpus_per_node=job.gpus_per_node,
        description=describe_job(job, parameters),
    )
    return request, record


def _new_job_name(task_id: str) -> str:
    """One that any back end takes, and that no other job has had."""
    words = re.findall(r"[a-z0-9]+", task_id.lower()[:24])
    return "-".join(["torch", *words, uuid.uuid4().hex[:12]])


def _build_job(
    prepared: PreparedAttempt,
    datasets: dict[str, "Dataset"],
    secrets: list[str],
    config: LaunchConfig,
    task: AirflowTask,
) -> JobSpec:
    attempt, program, storage, kind = (
        prepared.attempt,
        prepared.program,
        task.credentials(),
        config.launcher.kind,
    )
    settings = RunSettings(
        folder=attempt.run_folder.uri,
        output=attempt.output.uri,
        checkpoints=attempt.checkpoints.uri,
        attempt=attempt.number,
        use_gpus=config.gpus_per_node > 0,
        start_from=attempt.input_versions["start_from"],
        strategy=config.strategy,
        collect_stats=config.collect_stats,
        provenance=task_provenance(prepared, datasets, task),
        secrets=known_secrets(prepared, secrets, task),
    )
    orphan_timeout = config.orphan_timeout if kind.is_detached else _ATTACHED_ORPHAN_SECONDS
    return JobSpec(
        name=f"{task.dag_id}.{task.task_id}",
        process_tag=attempt.process_tag,
        try_folder=attempt.folder.uri,
        settings=settings,
        program=replace(program, env=dict.fromkeys(task.hidden_variables, "") | program.env),
        datasets={name: dataset.uri for name, dataset in datasets.items()},
        table_versions={one.uri: one.table_version for one in datasets.values() if one.table_version},
        stage=config.stage,
        script_reads_start_from=START_FROM in prepared.program_source,
        storage=storage,
        secrets=[
            *task.secrets_in_env_and_args(program.env, program.args),
            *secrets,
            *secrets_in_options(storage),
        ],
        nnodes=config.nnodes,
        nproc_per_node=config.nproc_per_node,
        gpus_per_node=config.gpus_per_node,
        min_gpu_memory=config.min_gpu_memory,
        max_restarts=config.max_restarts,
        grace_period=config.grace_period,
        hang_timeout=config.hang_timeout,
        orphan_timeout=None if kind.runs_on_worker else orphan_timeout,
    )
