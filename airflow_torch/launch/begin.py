"""Begins a try: finds its run folder, and decides between the DAG's copy of the code and the stored one."""

import logging
import os
from dataclasses import replace
from typing import Any

from airflow_torch.contracts.job import Program
from airflow_torch.launch import snapshot
from airflow_torch.launch.folders import Tries, Try, begin_try
from airflow_torch.launch.inputs import CONFIG_SUFFIXES, code_digests, imported_files
from airflow_torch.launch.program import Work
from airflow_torch.launch.request import Request
from airflow_torch.shipping.bundle import extended
from airflow_torch.storage.checksums import file_checksum
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


def begin(
    work: Work, request: Request, workspace: Location, task: Location, tries: Tries | None, key: str
) -> tuple[Try, Program, bytes]:
    """Also returns the program as the agents get it, and its bundle. `key` seals the snapshot."""
    program = work.program
    if request.on_spark:
        listing = snapshot.listing_for_other_hosts(program)
    else:
        listing = snapshot.listing_for_this_host(program, workspace)
    bundle = snapshot.take_snapshot(program, listing, work.files)
    inputs, code = named_inputs(work, listing)
    this = begin_try(
        task,
        inputs,
        request.grace_period,
        tries,
        code=code,
        resume=request.resume,
        pins=work.pins,
    )
    if this.runs_stored_code:
        stored = snapshot.load_snapshot(this.run, key)
        if changed := snapshot.changed_files(stored, bundle):
            log.warning(
                "The DAG's copy of the code has changed (%s). This retry runs the snapshot that wrote its "
                "checkpoints. To run the new code, clear the task.",
                ", ".join(changed[:10]),
            )
            program, bundle = _with_stored_configs(program, changed), extended(stored, work.retry_files)
    else:
        snapshot.store_snapshot(this.run, bundle, key)
    copied, linked = (list(map(str, paths)) for paths in (listing.copied, listing.linked))
    return this, replace(program, is_on_its_host=not request.on_spark, copied=copied, linked=linked), bundle


def named_inputs(work: Work, listing: snapshot.Listing) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that no snapshot holds, and those that one does."""
    files = [*listing.packed, *listing.copied]
    inputs, code, held = dict(work.inputs), {**work.code, **code_digests(work.program, files)}, set(files)
    for name, file in imported_files(work.program, work.imports).items():
        (code if file in held else inputs)[f"module {name}"] = file_checksum(file)
    return inputs, code


def _with_stored_configs(program: Program, changed: list[str]) -> Program:
    """An argument that names a changed configuration by its full path now names the snapshot's."""
    args = program.args
    for file in (program.base / name for name in changed if name.endswith(CONFIG_SUFFIXES)):
        relative = os.path.relpath(file, program.directory)
        args = [arg.replace(str(file), relative) for arg in args]
    return replace(program, args=args)
