"""Bytes to text. A file is UTF-8, with or without its mark, unless the option `encoding` says otherwise."""

import codecs
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import repeat, takewhile
from typing import BinaryIO

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.compression import decompress
from airflow_torch.storage.location import Location

ENCODING_ADVICE = (
    "Save it as UTF-8, or name its encoding: options={'encoding': 'cp1252'} for Excel's CSV, 'utf-16' for "
    "its Unicode text, or 'utf-16-le' for UTF-16 that has no byte-order mark."
)
_LONGEST_LINE_BYTES = 256 << 20  # more than any reader takes, so the piece that holds such a line fails


def parse_encoding(options: Mapping[str, str]) -> str:
    name = options.get("encoding") or options.get("charset") or "utf-8"
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ConfigurationError(f"The option encoding must be like 'cp1252', not {name!r}.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


@contextmanager
def open_text(stream: BinaryIO, file: Location, encoding: str) -> Iterator[io.TextIOWrapper]:
    """The decompressed content, with plain line ends. Once it is collected, the stream is closed."""
    with open_content(stream, file, encoding) as content:
        yield io.TextIOWrapper(content, "utf-8-sig" if encoding == "utf-8" else encoding)


def text_chunks(
    stream: BinaryIO, file: Location, encoding: str, size: int, extent: range | None
) -> Iterator[str]:
    """The decompressed content, `size` bytes at a time. Of a plain file, `extent` may choose the bytes."""
    with open_content(stream, file, encoding, is_plain=extent is not None) as content:
        if extent is not None:
            content.seek(extent.start)
        sizes = repeat(size) if extent is None else (min(size, extent.stop - at) for at in extent[::size])
        yield from codecs.iterdecode(takewhile(bool, map(content.read, sizes)), encoding)


def line_start(stream: BinaryIO, at: int) -> int:
    """The offset of the first line that starts at or after this byte."""
    if at == 0:
        return 0
    return stream.seek(at - 1) + len(stream.readline(_LONGEST_LINE_BYTES))


@contextmanager
def open_content(
    stream: BinaryIO, file: Location, encoding: str, *, is_plain: bool = False
) -> Iterator[BinaryIO]:
    """The decompressed bytes. After a decoding error it reads them again, so that no reader counts lines."""
    try:
        with nullcontext(stream) if is_plain else decompress(stream, file) as content:
            yield content
    except UnicodeError as error:
        line, problem = 1, f"cannot be read as text: {error}"
        with decompress(stream, file) as content, suppress(UnicodeError):  # UTF-16 without its mark
            try:
                for text in codecs.iterdecode(iter(partial(content.read, 1 << 20), b""), encoding):
                    line += count_lines(text)
            except UnicodeDecodeError as first:
                line += count_lines(first.object[: first.start].replace(b"\0", b"").decode("latin-1"))
                wanted = "in the given encoding" if first.encoding == "charmap" else first.encoding
                nearby = first.object[max(0, first.start - 20) : first.end + 20]
                problem = f"is not {wanted}: it holds {nearby!r}"
        raise DataError(f"Line {line:,} of {file} {problem}. {ENCODING_ADVICE}") from None


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
