"""`airflow-torch inspect`: describes a dataset from its manifest, without reading its rows."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.sources.open_dataset import open_dataset

REPORT_VERSION = 1

# A fitted vocabulary can hold millions of values; --json has them all.
_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxdict, _brief.maxlist, _brief.maxstring = 3, 8, 6, 200


def inspect(uri: str, *, as_json: bool) -> str:
    report = _describe(open_dataset(uri))
    return json.dumps(report, indent=2) if as_json else _as_text(report)


def _describe(dataset: Dataset) -> dict[str, Any]:
    manifest = dataset.manifest
    return {
        "version": REPORT_VERSION,
        "uri": dataset.uri,
        "format": manifest.kind,
        "fingerprint": manifest.fingerprint,
        "rows": dataset.rows,
        "shards": {split: len(shards) for split, shards in manifest.splits.items()},
        "parts": len(dataset.parts()),
        "bytes": {split: sum(shard.size for shard in shards) for split, shards in manifest.splits.items()},
        "schema": [{"name": column.name, "type": str(column.type)} for column in dataset.schema],
        "features": manifest.features,
        "details": manifest.details,
    }


def _as_text(report: Mapping[str, Any]) -> str:
    splits = [
        (split, f"{rows:,}", str(report["shards"][split]), decimal(report["bytes"][split]))
        for split, rows in report["rows"].items()
    ]
    tables: list[Sequence[Sequence[str]]] = [
        [(key, str(report[key])) for key in ("uri", "format", "fingerprint", "parts")],
        [("split", "rows", "shards", "size"), *splits],
        [("column", "type"), *((column["name"], column["type"]) for column in report["schema"])],
    ]
    for key, heading in (("features", ("feature", "fitted state")), ("details", ("made with", "value"))):
        if report[key]:
            tables.append([heading, *((name, _brief.repr(value)) for name, value in report[key].items())])
    return "\n\n".join(map(_table, tables))


def _table(rows: Sequence[Sequence[str]]) -> str:
    # Names come from the data: a control character in one must not reach the terminal.
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
