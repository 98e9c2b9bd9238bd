"""Nodes as the OpenLineage provider takes them."""

from collections.abc import Iterable
from typing import Any

from airflow.providers.openlineage import conf
from airflow.providers.openlineage.extractors import OperatorLineage
from airflow.providers.openlineage.utils.utils import translate_airflow_asset
from airflow.sdk import Asset
from openlineage.client.event_v2 import InputDataset, OutputDataset
from openlineage.client.facet_v2 import (
    dataset_type_dataset,
    dataset_version_dataset,
    input_statistics_input_dataset,
    output_statistics_output_dataset,
    schema_dataset,
    symlinks_dataset,
)

from airflow_torch.hooks.lineage.names import Name, location_name
from airflow_torch.hooks.lineage.nodes import Node
from airflow_torch.storage.location import Location


def asset_name(asset: Asset) -> Name:
    """With a URI, the name that other operators report it under."""
    if "://" not in asset.uri or asset.uri.startswith("asset://"):
        return Name(f"airflow://{conf.namespace()}", asset.name)
    if known := translate_airflow_asset(asset, None):
        return Name(known.namespace, known.name)
    return location_name(Location.parse(asset.uri.partition("?")[0]))


def operator_lineage(inputs: Iterable[Node], outputs: Iterable[Node]) -> OperatorLineage:
    read = input_statistics_input_dataset.InputStatisticsInputDatasetFacet
    written = output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet
    return OperatorLineage(
        inputs=[
            InputDataset(
                *node.name, facets=_facets(node), inputFacets=_figures("inputStatistics", read, node)
            )
            for node in _unique(inputs)
        ],
        outputs=[
            OutputDataset(
                *node.name, facets=_facets(node), outputFacets=_figures("outputStatistics", written, node)
            )
            for node in _unique(outputs)
        ],
    )


def _unique(nodes: Iterable[Node]) -> list[Node]:
    """An asset without a version gives way to the data that has its name."""
    found = {(node.name, node.version): node for node in nodes}
    versioned = {name for name, version in found if version}
    return [node for node in found.values() if node.version or node.name not in versioned]


def _facets(node: Node) -> dict[str, Any]:
    fields = [schema_dataset.SchemaDatasetFacetFields(*column) for column in node.columns.items()]
    links = [symlinks_dataset.Identifier(*node.folder, "LOCATION")] if node.folder else []
    facets = {
        "datasetType": node.kind and dataset_type_dataset.DatasetTypeDatasetFacet(node.kind),
        "schema": fields and schema_dataset.SchemaDatasetFacet(fields),
        "symlinks": links and symlinks_dataset.SymlinksDatasetFacet(links),
        "version": node.version and dataset_version_dataset.DatasetVersionDatasetFacet(node.version),
    }
    return {key: facet for key, facet in facets.items() if facet}


def _figures(key: str, facet: type, node: Node) -> dict[str, Any]:
    is_known = node.rows is not None or node.size is not None
    return {key: facet(rowCount=node.rows, size=node.size, fileCount=node.files)} if is_known else {}
