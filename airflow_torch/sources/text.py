"""Bytes to text. A file is UTF-8, with or without its mark, unless the option `encoding` says otherwise."""

import codecs
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.compression import open_unpacked
from airflow_torch.storage.location import Location

ENCODING_CURE = (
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
    """The unpacked content, with plain line ends. Once it is collected, the stream is closed."""
    with explain_decode_errors(stream, file, encoding), open_unpacked(stream, file) as content:
        yield io.TextIOWrapper(content, "utf-8-sig" if encoding == "utf-8" else encoding)


def text_chunks(
    stream: BinaryIO, file: Location, encoding: str, size: int, extent: range | None
) -> Iterator[str]:
    """The unpacked content, `size` bytes at a time. Of a plain file, `extent` may choose the bytes."""
    with explain_decode_errors(stream, file, encoding):
        if extent is None:
            with open_unpacked(stream, file) as content:
                yield from codecs.iterdecode(iter(partial(content.read, size), b""), encoding)
        else:
            stream.seek(extent.start)
            chunks = (stream.read(min(size, extent.stop - at)) for at in extent[::size])
            yield from codecs.iterdecode(chunks, encoding)


def line_start(stream: BinaryIO, at: int) -> int:
    """That of the first line from this byte on."""
    if at == 0:
        return 0
    return stream.seek(at - 1) + len(stream.readline(_LONGEST_LINE_BYTES))


@contextmanager
def explain_decode_errors(stream: BinaryIO, file: Location, encoding: str) -> Iterator[None]:
    """After a decoding error, reads the file again up to it: no reader has to count lines for this."""
    try:
        yield
    except UnicodeError as error:
        line, problem = 1, f"cannot be read as text: {error}"
        with open_unpacked(stream, file) as content, suppress(UnicodeError):  # UTF-16 without its mark
            try:
                for text in codecs.iterdecode(iter(partial(content.read, 1 << 20), b""), encoding):
                    line += count_lines(text)
            except UnicodeDecodeError as first:
                line += count_lines(first.object[: first.start].replace(b"\0", b"").decode("latin-1"))
                wanted = "in the given encoding" if first.encoding == "charmap" else first.encoding
                problem = (
                    f"is not {wanted}: it holds {first.object[max(0, first.start - 20) : first.end + 20]!r}"
                )
        raise DataError(f"Line {line:,} of {file} {problem}. {ENCODING_CURE}") from None


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
