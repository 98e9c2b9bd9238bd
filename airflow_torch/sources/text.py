"""Bytes to text. A file is UTF-8, with or without its mark, unless the option `encoding` says otherwise."""

import codecs
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import BinaryIO

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.unpacking import unpacked
from airflow_torch.storage.location import Location

ENCODING_CURE = (
    "Save it as UTF-8, or name its encoding: options={'encoding': 'cp1252'} for Excel's CSV, 'utf-16' for "
    "its Unicode text, or 'utf-16-le' for UTF-16 that has no byte-order mark."
)


def given_encoding(options: Mapping[str, str]) -> str | None:
    if name := options.get("encoding") or options.get("charset"):
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ConfigurationError(f"The option encoding must be like 'cp1252', not {name!r}.") from None
        return codecs.lookup(name).name.removesuffix("-sig")
    return None


@contextmanager
def open_text(stream: BinaryIO, file: Location, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """The unpacked content, with plain line ends."""
    with strictly_decoded(file, encoding, stream), unpacked(stream, file) as content:
        text = io.TextIOWrapper(content, "utf-8-sig" if encoding in (None, "utf-8") else encoding)
        yield text  # once it is collected, the stream is closed


@contextmanager
def strictly_decoded(
    file: Location, encoding: str | None = None, stream: BinaryIO | None = None
) -> Iterator[None]:
    """After a decoding error, reads the file again up to it: no reader has to count lines for this."""
    try:
        yield
    except UnicodeEncodeError:
        raise
    except UnicodeError as error:
        with nullcontext(stream) if stream else file.open() as again, unpacked(again, file) as content:
            lines = 0
            try:
                for text in codecs.iterdecode(iter(lambda: content.read(1 << 20), b""), encoding or "utf-8"):
                    lines += count_lines(text)
            except UnicodeDecodeError as first:
                raise not_text(file, first, lines) from None
            except UnicodeError:  # UTF-16 without its mark
                pass
        raise DataError(f"{file} cannot be read as text: {error}. {ENCODING_CURE}") from None


def not_text(file: Location, error: UnicodeDecodeError, lines_before: int) -> DataError:
    """`lines_before` are those before the bytes that were being decoded."""
    line = lines_before + count_lines(error.object[: error.start].replace(b"\0", b"").decode("latin-1")) + 1
    near = error.object[max(0, error.start - 20) : error.end + 20]
    wanted = "in the given encoding" if error.encoding == "charmap" else error.encoding
    return DataError(f"Line {line:,} of {file} is not {wanted}: it holds {near!r}. {ENCODING_CURE}")


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
