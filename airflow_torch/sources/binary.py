"""A row for each file, in the columns of Spark's binaryFile source, for files that Spark cannot open."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

import pyarrow as pa

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.file_reader import FileReader, ReadRequest
from airflow_torch.sources.pieces import Piece
from airflow_torch.storage.directories import modified_time

LARGEST_FILE = 1 << 30

_TIME = pa.timestamp("us", "UTC")
_SCHEMA = pa.schema({"path": "string", "modificationTime": _TIME, "length": "int64", "content": "binary"})


def open_binary_reader(request: ReadRequest) -> FileReader:
    options = request.options
    unused = sorted(options.keys() - {"recursivefilelookup", "pathglobfilter"})
    if unused or request.schema is not None:
        raise ConfigurationError(
            f"{unused[0] if unused else 'source_schema'} has no effect on files such as "
            f"{request.files[0].file}. Choose the files with a glob, and the columns in refine."
        )
    globs = _expand_braces(options.get("pathglobfilter", "*"))
    files = [piece for piece in request.files if any(fnmatchcase(piece.file.name, glob) for glob in globs)]
    if large := next((piece for piece in files if piece.size > LARGEST_FILE), None):
        raise DataError(
            f"A binary file becomes one row, so it may have {LARGEST_FILE >> 30} GiB, and {large.file} has "
            f"{large.size:,} bytes. Leave it out with a glob."
        )
    request.report.rows["binaryFile"] = len(files)
    has_partitions = options.get("recursivefilelookup", "").lower() != "true"
    return FileReader(_SCHEMA, _read_row, {piece.file: 1 for piece in files}, has_partitions)


def _expand_braces(glob: str) -> list[str]:
    """Hadoop's globs know {jpg,png}."""
    if not (found := re.search(r"\{([^{}]*)\}", glob)):
        return [glob]
    return [one for word in found[1].split(",") for one in _expand_braces(glob.replace(found[0], word, 1))]


def _read_row(piece: Piece) -> Iterator[list[pa.Array]]:
    with piece.open() as stream:
        content = stream.read()
    # A remote store may not say.
    modified = int(modified_time(piece.file) * 1e3) * 1000 if piece.file.is_local else None
    yield pa.record_batch([[piece.spark_path], [modified], [len(content)], [content]], schema=_SCHEMA).columns
