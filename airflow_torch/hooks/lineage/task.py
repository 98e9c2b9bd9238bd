"""Notes what a task reads and writes, and describes that once it has ended.

The provider asks in a forked process, in which a store's client may hang. So all reading is done before.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from airflow.sdk import Asset

    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.hooks.lineage.nodes import Node
    from airflow_torch.sources.listing import Source
    from airflow_torch.storage.credentials import Credentials

log = logging.getLogger(__name__)

MOST_SECONDS = 10.0


def is_enabled() -> bool:
    """Whether the provider is installed, and has somewhere to send its events."""
    try:
        from airflow.providers.openlineage import conf

        return not conf.is_disabled()
    except Exception:
        return False


class CarriedBy(NamedTuple):
    """An asset, and the result that it stands for in this task."""

    asset: Asset
    result: Mapping[str, Any] | None


class TaskLineage:
    """Noting costs nothing. A reference is an operator's result, a URI, an `Asset` or a `CarriedBy`."""

    def __init__(self) -> None:
        self.result: Mapping[str, Any] = {}  # once the task has succeeded
        self.inputs: list[Any] = []  # references
        self.outputs: list[Any] = []
        self.datasets: dict[str, Dataset] = {}  # those that the task has opened, by URI
        self.source: Source | None = None
        self.source_version: str | None = None
        self.keeps_rows = False  # whether the result has just the source's rows
        self.spark: tuple[Mapping[str, str], str | None] = ({}, None)  # its settings and its connection
        self.copy: str | None = None  # a file that holds the result too
        self.training: tuple[str, Mapping[str, Any]] | None = None  # the run folder, and datasets by name
        self._described: tuple[list[Node], list[Node]] | None = None

    @property
    def is_described(self) -> bool:
        return self._described is not None

    def describe(self, credentials: Callable[[], Credentials]) -> None:
        """In a thread, since a call to a silent store cannot be cut short."""
        from airflow_torch.hooks.lineage.describer import Describer

        self._described = [], []
        describer = Describer(self, credentials())
        thread = threading.Thread(target=describer.run, name="airflow-torch-lineage", daemon=True)
        thread.start()
        thread.join(MOST_SECONDS)
        if thread.is_alive():
            log.warning("The store has not told all of the task's lineage in %.0f s.", MOST_SECONDS)
        self._described = list(describer.inputs), list(describer.outputs)

    def for_provider(self) -> Any:
        from airflow_torch.hooks.lineage.facets import operator_lineage

        return operator_lineage(*self._described or ([], []))
