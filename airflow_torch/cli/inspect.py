"""`airflow-torch inspect`: describes a dataset or a model, without reading rows or running code."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.model_record import FUNCTIONS, ModelRecord
from airflow_torch.sources.open_dataset import open_dataset
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import files_of, find_model, is_index, model_in

REPORT_VERSION = 1

# A fitted vocabulary can hold millions of values; --json has them all.
_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxdict, _brief.maxlist, _brief.maxstring = 3, 8, 6, 200
# These are for programs: base64, and the figures of each part.
_ONLY_IN_JSON = {("details", "input_schema"), ("details", "profile")}


def inspect(uri: str, *, as_json: bool, as_code: bool = False) -> str:
    if model := _model_at(Location.parse(uri)):
        record = ModelRecord.read_beside(model)
        if as_code:
            return _code_as_text(record)
        report = _describe_model(model, record)
        return json.dumps(report, indent=2) if as_json else _model_as_text(report)
    if as_code:
        raise ConfigurationError(f"--code is for a model, and there is none at {Location.parse(uri)}.")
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
        if shown := {name: value for name, value in report[key].items() if (key, name) not in _ONLY_IN_JSON}:
            tables.append([heading, *((name, _brief.repr(value)) for name, value in shown.items())])
    return "\n\n".join(map(_table, tables))


def _model_at(place: Location) -> Location | None:
    if place.name.endswith(".safetensors") or is_index(place):
        return find_model("URI", place.uri, Location.parse)
    return model_in(place) if place.is_folder() else None


def _describe_model(model: Location, record: ModelRecord) -> dict[str, Any]:
    inputs = ModelInputs.read_beside(model) or ModelInputs()
    return {
        "version": REPORT_VERSION,
        "uri": model.uri,
        "bytes": sum(file.size() for file in files_of(model)),
        "functions": {
            role: {"name": one.name, "digest": one.digest, "gaps": one.gaps(role)}
            for role, one in record.functions.items()
        },
        "files": record.files,
        "features": inputs.features,
        "provenance": record.provenance,
    }


def _model_as_text(report: Mapping[str, Any]) -> str:
    functions, provenance = report["functions"], dict(report["provenance"])
    head = [("model", report["uri"]), ("size", decimal(report["bytes"]))]
    head += [(role, functions[role]["name"] if role in functions else "not stored") for role in FUNCTIONS]
    head += [("warning", gap) for one in functions.values() for gap in one["gaps"]]
    sections = [("dataset", one) for one in provenance.pop("datasets", ())]
    sections += [(key, provenance.pop(key)) for key, one in list(provenance.items()) if isinstance(one, dict)]
    tables = [head + _rows(provenance), *([(title, ""), *_rows(one, "  ")] for title, one in sections if one)]
    if features := report["features"]:
        tables.append(
            [("feature", "fitted state"), *((name, _brief.repr(one)) for name, one in features.items())]
        )
    return "\n\n".join(map(_table, tables))


def _rows(values: Mapping[str, Any], indent: str = "") -> list[tuple[str, str]]:
    shown = {name: value for name, value in values.items() if value not in (None, [])}
    return [(indent + name, one if isinstance(one, str) else json.dumps(one)) for name, one in shown.items()]


def _code_as_text(record: ModelRecord) -> str:
    lines = []
    for role, stored in record.functions.items():
        lines += [f"# {role}: {stored.name}", *(f"# {gap}" for gap in stored.gaps(role))]
        values = [("the function", stored.function), *stored.kwargs.items()]
        values += [pair for scope in stored.scopes for pair in scope.items()]
        lines += [f"# {name}: {json.dumps(value)[:300]}" for name, value in values]
        for number, one in enumerate(stored.definitions):
            lines += ["", f"# definition {number}, from {one['file']}", *one["source"].split("\n")]
        lines.append("")
    return "\n".join(line if line.isprintable() else repr(line) for line in lines) or "It stores no code."


def _table(rows: Sequence[Sequence[str]]) -> str:
    # Names come from the data: a control character in one must not reach the terminal.
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
