"""The text of a JSON or CoNLL file: unpacked, decoded strictly, and with plain line ends."""

import codecs
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.unpacking import unpacked
from airflow_torch.storage.location import Location


def given_encoding(options: Mapping[str, str]) -> str | None:
    if name := options.get("encoding") or options.get("charset"):
        try:
            "".encode(name)
        except LookupError:
            raise ConfigurationError(
                f"encoding must be a name such as 'UTF-8' or 'cp1252', not {name!r}."
            ) from None
        return codecs.lookup(name).name
    return None


@contextmanager
def open_text(stream: BinaryIO, file: Location, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Without `encoding`, the first bytes choose between UTF-8, UTF-16 and UTF-32."""
    with unpacked(stream, file) as content, strictly_decoded(file):
        head = content.peek(4)[:4]  # type: ignore[attr-defined]
        yield io.TextIOWrapper(content, encoding or json.detect_encoding(head))


@contextmanager
def strictly_decoded(file: Location) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise
    except UnicodeError as error:
        found = _around(error) if isinstance(error, UnicodeDecodeError) else error
        raise DataError(
            f"{file} cannot be read as text: {found}. Save it as UTF-8, or name its encoding, "
            "as in options={'encoding': 'cp1252'}."
        ) from None


def _around(error: UnicodeDecodeError) -> str:
    return f"{error.object[max(0, error.start - 30) : error.end + 30]!r} is not {error.encoding}"
