"""`Image`: a picture's encoded bytes, checked and perhaps shrunk. Whoever loads them decodes them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import pyarrow as pa

from airflow_torch.datasets.columns.fields import values_of
from airflow_torch.datasets.columns.images import IMAGE_SIZE_KEY, check_and_shrink, libraries
from airflow_torch.datasets.columns.lists import decoded, is_text
from airflow_torch.datasets.columns.packing import is_binary
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.encoding.fitted import ColumnFitter, Fitted, column_errors, column_title
from airflow_torch.prepare.encoding.row_errors import RowError
from airflow_torch.settings.arguments import as_int

MAX_SIZE = 8192


class BrokenPictureError(RowError):
    pass


class ImageFitter(ColumnFitter):
    needs_rows = False

    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        super().__init__(title, options, empty)
        _as_bytes(empty)
        libraries()


@dataclass(frozen=True)
class FittedImage(Fitted):
    kind = "image"
    option_checks: ClassVar = {"size": partial(as_int, minimum=1, maximum=MAX_SIZE)}
    fitter = ImageFitter

    size: int

    @classmethod
    def fit(cls, fitters: list[ImageFitter], columns: list[str], earlier: Self | None) -> Self:
        return cls(columns, fitters[0].options["size"])

    @property
    def field_metadata(self) -> dict[bytes, bytes]:
        return {IMAGE_SIZE_KEY: str(self.size).encode()}

    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        pictures = []
        for row, picture in enumerate(self.check_each(name, batch)):
            if isinstance(picture, DataError):
                raise BrokenPictureError(f"{column_title(name, self.columns[0])}: {picture}", row)
            pictures.append(picture)
        return pa.array(pictures, pa.binary())

    def check_each(self, name: str, batch: pa.RecordBatch) -> Iterator[bytes | DataError]:
        """What to store for each row, or what is wrong with it."""
        with column_errors(name, self.columns[0]):
            contents = _as_bytes(values_of(batch, self.columns[0]))
        for content in contents:
            try:
                yield check_and_shrink(content.as_py(), self.size)
            except DataError as error:
                yield error


def _as_bytes(values: pa.Array) -> pa.Array:
    values = decoded(values)
    if not is_binary(values.type) and not pa.types.is_null(values.type):
        cure = (
            "If it holds paths, name it in prefetch_files"
            if is_text(values.type)
            else "For pixels, use Column"
        )
        raise ConfigurationError(
            f"Image needs the bytes of a picture's file, and found {values.type}. {cure}."
        )
    return values
