"""The reports of the tasks that read a source: what they read, where its rows went, and the predictions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_torch.reports.dataset import DatasetReport, picture

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.spark.sources.row_balance import RowBalance


class SourceReport(DatasetReport):
    def show_source(self, described: Mapping[str, Any]) -> None:
        self._add(source=described)

    def show_rows(self, balance: RowBalance) -> None:
        changes = [{"reason": reason, "rows": rows} for reason, rows in balance.changes]
        self._add(rows={"in": balance.rows_in, "changes": changes, "out": balance.rows_out})


class PredictReport(SourceReport):
    def show_model(self, uri: str, asset: str | None, provenance: Mapping[str, Any]) -> None:
        """`provenance` is that of the model's record."""
        trained_by = provenance.get("airflow") or {}
        self._add(
            model={"uri": uri, "asset": asset, "saved_at": provenance.get("saved_at"), "by": trained_by}
        )

    def show_destination(self, uri: str) -> None:
        self._add(destination=uri)

    def _describe(self, dataset: Dataset) -> dict[str, Any]:
        from airflow_torch.spark.predict.config import predictions_uri

        details = dataset.manifest.details
        return super()._describe(dataset) | {
            "uri": predictions_uri(dataset),
            "outputs": [one | {"spread": picture(one.get("spread"))} for one in details.get("outputs", ())],
            **{
                figure: [
                    {"name": name, "rows": rows} for name, rows in details.get(figure, {}).items() if rows
                ]
                for figure in ("unseen", "non_finite")
            },
        }
