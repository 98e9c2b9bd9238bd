"""Turns a task's notes into nodes. Whatever cannot be described is left out, with a warning."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from airflow.sdk import Asset

from airflow_torch.datasets.manifest import Manifest
from airflow_torch.hooks.lineage.facets import asset_name
from airflow_torch.hooks.lineage.names import source_name
from airflow_torch.hooks.lineage.nodes import (
    Node,
    describe_dataset,
    describe_files,
    describe_location,
    optional,
)
from airflow_torch.hooks.lineage.sql import catalog_tables, database_tables
from airflow_torch.hooks.lineage.task import CarriedBy, TaskLineage
from airflow_torch.settings.arguments import is_unset
from airflow_torch.sources.listing import Source
from airflow_torch.sources.open_dataset import dataset_uri, open_location
from airflow_torch.storage.credentials import Credentials, locate
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.runs import LatestAttempt


class Describer:
    """`inputs` and `outputs` grow as it runs, so a slow store loses only the rest."""

    def __init__(self, notes: TaskLineage, credentials: Credentials) -> None:
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self._notes = notes
        self._credentials = credentials
        self._describe_location = cache(describe_location)

    def run(self) -> None:
        notes = self._notes
        with stop_retrying_when(lambda: True):
            for references, nodes in ((notes.outputs, self.outputs), (notes.inputs, self.inputs)):
                for reference in references:
                    with optional("an input or an output"):
                        nodes += self._describe(reference)
            with optional("the copy of its result"):
                self._add_copy()
            with optional("its source"):
                self.inputs += self._describe_source(notes.source) if notes.source else []
            with optional("its datasets"):
                self._add_datasets()

    def _locate(self, uri: str | os.PathLike[str]) -> Location:
        return locate(uri, self._credentials)

    def _describe(self, reference: Any) -> list[Node]:
        if isinstance(reference, CarriedBy):
            version = next((node.version for node in self._describe(reference.result)), None)
            name = asset_name(reference.asset)
            # An asset with a URI may stand for other data, whose versions are not ours.
            return [Node(name, version=version if name.namespace.startswith("airflow://") else None)]
        if isinstance(reference, Asset):
            return self._describe(CarriedBy(reference, None))
        if isinstance(reference, Mapping):  # predictions name their model too
            keys = ("uri",) if "fingerprint" in reference else ("model_uri", "output_uri", "uri")
            reference = next(filter(None, map(reference.get, keys)), None)
        if is_unset(reference) or not isinstance(reference, str | os.PathLike):
            return []
        return [self._describe_location(self._locate(reference))]

    def _add_copy(self) -> None:
        if (file := self._notes.copy) and self.outputs:
            name = source_name(self._locate(file).parent)
            self.outputs.append(replace(self.outputs[0], name=name, folder=None, size=None, files=None))

    def _describe_source(self, source: Source) -> list[Node]:
        notes, result = self._notes, self.outputs[0] if self.outputs else None
        details = Manifest.read(self._locate(result.version)).details if result and result.version else {}
        if source.listings:
            nodes = describe_files(source, details)
        else:
            query = source.sql or f"SELECT * FROM {source.table}"
            names = database_tables(source.jdbc) if source.jdbc else catalog_tables(query, *notes.spark)
            nodes = [Node(name, "TABLE") for name in names]
        for node in nodes:
            node.version = node.version or notes.source_version
        # A query's columns and rows are not those of its tables.
        if result and len(nodes) == 1 and not (source.sql or source.jdbc.get("dbtable", "").startswith("(")):
            nodes[0].columns = nodes[0].columns or details.get("source_columns", {})
            if notes.keeps_rows and nodes[0].rows is None and result.rows is not None:
                nodes[0].rows = result.rows + details.get("unmatched_rows", 0)
        return nodes

    def _add_datasets(self) -> None:
        notes = self._notes
        if notes.training is None:
            self.inputs += map(describe_dataset, notes.datasets.values())
            return
        # A task that was woken, or has attached to a job, has opened nothing. The attempt has the versions.
        run_folder, references = notes.training
        attempt = LatestAttempt.read(self._locate(run_folder).parent)
        versions = (attempt and attempt.input_versions) or {}
        self.inputs += self._describe(versions.get("start_from"))
        for name, reference in references.items():
            uri, table_version = versions.get(f"dataset {name}".strip()) or (dataset_uri(reference), {})
            location = self._locate(uri)
            dataset = notes.datasets.get(location.uri) or open_location(location, table_version)
            self.inputs.append(describe_dataset(dataset))
