"""Decompresses gzip, bzip2, zip and zstd. The first bytes tell which it is, since names are often wrong."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO

import pyarrow as pa

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.storage.location import Location

MOST_DECOMPRESSED_BYTES = 64 << 30
ANY_RATIO_BYTES = 1 << 30  # up to here, any compression ratio is allowed
HIGHEST_RATIO = 500

_HEAD_BYTES = 10
_FETCH_BYTES = 1 << 20  # the codecs ask for a few kilobytes at a time, too little for a remote store
COMPRESSION_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "zip": rb"PK(\x03\x04|\x05\x06|\x07\x08)",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_DAMAGE = (EOFError, OSError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_WORKBOOK_PARTS = {
    "xl/workbook.xml": "an Excel workbook (.xlsx)",
    "xl/workbook.bin": "an Excel workbook (.xlsb)",
    "META-INF/manifest.xml": "an OpenDocument workbook (.ods)",
    "Index/Document.iwa": "a Numbers workbook",
}
# Folders, and what macOS and Windows add.
_NOT_CONTENT = re.compile(r"(^|/)(__MACOSX/|(|\.DS_Store|Thumbs\.db|\._[^/]*)$)")
WORKBOOK_ADVICE = "Save the sheet as CSV, or convert it to Parquet."


def detect_compression(head: bytes) -> str | None:
    return next((name for name, magic in COMPRESSION_MAGIC.items() if re.match(magic, head)), None)


@contextmanager
def decompress(stream: BinaryIO, file: Location) -> Iterator[BinaryIO]:
    """The content of `file`, from its start. If it is not compressed, that is `stream` itself."""
    stream.seek(0)
    codec = detect_compression(stream.read(_HEAD_BYTES))
    size = stream.seek(0, io.SEEK_END) if codec else 0
    stream.seek(0)
    if codec is None:
        yield stream
        return
    limit = min(MOST_DECOMPRESSED_BYTES, max(ANY_RATIO_BYTES, HIGHEST_RATIO * size))
    compressed: Any = stream if file.is_local else io.BufferedReader(stream, _FETCH_BYTES)
    try:
        yield io.BufferedReader(_Decompressor(compressed, file, codec, limit), 1 << 16)
    finally:
        if compressed is not stream and not compressed.closed:
            compressed.detach()  # or it would close the stream, which the caller may read again


class _Decompressor(io.RawIOBase):
    def __init__(self, compressed: Any, file: Location, codec: str, limit: int) -> None:
        self._compressed, self._file, self._codec, self._limit = compressed, file, codec, limit
        self._position, self._is_measured = 0, codec == "zip"  # which states its size
        with _explain_errors(file, codec):
            self._content = _open(compressed, codec, file, limit)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _explain_errors(self._file, self._codec):
            chunk = self._content.read(len(buffer))
        self._position += len(chunk)
        if self._position > self._limit:
            raise _too_large(self._file, self._limit)
        # Parsing up to the limit takes minutes. So a highly compressed file is measured first.
        if not self._is_measured and 2 * self._position > HIGHEST_RATIO * (used := self._compressed.tell()):
            self._compressed.seek(0)
            again = _Decompressor(self._compressed, self._file, self._codec, self._limit)
            self._is_measured = again._is_measured = True
            while again.read(_FETCH_BYTES):
                pass
            self._compressed.seek(used)
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _open(stream: BinaryIO, codec: str, file: Location, limit: int) -> Any:
    # With small reads, the stream's position tells how much of it has been decompressed.
    slow: Any = SimpleNamespace(
        read=lambda size: stream.read(min(size, 1 << 13)), closed=False, close=lambda: 0
    )
    if codec in ("gzip", "bz2"):
        return gzip.GzipFile(fileobj=slow, mode="rb") if codec == "gzip" else bz2.BZ2File(slow)
    if codec == "zstd":
        return pa.CompressedInputStream(pa.PythonFile(slow, mode="r"), "zstd")
    archive = zipfile.ZipFile(stream)
    member = _only_member(archive, file)
    if member.file_size > limit:
        raise _too_large(file, limit)
    return archive.open(member)


def _only_member(archive: zipfile.ZipFile, file: Location) -> zipfile.ZipInfo:
    members = [member for member in archive.infolist() if not _NOT_CONTENT.search(member.filename)]
    names = [member.filename for member in members]
    for part, kind in _WORKBOOK_PARTS.items():
        if part in names:
            raise ConfigurationError(f"{file} is {kind}, which cannot be a source. {WORKBOOK_ADVICE}")
    if len(members) != 1:
        shown = f" ({', '.join(names[:5])}{', ...' * (len(names) > 5)})" if names else ""
        raise DataError(
            f"A zip must hold one file, and {file} holds {len(names)}{shown}. "
            "Unpack it, and name the folder or a glob as the source."
        )
    return members[0]


def _too_large(file: Location, limit: int) -> DataError:
    return DataError(
        f"{file} unpacks to more than {limit:,} bytes. The limit is {MOST_DECOMPRESSED_BYTES >> 30} GiB, and "
        f"above {ANY_RATIO_BYTES >> 30} GiB, {HIGHEST_RATIO} times the packed size. Unpack it first."
    )


@contextmanager
def _explain_errors(file: Location, codec: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        # The codecs report damage as an OSError with no errno; a damaged zip may also seek before byte 0.
        is_store_error = getattr(error, "errno", None) not in (None, 22)
        if is_store_error or isinstance(error, AirflowTorchError | ConnectionError | TimeoutError):
            raise
        raise DataError(
            f"{file} cannot be unpacked as {codec}: {error}. Restore it, or unpack it first."
        ) from error
