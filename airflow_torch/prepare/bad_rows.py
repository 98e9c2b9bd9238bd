"""`max_bad_rows`: sets aside the rows whose picture is broken, and names each by its path."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_torch.datasets.columns.fields import field_of, has_field
from airflow_torch.datasets.columns.lists import decoded, is_text
from airflow_torch.datasets.manifest import BAD_ROWS_NAME, FORMAT_VERSION
from airflow_torch.errors import DataError
from airflow_torch.prepare.encoding.apply import apply_features
from airflow_torch.prepare.encoding.fitted import FeatureConfig, Fitted, column_title
from airflow_torch.prepare.encoding.kinds.image import FittedImage
from airflow_torch.prepare.files import FileColumns
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

# The paths travel under names of their own, since prefetch_files may fill their column with bytes.
PATH_ALIAS = "__airflow_torch_path_{}"


class BadRow(NamedTuple):
    split: str
    row: int  # from 0, in the split that the features read
    file: str | None
    reason: str


def path_columns(
    features: Mapping[str, FeatureConfig], schema: pa.Schema, files: FileColumns | None = None
) -> dict[str, str]:
    """For each `Image` that has one: the column that it was fetched by, or the `path` beside it."""
    found: dict[str, str] = {}
    fetched_by = files.columns if files else {}
    for name, feature in features.items():
        if feature.kind == FittedImage.kind:
            parent, dot, _ = (column := feature.columns[0]).rpartition(".")
            for path in filter(None, [fetched_by.get(column), f"{parent}{dot}path", "path"]):
                if has_field(schema, path) and is_text(
                    decoded(pa.nulls(0, field_of(schema, path).type)).type
                ):
                    found.setdefault(name, path)
    return found


class RowEncoder:
    """Encodes one task's batches in order, without the bad rows, which it gathers."""

    def __init__(self, features: Mapping[str, Fitted], split: str, first_row: int, limit: int) -> None:
        self.bad_rows: list[BadRow] = []
        self._features = features
        self._split = split
        self._next_row = first_row
        self._limit = limit

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        images = {name: one for name, one in self._features.items() if isinstance(one, FittedImage)}
        kept: dict[int, tuple[Any, ...]] = {}
        rows = zip(*(image.check_each(name, batch) for name, image in images.items()), strict=True)
        for row, pictures in enumerate(rows):
            errors = {n: one for n, one in zip(images, pictures, strict=True) if isinstance(one, DataError)}
            if not errors:
                kept[row] = pictures
                continue
            name, error = next(iter(errors.items()))
            reason = f"{column_title(name, images[name].columns[0])}: {error}"
            self.bad_rows.append(BadRow(self._split, self._next_row + row, _path(batch, name, row), reason))
            check_bad_rows(self.bad_rows, self._limit)
        self._next_row += batch.num_rows
        if images and len(kept) < batch.num_rows:
            batch = batch.take(pa.array(list(kept), pa.int64()))
        ready = {
            name: pa.array([row[at] for row in kept.values()], pa.binary()) for at, name in enumerate(images)
        }
        return apply_features(self._features, batch, ready)


def check_bad_rows(bad_rows: list[BadRow], limit: int) -> None:
    if len(bad_rows) > limit:
        bad = bad_rows[limit]
        beyond = f", one more than the {limit:,} allowed" if limit else ""
        raise DataError(
            f"{bad.file or f'Row {bad.row:,} of {bad.split!r}'} is a bad row{beyond}. {bad.reason} "
            "With a higher max_bad_rows, prepare sets such rows aside."
        )


def check_splits_left(filled: set[str], bad_rows: list[BadRow]) -> None:
    if bad := next((bad for bad in bad_rows if bad.split not in filled), None):
        raise DataError(
            f"Every row of split {bad.split!r} is bad, such as {bad.file or 'the first'}. {bad.reason}"
        )


def record_bad_rows(bad_rows: list[BadRow], folder: Location) -> dict[str, Any]:
    """Returns what the manifest's details say of them."""
    if not bad_rows:
        return {}
    rows = [bad._asdict() for bad in bad_rows]
    (file := folder / BAD_ROWS_NAME).write_json({"version": FORMAT_VERSION, "rows": rows})
    log.warning("%s bad rows are left out, and listed in %s.", f"{len(rows):,}", file)
    return {"bad_rows": len(rows)}


def _path(batch: pa.RecordBatch, name: str, row: int) -> str | None:
    path = batch[alias][row].as_py() if (alias := PATH_ALIAS.format(name)) in batch.schema.names else None
    return without_secrets(path) if path else None


def without_secrets(path: str) -> str:
    """A URI's password and query may be secrets."""
    if "://" not in path:
        return path[:1000]
    scheme, _, rest = path.partition("?")[0].partition("://")
    host, slash, rest = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2] if ':' in host else host}{slash}{rest}"[:1000]
