"""Begins an attempt: finds its run folder, and chooses the DAG's copy of the code or the stored one."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from airflow_torch.launch import code_snapshot
from airflow_torch.launch.code_files import (
    CONFIG_SUFFIXES,
    imported_files,
    input_files,
    local_import_roots,
    main_file,
    named_configs,
)
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.launch.program import PackagedProgram
from airflow_torch.launch.resume import TryCount, begin_attempt
from airflow_torch.node.job import Program
from airflow_torch.node.workdir import OUTSIDE
from airflow_torch.packaging.bundle import add_files
from airflow_torch.storage.hashing import file_checksum
from airflow_torch.storage.location import Location
from airflow_torch.workspace.runs import TrainingAttempt

log = logging.getLogger(__name__)


class PreparedAttempt(NamedTuple):
    attempt: TrainingAttempt
    program: Program  # as the agents get it
    bundle: bytes
    program_source: str  # its sources, arguments and environment, to search in


@dataclass(frozen=True)
class NamedInputs:
    """What a checkpoint belongs to, by name."""

    not_in_snapshot: dict[str, Any]  # the inputs that the code snapshot does not hold
    in_snapshot: dict[str, Any]
    files: set[Path]  # those among the inputs
    external_files: list[Path]  # the files beyond the program's folder that the snapshot holds
    program_source: str  # its sources, arguments and environment, to search in


class ProgramSnapshot(NamedTuple):
    """The DAG's copy of the code, as it is now."""

    program: Program
    listing: code_snapshot.CodeListing
    inputs: NamedInputs
    bundle: bytes


def snapshot_program(packaged: PackagedProgram, is_on_worker: bool, workspace: Location) -> ProgramSnapshot:
    program = replace(packaged.program, is_on_worker=is_on_worker)
    if is_on_worker:
        listing = code_snapshot.listing_for_this_host(program, workspace)
    else:
        listing = code_snapshot.listing_for_other_hosts(program)
    inputs = named_inputs(replace(packaged, program=program), listing)
    external_files = {f"{OUTSIDE}{file}": file.read_bytes() for file in inputs.external_files}
    bundle = code_snapshot.take_snapshot(program, listing, packaged.files | external_files)
    return ProgramSnapshot(program, listing, inputs, bundle)


def prepare_attempt(
    packaged: PackagedProgram,
    snapshot: ProgramSnapshot,
    config: LaunchConfig,
    task_folder: Location,
    tries: TryCount | None,
    key: str,
) -> PreparedAttempt:
    """`key` encrypts the code snapshot."""
    program, listing, inputs, bundle = snapshot
    attempt = begin_attempt(
        task_folder,
        inputs.not_in_snapshot,
        config.grace_period,
        tries,
        code=inputs.in_snapshot,
        resume=config.resume,
        input_versions=packaged.input_versions,
    )
    if attempt.runs_stored_code:
        stored = code_snapshot.load_snapshot(attempt.run_folder, key)
        changed = [name.removeprefix(OUTSIDE) for name in code_snapshot.changed_files(stored, bundle)]
        # A function's own files, and those that are gone, are not on the disk.
        paths = {name: program.base / name for name in changed}
        if listed := [name for name, path in paths.items() if path in inputs.files or not path.exists()]:
            log.warning(
                "The DAG's copy of the code has changed (%s). This retry runs the snapshot that wrote its "
                "checkpoints. To run the new code, clear the task.",
                ", ".join(listed[:10]),
            )
        if changed:
            program, bundle = _with_stored_configs(program, changed), add_files(stored, packaged.retry_files)
    else:
        code_snapshot.store_snapshot(attempt.run_folder, bundle, key)
    copied, linked = (list(map(str, paths)) for paths in (listing.copied, listing.linked))
    return PreparedAttempt(
        attempt, replace(program, copied=copied, linked=linked), bundle, inputs.program_source
    )


def named_inputs(packaged: PackagedProgram, listing: code_snapshot.CodeListing) -> NamedInputs:
    program, main = packaged.program, main_file(packaged.program)
    modules = imported_files(program, packaged.imports)
    configs, roots = named_configs(program), local_import_roots(program)
    sources = [file.read_bytes() for file in [main, *modules.values(), *configs] if file]
    texts = (content.decode(errors="replace") for content in [*sources, *packaged.files.values()])
    program_source = "\0".join(["", *program.args, *program.env.values(), *texts, ""])
    near = [
        file
        for name, file in modules.items()
        if any(file.is_relative_to(root / name.split(".")[0]) or file.parent == root for root in roots)
    ]
    beyond = {file for file in [*near, *configs] if not any(map(file.is_relative_to, program.folders))}
    external_files = sorted(beyond) if program.is_on_worker else []
    counted = input_files(program, [*listing.packed, *listing.copied], program_source)
    files = {f"code/{os.path.relpath(file, program.directory)}": file for file in [*counted, *configs]}
    files |= {f"module {name}": file for name, file in modules.items()} | ({"script": main} if main else {})
    not_in_snapshot, in_snapshot = dict(packaged.inputs), dict(packaged.code)
    held = {*listing.packed, *external_files}
    for name, file in files.items():
        (in_snapshot if file in held else not_in_snapshot)[name] = file_checksum(file)
    if main is None and program.kind == "module":
        in_snapshot["script"] = program.target
    return NamedInputs(not_in_snapshot, in_snapshot, set(files.values()), external_files, program_source)


def _with_stored_configs(program: Program, changed: list[str]) -> Program:
    """An argument that names a changed configuration by its full path now names the snapshot's."""
    args = program.args
    for file in (program.base / name for name in changed if name.endswith(CONFIG_SUFFIXES)):
        relative = os.path.relpath(file, program.directory)
        args = [arg.replace(str(file), relative) for arg in args]
    return replace(program, args=args)
