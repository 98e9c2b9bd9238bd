"""Cuts a piece of a CSV or JSON file into records, on an executor. Spark parses them."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.spark.sources.pieces import Piece
from airflow_torch.spark.sources.text import is_on
from airflow_torch.storage.location import Location

_CHUNK_BYTES = 4 << 20
_LONGEST_DOCUMENT = 1 << 30
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd"}
_HADOOP_CODECS = (".lz4", ".snappy", ".deflate")
_LINE_END = re.compile(r"\r\n|\r|\n")
_BLANKS = " \t\r\n"


@dataclass(frozen=True)
class TextFormat:
    format: str
    options: Mapping[str, str]

    @property
    def has_header(self) -> bool:
        return self.format == "csv" and is_on(self.options, "header")

    def check(self, files: Iterable[Piece]) -> None:
        cure = "Convert the source to Parquet, or copy it to HDFS or a shared disk."
        if packed := next((piece.file for piece in files if piece.file.name.endswith(_HADOOP_CODECS)), None):
            raise ConfigurationError(
                f"From this store only gzip, bzip2 and zstd unpack, not {packed}. {cure}"
            )
        if not _LINE_END.fullmatch(self.options.get("linesep", "\n")):
            raise ConfigurationError(f"From this store, lineSep can only be a line break. {cure}")
        if self.format == "csv" and is_on(self.options, "multiline") and len(self._separator) != 1:
            raise ConfigurationError(f"From this store, multiLine needs a sep of one character. {cure}")

    def can_cut(self, file: Location) -> bool:
        return not (_codec(file) or is_on(self.options, "multiline")) and self._encoding == "utf-8-sig"

    def records(self, piece: Piece) -> Iterator[list[str]]:
        """Some at a time, without blank lines and comments. A header is a record too."""
        comment = self.options.get("comment", "") if self.format == "csv" else ""
        try:
            with piece.open() as stream:
                for records in self._cut(piece, stream):
                    yield [r for r in records if r.strip(_BLANKS) and not (comment and r.startswith(comment))]
        except (UnicodeError, LookupError, csv.Error, OSError) as error:
            if isinstance(error, AirflowTorchError) or getattr(error, "errno", None):
                raise
            raise DataError(
                f"{piece.file} cannot be read as text: {error}. Restore it, or name its encoding in options."
            ) from error

    @property
    def _encoding(self) -> str:
        name = self.options.get("encoding") or self.options.get("charset") or "utf-8"
        return "utf-8-sig" if name.lower() in ("utf-8", "utf8") else name

    @property
    def _separator(self) -> str:
        return self.options.get("sep", self.options.get("delimiter", ",")).replace("\\t", "\t")

    def _cut(self, piece: Piece, stream: BinaryIO) -> Iterator[list[str]]:
        if piece.count > 1:
            yield from map(_LINE_END.split, _chunks_in(stream, piece.share(piece.size)))
            return
        source: Any = pa.input_stream(stream, _codec(piece.file), _CHUNK_BYTES)
        text = io.TextIOWrapper(source, self._encoding, newline="")
        if not is_on(self.options, "multiline"):
            while chunk := text.read(_CHUNK_BYTES):
                yield _LINE_END.split(chunk + text.readline())
        elif self.format == "csv":
            yield from self._quoted_records(text)
        else:
            yield [_document(piece.file, text)]

    def _quoted_records(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Python's parser tells which lines belong together."""
        taken: list[str] = []
        comment = self.options.get("comment")

        def feed() -> Iterator[str]:
            for line in lines:
                if taken or not (comment and line.startswith(comment)):
                    taken.append(line)
                    yield line

        quote, escape = self.options.get("quote", '"') or None, self.options.get("escape") or None
        csv.field_size_limit(sys.maxsize)
        records, size = [], 0
        for _ in csv.reader(
            feed(), delimiter=self._separator, quotechar=quote, escapechar=None if escape == quote else escape
        ):
            records.append("".join(taken).rstrip("\r\n"))
            taken.clear()
            if (size := size + len(records[-1])) > _CHUNK_BYTES:
                yield records
                records, size = [], 0
        yield records


def _codec(file: Location) -> str | None:
    return _CODECS.get(file.name.rpartition(".")[2])


def _chunks_in(stream: BinaryIO, extent: range) -> Iterator[str]:
    """The lines that begin inside this range of bytes."""
    if extent.start:
        stream.seek(extent.start - 1)
        stream.readline()
    while (start := stream.tell()) < extent.stop:
        chunk = stream.read(min(_CHUNK_BYTES, extent.stop - start))
        yield (chunk if chunk.endswith(b"\n") else chunk + stream.readline()).decode(
            "utf-8" if start else "utf-8-sig"
        )


def _document(file: Location, text: io.TextIOWrapper) -> str:
    chunks = []
    while chunk := text.read(_CHUNK_BYTES):
        chunks.append(chunk)
        if len(chunks) * _CHUNK_BYTES > _LONGEST_DOCUMENT:
            raise DataError(f"{file} is one JSON document of over 1 GiB. Write one record to a line.")
    return "".join(chunks)
